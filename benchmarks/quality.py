"""Scores a method on hidden questions and on record questions, over any list of study files.

Run `python -m benchmarks.quality STUDY... --out DIR`. docs/benchmark.md defines the columns.
"""

import argparse
import re
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

import numpy as np
import pandas as pd

from benchmarks.studies import open_runtime
from lifemem_local.config.settings import Task
from lifemem_local.config.study_file import load_settings
from lifemem_local.core.hashing import compute_cache_key
from lifemem_local.core.scoring_rules import compute_log_loss, compute_person_auc
from lifemem_local.core.types import NO_ANSWER, CustomEvent, Floats, Ints, Panel, Question
from lifemem_local.masking import MaskedPanel, mask_panel
from lifemem_local.methods.base import Method, Predictor
from lifemem_local.methods.registry import RECOMMENDED_METHOD, get_method
from lifemem_local.pipeline.plan import Plan, plan_study
from lifemem_local.runtime import ModelRuntime
from lifemem_local.survey.poll_file import read_poll

MODES = ("question", "battery", "targets")
MIN_ANSWER_COUNT = 30
MIN_GROUP_SIZE = 15
STEM_WORD_COUNT = 5
MIN_WORD_OVERLAP = 0.5  # Jaccard index from which two wordings belong to one battery.
IRRELEVANT_EVENT = "You bought a blue stapler."

type Row = dict[str, object]


@dataclass(frozen=True, eq=False)
class Evaluation:
    """One method on the last evaluated wave of one study."""

    plan: Plan
    method: Method
    runtime: ModelRuntime

    @cached_property
    def wave(self) -> int:
        return self.plan.panel.waves.index(self.plan.sample.waves[-1])

    @cached_property
    def respondent_indices(self) -> Ints:
        return self.plan.sample.get_respondent_indices(self.plan.panel, self.wave)

    def get_answers(self, name: str) -> Ints:
        """The evaluated respondents' real answers, from the unmasked panel."""
        panel = self.plan.panel
        if name in panel.profile:
            return panel.get_first_answers(name)[self.respondent_indices]
        return panel.get_answers_by_wave(name)[self.respondent_indices, self.wave]

    def fit(self, targets: Sequence[str], task: Task) -> tuple[Predictor, MaskedPanel]:
        """Masks `targets` as a run does. Every other variable is a visible event."""
        panel, design = self.plan.panel, replace(self.plan.settings.design, task=task)
        events = tuple(name for name in panel.events + panel.targets if name not in targets)
        panel = replace(panel, events=events, targets=tuple(targets))
        masked_panel = mask_panel(panel, design, self.respondent_indices, self.wave)
        return self.method.fit(
            masked_panel, masked_panel.evaluated_indices, self.runtime
        ), masked_panel

    def select_questions(self, count: int | None) -> list[str]:
        """A seeded subsample, which contains every subsample with a smaller `count`."""
        panel, names = self.plan.panel, []
        for name in panel.events + panel.targets:
            answers = self.get_answers(name)
            answers = answers[answers != NO_ANSWER]
            is_categorical = panel.questions[name].kind != "numeric"
            if is_categorical and len(answers) >= MIN_ANSWER_COUNT and np.ptp(answers):
                names.append(name)
        return sorted(
            names, key=lambda name: compute_cache_key(name, self.plan.settings.design.seed)
        )[:count]

    def score_hidden(
        self, names: Sequence[str], hidden: Sequence[str], task: Task
    ) -> Iterator[Row]:
        predictor, masked_panel = self.fit(hidden, task)
        for name in names:
            question, answers = masked_panel.panel.questions[name], self.get_answers(name)
            [prediction] = predictor.predict_probabilities(
                masked_panel, masked_panel.evaluated_indices, [question]
            )
            is_answered = answers != NO_ANSWER
            probabilities, answers = prediction.probabilities[is_answered], answers[is_answered]
            shares = np.bincount(answers, minlength=len(question.options)) / len(answers)
            groups, weights = self.build_groups(hidden)[is_answered], prediction.record_weights
            yield {
                "question": name,
                "hidden_count": len(hidden),
                "answer_count": len(answers),
                "person_auc": compute_person_auc(probabilities, answers),
                "log_loss": compute_log_loss(probabilities, answers),
                "uniform_log_loss": np.log(len(shares)),
                "share_error": 100 * np.abs(probabilities.mean(axis=0) - shares).mean(),
                "settled": 0 if weights is None else weights[is_answered].mean(),
                **compare_group_gaps(probabilities, answers, groups),
                "irrelevant_effect": self.measure_irrelevant_effect(
                    predictor, masked_panel, question
                ),
                **{
                    f"person_auc/{part}": compute_person_auc(ablated[is_answered], answers)
                    for part, ablated in prediction.ablations.items()
                },
            }

    def build_groups(self, hidden: Sequence[str]) -> Ints:
        """[respondents, variables]: 1 or 0 by a split of each visible variable, or NO_ANSWER."""
        columns = [column for name, column in self._splits.items() if name not in hidden]
        return np.array(columns).reshape(-1, len(self.respondent_indices)).T

    @cached_property
    def _splits(self) -> dict[str, Ints]:
        panel, splits = self.plan.panel, {}
        for name in panel.profile + panel.events + panel.targets:
            answers = self.get_answers(name)
            if len(observed := answers[answers != NO_ANSWER]):
                is_nominal = panel.questions[name].kind == "nominal"
                mode = np.bincount(observed).argmax()
                is_member = answers == mode if is_nominal else answers > observed.mean()
                splits[name] = np.where(answers == NO_ANSWER, NO_ANSWER, is_member)
        return splits

    def measure_irrelevant_effect(
        self, predictor: Predictor, masked_panel: MaskedPanel, question: Question
    ) -> float:
        """The largest change, in points, of one respondent's probabilities."""
        if not self.method.uses_events:
            return 0.0
        indices, panel = masked_panel.evaluated_indices[:1], masked_panel.panel
        event = CustomEvent(
            panel.respondent_ids[indices[0]],
            panel.waves[-1],
            IRRELEVANT_EVENT,
            is_hypothetical=True,
        )
        [before] = predictor.predict_probabilities(masked_panel, indices, [question])
        [after] = predictor.predict_probabilities(
            masked_panel.with_custom_events([event]), indices, [question]
        )
        return float(100 * np.abs(after.probabilities - before.probabilities).max())

    def score_record(self, poll_path: Path) -> Iterator[Row]:
        """Scores the rows of `poll_path` whose `source` is a variable of this study."""
        table, panel = pd.read_csv(poll_path, dtype=str), self.plan.panel
        table = table[table.source.isin(list(panel.questions))]
        if table.empty:
            return
        predictor, masked_panel = self.fit((), "unasked")
        for entry, row in zip(read_poll(table), table.itertuples(), strict=True):
            codes = [option.code for option in panel.questions[row.source].options]
            recorded = np.array([*codes, ""])[self.get_answers(row.source)]
            [prediction] = predictor.predict_probabilities(
                masked_panel, masked_panel.evaluated_indices, [entry.question]
            )
            labels = [option.label.casefold() for option in entry.question.options]
            yes = prediction.probabilities[:, labels.index("yes")]
            classes = [
                yes[np.isin(recorded, row.yes_codes.split("|"))],
                1 - yes[np.isin(recorded, row.no_codes.split("|"))],
            ]
            if all(map(len, classes)):
                yield {
                    "question": entry.question.text,
                    "answer_count": sum(map(len, classes)),
                    "balanced_accuracy": np.mean(
                        [np.mean((values > 0.5) + (values == 0.5) / 2) for values in classes]
                    ),
                    "recorded_probability": np.concatenate(classes).mean(),
                }


def find_battery(panel: Panel, name: str) -> tuple[str, ...]:
    """The variables that are hidden with `name`. No model is used, so all methods get the same."""

    def split_words(question: Question) -> list[str]:
        return re.findall(r"\w+", question.text.casefold())

    def is_sibling(first: Question, second: Question) -> bool:
        left, right = split_words(first), split_words(second)
        return (
            left[:STEM_WORD_COUNT] == right[:STEM_WORD_COUNT]
            or len({*left} & {*right}) >= MIN_WORD_OVERLAP * len({*left, *right})
            or (
                first.name.split("_")[0] == second.name.split("_")[0]
                and first.options == second.options
            )
        )

    question, questions = panel.questions[name], panel.questions
    return tuple(
        other for other in panel.events + panel.targets if is_sibling(question, questions[other])
    )


def compare_group_gaps(probabilities: Floats, answers: Ints, groups: Ints) -> Row:
    """Second moments of real and predicted gaps in shares, over the columns of `groups`."""
    sizes = np.array([(groups == side).sum(axis=0) for side in (0, 1)])
    is_large = sizes.min(axis=0) >= MIN_GROUP_SIZE
    if not is_large.any():
        return {"gap_product": np.nan, "predicted_gap_square": np.nan}
    groups, sizes = groups[:, is_large], sizes[:, is_large]
    contrasts = ((groups == 1) / sizes[1] - (groups == 0) / sizes[0]).T
    predicted = contrasts @ probabilities
    real = contrasts @ np.eye(probabilities.shape[1])[answers]
    return {"gap_product": (real * predicted).mean(), "predicted_gap_square": (predicted**2).mean()}


def score_study(evaluation: Evaluation, arguments: argparse.Namespace) -> Iterator[Row]:
    panel, design = evaluation.plan.panel, evaluation.plan.settings.design
    for poll_path in arguments.record:
        yield from ({"mode": "record"} | row for row in evaluation.score_record(poll_path))
    if "targets" in arguments.hide:
        names = [name for name in evaluation.select_questions(None) if name in panel.targets]
        rows = evaluation.score_hidden(names, panel.targets, design.task)
        yield from ({"mode": "targets"} | row for row in rows)
    cases: dict[tuple[str, ...], list[tuple[str, str]]] = {}  # One fit serves a whole battery.
    for name in evaluation.select_questions(arguments.questions):
        for mode, hidden in [("question", (name,)), ("battery", find_battery(panel, name))]:
            if mode in arguments.hide:
                cases.setdefault(hidden, []).append((mode, name))
    for hidden, pairs in cases.items():
        names = list(dict.fromkeys(name for _, name in pairs))
        for row in evaluation.score_hidden(names, hidden, "unasked"):
            yield from ({"mode": mode} | row for mode, name in pairs if name == row["question"])


def summarize_rows(rows: pd.DataFrame) -> pd.DataFrame:
    """Means over questions, by mode and study. The study "all" pools every question."""

    def summarize_group(group: pd.DataFrame) -> pd.Series:
        means = group.mean(numeric_only=True)
        if "person_auc" in means:
            means["backwards"] = (group.person_auc.dropna() < 0.5).mean()
            is_constant = not means.predicted_gap_square > 1e-12
            slope = np.nan if is_constant else means.gap_product / means.predicted_gap_square
            means["gap_slope"] = slope
        internal = ["hidden_count", "answer_count", "gap_product", "predicted_gap_square"]
        return pd.Series({"questions": len(group), **means.drop(internal, errors="ignore")})

    pooled = pd.concat([rows, rows.assign(study="all")])
    return pooled.groupby(["mode", "study"]).apply(summarize_group)


def parse_arguments(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.quality", description=__doc__)
    add = parser.add_argument
    add("studies", type=Path, nargs="+", metavar="STUDY")
    add("--out", type=Path, required=True, help="directory for questions.csv and the caches")
    add("--method", default=RECOMMENDED_METHOD, type=get_method)
    add("--hide", nargs="*", choices=MODES, default=MODES[:2], help="default: question battery")
    add("--questions", type=int, metavar="N", help="a seeded subsample of each study's questions")
    add("--record", type=Path, action="append", default=[], help="a file of record questions")
    add("--set", action="append", default=[], metavar="KEY=VALUE", help="overrides a study key")
    return parser.parse_args(argv)


def main(argv: Sequence[str] | None = None) -> None:
    arguments, rows = parse_arguments(argv), []
    overrides = dict(assignment.split("=", 1) for assignment in arguments.set)
    arguments.out.mkdir(parents=True, exist_ok=True)
    for path in arguments.studies:
        study = f"{path.resolve().parent.name}/{path.stem}".removesuffix("/study")
        plan, start_time = plan_study(load_settings(path, overrides)), time.monotonic()
        with open_runtime(arguments.out / "cache" / study, plan.settings) as runtime:
            for row in score_study(Evaluation(plan, arguments.method, runtime), arguments):
                rows.append({"study": study} | row)
                pd.DataFrame(rows).to_csv(arguments.out / "questions.csv", index=False)
        print(f"{study}: {time.monotonic() - start_time:.0f} s", flush=True)
    if not rows:
        raise SystemExit("No question was scored. Check --hide, --questions and --record.")
    for _, table in summarize_rows(pd.DataFrame(rows)).groupby("mode"):
        print(f"\n{table.dropna(axis=1, how='all').round(3).to_string()}")


if __name__ == "__main__":
    main()
