"""Finds the operation that created a NaN.

The tape records a step's top-level calls. A replay runs them again in a sandbox, under a tracer that follows NaN and
Inf from one ATen operation to the next.
"""
