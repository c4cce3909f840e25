"""Reads a small hand-edited table by row: a codebook, a poll, wording or custom events."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from difflib import get_close_matches
from pathlib import Path

import numpy as np
lazy import pandas as pd

from lifemem_local.core.errors import UserError, format_suggestion
from lifemem_local.core.formatting import format_quoted_list
from lifemem_local.survey.csv_writer import unescape_formula
from lifemem_local.survey.readers.delimited import open_table
from lifemem_local.survey.readers.sources import FrameSource
from lifemem_local.survey.readers.spreadsheet import SPREADSHEET_SUFFIXES
from lifemem_local.survey.readers.text_files import check_decoding, open_text

MAX_BYTES = 50_000_000
MAX_ROWS = 500_000


@dataclass(frozen=True)
class Row:
    """Cells by lower-case column name. An absent column reads as ""."""

    location: str  # The file and row number, for error messages.
    cells: dict[str, str]

    def __getitem__(self, name: str) -> str:
        return self.cells.get(name, "")


def read_rows(
    table: Path | pd.DataFrame,
    required: Sequence[str],
    encoding: str | None = None,
    optional: Sequence[str] = (),
) -> list[Row]:
    """Return the non-empty rows of `table`, with the formula escaping of `write_csv` removed.

    Raises `UserError` if a `required` column is absent or an `optional` one appears misspelled.
    """
    if isinstance(table, Path):
        check_text_size(table, encoding)
    source = (
        open_table(table, required, encoding) if isinstance(table, Path) else FrameSource(table)
    )
    names = [name for name in source.names if name]
    counts = Counter(map(_normalize_name, names))
    errors = [
        f'{source.name} has no column "{name}".{format_suggestion(name, names)}'
        f" Its header has {format_quoted_list(names)}."
        for name in required
        if name not in counts
    ]
    errors += [
        f'{source.name} has two columns named "{name}". Rename or remove one.'
        for name, count in counts.items()
        if count > 1
    ]
    errors += [
        f'{source.name} has a column "{misspelling}". Rename it to "{name}", or remove it.'
        for name in optional
        if name not in counts
        for misspelling in get_close_matches(name, counts.keys() - {*required, *optional}, 1, 0.8)
    ]
    if errors:
        raise UserError(*errors)
    columns = source.read(names)
    rows = np.flatnonzero(np.any([column.get_filled_mask() for column in columns.values()], axis=0))
    _check_row_count(len(rows), source.name)
    cells = {_normalize_name(name): column.to_list() for name, column in columns.items()}
    return [
        Row(
            f"{source.name}, row {row + source.first_row}",
            {name: unescape_formula(column[row]) for name, column in cells.items()},
        )
        for row in rows.tolist()
    ]


def read_text(path: Path, encoding: str | None = None) -> str:
    with open_text(path, encoding) as file:
        text = file.read(MAX_BYTES + 1)
    if len(text) > MAX_BYTES:
        raise UserError(f"{path} is over 50 MB, the limit for such a file. Check the file name.")
    check_decoding(text, path, encoding)
    return text


def check_text_size(path: Path, encoding: str | None) -> None:
    if path.suffix.lower() not in SPREADSHEET_SUFFIXES:
        _check_row_count(read_text(path, encoding).count("\n"), str(path))


def _check_row_count(row_count: int, file_name: str) -> None:
    if row_count > MAX_ROWS:
        raise UserError(f"{file_name} has over {MAX_ROWS:,} rows. Keep those that you need.")


def _normalize_name(name: str) -> str:
    return name.casefold().replace(" ", "_").replace("-", "_")
