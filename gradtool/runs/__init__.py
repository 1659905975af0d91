"""The Run, and the readers that fill it from journals, dumps, checkpoints and a log."""
