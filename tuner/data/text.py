"""Normalizing user text for comparison, and formatting lists for notices and errors."""

import unicodedata
from collections.abc import Sequence


def format_truncated_list(items: Sequence[str], max_items: int = 5) -> str:
    """Join the first `max_items` of `items`, and state how many are omitted."""
    suffix = f" and {len(items) - max_items:,} more" if len(items) > max_items else ""
    return ", ".join(items[:max_items]) + suffix


def format_notice(title: str, items: Sequence[str]) -> list[str]:
    """Return a list of one notice that counts and names `items`, or an empty list if none."""
    return [f"{title} ({len(items):,}): {format_truncated_list(items)}"] if items else []


def normalize_text(text: str) -> str:
    """Return a comparison key that ignores case, spacing and Unicode form."""
    return " ".join(unicodedata.normalize("NFKC", text).casefold().split())
