"""Losses: pure functions of (logits, labels, parameters)."""
