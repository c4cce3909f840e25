"""The read-out's linear part: ridge regression with a learned penalty for each variable."""

import numpy as np
from scipy.linalg import cho_solve, cholesky, lapack

from lifemem_local.core.types import Floats, Ints
from lifemem_local.methods.statistical.datasets import FOLD_COUNT, RegressionDataset
from lifemem_local.methods.statistical.features import (
    compute_normal_scores,
    estimate_proportions,
    is_ordered,
)

MAX_COLUMNS = 500
MAX_CONTRASTS = 10
POLYNOMIAL_DEGREE = 3
INITIAL_PRIOR_VARIANCE = 5e-4
POOLING_PSEUDO_COUNT = 2.0  # Shrinks each variable's prior variance towards the overall one.
EVIDENCE_ITERATIONS = 2


def build_contrasts(dataset: RegressionDataset) -> Floats:
    """Return [options, contrasts] with variance at most 1: the regression's outputs.

    An ordered question gets orthogonal polynomials, so that neighbouring options share evidence.
    """
    proportions = estimate_proportions(dataset.answers, dataset.option_count)
    if is_ordered(dataset.question):
        power_count = min(len(proportions), POLYNOMIAL_DEGREE + 1)
        powers = np.vander(compute_normal_scores(proportions), power_count, increasing=True)
        root_weights = np.sqrt(proportions)[:, None]
        return (np.linalg.qr(powers * root_weights)[0] / root_weights)[:, 1:]
    common = np.argsort(-proportions, kind="stable")[:MAX_CONTRASTS]
    stds = np.sqrt(proportions[common] * (1 - proportions[common]) + 1e-3)
    return (np.eye(len(proportions)) - proportions)[:, common] / stds


def subtract_wave_means(values: Floats, dataset: RegressionDataset) -> Floats:
    centred = values.astype(np.float32)
    for age in np.unique(dataset.wave_ages):
        centred[dataset.wave_ages == age] -= centred[dataset.wave_ages == age].mean(axis=0)
    return centred


def select_top_features(cross_products: Floats, square_sums: Floats, count: int) -> Ints:
    """Return the `count` columns that correlate most with an output, from XᵀY and diag(XᵀX)."""
    strengths = np.abs(cross_products).max(axis=1, initial=0) / np.sqrt(square_sums + 1)
    return np.sort(np.argsort(-strengths, kind="stable")[:count])


def fit_ridge(dataset: RegressionDataset, outputs: Floats) -> tuple[Floats, Floats]:
    """Return weights [columns, outputs], averaged over folds, and out-of-fold predictions."""
    scalings = [dataset.column_scales]
    if dataset.is_stale_column.any():  # They look more predictive than they will be in use.
        scalings.append(dataset.column_scales * ~dataset.is_stale_column)
    # Both sides are scaled, so the effective row weight is the square of `dataset.weights`.
    outputs = subtract_wave_means(outputs, dataset) * dataset.weights[:, None]
    matrix = subtract_wave_means(dataset.matrix, dataset)
    matrix *= dataset.weights[:, None]
    fold_masks = [dataset.folds == fold for fold in range(FOLD_COUNT)]
    blocks = [matrix[mask] for mask in fold_masks]
    cross_products = _sum_other_folds(
        [block.T @ outputs[mask] for block, mask in zip(blocks, fold_masks, strict=True)]
    )
    square_sums = _sum_other_folds([np.einsum("ij,ij->j", block, block) for block in blocks])
    selections = [
        [select_top_features(cross * scales[:, None], squares, MAX_COLUMNS) for scales in scalings]
        for cross, squares in zip(cross_products, square_sums, strict=True)
    ]
    used_columns = np.unique(selections)
    used_blocks = (block.take(used_columns, axis=1) for block in blocks)
    grams = _sum_other_folds([block.T @ block for block in used_blocks])
    fold_weights = np.zeros(cross_products.shape, dtype=np.float32)
    predictions = np.empty_like(outputs)
    for fold, mask in enumerate(fold_masks):
        for scales, columns in zip(scalings, selections[fold], strict=True):
            scale, indices = scales[columns, None], np.searchsorted(used_columns, columns)
            gram = grams[fold][np.ix_(indices, indices)] * scale * scale.T
            groups = dataset.column_variables[columns]
            weights = _solve_grouped_ridge(gram, cross_products[fold, columns] * scale, groups)
            fold_weights[fold, columns] += scale * weights / len(scalings)
        predictions[mask] = dataset.matrix[mask] @ fold_weights[fold]
    # On pure noise, out-of-fold predictions correlate negatively, which the link would exploit.
    is_useful = (predictions * outputs).sum(axis=0) > 0
    return fold_weights.mean(axis=0) * is_useful, predictions * is_useful


def _sum_other_folds(fold_sums: list[Floats]) -> Floats:
    return np.sum(fold_sums, axis=0, dtype=float) - fold_sums


def _solve_grouped_ridge(gram: Floats, cross_products: Floats, groups: Ints) -> Floats:
    """Solve with each group's prior variance set by MacKay's evidence updates."""
    weights = np.zeros(cross_products.shape)
    for output, products in enumerate(cross_products.T if len(gram) else []):
        variances = np.full(len(gram), INITIAL_PRIOR_VARIANCE)
        for _ in range(EVIDENCE_ITERATIONS):
            covariance_root = lapack.dtrtri(cholesky(gram + np.diag(1 / variances)))[0]
            squared_weights = (covariance_root @ (products @ covariance_root)) ** 2
            freedom = 1 - np.einsum("ij,ij->i", covariance_root, covariance_root) / variances
            overall = (squared_weights.sum() + INITIAL_PRIOR_VARIANCE / 10) / (freedom.sum() + 1)
            group_sums = np.bincount(groups, squared_weights) + POOLING_PSEUDO_COUNT * overall
            variances = (group_sums / (np.bincount(groups, freedom) + POOLING_PSEUDO_COUNT))[groups]
        weights[:, output] = cho_solve((cholesky(gram + np.diag(1 / variances)), False), products)
    return weights
