"""Whole-dump jobs."""
