"""A run's checkpoints: the step of each, whether it is intact, and which one to resume from."""
