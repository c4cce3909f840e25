"""Dictionary-encoded columns, and the `Source` interface that every file format implements."""

import re
from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from lifemem_local.core.codes import normalize_cell
from lifemem_local.core.types import Ints

_ROUND_THOUSANDS = re.compile(r"\s*([+\-−]?[1-9][0-9]{0,2}\.000)\s*")


@dataclass(frozen=True, eq=False)
class Column:
    values: list[str]  # Normalized, so duplicates are possible. An empty cell is "".
    index: Ints  # For each row, an index into `values`.
    # By index in `values`: the source text if it ends in ".000", which may be a thousands group.
    spellings: dict[int, str] = field(default_factory=dict)

    def to_list(self) -> list[str]:
        return [self.values[index] for index in self.index.tolist()]

    def get_filled_mask(self) -> np.ndarray:
        return np.array([bool(value) for value in self.values], dtype=bool)[self.index]


@dataclass(frozen=True)
class ColumnMetadata:
    label: str = ""
    labels: Mapping[str, str] = field(default_factory=dict)  # Value labels by code.
    missing_ranges: tuple[tuple[Any, Any], ...] = ()  # Inclusive. A text code is both bounds.
    has_missing_tags: bool = False  # Whether ".a" to ".z" are missing values.
    is_ordered: bool = False


class Source(ABC):
    """An open data file whose columns are read on demand."""

    name: str  # For error messages.
    names: list[str]  # Of the columns.
    first_row = 1  # The number of the first data row, as the user's software displays it.
    separator: str | None = None  # "" in a spreadsheet, None in formats with typed numbers.
    labels: Mapping[str, str] = {}  # Question wording by column name, from a header row.
    warnings: Sequence[str] = ()

    def get_metadata(self, name: str) -> ColumnMetadata:
        return ColumnMetadata(self.labels.get(name, ""))

    @abstractmethod
    def read(self, names: Sequence[str]) -> dict[str, Column]: ...


def get_index_dtype(length: int) -> np.dtype[Any]:
    """Return the smallest signed integer type that can index a list of `length` items."""
    return np.min_scalar_type(-length - 1)


def find_spellings(cells: Iterable[Any], start: int = 0) -> dict[int, str]:
    """Return `Column.spellings` for distinct `cells`, the first of which has the index `start`."""
    return {
        index: match[1]
        for index, cell in enumerate(cells, start)
        if isinstance(cell, str) and ".000" in cell and (match := _ROUND_THOUSANDS.fullmatch(cell))
    }


def encode_cells(cells: Sequence[Any]) -> Column:
    indices = {value: index for index, value in enumerate(dict.fromkeys(cells))}
    index = np.fromiter(map(indices.__getitem__, cells), get_index_dtype(len(indices)), len(cells))
    return Column(list(map(normalize_cell, indices)), index, find_spellings(indices))


def encode_arrow_array(array: pa.Array | pa.ChunkedArray) -> Column:
    if not pa.types.is_dictionary(array.type):
        array = pc.dictionary_encode(array.cast("string") if array.type == pa.null() else array)
    if isinstance(array, pa.ChunkedArray):
        array = array.combine_chunks()
    dictionary, index = array.dictionary, array.indices
    is_float32 = pa.types.is_float32(dictionary.type)  # As a Python float, 1.1 is 1.10000002384.
    cells = dictionary.to_numpy(zero_copy_only=False) if is_float32 else dictionary.to_pylist()
    values = [*map(normalize_cell, cells), ""]
    if index.null_count:
        index = index.cast("int32").fill_null(len(values) - 1)
    spellings = find_spellings(cells) if pa.types.is_string(dictionary.type) else {}
    return Column(values, np.from_dlpack(index).astype(get_index_dtype(len(values))), spellings)
