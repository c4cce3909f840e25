"""Reads a poll file: codebook rows, plus the type `multi` and columns `variant_of` and `shares`."""

from dataclasses import dataclass, replace
from pathlib import Path

lazy import pandas as pd

from lifemem_local.core.codes import get_comparison_key, normalize_cell, truncate_errors
from lifemem_local.core.errors import UserError, format_suggestion
from lifemem_local.core.types import MAX_OPTIONS, Option, Question, QuestionKind
from lifemem_local.survey.panel.codebook import (
    CodebookEntry,
    parse_entry,
    parse_number_list,
    split_items,
)
from lifemem_local.survey.panel.multiselect import YES_NO_OPTIONS
from lifemem_local.survey.panel.questions import (
    build_labelled_options,
    build_range_options,
    fill_scale_gaps,
)
from lifemem_local.survey.readers.small_tables import Row, read_rows

MAX_QUESTIONS = 2000
_SHARE_SUM_TOLERANCE = 0.0301  # Published shares are rounded.


@dataclass(frozen=True)
class PollQuestion:
    """A question of a poll. A `multi` row expands to a yes/no question for each option."""

    question: Question
    variant_of: str | None = None  # The name of another wording with the same option codes.
    shares: tuple[float, ...] | None = None  # Known proportions by option, which sum to 1.
    part_of: str | None = None  # The name of the `multi` row.


def read_poll(table: Path | pd.DataFrame, encoding: str | None = None) -> tuple[PollQuestion, ...]:
    rows = read_rows(table, ["variable", "question"], encoding, ["type", "variant_of", "shares"])
    if not 0 < len(rows) <= MAX_QUESTIONS:
        name = table if isinstance(table, Path) else "the data frame"
        raise UserError(f"{name} has {len(rows):,} questions. Give from 1 to {MAX_QUESTIONS:,}.")
    errors: list[str] = []
    parsed: dict[str, tuple[Row, PollQuestion]] = {}
    for row in rows:
        try:
            for item in _parse_questions(row):
                name = item.question.name
                first_row, _ = parsed.setdefault(name.casefold(), (row, item))
                if first_row is not row:
                    errors.append(
                        f'{row.location}: "{name}" is also at {first_row.location}. Rename one.'
                    )
        except UserError as error:
            errors += error.problems
    row_names = {row["variable"].casefold() for row in rows}
    poll = []
    for row, item in parsed.values():
        if item.variant_of:
            _, original = parsed.get(item.variant_of.casefold(), (row, item))
            if original is not item and _get_codes(original) == _get_codes(item):
                item = replace(item, variant_of=original.question.name)
            elif row["variant_of"].casefold() not in row_names:
                errors.append(
                    f'{row.location}: variant_of is "{row["variant_of"]}", which is not in this'
                    f" poll.{format_suggestion(row['variant_of'], row_names)}"
                )
            elif original is not item or not errors:
                errors.append(
                    f"{row.location}: variant_of must name another question with the same option"
                    " codes, so that the two can be compared."
                )
        poll.append(item)
    if errors:
        raise UserError(*truncate_errors(errors))
    return tuple(poll)


def _get_codes(item: PollQuestion) -> set[str]:
    return {option.code for option in item.question.options}


def _parse_questions(row: Row) -> list[PollQuestion]:
    entry = parse_entry(row)
    is_multi = entry.is_multiselect
    location, name = f'{row.location} ("{entry.variable}")', entry.variable
    if not entry.question:
        raise UserError(f"{location} has no wording. Write it in full in the question column.")
    kind, options = _build_options(entry, location)
    if not (options if is_multi else 2 <= len(options) <= MAX_OPTIONS):
        raise UserError(
            f"{location} has {len(options)} options, but needs from 2 to {MAX_OPTIONS}."
            " List them under values, as in 1=Yes|2=No."
        )
    shares = _parse_shares(row["shares"], options, is_multi, location) if row["shares"] else None
    label, variant_of = entry.label or entry.question, row["variant_of"] or None
    if not is_multi:
        question = Question(name, label, entry.question, kind, options)
        return [PollQuestion(question, variant_of, shares)]
    items = []
    for index, option in enumerate(options):
        text = f'{entry.question} Does "{option.label}" apply to you?'
        question = Question(
            f"{name}_{option.code}", f"{label}: {option.label}", text, "nominal", YES_NO_OPTIONS
        )
        original_name = f"{variant_of}_{option.code}" if variant_of else None
        yes_no_shares = (shares[index], 1 - shares[index]) if shares else None
        items.append(PollQuestion(question, original_name, yes_no_shares, name))
    return items


def _build_options(entry: CodebookEntry, location: str) -> tuple[QuestionKind, tuple[Option, ...]]:
    if entry.kind == "numeric":
        if not entry.bins:
            raise UserError(
                f"{location} is a number, so it is asked as ranges. Give it bins: 10|20|50"
            )
        return "ordinal", build_range_options(entry.bins)
    missing_keys = set(map(get_comparison_key, entry.missing))
    codes = [code for code in entry.values if get_comparison_key(code) not in missing_keys]
    kind, labels = fill_scale_gaps({code: entry.values[code] for code in codes}, entry.kind)
    return kind, build_labelled_options(labels, kind)


def _parse_shares(
    cell: str, options: tuple[Option, ...], is_multi: bool, location: str
) -> tuple[float, ...]:
    """Parse "0.6|0.4", "60%|40%" or "1=60|2=40" into proportions in the order of `options`."""
    items = [item.rpartition("=") for item in split_items(cell)]
    shares = [share for _, _, share in items]
    if any(code for code, _, _ in items):
        by_key = {get_comparison_key(normalize_cell(code)): share for code, _, share in items}
        shares = [
            by_key.get(get_comparison_key(option.code))
            or by_key.get(get_comparison_key(option.label), "?")
            for option in options
        ]
    numbers = parse_number_list("|".join(shares).replace("%", "")) or ()
    scale = 100 if "%" in cell or max(numbers, default=0) > 1 else 1
    is_complete = len(numbers) == len(items) == len(options)
    is_sum_valid = is_multi or abs(sum(numbers) / scale - 1) <= _SHARE_SUM_TOLERANCE
    if not (is_complete and is_sum_valid and all(0 <= number <= scale for number in numbers)):
        constraint = "" if is_multi else ", adding up to 1 or 100%"
        raise UserError(
            f'{location}: shares is "{cell}", but must give a share for each of the {len(options)}'
            f" options{constraint}, as in 0.6|0.4 or 1=60%|2=40%."
        )
    return tuple(number / (scale if is_multi else sum(numbers)) for number in numbers)
