"""Splits tensors into chunks, and measures them on threads or on a cluster."""
