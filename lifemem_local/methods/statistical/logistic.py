"""Multinomial logistic regression on scikit-learn, with an intercept for each wave."""

import warnings

import numpy as np
from scipy.special import log_softmax
from sklearn.linear_model import LogisticRegression

from lifemem_local.core.types import Floats, Ints
from lifemem_local.methods.statistical.datasets import RegressionDataset

INVERSE_PENALTIES = 10.0 ** np.arange(-4, 1.1, 0.5)  # scikit-learn's C.
MIN_VALIDATION_ROWS = 2_000  # Folds are added until this many rows are held out.
WAVE_COLUMN_SCALE = 3.0
SEARCH_TOLERANCE = 5e-4
SINGLE_FIT_TOLERANCE = 1e-4


def fit_logistic_regression(
    features: Floats,
    dataset: RegressionDataset,
    inverse_penalty: float | None = None,
    excluded_fold: int | None = None,
) -> tuple[Floats, Floats]:
    """Return weights [features, options] and intercepts [wave ages, options].

    If `inverse_penalty` is None, it is chosen by cross-validation over respondents.
    """
    option_count, (row_count, width) = dataset.option_count, features.shape
    wave_count = dataset.wave_ages.max() + 1
    if option_count == 1:
        return np.zeros((width, 1)), np.zeros((wave_count, 1))
    # One pseudo-observation of each option, with total weight 1, puts every class in every fold.
    matrix = np.zeros((row_count + option_count, width + wave_count), dtype=np.float32)
    matrix[:row_count, :width] = features
    matrix[np.arange(row_count), width + dataset.wave_ages] = WAVE_COLUMN_SCALE
    means = matrix[:row_count].mean(axis=0)
    matrix[:row_count] -= means
    labels = np.append(dataset.answers, np.arange(option_count))
    pseudo_weights = np.full(option_count, 1 / option_count, dtype=np.float32)
    row_weights = np.append(dataset.weights * (dataset.folds != excluded_fold), pseudo_weights)

    with warnings.catch_warnings(action="ignore"):  # About convergence and rare classes.
        if inverse_penalty is None:
            folds = np.append(dataset.folds, np.full(option_count, -1))
            model = _tune_penalty(matrix, labels, row_weights, folds)
        else:
            model = LogisticRegression(C=inverse_penalty, tol=SINGLE_FIT_TOLERANCE)
        weights, bias = _get_coefficients(model.fit(matrix, labels, row_weights))
    return weights[:width], bias - means @ weights + WAVE_COLUMN_SCALE * weights[width:]


def _tune_penalty(
    matrix: Floats, labels: Ints, row_weights: Floats, folds: Ints
) -> LogisticRegression:
    """Return a warm-started model with the C at which the validation loss stops falling."""
    held_out_counts = np.bincount(folds[folds >= 0]).cumsum()
    splits = [
        (
            LogisticRegression(warm_start=True, tol=SEARCH_TOLERANCE),
            matrix[folds != fold],
            folds == fold,
        )
        for fold in range(1 + np.count_nonzero(held_out_counts[:-1] < MIN_VALIDATION_ROWS))
    ]
    best_inverse_penalty, best_loss = INVERSE_PENALTIES[0], np.inf
    for inverse_penalty in INVERSE_PENALTIES:
        loss = 0.0
        for model, training_matrix, is_held_out in splits:
            model.set_params(C=inverse_penalty)
            model.fit(training_matrix, labels[~is_held_out], row_weights[~is_held_out])
            weights, bias = _get_coefficients(model)
            log_probabilities = log_softmax(matrix[is_held_out] @ weights + bias, axis=1)
            rows = np.arange(len(log_probabilities))
            loss -= row_weights[is_held_out] @ log_probabilities[rows, labels[is_held_out]]
        if loss > best_loss:
            break
        best_inverse_penalty, best_loss = inverse_penalty, loss
    return splits[0][0].set_params(C=best_inverse_penalty)


def _get_coefficients(model: LogisticRegression) -> tuple[Floats, Floats]:
    """Return a column for each option, where scikit-learn has only one for two options."""
    weights, bias = model.coef_.T, model.intercept_
    if len(bias) == 1:
        return np.hstack([0 * weights, weights]), np.append([0], bias)
    return weights, bias
