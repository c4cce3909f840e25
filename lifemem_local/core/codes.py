"""Normalises, compares and sorts ids, waves and answer codes, and recognises non-answers."""

import math
import re
import unicodedata
from collections.abc import Collection, Sequence
from datetime import date, datetime, time
from functools import lru_cache

import numpy as np

MAX_REPORTED_ERRORS = 50
_FLOAT_TYPES = (float, np.floating)
_NUMBER = re.compile(r"[+-]?(?:[0-9]+\.?[0-9]*|\.[0-9]+)(?:[eE][+-]?[0-9]{1,3})?")
_INTEGER = re.compile(r"([+-]?[0-9]+)\.0*")
# A number in its one shortest spelling, which is therefore its own comparison key.
PLAIN_NUMBER = re.compile(r"-?(?:[1-9][0-9]{0,99}(?:\.[0-9]*[1-9])?|0\.[0-9]*[1-9])|0")
_DIGITS = re.compile(r"([0-9]+)")
# The first cell of a spreadsheet's summary row.
TOTAL = re.compile(r"(?:grand )?totals?:?|sum|mean|average", re.I)
_NON_ANSWER = re.compile(
    r"refus(?:ed|al)(?: to answer)?|declined to answer|(?:do ?n'?t|do not|does ?n'?t) know"
    r"|in ?applicable|not applicable|does not apply|no answer|not answered|no response"
    r"|not (?:asked|ascertained|stated|interviewed|in universe)(?: in (?:this )?survey)?"
    r"|prefer not to (?:say|answer)|(?:legitimate|valid|invalid) skip|skipped on web"
    r"|non-?interview|no information|missing(?: or wild| data| value)?"
    r"|#(?:null!|n/a|div/0!|value!|ref!|num!|name\?)"
)
_INVISIBLE = dict.fromkeys(map(ord, "\u200b\ufeff\u00ad"))
_ASCII_DIGITS = str.maketrans("０１２３４５６７８９．－−", "0123456789.--")
_ASCII_PUNCTUATION = str.maketrans("‘’´“”–—", "'''\"\"--")
# Missing numbers in R, pandas and databases. In a text column, "NA" may be North America.
NO_NUMBER = frozenset(["NA", "N/A", "n/a", "NaN", "nan", "NULL", "null", "<NA>", "inf", "Inf"])
# In a data cell these may be real answers. As a code's label they are not.
_NON_ANSWER_LABEL = re.compile(
    r"dk|na|n/a|iap|rf|skipped|proxy respondent"
    r"|ref|n\.?i\.?u|not available|(?:item |unit )?non-? ?response|missing by .+|not in panel"
    r"|not invited|no answer provided|web blank|system missing"
)


def normalize_cell(value: object) -> str:
    """Convert a cell to text, with no `.0` on integers. An empty cell gives ""."""
    if isinstance(value, str):
        text = " ".join((value if value.isascii() else _normalize_unicode(value)).split())
        return match[1] if "." in text and (match := _INTEGER.fullmatch(text)) else text
    if isinstance(value, _FLOAT_TYPES):
        if float(value).is_integer():
            return str(int(value))
        if not math.isfinite(value):
            return ""
        if isinstance(value, np.float32):  # Omits the digits that are rounding error.
            digits = 6 if abs(value) < 1000 else None
            return np.format_float_positional(value, digits, fractional=False, trim="-")
        return str(value) if abs(float(value)) >= 1e-3 else np.format_float_positional(value)
    if isinstance(value, datetime) and value.time() == time():
        value = value.date()
    if isinstance(value, date | time):
        return value.isoformat()
    return "" if value is None else str(value)


def _normalize_unicode(text: str) -> str:
    text = unicodedata.normalize("NFC", text.translate(_INVISIBLE))
    digits = text.translate(_ASCII_DIGITS)
    return digits if _NUMBER.fullmatch(digits.strip()) else text


@lru_cache(maxsize=1 << 16)
def parse_number(code: str) -> float | None:
    if not _NUMBER.fullmatch(code):
        return None
    number = float(code)
    return number if math.isfinite(number) else None


def parse_numbers(codes: Collection[str]) -> list[float] | None:
    """Return None unless every code is a finite number."""
    if not all(map(_NUMBER.fullmatch, codes)):
        return None
    numbers = list(map(float, codes))
    return numbers if all(map(math.isfinite, numbers)) else None


@lru_cache(maxsize=1 << 16)
def get_comparison_key(code: str) -> str:
    """Return equal keys for spellings of one code: "01" and "1", or "Good" and "GOOD."."""
    if len(code) == 1:  # "a" and "A" may be two codes.
        return code
    number = parse_number(code)
    if number is None or len(code) > 15:  # Longer numbers do not fit a float.
        folded = unicodedata.normalize("NFKC", code.translate(_ASCII_PUNCTUATION)).casefold()
        return re.sub(r"(?<=[^\W\d]{2})\.$", "", folded)
    return normalize_cell(number)


def get_natural_sort_key(code: str) -> tuple[object, ...]:
    """Sort numbers by value, then text in natural order: "w9" before "w10"."""
    number = parse_number(code)
    if number is not None:
        return 0, number, code
    parts = _DIGITS.split(code.casefold())
    return 1, [part.zfill(24) if index % 2 else part for index, part in enumerate(parts)], code


@lru_cache(maxsize=1 << 12)
def is_non_answer(text: str, *, as_label: bool) -> bool:
    """Return whether `text` marks a non-answer, such as "Refused" or "Don't know/no answer"."""
    text = text.casefold().translate(_ASCII_PUNCTUATION)
    text = re.sub(r"[(\[](?:vol\.?|volunteered|do not read)[)\]]", "", text).strip(" .[]()")

    def matches_non_answer(part: str) -> bool:
        return bool(_NON_ANSWER.fullmatch(part) or (as_label and _NON_ANSWER_LABEL.fullmatch(part)))

    if matches_non_answer(text):
        return True
    parts = re.split(r" ?[/,;] ?| or ", text)
    if all(map(matches_non_answer, parts)):
        return True
    # "Legitimate skip (never smoked)", "Missing; Unknown" and "Not applicable: no job".
    return as_label and bool(
        _NON_ANSWER.fullmatch(re.split(r" ?[(:;]| - ", text)[0]) or re.match(r"n\.?i\.?u\b", text)
    )


def strip_code_prefixes(labels: dict[str, str]) -> dict[str, str]:
    """Remove a repeated code from each label: "(1) Good" and "1. Good" become "Good"."""
    return {
        code: re.sub(
            rf"^(?:[(\[]0*{re.escape(code)}[)\]] ?|0*{re.escape(code)}(?:[.):] | ?= ?))(?=\S)",
            "",
            label,
        )
        if label[:1] in "([-0123456789"
        else label
        for code, label in labels.items()
    }


def truncate_errors(errors: Sequence[str]) -> list[str]:
    """Deduplicate `errors` and keep at most MAX_REPORTED_ERRORS of them."""
    distinct = list(dict.fromkeys(errors))
    omitted_count = len(distinct) - MAX_REPORTED_ERRORS
    if omitted_count <= 0:
        return distinct
    return [*distinct[:MAX_REPORTED_ERRORS], f"There are {omitted_count:,} more problems."]
