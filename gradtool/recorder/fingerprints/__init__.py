"""What `gradtool compare` needs of each step: fingerprints of the weights, the batch and the modules' outputs.

Each is a sum over entries or samples, so it is the same however ranks and micro-batches split the step.
"""
