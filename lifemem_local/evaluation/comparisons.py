"""Compares methods: paired tests, and the tables of metrics, ablations and comparisons."""

from collections.abc import Sequence
from itertools import combinations
from typing import NamedTuple

import numpy as np
from scipy.special import stdtr
lazy import pandas as pd

from lifemem_local.core.types import Floats
from lifemem_local.evaluation.metrics import DECODINGS
from lifemem_local.evaluation.scores import METRIC_KEYS, MethodScores, Scores

_METRIC_COLUMNS = ["decoding", "metric", "value", "low", "high"]


class Comparison(NamedTuple):
    """A row of comparisons.csv: `method` minus `versus`."""

    method: str
    versus: str
    decoding: str
    metric: str
    difference: float
    low: float
    high: float
    cells: int
    p_value: float
    p_holm: float
    questions: int


def compare_methods(scores: Scores, metric: str, decoding: str = "") -> list[Comparison]:
    """Compare every pair of methods. Holm's correction treats these pairs as one family.

    The waves of a question are not independent, so each question is one observation of the test.
    """
    key, comparisons = (metric, decoding), []
    for (method, first), (versus, second) in combinations(scores.methods.items(), 2):
        differences = first.cell_values[key] - second.cell_values[key]
        question_count, p_value = run_paired_t_test(scores.average_by_question(differences))
        cell_count = int(np.isfinite(differences).sum())
        difference, low, high = first.subtract(second, *key)
        values = difference, low, high, cell_count, p_value, np.nan, question_count
        comparisons.append(Comparison(method, versus, decoding, metric, *values))
    corrected = apply_holm_correction([row.p_value for row in comparisons])
    return [row._replace(p_holm=p) for row, p in zip(comparisons, corrected, strict=True)]


def run_paired_t_test(differences: Floats) -> tuple[int, float]:
    """Return the number of finite `differences`, and the two-sided p-value for a mean of zero."""
    differences = differences[np.isfinite(differences)].round(12)
    count = len(differences)
    if count < 2:
        return count, np.nan
    if np.ptp(differences) == 0:  # With zero variance, the t statistic is undefined.
        return count, np.nan if differences.any() else 1.0
    standard_error = differences.std(ddof=1) / np.sqrt(count)
    return count, float(2 * stdtr(count - 1, -abs(differences.mean()) / standard_error))


def apply_holm_correction(p_values: Sequence[float]) -> Floats:
    """Apply Holm's step-down correction. A NaN stays NaN, and does not count as a test."""
    raw = np.array(p_values, dtype=float)
    order = np.argsort(raw)[: np.isfinite(raw).sum()]
    corrected = np.full(len(raw), np.nan)
    corrected[order] = np.maximum.accumulate(raw[order] * np.arange(len(order), 0, -1)).clip(max=1)
    return corrected


def build_metrics_table(scores: Scores) -> pd.DataFrame:
    """Build metrics.csv. Each method also lists the real answers' `human_silhouette`."""
    silhouette = scores.humans.estimate("silhouette")
    human_rows = [(decoding, "human_silhouette", *silhouette) for decoding in DECODINGS]
    rows = [
        (name, *row)
        for name, method_scores in scores.methods.items()
        for row in (*_build_metric_rows(method_scores), *human_rows)
    ]
    return pd.DataFrame(rows, columns=["method", *_METRIC_COLUMNS])


def build_ablations_table(scores: Scores) -> pd.DataFrame:
    rows = [
        (name, ablation, *row)
        for name, ablations in scores.ablations.items()
        for ablation, ablation_scores in ablations.items()
        for row in _build_metric_rows(ablation_scores)
    ]
    return pd.DataFrame(rows, columns=["method", "part", *_METRIC_COLUMNS])


def build_comparisons_table(scores: Scores) -> pd.DataFrame:
    rows = [row for key in METRIC_KEYS for row in compare_methods(scores, *key)]
    return pd.DataFrame(rows, columns=list(Comparison._fields))


def _build_metric_rows(scores: MethodScores) -> list[tuple[object, ...]]:
    return [(decoding, name, *scores.estimate(name, decoding)) for name, decoding in METRIC_KEYS]
