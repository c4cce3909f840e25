"""Converts survey tools' conventions for checkboxes and repeated rows to plain columns."""

import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from functools import cache

import numpy as np

from lifemem_local.core.codes import get_comparison_key
from lifemem_local.core.types import Ints
from lifemem_local.survey.readers.columns import Column, ColumnMetadata, Source

# "Question [item]" (SurveyMonkey, LimeSurvey), or "Question - item" (Qualtrics).
_ITEM = re.compile(
    r"(?P<stem>.+?) (?:\[(?P<bracketed>.+)\]|[-–] (?:Selected Choice -? ?)?(?P<item>.+))"
)
_FREE_TEXT_ITEM = re.compile(r".*(?:\bspecify\b|- Text$)|Other$", re.I)
_REDCAP_CHECKBOX_VALUES = {"Checked": "Yes", "Unchecked": "No"}
_REDCAP_EVENT_NAMES = ("redcap_event_name", "Event Name")
_REDCAP_INSTANCE_NAMES = ("redcap_repeat_instance", "Repeat Instance")
_TEST_RESPONSES = {
    "Status": {"Survey Preview", "Survey Test", "Spam"},
    "DistributionChannel": {"preview", "test"},
}


class ExportSource(Source):
    """Wraps a source. Checkbox columns read as Yes or No, and REDCap's repeat rows are merged."""

    def __init__(self, source: Source) -> None:
        self._source, self.name, self.names = source, source.name, source.names
        self.first_row, self.separator = source.first_row, source.separator
        self._get_metadata = cache(source.get_metadata)
        self.warnings: list[str] = list(source.warnings)
        self._groups: dict[str, dict[str, str]] = defaultdict(dict)  # Items by stem and column.
        self._stems: dict[str, str] = {}
        for name in filter(None, source.names):
            if match := _ITEM.fullmatch(self._get_metadata(name).label or name):
                self._stems[name] = match["stem"]
                self._groups[match["stem"]][name] = match["bracketed"] or match["item"]
        self._checkbox_names: set[str] = set()
        self._get_row_targets = cache(self._find_row_targets)
        if "ResponseId" in self.names:
            self._check_test_responses()

    def get_metadata(self, name: str) -> ColumnMetadata:
        metadata = self._get_metadata(name)
        if name in self._checkbox_names:
            return ColumnMetadata(metadata.label, {"Yes": "Yes", "No": "No"})
        return replace(metadata, label=metadata.label.removesuffix(" - Selected Choice"))

    def read(self, names: Sequence[str]) -> dict[str, Column]:
        stems = dict.fromkeys(self._stems[name] for name in names if name in self._stems)
        siblings = [name for stem in stems for name in self._groups[stem]]
        columns = self._source.read(list(dict.fromkeys([*names, *siblings])))
        for stem in stems:
            self._convert_checkboxes(self._groups[stem], columns)
        for name in names:
            if "(choice=" in name:
                values = [_REDCAP_CHECKBOX_VALUES.get(text, text) for text in columns[name].values]
                columns[name] = replace(columns[name], values=values)
        if (targets := self._get_row_targets()) is not None:
            return {name: self._merge_rows(name, columns[name], targets) for name in names}
        return {name: columns[name] for name in names}

    def _convert_checkboxes(self, items: dict[str, str], columns: dict[str, Column]) -> None:
        """Convert columns that hold only their own item. A blank is No if another is ticked."""
        names, other_names = [], []
        for position, (name, item) in enumerate(items.items(), 1):
            tick_keys = {"", "1", str(position), get_comparison_key(item)}
            values = set(columns[name].values)
            if (
                len(values) <= 2
                and len(values - {""}) <= 1
                and tick_keys.issuperset(map(get_comparison_key, values))
            ):
                names.append(name)
            elif _FREE_TEXT_ITEM.match(item):
                other_names.append(name)
            else:
                return
        ticks = {name: columns[name].get_filled_mask() for name in names + other_names}
        if len(names) < 2 or any(map(self._has_rating_labels, names)):
            return
        is_answered = np.any(list(ticks.values()), axis=0)
        for name in names:
            columns[name] = Column(["", "No", "Yes"], is_answered.astype(np.int8) + ticks[name])
        self._checkbox_names.update(names)

    def _has_rating_labels(self, name: str) -> bool:
        return len(self._get_metadata(name).labels) > 1

    def _find_row_targets(self) -> Ints | None:
        """For a REDCap export with repeats, map each row to the first of its record and event."""
        if not set(_REDCAP_INSTANCE_NAMES).intersection(self.names):
            return None
        key_names = [self.names[0], *(name for name in _REDCAP_EVENT_NAMES if name in self.names)]
        keys = zip(
            *(column.to_list() for column in self._source.read(key_names).values()), strict=True
        )
        first_rows: dict[tuple[str, ...], int] = {}
        return np.array([first_rows.setdefault(key, row) for row, key in enumerate(keys)], np.intp)

    def _merge_rows(self, name: str, column: Column, targets: Ints) -> Column:
        """Move each group's first answer to its first row, and leave its other rows empty."""
        rows = np.flatnonzero(column.get_filled_mask())
        filled_targets, first_indices = np.unique(targets[rows], return_index=True)
        index = np.full(len(targets), len(column.values))
        index[filled_targets] = column.index[rows[first_indices]]
        is_lossy = (index[targets[rows]] != column.index[rows]).any()
        if is_lossy and not re.fullmatch(r"redcap_repeat_\w+|Repeat Inst\w+", name):
            self.warnings.append(
                f'{self.name}: "{name}" has several answers in one event (see'
                " redcap_repeat_instrument and redcap_repeat_instance). Only the first is used."
            )
        return Column([*column.values, ""], index, column.spellings)

    def _check_test_responses(self) -> None:
        columns = self._source.read([name for name in _TEST_RESPONSES if name in self.names])
        rows = {
            row + self.first_row
            for name, column in columns.items()
            for row, code in enumerate(column.to_list())
            if self._get_metadata(name).labels.get(code, code) in _TEST_RESPONSES[name]
        }
        if rows:
            self.warnings.append(
                f"{self.name} has {len(rows):,} preview, test or spam responses, the first in row"
                f" {min(rows)}. They count as people until you delete their rows."
            )
