"""Maps each variable to its columns, in long, wide or one-file-per-wave layouts."""

import re
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from lifemem_local.config.settings import Settings
from lifemem_local.core.codes import MAX_REPORTED_ERRORS
from lifemem_local.core.errors import UserError, format_suggestion
from lifemem_local.core.formatting import format_quoted_list
from lifemem_local.survey.panel.codebook import CodebookEntry
from lifemem_local.survey.panel.waves import get_wave_key, split_column_names
from lifemem_local.survey.readers.columns import Column, ColumnMetadata, Source
from lifemem_local.text.rewrite_validation import STOP_WORDS


@dataclass(eq=False)
class DataFile:
    source: Source
    wave: str | None = None  # Set if the whole file is one wave.
    id_name: str = ""
    wave_name: str | None = None  # The wave column of a long file.
    columns: dict[str, Column] = field(default_factory=dict)  # The columns read so far.

    def __post_init__(self) -> None:
        self._names_by_key: dict[str, list[str]] = defaultdict(list)
        for name in self.source.names:
            self._names_by_key[name.casefold()].append(name)

    def find_column(self, name: str) -> str | None:
        """Return the file's spelling of `name`. Raise `UserError` if two columns match."""
        matches = self._names_by_key.get(name.casefold(), [])
        if len(matches) > 1:
            raise UserError(f'{self.source.name} has two columns named "{name}". Rename one.')
        return matches[0] if matches else None


@dataclass(frozen=True)
class ColumnLocation:
    data_file: DataFile
    column_name: str
    wave: str | None = None  # None if the column covers every wave of its file.

    @property
    def column(self) -> Column:
        return self.data_file.columns[self.column_name]

    @property
    def is_static(self) -> bool:
        """Whether there is one value per respondent, which implies no participation in a wave."""
        return self.wave is None and self.data_file.wave_name is None


@dataclass(frozen=True)
class Layout:
    """The dictionaries are indexed by variable key, which is the case-folded name."""

    data_files: list[DataFile]
    names: dict[str, str]
    locations: dict[str, list[ColumnLocation]]
    errors: dict[str, list[str]]  # Reported only if the study uses the variable.
    warnings: dict[str, str] = field(default_factory=dict)  # Likewise.


def find_layout(
    data_files: list[DataFile], settings: Settings, codebook: Mapping[str, CodebookEntry]
) -> Layout:
    _resolve_key_columns(data_files, settings)
    split_names = _split_names(data_files, settings)
    layout = Layout(data_files, {}, defaultdict(list), defaultdict(list))
    for key, entry in codebook.items():
        _add_codebook_columns(layout, key, entry)
    mapped_columns = {
        (location.data_file, location.column_name)
        for locations in layout.locations.values()
        for location in locations
    }
    reserved_keys = settings.data.id.casefold(), (settings.data.wave or "").casefold()
    for file in data_files:
        for name in file.source.names:
            if not name or name in (file.id_name, file.wave_name) or (file, name) in mapped_columns:
                continue
            variable, wave = split_names.get(name, (name, None))
            key, wave = variable.casefold(), file.wave or wave
            entry = codebook.get(key) or CodebookEntry(variable)
            is_mapped = wave and get_wave_key(wave) in map(get_wave_key, entry.columns)
            if key in reserved_keys or is_mapped:
                continue
            try:
                file.find_column(name)
            except UserError as error:
                layout.errors[key] += error.problems
            layout.names.setdefault(key, entry.variable)
            layout.locations[key].append(ColumnLocation(file, name, wave))
    for key in list(layout.locations):
        is_described = key in codebook and (codebook[key].columns or codebook[key].question)
        if len(layout.locations[key]) > 1 and not is_described:
            _split_reused_name(layout, key)
    return layout


def _split_reused_name(layout: Layout, key: str) -> None:
    """Move columns whose labels ask another question to a new variable, named "name@wave"."""
    name, locations = layout.names[key], layout.locations[key]
    questions: dict[str, ColumnMetadata] = {}  # The first labelled column, by variable key.
    layout.locations[key] = []
    for location in locations:
        metadata = location.data_file.source.get_metadata(location.column_name)
        matches = (other for other in questions if _is_same_question(questions[other], metadata))
        new_key = next(matches, None) if questions else key
        if new_key is None:
            wave = location.wave or layout.data_files.index(location.data_file) + 1
            new_key = f"{name}@{wave}".casefold()
            layout.names[new_key] = f"{name}@{wave}"
            layout.warnings[key] = (
                f'"{name}" is "{questions[key].label}", but in {location.data_file.source.name} it'
                f' is "{metadata.label}", which is read as the variable "{name}@{wave}".'
                " If they are one question, give its wording in the codebook's question column."
            )
        if metadata.label:
            questions.setdefault(new_key, metadata)
        layout.locations[new_key].append(location)


def _is_same_question(first: ColumnMetadata, second: ColumnMetadata) -> bool:
    if first.label == second.label:
        return True
    first_stems, second_stems = _get_label_stems(first.label), _get_label_stems(second.label)
    shared_count = len(first_stems & second_stems)
    if first_stems <= second_stems or second_stems <= first_stems:
        return True
    if "?" in first.label and "?" in second.label:  # Full wordings must mostly agree.
        return 2 * shared_count >= len(first_stems | second_stems)
    # Topics are often abbreviated or replaced by a synonym, as with "Sex" and "Gender".
    options = {label.casefold() for label in first.labels.values()}
    has_same_options = options == {label.casefold() for label in second.labels.values()}
    return shared_count > 0 or (has_same_options and bool(options) and "yes" not in options)


def _get_label_stems(label: str) -> set[str]:
    """Return the first four letters of each content word. Item and wave numbers are ignored."""
    words = re.findall(r"\b[^\W\d_]{2,}\b", label.casefold())
    return {word[:4] for word in words if word not in STOP_WORDS and word != "wave"}


def _add_codebook_columns(layout: Layout, key: str, entry: CodebookEntry) -> None:
    """Add the columns that `entry.columns` maps to waves."""
    for wave, name in entry.columns.items():
        wave_key = get_wave_key(wave)
        files = [file for file in layout.data_files if get_wave_key(file.wave or wave) == wave_key]
        locations = [
            ColumnLocation(file, match, wave) for file in files if (match := file.find_column(name))
        ]
        layout.names[key] = entry.variable
        layout.locations[key] += locations
        if files and not locations:
            candidates = files[0].source.names if len(layout.errors) < MAX_REPORTED_ERRORS else []
            layout.errors[key].append(
                f'{entry.location}: columns names "{name}" for wave {wave}, which is not in'
                f" {files[0].source.name}.{format_suggestion(name, candidates)}"
            )


def _resolve_key_columns(data_files: list[DataFile], settings: Settings) -> None:
    """Set `id_name` and `wave_name` on each file, and validate the layout settings."""
    data, errors = settings.data, []
    if data.wave and data.columns:
        errors.append("set data.wave for a long file or data.columns for a wide one, but not both.")
    if data.columns and sorted(re.findall(r"\{.*?\}", data.columns)) != ["{variable}", "{wave}"]:
        errors.append(
            f'data.columns is "{data.columns}", but must contain {{variable}} and {{wave}} once'
            ' each, as in "{variable}_{wave}".'
        )

    def report_absent_column(setting: str, name: str, source: Source) -> None:
        listing = f" Its columns are {format_quoted_list(source.names)}."
        hint = format_suggestion(name, source.names) or listing
        errors.append(f'{setting} is "{name}", which is not in {source.name}.{hint}')

    for file in data_files:
        file.id_name = file.find_column(data.id) or ""
        file.wave_name = file.find_column(data.wave) if data.wave and file.wave is None else None
        if not file.id_name:
            report_absent_column("data.id", data.id, file.source)
    # Next to a long file, a file without the wave column holds static variables.
    if data.wave and not any(file.wave_name or file.wave for file in data_files):
        report_absent_column("data.wave", data.wave, data_files[0].source)
    if errors:
        raise UserError(*(f"{settings.source}: {message}" for message in errors))


def _split_names(files: Sequence[DataFile], settings: Settings) -> dict[str, tuple[str, str]]:
    """Return (variable, wave) by column name. Sets `wave` on a file whose names share one."""
    pattern = settings.data.columns
    if pattern is None:
        return {}
    names = [name for file in files for name in file.source.names if name != file.id_name]
    known_waves = [file.wave for file in files if file.wave] + list(settings.design.waves or ())
    split_names = split_column_names(names, pattern, known_waves)
    if not split_names:
        raise UserError(
            f"{settings.source}: no column of {files[0].source.name} has a wave where data.columns"
            f' ("{pattern}") says. Its columns are {format_quoted_list(names)}.'
        )
    for file in files:
        waves = {name: split_names[name][1] for name in file.source.names if name in split_names}
        counts = Counter(map(get_wave_key, waves.values()))
        if file.wave and len(counts) > 1:  # "h_count" in the file of wave a is not from wave h.
            file_key = get_wave_key(file.wave)
            file_key = file_key if file_key in counts else counts.most_common(1)[0][0]
            for name, wave in waves.items():
                if get_wave_key(wave) != file_key:
                    del split_names[name]
        elif not file.wave and len(counts) == 1 and len(files) > 1:
            file.wave = next(iter(waves.values()))
    return split_names
