"""The read-out of `lifemem-plus`: a stacked model for targets that have visible answers.

Ridge regression predicts contrasts of the answer, and extremely randomised trees predict its
residuals. The link, a multinomial regression on their out-of-fold outputs, gives probabilities.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from scipy.special import log_softmax
lazy from scipy.optimize import minimize
lazy from sklearn.tree import ExtraTreeRegressor

from lifemem_local.core.hashing import Purpose, create_rng
from lifemem_local.core.types import Floats, Ints
from lifemem_local.masking import MaskedPanel
from lifemem_local.methods.statistical import ridge
from lifemem_local.methods.statistical.datasets import RegressionDataset, is_single_wave_target
from lifemem_local.methods.statistical.predictor import RegressionPredictor
from lifemem_local.storage.codec import Arrays
lazy from lifemem_local.methods.statistical.logistic import fit_logistic_regression

LINK_INVERSE_PENALTY = 0.3
LINK_OUTPUT_SCALE = 3.0  # Weakens the link's penalty on the ridge and forest outputs.
MAX_CROSS_FIT_RESPONDENTS = 3_000  # With more, one respondent barely affects the link.
MAX_HELD_OUT_ROWS = 2_000
MIN_FOREST_WEIGHT = 800  # The sum of row weights below which trees fit only noise.
FOREST_COLUMN_COUNT = 60
TREE_COUNT = 80
MIN_LEAF_ROWS = 25
SPLIT_FEATURE_FRACTION = 0.3
STACKING_PENALTY = 10.0


@dataclass(frozen=True, eq=False)
class HeldOutPredictions:
    """A target's visible answers in one wave, and the read-out's out-of-fold predictions."""

    respondent_indices: Ints  # In random order, so that any prefix is a random sample.
    wave: int
    answers: Ints
    log_probabilities: Floats


class Readout(RegressionPredictor):
    name = "read-out"

    @staticmethod
    def fit_target(dataset: RegressionDataset) -> Arrays:
        def fit_link(inputs: Floats, fold: int | None = None) -> tuple[Floats, Floats, Floats]:
            """Return the weights, the newest wave's intercept and each row's log-probabilities."""
            weights, intercepts = fit_logistic_regression(
                inputs, dataset, LINK_INVERSE_PENALTY, fold
            )
            logits = inputs @ weights + intercepts[dataset.wave_ages]
            return weights, intercepts[0], log_softmax(logits, axis=1)

        contrasts = ridge.build_contrasts(dataset)
        outputs = contrasts[dataset.answers]
        model: dict[str, np.ndarray] = {
            "own": dataset.own_columns,
            "presence": dataset.own_response_columns,
        }
        model["ridge"], linear = ridge.fit_ridge(dataset, outputs)
        link_inputs = _build_link_inputs(model, linear, dataset.matrix)
        model["link"], model["bias"], log_probabilities = fit_link(link_inputs)
        if contrasts.size and dataset.weights.sum() >= MIN_FOREST_WEIGHT:
            model["inputs"] = _select_forest_columns(dataset, outputs)
            forest_inputs = np.column_stack(
                [dataset.wave_ages.astype(np.float32), linear, dataset.matrix[:, model["inputs"]]]
            )
            residuals = outputs - np.exp(log_probabilities) @ contrasts
            forest, corrections = _fit_forest(forest_inputs, residuals, dataset)
            model |= forest
            link_inputs = np.hstack([link_inputs, LINK_OUTPUT_SCALE * corrections])
            model["link"], model["bias"], log_probabilities = fit_link(link_inputs)
        if dataset.groups.max() < MAX_CROSS_FIT_RESPONDENTS:
            for fold in np.unique(dataset.folds).tolist():
                is_held_out = dataset.folds == fold
                log_probabilities[is_held_out] = fit_link(link_inputs, fold)[2][is_held_out]
        newest = np.flatnonzero(dataset.wave_ages == 0)[:MAX_HELD_OUT_ROWS]
        return model | {"rows": dataset.panel_rows[newest], "logs": log_probabilities[newest]}

    @staticmethod
    def predict_target(model: Arrays, matrix: Floats) -> Floats:
        linear = matrix @ model["ridge"]
        link_inputs = _build_link_inputs(model, linear, matrix)
        if "inputs" in model:
            inputs = np.column_stack([np.zeros(len(matrix)), linear, matrix[:, model["inputs"]]])
            link_inputs = np.hstack(
                [link_inputs, LINK_OUTPUT_SCALE * _predict_forest(model, inputs)]
            )
        return link_inputs @ model["link"] + model["bias"]

    def get_held_out(self, masked_panel: MaskedPanel, name: str) -> HeldOutPredictions | None:
        """Return the newest visible wave's predictions, or None if none resembles the task."""
        if name not in self.models or is_single_wave_target(masked_panel, name):
            return None
        panel, rows = masked_panel.panel, self.models[name]["rows"]
        wave, answers = int(panel.row_wave[rows[0]]), panel.answers[name][rows].astype(int)
        return HeldOutPredictions(
            panel.row_respondent[rows], wave, answers, self.models[name]["logs"]
        )


def fit_stacking_weights(cases: Sequence[tuple[Floats, Ints]]) -> Floats:
    """Fit a weighted sum of logits to each target's ([terms, rows, options], answers).

    The first term is the read-out, and the weights are shrunk towards (1, 0, ...).
    """
    prior = np.eye(len(cases[0][0]))[0]
    one_hot_cases = [
        (terms, 0.0, np.eye(terms.shape[2])[answers], len(answers)) for terms, answers in cases
    ]
    return fit_logit_weights(one_hot_cases, prior, STACKING_PENALTY)


def fit_logit_weights(
    cases: Sequence[tuple[Floats, Floats | float, Floats, float]],
    prior: Floats,
    penalty: float,
    bounds: Sequence[tuple[float, float | None]] | None = None,
) -> Floats:
    """Minimise the cross-entropy of softmax(offsets + weights · terms), with an L2 pull to `prior`.

    Each case is (terms [terms, rows, options], offsets, labels [rows, options], case weight).
    """

    def compute_loss(weights: Floats) -> tuple[float, Floats]:
        gradient = penalty * (weights - prior)
        loss = float(gradient @ (weights - prior)) / 2
        for terms, offsets, labels, case_weight in cases:
            log_probabilities = log_softmax(offsets + np.tensordot(weights, terms, 1), axis=1)
            errors = np.exp(log_probabilities) - labels
            loss -= case_weight * (log_probabilities * labels).sum() / len(labels)
            gradient += case_weight * np.tensordot(terms, errors, 2) / len(labels)
        return loss, gradient

    return minimize(compute_loss, prior, jac=True, method="L-BFGS-B", bounds=bounds).x


def _build_link_inputs(model: Arrays, linear: Floats, matrix: Floats) -> Floats:
    """Return the ridge outputs, their interactions, and the earlier answers to the target.

    The outputs interact with the first output, and with whether there is an earlier answer.
    """
    factors = np.column_stack([linear[:, :1], matrix[:, model["presence"]]])
    interactions = [factor[:, None] * linear for factor in factors.T]
    return np.hstack([LINK_OUTPUT_SCALE * linear, *interactions, 0.5 * matrix[:, model["own"]]])


def _select_forest_columns(dataset: RegressionDataset, outputs: Floats) -> Ints:
    matrix, is_allowed = dataset.matrix, dataset.column_scales > 0
    cross_products = matrix.T @ ridge.subtract_wave_means(outputs, dataset) * is_allowed[:, None]
    square_sums = np.einsum("ij,ij->j", matrix, matrix)
    top_columns = ridge.select_top_features(cross_products, square_sums, FOREST_COLUMN_COUNT)
    columns = np.union1d(top_columns, np.flatnonzero(dataset.is_profile_column))
    return columns[is_allowed[columns]]


def _fit_forest(
    inputs: Floats, residuals: Floats, dataset: RegressionDataset
) -> tuple[Arrays, Floats]:
    """Return the trees as flat arrays, and each row's out-of-bag prediction."""
    rng = create_rng(Purpose.READOUT_FOREST, dataset.question.name)
    trees, out_of_bag = [], np.zeros_like(residuals)
    for _ in range(TREE_COUNT // 2):
        is_first_half = (rng.random(int(dataset.groups.max()) + 1) < 0.5)[dataset.groups]
        is_sampled = rng.random(len(inputs)) < dataset.weights  # Faster than row weights.
        for in_bag in (is_first_half, ~is_first_half):
            tree = ExtraTreeRegressor(
                min_samples_leaf=MIN_LEAF_ROWS,
                max_features=SPLIT_FEATURE_FRACTION,
                random_state=rng.integers(2**31),
            ).fit(inputs[in_bag & is_sampled], residuals[in_bag & is_sampled])
            out_of_bag[~in_bag] += tree.tree_.value[tree.apply(inputs[~in_bag]), :, 0]
            trees.append(tree.tree_)
    is_useful = (out_of_bag * residuals).sum(axis=0) > 0  # As in `fit_ridge`.
    roots = np.cumsum([0] + [tree.node_count for tree in trees[:-1]])
    children = [
        np.column_stack([tree.children_left, tree.children_right]) + root
        for tree, root in zip(trees, roots, strict=True)
    ]
    values = np.vstack([tree.value[:, :, 0] for tree in trees]).astype(np.float32)
    forest = {
        "roots": roots,
        "children": np.vstack(children).astype(np.int32),
        "columns": np.concatenate([tree.feature for tree in trees]).astype(np.int16),
        "thresholds": np.concatenate([tree.threshold for tree in trees]),
        "values": values * is_useful,
    }
    return forest, out_of_bag * is_useful / (TREE_COUNT // 2)


def _predict_forest(forest: Arrays, inputs: Floats) -> Floats:
    """Traverse all trees for all rows at once. A leaf has a negative column."""
    nodes = np.tile(forest["roots"], (len(inputs), 1))
    while (is_split := forest["columns"][nodes] >= 0).any():
        splits = nodes[is_split]
        values = inputs[is_split.nonzero()[0], forest["columns"][splits]]
        nodes[is_split] = forest["children"][
            splits, (values > forest["thresholds"][splits]).astype(int)
        ]
    return forest["values"][nodes].mean(axis=1)
