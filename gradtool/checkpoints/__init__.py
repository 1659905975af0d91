"""A run's saved weights and optimizer state: the step of each checkpoint, its health, and the one to resume from."""
