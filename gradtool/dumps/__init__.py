"""Finds the files that make up a dump, and assembles their slices into whole tensors."""
