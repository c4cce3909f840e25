"""Parses a table's header, which survey tools spread over up to three rows."""

import re
from typing import NamedTuple

from lifemem_local.core.errors import UserError

MAX_COLUMNS = 100_000
_QUALTRICS_FIELDS = {"startdate", "enddate", "recordeddate", "responseid"}
_SURVEYMONKEY_IDS = {"respondent id", "respondentid", "respondent_id"}
_SURVEYMONKEY_FILLERS = {"Response", "Open-Ended Response"}


class Header(NamedTuple):
    names: list[str]
    labels: dict[str, str]  # Question wording by column name.
    row_count: int  # Including empty rows between the header rows.
    warnings: list[str]


def parse_header(file_name: str, rows: list[list[str]]) -> Header:
    """Parse the header at the start of `rows`, which continue with the first data rows."""
    if not rows or not any(rows[0]):
        raise UserError(f"{file_name} is empty. It needs a header row and data rows.")
    if len(rows[0]) > MAX_COLUMNS:
        raise UserError(f"{file_name} has over {MAX_COLUMNS:,} columns. Keep those that you need.")
    row_indices = [index for index, row in enumerate(rows) if any(row)]
    rows = [rows[index] for index in row_indices]
    names, labels, row_count = rows[0], {}, 1
    second, third = ([*row, *[""] * len(names)][: len(names)] for row in [*rows, [], []][1:3])
    if _is_surveymonkey_subheader(names, second):
        names, row_count = _join_subheader(names, second), 2
    elif _is_wording_row(names, second, third):
        # Legacy Qualtrics names its metadata columns V1 to V10, and gives the real name in row 2.
        if second[0] == "ResponseID":
            pairs = zip(names, second, strict=True)
            names = [text if re.fullmatch(r"V[0-9]+", name) else name for name, text in pairs]
        labels, row_count = dict(zip(names, second, strict=True)), 2
    if _is_import_id_row(third if row_count == 2 else second):
        row_count += 1
    unnamed = [
        str(index + 1)
        for index, name in enumerate(names)
        if index and not name and any(any(row[index : index + 1]) for row in rows[row_count:])
    ]
    warning = (
        f"{file_name} has answers but no header in column {', '.join(unnamed[:10])}, so they are"
        " left out. Name each column, or use the export with all of its header rows."
    )
    return Header(names, labels, row_indices[row_count - 1] + 1, [warning] if unnamed else [])


def _is_import_id_row(cells: list[str]) -> bool:
    return any(re.match(r"""\{["']ImportId""", cell) for cell in cells)


def _is_wording_row(names: list[str], second: list[str], third: list[str]) -> bool:
    """Whether `second` is Qualtrics' row of question wording, in any language."""
    if _is_import_id_row(second):
        return False
    if _is_import_id_row(third) or second[0] == "ResponseID":
        return True
    for name, text, cell in zip(names, second, third, strict=True):
        if name.casefold() in _QUALTRICS_FIELDS and re.fullmatch(r"[^0-9_]+", text):
            return bool(re.search(r"[0-9_]", cell))  # A date, or an id such as "R_1a".
    # With the metadata columns deleted, only the question marks identify the row.
    question_count = sum(bool(re.search(r"\w \w+\?", text)) for text in second)
    return question_count >= max(2, len(names) / 3) and not any("?" in cell for cell in third)


def _is_surveymonkey_subheader(names: list[str], second: list[str]) -> bool:
    if not any(second):
        return False
    id_cells = [
        cell
        for name, cell in zip(names, second, strict=True)
        if name.casefold() in _SURVEYMONKEY_IDS
    ]
    if _SURVEYMONKEY_FILLERS.intersection(second):
        return not any(id_cells) and (bool(id_cells) or not second[0] or "" in names[1:])
    has_items = any(item and not name for name, item in zip(names, second, strict=True))
    return id_cells == [""] and has_items


def _join_subheader(stems: list[str], items: list[str]) -> list[str]:
    """Name each column "question [item]". An empty stem continues the previous question."""
    names: dict[str, None] = {}
    joined, stem = [], ""
    for text, item in zip(stems, items, strict=True):
        stem = text or stem
        base_name = f"{stem} [{item}]" if item and item not in _SURVEYMONKEY_FILLERS else text
        name, copy_number = base_name, 1
        while name and name in names:  # A questionnaire can repeat a question on another branch.
            copy_number += 1
            name = f"{base_name} ({copy_number})"
        names[name] = None
        joined.append(name)
    return joined
