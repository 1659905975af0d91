"""Summaries in, findings out. No I/O."""
