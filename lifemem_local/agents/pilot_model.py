"""Updates every agent's probabilities from a pilot's real answers, by Bayesian linear regression.

The regression predicts the answer from the agent's own prediction and from its recorded answers.
Its hyperparameters are averaged by marginal likelihood, so none is tuned.
"""

import numpy as np
from scipy.special import softmax

from lifemem_local.agents.intervals import ErrorModel
from lifemem_local.core.types import NO_ANSWER, Floats, Ints, Question
from lifemem_local.methods.statistical.features import compute_normal_scores, is_ordered

FOLD_COUNT = 10
# Variances, relative to that of the answer.
COVARIATE_VARIANCES = (0.15, 0.6)
NOISE_VARIANCES = (0.1, 0.4, 0.7, 0.95)
DOMINANT_COVARIATE_VARIANCE = 0.3
MIN_SLOPE_STD = 0.25
MAX_PRIOR_COUNT = 20  # The most real answers that the predicted shares can be worth.
MAX_RAKING_ITERATIONS = 1000


def update_probabilities(
    question: Question,
    probabilities: Floats,
    pilot_answers: Ints,
    covariates: Floats,
    error_model: ErrorModel,
) -> Floats:
    """Return new probabilities. A pilot member's are cross-fitted: their answer is held out."""
    rows, option_count = np.flatnonzero(pilot_answers != NO_ANSWER), len(question.options)
    counts = np.bincount(pilot_answers[rows], minlength=option_count)
    prior_count = min(
        option_count**2 / (error_model.share_logit_std or np.inf) ** 2, MAX_PRIOR_COUNT
    )
    prior_counts = prior_count * probabilities.mean(axis=0) + 1 / option_count
    shares = (counts + prior_counts) / (counts + prior_counts).sum()
    if is_ordered(question):
        scores = compute_normal_scores(shares)[:, None]  # [options, outputs]
    else:
        scores = (np.eye(option_count) - shares) / np.sqrt(np.maximum(shares * (1 - shares), 0.1))

    logits = np.zeros_like(probabilities)
    for option_scores in scores.T:
        answers = option_scores[pilot_answers[rows]]
        means = _predict_scores(
            probabilities @ option_scores, covariates, rows, answers, error_model
        )
        # Linear discriminant analysis: log odds are linear in the mean, over the residual variance.
        residual_variance = (len(rows) * np.var(answers - means[rows]) + 2) / (len(rows) + 2)
        slopes = option_scores if is_ordered(question) else option_scores - option_scores.min()
        logits += np.outer(means, slopes) / residual_variance
    in_pilot = (pilot_answers != NO_ANSWER).astype(float)
    return rake_probabilities(softmax(logits, axis=1), in_pilot, shares)


def rake_probabilities(probabilities: Floats, weights: Floats, shares: Floats) -> Floats:
    """Scale each option's odds equally for everyone, until the weighted means equal `shares`."""
    probabilities = np.maximum(probabilities, 1e-12)
    is_weighted, factors = weights > 0, np.ones(len(shares))
    sample, weights = probabilities[is_weighted], weights[is_weighted] / weights.sum()
    for _ in range(MAX_RAKING_ITERATIONS):
        current_shares = factors * ((weights / (sample @ factors)) @ sample)
        if np.abs(current_shares - shares).max() < 1e-9:
            break
        factors *= shares / np.maximum(current_shares, 1e-300)
    return probabilities * factors / (probabilities @ factors)[:, None]


def _predict_scores(
    prior_scores: Floats, covariates: Floats, rows: Ints, answers: Floats, error_model: ErrorModel
) -> Floats:
    """Return everyone's expected score, centred. `answers` are the scores of the pilot's `rows`."""
    features = np.column_stack([prior_scores, covariates[:, covariates.std(axis=0) > 1e-9]])
    features -= features.mean(axis=0)
    stds = features.std(axis=0)
    features /= np.maximum(stds, 1e-9)
    # Half of the prior variance follows the wording, and half the variables that the agent used.
    relevance = stds[1:] ** 2
    used = relevance * (features[:, 0] @ features[:, 1:] / len(features)) ** 2
    relevance = relevance / relevance.sum() + used / max(used.sum(), 1e-12)
    relevance = np.maximum(relevance / relevance.sum(), 1e-6)
    prior_slope = 0.0 if error_model.share_logit_std is None else min(stds[0], 1.0)
    slope_variance = max(error_model.correlation_std, MIN_SLOPE_STD) ** 2

    def fit_coefficients(is_training: np.ndarray) -> Floats:
        design, targets = features[rows[is_training]], answers[is_training]
        design = design - design.mean(axis=0)  # Centring both sides removes the intercept.
        residuals = targets - targets.mean() - prior_slope * design[:, 0]
        coefficients = _average_posteriors(design, residuals, slope_variance, relevance)
        coefficients[0] += prior_slope
        return coefficients

    means = features @ fit_coefficients(np.ones(len(rows), bool))
    folds = np.arange(len(rows)) % FOLD_COUNT
    for fold in np.unique(folds):
        means[rows[folds == fold]] = features[rows[folds == fold]] @ fit_coefficients(folds != fold)
    return means


def _average_posteriors(
    design: Floats, targets: Floats, slope_variance: float, relevance: Floats
) -> Floats:
    """Return posterior mean coefficients, averaged over the priors by their marginal likelihood.

    Each prior either spreads its variance over the covariates by `relevance`, or also lets one
    dominate, as a near copy of the question would. The latter is a rank-one update of the former.
    """
    log_weights, coefficients = [], []
    for covariate_variance in COVARIATE_VARIANCES:
        prior_variances = np.append(slope_variance, covariate_variance * relevance)
        prior_stds = np.sqrt(prior_variances)
        left, singular, right = np.linalg.svd(design * prior_stds, full_matrices=False)
        projections = left.T @ targets
        for noise in NOISE_VARIANCES:
            shrinkage = singular**2 / (singular**2 + noise)
            mean = prior_stds * (right.T @ (singular / (singular**2 + noise) * projections))
            scaled_covariance = np.eye(len(mean)) - (right.T * shrinkage) @ right
            covariance = (scaled_covariance * np.outer(prior_stds, prior_stds))[1:]
            log_evidence = -0.5 * (
                (len(targets) - 1) * np.log(noise)
                + np.log1p(singular**2 / noise).sum()
                + (targets @ targets - shrinkage @ projections**2) / noise
            )
            widened = prior_variances[1:] + DOMINANT_COVARIATE_VARIANCE
            precision_drop = 1 / prior_variances[1:] - 1 / widened
            remainder = np.maximum(1 - precision_drop * covariance.diagonal(1), 1e-300)
            steps = precision_drop * mean[1:] / remainder
            log_ratios = 0.5 * (
                np.log(prior_variances[1:] / widened / remainder) + steps * mean[1:]
            )
            log_weights += [[log_evidence], log_evidence + np.log(relevance) + log_ratios]
            coefficients += [[mean], mean + steps[:, None] * covariance]
    return softmax(np.concatenate(log_weights)) @ np.concatenate(coefficients)
