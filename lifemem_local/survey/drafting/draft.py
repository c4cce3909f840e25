"""Drafts a commented study file and a codebook, from data files or from a template."""

import json
import os
import re
import textwrap
from collections import defaultdict
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from importlib import resources
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd
from jinja2 import StrictUndefined, Template

from lifemem_local.config.settings import DataSettings, DesignSettings, Settings
from lifemem_local.core.codes import normalize_cell
from lifemem_local.core.errors import UserError, format_suggestion
from lifemem_local.core.files import write_atomically
from lifemem_local.core.formatting import format_quoted_list
from lifemem_local.survey.csv_writer import write_csv
from lifemem_local.survey.drafting import layout_detection, nls, variable_detection
from lifemem_local.survey.panel import redcap
from lifemem_local.survey.panel.codebook import CodebookEntry, read_codebook
from lifemem_local.survey.panel.files import SurveyFiles
from lifemem_local.survey.panel.waves import AmbiguousWaveOrderError
from lifemem_local.survey.readers.sources import open_source

TEMPLATES = ("understanding-society", "add-health")
ASSETS = resources.files(__package__) / "assets"


class Draft(NamedTuple):
    study: Path
    codebook: Path
    guesses: tuple[str, ...]  # Sentences that describe what was detected, for the user to check.


def draft_study(
    files: Sequence[Path], output_directory: Path, overrides: DataSettings | None = None
) -> Draft:
    """Write study.toml and codebook.csv. `overrides` holds values not to detect."""
    study_path, codebook_path = _choose_output_paths(output_directory)
    overrides = overrides or DataSettings()
    paths, dictionary = _extract_redcap_dictionary(_resolve_data_paths(files), overrides.encoding)
    (data, layout, alternatives), entries = _detect_data(paths, overrides)
    entries |= dictionary
    settings = Settings(data, source="lifemem init")
    try:
        survey = SurveyFiles(settings, codebook=entries)
    except AmbiguousWaveOrderError as error:
        settings = replace(settings, design=DesignSettings(waves=tuple(error.waves)))
        survey = SurveyFiles(settings, codebook=entries)
    missing_codes, codes_by_variable = variable_detection.detect_missing_codes(survey)
    is_row_answered = np.zeros(len(survey.grid.row_respondent), dtype=bool)
    variables = [
        variable_detection.describe_variable(survey, key, missing_codes, codes, is_row_answered)
        for key, codes in codes_by_variable.items()
    ]
    if not any(variable.wave_count for variable in variables):
        file_name = survey.layout.data_files[0].source.name
        survey.errors.append(f"{file_name} has no answers under its header.")
    survey.raise_errors()
    variables = variable_detection.exclude_design_columns(survey, variables, is_row_answered)

    included = [variable for variable in variables if not variable.exclusion_reason]
    profile = variable_detection.select_profile(included)
    targets = variable_detection.select_targets(included, profile)
    excluded: dict[str, list[str]] = defaultdict(list)
    for variable in variables:
        if variable.exclusion_reason:
            excluded[variable.exclusion_reason].append(variable.entry.variable)
    waves = survey.waves.names
    study_text = Template(
        (ASSETS / "draft.toml.jinja").read_text(encoding="utf-8"),
        trim_blocks=True,
        keep_trailing_newline=True,
        undefined=StrictUndefined,
    ).render(
        data=data,
        layout=_format_toml(layout)[1:-1].replace("\\", ""),
        files=_format_files(data, output_directory),
        codebook=codebook_path.name,
        missing_codes=_convert_integers(missing_codes),
        profile=profile,
        targets=targets,
        excluded=dict(excluded),
        waves=_convert_integers(waves),
        is_order_ambiguous=bool(settings.design.waves),
        max_wave_count=np.bincount(survey.grid.row_respondent[is_row_answered], minlength=1).max(),
        toml=_format_toml,
        wrap=_wrap_toml_strings,
    )
    codebook = pd.DataFrame(map(_build_codebook_row, variables))
    with write_atomically(study_path, 0o666) as temporary_path:  # Writes both files or neither.
        temporary_path.write_text(study_text, encoding="utf-8")
        write_csv(codebook, codebook_path, byte_order_mark=True, encoding=data.encoding)

    order_note = " Check their order in design.waves." if settings.design.waves else ""
    missing_text = format_quoted_list(missing_codes, 15) or "none that all variables share"
    if names := [variable.entry.variable for variable in variables if variable.entry.missing]:
        missing_text += f". The codebook has more for {format_quoted_list(names, 4)}"
    guesses = (
        f'People: {len(survey.grid.respondent_ids):,}, by the id "{data.id}".',
        f"Layout: {layout}.",
        *alternatives,
        f"Waves: {format_quoted_list(waves, 30)}.{order_note}",
        f"Missing codes: {missing_text}.",
        f"Profile: {format_quoted_list(profile) or 'none found'}.",
        f"Targets: {format_quoted_list(targets) or 'none found'}.",
        *(f"Left out ({reason}): {format_quoted_list(excluded[reason])}." for reason in excluded),
        f"Events: the other {len(included) - len(profile) - len(targets):,} variables.",
        *survey.get_warnings(),
    )
    return Draft(study_path, codebook_path, guesses)


def write_template(name: str, output_directory: Path) -> Draft:
    if name not in TEMPLATES:
        hint = format_suggestion(name, TEMPLATES) or f" There are {format_quoted_list(TEMPLATES)}."
        raise UserError(f'There is no template "{name}".{hint}')
    study_path, codebook_path = _choose_output_paths(output_directory)
    text = (ASSETS / f"{name}.toml").read_text(encoding="utf-8")
    with write_atomically(study_path, 0o666) as study, write_atomically(codebook_path) as codebook:
        study.write_text(text.replace('"codebook.csv"', f'"{codebook_path.name}"'), "utf-8")
        codebook.write_bytes((ASSETS / f"{name}.csv").read_bytes())
    advice = "Read the note on the data's terms at the top of the study, and set data.files."
    return Draft(study_path, codebook_path, (advice,))


def _choose_output_paths(output_directory: Path) -> tuple[Path, Path]:
    """Return the study and codebook paths. The user's own codebook.csv may already be there."""
    study_path, codebook_path = output_directory / "study.toml", output_directory / "codebook.csv"
    if os.path.lexists(codebook_path):
        codebook_path = output_directory / "codebook-draft.csv"
    for path in filter(os.path.lexists, (study_path, codebook_path)):
        raise UserError(
            f"{path} exists already, and init never overwrites a file. Move it, or choose another"
            " output directory with --out DIR."
        )
    return study_path, codebook_path


def _resolve_data_paths(files: Sequence[Path]) -> list[Path]:
    """Replace an NLS download's directory or metadata file with its CSV file, and deduplicate."""
    paths = []
    for path in files:
        if path.is_dir():
            downloads = [csv for csv in path.glob("*.csv") if nls.find_metadata_files(csv)]
            if len(downloads) != 1:
                raise UserError(f"{path} is a directory. Name its data files: {path / '*.dta'}")
            paths += downloads
        elif path.suffix.lower() in nls.METADATA_SUFFIXES:
            paths.append(path.with_suffix(".csv"))
        elif path.suffix.lower() != ".sas7bcat":  # The reader finds a SAS label catalogue itself.
            paths.append(path)
    if not paths:
        raise UserError("Name a data file, as in: lifemem init survey.dta")
    return list(dict.fromkeys(paths))


def _extract_redcap_dictionary(
    paths: list[Path], encoding: str | None
) -> tuple[list[Path], dict[str, CodebookEntry]]:
    """Return the data files, and the entries of a REDCap data dictionary among or beside them."""
    tables = [path for path in paths if path.suffix.lower() == ".csv"]
    dictionaries = [
        path for path in tables if len(paths) > 1 and redcap.is_dictionary(path, encoding)
    ]
    paths = [path for path in paths if path not in dictionaries] or paths
    if tables and not dictionaries:
        for path in sorted(paths[0].parent.glob("*dictionary*.csv", case_sensitive=False)):
            with suppress(UserError):
                dictionaries += [path] if redcap.is_dictionary(path, encoding) else []
    for path in reversed(dictionaries):  # REDCap's file names end in the date.
        errors: list[str] = []
        entries = read_codebook(path, encoding, errors)
        names = {name.casefold() for name in open_source(paths[0], (), encoding).names}
        if next(iter(entries), None) in names:  # The first field is the record id.
            if errors:
                raise UserError(*errors)
            return paths, entries
    return paths, {}


def _detect_data(
    paths: list[Path], overrides: DataSettings
) -> tuple[layout_detection.DetectedLayout, dict[str, CodebookEntry]]:
    """Return the layout, and the codebook entries that join columns across waves."""
    required_columns = [name for name in (overrides.id, overrides.wave) if name]
    sources = {path: open_source(path, required_columns, overrides.encoding) for path in paths}
    data = replace(overrides, files=tuple(paths))
    if len(paths) == 1 and (metadata_paths := nls.find_metadata_files(paths[0])):
        header = sources[paths[0]].names
        id_name, entries = nls.build_entries(nls.read_items(metadata_paths, data.encoding), header)
        if not entries:
            raise UserError(
                f"{metadata_paths[0]} describes no column of {paths[0]}. "
                "Use the files of one download."
            )
        data = replace(data, id=data.id or id_name or header[0], missing=nls.MISSING_CODES)
        layout = "an NLS Investigator download, whose years the codebook joins"
        return layout_detection.DetectedLayout(data, layout, []), entries
    data, layout, alternatives = layout_detection.detect_layout(sources, data)
    if entries := layout_detection.match_renamed_columns(data, sources):
        layout += f", with {len(entries):,} renamed items joined by their labels"
    return layout_detection.DetectedLayout(data, layout, alternatives), entries


def _build_codebook_row(variable: variable_detection.VariableSummary) -> dict[str, str]:
    def format_pairs(items: Mapping[str, str]) -> str:
        is_bare = all(code == text and ", " not in code for code, text in items.items())
        pairs = (f"{code}={text.replace('|', '/')}" for code, text in items.items())
        return "|".join(items if is_bare else pairs)

    entry = variable.entry
    return {
        "variable": entry.variable,
        "label": entry.label,
        "question": entry.question,
        "type": "multi" if entry.is_multiselect else entry.kind or "",
        "values": format_pairs(entry.values),
        "missing": "|".join(entry.missing),
        "bins": "|".join(map(normalize_cell, entry.bins)),
        "columns": format_pairs(entry.columns),
        "note": f"left out: {variable.exclusion_reason}" if variable.exclusion_reason else "",
    }


def _format_files(data: DataSettings, output_directory: Path) -> str:
    """Format `data.files` as TOML. A path under the parent of `output_directory` is relative."""

    def format_path(path: Path) -> str:
        path, base = path.resolve(), output_directory.resolve()
        if path.is_relative_to(base.parent):
            path = path.relative_to(base, walk_up=True)
        return _format_toml(path.as_posix())

    if isinstance(data.files, dict):
        items = (f"{_format_toml(wave)} = {format_path(path)}" for wave, path in data.files.items())
        return f"{{ {', '.join(items)} }}"
    return f"[{', '.join(map(format_path, data.files))}]"


def _wrap_toml_strings(names: list[str]) -> list[str]:
    # NUL stands in for each space inside a name, so that textwrap cannot break the name.
    text = " ".join(_format_toml(name).replace(" ", "\0") + "," for name in names)
    lines = textwrap.wrap(text, 92, break_long_words=False, break_on_hyphens=False)
    return [line.replace("\0", " ") for line in lines]


def _convert_integers(codes: Sequence[str]) -> list[int | str]:
    return [int(code) if re.fullmatch(r"0|-?[1-9][0-9]{0,14}", code) else code for code in codes]


def _format_toml(value: object) -> str:
    return json.dumps(value, ensure_ascii=False).replace("\x7f", "\\u007f")
