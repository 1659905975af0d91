"""Live tensors: norms, clippers, group arithmetic and the recorder."""
