"""Writes CSV files, escaping text that a spreadsheet would evaluate as a formula.

Rows are joined with Arrow's string kernels. `DataFrame.to_csv` is several times slower, and
`pyarrow.csv.write_csv` quotes every text cell, numeric codes included.
"""

import io
import re
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import IO, Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
lazy import pandas as pd

from lifemem_local.core.codes import normalize_cell, parse_number
from lifemem_local.core.files import write_atomically
from lifemem_local.core.types import Ints
from lifemem_local.survey.readers.text_files import is_utf8

_FORMULA = re.compile(r"'*(?:\s*[=+\-@＝＋－＠]|[\t\r])")
_NEEDS_QUOTES = re.compile(r'[",;\t\r\n]')  # Many European locales split cells at semicolons.
_ROW_BATCH_SIZE = 20_000


def write_csv(
    frame: pd.DataFrame,
    target: Path | IO[Any],
    *,
    byte_order_mark: bool = False,
    encoding: str | None = None,
) -> None:
    """Write `frame` to a stream, or atomically to a path. Categorical columns are fastest.

    Excel needs `byte_order_mark` to detect UTF-8. A file that a study reads back must be written
    in that study's `encoding`.
    """
    if not isinstance(target, Path):
        columns = [_encode_column(column) for _, column in frame.items()]
        _write_table(target, list(map(str, frame.columns)), [columns], byte_order_mark)
        return
    codec = "utf-8" if is_utf8(encoding) else encoding
    with (
        write_atomically(target) as temporary_path,
        temporary_path.open("w", encoding=codec, errors="replace", newline="") as stream,
    ):
        write_csv(frame, stream, byte_order_mark=byte_order_mark and is_utf8(encoding))


def write_coded_csv(
    header: Sequence[str],
    dictionaries: Sequence[Sequence[str]],
    batches: Iterable[Sequence[Ints]],
    stream: IO[Any],
) -> None:
    """Stream a table. Each batch has, for each column, indices into that column's dictionary."""
    cells = list(map(_format_cells, dictionaries))
    arrays = (
        list(map(pa.DictionaryArray.from_arrays, batch, cells, strict=True)) for batch in batches
    )
    _write_table(stream, header, arrays)


def escape_formula(text: str) -> str:
    return f"'{text}" if _FORMULA.match(text) and parse_number(text) is None else text


def unescape_formula(text: str) -> str:
    return text[1:] if text.startswith("'") and _FORMULA.match(text) else text


def _format_cell(value: object) -> str:
    text = escape_formula(value if isinstance(value, str) else normalize_cell(value))
    return '"' + text.replace('"', '""') + '"' if _NEEDS_QUOTES.search(text) else text


def _format_cells(values: Iterable[object]) -> pa.Array:
    return pa.array(map(_format_cell, values), pa.string())


def _write_table(
    stream: IO[Any],
    header: Sequence[str],
    batches: Iterable[Sequence[pa.Array]],
    byte_order_mark: bool = False,
) -> None:
    def write_bytes(content: bytes) -> None:
        stream.write(content.decode() if isinstance(stream, io.TextIOBase) else content)

    header_line = ",".join(map(_format_cell, header)) + "\n"
    write_bytes(header_line.encode("utf-8-sig" if byte_order_mark else "utf-8"))
    for columns in batches:
        for start in range(0, len(columns[0]) if columns else 0, _ROW_BATCH_SIZE):
            cells = [column[start : start + _ROW_BATCH_SIZE].cast("string") for column in columns]
            lines = pc.binary_join_element_wise(*cells, ",", null_handling="replace")
            text = pc.binary_join(pa.ListArray.from_arrays([0, len(lines)], lines), "\n")
            write_bytes(text[0].as_buffer().to_pybytes())
            write_bytes(b"\n")


def _encode_column(column: pd.Series) -> pa.Array:
    """Return numbers unchanged. Dictionary-encode other types, to format each value once."""
    if isinstance(column.dtype, np.dtype) and column.dtype.kind in "iuf":
        return pa.array(column.to_numpy(), from_pandas=True)
    if column.dtype == "category":
        indices, uniques = column.cat.codes.to_numpy(), column.cat.categories
    else:
        indices, uniques = column.factorize()
    cells = _format_cells(uniques.tolist())
    return pa.DictionaryArray.from_arrays(pa.array(indices, mask=indices < 0), cells)
