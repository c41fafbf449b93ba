"""Benchmarks of tuner against rival training stacks and against other checkouts."""
