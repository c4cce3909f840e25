"""Renders a poll as a self-contained HTML page, under the report's disclosure control."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from lifemem_local.agents.poll_result import Poll, PollItem
from lifemem_local.core.types import NO_ANSWER
from lifemem_local.evaluation.bootstrap import Estimate
from lifemem_local.evaluation.cohort import MIN_CELL_SIZE
from lifemem_local.report.disclosure import suppress_small_cells
lazy from lifemem_local.report.templates import load_template

MAX_PAGE_VARIABLES = 4
MIN_DISCLOSIVE_CONFIDENCE = 0.9  # Agents this certain are repeating their respondents' records.


class DotRow(NamedTuple):
    """A row of a dot plot. A value that is None is withheld, or does not exist."""

    option: str
    group: str
    estimate: Estimate | None
    pilot: Estimate | None = None


class Suppression(NamedTuple):
    """Which figures are withheld, as [groups, options]."""

    estimates: np.ndarray
    pilot: np.ndarray


def render_poll_page(poll: Poll) -> str:
    is_reportable = poll.population is None or np.count_nonzero(poll.weights) >= MIN_CELL_SIZE
    questions = _build_questions(poll) if is_reportable else []
    return load_template("poll.html").render(poll=poll, questions=questions)


def _build_questions(poll: Poll) -> list[dict[str, Any]]:
    variables = list(dict.fromkeys(filter(None, [poll.by, *poll.groups])))[:MAX_PAGE_VARIABLES]
    masks = {name: poll.split_respondents(name) for name in variables}
    recorded = poll.population.panel.questions if poll.population else {}
    totals, variants, pilots, drivers = poll.shares(), poll.variants(), poll.pilot(), poll.drivers()
    tables = {name: (poll.shares(name), poll.gaps(name)) for name in variables}
    everyone = {"": np.ones(len(poll.weights), dtype=bool)}
    overall = {item.question.name: _find_suppression(poll, item, everyone) for item in poll.items}
    questions = []
    for item in poll.items:
        name, sections = item.question.name, []
        for variable in variables:
            groups, (shares, gaps) = list(masks[variable]), tables[variable]
            if len(groups) > 1:
                suppression = _find_suppression(poll, item, masks[variable], overall[name])
                gaps = gaps[gaps.question == name]
                sections.append(
                    {
                        "label": recorded[variable].label if variable in recorded else variable,
                        "shares": _build_rows(item, shares, "share", groups, suppression),
                        "gaps": _build_rows(item, gaps, "gap", groups, suppression),
                        "reference": gaps.reference.iloc[0],
                    }
                )
        changes = variants[variants.question == name]
        pair = [overall[key] for key in (name, item.variant_of) if key]
        if any(side.estimates.any() for side in pair):
            changes = changes[:0]
        changed = [Estimate(row.change, row.low, row.high) for row in changes.itertuples()]
        if poll.has_pilot and any(side.pilot.any() for side in pair):
            changed = list(map(_coarsen, changed))
        questions.append(
            {
                "question": item.question,
                "caveats": poll.caveats.get(name, []),
                "shares": _build_rows(item, totals.assign(group=""), "share", [""], overall[name]),
                "has_pilot": (item.pilot_answers != NO_ANSWER).any(),
                "pilot": next(pilots[pilots.question == name].itertuples(), None),
                "sections": sections,
                "variant_of": item.variant_of,
                "changes": [
                    DotRow(option, "", change)
                    for option, change in zip(changes.option, changed, strict=True)
                ],
                # Only survey variables: a custom event's text belongs to one respondent.
                "drivers": list(
                    drivers[
                        (drivers.question == name) & drivers.variable.isin(recorded)
                    ].itertuples()
                ),
            }
        )
    return questions


def _find_suppression(
    poll: Poll, item: PollItem, masks: Mapping[str, np.ndarray], overall: Suppression | None = None
) -> Suppression:
    """`overall` is the result for all respondents, whose withheld options stay withheld."""
    membership = np.array(list(masks.values())) & (poll.weights > 0)
    is_real = item.pilot_answers[:, None] == np.arange(len(item.question.options))
    pilot_counts = membership.astype(int) @ is_real
    estimates = np.zeros(pilot_counts.shape, dtype=bool)
    if poll.population is not None:
        estimates |= suppress_small_cells(membership.sum(axis=1)[None]).T
        estimates |= 0 < pilot_counts.sum() < MIN_CELL_SIZE  # The estimate would reveal them.
        if item.probabilities.max(axis=1).mean() > MIN_DISCLOSIVE_CONFIDENCE:
            forced = estimates if overall is None else estimates | overall.estimates
            estimates = suppress_small_cells((membership @ item.probabilities).round(), forced)
    forced = estimates if overall is None else estimates | overall.pilot
    return Suppression(estimates, suppress_small_cells(pilot_counts, forced))


def _coarsen(estimate: Estimate) -> Estimate:
    """Drop the value and round the interval outwards: it can equal a withheld pilot figure."""
    return Estimate(np.nan, np.floor(10 * estimate.low) / 10, np.ceil(10 * estimate.high) / 10)


def _build_rows(
    item: PollItem, table: pd.DataFrame, column: str, groups: list[str], suppression: Suppression
) -> list[DotRow]:
    """Convert `Poll.shares` or `Poll.gaps` to rows by option, then by group."""
    table, rows = table[table.question == item.question.name], []
    has_pilot = (item.pilot_answers != NO_ANSWER).any()
    for index, option in enumerate(item.question.options):
        for row in table[table.code == option.code].to_dict("records"):
            # A gap is withheld with either of its two groups.
            indices = [groups.index(row[key]) for key in ("group", "reference") if key in row]
            estimate = pilot = None
            if not suppression.estimates[indices, index].any():
                estimate = Estimate(row[column], row["low"], row["high"])
                if has_pilot and suppression.pilot[indices, index].any():
                    estimate = _coarsen(estimate)
            if not suppression.pilot[indices, index].any() and pd.notna(row[f"pilot_{column}"]):
                pilot = Estimate(row[f"pilot_{column}"], row["pilot_low"], row["pilot_high"])
            rows.append(DotRow(option.label, row["group"], estimate, pilot))
    return rows
