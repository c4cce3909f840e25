"""Predicts a question's visible answers from respondents' scores, in closed form."""

from dataclasses import dataclass

import numpy as np

from lifemem_local.core.types import NO_ANSWER, Floats, Ints
from lifemem_local.methods.statistical.features import estimate_proportions

SHRINKAGE_SAMPLE_SIZE = 30  # Average respondents, who keep a small sample from fitting noise.


@dataclass(frozen=True, eq=False)
class SoftmaxModel:
    slopes: Floats  # [scores, options]
    bias: Floats

    def compute_logits(self, scores: Floats) -> Floats:
        return scores @ self.slopes + self.bias


def fit_discriminant(scores: Floats, answers: Ints, option_count: int) -> SoftmaxModel:
    """Linear discriminant analysis, for `scores` of about unit variance."""
    is_answered = answers != NO_ANSWER
    scores, answers = scores[is_answered].astype(float), answers[is_answered]
    center = scores.sum(axis=0) / max(len(scores), 1)
    labels = np.eye(option_count)[answers]
    counts = labels.sum(axis=0) + SHRINKAGE_SAMPLE_SIZE / option_count
    means = (scores - center).T @ labels / counts
    residuals = scores - center - means.T[answers]
    covariance = residuals.T @ residuals + SHRINKAGE_SAMPLE_SIZE * np.eye(len(center))
    slopes = np.linalg.solve(covariance / (len(scores) + SHRINKAGE_SAMPLE_SIZE), means)
    log_prior = np.log(estimate_proportions(answers, option_count))
    return SoftmaxModel(slopes, log_prior - ((center[:, None] + means / 2) * slopes).sum(axis=0))
