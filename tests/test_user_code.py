import hashlib
import os

import pytest

from tuner import user_code


def write_files(directory, files):
    for name, text in files.items():
        path = directory / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)
        # A .pyc cannot tell apart versions with an equal size and timestamp.
        os.utime(path, (1e9, 1e9))
    return f"{directory}/entry.py:get_value"


def test_source_digest_without_local_imports_equals_the_format_1_digest(tmp_path):
    source = "import json, numpy\nget_value = 1\n"
    reference = write_files(tmp_path, {"entry.py": source, "numpy.py": "", "unused.py": ""})
    expected = hashlib.sha256(f"{source}get_value".encode()).hexdigest()[:20]
    assert user_code.compute_source_digest(reference) == expected


@pytest.mark.parametrize(
    ("statement", "value_file", "other_files"),
    [
        ("from settings import VALUE", "settings.py", {}),
        ("from outer import VALUE", "inner.py", {"outer.py": "from inner import VALUE"}),
        ("from pkg import VALUE", "pkg/leaf.py", {"pkg/__init__.py": "from .leaf import VALUE"}),
        ("from namespace.leaf import VALUE", "namespace/leaf.py", {}),
        ("import importlib; VALUE = importlib.import_module('named').VALUE", "named.py", {}),
    ],
)
def test_load_and_source_digest_follow_an_edited_import(
    tmp_path, statement, value_file, other_files
):
    files = other_files | {"entry.py": f"def get_value():\n    {statement}\n    return VALUE"}
    digests = []
    for directory, value in (("first", 1), ("first", 2), ("second", 3), ("first", 2)):
        reference = write_files(tmp_path / directory, files | {value_file: f"VALUE = {value}"})
        assert user_code.load_reference(reference)() == value
        digests.append(user_code.compute_source_digest(reference))
    assert len(set(digests)) == 3
