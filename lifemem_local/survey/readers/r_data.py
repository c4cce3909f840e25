"""Reads a data frame from an R .rds or .rda file, with factor levels and haven's labels."""

import warnings
from collections.abc import Sequence
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

import numpy as np
lazy from rdata import conversion, parser

from lifemem_local.core.codes import normalize_cell
from lifemem_local.core.errors import UserError
from lifemem_local.survey.readers.columns import Column, ColumnMetadata, Source, encode_cells
from lifemem_local.survey.readers.text_files import build_read_error

R_SUFFIXES = (".rds", ".rda", ".rdata")
_SECONDS_PER_UNIT = {"Date": 86_400, "POSIXct": 1}


class RDataFile(Source):
    def __init__(self, path: Path, encoding: str | None) -> None:
        self.name = str(path)
        self._converter = conversion.SimpleConverter({}, default_encoding=encoding or "utf-8")
        try:
            with warnings.catch_warnings(action="ignore"):
                root = parser.parse_file(path).object
        except Exception as error:  # The parser raises many types for a corrupt file.
            raise build_read_error(path, error) from error
        objects = [root]
        while objects[-1].info.type == parser.RObjectType.LIST:  # An .rda file is a linked list.
            objects += objects.pop().value
        frames = [item for item in objects if "data.frame" in self._get_attribute(item, "class")]
        if len(frames) != 1:
            raise UserError(
                f"{path} contains {len(frames)} data frames. In R, save the survey's data frame"
                ' alone: saveRDS(survey, "survey.rds")'
            )
        self.names = list(map(normalize_cell, self._get_attribute(frames[0], "names")))
        self._vectors = dict(zip(self.names, frames[0].value, strict=True))

    def get_metadata(self, name: str) -> ColumnMetadata:
        vector = self._vectors[name]
        codes = levels = self._get_attribute(vector, "levels")
        if labels := _find_attribute(vector, "labels"):  # Set by haven.
            codes, levels = self._convert(labels), self._get_attribute(labels, "names")
        ranges = [(value, value) for value in self._get_attribute(vector, "na_values")]
        if bounds := self._get_attribute(vector, "na_range"):
            ranges.append((bounds[0], bounds[1]))
        pairs = zip(map(normalize_cell, codes), map(normalize_cell, levels), strict=False)
        return ColumnMetadata(
            label=normalize_cell(next(iter(self._get_attribute(vector, "label")), "")),
            labels={code: label for code, label in pairs if code},
            missing_ranges=tuple(ranges),
            is_ordered="ordered" in self._get_attribute(vector, "class"),
        )

    def read(self, names: Sequence[str]) -> dict[str, Column]:
        return {name: self._read_column(name) for name in names}

    def _read_column(self, name: str) -> Column:
        vector = self._vectors[name]
        if vector.info.type == parser.RObjectType.VEC or _find_attribute(vector, "dim"):
            raise UserError(
                f'{self.name}: the column "{name}" is a list or a matrix. Remove it in R, or list'
                " it in variables.exclude."
            )
        cells = self._convert(vector)
        if any(isinstance(cell, bytes) for cell in cells):
            raise UserError(
                f'{self.name}: the column "{name}" cannot be decoded. Set data.encoding (for init,'
                ' --encoding), for example to "windows-1252".'
            )
        if levels := self._get_attribute(vector, "levels"):
            cells = [levels[cell - 1] if cell else None for cell in cells]
        for class_name in _SECONDS_PER_UNIT.keys() & self._get_attribute(vector, "class"):
            cells = [_convert_time(cell, _SECONDS_PER_UNIT[class_name]) for cell in cells]
        return encode_cells(cells)

    def _convert(self, vector: Any) -> list[Any]:
        """Return the elements of an R vector, with None for NA."""
        with warnings.catch_warnings(action="ignore"):  # rdata warns of each unconverted class.
            cells = np.ma.ravel(self._converter.convert(vector)).tolist()
        return [cell if cell == cell else None for cell in cells]  # NaN is not equal to itself.

    def _get_attribute(self, item: Any, name: str) -> list[Any]:
        attribute = _find_attribute(item, name)
        return self._convert(attribute) if attribute else []


def _find_attribute(item: Any, name: str) -> Any:
    node = item.attributes
    while node and node.tag:
        symbol = node.tag.referenced_object or node.tag
        if symbol.value.value == name.encode():
            return node.value[0]
        node = node.value[1]
    return None


def _convert_time(value: float | None, unit_seconds: int) -> datetime | None:
    if value is None or not 0 <= abs(value) * unit_seconds < 6e10:  # Outside datetime's range.
        return None
    return datetime.fromtimestamp(value * unit_seconds, UTC).replace(tzinfo=None)
