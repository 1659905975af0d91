"""The Python API on live tensors (norms, clipping, `param_*`, `save_grads`), and helpers for the recorder."""
