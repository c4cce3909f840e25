"""Reads delimited text with Arrow: data, codebooks, polls, wording and custom events."""

import csv
import io
import re
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import IO, Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import csv as arrow_csv

from lifemem_local.core.codes import normalize_cell
from lifemem_local.core.errors import UserError
from lifemem_local.core.types import Ints
from lifemem_local.survey.readers.columns import (
    Column,
    Source,
    encode_arrow_array,
    encode_cells,
    find_spellings,
    get_index_dtype,
)
from lifemem_local.survey.readers.headers import parse_header
from lifemem_local.survey.readers.spreadsheet import SPREADSHEET_SUFFIXES, Spreadsheet
from lifemem_local.survey.readers.text_files import (
    HEADER_SEARCH_ROWS,
    check_decoding,
    find_header,
    open_text,
)

MAX_LINES = 20_000_000
MAX_RAGGED_ROWS = 500_000  # Rows whose cell count differs from the header's.
_PREVIEW_CHARACTERS = 2_000_000
_OVERSIZED_ROW = "a row of over 2 MB. Look for a quote that is never closed"
_COLUMN_TYPE = pa.dictionary(pa.int32(), pa.string())


def open_table(path: Path, expected_names: Collection[str], encoding: str | None) -> Source:
    """Open a spreadsheet or delimited file. `expected_names` identify its header row."""
    if path.suffix.lower() in SPREADSHEET_SUFFIXES:
        return Spreadsheet(path, expected_names)
    return DelimitedFile(path, expected_names, encoding)


class DelimitedFile(Source):
    def __init__(self, path: Path, expected_names: Collection[str], encoding: str | None) -> None:
        self.path, self.name, self.encoding = path, str(path), encoding
        with open_text(path, encoding) as file:
            preview = file.read(_PREVIEW_CHARACTERS)
        check_decoding(preview, path, encoding)
        self._delimiter, rows, header_row = _detect_delimiter(preview, expected_names)
        self.separator, rows = self._delimiter, rows[header_row:]
        lines = preview.split("\n", 2)
        # R quotes all text, so an unquoted NA is a missing value.
        self._quotes_text = bool(re.fullmatch(r'"[^"]*"(?:[^"]"[^"]*")+', lines[0]))
        has_quoted_rows = self._quotes_text and len(lines) > 1 and lines[1].startswith('"')
        if (has_quoted_rows or self._delimiter in "\t ") and _has_row_names(rows):
            rows[0].insert(0, "")
        header = parse_header(self.name, rows)
        self.names, self.labels, self.warnings = header.names, header.labels, header.warnings
        self.first_row = header_row + header.row_count + 1
        # Arrow parses a block at a time, and a row must fit in one.
        self._block_size = max(1 << 21, min(1 << 25, len(self.names) << 13))

    def read(self, names: Sequence[str]) -> dict[str, Column]:
        indices = {name: index for index, name in enumerate(self.names)}
        # An unclosed quote is detected in the last column, so that column is always read.
        selected = sorted({indices[name] for name in names} | {len(self.names) - 1})
        table, ragged_lines = self._parse([str(index) for index in selected])
        ragged_rows = [self._parse_ragged_row(text, row) for row, text in ragged_lines.items()]
        is_regular = np.ones(table.num_rows + len(ragged_rows), dtype=bool)
        is_regular[list(ragged_lines)] = False
        regular_rows, columns = np.flatnonzero(is_regular), {}
        for index in selected:
            column = self._encode_column(table.column(str(index)).combine_chunks(), regular_rows)
            if ragged_rows:
                ragged_column = encode_cells([cells[index] for cells in ragged_rows])
                column = _interleave_columns(column, ragged_column, is_regular)
            columns[index] = column
        return {name: columns[indices[name]] for name in names}

    def _encode_column(self, array: pa.DictionaryArray, rows: Ints) -> Column:
        """Encode `array`, handling unclosed quotes and quotes after a leading space."""
        column = encode_arrow_array(array)
        is_suspect = pc.or_(*(pc.match_substring(array.dictionary, text) for text in ("\n", ' "')))
        for index in pc.indices_nonzero(is_suspect).to_pylist():
            cell = array.dictionary[index].as_py()
            if "\n" in cell and self._resembles_row(cell):
                self._check_quotes(cell, rows[column.index == index][0])
            if cell.startswith(' "') and cell.rstrip().endswith('"'):
                unquoted = cell.strip()[1:-1].replace('""', '"')
                column.values[index] = normalize_cell(unquoted)
                column.spellings.update(find_spellings([unquoted], index))
        return column

    def _parse(self, fields: list[str]) -> tuple[pa.Table, dict[int, str]]:
        """Return the table of regular rows, and the text of ragged rows by row index."""
        ragged_lines: dict[int, str] = {}

        def record_ragged_row(row: Any) -> str:
            ragged_lines[row.number - 1] = row.text
            return "skip" if len(ragged_lines) <= MAX_RAGGED_ROWS else "error"

        body = self._buffer_body()
        # The threaded reader does not report row numbers, so ragged rows need a serial pass.
        with suppress(pa.ArrowInvalid):
            return self._read_table(body, fields, None), {}
        try:
            return self._read_table(body, fields, record_ragged_row), ragged_lines
        except pa.ArrowInvalid as error:
            if "Empty CSV" in str(error):
                return pa.table(dict.fromkeys(fields, pa.array([], _COLUMN_TYPE))), {}
            cause = _OVERSIZED_ROW
            if len(ragged_lines) > MAX_RAGGED_ROWS:
                cause = f"over {MAX_RAGGED_ROWS:,} rows that do not fit its header. Save it again"
            raise UserError(f"{self.name} has {cause}.") from error

    def _buffer_body(self) -> pa.Buffer:
        """Return the data rows as Zstandard-compressed UTF-8, in memory that Arrow owns.

        Arrow's threads can release their input after `read_csv` returns. Releasing a Python stream
        or `bytes` needs the GIL, which deadlocks during interpreter shutdown.
        """
        sink, line_count = pa.BufferOutputStream(), 0
        with (
            open_text(self.path, self.encoding) as file,
            pa.CompressedOutputStream(sink, "zstd") as compressor,
        ):
            for _ in islice(_iterate_rows(file, self._delimiter), self.first_row - 1):
                pass
            while block := file.read(self._block_size).encode():
                line_count += block.count(b"\n")
                if line_count > MAX_LINES:
                    raise UserError(
                        f"{self.name} has over {MAX_LINES:,} lines. Keep fewer people or waves."
                    )
                if len(block) >= self._block_size and b"\n" not in block:
                    raise UserError(f"{self.name} has {_OVERSIZED_ROW}.")
                compressor.write(block)
        return sink.getvalue()

    def _read_table(
        self, body: pa.Buffer, fields: list[str], on_ragged_row: Callable[[Any], str] | None
    ) -> pa.Table:
        return arrow_csv.read_csv(
            pa.CompressedInputStream(pa.BufferReader(body), "zstd"),
            arrow_csv.ReadOptions(
                use_threads=on_ragged_row is None,  # A Python callback must stay on this thread.
                block_size=self._block_size,
                column_names=[str(index) for index in range(len(self.names))],
            ),
            arrow_csv.ParseOptions(
                delimiter=self._delimiter,
                escape_char="\\" if self._delimiter == " " else False,
                newlines_in_values=True,
                ignore_empty_lines=False,
                invalid_row_handler=on_ragged_row,
            ),
            arrow_csv.ConvertOptions(
                include_columns=fields,
                strings_can_be_null=self._quotes_text,
                quoted_strings_can_be_null=False,
                null_values=["NA"],
                column_types=dict.fromkeys(fields, _COLUMN_TYPE),
            ),
        )

    def _parse_ragged_row(self, text: str, row: int) -> list[str]:
        """Pad a short row. Reject a long one, whose answers would be in the wrong columns."""
        self._check_quotes(text, row)
        cells = next(_iterate_rows(io.StringIO(text), self._delimiter), [])
        if any(map(normalize_cell, cells[len(self.names) :])):
            raise UserError(
                f"{self.name}, row {row + self.first_row} has {len(cells)} cells, but the header"
                f" has {len(self.names)}. Put quotes around text that contains {self._delimiter!r}."
            )
        return cells + [""] * (len(self.names) - len(cells))

    def _resembles_row(self, text: str) -> bool:
        return text.count(self._delimiter) >= len(self.names) - 1 > 0

    def _check_quotes(self, text: str, row: int) -> None:
        """Raise if `text` spans later rows and the file has an odd number of quotes."""
        if any(map(self._resembles_row, text.split("\n")[1:])):
            with open_text(self.path, self.encoding) as file:
                if sum(line.count('"') for line in file) % 2:
                    raise UserError(
                        f'{self.name}, row {row + self.first_row} opens a quote (") that is never'
                        " closed. Close it or remove it."
                    )


def _detect_delimiter(
    preview: str, expected_names: Collection[str]
) -> tuple[str, list[list[str]], int]:
    """Return the delimiter, the first rows of `preview`, and the index of the header row."""
    candidates = []
    for delimiter in ",;\t| ":
        raw_rows = islice(_iterate_rows(io.StringIO(preview), delimiter), HEADER_SEARCH_ROWS)
        rows = [list(map(normalize_cell, row)) for row in raw_rows]
        if delimiter == " " and not _is_space_delimited(preview, rows):
            continue
        header = find_header(rows, expected_names)
        if delimiter == " " and header.row:
            continue
        # In a one-column table, the last term rules out delimiters that occur in the text.
        score = header.expected_name_count, header.width, -max(map(len, rows), default=0)
        candidates.append((score, delimiter, rows, header.row))
    return max(candidates, key=lambda candidate: candidate[0])[1:]


def _is_space_delimited(preview: str, rows: list[list[str]]) -> bool:
    """Whether `preview` is the output of R's `write.table`, and not one column of sentences."""
    header_line = preview.partition("\n")[0]
    if re.fullmatch(r'"[^"]*"(?: "[^"]*")+', header_line):
        return True
    widths = {len(row) for row in rows[1:] if row}
    is_rectangular = len(widths) == 1 and widths.pop() - len(rows[0]) in (0, 1)
    return is_rectangular and bool(re.fullmatch(r"[\w.]+(?: +[\w.]+){2,}", header_line.strip()))


def _has_row_names(rows: list[list[str]]) -> bool:
    """Whether the data rows start with R's row names, for which the header has no cell."""
    data_rows = [row for row in rows[1:] if row]
    if not data_rows or any(len(row) != len(rows[0]) + 1 for row in data_rows):
        return False
    return any(row[-1] for row in data_rows) and len({row[0] for row in data_rows}) == len(
        data_rows
    )


def _interleave_columns(first: Column, second: Column, is_first: np.ndarray) -> Column:
    offset = len(first.values)
    index = np.empty(len(is_first), get_index_dtype(offset + len(second.values)))
    index[is_first], index[~is_first] = first.index, second.index.astype(index.dtype) + offset
    spellings = {offset + key: text for key, text in second.spellings.items()}
    return Column(first.values + second.values, index, first.spellings | spellings)


def _iterate_rows(file: IO[str], delimiter: str) -> Iterator[list[str]]:
    escape = "\\" if delimiter == " " else None  # As `write.table` escapes quotes.
    with suppress(csv.Error):  # A cell exceeds the csv module's size limit.
        yield from csv.reader(file, delimiter=delimiter, escapechar=escape, skipinitialspace=True)
