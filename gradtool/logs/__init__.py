"""Training logs, however they were written."""
