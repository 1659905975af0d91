"""What `gradtool compare` needs of each step: fingerprints of the weights and the batch, and the modules' output sizes.

Each is a sum over entries or samples, so it is the same however ranks and micro-batches split the step.
"""
