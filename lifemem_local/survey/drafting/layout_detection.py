"""Detects a survey's id column, wave column and layout, for `init`.

Column names propose the candidates, and the values decide between them.
"""

import re
import shlex
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import islice, takewhile
from pathlib import Path
from typing import NamedTuple

import numpy as np

from lifemem_local.config.settings import DataSettings
from lifemem_local.core.codes import get_natural_sort_key
from lifemem_local.core.errors import UserError
from lifemem_local.core.formatting import format_quoted_list
from lifemem_local.core.types import NO_ANSWER, Ints
from lifemem_local.survey.drafting.wide_detection import detect_pattern, encode_jointly, strip_wave
from lifemem_local.survey.panel.codebook import CodebookEntry
from lifemem_local.survey.panel.linkage import compute_stability, get_id_rank, is_trait
from lifemem_local.survey.panel.waves import sort_stages, sort_waves
from lifemem_local.survey.readers.columns import Source
from lifemem_local.survey.readers.sources import ROW_NUMBER

_WAVE_NAME = re.compile(
    r"(?:s|survey_?|study_?)?(?:wave|year|round|time|period|sweep|date)|t|welle"
    r"|redcap_event_name|visit|time_?point|session"
)
_DATE = re.compile(r"[0-9]{1,4}[-/.][0-9]{1,2}[-/.][0-9]{2}")
MAX_WAVE_COUNT = 200
MAX_ID_CANDIDATES, MAX_SAMPLED_COLUMNS = 20, 30

Values = dict[str, Ints]  # By case-folded column name: `encode_jointly`, over all files' rows.


class DetectedLayout(NamedTuple):
    data: DataSettings
    description: str
    alternatives: list[str]  # Sentences that name another plausible layout, and its options.


def detect_layout(sources: dict[Path, Source], data: DataSettings) -> DetectedLayout:
    """Fill in the layout fields that `data` leaves unset. `columns=""` means a single wave."""
    headers = [{name.casefold(): name for name in s.names if name} for s in sources.values()]
    # The columns of every file: from the case-folded name to its spelling in the first file.
    shared = {key: name for key, name in headers[0].items() if all(key in h for h in headers)}
    if not shared:
        raise UserError("The files have no column in common, so people cannot be matched by id.")
    is_numbered = data.id.casefold() == ROW_NUMBER and len(sources) == 1 and not data.wave
    if data.id and data.id.casefold() not in shared and not is_numbered:
        names = format_quoted_list(list(shared))
        raise UserError(f'"{data.id}" is not a column of every file. They share {names}.')
    alternatives: list[str] = []
    if not is_numbered and not (data.id and (data.wave or data.columns is not None)):
        data, alternatives = _detect_key_columns(list(sources.values()), headers, shared, data)
    if data.wave:
        return DetectedLayout(data, f'long, with the wave in "{data.wave}"', alternatives)

    id_key, pattern = data.id.casefold(), data.columns
    id_note = "" if id_key in shared else ", with each row's number as its id"
    if pattern is None:
        names_by_file = [[header[key] for key in header if key != id_key] for header in headers]
        pattern, notes = detect_pattern(list(sources.values()), names_by_file)
        alternatives += notes
    data = replace(data, columns=pattern or None)
    if pattern:
        layout = "wide" if len(sources) == 1 else "one file a wave"
        description = f'{layout}, with names such as "{pattern}"{id_note}'
    elif len(sources) == 1:
        description = f"a single wave{id_note}"
    else:
        files = dict(zip(_extract_wave_names(list(sources)), sources, strict=True))
        waves = sort_waves(files, sort_stages(files) or list(files), "")
        data = replace(data, files={wave: files[wave] for wave in waves})
        description = f"one file a wave, in the order {', '.join(waves)}"
    return DetectedLayout(data, description, alternatives)


def _detect_key_columns(
    sources: list[Source], headers: list[dict[str, str]], names: dict[str, str], data: DataSettings
) -> tuple[DataSettings, list[str]]:
    """Set `id` and `wave` to the candidates under which the answers are most stable."""
    named_waves = [key for key in names if _WAVE_NAME.fullmatch(key)]
    named_waves.sort(key=lambda key: ("wave" not in key and "round" not in key, "date" in key))
    ranks = {key: rank for key in names if (rank := get_id_rank(key)) is not None}
    id_keys = [data.id.casefold()] if data.id else sorted(ranks, key=ranks.__getitem__)
    id_keys = id_keys[:MAX_ID_CANDIDATES]
    sampled = [*list(names)[:MAX_SAMPLED_COLUMNS], *filter(is_trait, names)]
    given_wave = [key for key in names if key == (data.wave or "").casefold()]
    keys = list(dict.fromkeys([*id_keys, *given_wave, *named_waves, *sampled]))
    tables = [s.read([h[key] for key in keys]) for s, h in zip(sources, headers, strict=True)]
    columns = {key: [t[h[key]] for t, h in zip(tables, headers, strict=True)] for key in keys}
    values = {key: np.concatenate(encode_jointly(columns[key])) for key in keys}
    file_indices = np.repeat(range(len(sources)), [len(c.index) for c in columns[keys[0]]])

    can_number_rows = len(sources) == 1 and not data.wave and not data.id
    # A column whose name merely ends in "id" must also have the values of one.
    id_keys = [k for k in id_keys if data.id or ranks[k] < 2 or _count_distinct(values[k]) > 10]
    if is_unnamed := not id_keys:
        id_keys = [next((key for key in names if key not in named_waves), keys[0])]
        texts, first = set(columns[id_keys[0]][0].values), values[id_keys[0]]
        is_id_like = first.min(initial=0) >= 0 and not any(
            "." in t or _DATE.match(t) for t in texts
        )
        if can_number_rows and not (is_id_like and (named_waves or _is_long_enough(first))):
            return replace(data, id=ROW_NUMBER), []

    wave_keys = [] if data.columns is not None else given_wave or [*named_waves, *sampled]
    candidates = []
    for id_key in id_keys:
        matches = _find_wave_keys(values, file_indices, id_key, wave_keys, named_waves + given_wave)
        for wave_key in islice(matches, 1):
            waves = values[wave_key] if wave_key else file_indices
            others = [key for key in keys if key not in (*id_keys, wave_key)]
            candidates.append((id_key, wave_key, _score_linkage(values, id_key, waves, others)))
    if not candidates:
        if data.wave or data.columns is not None:  # The reader reports the conflicting rows.
            return replace(data, id=data.id or names[id_keys[0]]), []
        if is_unnamed and can_number_rows:
            return replace(data, id=ROW_NUMBER), []
        raise UserError(
            f'{sources[0].name}: "{names[id_keys[0]]}" looks like the id, but it repeats and no'
            " column tells its rows apart. Name the columns, as in: lifemem init FILE --id pid"
            " --wave year (or --id _n, if each row is another person)"
        )

    def format_options(id_key: str, wave_key: str | None) -> str:
        wave_options = ["--wave", names[wave_key]] if wave_key else []
        return shlex.join(["--id", names[id_key], *wave_options])

    # The name's rank decides unless another candidate's linkage is clearly better.
    best_score = max(score for _, _, score in candidates)
    close = [candidate for candidate in candidates if candidate[2] >= best_score - 0.2]
    (id_key, wave_key, score), alternatives = close[0], []
    if wave_key and wave_key not in (*named_waves, *given_wave) and can_number_rows:
        options = format_options(id_key, wave_key)
        if is_unnamed and score < 0.5:  # Such as household and person numbers.
            return replace(data, id=ROW_NUMBER), [f"If rows are waves of a person, use: {options}"]
        alternatives.append("If each row is another person, use: --id _n")
    for other in close[1:2] if score >= 0 else ():
        options = format_options(*other[:2])
        alternatives.append(f'If "{names[other[0]]}" identifies people, use: {options}')
    if score == -1 and _count_distinct(values[wave_key] if wave_key else file_indices) > 1:
        alternatives.append(
            f'No value of "{names[id_key]}" is in two waves. Name the id with --id.'
        )
    wave = data.wave or (names[wave_key] if wave_key else None)
    return replace(data, id=data.id or names[id_key], wave=wave), alternatives


def _count_distinct(values: Ints) -> int:
    return len(np.unique(values[values != NO_ANSWER]))


def _is_long_enough(ids: Ints) -> bool:
    """Whether an unnamed column has the cardinality of an id: all distinct, or 120 values."""
    return _count_distinct(ids) >= min(len(ids), 120)


def _find_wave_keys(
    values: Values, file_indices: Ints, id_key: str, keys: list[str], named_keys: list[str]
) -> Iterator[str | None]:
    """Yield the columns that distinguish one id's rows, best first. None means one row a file."""
    rows = np.flatnonzero(values[id_key] != NO_ANSWER)
    ids, files = values[id_key][rows].astype(np.int64) << 32, file_indices[rows]
    cardinality = {key: _count_distinct(values[key][rows]) for key in keys if key != id_key}
    if len(rows) and _count_distinct(ids + files) >= 0.98 * len(rows):
        for key in filter(cardinality.__contains__, named_keys):
            per_file = [_count_distinct(values[key][rows[files == i]]) for i in np.unique(files)]
            if set(per_file) == {1} and (len(per_file) > 1 or "wave" in key):
                yield key
            elif "wave" in key and cardinality[key] <= MAX_WAVE_COUNT and cardinality[key] > 1:
                yield key  # An id that is new in each wave.
        yield None
    for key in sorted(cardinality, key=lambda key: 0 if key in named_keys else cardinality[key]):
        # A named wave column may have repeated rows, which the reader merges or reports.
        minimum = 0 if key == "redcap_event_name" else 0.6 if key in named_keys else 1
        pair_count = _count_distinct(ids + values[key][rows] + 1)
        if pair_count >= minimum * len(rows) and cardinality[key] <= MAX_WAVE_COUNT:
            yield key


def _score_linkage(values: Values, id_key: str, waves: Ints, keys: list[str]) -> float:
    """Return the mean stability of the three most stable of `keys`, or -1 if nobody is linked."""
    order = np.lexsort((waves, values[id_key]))
    ids = values[id_key][order]
    is_linked = (np.diff(ids) == 0) & (np.diff(waves[order]) != 0) & (ids[1:] != NO_ANSWER)
    first, second = order[:-1][is_linked], order[1:][is_linked]
    if not len(first):
        return -1.0
    if _count_distinct(ids) + len(first) < 0.98 * np.count_nonzero(ids != NO_ANSWER):
        return -0.5  # Several rows of one wave share an id, as a household's members do.
    stabilities = [compute_stability(values[key][first], values[key][second]) for key in keys]
    best = sorted(value for value in stabilities if not np.isnan(value))[-3:]
    return max(0.0, float(np.mean(best))) if best else 0.0


def _extract_wave_names(paths: Sequence[Path]) -> list[str]:
    """Return the part in which file or directory names differ: "1" and "2" for w1.csv, w2.csv."""
    for names in ([path.name for path in paths], [path.parent.name for path in paths]):
        tokens = [re.findall(r"[0-9]+|[^\W\d_]+|[\W_]", name) for name in names]
        prefix_length = _count_common_prefix(tokens)
        suffix_length = _count_common_prefix([row[prefix_length:][::-1] for row in tokens])
        waves = ["".join(row[prefix_length : len(row) - suffix_length]) for row in tokens]
        if all(waves) and len({wave.casefold() for wave in waves}) == len(paths):
            return waves
    return [str(number) for number in range(1, len(paths) + 1)]


def _count_common_prefix(rows: list[list[str]]) -> int:
    return len(list(takewhile(lambda items: len(set(items)) == 1, zip(*rows, strict=False))))


def match_renamed_columns(
    data: DataSettings, sources: dict[Path, Source]
) -> dict[str, CodebookEntry]:
    """Return an entry for each label that columns of different names have in different waves."""
    if not isinstance(data.files, dict):
        return {}
    columns_by_label: dict[str, dict[str, str]] = defaultdict(dict)
    name_counts = Counter(name.casefold() for source in sources.values() for name in source.names)
    for wave, path in data.files.items():
        source = sources[path]
        labels = {n: strip_wave(source.get_metadata(n).label).casefold() for n in source.names}
        label_counts = Counter(labels.values())
        for name, label in labels.items():
            if label and label_counts[label] == 1 and name_counts[name.casefold()] == 1:
                columns_by_label[label][wave] = name
    matches = {next(iter(c.values())): c for c in columns_by_label.values() if len(c) > 1}
    names = sorted(matches, key=get_natural_sort_key)
    return {name.casefold(): CodebookEntry(name, columns=matches[name]) for name in names}
