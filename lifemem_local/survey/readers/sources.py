"""Selects the reader for a data file. Parquet files and data frames are read here."""

from collections.abc import Collection, Sequence
from pathlib import Path

import numpy as np
import pyarrow as pa
lazy import pandas as pd
lazy from pyarrow import parquet

from lifemem_local.core.codes import normalize_cell
from lifemem_local.survey.readers.columns import (
    Column,
    ColumnMetadata,
    Source,
    encode_arrow_array,
    get_index_dtype,
)
from lifemem_local.survey.readers.delimited import open_table
from lifemem_local.survey.readers.exports import ExportSource
from lifemem_local.survey.readers.labelled import READERS, LabelledFile
from lifemem_local.survey.readers.r_data import R_SUFFIXES, RDataFile
from lifemem_local.survey.readers.text_files import build_read_error

ROW_NUMBER = "_n"  # The value of data.id for a file with no id column, as in Stata.


def open_source(
    path: Path, expected_names: Collection[str] = (), encoding: str | None = None
) -> Source:
    if path.suffix.lower() in READERS:
        return ExportSource(LabelledFile(path, encoding))
    if path.suffix.lower() in R_SUFFIXES:
        return ExportSource(RDataFile(path, encoding))
    if path.suffix.lower() in (".parquet", ".pq"):
        return ParquetFile(path)
    return ExportSource(open_table(path, expected_names, encoding))


class RowNumberSource(Source):
    """Adds the column ROW_NUMBER, which counts from 1, to another source."""

    def __init__(self, source: Source) -> None:
        self._source, self.name = source, source.name
        self.first_row, self.separator = source.first_row, source.separator
        self.names = [*source.names, ROW_NUMBER]
        self.warnings = source.warnings

    def get_metadata(self, name: str) -> ColumnMetadata:
        return self._source.get_metadata(name)

    def read(self, names: Sequence[str]) -> dict[str, Column]:
        stored_names = [name for name in names if name != ROW_NUMBER]
        columns = self._source.read(stored_names or self.names[:1])
        row_count = len(next(iter(columns.values())).index)
        row_numbers = Column([str(row + 1) for row in range(row_count)], np.arange(row_count))
        return {name: columns.get(name, row_numbers) for name in names}


class ParquetFile(Source):
    def __init__(self, path: Path) -> None:
        self.path, self.name = path, str(path)
        try:
            self._file = parquet.ParquetFile(path)
        except (OSError, pa.ArrowException) as error:
            raise build_read_error(path, error) from error
        fields = self._file.schema_arrow.names
        self._fields = {
            normalize_cell(name): name for name in fields if not name.startswith("__index")
        }
        self.names = list(self._fields)

    def read(self, names: Sequence[str]) -> dict[str, Column]:
        try:
            return {
                name: encode_arrow_array(self._file.read([self._fields[name]])[0]) for name in names
            }
        except (OSError, pa.ArrowException) as error:
            raise build_read_error(self.path, error) from error


class FrameSource(Source):
    """Named index levels are columns. The categories of an ordered categorical are its options."""

    name = "the data frame"
    first_row = 0

    def __init__(self, frame: pd.DataFrame) -> None:
        levels = [level for level in frame.index.names if level and level not in frame.columns]
        frame = frame.reset_index(levels) if levels else frame
        self.names = [normalize_cell(name) for name in frame.columns]
        self._series = {normalize_cell(name): series for name, series in frame.items()}

    def get_metadata(self, name: str) -> ColumnMetadata:
        series = self._series[name]
        if series.dtype != "category" or not series.cat.ordered:
            return ColumnMetadata()
        codes = map(normalize_cell, series.cat.categories)
        return ColumnMetadata(labels={code: code for code in codes}, is_ordered=True)

    def read(self, names: Sequence[str]) -> dict[str, Column]:
        columns = {}
        for name in names:
            index, uniques = self._series[name].factorize()
            cells = uniques.to_numpy() if uniques.dtype == "float32" else uniques.tolist()
            values = [*map(normalize_cell, cells), ""]  # The modulo maps the null index -1 to "".
            columns[name] = Column(
                values, (index % len(values)).astype(get_index_dtype(len(values)))
            )
        return columns
