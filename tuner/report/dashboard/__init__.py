"""A read-only optuna-dashboard with each study's figures and result."""
