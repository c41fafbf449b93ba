"""Sources, splits, label noise and corruptions."""
