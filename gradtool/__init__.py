"""Exact norms, clipping and post-mortems for gradients."""

__version__ = "0.1.0"
