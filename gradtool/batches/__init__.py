"""Reads a saved batch without torch, for `gradtool batch`: its samples, and their text."""
