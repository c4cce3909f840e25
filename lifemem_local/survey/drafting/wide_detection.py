"""Decides whether the numbers in column names are waves (health_2) or items of a scale (phq_2)."""

import re
import shlex
from collections import Counter, defaultdict
from collections.abc import Sequence

import numpy as np

from lifemem_local.core.codes import get_natural_sort_key
from lifemem_local.core.types import NO_ANSWER, Ints
from lifemem_local.survey.panel.linkage import MIN_TRAIT_STABILITY, compute_stability, is_trait
from lifemem_local.survey.panel.waves import split_column_names
from lifemem_local.survey.readers.columns import Column, Source

_PATTERNS = [
    *("{variable}_{wave}", "{wave}_{variable}", "{variable}.{wave}", "{variable} {wave}"),
    *("{variable}{wave}", "w{wave}{variable}", "r{wave}{variable}"),
]
_ITEM_NUMBER = re.compile(r"[a-z]{0,2}[0-9]*[a-z]?_?")
MAX_SAMPLED_STEMS = 10

Stems = dict[str, dict[str, str]]  # Column names by case-folded variable, then by wave.


def detect_pattern(sources: list[Source], headers: list[list[str]]) -> tuple[str | None, list[str]]:
    """Return the `data.columns` pattern, if any, and sentences on other plausible layouts."""
    stems_by_pattern = {pattern: _group_by_stem(headers, pattern) for pattern in _PATTERNS}
    counts = {pattern: sum(map(len, stems.values())) for pattern, stems in stems_by_pattern.items()}
    pattern = max(counts, key=counts.__getitem__)
    stems = stems_by_pattern[pattern]
    if counts[pattern] < max(2, 0.3 * sum(map(len, headers))):
        return None, []
    waves = {wave for columns in stems.values() for wave in columns}
    is_marked = pattern[0] != "{" or not all(re.fullmatch(r"[0-9]{1,3}", wave) for wave in waves)
    if len(sources) > 1 or is_marked:  # Years, w1 or pre are not item numbers.
        return pattern, []
    first, second, *_ = next(iter(stems.values())).values()
    example = f'"{first}" and "{second}"'
    if _are_waves(sources[0], stems):
        return pattern, [f"If {example} are different questions, use: --single-wave"]
    notes = [f"If {example} are waves of one question, use: --columns {shlex.quote(pattern)}"]
    prefixes = {re.sub(r"(?<=[a-z]{3})[0-9]+$", "", stem) for stem in stems}
    if len(prefixes) == 1 < len(stems):  # stress1_2 may be wave 1, item 2.
        inner = first[: len(prefixes.pop())] + pattern.format(variable="{wave}", wave="{variable}")
        notes.append(
            f'If the first number in "{first}" is the wave: --columns {shlex.quote(inner)}'
        )
    return None, notes


def _group_by_stem(headers: list[list[str]], pattern: str) -> Stems:
    """Return the variables that repeat under `pattern`, or none if its waves are implausible."""
    parts = split_column_names([name for header in headers for name in header], pattern)
    if len(headers) > 1:  # At least two files must have waves, and no wave may be in two.
        file_waves = [{parts[n][1].casefold() for n in header if n in parts} for header in headers]
        are_disjoint = sum(map(len, file_waves)) == len(set().union(*file_waves))
        if sum(map(bool, file_waves)) < 2 or not are_disjoint:
            return {}
    stems: Stems = defaultdict(dict)
    for name, (variable, wave) in parts.items():
        # REDCap names a checkbox option owns___1. A variable is never just a number.
        if not variable.endswith("__") and not re.fullmatch(r"[0-9_]+", variable):
            stems[variable.casefold()][wave.casefold()] = name
    stems = {stem: columns for stem, columns in stems.items() if len(columns) > 1}
    waves = {wave for columns in stems.values() for wave in columns}
    if all(re.fullmatch(r"(19|20)[0-9]{2}", wave) for wave in waves):
        return stems
    has_words = any(len(wave) > 1 and wave.isalpha() for wave in waves)
    has_question_numbers = any(re.fullmatch(r"q[0-9]+", wave) for wave in waves)
    are_lettered_items = all(map(str.isalpha, waves)) and all(map(_ITEM_NUMBER.fullmatch, stems))
    min_stem_count = 3 if has_words else 2 if "}{" in pattern else 1
    if has_question_numbers or are_lettered_items or len(waves) > 40:
        return {}
    return stems if len(stems) >= min_stem_count else {}


def _are_waves(source: Source, stems: Stems) -> bool:
    """Test columns whose suffix is a bare number, from the strongest evidence to the weakest."""
    traits = list(filter(is_trait, stems))
    columns_by_stem = {
        stem: [stems[stem][wave] for wave in sorted(stems[stem], key=int)]
        for stem in [*traits, *stems][:MAX_SAMPLED_STEMS]
    }
    table = source.read([name for names in columns_by_stem.values() for name in names])
    series = {s: encode_jointly([table[n] for n in names]) for s, names in columns_by_stem.items()}
    stability = {stem: _average_stability(series[stem], lag=1) for stem in series}
    if measured := [stability[stem] for stem in traits[:MAX_SAMPLED_STEMS] if stability[stem] > -1]:
        return max(measured) >= MIN_TRAIT_STABILITY  # Else sex_1, sex_2 are household members.
    labels = [[source.get_metadata(n).label for n in stems[stem].values()] for stem in stems]
    if labelled := [group for group in labels if all(group)]:
        distinct = [{re.sub(r"[\W\d_]", "", strip_wave(t)).casefold() for t in g} for g in labelled]
        return 2 * sum(len(texts) == 1 for texts in distinct) > len(labelled)
    if traits:
        return True
    if all(re.fullmatch(r"[a-z]{1,2}[0-9]*_?", stem) for stem in stems):  # Q2_1
        return False
    if len({re.sub(r"[0-9]+$", "", stem) for stem in stems}) == 1 < len(stems):  # stress1_2
        return False
    last_numbers = Counter(max(map(int, columns)) for columns in stems.values())
    if 2 * max(last_numbers.values()) <= len(stems):  # Scales differ in length, and waves do not.
        return False
    if _has_dropouts(list(series.values())):
        return True
    row_count = len(next(iter(table.values())).index)
    if row_count >= 200 and -1 < max(stability.values()) < 0.15:  # Repeated questions correlate.
        return False
    if max(map(len, stems.values())) < 4 or len(stems) > 5:
        return True
    # A few long series: waves correlate less with distance, and the items of a scale do not.
    decays = [stability[s] - _average_stability(series[s], len(series[s]) - 1) for s in series]
    return float(np.mean(decays)) > 0.15


def _has_dropouts(series: list[list[Ints]]) -> bool:
    """Whether over 5% of rows answer the first column of some stem, and the last of none."""
    has_first, has_last = (np.any([s[i] != NO_ANSWER for s in series], axis=0) for i in (0, -1))
    return len(series) > 1 and (has_first & ~has_last).mean() > 0.05


def _average_stability(columns: list[Ints], lag: int) -> float:
    """Return the mean stability between columns that are `lag` apart, or -1 if it is unknown."""
    values = np.array(list(map(compute_stability, columns, columns[lag:], strict=False)))
    return float(np.nanmean(values)) if np.isfinite(values).any() else -1.0


def encode_jointly(columns: Sequence[Column]) -> list[Ints]:
    """Return each column as indices into all their sorted values, with NO_ANSWER where empty."""
    values = sorted(
        {v for column in columns for v in column.values} - {""}, key=get_natural_sort_key
    )
    indices = {value: index for index, value in enumerate(values)} | {"": NO_ANSWER}
    return [np.array([indices[v] for v in c.values], dtype=np.int32)[c.index] for c in columns]


def strip_wave(label: str) -> str:
    """Remove item and wave numbers: "S3Q1 GENERAL HEALTH-W1" becomes "GENERAL HEALTH"."""
    return re.sub(r"^S[0-9]+Q\w+ |[ -]+\(?W(?:ave )?[0-9]+\)?$", "", label, flags=re.I)
