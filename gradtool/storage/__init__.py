"""Reads bytes from files, pipes and URLs, and writes files atomically."""
