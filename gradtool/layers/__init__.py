"""Infers a model's layers, and their order, from its tensor names."""
