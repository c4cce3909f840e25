"""Splits multi-select answers, such as "Car, Boat" or "1,3", into a yes or no for each option."""

import re
from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence
from itertools import pairwise

import numpy as np

from lifemem_local.core.codes import get_natural_sort_key
from lifemem_local.core.types import NO_ANSWER, Ints, Option, Question

MAX_MULTISELECT_OPTIONS = 40
YES_NO_OPTIONS = (Option("1", "Yes"), Option("0", "No"))
_CODE_LIST = re.compile(r"[0-9]{1,3}(?:(?:[,;] ?| )[0-9]{1,3})*")
_DIGIT_GROUP = r"[0-9]{3}\b"  # The comma of "$20,000" is not a separator.


def detect_options(answers: Collection[str]) -> list[str]:
    """Return the options of a multi-select question with these distinct `answers`, or []."""
    if all(map(_CODE_LIST.fullmatch, answers)):
        selections = [re.findall("[0-9]+", answer) for answer in answers]
        is_list = any(len(codes) > 1 for codes in selections)
        options = set().union(*selections) if is_list else set()
    else:
        separator = (
            " ?; ?" if any(";" in answer for answer in answers) else f",(?!{_DIGIT_GROUP}) ?"
        )
        options = _detect_text_options(answers, re.compile(separator))
    return (
        sorted(options, key=get_natural_sort_key) if len(options) <= MAX_MULTISELECT_OPTIONS else []
    )


def _detect_text_options(answers: Collection[str], separator: re.Pattern[str]) -> set[str]:
    selections = [list(filter(None, separator.split(answer))) for answer in answers]
    counts = Counter(part for parts in selections for part in parts)
    pair_counts = Counter(pair for parts in selections for pair in pairwise(parts))
    # Two parts that always occur together, in several answers, are one option with a comma in it.
    joined = {
        pair for pair, count in pair_counts.items() if counts[pair[0]] == count == counts[pair[1]]
    }
    for parts in selections:
        for index in range(len(parts) - 1, 0, -1):
            if (
                parts[index - 1],
                separator.split(parts[index])[0],
            ) in joined and ";" not in separator.pattern:
                parts[index - 1] += f", {parts.pop(index)}"
    counts = Counter(part for parts in selections for part in parts)
    first_parts = {parts[0] for parts in selections if parts}
    later_parts = {part for parts in selections for part in parts[1:]}
    # In "Yes, often" and "Austin, TX" each part has a fixed position. In free text few recur.
    recurring = {part for part in counts if counts[part] > 1}
    is_multiselect = (
        first_parts & later_parts and 2 * sum(map(counts.__getitem__, recurring)) > counts.total()
    )
    return set(counts) if is_multiselect else set()


def split_question(
    question: Question, answers: Ints, labels: Mapping[str, str]
) -> Iterator[tuple[Question, Ints]]:
    """Yield a yes/no question and its answers for each option in `labels`, which is by code."""
    selections = [_parse_selection(option.code, list(labels)) for option in question.options]
    for code, label in labels.items():
        lookup = np.array(
            [*(0 if code in codes else 1 for codes in selections), NO_ANSWER], np.int8
        )
        item = f" [{label or code}]"
        name = f"{question.name}_{code}"
        yield (
            Question(name, question.label + item, question.text + item, "nominal", YES_NO_OPTIONS),
            lookup[answers],
        )


def _parse_selection(answer: str, codes: Sequence[str]) -> set[str]:
    separator = "[,; ]" if _CODE_LIST.fullmatch(answer) else "[,;] ?"
    selected = set()
    for code in sorted(codes, key=len, reverse=True):  # "Car, used" must match before "Car".
        pattern = (
            rf"(?:^|{separator}){re.escape(code).replace(r',\ ', ', ?')}(?= ?[,;]|{separator}|$)"
        )
        answer, match_count = re.subn(pattern, ",", answer, flags=re.I)
        if match_count:
            selected.add(code)
    return selected
