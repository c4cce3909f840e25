"""A prior for how answers change between waves, for a target with few or no repeated answers."""

import numpy as np
lazy from scipy.special import softmax

from lifemem_local.core.types import NO_ANSWER, Floats, Ints
from lifemem_local.masking import MaskedPanel
from lifemem_local.methods.statistical.datasets import is_single_wave_target
from lifemem_local.methods.statistical.features import (
    compute_normal_scores,
    estimate_proportions,
    get_asked_waves,
    get_current_snapshots,
    get_last_answers,
    is_ordered,
)

DEFAULT_STABILITY = 0.5  # An assumption, for a study in which no question is repeated.
EVIDENCE_WEIGHT = 0.8  # Below 1, as the earlier answer and the other variables are correlated.
REGRESSION_WEIGHT = 0.85  # Below 1, as a skip pattern is certain only within its own wave.
MAX_REFERENCE_VARIABLES = 60
MIN_PAIR_COUNT = 20


def estimate_stability(masked_panel: MaskedPanel, name: str) -> float:
    """Return the median retest correlation of repeated questions over a gap like `name`'s."""
    panel, variables = masked_panel.panel, masked_panel.visible_variables
    wave_gap = masked_panel.wave - get_asked_waves(masked_panel, name)[-1]
    correlations = [DEFAULT_STABILITY]
    for variable in variables[:: len(variables) // MAX_REFERENCE_VARIABLES + 1]:
        question, waves = panel.questions[variable], get_asked_waves(masked_panel, variable)
        if len(waves) < 2 or not is_ordered(question):
            continue
        earlier_wave = waves[np.abs(waves[-1] - waves[:-1] - wave_gap).argmin()]
        pairs = panel.get_answers_by_wave(variable)[:, [earlier_wave, waves[-1]]]
        pairs = pairs[(pairs != NO_ANSWER).all(axis=1)]
        if len(pairs) >= MIN_PAIR_COUNT and np.ptp(pairs, axis=0).all():
            proportions = estimate_proportions(panel.answers[variable], len(question.options))
            correlations.append(np.corrcoef(compute_normal_scores(proportions)[pairs].T)[0, 1])
    return float(np.clip(np.median(correlations), 0.1, 0.9))


def estimate_transition_prior(masked_panel: MaskedPanel, name: str) -> Floats:
    """Return P(next answer | last answer), which leaves the marginal distribution unchanged.

    The last row, which NO_ANSWER indexes, is that marginal distribution.
    """
    question = masked_panel.panel.questions[name]
    marginal = estimate_proportions(masked_panel.panel.answers[name], len(question.options))
    stability = estimate_stability(masked_panel, name)
    transitions = stability * np.eye(len(marginal)) + (1 - stability) * marginal
    if is_ordered(question) and len(marginal) > 2:
        # A Gaussian kernel favours nearby options. Sinkhorn scaling restores the marginals.
        scores = compute_normal_scores(marginal)
        kernel = np.exp(np.outer(scores, scores) * stability / (1 - stability**2))
        for _ in range(30):
            kernel *= marginal / (marginal @ kernel)
            kernel /= kernel.sum(axis=1, keepdims=True)
        transitions = 0.25 * transitions + 0.75 * kernel
    return np.vstack([transitions, marginal])


def apply_transition_prior(
    masked_panel: MaskedPanel, respondent_indices: Ints, name: str, logits: Floats
) -> Floats:
    """Combine `logits` with the earlier answer to a single-wave target, which the fit excluded."""
    if not is_single_wave_target(masked_panel, name):
        return logits
    transitions = estimate_transition_prior(masked_panel, name)
    snapshots = get_current_snapshots(masked_panel, respondent_indices)
    prior = transitions[get_last_answers(masked_panel, name, snapshots)]
    marginal = transitions[NO_ANSWER]
    predicted = REGRESSION_WEIGHT * softmax(logits, axis=1) + (1 - REGRESSION_WEIGHT) * marginal
    return np.log(marginal) + EVIDENCE_WEIGHT * np.log(prior * predicted / marginal**2)
