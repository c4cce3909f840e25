"""Reads Stata, SPSS and SAS files, with value labels and declared missing values.

pyreadstat reads all metadata and most data. Stata's numeric columns are sliced directly from the
fixed-width records, because pyreadstat and `pandas.read_stata` take several times the time and
memory on files with missing values.
"""

import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import compress
from pathlib import Path
from string import ascii_lowercase
from typing import IO, Any

import numpy as np
import pyarrow as pa
lazy import pyreadstat

from lifemem_local.core.codes import normalize_cell
from lifemem_local.core.errors import UserError
from lifemem_local.core.formatting import format_quoted_list
from lifemem_local.survey.readers.columns import (
    Column,
    ColumnMetadata,
    Source,
    encode_arrow_array,
    encode_cells,
    get_index_dtype,
)
from lifemem_local.survey.readers.text_files import build_read_error

READERS = {
    ".dta": "read_dta",
    ".sav": "read_sav",
    ".zsav": "read_sav",
    ".por": "read_por",
    ".sas7bdat": "read_sas7bdat",
    ".xpt": "read_xport",
    ".xpt8": "read_xport",
}
_SPSS_NUMBER_FORMAT = re.compile(r"(?:F|N|COMMA|DOT|DOLLAR|PCT)[0-9]")  # Excludes dates.
_GARBLED_UTF8 = re.compile("Ã[\x80-\xbf]|â[€\x80]")
_CELL_BATCH_SIZE = 20_000_000  # pyreadstat uses 32 bytes per cell.

_STATA_114_TYPES = {251: "i1", 252: "i2", 253: "i4", 254: "f4", 255: "f8"}
_STATA_117_TYPES = {65530: "i1", 65529: "i2", 65528: "i4", 65527: "f4", 65526: "f8", 32768: "V8"}
# By type: the value that encodes ".", and the increment to ".a", ".b" and so on.
_STATA_MISSING = {
    "i1": (101, 1),
    "i2": (32_741, 1),
    "i4": (2_147_483_621, 1),
    "f4": (2.0**127, 2.0**115),
    "f8": (2.0**1023, 2.0**1011),
}
_COLUMN_BATCH_BYTES = 200_000_000
_READ_BLOCK_BYTES = 8_000_000


class LabelledFile(Source):
    def __init__(self, path: Path, encoding: str | None) -> None:
        self.path, self.name, self._encoding = path, str(path), encoding
        self._reader = READERS[path.suffix.lower()]
        self._metadata = self._call_reader(self._reader, path, metadataonly=True)[1]
        self.names = self._metadata.column_names
        self._label_sets = self._read_sas_catalogues() if self._reader == "read_sas7bdat" else {}
        self._label_sets |= self._metadata.value_labels
        texts = [text for labels in self._label_sets.values() for text in labels.values()]
        texts += self._metadata.column_labels
        if garbled := [text for text in texts if text and _GARBLED_UTF8.search(str(text))]:
            self.warnings = [
                f"{path} has labels such as {format_quoted_list(garbled, 3)}, which are UTF-8 read"
                ' in another encoding. Set data.encoding (for init, --encoding) to "utf-8", or'
                " correct them in the codebook."
            ]

    def get_metadata(self, name: str) -> ColumnMetadata:
        metadata, has_tags = self._metadata, self._has_missing_tags(name)
        labels = self._label_sets.get(metadata.variable_to_label.get(name), {})
        ranges = metadata.missing_ranges.get(name, ())
        return ColumnMetadata(
            label=normalize_cell(metadata.column_names_to_labels.get(name)),
            labels={_format_code(code, has_tags): normalize_cell(labels[code]) for code in labels},
            missing_ranges=tuple((bounds["lo"], bounds["hi"]) for bounds in ranges),
            has_missing_tags=has_tags,
            is_ordered=metadata.variable_measure.get(name) == "ordinal",
        )

    def read(self, names: Sequence[str]) -> dict[str, Column]:
        columns = {}
        formats = {name: self._metadata.original_variable_types.get(name) or "" for name in names}
        if self._reader == "read_dta":
            # pyreadstat converts the date formats, %t and %d.
            non_dates = [name for name in names if formats[name].lstrip("%-")[:1] not in "td"]
            row_count = self._metadata.number_rows
            columns = _read_stata_numbers(self.path, self.names, row_count, non_dates)
        elif self._reader == "read_sav":
            # The "pandas" output format stores numbers as floats instead of Python objects.
            numeric_names = [name for name in names if _SPSS_NUMBER_FORMAT.match(formats[name])]
            for name, series in self._iterate_columns(numeric_names, "pandas"):
                columns[name] = encode_arrow_array(pa.array(series, pa.float64(), from_pandas=True))
        remaining_names = [name for name in names if name not in columns]
        for name, cells in self._iterate_columns(remaining_names, "dict"):
            columns[name] = self._encode_column(name, cells)
        return {name: columns[name] for name in names}

    def _iterate_columns(self, names: list[str], output_format: str) -> Iterator[tuple[str, Any]]:
        batch_size = max(1, _CELL_BATCH_SIZE // (self._metadata.number_rows or 20_000))
        for start in range(0, len(names), batch_size):
            batch = names[start : start + batch_size]
            table, _ = self._call_reader(self._reader, self.path, output_format, usecols=batch)
            yield from table.items()

    def _encode_column(self, name: str, cells: Sequence[Any]) -> Column:
        storage_type = self._metadata.readstat_variable_types[name]
        if storage_type == "double":
            with suppress(pa.ArrowException):  # Dates and tagged missing values are not floats.
                return encode_arrow_array(pa.array(cells, pa.float64()))
        column = encode_cells(cells)
        if not self._has_missing_tags(name):
            return column
        values = list(dict.fromkeys(cells))
        if storage_type == "float":
            values = [np.float32(value) if isinstance(value, float) else value for value in values]
        return Column([_format_code(value, has_tags=True) for value in values], column.index)

    def _has_missing_tags(self, name: str) -> bool:
        is_numeric = self._metadata.readstat_variable_types[name] != "string"
        return is_numeric and self._reader in ("read_dta", "read_sas7bdat")

    def _read_sas_catalogues(self) -> dict[str, Any]:
        """Read the label sets in this directory. A catalogue named like the file has priority."""
        paths = self.path.parent.glob("*.sas7bcat", case_sensitive=False)
        label_sets: dict[str, Any] = {}
        for path in sorted(paths, key=lambda path: (path.stem == self.path.stem, path.name)):
            label_sets |= self._call_reader("read_sas7bcat", path)[1].value_labels
        return label_sets

    def _call_reader(
        self, reader: str, path: Path, output_format: str = "dict", **options: Any
    ) -> Any:
        if reader in ("read_dta", "read_sav", "read_sas7bdat"):
            options["user_missing"] = True
        if self._encoding and reader != "read_por":
            options["encoding"] = self._encoding
        library_errors = pyreadstat.ReadstatError, pyreadstat.PyreadstatError
        try:
            path.open("rb").close()  # pyreadstat does not report the operating system's error.
            return getattr(pyreadstat, reader)(str(path), output_format=output_format, **options)
        except (OSError, ValueError, OverflowError, *library_errors) as error:
            if isinstance(error, UnicodeError) or "encoding" in str(error).casefold():
                raise UserError(
                    f"{path}: its text cannot be decoded. Set data.encoding (for init, --encoding)"
                    ' to "utf-8" or, if that fails, to "windows-1252" or "latin1".'
                ) from error
            raise build_read_error(path, error) from error


def _format_code(value: object, has_tags: bool) -> str:
    """Normalize `value`. pyreadstat returns the tagged missing value ".a" as "a" or "A"."""
    return f".{value.lower()}" if has_tags and isinstance(value, str) else normalize_cell(value)


def _read_stata_numbers(
    path: Path, names: Sequence[str], row_count: int, selected_names: Sequence[str]
) -> dict[str, Column]:
    """Return the numeric columns among `selected_names`, or {} for an unsupported version."""
    with path.open("rb") as file:
        data_offset, dtypes = _read_stata_layout(file, len(names))
        if not dtypes or not row_count:
            return {}
        record = np.dtype({"names": list(names), "formats": dtypes})
        if data_offset + row_count * record.itemsize > path.stat().st_size:
            raise UserError(f"{path} ends before its last row. Save or download it again.")
        numeric_names = [name for name in selected_names if record[name].kind != "V"]
        column_bytes = [record[name].itemsize * row_count for name in numeric_names]
        batch_indices = np.cumsum(column_bytes) // _COLUMN_BATCH_BYTES
        block_rows = max(1, _READ_BLOCK_BYTES // record.itemsize)
        columns: dict[str, Column] = {}
        for batch_index in np.unique(batch_indices):
            batch = compress(numeric_names, batch_indices == batch_index)
            arrays = {name: np.empty(row_count, record[name].newbyteorder("=")) for name in batch}
            file.seek(data_offset)
            for start in range(0, row_count, block_rows):
                block = np.fromfile(file, record, min(block_rows, row_count - start))
                for name, array in arrays.items():
                    array[start : start + block_rows] = block[name]
            columns |= {name: _encode_stata_column(array) for name, array in arrays.items()}
    return columns


def _read_stata_layout(file: IO[bytes], column_count: int) -> tuple[int, list[str]]:
    """Return the byte offset of the first record, and the NumPy type of each column."""
    header = file.read(1024)
    if header[0] in (114, 115):
        byte_order = ">" if header[1] == 1 else "<"
        file.seek(109)
        type_codes, dtypes = list(file.read(column_count)), _STATA_114_TYPES
        file.seek(109 + 199 * column_count + 2)  # Skip types, names, sort order, formats, labels.
        while expansion_bytes := int(np.frombuffer(file.read(5)[1:], f"{byte_order}u4")[0]):
            file.seek(expansion_bytes, 1)
    elif header[28:31] in (b"117", b"118", b"119"):
        byte_order = ">" if b"<byteorder>MSF" in header else "<"
        map_offset = header.index(b"</header><map>") + len("</header><map>")
        section_offsets = np.frombuffer(header, f"{byte_order}u8", 14, map_offset).tolist()
        file.seek(section_offsets[2] + len("<variable_types>"))
        type_codes = np.frombuffer(file.read(2 * column_count), f"{byte_order}u2").tolist()
        dtypes = _STATA_117_TYPES
        file.seek(section_offsets[9])
        if file.read(6) != b"<data>":  # Some writers store wrong offsets.
            return 0, []
    else:
        return 0, []
    return file.tell(), [byte_order + dtypes.get(code, f"V{code}") for code in type_codes]


def _encode_stata_column(array: np.ndarray[Any, Any]) -> Column:
    if array.itemsize == 1:  # A 256-entry lookup table is faster than hashing.
        cells = array.view(np.uint8)
        observed_bytes = np.flatnonzero(np.bincount(cells))
        lookup = np.zeros(256, get_index_dtype(len(observed_bytes)))
        lookup[observed_bytes] = np.arange(len(observed_bytes))
        uniques = observed_bytes.astype(np.uint8).view(np.int8)
        column = Column([str(value) for value in uniques.tolist()], lookup.take(cells))
    else:
        encoded = pa.array(array).dictionary_encode()
        uniques, column = encoded.dictionary.to_numpy(), encode_arrow_array(encoded)
    missing_value, increment = _STATA_MISSING[array.dtype.str[1:]]
    for index in np.flatnonzero(uniques >= missing_value):
        tag = (uniques[index].item() - missing_value) // increment
        column.values[index] = f".{ascii_lowercase[int(tag) - 1]}" if 1 <= tag <= 26 else ""
    return column
