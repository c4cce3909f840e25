"""The item model's view of a survey question: its wording, and its axes."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

NUMERIC_OPTIONS = ("very low", "very high")
MAX_WORDS = 44
STEM_LENGTH = 24  # In characters. Questions that start alike are taken to be one battery.


@dataclass(frozen=True)
class Axis:
    """One direction in which respondents differ, from the `low` options to the `high` option.

    An ordered question has one axis, between its end options. A nominal question has one for each
    option, against the other options.
    """

    wording: str
    stem: str
    options: tuple[str, ...]  # The labels along the axis.
    low: tuple[str, ...]
    high: str


def build_ordered_axis(label: str, text: str, options: Sequence[str]) -> Axis:
    """Lower-case all text, since data files often have upper-case labels."""
    label, text, labels = label.lower(), text.lower(), tuple(option.lower() for option in options)
    return Axis(_join_wording(label, text), text[:STEM_LENGTH], labels, labels[:1], labels[-1])


def build_nominal_axis(label: str, text: str, option: str, others: Sequence[str]) -> Axis:
    axis = build_ordered_axis(label, text, (f"not {option}", option))
    low = tuple(other.lower() for other in others)
    return Axis(axis.wording, axis.stem, axis.options, low, axis.high)


def get_positions(option_count: int) -> NDArray[np.float64]:
    """Return equally spaced positions from -1 to 1."""
    return np.linspace(-1, 1, option_count)


def _join_wording(label: str, text: str) -> str:
    """Return `text`, preceded by `label` unless it contains the label, within `MAX_WORDS` words.

    The end of a long text is kept, because a battery's items differ only after their stem.
    """
    label_words = [] if label[:60] in text else f"{label}.".split()[: MAX_WORDS // 2]
    return " ".join(label_words + text.split()[len(label_words) - MAX_WORDS :])
