"""Parses numbers and ranges in English text, since entailment models compare numbers badly."""

import math
import re
from dataclasses import dataclass

_WORDS = [
    "zero",
    "one",
    "two",
    "three",
    "four",
    "five",
    "six",
    "seven",
    "eight",
    "nine",
    "ten",
    "eleven",
    "twelve",
]
_NUMBER = rf"[$£€]?(?:\d+(?:,\d{{3}})*(?:\.\d+)?|\b(?:{'|'.join(_WORDS)})\b)"
_UNIT = r"(?: [a-z]+){0,2}?"
_MORE = "more|greater|higher|older|longer|taller"
_LESS = "less|fewer|lower|younger|shorter"
# Each pattern has the bounds of its range, given the first and the last number in the match.
_RANGES = (
    (rf"between {_NUMBER} and {_NUMBER}|{_NUMBER}(?: ?[-–] ?| to ){_NUMBER}", lambda a, b: (a, b)),
    (
        rf"(?:at most|up to|no more than) {_NUMBER}|{_NUMBER}{_UNIT} (?:or|and) (?:{_LESS}|under)",
        lambda a, _: (-math.inf, a),
    ),
    (
        rf"at least {_NUMBER}|{_NUMBER}(?:\+|{_UNIT} (?:or|and) (?:{_MORE}|over|above|up))",
        lambda a, _: (a, math.inf),
    ),
    (
        rf"(?:over|above|(?:{_MORE}) than) (?:the age of |age )?{_NUMBER}",
        lambda a, _: (math.nextafter(a, math.inf), math.inf),
    ),
    (
        rf"(?:under|below|(?:{_LESS}) than) (?:the age of |age )?{_NUMBER}",
        lambda a, _: (-math.inf, math.nextafter(a, -math.inf)),
    ),
)
# In "children under 18" the range describes the children, and is not the quantity asked for.
_DESCRIBED_NOUN = re.compile(r"\b(?:child|children|kids?|people|adults?|\w+one|aged?) $", re.I)


@dataclass(frozen=True)
class Interval:
    """A closed interval. `phrase` is the text that states it."""

    low: float
    high: float
    phrase: str

    def substitute(self, text: str, value: float) -> str:
        """Replaces the range in `text` by `value`: "I am over 40." gives "I am 40 years old."."""
        unit = re.search(rf"{_NUMBER}((?: [a-z]+){{1,2}}) (?:or|and) ", self.phrase)
        currency = re.search(r"[$£€]|$", self.phrase)
        assert currency
        exact = f"{currency[0]}{format_number(value)}{unit[1] if unit else ''}"
        return re.sub(r"\b(am|is) (\d+)\.$", r"\1 \2 years old.", text.replace(self.phrase, exact))


def format_number(value: float) -> str:
    return f"{value:.12g}"


def find_numbers(text: str) -> list[float]:
    numbers = (match.lower().lstrip("$£€") for match in re.findall(_NUMBER, text, re.I))
    return [
        _WORDS.index(item) if item in _WORDS else float(item.replace(",", "")) for item in numbers
    ]


def find_range(text: str) -> Interval | None:
    """The range that `text` states, such as "over 40", "18-29" or "three or more"."""
    for pattern, get_bounds in _RANGES:
        match = re.search(rf"(?<!\w)(?:{pattern})(?!\w)", text, re.I)
        if match and not _DESCRIBED_NOUN.search(text[: match.start()]):
            numbers = find_numbers(match[0])
            low, high = get_bounds(numbers[0], numbers[-1])
            return Interval(low, high, match[0])
    return None


def parse_option(label: str) -> Interval | None:
    """The values that an option stands for, if `label` is a number or a range."""
    if re.fullmatch(rf"{_NUMBER}(?: [a-z]+)?|none", label, re.I):
        [value] = find_numbers(label) or [0]
        return Interval(value, value, label)
    return find_range(label)
