"""Sorts waves chronologically, and extracts them from column names."""

import re
from collections import Counter, defaultdict
from collections.abc import Collection, Sequence
from contextlib import suppress
from datetime import datetime

from lifemem_local.core.codes import get_comparison_key, get_natural_sort_key, parse_number
from lifemem_local.core.errors import UserError
from lifemem_local.core.formatting import format_quoted_list

_DATE_FORMATS = (
    *("%Y %m %d", "%d %m %Y", "%m %d %Y", "%d %m %y", "%m %d %y", "%Y %m", "%m %Y"),
    *("%d %b %Y", "%b %d %Y", "%d %b %y", "%b %d %y", "%Y %b %d", "%b %Y", "%Y %b", "%b %y", "%b"),
)
_TIME_FORMATS = ("", " %H %M", " %H %M %S", " %I %M %p", " %I %M %S %p")
_MONTH_NAME = re.compile(r"\b(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*")
_ROMAN_NUMERALS = ("i", "ii", "iii", "iv", "v", "vi", "vii", "viii", "ix", "x", "xi", "xii")

_STAGES = (  # In chronological order. Follow-ups that name a delay sort by it.
    r"screen(?:ing)?|enrol+ment",
    r"baseline|base|pre(?: ?(?:test|survey|treatment|intervention))?|before|start|intake",
    r"mid(?: ?(?:line|point|term|test))?|during",
    r"post(?: ?(?:test|survey|treatment|intervention))?|after|end(?: ?line)?",
    r"follow ?up|fu",
)
_DAYS_PER_UNIT = {"day": 1, "week": 7, "month": 30.4, "year": 365}


class AmbiguousWaveOrderError(UserError):
    waves: list[str]  # In order of appearance.


def sort_waves(
    waves: Collection[str], declared_order: Sequence[str] | None, file_name: str
) -> list[str]:
    """Sort `waves` chronologically by name, or by `declared_order` if the names are ambiguous."""
    names = sorted(waves, key=get_natural_sort_key)
    orders = [names] if len(names) < 2 else _infer_orders(names)
    if len(orders) == 1:
        return orders[0]
    if declared_order is None:
        if stages := sort_stages(names):
            return stages
        hint = " (which is the day, and which the month?)" if orders else ""
        error = AmbiguousWaveOrderError(
            f"{file_name}: the order of the waves {format_quoted_list(names)} is not clear{hint}."
            " List them in design.waves, earliest first."
        )
        error.waves = list(waves)
        raise error
    remaining = {get_wave_key(wave): wave for wave in names}
    declared = [remaining.pop(key) for key in map(get_wave_key, declared_order) if key in remaining]
    return declared + list(remaining.values())


def sort_stages(waves: Collection[str]) -> list[str] | None:
    """Sort names such as "pre", "post" and "month_3_arm_1", or return None if any is unknown."""
    keys: dict[tuple[int, float], str] = {}
    for wave in waves:
        text = " ".join(re.findall(r"[a-z]+|[0-9]+", re.sub(r"_arm_[0-9]+$", "", wave.casefold())))
        numbers = re.findall(r"[0-9]+", text)
        unit = re.search(rf"\b({'|'.join(_DAYS_PER_UNIT)})s?\b", text)
        stem = " ".join(re.sub(r"[0-9]+", "", text).split())
        stage = next((i for i, pattern in enumerate(_STAGES) if re.fullmatch(pattern, stem)), None)
        if unit and len(numbers) == 1:
            keys[len(_STAGES), int(numbers[0]) * _DAYS_PER_UNIT[unit[1]]] = wave
        elif stage is not None:
            keys[stage, int(numbers[0]) if numbers else 0] = wave
    stages = {stage for stage, _ in keys}
    # "month 3" may be before or after "post", but it is always after "baseline".
    is_ambiguous = len(_STAGES) in stages and not stages <= {0, 1, len(_STAGES)}
    return None if is_ambiguous or len(keys) < len(waves) else [keys[key] for key in sorted(keys)]


def get_wave_key(wave: str) -> str:
    return get_comparison_key(wave).casefold()


def _infer_orders(waves: list[str]) -> list[list[str]]:
    """Return every chronological order that the names support. `waves` is in natural order."""
    if all(parse_number(wave) is not None for wave in waves):
        return [waves]
    if date_orders := _infer_date_orders(waves):
        return date_orders
    numerals = {wave: re.sub(r"^(wave|round)[ _]?", "", wave.casefold()) for wave in waves}
    if all(numeral in _ROMAN_NUMERALS for numeral in numerals.values()):
        return [sorted(waves, key=lambda wave: _ROMAN_NUMERALS.index(numerals[wave]))]
    if len({re.sub(r"[0-9]+|\b[a-z]$", "#", wave.casefold()) for wave in waves}) == 1:
        # The year is the primary key: "Q4 2019" precedes "Q1 2020".
        return [sorted(waves, key=lambda wave: re.findall(r"(?<!\d)\d{4}(?!\d)", wave))]
    return []


def _infer_date_orders(waves: list[str]) -> list[list[str]]:
    """Return the distinct orders given by the date formats that parse all `waves`."""
    if any(re.search(r"\b[a-z][0-9]", wave.casefold()) for wave in waves):  # "w1" is not a date.
        return []
    texts = {wave: _normalize_date(wave) for wave in waves}
    orders = []
    for date_format in _DATE_FORMATS:
        dates: dict[str, datetime] = {}
        for wave, text in texts.items():
            for time_format in _TIME_FORMATS:
                with suppress(ValueError):
                    dates.setdefault(wave, datetime.strptime(text, date_format + time_format))
            if wave not in dates:
                break
        else:
            if (order := sorted(waves, key=dates.__getitem__)) not in orders:
                orders.append(order)
    return orders


def _normalize_date(text: str) -> str:
    """Convert "3rd November, 2019" to "3 nov 2019"."""
    text = re.sub(r"(?<=[0-9])(st|nd|rd|th)\b", "", text.casefold())
    return _MONTH_NAME.sub(r"\1", " ".join(re.findall(r"[0-9]+|[a-z]{2,}", text)))


def split_column_names(
    names: Sequence[str], pattern: str, known_waves: Collection[str] = ()
) -> dict[str, tuple[str, str]]:
    """Return (variable, wave) for each of `names` that contains a wave according to `pattern`.

    Both "birth_year" and "health_2" match "{variable}_{wave}". To exclude false matches, waves
    must share one shape (see `_get_shape`) and recur across variables, or be in `known_waves`.
    """
    known_keys = set(map(get_wave_key, known_waves))
    regex = _compile_pattern(pattern, known_waves)
    matches = {name: match for name in names if (match := regex.fullmatch(name))}
    # Wave keys by shape, then by variable.
    shapes: dict[str, dict[str, set[str]]] = defaultdict(lambda: defaultdict(set))
    for match in matches.values():
        wave = match["wave"]
        shapes[_get_shape(wave)][match["variable"].casefold()].add(get_wave_key(wave))
    if not shapes:
        return {}

    def score_shape(shape: str) -> tuple[bool, int, bool, int]:
        groups = shapes[shape].values()
        has_known_wave = any(group & known_keys for group in groups)
        recurring_count = sum(len(group) for group in groups if len(group) > 1)
        return has_known_wave, recurring_count, shape != "word", len(groups)

    shape = max(shapes, key=score_shape)
    groups = shapes[shape].values()
    keys = {key for group in groups if len(group) > 1 for key in group}
    if shape == "word":
        if known_keys:
            keys = {key for group in groups if group & known_keys for key in group}
    elif not keys:
        keys = set().union(*groups)
    else:  # Accept a wave that has only new variables, but not the 18 of "under_18".
        counts = Counter(key for group in groups if len(group) == 1 for key in group)
        keys |= {key for key in counts if counts[key] > 1 or _is_plausible_wave(key, keys)}
    keys |= known_keys
    return {
        name: (match["variable"], match["wave"])
        for name, match in matches.items()
        if get_wave_key(match["wave"]) in keys
    }


def _is_plausible_wave(key: str, accepted_keys: set[str]) -> bool:
    """Whether `key` is text, a year, or at most 2 above the largest of `accepted_keys`."""
    number = parse_number(key)
    if number is None or number > 1000:
        return True
    return number <= 2 + max(parse_number(accepted) or 0 for accepted in accepted_keys)


def _get_shape(wave: str) -> str:
    """Classify `wave`: "a" is "letter", "pre" is "word", "w2" is "w#" and "2019" is "year"."""
    if wave.isalpha():
        return "letter" if len(wave) == 1 else "word"
    return re.sub(r"[0-9]+", lambda match: "year" if len(match[0]) == 4 else "#", wave.casefold())


def _compile_pattern(pattern: str, known_waves: Collection[str]) -> re.Pattern[str]:
    prefix, first_field, separator, _, suffix = re.split(r"(\{variable\}|\{wave\})", pattern)
    is_wave_first = first_field == "{wave}"
    alternatives = [re.escape(wave) for wave in sorted(known_waves, key=len, reverse=True)]
    alternatives.append(r"[0-9]{4}-[0-9]{2}(?:-[0-9]{2})?")
    if separator:
        alternatives.append(r"[^\W_]+")
    else:
        alternatives.append(r"[0-9]+|[a-z]" if is_wave_first else r"[0-9]{4}|(?<![0-9])[0-9]+")
    wave, variable = f"(?P<wave>{'|'.join(alternatives)})", "(?P<variable>.+?)"
    fields = re.escape(separator).join((wave, variable) if is_wave_first else (variable, wave))
    return re.compile(re.escape(prefix) + fields + re.escape(suffix), re.I)
