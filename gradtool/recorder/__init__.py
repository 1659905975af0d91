"""Records a training run from within its process. Start reading at machine.py.

A function named `launch...` queues work on the device, and returns a function that waits for the result. A rank group
is the set of ranks that hold one model: the whole job, or one pipeline stage. A step is bad if its loss or a gradient
holds a NaN or an Inf. A `stack` is a model's framework adapter, from stacks/.
"""
