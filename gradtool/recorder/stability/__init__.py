"""Signals that explain a spike or precede a blow-up: per-sample gradients, Adam's second moment, and logits."""
