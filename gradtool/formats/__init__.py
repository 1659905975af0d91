"""Parsers that list the tensors in one file: safetensors, torch.save, distcp and NumPy."""
