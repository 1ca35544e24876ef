"""Formatting of counts, lists and numbers for messages and reports."""

from collections.abc import Iterable
from difflib import get_close_matches
from math import isfinite
from typing import Any

_MAX_LISTED_OPTIONS = 30


def format_count(count: int, noun: str, plural: str | None = None) -> str:
    """Format `count` with the singular or plural of `noun`.

    >>> format_count(1200, "gene"), format_count(1, "library", "libraries")
    ('1,200 genes', '1 library')
    """
    return f"{count:,} {noun if count == 1 else plural or noun + 's'}"


def format_list(items: Iterable[str], max_items: int = 8) -> str:
    """Join `items` with commas and "and", truncated after `max_items`.

    >>> format_list(["a", "b", "c"]), format_list(["a", "b", "c", "d"], max_items=2)
    ('a, b and c', 'a, b and 2 more')
    """
    items = list(items)
    if len(items) > max_items:
        items = [*items[:max_items], f"{len(items) - max_items:,} more"]
    if len(items) < 2:
        return "".join(items)
    return f"{', '.join(items[:-1])} and {items[-1]}"


def format_quoted(names: Iterable[str], max_items: int = 8) -> str:
    """Join `names` as single-quoted strings, truncated after `max_items`."""
    names = list(names)
    suffix = f" and {len(names) - max_items:,} more" if len(names) > max_items else ""
    return ", ".join(f"'{name}'" for name in names[:max_items]) + suffix


def format_number(value: float) -> str:
    """Format `value` with at most three significant digits, avoiding an exponent: 0.5, 15.1, 1030."""
    return f"{float(f'{value:.3g}'):g}"


def suggest_name(name: str, valid_names: Iterable[Any]) -> str:
    """Return a sentence with the closest match to `name`, or with the valid names if none is close."""
    by_casefold = {str(option).casefold(): str(option) for option in valid_names}
    if matches := get_close_matches(name.casefold(), by_casefold, n=1):
        return f"Did you mean '{by_casefold[matches[0]]}'?"
    options = list(by_casefold.values())
    suffix = ", …" if len(options) > _MAX_LISTED_OPTIONS else ""
    return f"Choose from: {', '.join(options[:_MAX_LISTED_OPTIONS])}{suffix}."


def format_significant(value: float, digits: int = 3) -> str:
    """Format `value` with exactly `digits` significant digits, or as a dash if it is not finite.

    >>> format_significant(0.5), format_significant(12345.6), format_significant(float("nan"))
    ('0.500', '12,346', '–')
    """
    if not isfinite(value):
        return "–"
    if 10**digits <= abs(value) < 1e9:
        return f"{value:,.0f}"
    return f"{value:#.{digits}g}".rstrip(".") if value else "0"
