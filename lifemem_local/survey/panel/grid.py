"""Aligns the rows of a study's data files to one row per respondent and wave."""

import re
from collections.abc import Collection, Iterator, Sequence
from copy import copy
from itertools import islice

import numpy as np

from lifemem_local.config.settings import Settings
from lifemem_local.core.codes import TOTAL, get_natural_sort_key, parse_number
from lifemem_local.core.errors import UserError, format_suggestion
from lifemem_local.core.formatting import format_quoted_list
from lifemem_local.core.types import Ints
from lifemem_local.survey.panel.layout import ColumnLocation, DataFile, Layout
from lifemem_local.survey.panel.waves import get_wave_key, sort_waves
from lifemem_local.survey.readers.columns import Column

MAX_WAVES = 1000
MAX_CELLS = 50_000_000  # Respondents times waves.
_DEFAULT_WAVE = "1"  # The wave of a cross-sectional file.
_MAX_REPORTED_ROWS = 3  # Per file and kind of error.
_QUALTRICS_HEADER = re.compile(r'response id|\{"ImportId".*', re.I)  # In concatenated exports.
_ROUNDED_ID = re.compile(r"[0-9](?:[.,][0-9]{1,5})?E\+(?:1[1-9]|[2-9][0-9])")
Rows = Ints | slice


class Waves:
    """The `names` of all waves in chronological order, and the study's `selected_indices`."""

    def __init__(self, layout: Layout, settings: Settings) -> None:
        names = _collect_wave_names(layout, settings.data.missing)
        file_name, selected = layout.data_files[0].source.name, settings.design.waves
        if len(names) > MAX_WAVES:
            raise UserError(
                f"{file_name} has {len(names):,} waves, and the limit is {MAX_WAVES:,}. Check that"
                " data.wave names the survey's rounds, not the time of each interview."
            )
        files = settings.data.files
        declared_order = list(files) if isinstance(files, dict) else selected
        self.names = sort_waves(names or [_DEFAULT_WAVE], declared_order, file_name)
        self._indices = {get_wave_key(wave): index for index, wave in enumerate(self.names)}
        self.errors = [
            f'{settings.source}: design.waves has "{wave}", which is not in the data.'
            + (format_suggestion(wave, self.names) if parse_number(wave) is None else "")
            + f" The waves are {format_quoted_list(self.names, 30)}."
            for wave in selected or ()
            if self.get_index(wave) < 0
        ]
        indices = set(map(self.get_index, self.names if selected is None else selected))
        self.selected_indices = sorted(indices - {-1})
        if not self.selected_indices:
            message = f"{settings.source}: design.waves is empty. List some, or remove the line."
            raise UserError(*self.errors or [message])

    def get_index(self, wave: str) -> int:
        """Return the index of `wave` in `names`, or -1."""
        return self._indices.get(get_wave_key(wave), -1)

    def covers(self, location: ColumnLocation, wave_indices: Collection[int]) -> bool:
        return location.wave is None or self.get_index(location.wave) in wave_indices


def _collect_wave_names(layout: Layout, missing_codes: Collection[str]) -> list[str]:
    """Return the first spelling of each wave in the wave columns, file list and column names."""
    waves: list[str | None] = []
    for file in layout.data_files:
        if file.wave_name is not None:
            column, has_id = (
                file.columns[file.wave_name],
                file.columns[file.id_name].get_filled_mask(),
            )
            values = [column.values[index] for index in np.unique(column.index[has_id])]
            waves += [value for value in values if value and value not in missing_codes]
    waves += [file.wave for file in layout.data_files]
    waves += [location.wave for locations in layout.locations.values() for location in locations]
    names: dict[str, str] = {}
    for wave in dict.fromkeys(waves):
        if wave is not None:
            names.setdefault(get_wave_key(wave), wave)
    if len({wave.isupper() for wave in names.values()}) > 1 and max(map(len, names)) == 1:
        return list(names)  # Lower case, given "a_sex" in one file and "B_SEX" in the next.
    return list(names.values())


class Grid:
    """One row for each (respondent, wave) in the files, restricted to `wave_indices`."""

    def __init__(self, files: Sequence[DataFile], waves: Waves) -> None:
        self._files, self._waves = files, waves
        ids = {value for file in files for value in file.columns[file.id_name].values}
        self.respondent_ids = sorted(ids - {""}, key=get_natural_sort_key)
        if len(self.respondent_ids) * len(waves.names) > MAX_CELLS:
            raise UserError(
                f"{files[0].source.name} has {len(self.respondent_ids):,} people and"
                f" {len(waves.names):,} waves, and the limit is {MAX_CELLS:,} for the two"
                " multiplied. Keep fewer."
            )
        index_by_id = {value: index for index, value in enumerate(self.respondent_ids)}
        # For each row of each file, its respondent index and wave index, or -1.
        self._file_respondents: dict[DataFile, Ints] = {}
        self._file_waves: dict[DataFile, Ints] = {}
        for file in files:
            column = file.columns[file.id_name]
            lookup = np.array([index_by_id.get(value, -1) for value in column.values], np.int32)
            self._file_respondents[file] = lookup[column.index]
            if file.wave_name:
                column = file.columns[file.wave_name]
                lookup = np.array(list(map(waves.get_index, column.values)), np.int32)
                self._file_waves[file] = lookup[column.index]
        self._assign_rows(waves.selected_indices)

    def select_waves(self, wave_indices: Sequence[int]) -> Grid:
        """Return a grid of the same respondents in other waves."""
        grid = copy(self)
        grid._assign_rows(wave_indices)
        return grid

    def _assign_rows(self, wave_indices: Sequence[int]) -> None:
        self.wave_indices = wave_indices
        has_row = np.zeros((len(self.respondent_ids), len(self._waves.names)), dtype=bool)
        for file in self._files:
            if file.wave_name or file.wave or not self._file_waves:  # Skips static files.
                has_row[self._locate_rows(file, file.wave)[1:]] = True
        self.row_respondent, self.row_wave = np.nonzero(has_row)
        waves = np.flatnonzero(has_row.any(axis=0)).tolist()
        self.rows_by_wave = {wave: np.flatnonzero(self.row_wave == wave) for wave in waves}
        self._row_indices = np.full(has_row.shape, -1, dtype=np.intp)
        self._row_indices[has_row] = np.arange(len(self.row_respondent))
        self._row_mappings: dict[tuple[DataFile, str | None], tuple[Rows, Rows]] = {}

    def map_rows(self, location: ColumnLocation) -> tuple[Rows, Rows]:
        """Return the file rows of `location`, and the grid rows that they correspond to."""
        key = location.data_file, location.wave
        if key not in self._row_mappings:
            file_rows, respondents, waves = self._locate_rows(*key)
            grid_rows = self._row_indices[respondents, waves]
            order = np.flatnonzero(grid_rows >= 0)
            order = order[np.argsort(grid_rows[order], kind="stable")]
            self._row_mappings[key] = _to_slice(file_rows[order]), _to_slice(grid_rows[order])
        return self._row_mappings[key]

    def _locate_rows(self, file: DataFile, wave: str | None) -> tuple[Ints, Ints, Ints]:
        """Return (file row, respondent index, wave index) arrays for `wave`, or for every wave."""
        indices = [
            index
            for index in self.wave_indices
            if wave is None or index == self._waves.get_index(wave)
        ]
        respondents = self._file_respondents[file]
        if file.wave_name:
            rows = np.flatnonzero((respondents >= 0) & np.isin(self._file_waves[file], indices))
            return rows, respondents[rows], self._file_waves[file][rows]
        rows = np.flatnonzero(respondents >= 0)
        waves = np.repeat(np.array(indices, dtype=np.int32), len(rows))
        rows = np.tile(rows, len(indices))
        return rows, respondents[rows], waves

    def validate_rows(self, file: DataFile) -> list[str]:
        """Return errors for invalid ids, answers without an id or wave, and conflicting rows."""
        source, respondents = file.source, self._file_respondents[file]
        waves = self._file_waves.get(file, np.zeros_like(respondents))
        key_names = file.id_name, file.wave_name
        columns = [column for name, column in file.columns.items() if name not in key_names]
        errors = list(islice(_validate_ids(file), _MAX_REPORTED_ROWS))
        unkeyed_rows = np.flatnonzero((respondents < 0) | (waves < 0))
        if len(unkeyed_rows) and columns:
            has_answer = np.any(
                [column.get_filled_mask()[unkeyed_rows] for column in columns], axis=0
            )
            for row in unkeyed_rows[has_answer][:_MAX_REPORTED_ROWS]:
                key_name = file.id_name if respondents[row] < 0 else file.wave_name
                errors.append(
                    f'{source.name}, row {row + source.first_row} has answers but no "{key_name}".'
                    " Fill it in, or delete the row."
                )
        is_selected = np.isin(waves, self.wave_indices) | (not file.wave_name)
        rows = np.flatnonzero((respondents >= 0) & is_selected)
        row_keys = respondents[rows].astype(np.int64) * len(self._waves.names) + waves[rows]
        conflicts = _find_conflicting_rows(rows, row_keys, columns)
        for first, second in conflicts[:_MAX_REPORTED_ROWS]:
            wave = self._waves.names[waves[first]] if file.wave_name else file.wave
            scope = f" for wave {wave}" if wave else ""
            hint = "" if wave else " If each row is one wave, name the wave column in data.wave."
            errors.append(
                f'{source.name}: id "{self.respondent_ids[respondents[first]]}" has two different'
                f" rows{scope}, rows {first + source.first_row} and {second + source.first_row}."
                f" Keep one.{hint}"
            )
        if (unreported_count := len(conflicts) - _MAX_REPORTED_ROWS) > 0:
            errors[-1] += f" {unreported_count:,} more rows are repeated in that way."
        return errors


def _find_conflicting_rows(rows: Ints, row_keys: Ints, columns: list[Column]) -> Ints:
    """Return the pairs of `rows` that have equal `row_keys` but differ in one of `columns`."""
    order = np.argsort(row_keys, kind="stable")
    duplicates = np.flatnonzero(np.diff(row_keys[order]) == 0)
    first, second = rows[order[duplicates]], rows[order[duplicates + 1]]
    differs = np.zeros(len(duplicates), dtype=bool)
    for column in columns if len(duplicates) else ():
        value_ids = np.unique(np.array(column.values, dtype=object), return_inverse=True)[1]
        differs |= value_ids[column.index[first]] != value_ids[column.index[second]]
    return np.column_stack([first, second])[differs]


def _validate_ids(file: DataFile) -> Iterator[str]:
    column = file.columns[file.id_name]
    for index, value in enumerate(column.values):
        if TOTAL.fullmatch(value) or _QUALTRICS_HEADER.fullmatch(value) or value == file.id_name:
            cause = "which is a total or a header, not a person. Delete the row"
        elif _ROUNDED_ID.fullmatch(value):
            cause = "which a spreadsheet has rounded. Export the data again, with ids as text"
        else:
            continue
        row = np.argmax(column.index == index) + file.source.first_row
        yield f'{file.source.name}, row {row} has the id "{value}", {cause}.'


def _to_slice(rows: Ints) -> Rows:
    """Return evenly spaced `rows` as a slice, which indexes a column without copying it."""
    if len(rows) > 1 and (step := int(rows[1] - rows[0])) > 0 and (np.diff(rows) == step).all():
        return slice(int(rows[0]), int(rows[-1]) + 1, step)
    return rows
