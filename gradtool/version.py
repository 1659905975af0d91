"""The version. It is not in `__init__`, so that the lowest layers need not import the public API."""

__version__ = "0.2.0"
