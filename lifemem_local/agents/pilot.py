"""Draws a pilot sample, and reads the real answers that were collected from it."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import pandas as pd

from lifemem_local.core.codes import get_comparison_key, is_non_answer, truncate_errors
from lifemem_local.core.errors import UserError
from lifemem_local.core.hashing import Purpose, hash_texts, hash_to_uniform
from lifemem_local.core.types import NO_ANSWER, Ints, Question
from lifemem_local.evaluation.cohort import MIN_CELL_SIZE
from lifemem_local.storage.database import Store
from lifemem_local.storage.erasure import was_seen
from lifemem_local.survey.readers.small_tables import read_rows

ID_COLUMN = "respondent"


def build_pilot_template(
    ids: Sequence[str], questions: Sequence[Question], size: int, seed: int
) -> pd.DataFrame:
    """Draw `size` of `ids` with equal probability. A larger draw starts with the same rows."""
    if not MIN_CELL_SIZE <= size <= len(ids):
        raise UserError(
            f"The pilot size is {size}. It must be at least {MIN_CELL_SIZE}, and at most the "
            f"{len(ids):,} agents that this poll asks."
        )
    order = hash_to_uniform(hash_texts(ids), Purpose.PILOT_SAMPLE, seed).argsort()
    columns = dict.fromkeys(_list_columns(questions), "")
    return pd.DataFrame({ID_COLUMN: [ids[index] for index in order[:size]]} | columns)


def read_pilot(
    table: Path | pd.DataFrame,
    ids: Sequence[str],
    questions: Sequence[Question],
    store: Store,
    encoding: str | None,
) -> tuple[dict[str, Ints], int]:
    """Return each answered question's option indices, aligned with `ids`, and the rows left out.

    A row is left out if its respondent is in the survey, or was forgotten, but is not in `ids`.
    """
    # `read_rows` normalises the column names in this way.
    columns = [
        name.casefold().replace(" ", "_").replace("-", "_") for name in _list_columns(questions)
    ]
    index_by_id = {id_: index for index, id_ in enumerate(ids)}
    answers = np.full((len(questions), len(ids)), NO_ANSWER)
    errors, seen_ids = [], set()
    for row in read_rows(table, [ID_COLUMN], encoding, columns):
        respondent = row[ID_COLUMN]
        if respondent in seen_ids:
            errors.append(f'{row.location}: "{respondent}" has an earlier row. Keep one of them.')
        elif respondent in index_by_id:
            for index, (question, column) in enumerate(zip(questions, columns, strict=True)):
                try:
                    answers[index, index_by_id[respondent]] = _parse_answer(row[column], question)
                except ValueError as error:
                    errors.append(f"{row.location}, {question.name}: {error}")
        elif not was_seen(store, respondent):
            errors.append(f'{row.location}: the survey has no respondent "{respondent}".')
        seen_ids.add(respondent)
    counts = (answers != NO_ANSWER).sum(axis=1)
    if not errors and not counts.any():
        errors = [f"The pilot has no answers. Fill in its columns: {', '.join(columns[:12])}."]
    if not errors:
        errors = [
            f"The pilot has {count} answers to {question.name}. Give {MIN_CELL_SIZE} or more."
            for question, count in zip(questions, counts, strict=True)
            if 0 < count < MIN_CELL_SIZE
        ]
    if errors:
        raise UserError(*truncate_errors(errors))
    answered = {questions[index].name: answers[index] for index in np.flatnonzero(counts).tolist()}
    return answered, len(seen_ids - index_by_id.keys())


def _list_columns(questions: Sequence[Question]) -> list[str]:
    names = [question.name for question in questions]
    if ID_COLUMN in map(str.casefold, names):
        raise UserError(f'A pilot keeps its ids in the column "{ID_COLUMN}". Rename that question.')
    return names


def _parse_answer(cell: str, question: Question) -> int:
    key = get_comparison_key(cell)
    matches = [
        index
        for index, option in enumerate(question.options)
        if key in (get_comparison_key(option.code), get_comparison_key(option.label))
    ]
    if len(matches) > 1:
        raise ValueError(
            f'"{cell}" is the code of one option and the label of another. Recode them.'
        )
    if matches:
        return matches[0]
    if not cell or is_non_answer(cell, as_label=True):
        return NO_ANSWER
    options = ", ".join(f"{option.code}={option.label}" for option in question.options)
    raise ValueError(
        f'"{cell}" is not a code or a label ({options}). Correct it, or leave it empty.'
    )
