"""Reads a codebook, which overrides the metadata in the data files."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from itertools import pairwise
from pathlib import Path
from typing import cast, get_args

from lifemem_local.core.codes import get_comparison_key, normalize_cell, parse_number
from lifemem_local.core.errors import UserError, format_suggestion
from lifemem_local.core.types import QuestionKind
from lifemem_local.survey.panel import redcap
from lifemem_local.survey.readers.small_tables import Row, check_text_size, read_rows


@dataclass(frozen=True)
class CodebookEntry:
    variable: str
    location: str = field(default="", compare=False)  # The file and row, for error messages.
    label: str = ""
    question: str = ""
    kind: QuestionKind | None = None
    values: Mapping[str, str] = field(default_factory=dict)  # Labels by code.
    missing: tuple[str, ...] = ()
    bins: tuple[float, ...] = ()
    columns: Mapping[str, str] = field(default_factory=dict)  # Column names by wave.
    is_multiselect: bool = False  # The type is "multi": an answer lists several of `values`.
    is_identifier: bool = False


def read_codebook(path: Path, encoding: str | None, errors: list[str]) -> dict[str, CodebookEntry]:
    """Return the valid entries by case-folded variable name. Invalid rows add to `errors`."""
    entries: dict[str, CodebookEntry] = {}
    check_text_size(path, encoding)
    is_redcap = redcap.is_dictionary(path, encoding)
    for row in (
        redcap.read_dictionary(path, encoding)
        if is_redcap
        else read_rows(path, ["variable"], encoding)
    ):
        try:
            entry = parse_entry(row)
        except UserError as error:
            errors += error.problems
            continue
        first_entry = entries.setdefault(entry.variable.casefold(), entry)
        if first_entry != entry:
            errors.append(
                f'{row.location}: "{entry.variable}" is also at {first_entry.location}. Keep one.'
            )
    return entries


def parse_entry(row: Row) -> CodebookEntry:
    if not row["variable"]:
        raise UserError(f"{row.location} has no variable. Name one, or delete the row.")
    errors = []
    kind, kinds = get_comparison_key(row["type"]), [*get_args(QuestionKind), "multi"]
    if is_multiselect := kind == "multi":
        kind = ""
    elif kind and kind not in kinds:
        choices = f"{', '.join(kinds[:-1])} or {kinds[-1]}"
        errors.append(
            f'type is "{row["type"]}", but must be {choices}.{format_suggestion(kind, kinds)}'
        )
    values = _parse_pairs(row, "values", "1=Yes|2=No", errors)
    columns = _parse_pairs(row, "columns", "1=H1GH1|2=H2GH1", errors)
    if len(values) < 2 and any(re.search(r"[,;] ?-?[0-9]+ ?=", label) for label in values.values()):
        errors.append("separate values with |, as in 1=Yes|2=No.")
    missing = split_items(row["missing"])
    if any(re.fullmatch(r"-?[0-9]+(?:(?:[,;] ?| )-?[0-9]+)+", code) for code in missing):
        errors.append(f'missing is "{row["missing"]}". Separate codes with |, as in 96|98.')
    bins = parse_number_list(row["bins"])
    if bins is None or any(low >= high for low, high in pairwise(bins)):
        errors.append(
            f'bins is "{row["bins"]}", but must be rising cut points with no separator'
            " of thousands, as in 18|30|65."
        )
    if errors:
        raise UserError(*(f'{row.location} ("{row["variable"]}"): {text}' for text in errors))
    return CodebookEntry(
        variable=row["variable"],
        location=row.location,
        label=row["label"],
        question=row["question"],
        kind=cast(QuestionKind | None, kind or ("numeric" if bins else None)),
        values=values,
        missing=tuple(missing),
        bins=bins or (),
        columns=columns,
        is_multiselect=is_multiselect,
        is_identifier=row["identifier"].casefold() in ("y", "yes"),
    )


def split_items(cell: str) -> list[str]:
    return [code for item in cell.split("|") if (code := normalize_cell(item))]


def parse_number_list(cell: str) -> tuple[float, ...] | None:
    """Parse a list such as "0,5|2". Return None if an item is text or ambiguous, like "1,000"."""
    items = split_items(cell)
    numbers = [parse_number(item.replace(",", ".")) for item in items]
    if None in numbers or any(re.fullmatch(r"-?[1-9][0-9]{0,2},[0-9]{3}", item) for item in items):
        return None
    return cast(tuple[float, ...], tuple(numbers))


def _parse_pairs(row: Row, column_name: str, example: str, errors: list[str]) -> dict[str, str]:
    """Parse "1=Yes|2=No" or "1, Yes | 2, No". A bare item is both the code and the label."""
    pairs, keys = {}, set()
    items = split_items(row[column_name])
    is_redcap_syntax = len(items) > 1 and all(re.match(r"-?[0-9]+, [^=]*$", item) for item in items)
    for item in items:
        match = re.fullmatch(r"(.*?),(.*)" if is_redcap_syntax else r"(.*?[^<>])=(.*)|=.*", item)
        code, label = map(normalize_cell, match.groups()) if match else (item, item)
        if not code:
            errors.append(
                f'{column_name} has "{item}", with nothing before the =. Write it as {example}.'
            )
        elif get_comparison_key(code) in keys:
            errors.append(f'{column_name} has "{code}" twice. Keep one.')
        keys.add(get_comparison_key(code))
        pairs[code] = label
    return pairs
