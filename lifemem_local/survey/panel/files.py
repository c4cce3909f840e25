"""Opens and aligns a study's data files, and gathers each variable's answers from them."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from fnmatch import fnmatchcase

import numpy as np
from numpy.typing import NDArray
lazy import pandas as pd

from lifemem_local.config.settings import Settings
from lifemem_local.core.codes import (
    MAX_REPORTED_ERRORS,
    get_natural_sort_key,
    parse_number,
    truncate_errors,
)
from lifemem_local.core.errors import UserError, format_suggestion
from lifemem_local.core.formatting import format_quoted_list
from lifemem_local.core.types import NO_ANSWER, Ints
from lifemem_local.survey.panel.codebook import CodebookEntry, read_codebook
from lifemem_local.survey.panel.grid import Grid, Waves
from lifemem_local.survey.panel.harmonization import (
    CodeHarmonizer,
    is_placeholder,
    normalize_numbers,
)
from lifemem_local.survey.panel.identifiers import classify_identifier
from lifemem_local.survey.panel.layout import ColumnLocation, DataFile, Layout, find_layout
from lifemem_local.survey.readers.columns import get_index_dtype
from lifemem_local.survey.readers.sources import (
    ROW_NUMBER,
    FrameSource,
    RowNumberSource,
    open_source,
)

_MAX_WARNINGS_PER_GROUP = 3
_MIN_CONSTANT_WAVE_SIZE = 20  # In a smaller wave, equal answers can be chance.


@dataclass(frozen=True)
class Roles:
    """The variable keys (case-folded names) in each role."""

    profile: list[str]
    targets: list[str]
    events: list[str]
    groups: list[str]
    weight: str | None

    @property
    def question_keys(self) -> list[str]:
        return list(dict.fromkeys(self.profile + self.targets + self.events + self.groups))


def resolve_roles(layout: Layout, settings: Settings, errors: list[str]) -> Roles:
    """Match the names in the settings to variables. Invalid names add to `errors`."""
    variables, source = settings.variables, settings.source
    all_keys = sorted(layout.names, key=get_natural_sort_key)
    reserved_keys = {(name or "").casefold() for name in (settings.data.id, settings.data.wave)}

    def resolve_names(setting: str, names: tuple[str, ...]) -> list[str]:
        is_exclusion, keys = setting == "variables.exclude", []
        allows_globs = is_exclusion or setting == "variables.events"
        for name in names:
            key = name.casefold()
            if key in layout.names:
                keys.append(key)
            elif allows_globs and any(character in name for character in "*?["):
                matches = [candidate for candidate in all_keys if fnmatchcase(candidate, key)]
                keys += matches
                if not matches and not is_exclusion:
                    errors.append(
                        f'{source}: "{name}" in {setting} matches no variable. Remove it.'
                    )
            elif key not in reserved_keys:
                candidates = (
                    list(layout.names.values()) if len(errors) < MAX_REPORTED_ERRORS else []
                )
                listing = f" The variables are {format_quoted_list(candidates)}."
                hint = format_suggestion(name, candidates) or listing
                errors.append(f'{source}: {setting} has "{name}", which is not in the data.{hint}')
            elif not is_exclusion:
                errors.append(
                    f'{source}: {setting} has "{name}", the id or wave column. Remove it.'
                )
        return list(dict.fromkeys(keys))

    profile = groups = resolve_names("variables.profile", variables.profile)
    targets = resolve_names("variables.targets", variables.targets)
    if variables.groups is not None:
        groups = resolve_names("variables.groups", variables.groups)
    weight = resolve_names("data.weight", (settings.data.weight,) if settings.data.weight else ())
    for key in targets:
        if key in profile or key in groups:
            role = "profile" if key in profile else "groups"
            errors.append(
                f'{source}: "{layout.names[key]}" is in both variables.targets and'
                f" variables.{role}, but a target's answers are hidden. Remove it from one."
            )
    events = all_keys
    if variables.events is not None:
        events = resolve_names("variables.events", variables.events)
    excluded = {*profile, *targets, *weight, *resolve_names("variables.exclude", variables.exclude)}
    events = [key for key in events if key not in excluded]
    return Roles(profile, targets, events, groups, weight[0] if weight else None)


class SurveyFiles:
    """A study's open data files. `errors` accumulate, so that the user sees them all at once."""

    def __init__(
        self,
        settings: Settings,
        frame: pd.DataFrame | None = None,
        codebook: Mapping[str, CodebookEntry] | None = None,
    ) -> None:
        self.settings = settings
        self.errors: list[str] = []
        self._warnings: list[str] = []
        self.codebook = codebook or {}
        if not codebook and (path := settings.data.codebook):
            with self.collect_errors():
                self.codebook = read_codebook(path, settings.data.encoding, self.errors)
        data_files = self._open_files(frame)
        with self.collect_errors(is_fatal=True):
            self.layout = find_layout(data_files, settings, self.codebook)
            self.roles = roles = resolve_roles(self.layout, settings, self.errors)
            self.variable_keys = roles.question_keys + ([roles.weight] if roles.weight else [])
            for key in self.variable_keys:
                self.errors += self.layout.errors.get(key, ())
            self.waves = self._load_columns()
        self.errors += self.waves.errors
        self.grid = Grid(data_files, self.waves)
        for file in data_files:
            self.errors += self.grid.validate_rows(file)

    @contextmanager
    def collect_errors(self, *, is_fatal: bool = False) -> Iterator[None]:
        """Add a `UserError` from the block to `errors`. If `is_fatal`, raise all of them."""
        try:
            yield
        except UserError as error:
            if is_fatal and not self.errors:
                raise  # Preserves the subclass.
            self.errors += error.problems
            if is_fatal:
                self.raise_errors()

    def get_warnings(self) -> list[str]:
        """Return the first few warnings about the files, reused names and constant waves."""
        groups = (
            [text for file in self.layout.data_files for text in file.source.warnings],
            list(filter(None, map(self.layout.warnings.get, self.variable_keys))),
            self._warnings,
        )
        warnings = []
        for group in (list(dict.fromkeys(texts)) for texts in groups):
            warnings += group[:_MAX_WARNINGS_PER_GROUP]
            if (omitted_count := len(group) - _MAX_WARNINGS_PER_GROUP) > 0:
                warnings[-1] += f" There are {omitted_count:,} more such warnings."
        return warnings

    def classify_identifier(self, key: str) -> str | None:
        if self.get_entry(key).is_identifier:
            return "personal identifiers"
        return classify_identifier(self.layout.locations[key])

    def raise_errors(self) -> None:
        if self.errors:
            raise UserError(*truncate_errors(self.errors))

    def get_entry(self, key: str) -> CodebookEntry:
        return self.codebook.get(key, CodebookEntry(self.layout.names[key]))

    def gather_answers(
        self, harmonizer: CodeHarmonizer, grid: Grid, has_answer: NDArray[np.bool_] | None = None
    ) -> Ints:
        """Return an index into `harmonizer.codes`, or NO_ANSWER, for each row of `grid`.

        Sets `has_answer` for the rows that are answered in a non-static column.
        """
        locations = [
            location
            for location in self.layout.locations[harmonizer.entry.variable.casefold()]
            if self.waves.covers(location, grid.wave_indices)
        ]
        locations.sort(key=lambda location: self.waves.get_index(location.wave or ""))
        harmonizer.detect_missing_markers([location.column.values for location in locations])
        lookups = []
        for location in locations:
            metadata = location.data_file.source.get_metadata(location.column_name)
            lookups.append(
                harmonizer.encode_values(location.column.values, metadata, location.wave)
            )
        dtype = get_index_dtype(len(harmonizer.codes))
        answers = np.full(len(grid.row_respondent), NO_ANSWER, dtype)
        for location, lookup in zip(locations, lookups, strict=True):
            file_rows, rows = grid.map_rows(location)
            current = lookup.take(location.column.index[file_rows])
            if location is not locations[0]:
                previous = answers[rows]
                conflicts = (previous != current) & (previous != NO_ANSWER) & (current != NO_ANSWER)
                if conflicts.any():
                    self._report_conflict(locations, location, grid, int(conflicts.argmax()))
                current = np.where(current == NO_ANSWER, previous, current)
            answers[rows] = current
        self._drop_constant_waves(answers, harmonizer, grid)
        for location in locations:
            if has_answer is not None and not location.is_static:
                rows = grid.map_rows(location)[1]
                has_answer[rows] |= answers[rows] != NO_ANSWER
        return answers

    def _drop_constant_waves(self, answers: Ints, harmonizer: CodeHarmonizer, grid: Grid) -> None:
        """Clear a wave filled with one unlabelled number that is uncommon in the other waves."""
        for wave, rows in grid.rows_by_wave.items() if len(grid.rows_by_wave) > 1 else ():
            index = answers[rows[0]]
            if index == NO_ANSWER or len(rows) < _MIN_CONSTANT_WAVE_SIZE:
                continue
            if (answers[rows[:_MIN_CONSTANT_WAVE_SIZE]] != index).any() or (
                answers[rows] != index
            ).any():
                continue
            code = harmonizer.codes[index]
            label = harmonizer.entry.values.get(code) or harmonizer.labels.get(code, code)
            if parse_number(code) is None or not is_placeholder(code, label):
                continue
            other_waves = [answers[other] for other in grid.rows_by_wave.values()]
            varied = [column[column != NO_ANSWER] for column in other_waves]
            varied = [column for column in varied if len(column) and column.min() < column.max()]
            if varied and (np.concatenate(varied) == index).mean() < 0.5:
                answers[rows] = NO_ANSWER
                self._warnings.append(
                    f'"{harmonizer.entry.variable}" is {code} for everyone in wave'
                    f" {self.waves.names[wave]}, so it is treated as not asked there. If {code} is"
                    " a real answer, label it under values in the codebook."
                )

    def _open_files(self, frame: pd.DataFrame | None) -> list[DataFile]:
        data, source = self.settings.data, self.settings.source
        error_count = len(self.errors)
        if not data.id:
            self.errors.append(f'{source}: data.id is not set. Name the id column: id = "pid"')
        files = []
        if frame is not None:
            files.append(DataFile(FrameSource(frame)))
        elif not data.files:
            self.errors.append(f'{source}: data.files is not set. Add files = ["panel.csv"]')
        else:
            key_names = [name for name in (data.id, data.wave) if name]
            paths = (
                data.files.items()
                if isinstance(data.files, dict)
                else [(None, path) for path in data.files]
            )
            for wave, path in paths:
                with self.collect_errors():
                    files.append(DataFile(open_source(path, key_names, data.encoding), wave))
        if len(self.errors) > error_count:
            self.raise_errors()
        uses_row_numbers = data.id == ROW_NUMBER and len(files) == 1 and not data.wave
        if uses_row_numbers and not files[0].find_column(ROW_NUMBER):
            return [DataFile(RowNumberSource(files[0].source), files[0].wave)]
        return files

    def _load_columns(self) -> Waves:
        """Read the columns of the study's variables and waves, and return the waves."""
        layout, data = self.layout, self.settings.data
        # The waves of a long file are unknown until its wave column has been read.
        waves = None if data.wave else Waves(layout, self.settings)
        selected: dict[DataFile, dict[str, None]] = {file: {} for file in layout.data_files}
        multiselect_names: set[str] = set()
        for key in self.variable_keys:
            if self.get_entry(key).is_multiselect:
                multiselect_names.update(location.column_name for location in layout.locations[key])
            wave_indices = waves.selected_indices if waves else []
            if waves and (key in self.roles.profile or key in self.roles.groups):
                wave_indices = [*range(wave_indices[0]), *wave_indices]  # Earlier waves fill gaps.
            for location in layout.locations[key]:
                if waves is None or waves.covers(location, wave_indices):
                    selected[location.data_file][location.column_name] = None
        for file, names in selected.items():
            source, key_names = file.source, filter(None, (file.id_name, file.wave_name))
            file.columns = columns = source.read(list(dict.fromkeys([*key_names, *names])))
            for name in names if source.separator is not None else ():
                if name in multiselect_names:
                    continue
                context = f'{source.name}, column "{name}"'
                with self.collect_errors():
                    columns[name] = normalize_numbers(
                        columns[name], source.separator, data.decimal, context
                    )
        return waves or Waves(layout, self.settings)

    def _report_conflict(
        self, locations: list[ColumnLocation], second: ColumnLocation, grid: Grid, index: int
    ) -> None:
        """Report that the answer at `index` of the rows of `second` contradicts another column."""
        rows = np.arange(len(grid.row_respondent))
        row = rows[grid.map_rows(second)[1]][index]
        first = next(location for location in locations if row in rows[grid.map_rows(location)[1]])
        self.errors.append(
            f'Id "{grid.respondent_ids[grid.row_respondent[row]]}" has two different answers for'
            f' wave {self.waves.names[grid.row_wave[row]]}: "{first.column_name}" in'
            f' {first.data_file.source.name} and "{second.column_name}" in'
            f" {second.data_file.source.name}. Rename or remove one column. If each file is one"
            " wave, make data.files a table from wave to file."
        )
