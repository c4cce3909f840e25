"""Scores every method on every metric in every bootstrap draw, once for the tables and report."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from lifemem_local.core.hashing import hash_to_uniform
from lifemem_local.core.types import Floats, Ints
from lifemem_local.evaluation import bootstrap, diagnostics, gaps, metrics
from lifemem_local.evaluation.bootstrap import CellMean, Estimate, safe_divide, summarize_draws
from lifemem_local.evaluation.cohort import MIN_CELL_SIZE, Cohort, iterate_with_previous
from lifemem_local.evaluation.metrics import DECODINGS, METRICS
from lifemem_local.methods.registry import CHANCE_METHOD, is_baseline
from lifemem_local.results import MethodResults, Probe, Results, StoredPrediction

MetricKey = tuple[str, str]  # (metric, decoding)
METRIC_KEYS = [(name, decoding) for name in METRICS for decoding in METRICS[name].decodings]
MAX_SILHOUETTE_RESPONDENTS = 1000  # Its cost is quadratic, so a larger cohort is subsampled.


@dataclass(frozen=True, eq=False)
class MethodScores:
    draws: dict[MetricKey, Floats] = field(default_factory=dict)
    cell_values: dict[MetricKey, Floats] = field(default_factory=dict)  # Empty unless a cell mean.
    draws_by_variable: dict[MetricKey, Floats] = field(default_factory=dict)  # [variables, draws]

    def estimate(self, metric: str, decoding: str = "", variable: int | None = None) -> Estimate:
        """`variable` is an index into `panel.groups`, for a metric that is defined for each."""
        key = metric, decoding
        draws = self.draws[key] if variable is None else self.draws_by_variable[key][variable]
        return summarize_draws(draws, METRICS[metric].minimum, METRICS[metric].maximum)

    def subtract(self, other: MethodScores, metric: str, decoding: str = "") -> Estimate:
        """Return the paired difference: both methods have the same weights in each draw."""
        return summarize_draws(self.draws[metric, decoding] - other.draws[metric, decoding])

    def filter_defined(self, metric_names: Iterable[str]) -> list[str]:
        """Drop undefined metrics. The result depends on the real answers, not on the method."""
        keys = ((name, METRICS[name].decodings[0]) for name in metric_names)
        return [key[0] for key in keys if not np.isnan(self.draws[key][0])]


class Scores:
    """The evaluation of a finished run. Each property is computed on first access."""

    def __init__(self, results: Results) -> None:
        self.results, self.panel, self.cells = results, results.panel, results.cells
        self.seed = results.settings.design.seed
        is_evaluated = np.zeros(len(self.panel.respondent_ids), dtype=bool)
        self.cell_indices: dict[str, list[int]] = {}  # By question name.
        for index, cell in enumerate(self.cells):
            is_evaluated[cell.respondent_indices] = True
            self.cell_indices.setdefault(cell.question.name, []).append(index)
        self.cohort = Cohort(self.panel, np.flatnonzero(is_evaluated))
        self.respondent_weights = self.cohort.compute_mean_weights(self.cells)

    @cached_property
    def bootstrap_weights(self) -> Floats:
        """[respondents, draws]. Counting a group costs about as much as ten respondents."""
        answer_count = len(self.cells) * (self.cohort.size + 10 * (self.cohort.group_count - 1))
        return bootstrap.draw_bootstrap_weights(self.cohort.hashes, answer_count, self.seed)

    @cached_property
    def methods(self) -> dict[str, MethodScores]:
        return self._score_methods({n: run.answers for n, run in self.results.methods.items()})

    @cached_property
    def ablations(self) -> dict[str, dict[str, MethodScores]]:
        runs = self.results.methods.items()
        return {name: self._score_methods(run.ablations) for name, run in runs if run.ablations}

    @cached_property
    def humans(self) -> MethodScores:
        """The silhouette of the real answers. Every other metric is relative to those answers."""
        scores = MethodScores()
        self._add_silhouette(scores, "", [cell.human for cell in self.cells])
        return scores

    @cached_property
    def human_floor(self) -> diagnostics.HumanFloor:
        return diagnostics.compute_human_floor(self.cohort, self.cells, self.seed)

    @cached_property
    def calibrations(self) -> dict[str, diagnostics.Calibration]:
        return {
            name: diagnostics.compute_calibration(self.cohort, self.cells, run.answers)
            for name, run in self.ranked_runs.items()
        }

    @cached_property
    def group_gaps(self) -> dict[str, gaps.GroupGaps]:
        return gaps.compute_group_gaps(self.results, self.cohort, self.bootstrap_weights)

    @cached_property
    def uniform(self) -> MethodScores:
        """The scores of equal probabilities, whether or not the run has that baseline."""
        predictions = []
        for cell in self.cells:
            shape = len(cell.human), len(cell.question.options)
            predictions.append(
                StoredPrediction(np.full(shape, 1 / shape[1]), np.zeros_like(cell.human))
            )
        return self.methods.get(CHANCE_METHOD.name) or self._score_methods({"": predictions})[""]

    @property
    def is_reportable(self) -> bool:
        """False with no methods, or with so few respondents that a mean would disclose answers."""
        respondent_count = np.count_nonzero(self.respondent_weights)
        return bool(self.results.methods and respondent_count >= MIN_CELL_SIZE)

    @cached_property
    def ranking(self) -> list[str]:
        return self.rank_methods("person_auc")

    @property
    def ranked_runs(self) -> dict[str, MethodResults]:
        return {name: self.results.methods[name] for name in self.ranking}

    @property
    def model_methods(self) -> list[str]:
        """The methods in `ranking` that use a language model."""
        return [name for name in self.ranking if not is_baseline(name)]

    def rank_methods(self, metric: str) -> list[str]:
        """Sort best first by `metric`, "person_auc" or "log_loss". The other one breaks ties."""

        def get_sort_key(name: str) -> tuple[float, float]:
            draws = self.methods[name].draws
            negative_auc = round(-np.nan_to_num(draws["person_auc", ""][0], nan=0.5), 9)
            loss = draws["log_loss", ""][0]
            return (negative_auc, loss) if metric == "person_auc" else (loss, negative_auc)

        return sorted(self.methods, key=get_sort_key)

    def average_by_question(self, cell_values: Floats) -> Floats:
        """Average over each question's waves, ignoring NaN. The order is that of `cell_indices`."""
        groups = self.cell_indices.values() if len(cell_values) else ()
        return np.array([bootstrap.average_finite(cell_values[indices]) for indices in groups])

    def get_label(self, variable: str) -> str:
        return self.panel.questions[variable].label or variable

    def iterate_probes(
        self, run: MethodResults, probes: Sequence[Probe]
    ) -> Iterator[tuple[Floats, Floats, Ints, Floats]]:
        """Yield each probe's original and perturbed probabilities, real answers and weights."""
        for probe in probes:
            cell, rows = self.cells[probe.cell], probe.rows
            weights = self.bootstrap_weights[self.cohort.get_rows(cell)[rows]]
            weights = weights * self.cohort.get_cell_weights(cell)[rows, None]
            original = run.answers[probe.cell].probabilities[rows]
            yield original, probe.probabilities, cell.human[rows], weights

    def _score_methods(
        self, predictions_by_method: Mapping[str, Sequence[StoredPrediction]]
    ) -> dict[str, MethodScores]:
        cohort, cells = self.cohort, self.cells
        means: dict[tuple[str, str, str], CellMean] = defaultdict(CellMean)
        # Explained variance, summed over cells: of the real answers, and by (method, decoding).
        shape = len(cohort.groupings), self.bootstrap_weights.shape[1]
        human_explained = np.zeros(shape)
        agent_explained: dict[tuple[str, str], Floats] = defaultdict(lambda: np.zeros(shape))
        for index, previous_index in iterate_with_previous(cells):
            cell, previous = cells[index], None
            real_answers = cohort.align_answers(cell, cell.human)
            weights = self.bootstrap_weights * cohort.get_weights(cell.wave, real_answers)[:, None]
            counter = metrics.AnswerCounter(cohort, len(cell.question.options), weights)
            if previous_index is not None:
                previous = cohort.align_answers(cells[previous_index], cells[previous_index].human)
            humans = counter.count_answers(real_answers, previous)
            human_explained += humans.explained_variance
            cell_weights, total_weight = weights[cohort.get_rows(cell)], weights.sum(axis=0)
            for name, predictions in predictions_by_method.items():
                probabilities = predictions[index].probabilities
                primary = metrics.compute_primary_metrics(probabilities, cell.human, cell_weights)
                for metric, draws in primary.items():
                    means[name, metric, ""].add(draws)
                share_error = metrics.compute_share_error(probabilities, cell.human, cell_weights)
                means[name, "share_error", ""].add(share_error)
                for decoding in DECODINGS:
                    answers = cohort.align_answers(cell, getattr(predictions[index], decoding))
                    if previous_index is not None:
                        decoded = getattr(predictions[previous_index], decoding)
                        previous = cohort.align_answers(cells[previous_index], decoded)
                    agents = counter.count_answers(answers, previous)
                    agent_explained[name, decoding] += agents.explained_variance
                    accuracy = safe_divide((answers == real_answers) @ weights, total_weight)
                    means[name, "accuracy", decoding].add(accuracy)
                    for metric, draws in metrics.compute_distances(humans, agents).items():
                        means[name, metric, decoding].add(draws)

        scores_by_method = {name: MethodScores() for name in predictions_by_method}
        for name, scores in scores_by_method.items():
            for key in METRIC_KEYS:
                scores.draws[key] = means[name, *key].draws
                scores.cell_values[key] = np.array(means[name, *key].cell_values)
            for decoding in DECODINGS:
                key, explained = ("between_group_ratio", decoding), agent_explained[name, decoding]
                scores.draws_by_variable[key] = safe_divide(explained, human_explained)
                scores.draws[key] = safe_divide(explained.sum(axis=0), human_explained.sum(axis=0))
                decoded = [getattr(item, decoding) for item in predictions_by_method[name]]
                self._add_silhouette(scores, decoding, decoded)
        return scores_by_method

    def _add_silhouette(self, scores: MethodScores, decoding: str, answers: Sequence[Ints]) -> None:
        random_keys = hash_to_uniform(self.cohort.hashes, "silhouette", self.seed)
        rows = np.argsort(random_keys)[:MAX_SILHOUETTE_RESPONDENTS]
        weights = self.bootstrap_weights[rows, : bootstrap.MIN_DRAWS + 1]
        silhouettes = metrics.compute_silhouettes(
            metrics.build_answer_vectors(self.cohort, self.cells, answers)[rows],
            [grouping.group_indices[rows] for grouping in self.cohort.groupings],
            weights * self.respondent_weights[rows, None],
        )
        scores.draws_by_variable["silhouette", decoding] = silhouettes
        scores.draws["silhouette", decoding] = bootstrap.average_finite(silhouettes)
