"""Turns the item model's output into a linear model of answers to a question nobody was asked."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy.special import log_softmax, softmax

from lifemem_local.core.types import Event, Floats, Ints, Question
from lifemem_local.methods.base import Reliability
from lifemem_local.methods.plus.axes import (
    ItemModelRuntime,
    build_target_axes,
    build_visible_axes,
    get_labels,
)
from lifemem_local.methods.plus.predictors import PredictorSet, compute_extremity
from lifemem_local.methods.statistical.features import compute_normal_scores, is_ordered
lazy from lifemem_local.item_model.features import AxisFeatures

TERMS = ("vote", "style")
WAVE_DECAY = 0.105  # The paper's λ, for each wave since a variable was last asked.
NOMINAL_SHARE_SHRINKAGE = 0.5  # The item model learned shares from ordered questions only.
MIN_NOMINAL_SHARE = 0.1  # Bounds the log-odds slope of a rare option.
STYLE_PSEUDO_COUNT = 2
OFFSET_ITERATION_COUNT = 8


@dataclass(frozen=True, eq=False)
class ZeroShotFit:
    """The vote ranks respondents. The style is their use of the ends of the same scale."""

    names: list[str]  # The predictor variables.
    coefficients: Floats  # [TERMS, columns of `names`, options], in log-odds.
    log_shares: Floats
    reliability: Reliability


@dataclass(frozen=True)
class ZeroShotRequest:
    question: Question
    hidden_names: Collection[str] = ()


class ZeroShotEstimator:
    def __init__(self, predictors: PredictorSet, item_model: ItemModelRuntime) -> None:
        self._predictors, self._item_model = predictors, item_model

    def fit_questions(self, requests: Sequence[ZeroShotRequest], wave: int) -> list[ZeroShotFit]:
        """Fit each question, as asked at `wave`, from the variables asked by then."""
        axes_by_request = [build_target_axes(request.question) for request in requests]
        axes = [axis for request_axes in axes_by_request for axis in request_axes]
        targets = self._item_model.encode_axes(axes, [[0.0] * len(axis.options) for axis in axes])
        axis_counts, names = list(map(len, axes_by_request)), self._predictors.names
        ages = np.array([self._compute_age(name, wave) for name in names])
        is_hidden = [[name in request.hidden_names for name in names] for request in requests]
        is_allowed = ~np.array(is_hidden, dtype=bool) & np.isfinite(ages)
        if names:
            neighbors, output = self._item_model.model.predict_axes(
                targets,
                self._visible_features,
                np.repeat(is_allowed, axis_counts, axis=0)[:, self._axis_owners],
                self._compute_correlations,
            )
        else:  # The head needs a neighbor, so it gets the targets themselves, all masked.
            no_neighbors = np.zeros((len(axes), len(axes)), dtype=bool)
            neighbors, output = self._item_model.model.predict_axes(
                targets, targets, no_neighbors, lambda indices: np.eye(len(indices))
            )
        weights, correlations, correlation_stds, log_shares, share_stds = (
            tensor.numpy().astype(float) for tensor in output
        )
        slopes = np.zeros((len(axes), len(self._axis_owners)))
        if names:
            gains = correlations / (1 - correlations**2)
            np.put_along_axis(slopes, neighbors, weights * gains[:, None], axis=1)
            slopes *= np.exp(-WAVE_DECAY * ages)[self._axis_owners]

        fits = []
        row_groups = np.split(np.arange(len(axes)), np.cumsum(axis_counts)[:-1])
        for request, rows, allowed in zip(requests, row_groups, is_allowed, strict=True):
            question = request.question
            means = (column[rows].mean() for column in (correlations, correlation_stds, share_stds))
            question_log_shares, option_values = _combine_axes(question, log_shares[rows])
            vote = slopes[rows].T @ option_values
            style = self._build_style(question, np.exp(question_log_shares), allowed)
            reliability = Reliability(*map(float, means))
            fits.append(
                ZeroShotFit(*self._select_columns(vote, style), question_log_shares, reliability)
            )
        return fits

    def _build_style(self, question: Question, shares: Floats, is_allowed: np.ndarray) -> Floats:
        """Return [variables, options]: the mean extremity on questions with the same labels."""
        weights = (self._scales == _get_scale(question)) & is_allowed
        extremity = compute_extremity(question, shares)
        return np.outer(weights / (weights.sum() + STYLE_PSEUDO_COUNT), extremity)

    def _select_columns(self, vote: Floats, style: Floats) -> tuple[list[str], Floats]:
        """Interleave coefficients by axis and by variable, over the variables that have any."""
        is_used = style.any(axis=1)
        is_used[self._axis_owners[vote.any(axis=1)]] = True
        names = [self._predictors.names[index] for index in np.flatnonzero(is_used)]
        _, is_axis = self._predictors.get_columns(names)
        coefficients = np.zeros((len(TERMS), len(is_axis), vote.shape[1]))
        coefficients[0, is_axis] = vote[is_used[self._axis_owners]]
        coefficients[1, ~is_axis] = style[is_used]
        return names, coefficients

    def _compute_age(self, name: str, wave: int) -> float:
        """Return the waves since `name` was last asked, or infinity if it had not been."""
        waves = self._predictors.get_variable(name).waves
        if not len(waves):
            return 0.0
        return float(wave - waves[waves <= wave][-1]) if waves[0] <= wave else np.inf

    def _compute_correlations(self, axis_indices: Ints) -> Floats:
        owners = np.unique(self._axis_owners[axis_indices])
        names = [self._predictors.names[owner] for owner in owners]
        axis_columns = np.flatnonzero(self._predictors.get_columns(names)[1])
        is_requested = np.isin(np.flatnonzero(np.isin(self._axis_owners, owners)), axis_indices)
        scores = self._predictors.get_sample_scores(names)[:, axis_columns[is_requested]]
        return scores.T @ scores / max(len(scores), 1)

    @cached_property
    def _axis_owners(self) -> Ints:
        """For each visible axis, the index of its variable."""
        owners, is_axis = self._predictors.get_columns(self._predictors.names)
        return owners[is_axis]

    @cached_property
    def _scales(self) -> np.ndarray:
        questions = self._predictors.masked_panel.panel.questions
        return np.array([_get_scale(questions[name]) for name in self._predictors.names], object)

    @cached_property
    def _visible_features(self) -> AxisFeatures:
        variables = map(self._predictors.get_variable, self._predictors.names)
        pairs = [pair for variable in variables for pair in build_visible_axes(variable)]
        return self._item_model.encode_axes(*zip(*pairs, strict=True))


def estimate_event_shifts(
    item_model: ItemModelRuntime, events: Sequence[Event], question: Question, wave: int
) -> list[Floats]:
    """Return what each free-text event adds to the log-odds, read as a statement affirmed."""
    if not events or len(question.options) < 2:
        return [np.zeros(len(question.options)) for _ in events]
    axes = tuple(build_target_axes(question))
    _, option_values = _combine_axes(
        question, np.full((len(axes), len(question.options)), -np.log(len(question.options)))
    )
    return [
        np.exp(-WAVE_DECAY * (wave - event.wave))
        / np.sqrt(len(events))  # Bounds the sum over a long history.
        * (item_model.correlate_statement(event.first_person_text, axes) @ option_values)
        for event in events
    ]


def fit_offsets(logits: Floats, shares: Floats) -> Floats:
    """Return the offsets under which softmax(`logits` + offsets) has the mean `shares`."""
    offsets = np.log(shares)
    for _ in range(OFFSET_ITERATION_COUNT if len(logits) else 0):
        offsets += np.log(shares / softmax(logits + offsets, axis=1).mean(axis=0))
    return offsets


def _get_scale(question: Question) -> str:
    return "|".join(sorted(get_labels(question)))


def _combine_axes(question: Question, axis_log_shares: Floats) -> tuple[Floats, Floats]:
    """Return the question's log shares, and each option's standard score as [axes, options]."""
    if is_ordered(question):
        log_shares = axis_log_shares[0, : len(question.options)]
        return log_shares, compute_normal_scores(np.exp(log_shares))[None]
    log_odds = axis_log_shares[:, 1] - axis_log_shares[:, 0]
    log_shares = log_softmax(NOMINAL_SHARE_SHRINKAGE * log_odds)
    shares = np.exp(log_shares).clip(MIN_NOMINAL_SHARE)
    return log_shares, np.diag(np.sqrt((1 - shares) / shares))
