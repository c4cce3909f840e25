"""Formats durations, byte counts and lists for messages."""

from collections.abc import Iterable, Sequence
from math import isnan


def format_duration(seconds: float) -> str:
    if seconds < 100:
        return f"{max(seconds, 1):.0f} s"
    return f"{seconds / 60:.0f} min" if seconds < 6000 else f"{seconds / 3600:.1f} h"


def format_bytes(count: float) -> str:
    return f"{max(count / 1e6, 1):.0f} MB" if count < 1e9 else f"{count / 1e9:.1f} GB"


def format_quoted_list(items: Sequence[str], max_count: int = 8) -> str:
    """Quote and join the first `max_count` items, and count the rest."""
    text = ", ".join(f'"{item[:60]}"' for item in items[:max_count])
    return text + (f" and {len(items) - max_count:,} more" if len(items) > max_count else "")


def format_number(value: float, digits: int = 3) -> str:
    return "–" if isnan(value) else f"{value:z.{digits}f}".replace("-", "−")


def format_percent(proportion: float) -> str:
    return "–" if isnan(proportion) else f"{proportion:z.0%}".replace("-", "−")


def format_p_value(p_value: float) -> str:
    return "< 0.001" if p_value < 0.001 else format_number(p_value)


def format_count(count: int, singular: str, plural: str = "") -> str:
    return f"{count:,} {singular if count == 1 else plural or singular + 's'}"


def join_with_and(items: Iterable[str]) -> str:
    *leading, last = items
    return f"{', '.join(leading)} and {last}" if leading else last


def join_examples(examples: Sequence[str], max_count: int = 3) -> str:
    """Join the first `max_count` clauses with semicolons, and count the rest."""
    omitted = [f"and {len(examples) - max_count:,} more"] if len(examples) > max_count else []
    return "; ".join([*examples[:max_count], *omitted])
