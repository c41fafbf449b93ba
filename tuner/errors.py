"""The package's two exception types, and name suggestions for error messages."""

import difflib
from collections.abc import Iterable


class InputError(ValueError):
    """Bad input. The message names the key, the value and the fix; the command line exits 2."""


class StudyError(RuntimeError):
    """A failure while running valid input; the command line exits 1."""


def suggest_name(given: str, known: Iterable[str]) -> str:
    """Return a hint for an unknown name: the closest of `known`, or else all of them."""
    names = sorted(known)
    if nearest := difflib.get_close_matches(given, names, n=1):
        return f"did you mean {nearest[0]}?"
    return f"choose from {', '.join(names)}"
