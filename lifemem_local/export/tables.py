"""Writes a table as CSV, Parquet, or a labelled Stata or SPSS file."""

import errno
import os
import re
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path

import pandas as pd
lazy import pyreadstat

from lifemem_local.core.files import write_atomically
from lifemem_local.survey.csv_writer import write_csv

TABLE_SUFFIXES = {"csv": ".csv", "parquet": ".parquet", "stata": ".dta", "spss": ".sav"}
SIMULATION_NOTICE = "Simulated by lifemem-local agents. These are not the answers of real people."
# The stricter of Stata's and SPSS's limits, in bytes.
MAX_NAME_BYTES, MAX_COLUMN_LABEL_BYTES, MAX_VALUE_LABEL_BYTES = 32, 80, 120
STATA_TRAILER = b"</stata_dta>"
RESERVED_NAMES = frozenset(
    "all and by eq ge gt le lt ne not or to with "  # noqa: SIM905
    "byte double float if in int long using strl".split()
)


@dataclass(frozen=True, eq=False)
class Table:
    frame: pd.DataFrame
    descriptions: Mapping[str, str] = field(default_factory=dict)  # By column.
    value_labels: Mapping[str, Mapping[str, str]] = field(default_factory=dict)  # By column, code.


def write_table(table: Table, table_format: str, stem: Path) -> Path:
    """Write `table` to `stem` plus the suffix of `table_format`, and return that path."""
    path = stem.with_name(stem.name + TABLE_SUFFIXES[table_format])
    if table_format == "csv":
        write_csv(table.frame, path)
        return path
    with write_atomically(path) as temporary_path:
        if table_format == "parquet":
            frame = table.frame.copy(deep=False)
            frame.attrs = {"note": SIMULATION_NOTICE, "descriptions": dict(table.descriptions)}
            frame.to_parquet(temporary_path, index=False)
        else:
            _write_labelled_file(table, table_format, temporary_path)
    return path


def _write_labelled_file(table: Table, table_format: str, path: Path) -> None:
    columns = {}
    column_labels: list[str | None] = []
    value_labels: dict[str, dict[int | float, str]] = {}
    for name, valid_name in _make_valid_names(table.frame.columns).items():
        column = table.frame[name]
        if labels := table.value_labels.get(name):
            # Both formats label only integers, so other codes are numbered from 1.
            integers = map(int, labels) if _are_integers(labels) else range(1, len(labels) + 1)
            integer_by_code = dict(zip(labels, integers, strict=True))
            column = column.map(integer_by_code)
            column = column.astype("int32" if column.notna().all() else float)
            value_labels[valid_name] = {
                integer_by_code[code]: _truncate_text(label, MAX_VALUE_LABEL_BYTES)
                for code, label in labels.items()
            }
        elif not pd.api.types.is_numeric_dtype(column):
            column = column.astype(object)
            is_numeric = _are_integers(list(column.dropna().unique()))
            column = pd.to_numeric(column).astype(float) if is_numeric else column.fillna("")
        columns[valid_name] = column
        description = table.descriptions.get(name, name)
        column_labels.append(_truncate_text(description, MAX_COLUMN_LABEL_BYTES))
    write = pyreadstat.write_dta if table_format == "stata" else pyreadstat.write_sav
    try:
        write(
            pd.DataFrame(columns),
            str(path),
            file_label="Simulated by lifemem-local agents, not real answers",
            column_labels=column_labels,
            variable_value_labels=value_labels,
        )
    except pyreadstat.ReadstatError as error:
        if "Unable to write data" not in str(error):
            raise
        raise OSError(errno.ENOSPC, str(error)) from error
    if not _is_complete(path, table_format, len(table.frame)):
        raise OSError(errno.ENOSPC, "The written file is truncated")


def _is_complete(path: Path, table_format: str, row_count: int) -> bool:
    """Read back the end of a Stata or SPSS file, because pyreadstat ignores failed writes."""
    read = pyreadstat.read_dta if table_format == "stata" else pyreadstat.read_sav
    try:
        last_rows, _ = read(str(path), row_offset=max(row_count - 1, 0))
    except pyreadstat.ReadstatError:
        return False
    if table_format == "stata":
        with path.open("rb") as file:
            file.seek(-len(STATA_TRAILER), os.SEEK_END)
            return file.read() == STATA_TRAILER
    return len(last_rows) == min(row_count, 1)


def _are_integers(codes: Collection[str]) -> bool:
    """Return whether every code survives a round trip through int32, which "007" does not."""
    return all(re.fullmatch(r"0|-?[1-9][0-9]{0,8}", str(code)) for code in codes)


def _make_valid_names(names: Iterable[str]) -> dict[str, str]:
    """Map `names` to distinct variable names that both Stata and SPSS accept."""
    valid_names = {}
    used_names = set(RESERVED_NAMES)
    for name in names:
        base = re.sub(r"\W", "_", name, flags=re.ASCII).strip("_")
        base = base if re.match(r"(?!str\d)[A-Za-z]", base) else f"v{base}"
        candidate, number = base[:MAX_NAME_BYTES], 1
        while candidate.lower() in used_names:
            number += 1
            candidate = f"{base[: MAX_NAME_BYTES - 6]}_{number}"
        used_names.add(candidate.lower())
        valid_names[name] = candidate
    return valid_names


def _truncate_text(text: str, max_bytes: int) -> str:
    return text.encode()[:max_bytes].decode(errors="ignore")
