"""Converts a REDCap data dictionary to codebook rows."""

import html
import re
from collections.abc import Iterator
from pathlib import Path

from lifemem_local.core.codes import normalize_cell
from lifemem_local.survey.readers.delimited import open_table
from lifemem_local.survey.readers.small_tables import Row, read_rows

# The columns as the web interface names them, and as the API does.
_NAME_COLUMNS = {"Variable / Field Name": "variable_/_field_name", "field_name": "field_name"}
_CHOICE_COLUMNS = ("choices,_calculations,_or_slider_labels", "select_choices_or_calculations")
_FIXED_CHOICES = {"yesno": "1, Yes|0, No", "truefalse": "1, True|0, False"}


def is_dictionary(path: Path, encoding: str | None) -> bool:
    names = open_table(path, ["variable", *_NAME_COLUMNS], encoding).names
    return bool(_NAME_COLUMNS.keys() & names) and "variable" not in map(str.casefold, names)


def read_dictionary(path: Path, encoding: str | None) -> Iterator[Row]:
    """Yield a codebook row for each field, or for each option of a checkbox field."""
    for row in read_rows(path, [], encoding):
        name = "".join(row[column] for column in _NAME_COLUMNS.values())
        field_type, label = row["field_type"], _strip_markup(row["field_label"])
        choices = _FIXED_CHOICES.get(field_type) or "".join(
            row[column] for column in _CHOICE_COLUMNS
        )
        items = [item.partition(",") for item in _strip_markup(choices).split("|")]
        labels = {code.strip(): text.strip() for code, _, text in items if code.strip()}
        cells = {
            "variable": name,
            "label": label,
            "identifier": row["identifier?"] or row["identifier"],
        }
        if field_type == "checkbox":
            for code, text in labels.items():
                column_name = f"{name}___{re.sub(r'\W', '_', code).lower()}"
                option_cells = {"variable": column_name, "label": f"{label} [{text}]"}
                yield Row(row.location, cells | option_cells | {"values": "1=Yes|0=No"})
        elif field_type in ("radio", "dropdown", *_FIXED_CHOICES):
            values = "|".join(f"{code}={text}" for code, text in labels.items())
            yield Row(row.location, cells | {"values": values})
        elif field_type != "descriptive":
            yield Row(row.location, cells)


def _strip_markup(text: str) -> str:
    return normalize_cell(html.unescape(re.sub(r"</?[a-zA-Z][^<>]*>", " ", text)))
