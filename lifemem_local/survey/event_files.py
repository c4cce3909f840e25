"""Reads a user's custom events, and writes a panel's events as a table."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

import numpy as np
lazy import pandas as pd

from lifemem_local.core.codes import TOTAL, normalize_cell
from lifemem_local.core.errors import UserError
from lifemem_local.core.types import NO_ANSWER, Ints, Panel
from lifemem_local.survey.csv_writer import write_coded_csv
from lifemem_local.survey.readers.small_tables import Row, read_rows, read_text
from lifemem_local.text.statements import format_statement

HEADER = ("respondent", "wave", "variable", "code", "statement")
_CELL_BATCH_SIZE = 500_000


def read_custom_events(
    source: Path | pd.DataFrame, encoding: str | None = None
) -> list[tuple[str, str | None]]:
    """Return (text, wave) for each line of a text file, or each row of a table."""
    events: list[tuple[str, str | None]]
    if isinstance(source, Path) and source.suffix.lower() in (".txt", ".md", ""):
        lines = map(normalize_cell, read_text(source, encoding).splitlines())
        events = [(re.sub(r"^[-*•] ", "", line), None) for line in lines]
    else:
        rows = read_rows(source, ["text"], encoding)
        if rows and "wave" not in rows[0].cells and (unused := rows[0].cells.keys() - {"text"}):
            raise UserError(
                f'{rows[0].location}: the column "{min(unused)}" would be ignored. If it says when'
                ' each event happened, rename it to "wave". Otherwise remove it.'
            )
        if errors := list(filter(None, map(_validate_event_row, rows))):
            raise UserError(*errors[:10])
        events = [(row["text"], row["wave"] or None) for row in rows]
    events = [(text, wave) for text, wave in events if re.search(r"\w", text)]  # Skips "---".
    if not events:
        name = source if isinstance(source, Path) else "the data frame"
        raise UserError(f"{name} has no events. Write one on each line.")
    return events


def _validate_event_row(row: Row) -> str | None:
    if not row["text"]:
        return f"{row.location} has no text. Write the event, or delete the row."
    if TOTAL.fullmatch(row["text"]) or TOTAL.fullmatch(row["wave"]):
        return f"{row.location} is a total, not an event. Delete the row."
    if row["text"].casefold() == "text":
        return f"{row.location} repeats the header. Delete the row."
    return None


def write_events(panel: Panel, stream: IO[Any]) -> None:
    """Stream the events as CSV, sorted by respondent, wave and variable."""
    write_coded_csv(HEADER, _build_dictionaries(panel), _iterate_batches(panel), stream)


def build_events_frame(panel: Panel) -> pd.DataFrame:
    batches = list(_iterate_batches(panel)) or [[np.zeros(0, dtype=int)] * len(HEADER)]
    columns = {}
    for name, texts, *indices in zip(HEADER, _build_dictionaries(panel), *batches, strict=True):
        codes, categories = pd.factorize(pd.Index(texts, dtype=str))
        columns[name] = pd.Categorical.from_codes(codes[np.concatenate(indices)], categories)
    return pd.DataFrame(columns)


def _build_dictionaries(panel: Panel) -> list[list[str]]:
    """Return the possible values of each column of HEADER."""
    questions = [panel.questions[name] for name in panel.events]
    pairs = [(question, option) for question in questions for option in question.options]
    codes = [option.code for _, option in pairs]
    statements = [format_statement(question, option) for question, option in pairs]
    return [list(panel.respondent_ids), list(panel.waves), list(panel.events), codes, statements]


def _iterate_batches(panel: Panel) -> Iterator[list[Ints]]:
    """Yield batches of events, as indices into the lists of `_build_dictionaries`."""
    if not panel.events:
        return
    option_offsets = np.cumsum([0, *(len(panel.questions[name].options) for name in panel.events)])
    batch_size = max(500, _CELL_BATCH_SIZE // len(panel.events))
    for start in range(0, len(panel.row_respondent), batch_size):
        batch = slice(start, start + batch_size)
        answers = np.stack([panel.answers[name][batch] for name in panel.events], axis=1)
        rows, variables = np.nonzero(answers != NO_ANSWER)
        options = option_offsets[variables] + answers[rows, variables]
        rows += start
        yield [panel.row_respondent[rows], panel.row_wave[rows], variables, options, options]
