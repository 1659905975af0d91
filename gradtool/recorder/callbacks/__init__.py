"""The recorder as a callback of the Hugging Face Trainer and of Lightning."""
