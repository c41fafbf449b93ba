"""System dependencies of the tests."""

import os

import pytest


def require_dependency(is_present, description):
    """Skip the test unless `is_present`. In CI, fail it instead."""
    if not is_present:
        (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)(f"requires {description}")
