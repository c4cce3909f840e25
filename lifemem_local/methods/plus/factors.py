"""Each respondent's code: their response style, then their position on the main factors."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from lifemem_local.core.types import Floats, Ints
from lifemem_local.masking import MaskedPanel
from lifemem_local.methods.plus.predictors import PredictorSet

RESPONDENT_BATCH_SIZE = 4_096
STYLE_INDEX = 0  # The factor that holds a preference for the ends of rating scales.
MAX_FACTOR_VARIABLES = 80


@dataclass(frozen=True, eq=False)
class FactorProjection:
    predictors: PredictorSet
    names: list[str]
    matrix: Floats  # [columns of `names`, factors]

    def compute_factors(
        self, masked_panel: MaskedPanel, respondent_indices: Ints, wave: int
    ) -> Floats:
        batch_count = len(respondent_indices) // RESPONDENT_BATCH_SIZE + 1
        batches = [
            self.predictors.compute_scores(masked_panel, batch, self.names, wave) @ self.matrix
            for batch in np.array_split(respondent_indices, batch_count)
        ]
        return np.vstack(batches).astype(np.float32)

    def compute_sample_factors(
        self,
        hidden_names: Sequence[str] | frozenset[str] = (),
        wave: int | None = None,
        rows: Ints | slice = slice(None),
    ) -> Floats:
        """Return the factors of `predictors.sample[rows]`, without answers to `hidden_names`."""
        owners, _ = self.predictors.get_columns(self.names)
        is_visible = np.array([name not in hidden_names for name in self.names], dtype=bool)
        scores = self.predictors.get_sample_scores(self.names, wave, rows)
        return (scores @ (self.matrix * is_visible[owners, None])).astype(np.float32)


def fit_factor_projection(predictors: PredictorSet, factor_count: int) -> FactorProjection:
    names = _select_variables(predictors)
    owners, is_axis = predictors.get_columns(names)
    scores = predictors.get_sample_scores(names).astype(float)
    weights = 1 / np.sqrt(np.bincount(owners[is_axis]))[owners[is_axis]]
    weighted = scores[:, is_axis] * weights
    components = np.linalg.eigh(weighted.T @ weighted).eigenvectors[:, ::-1][:, : factor_count - 1]
    components *= np.where(components.sum(axis=0) < 0, -1, 1)  # The solver may return either sign.
    matrix = np.zeros((len(owners), factor_count))
    matrix[~is_axis, STYLE_INDEX] = 1
    matrix[is_axis, 1 : 1 + components.shape[1]] = components * weights[:, None]
    matrix /= np.sqrt(np.square(scores @ matrix).mean(axis=0) + 0.05)
    return FactorProjection(predictors, names, matrix)


def build_adapter_coefficients(factors: Floats, rank: int) -> Floats:
    """Pad `factors` with ones, whose directions learn what all respondents have in common."""
    shared = np.ones((*factors.shape[:-1], rank - factors.shape[-1]), dtype=np.float32)
    return np.concatenate([factors, shared], axis=-1)


def _select_variables(predictors: PredictorSet) -> list[str]:
    """Of too many variables, return the profile and those nearest to each target in turn."""
    names, panel = predictors.names, predictors.masked_panel.panel
    if len(names) <= MAX_FACTOR_VARIABLES:
        return names
    ranks = np.full(len(names), len(names))
    for target in panel.targets:
        similarities = predictors.compute_similarities(panel.questions[target])
        ranks = np.minimum(ranks, (-similarities).argsort().argsort())
    answer_counts = np.array([(panel.answers[name] >= 0).sum() for name in names])
    order = np.lexsort([-answer_counts, ranks, ~np.isin(names, panel.profile)])
    return [names[index] for index in np.sort(order[:MAX_FACTOR_VARIABLES])]
