"""A poll's answers, and the tables of estimates that are computed from them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd

from lifemem_local.agents.intervals import (
    ErrorModel,
    GroupEstimate,
    Interval,
    ShareEstimator,
    compute_required_size,
)
from lifemem_local.agents.population import Labels, Population, match_variable, split_groups
from lifemem_local.core.errors import UserError
from lifemem_local.core.types import NO_ANSWER, Floats, Ints, Question

DEFAULT_MARGIN = 0.05


@dataclass(frozen=True, eq=False)
class PollItem:
    """One question's results. Every array has a row for each agent."""

    question: Question
    variant_of: str | None
    probabilities: Floats
    sampled: Ints
    pilot_answers: Ints  # Real answers, or NO_ANSWER.
    error_model: ErrorModel
    drivers: Mapping[str, float]  # By variable, its part in the supporting events' scores.


@dataclass(frozen=True, eq=False)
class Poll:
    """Simulated answers to new questions. Each `low` and `high` bounds the real people's value."""

    name: str
    method: str
    wave: str
    source_run_hash: str
    items: tuple[PollItem, ...]
    caveats: Mapping[str, list[str]]  # By question; under "" for the whole poll.
    respondent_ids: tuple[str, ...]
    weights: Floats
    groups: Mapping[str, Labels]  # The variables that are stored with the answers.
    population: Population | None  # Gives any other variable. None for custom agents.
    by: str | None = None
    where: Sequence[str] = ()
    events: Sequence[str] = ()

    @property
    def questions(self) -> tuple[Question, ...]:
        return tuple(item.question for item in self.items)

    @property
    def has_pilot(self) -> bool:
        return any((item.pilot_answers != NO_ANSWER).any() for item in self.items)

    def shares(self, by: str | None = None) -> pd.DataFrame:
        """Return each option's share with a 95% interval, overall or for each group of `by`."""
        masks, rows = self.split_respondents(by) if by else {}, []
        for item in self.items:
            estimator = self._build_estimator(item)
            estimates = (
                _estimate_groups(estimator, masks) if by else {"all": estimator.estimate_total()}
            )
            for group, estimate in estimates.items():
                keys = item.question.name, group, int(estimate.mask.sum())
                values = _tabulate(item.question, estimate.share, estimate.pilot_share)
                sizes = estimate.effective_size
                rows += [
                    (*keys, *row, estimate.pilot_size, np.nan if sizes is None else sizes[index])
                    for index, row in enumerate(values)
                ]
        columns = ["question", "group", "agents", "code", "option", "share", "low", "high"]
        pilot_columns = ["pilot_share", "pilot_low", "pilot_high", "pilot_size", "effective_size"]
        table = self._build_table(rows, columns, pilot_columns)
        return table if by else table.drop(columns="group")

    def gaps(self, by: str, reference: str | None = None) -> pd.DataFrame:
        """Return each group's shares minus those of `reference` (default: the largest group)."""
        masks, rows = self.split_respondents(by), []
        if reference is None:
            reference = max(masks, key=lambda group: masks[group].sum(), default="")
        elif reference not in masks:
            raise UserError(f'{by} has no group "{reference}". Choose from {", ".join(masks)}.')
        for item in self.items:
            estimator = self._build_estimator(item)
            estimates = _estimate_groups(estimator, masks)
            for group in (group for group in masks if group != reference):
                first, second = estimates[group], estimates[reference]
                pilot_gap = None
                if first.pilot_share and second.pilot_share:
                    pilot_gap = first.pilot_share.subtract(second.pilot_share)
                values = _tabulate(item.question, estimator.estimate_gap(first, second), pilot_gap)
                rows += [(item.question.name, group, reference, *row) for row in values]
        columns = ["question", "group", "reference", "code", "option", "gap", "low", "high"]
        return self._build_table(rows, columns, ["pilot_gap", "pilot_low", "pilot_high"])

    def variants(self) -> pd.DataFrame:
        """Return how much each rewording changes each option's share."""
        item_by_name, rows = {item.question.name: item for item in self.items}, []
        for item in self.items:
            if not (original := item_by_name.get(item.variant_of or "")):
                continue
            order = get_option_order(item.question, original.question)
            # Different people may answer each wording, so the sampling errors are not reduced.
            first, second = (
                self._build_estimator(each).estimate_total(finite_population=False)
                for each in (item, original)
            )
            change = first.share.reorder(order).subtract(second.share)
            own_changes = np.abs(item.probabilities[:, order] - original.probabilities)
            mean_own_changes = self.weights @ own_changes / (self.weights.sum() or np.nan)
            values = zip(change.value, change.low, change.high, mean_own_changes, strict=True)
            rows += [
                (item.question.name, item.variant_of, option.label, *row)
                for option, row in zip(original.question.options, values, strict=True)
            ]
        columns = ["question", "variant_of", "option", "change", "low", "high", "mean_own_change"]
        return pd.DataFrame(rows, columns=columns)

    def pilot(self, margin: float = DEFAULT_MARGIN) -> pd.DataFrame:
        """Return what each question's pilot is worth, and how many more answers ±`margin` needs."""
        if not 0 < margin < 1:
            raise UserError(f"margin is {margin}. Give a proportion, such as 0.05 for 5 points.")
        rows = []
        for item in self.items:
            if (total := self._build_estimator(item).estimate_total()).effective_size is not None:
                widest = np.argmax(total.share.high - total.share.low)
                more_needed = max(compute_required_size(total, margin) - total.pilot_size, 0)
                rows.append(
                    (
                        item.question.name,
                        total.pilot_size,
                        total.effective_size[widest],
                        margin,
                        more_needed,
                    )
                )
        return pd.DataFrame(
            rows, columns=["question", "pilot_size", "effective_size", "margin", "more_needed"]
        )

    def drivers(self) -> pd.DataFrame:
        """Return the variables whose events support each question's predictions most."""
        questions = self.population.panel.questions if self.population else {}
        rows = [
            (item.question.name, name, questions[name].label if name in questions else name, weight)
            for item in self.items
            for name, weight in item.drivers.items()
        ]
        return pd.DataFrame(rows, columns=["question", "variable", "label", "weight"])

    def answers(self) -> pd.DataFrame:
        """Return a row for each agent: groups, weight, sampled answers and probabilities."""
        return self.build_labelled_table()[0]

    def build_labelled_table(
        self,
    ) -> tuple[pd.DataFrame, dict[str, str], dict[str, dict[str, str]]]:
        """Return `answers()`, each column's description, and each coded column's labels."""
        columns: dict[str, object] = {}
        descriptions, value_labels = {}, {}

        def add_column(
            name: str, description: str, cells: object, labels: dict[str, str] | None = None
        ) -> None:
            while name in columns:
                name += "_"
            columns[name], descriptions[name] = cells, description
            if labels:
                value_labels[name] = labels

        add_column("respondent", "Respondent whose agent answered", list(self.respondent_ids))
        add_column("simulated", "1: these answers come from agents, not people", 1)
        add_column("method", "Method", self.method)
        add_column("wave", "Wave", self.wave)
        add_column("weight", "Survey weight", self.weights)
        for group, cells in self.groups.items():
            add_column(
                group,
                f"{group}, as recorded",
                cells,
                {label: label for label in sorted(filter(None, cells))},
            )
        for item in self.items:
            name, text, options = item.question.name, item.question.text, item.question.options
            labels = {option.code: option.label for option in options}
            codes = np.array([*labels, None], dtype=object)  # NO_ANSWER indexes the last.
            add_column(name, f"Simulated: {text}", codes[item.sampled], labels)
            for option, column in zip(options, item.probabilities.T, strict=True):
                add_column(
                    f"{name}_p{option.code}", f"Simulated probability: {option.label}", column
                )
            if (item.pilot_answers != NO_ANSWER).any():
                add_column(
                    f"{name}_real", f"Real answer: {text}", codes[item.pilot_answers], labels
                )
        return pd.DataFrame(columns), descriptions, value_labels

    def build_estimate_tables(self) -> dict[str, pd.DataFrame]:
        """Return the non-empty tables of estimates by name, overall and for every stored group."""
        shares = [self.shares().assign(by="", group="all")]
        shares += [self.shares(name).assign(by=name) for name in self.groups]
        gaps = [self.gaps(name).assign(by=name) for name in self.groups]
        parts = {"shares": shares, "gaps": gaps, "variants": [self.variants()]}
        return {
            name: pd.concat(frames, ignore_index=True)
            for name, tables in parts.items()
            if (frames := [table for table in tables if len(table)])
        }

    def _build_estimator(self, item: PollItem) -> ShareEstimator:
        model = item.error_model
        covariates: Floats = np.zeros((len(self.weights), 0))
        if self.population:
            covariates = self.population.encode_covariates(model.relevance, self.respondent_ids)
        return ShareEstimator(
            item.probabilities, self.weights, item.pilot_answers, model, covariates
        )

    def split_respondents(self, by: str) -> dict[str, np.ndarray]:
        """Return a mask over `respondent_ids` for each group of the variable `by`."""
        variables = self.population.panel.questions if self.population else {}
        name = match_variable(by, dict.fromkeys([*self.groups, *variables]))
        if self.population is None or name not in variables:
            return split_groups(self.groups[name])
        labels = self.groups.get(name) or self.population.get_labels(name, self.respondent_ids)
        return split_groups(labels, self.population.list_option_labels(name))

    def _build_table(
        self, rows: Sequence[tuple], columns: list[str], pilot_columns: list[str]
    ) -> pd.DataFrame:
        table = pd.DataFrame(rows, columns=columns + pilot_columns)
        return table if self.has_pilot else table.drop(columns=pilot_columns)

    def _repr_html_(self) -> str:
        caveats = [(name, text) for name, texts in self.caveats.items() for text in texts]
        tables = self.shares().round(3), pd.DataFrame(caveats, columns=["question", "caveat"])
        return "<p><b>Simulated poll</b></p>" + "".join(t.to_html(index=False) for t in tables)


def get_option_order(variant: Question, original: Question) -> Ints:
    """Return the index in `variant` of each option of `original`, matched by code."""
    codes = [option.code for option in variant.options]
    return np.array([codes.index(option.code) for option in original.options])


def _estimate_groups(
    estimator: ShareEstimator, masks: Mapping[str, np.ndarray]
) -> dict[str, GroupEstimate]:
    return dict(zip(masks, estimator.estimate_groups(list(masks.values())), strict=True))


def _tabulate(question: Question, estimate: Interval, pilot: Interval | None) -> list[tuple]:
    """Return a row for each option: code, label, then value, low and high of both intervals."""
    pilot = pilot or Interval(*np.full((3, len(question.options)), np.nan))
    values = np.column_stack(
        [estimate.value, estimate.low, estimate.high, pilot.value, pilot.low, pilot.high]
    )
    return [
        (option.code, option.label, *row)
        for option, row in zip(question.options, values, strict=True)
    ]
