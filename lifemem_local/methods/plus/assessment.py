"""The self-assessment: recalibrates the item model to one survey, and scores it there."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from scipy.special import logit, softmax

from lifemem_local.core.hashing import compute_cache_key
from lifemem_local.core.scoring_rules import compute_log_loss, compute_person_auc
from lifemem_local.core.types import Floats
from lifemem_local.methods.base import Reliability
from lifemem_local.methods.plus.held_out import ValidationExample
from lifemem_local.methods.plus.method import PLUS_METHOD
from lifemem_local.methods.plus.zero_shot import fit_offsets
from lifemem_local.methods.statistical.readout import fit_logit_weights
from lifemem_local.results import HeldOutScore

SHARE_PENALTY = 2.0
TERM_PENALTY = 0.2
SPREAD_PSEUDO_COUNT = 5  # Of questions whose share errors are as large as predicted.
MIN_SHARE = 0.005  # Bounds log-odds, as in the item model's training.
FOLD_COUNT = 3


@dataclass(frozen=True)
class Calibration:
    """Multipliers of the item model's output. The defaults leave it unchanged."""

    share_weight: float = 1.0
    vote_weight: float = 1.0
    style_weight: float = 0.0
    share_std_scale: float = 1.0

    @property
    def term_weights(self) -> Floats:
        return np.array([self.vote_weight, self.style_weight])

    def compute_shares(self, log_shares: Floats) -> Floats:
        return softmax(self.share_weight * log_shares)

    def scale_reliability(self, reliability: Reliability) -> Reliability:
        return Reliability(
            min(1.0, self.vote_weight * reliability.correlation),
            reliability.correlation_std,
            self.share_std_scale * reliability.share_logit_std,
        )


def fit_calibration(examples: Sequence[ValidationExample]) -> Calibration:
    """The terms are fitted beside the real shares, so that a share error does not shrink them."""
    share_cases, term_cases = [], []
    for example in examples:
        shares, weight = example.real_shares, example.weight
        share_cases.append((example.log_shares[None, None], 0.0, shares[None], weight))
        labels = np.eye(len(shares))[example.answers]
        term_cases.append((example.terms, fit_offsets(example.terms[0], shares), labels, weight))
    [share_weight] = fit_logit_weights(share_cases, np.ones(1), SHARE_PENALTY, [(0, None)])
    prior = Calibration().term_weights
    term_weights = fit_logit_weights(term_cases, prior, TERM_PENALTY, [(0, None)] * len(prior))

    squared_errors, weights = [1.0], [float(SPREAD_PSEUDO_COUNT)]
    for example in examples:
        predicted = softmax(share_weight * example.log_shares)
        log_odds = logit(np.clip([example.real_shares, predicted], MIN_SHARE, 1 - MIN_SHARE))
        errors = (log_odds[0] - log_odds[1]) / example.reliability.share_logit_std
        squared_errors.append(np.square(errors).mean())
        weights.append(example.weight)
    share_std_scale = np.sqrt(np.average(squared_errors, weights=weights))
    return Calibration(*map(float, (share_weight, *term_weights, share_std_scale)))


def score_examples(
    examples: Iterable[ValidationExample], calibration_examples: Sequence[ValidationExample]
) -> Iterator[HeldOutScore]:
    """Score each example under a calibration that was fitted to the other folds' batteries."""
    folds = list(map(_get_fold, calibration_examples))
    calibrations = [
        fit_calibration([e for e, f in zip(calibration_examples, folds, strict=True) if f != fold])
        for fold in range(FOLD_COUNT)
    ]
    for example in examples:
        calibration, case = calibrations[_get_fold(example)], example.held_out
        shares, answers = calibration.compute_shares(example.log_shares), example.answers
        real_shares = np.bincount(answers, minlength=len(shares)) / len(answers)
        for part, logits in {
            PLUS_METHOD.name: np.tensordot(calibration.term_weights, example.terms, 1),
            "vote": calibration.vote_weight * example.terms[0],
        }.items():
            probabilities = softmax(logits + fit_offsets(logits, shares), axis=1)
            measures = (
                case.nearest_similarity,
                compute_person_auc(probabilities, answers),
                compute_log_loss(probabilities, answers),
                np.log(len(shares)),
                100 * np.abs(shares - real_shares).mean(),
                100 * np.abs(1 / len(shares) - real_shares).mean(),
            )
            for mode in case.modes:
                yield HeldOutScore(case.question.name, mode, part, *np.array(measures).tolist())


def _get_fold(example: ValidationExample) -> int:
    return int(compute_cache_key(min(example.held_out.battery))[:8], 16) % FOLD_COUNT
