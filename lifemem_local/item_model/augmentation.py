"""Rewords a training item at random, in the ways that surveys and their data files differ."""

import random
import re

from lifemem_local.item_model.corpus import Item
from lifemem_local.item_model.items import NUMERIC_OPTIONS, Axis, build_ordered_axis

# Each group lists interchangeable (low, high) end options.
EQUIVALENT_SCALES = (
    (
        ("strongly disagree", "strongly agree"),
        ("disagree strongly", "agree strongly"),
        ("disagree", "agree"),
        ("completely disagree", "completely agree"),
        ("very inaccurate", "very accurate"),
        ("false", "true"),
        ("not true", "certainly true"),
        ("no", "yes"),
        ("does not describe me", "describes me very well"),
        ("not at all like me", "very much like me"),
        ("not at all", "completely"),
        ("never", "always"),
    ),
    (
        ("no", "yes"),
        ("not selected", "selected"),
        ("not mentioned", "mentioned"),
        ("false", "true"),
        ("no, not at all", "yes, very"),
        ("definitely not", "definitely"),
        ("0", "1"),
    ),
    (
        ("never", "always"),
        ("never", "often"),
        ("never", "very often"),
        ("never", "every day"),
        ("never", "more than once a week"),
        ("rarely", "daily"),
        ("none of the time", "all of the time"),
        ("not at all", "nearly every day"),
        ("no", "yes"),
        NUMERIC_OPTIONS,
    ),
    (
        ("not at all", "a great deal"),
        ("not at all", "very much"),
        ("not at all", "extremely"),
        ("none", "a lot"),
        ("none at all", "a great deal"),
        NUMERIC_OPTIONS,
    ),
    (("oppose", "favor"), ("strongly oppose", "strongly support"), ("against", "for")),
    (("poor", "excellent"), ("very bad", "very good"), NUMERIC_OPTIONS),
    (NUMERIC_OPTIONS, ("lowest", "highest"), ("0", "10"), ("none", "5 or more"), ("1", "7")),
)
RESCALE_PROBABILITY = 0.35
ABBREVIATE_PROBABILITY = 0.1
FUNCTION_WORDS = re.compile(
    r"\b(an?|the|do|does|did|you|your|i|my|is|are|am|to|of|in|that|how|have|has|would) ", re.I
)


def reword_item(item: Item, rng: random.Random) -> Axis:
    """Return the item's axis, with its label or text omitted and its end options replaced."""
    label, text = rng.choices(
        [(item.label, item.text), (item.label, item.label), (item.text, item.text)], [2, 1, 1]
    )[0]
    if rng.random() < ABBREVIATE_PROBABILITY:
        label = text = FUNCTION_WORDS.sub("", item.label).rstrip("?.")
    ends = item.options[0].casefold(), item.options[-1].casefold()
    if rng.random() < RESCALE_PROBABILITY:
        ends = _replace_scale(ends, rng)
    return build_ordered_axis(label, text, ends)


def _replace_scale(ends: tuple[str, str], rng: random.Random) -> tuple[str, str]:
    # A scale belongs to the group that lists it earliest.
    for step in (1, -1):
        groups = [group for group in EQUIVALENT_SCALES if ends[::step] in group]
        if groups:
            low, high = rng.choice(min(groups, key=lambda group: group.index(ends[::step])))[::step]
            return low, high
    return ends
