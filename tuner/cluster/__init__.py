"""Executors that run packs of training tasks, and the only code that imports Ray."""
