"""Conclusions from stored trials: the winner, warnings, label issues and sweep results."""
