"""Reads a study's data files into a `Panel`."""

import gc
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
lazy import pandas as pd

from lifemem_local.config.settings import Settings
from lifemem_local.core.codes import get_comparison_key, parse_number, truncate_errors
from lifemem_local.core.errors import UserError
from lifemem_local.core.formatting import format_quoted_list
from lifemem_local.core.types import NO_ANSWER, Floats, Ints, Option, Panel, Question
from lifemem_local.survey.panel.files import SurveyFiles
from lifemem_local.survey.panel.harmonization import CodeHarmonizer
from lifemem_local.survey.panel.identifiers import normalize_name
from lifemem_local.survey.panel.linkage import find_linkage_error
from lifemem_local.survey.panel.multiselect import detect_options, split_question
from lifemem_local.survey.panel.questions import build_question, get_wording
from lifemem_local.survey.readers.small_tables import Row, read_rows
from lifemem_local.text.grammar import convert_to_first_person

_CATEGORY_NAME = re.compile(r"\b(?:occupation|industry|region|country|religion|code)$")
Harmonizers = Mapping[str, CodeHarmonizer]  # By variable key.
Wording = dict[tuple[str, str], Row]  # By `_get_wording_key`.


@dataclass(frozen=True)
class LoadedSurvey:
    panel: Panel
    undeclared_counts: dict[str, dict[str, int]]  # Dropped answers, by variable and code.
    unweighted_row_count: int  # Rows whose missing weight was set to 0.
    warnings: list[str]


def read_panel(settings: Settings, frame: pd.DataFrame | None = None) -> Panel:
    """Read `frame`, or else data.files. A `UserError` lists every error that was found."""
    return read_survey(settings, frame).panel


@contextmanager
def _pause_garbage_collection() -> Iterator[None]:
    """Skip cycle detection, which is slow and useless with millions of acyclic `Option`s."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


@_pause_garbage_collection()
def read_survey(settings: Settings, frame: pd.DataFrame | None = None) -> LoadedSurvey:
    files = SurveyFiles(settings, frame)
    warnings = _exclude_identifiers(files)
    roles, grid, waves, data = files.roles, files.grid, files.waves, settings.data
    harmonizers = {
        key: CodeHarmonizer(files.get_entry(key), data.missing) for key in files.variable_keys
    }
    earlier_answers = _gather_earlier_answers(files, harmonizers)
    columns, rows = _gather_columns(files, harmonizers)
    respondents, first_rows, row_respondent = np.unique(
        grid.row_respondent[rows], return_index=True, return_inverse=True
    )
    event_keys, names = roles.events, _resolve_spellings(files)
    questions: dict[str, Question] = {}
    answers, undeclared_counts = {}, {}
    expanded_names = {key: [name] for key, name in names.items()}
    for key in roles.question_keys:
        name, column, harmonizer = names[key], columns.pop(key), harmonizers[key]
        column = column if len(rows) == len(column) else column[rows]
        # An answer from before the first wave can fill a profile or group, but is never an event.
        if key in earlier_answers and (key not in event_keys or (column == NO_ANSWER).all()):
            is_missing = column[first_rows] == NO_ANSWER
            column[first_rows[is_missing]] = earlier_answers[key][respondents[is_missing]]
            event_keys = [event_key for event_key in event_keys if event_key != key]
        counts = np.bincount(column.astype(np.intp) + 1)[1:]
        observed, is_target = np.flatnonzero(counts), key in roles.targets
        with files.collect_errors():
            if harmonizer.entry.is_multiselect:
                items = _split_multiselect(name, harmonizer, observed, column)
                expanded_names[key] = [question.name for question, _ in items]
                for question, item_answers in items:
                    if question.name.casefold() in roles.question_keys:
                        raise UserError(
                            f'{harmonizer.entry.location}: an option of "{name}" would be named'
                            f' "{question.name}", as another variable is. Exclude one of the two'
                            " variables, or rename its column."
                        )
                    questions[question.name], answers[question.name] = question, item_answers
                continue
            encoded = build_question(
                name, harmonizer, observed, target=is_target, source=settings.source
            )
            questions[name], answers[name] = encoded.question, encoded.lookup.take(column)
            if indices := encoded.undeclared_indices:
                undeclared_counts[name] = {
                    harmonizer.codes[index]: int(counts[index]) for index in indices
                }
                if len(indices) == len(observed) and harmonizer.entry.values:
                    raise UserError(
                        f'{harmonizer.entry.location}: no answer to "{name}" is among its values.'
                        f" The data has {format_quoted_list(list(undeclared_counts[name]))}."
                        " List those under values or missing."
                    )

    weights = _gather_weights(files, harmonizers[roles.weight], rows) if roles.weight else None
    warnings += files.get_warnings() + _check_category_codes(questions)
    warnings += _check_names(
        files, "codebook", [entry.variable for entry in files.codebook.values()]
    )
    if data.wording:
        with files.collect_errors():
            wording = _read_wording(data.wording, data.encoding)
            questions = {name: _apply_wording(questions[name], wording) for name in questions}
            worded_names = [row["variable"] for row in wording.values()]
            warnings += _check_names(files, "wording table", worded_names)
    files.raise_errors()
    panel = Panel(
        respondent_ids=tuple(grid.respondent_ids[index] for index in respondents.tolist()),
        waves=tuple(waves.names[index] for index in waves.selected_indices),
        row_respondent=row_respondent.astype(np.int32),
        row_wave=np.searchsorted(waves.selected_indices, grid.row_wave[rows]).astype(np.int32),
        questions=questions,
        answers=answers,
        profile=tuple(name for key in roles.profile for name in expanded_names[key]),
        events=tuple(name for key in event_keys for name in expanded_names[key]),
        targets=tuple(name for key in roles.targets for name in expanded_names[key]),
        groups=tuple(name for key in roles.groups for name in expanded_names[key]),
        row_weight=None if weights is None else np.nan_to_num(weights),
    )
    if data.check_ids and (error := find_linkage_error(panel, data.id, names.values())):
        raise UserError(f"{settings.source}: {error}")
    unweighted_row_count = 0 if weights is None else int(np.isnan(weights).sum())
    return LoadedSurvey(panel, undeclared_counts, unweighted_row_count, warnings)


def _exclude_identifiers(files: SurveyFiles) -> list[str]:
    """Remove identifiers from the events, unless variables.events names them. Return a warning."""
    roles = files.roles
    named_keys = {name.casefold() for name in files.settings.variables.events or ()}
    keys = [key for key in roles.events if key not in named_keys and files.classify_identifier(key)]
    files.roles = replace(roles, events=[key for key in roles.events if key not in keys])
    names = format_quoted_list([files.layout.names[key] for key in keys])
    warning = (
        f"{names}: identifiers and platform metadata are left out of the events. To keep one, name"
        " it in variables.events."
    )
    return [warning] if keys else []


def _split_multiselect(
    name: str, harmonizer: CodeHarmonizer, observed: Ints, column: Ints
) -> list[tuple[Question, Ints]]:
    entry, codes = harmonizer.entry, harmonizer.codes
    labels = dict(entry.values) or dict.fromkeys(
        detect_options([codes[index] for index in observed]), ""
    )
    if not labels:
        raise UserError(
            f'{entry.location}: "{name}" has the type multi. List its options under values.'
        )
    label, text = get_wording(name, harmonizer)
    question = Question(name, label, text, "nominal", tuple(Option(code, code) for code in codes))
    return list(split_question(question, column, labels))


def _check_category_codes(questions: Mapping[str, Question]) -> list[str]:
    names = [
        name
        for name, question in questions.items()
        if question.kind == "numeric"
        and _CATEGORY_NAME.search(normalize_name(question.label))
        and not re.search(r"\b(?:in|of|years|number|many)\b", question.label, re.I)
    ]
    warning = (
        "Some variables look like category codes but are read as quantities:"
        f" {format_quoted_list(names)}. Label them under values in the codebook."
    )
    return [warning] if names else []


def _check_names(files: SurveyFiles, table_name: str, names: list[str]) -> list[str]:
    """Return a warning if some of `names` are not in the data."""
    data = files.settings.data
    keys = {*files.layout.names, data.id.casefold(), (data.wave or "").casefold()}
    absent = format_quoted_list(
        [name for name in dict.fromkeys(names) if name.casefold() not in keys]
    )
    return (
        [f"The {table_name} has rows for {absent}, which the data does not have."] if absent else []
    )


def _gather_columns(files: SurveyFiles, harmonizers: Harmonizers) -> tuple[dict[str, Ints], Ints]:
    """Return each variable's answers on the grid, and the grid rows that have any answer."""
    grid, keys = files.grid, files.roles.question_keys
    has_answer = np.zeros(len(grid.row_respondent), dtype=bool)
    # Files often repeat a dropout's sex or birth year in later waves, which is not participation.
    roles = files.roles
    trait_keys = {*roles.profile, *roles.groups}.difference(roles.events)
    trait_keys = trait_keys if len(trait_keys) < len(keys) else set()
    columns = {}
    for key in keys:
        is_answered = np.zeros_like(has_answer) if key in trait_keys else has_answer
        columns[key] = files.gather_answers(harmonizers[key], grid, is_answered)
        if key in trait_keys:
            rows = np.flatnonzero(is_answered)
            is_new = np.diff(grid.row_respondent[rows], prepend=-1) != 0
            is_new |= np.diff(columns[key][rows], prepend=NO_ANSWER) != 0
            has_answer[rows[is_new]] = True
    if all(location.is_static for key in keys for location in files.layout.locations[key]):
        for column in columns.values():
            has_answer |= column != NO_ANSWER
    if not has_answer.any():
        files.raise_errors()
        raise UserError(
            f"{files.layout.data_files[0].source.name} has no answers to the study's variables in"
            " its waves. Check the file, and [variables] and data.missing in"
            f" {files.settings.source}."
        )
    return columns, np.flatnonzero(has_answer)


def _gather_earlier_answers(files: SurveyFiles, harmonizers: Harmonizers) -> dict[str, Ints]:
    """Return each respondent's last profile and group answers before the study's first wave."""
    keys, first_wave = files.roles.profile + files.roles.groups, files.waves.selected_indices[0]
    if not keys or not first_wave:
        return {}
    grid, last_answers = files.grid.select_waves(range(first_wave)), {}
    for key in dict.fromkeys(keys):
        answers = files.gather_answers(harmonizers[key], grid)
        rows = np.flatnonzero(answers != NO_ANSWER)
        last_rows = np.full(len(grid.respondent_ids), -1)
        np.maximum.at(last_rows, grid.row_respondent[rows], rows)
        last_answers[key] = np.append(answers, [NO_ANSWER])[last_rows]
    return last_answers


def _resolve_spellings(files: SurveyFiles) -> dict[str, str]:
    """Return each variable's name as spelled in the codebook, else the study, else the data."""
    variables = files.settings.variables
    study_names = variables.profile + variables.targets + (variables.events or ())
    names = files.layout.names | {name.casefold(): name for name in study_names}
    return names | {key: entry.variable for key, entry in files.codebook.items()}


def _gather_weights(files: SurveyFiles, harmonizer: CodeHarmonizer, rows: Ints) -> Floats:
    """Return the survey weight of each of the grid's `rows`, or NaN where it is missing."""
    column, codes = files.gather_answers(harmonizer, files.grid)[rows], harmonizer.codes
    numbers = np.array([*map(parse_number, codes), np.nan], dtype=float)
    invalid = [
        codes[index] for index in np.unique(column) if index >= 0 and not numbers[index] >= 0
    ]
    if invalid or not (numbers[column] > 0).any():
        files.errors.append(
            f'{files.settings.source}: data.weight is "{harmonizer.entry.variable}", which must'
            f" hold numbers from 0 up, but has {format_quoted_list(invalid) or 'none above 0'}."
            " Name another column, or list such values in data.missing."
        )
    return numbers[column]


def _get_wording_key(variable: str, code: str) -> tuple[str, str]:
    return get_comparison_key(variable.casefold()), get_comparison_key(code)


def _read_wording(path: Path, encoding: str | None) -> Wording:
    wording: Wording = {}
    errors = []
    for row in read_rows(path, ["variable", "code", "statement"], encoding):
        first_row = wording.setdefault(_get_wording_key(row["variable"], row["code"]), row)
        if not row["variable"] or not row["code"]:
            errors.append(f"{row.location} needs a variable and a code. Fill them in.")
        elif any(first_row[name] != row[name] for name in ("statement", "retelling")):
            errors.append(
                f"{row.location} words the same answer as {first_row.location}. Keep one."
            )
    if errors:
        raise UserError(*truncate_errors(errors))
    return wording


def _apply_wording(question: Question, wording: Wording) -> Question:
    """Override the statements of the options of `question` that have a row in `wording`."""

    def override_statement(option: Option) -> Option:
        row = wording.get(_get_wording_key(question.name, option.code))
        if row is None:
            return option
        first_person_text = row["retelling"] or convert_to_first_person(row["statement"])
        return replace(option, statement=row["statement"], first_person_text=first_person_text)

    return replace(question, options=tuple(map(override_statement, question.options)))
