"""Estimates real shares and group gaps, with 95% intervals, from predictions and a pilot.

The quantity estimated is the weighted share among the real people whose agents were polled.
docs/polls.md explains both estimators.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Self

import numpy as np
from scipy.special import expit, logit

from lifemem_local.core.types import NO_ANSWER, Floats, Ints
from lifemem_local.evaluation.cohort import MIN_CELL_SIZE

Z_95 = 1.959964
# The logit error of equal shares: its 95th percentile over Z_95, among the training corpus's items.
BINARY_GUESS_LOGIT_STD, MULTIPLE_GUESS_LOGIT_STD = 2.0, 1.3
# Keeps a few correct predictions of a rare answer from narrowing its interval.
PSEUDO_SUM_OF_SQUARES = 0.5
# The largest gap between two halves of a sample. A small group's own variable would exceed it.
MAX_STANDARDIZED_GAP = 2.0


@dataclass(frozen=True)
class ErrorModel:
    """How far one question's predictions are expected to be from the real answers."""

    share_logit_std: float | None = None  # Of a share's logit. None if unmeasured.
    correlation: float = 0.0  # Between the predicted score and the real answers.
    correlation_std: float = 0.0
    relevance: Mapping[str, float] = field(default_factory=dict)  # By variable; sums to 1.
    has_known_shares: bool = False  # The user gave the real overall shares.


@dataclass(frozen=True, eq=False)
class Interval:
    """An estimate and its bounds, with an element for each option."""

    value: Floats
    low: Floats
    high: Floats

    def subtract(self, other: Self) -> Interval:
        """Return the difference of two independent estimates, by Newcombe's (1998) method."""
        value = self.value - other.value
        low = value - np.hypot(self.value - self.low, other.high - other.value)
        high = value + np.hypot(self.high - self.value, other.value - other.low)
        return Interval(value, low, high)

    def reorder(self, order: Ints) -> Interval:
        return Interval(self.value[order], self.low[order], self.high[order])


@dataclass(frozen=True, eq=False)
class GroupEstimate:
    mask: np.ndarray
    share: Interval
    pilot_share: Interval | None = None  # From the pilot's answers alone.
    pilot_size: int = 0
    effective_size: Floats | None = None  # The size at which a pilot alone would be as precise.
    design_efficiency: Floats | None = None  # One answer's worth under simple random sampling.


@dataclass(frozen=True, eq=False)
class ShareEstimator:
    """One question's estimates. Every array has a row for each respondent."""

    probabilities: Floats  # A pilot member's row is fitted without their own answer.
    weights: Floats
    pilot_answers: Ints  # Option indices, or NO_ANSWER.
    error_model: ErrorModel
    covariates: Floats  # From `Population.encode_covariates`, with `error_model.relevance`.

    def estimate_total(self, *, finite_population: bool = True) -> GroupEstimate:
        [total] = self.estimate_groups([np.ones(len(self.weights), bool)], finite_population)
        if self.error_model.has_known_shares:
            known_shares = self._normalize_weights(total.mask) @ self.probabilities
            return replace(total, share=Interval(known_shares, known_shares, known_shares))
        return total

    def estimate_groups(
        self, masks: Sequence[np.ndarray], finite_population: bool = True
    ) -> list[GroupEstimate]:
        """Estimate each group's shares from its pilot members or, if it has too few, the model."""
        in_pilot = (self.pilot_answers != NO_ANSWER) & (self.weights > 0)
        samples = [np.flatnonzero(mask & in_pilot) for mask in masks]
        slope, gain = self._tune_slope([rows for rows in samples if len(rows) >= MIN_CELL_SIZE])
        return [
            self._estimate_from_pilot(mask, rows, slope, gain, finite_population)
            if len(rows) >= MIN_CELL_SIZE
            else GroupEstimate(mask, self._estimate_from_model(mask), pilot_size=len(rows))
            for mask, rows in zip(masks, samples, strict=True)
        ]

    def estimate_gap(self, group: GroupEstimate, reference: GroupEstimate) -> Interval:
        """Estimate the shares of `group` minus those of `reference`."""
        if group.pilot_share and reference.pilot_share:
            return group.share.subtract(reference.share)
        contrast = self._normalize_weights(group.mask) - self._normalize_weights(reference.mask)
        center, margin = contrast @ self._get_anchor(), self._compute_margin(contrast)
        if (model := self.error_model).correlation > 0:
            margin = np.maximum(
                margin, Z_95 * np.abs(center) * model.correlation_std / model.correlation
            )
        return _build_interval(
            group.share.value - reference.share.value, center - margin, center + margin, -1
        )

    def _estimate_from_model(self, mask: np.ndarray) -> Interval:
        weights, logit_std = self._normalize_weights(mask), self.error_model.share_logit_std
        if self.error_model.has_known_shares:
            logit_std = 0.0
        elif logit_std is None:
            logit_std = get_guess_logit_std(self.probabilities.shape[1])
        center = np.clip(weights @ self._get_anchor(), 1e-9, 1 - 1e-9)
        low, high = (expit(logit(center) + sign * Z_95 * logit_std) for sign in (-1, 1))
        margin = self._compute_margin(weights)
        low, high = (
            center - np.hypot(center - low, margin),
            center + np.hypot(high - center, margin),
        )
        return _build_interval(weights @ self.probabilities, low, high, 0)

    def _get_anchor(self) -> Floats:
        """Return the predictions or, if their error was never measured, constant rows."""
        if self.error_model.share_logit_std is not None:
            return self.probabilities
        shares = np.full(self.probabilities.shape[1], 1 / self.probabilities.shape[1])
        if self.error_model.has_known_shares:
            shares = self.weights @ self.probabilities / self.weights.sum()
        return np.broadcast_to(shares, self.probabilities.shape)

    def _compute_margin(self, contrast: Floats) -> Floats:
        """Return the margin of error of `contrast @ probabilities`, excluding the overall level.

        The question is treated as one more of the related variables: their real gaps for the same
        contrast, in standard deviations, show how large its unpredicted gap may be.
        """
        anchor = self._get_anchor()
        variances, shares = anchor * (1 - anchor), anchor.mean(axis=0)
        unexplained_std = np.sqrt(shares * (1 - shares)) * (1 - self.error_model.correlation**2)
        limits = MAX_STANDARDIZED_GAP * self.covariates.std(axis=0)
        related_gaps = np.minimum(np.abs(contrast @ self.covariates), limits)
        systematic = unexplained_std * np.linalg.norm(related_gaps)
        return Z_95 * np.maximum(systematic, np.sqrt(contrast**2 @ variances))

    def _tune_slope(self, samples: Sequence[Ints]) -> tuple[Floats, Floats]:
        """Return each option's variance-minimising weight on the predictions, and its gain.

        This is the power tuning of PPI++ (Angelopoulos et al., 2023), pooled within groups. A
        slope of 0 gives the pilot's own estimate, so the gain is never below 1.
        """
        answer_squares, products, prediction_squares = np.zeros((3, self.probabilities.shape[1]))
        for rows in samples:
            weights = self.weights[rows] / self.weights[rows].mean()
            answers, predictions = (
                weights[:, None] * (values - weights @ values / len(rows))
                for values in (self._get_indicators(rows), self.probabilities[rows])
            )
            answer_squares += (answers**2).sum(axis=0)
            products += (answers * predictions).sum(axis=0)
            prediction_squares += (predictions**2).sum(axis=0)
        slope = np.clip(products / np.maximum(prediction_squares, 1e-12), 0, 1)
        explained = slope * (2 * products - slope * prediction_squares)
        answer_squares += PSEUDO_SUM_OF_SQUARES
        return slope, answer_squares / (answer_squares - explained)

    def _estimate_from_pilot(
        self, mask: np.ndarray, rows: Ints, slope: Floats, gain: Floats, finite_population: bool
    ) -> GroupEstimate:
        weights, indicators = (
            self.weights[rows] / self.weights[rows].sum(),
            self._get_indicators(rows),
        )
        pilot_share = weights @ indicators
        # How much the pilot's members differ from the whole group, according to the predictions.
        imbalance = (
            weights @ self.probabilities[rows] - self._normalize_weights(mask) @ self.probabilities
        )
        share = np.maximum(pilot_share - slope * imbalance, 0)
        # Kish's effective size, lowered where the answer is concentrated among large weights.
        kish_size, smoothing = 1 / (weights @ weights), PSEUDO_SUM_OF_SQUARES / len(rows)
        variance = weights**2 @ (indicators - pilot_share) ** 2 + smoothing / kish_size
        size = np.minimum(kish_size, (pilot_share * (1 - pilot_share) + smoothing) / variance)
        unsampled = 1 - len(rows) / (self.weights[mask] > 0).sum() if finite_population else 1.0
        return GroupEstimate(
            mask,
            _compute_wilson_interval(share / share.sum(), unsampled / (size * gain)),
            _compute_wilson_interval(pilot_share, unsampled / size),
            len(rows),
            effective_size=len(rows) * gain,
            design_efficiency=size * gain / len(rows),
        )

    def _get_indicators(self, rows: Ints) -> Floats:
        return np.eye(self.probabilities.shape[1])[self.pilot_answers[rows]]

    def _normalize_weights(self, mask: np.ndarray) -> Floats:
        weights = self.weights * mask
        return weights / (weights.sum() or np.nan)


def get_guess_logit_std(option_count: int) -> float:
    return BINARY_GUESS_LOGIT_STD if option_count == 2 else MULTIPLE_GUESS_LOGIT_STD


def compute_required_size(total: GroupEstimate, margin: float) -> int:
    """Return the pilot size at which every option's interval is at most about ±`margin`."""
    assert total.design_efficiency is not None, "The estimate has no pilot."
    shares = total.share.value
    variances = np.maximum(shares * (1 - shares), margin)  # The floor is for rare options.
    size = np.max(Z_95**2 * variances / margin**2 / total.design_efficiency)
    return int(np.ceil(size / (1 + size / total.mask.sum())))


def _compute_wilson_interval(share: Floats, inverse_size: Floats) -> Interval:
    """Unlike a normal interval, Wilson's keeps its coverage for small samples and rare answers."""
    z_squared = Z_95**2 * inverse_size
    center = (share + z_squared / 2) / (1 + z_squared)
    margin = np.sqrt(z_squared * (share * (1 - share) + z_squared / 4)) / (1 + z_squared)
    return _build_interval(share, center - margin, center + margin, 0)


def _build_interval(value: Floats, low: Floats, high: Floats, minimum: float) -> Interval:
    return Interval(
        value,
        np.clip(np.minimum(low, value), minimum, 1),
        np.clip(np.maximum(high, value), minimum, 1),
    )
