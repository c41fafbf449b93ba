from importlib import metadata
from pathlib import Path
from unittest import mock

import pytest

import tuner
from tuner.cluster import preflight

VALID_RESULT = {
    "versions": {},
    "is_shared": True,
    "is_writable": True,
    "unreadable_paths": [],
    "free_bytes": 2**40,
}


@pytest.mark.parametrize(
    ("changes", "expected_message"),
    [
        ({"versions": {"tuner": ""}}, "has no tuner; install tuner=="),
        ({"versions": {"torch": "1.0"}}, "has torch 1.0; install torch=="),
        ({"is_writable": False}, "cannot write"),
        ({"unreadable_paths": ["/home/me/loss.py"]}, "cannot read /home/me/loss.py; .* submit"),
    ],
)
def test_validate_probe_result_names_the_node_and_the_fix(changes, expected_message):
    with pytest.raises(tuner.InputError, match=f"node7.*{expected_message}"):
        preflight._validate_probe_result("node7", VALID_RESULT | changes, Path("/shared"))


def test_validate_probe_result_accepts_another_build_of_the_same_release():
    versions = {"torch": f"{metadata.version('torch').partition('+')[0]}+x"}
    with mock.patch.object(preflight, "logger") as logger:
        preflight._validate_probe_result("node7", VALID_RESULT | {"versions": versions}, Path())
    logger.warning.assert_not_called()
