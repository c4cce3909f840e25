"""Reads Excel and OpenDocument workbooks with calamine."""

import re
import zipfile
import zlib
from collections.abc import Collection, Sequence
from pathlib import Path

lazy from python_calamine import CalamineError, CalamineWorkbook

from lifemem_local.core.codes import normalize_cell
from lifemem_local.core.errors import UserError
from lifemem_local.survey.readers.columns import Column, Source, encode_cells
from lifemem_local.survey.readers.headers import parse_header
from lifemem_local.survey.readers.text_files import (
    HEADER_SEARCH_ROWS,
    build_read_error,
    find_header,
)

SPREADSHEET_SUFFIXES = (".xlsx", ".xlsm", ".xlsb", ".xls", ".ods")
MAX_CELLS = 30_000_000
MAX_UNPACKED_BYTES = 1_000_000_000
_LAST_CELL = re.compile(rb'<dimension ref="\w+:([A-Z]{1,3})([0-9]{1,9})"')


class Spreadsheet(Source):
    """The sheet whose header has `expected_names`, or else the first with two columns or more."""

    separator = ""

    def __init__(self, path: Path, expected_names: Collection[str]) -> None:
        self.name = str(path)
        try:
            _check_size(path)
            with path.open("rb") as file:
                book = CalamineWorkbook.from_filelike(file)
            sheets = [
                book.get_sheet_by_name(name, load_merged_cells=False) for name in book.sheet_names
            ]
        except (OSError, EOFError, zlib.error, zipfile.BadZipFile, CalamineError) as error:
            raise build_read_error(path, error) from error
        previews = [
            [
                list(map(normalize_cell, row))
                for row in sheet.to_python(False, nrows=HEADER_SEARCH_ROWS)
            ]
            for sheet in sheets
        ]
        headers = [find_header(rows, expected_names) for rows in previews]
        scores = [(header.expected_name_count, min(header.width, 2)) for header in headers]
        sheet_index = scores.index(max(scores))
        header_row = headers[sheet_index].row
        header = parse_header(self.name, previews[sheet_index][header_row:])
        self.names, self.labels, self.warnings = header.names, header.labels, header.warnings
        self.first_row = header_row + header.row_count + 1
        self._rows = sheets[sheet_index].to_python(False)[self.first_row - 1 :]

    def read(self, names: Sequence[str]) -> dict[str, Column]:
        indices = {name: index for index, name in enumerate(self.names)}
        return {name: encode_cells([row[indices[name]] for row in self._rows]) for name in names}


def _check_size(path: Path) -> None:
    """Enforce the size limits before calamine allocates every cell up to the last one in use."""
    if not zipfile.is_zipfile(path):
        return
    cell_count = 0
    with zipfile.ZipFile(path) as archive:
        unpacked_bytes = sum(member.file_size for member in archive.infolist())
        for name in filter(re.compile(r"xl/worksheets/[^/]+\.xml").fullmatch, archive.namelist()):
            with archive.open(name) as sheet:
                match = _LAST_CELL.search(sheet.read(4096))
            if match:
                digits = [letter - ord("A") + 1 for letter in reversed(match[1])]
                width = sum(digit * 26**power for power, digit in enumerate(digits))
                cell_count += width * int(match[2])
    if cell_count > MAX_CELLS or unpacked_bytes > MAX_UNPACKED_BYTES:
        raise UserError(
            f"{path} has over {MAX_CELLS:,} cells, or unpacks to over 1 GB. Delete any stray cells"
            " far from the table, or save it as CSV."
        )
