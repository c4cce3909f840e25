"""Measures poll intervals and pilots: hides a question's real answers, then polls it.

Run `python -m benchmarks.polls STUDY... --out DIR`. docs/polls.md defines the columns.
"""

import argparse
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd

from benchmarks.quality import Evaluation, find_battery
from benchmarks.studies import open_runtime
from lifemem_local.agents.error_models import build_error_models
from lifemem_local.agents.pilot_model import update_probabilities
from lifemem_local.agents.poll_result import Poll, PollItem
from lifemem_local.agents.population import Population
from lifemem_local.config.study_file import load_settings
from lifemem_local.core.hashing import create_rng
from lifemem_local.core.scoring_rules import compute_person_auc
from lifemem_local.core.types import NO_ANSWER
from lifemem_local.methods.registry import RECOMMENDED_METHOD
from lifemem_local.pipeline.plan import plan_study

PILOT_SIZES = (20, 50, 100, 200)
MIN_ANSWER_COUNT = 400
GROUPING_VARIABLE_COUNT = 4  # Drawn for each question, plus its most closely related variable.


def measure_question(
    evaluation: Evaluation, name: str, hidden: Sequence[str], draw_count: int
) -> Iterator[pd.DataFrame]:
    """Yield a row for each interval, with its real value, for no pilot and each pilot drawn."""
    answers = evaluation.get_answers(name)
    is_answered = answers != NO_ANSWER
    if is_answered.sum() < MIN_ANSWER_COUNT:
        return
    predictor, masked_panel = evaluation.fit(hidden, "unasked")
    question, indices = masked_panel.panel.questions[name], masked_panel.evaluated_indices
    answers, indices = answers[is_answered], indices[is_answered]
    ids = tuple(masked_panel.panel.respondent_ids[index] for index in indices)
    [prediction] = predictor.predict_probabilities(masked_panel, indices, [question])
    [model] = build_error_models(predictor, masked_panel, [question], evaluation.runtime)
    population, rng = Population(masked_panel.panel, masked_panel.wave), create_rng("polls", name)
    covariates = population.encode_covariates(model.relevance, ids)
    visible = [*masked_panel.profiles, *masked_panel.visible_variables]
    variables = [next(iter(model.relevance)), *rng.permutation(visible)[:GROUPING_VARIABLE_COUNT]]
    groups = {str(variable): population.get_labels(variable, ids) for variable in variables}
    prior, no_pilot = prediction.probabilities.astype(float), np.full(len(ids), NO_ANSWER)
    item = PollItem(question, None, prior, answers, no_pilot, model, {})

    def tabulate(item: PollItem) -> pd.DataFrame:
        poll = Poll("", "", "", "", (item,), {}, ids, np.ones(len(ids)), groups, population)
        shares = poll.shares().rename(columns={"share": "value"}).assign(kind="share")
        gaps = [poll.gaps(variable).rename(columns={"gap": "value"}) for variable in groups]
        return pd.concat([shares, *(gap.assign(kind="gap") for gap in gaps if len(gap))])

    real = tabulate(replace(item, probabilities=np.eye(len(question.options))[answers]))["value"]
    for size in (0, *PILOT_SIZES):
        for _ in range(draw_count if size else 1):
            pilot_answers, rows = no_pilot.copy(), rng.choice(len(ids), size, replace=False)
            pilot_answers[rows], updated = answers[rows], prior
            if size:
                updated = update_probabilities(question, prior, pilot_answers, covariates, model)
            others = pilot_answers == NO_ANSWER
            yield tabulate(
                replace(item, probabilities=updated, pilot_answers=pilot_answers)
            ).assign(
                real=real.to_numpy(),
                size=size,
                person_auc=compute_person_auc(updated[others], answers[others]),
            )


def summarize_intervals(rows: pd.DataFrame) -> pd.Series:
    """Average within each question first, so that its number of options and groups has no say."""
    weights = 1 / rows.groupby(["study", "question"])["real"].transform("size")
    errors = (rows.value - rows.real).abs()
    coverage = np.average(rows.real.between(rows.low - 1e-9, rows.high + 1e-9), weights=weights)
    fixed_margin = np.quantile(errors, coverage, weights=weights, method="inverted_cdf")
    summary = {
        "questions": weights.sum(),
        "coverage": coverage,
        "width": 100 * np.average(rows.high - rows.low, weights=weights),
        "fixed_width": 200 * fixed_margin,
        "person_auc": rows.groupby(["study", "question"])["person_auc"].mean().mean(),
    }
    summary |= dict.fromkeys(["reported_gain", "measured_gain"], np.nan)
    if "pilot_share" in rows and rows.pilot_share.notna().all():
        summary["reported_gain"] = np.average(rows.effective_size / rows["size"], weights=weights)
        summary["measured_gain"] = (weights @ (rows.pilot_share - rows.real) ** 2) / (
            weights @ errors**2
        )
    return pd.Series(summary)


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.polls", description=__doc__)
    add = parser.add_argument
    add("studies", type=Path, nargs="+", metavar="STUDY")
    add("--out", type=Path, required=True, help="directory for intervals.csv and the caches")
    add("--questions", type=int, metavar="N", help="a seeded subsample of each study's questions")
    add("--draws", type=int, default=5, help="pilots of each size for each question")
    add("--battery", action="store_true", help="also hide each question's battery")
    add("--set", action="append", default=[], metavar="KEY=VALUE", help="overrides a study key")
    arguments, tables = parser.parse_args(argv), []
    overrides = dict(assignment.split("=", 1) for assignment in arguments.set)
    arguments.out.mkdir(parents=True, exist_ok=True)
    for path in arguments.studies:
        study, plan = path.resolve().parent.name, plan_study(load_settings(path, overrides))
        with open_runtime(arguments.out / "cache" / study, plan.settings) as runtime:
            evaluation = Evaluation(plan, RECOMMENDED_METHOD, runtime)
            for name in evaluation.select_questions(arguments.questions):
                hidden = find_battery(plan.panel, name) if arguments.battery else (name,)
                measured = measure_question(evaluation, name, hidden, arguments.draws)
                tables += [table.assign(study=study) for table in measured]
        if tables:
            pd.concat(tables).to_csv(arguments.out / "intervals.csv", index=False)
    if not tables:
        raise SystemExit(f"No question has {MIN_ANSWER_COUNT} answers. Raise design.respondents.")
    rows = pd.concat(tables, ignore_index=True)
    pooled = pd.concat(
        [rows.assign(survey=rows.study), rows.assign(survey="all")], ignore_index=True
    )
    summary = pooled.groupby(["kind", "size", "survey"])[list(rows)].apply(summarize_intervals)
    print(summary.round(3).to_string())


if __name__ == "__main__":
    main()
