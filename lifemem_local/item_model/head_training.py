"""Trains and scores the head, on encodings by encoders that did not see the survey."""

import random
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from lifemem_local.item_model.augmentation import reword_item
from lifemem_local.item_model.corpus import Survey
from lifemem_local.item_model.encoder import AxisEncoder
from lifemem_local.item_model.encoder_training import minimize_loss, weigh_surveys
from lifemem_local.item_model.features import AxisFeatures, build_features
from lifemem_local.item_model.head import NEIGHBOR_COUNT, Head, HeadOutput, select_neighbors

LEARNING_RATE = 4e-3
SURVEYS_PER_STEP = 4
TARGETS_PER_SURVEY = 12
MIN_OVERLAP = 0.3  # The share of a target's respondents that must have answered a neighbor.
MAX_HIDDEN_NEIGHBORS = 12
SCORED_BATTERY_SIZE = 6
SHARE_SMOOTHING = 0.005


class EncodedSurvey(NamedTuple):
    survey: Survey
    features: AxisFeatures  # Every item as worded, then every item reworded.
    between: Tensor  # Correlations among visible items.
    with_target: Tensor  # [targets, items]: correlations among the target's respondents.
    is_overlapping: Tensor


class _Batch(NamedTuple):
    targets: AxisFeatures
    neighbors: AxisFeatures
    between: Tensor
    mask: Tensor
    real_correlations: Tensor  # Of each target with its neighbors.


@torch.no_grad()
def encode_survey(encoder: AxisEncoder, survey: Survey, option_count: int) -> EncodedSurvey:
    """Pad options to `option_count`, so that a batch can hold several surveys."""
    rng, device = random.Random(survey.name), encoder.device
    original = [item.axis for item in survey.items]
    reworded = [replace(reword_item(item, rng), options=item.axis.options) for item in survey.items]
    axes, shares = original + reworded, [item.shares for item in survey.items] * 2
    features = build_features(axes, shares, encoder(axes))
    padding = 0, option_count - features.shares.shape[1]
    features = features._replace(
        shares=functional.pad(features.shares, padding),
        option_ids=functional.pad(features.option_ids, padding, value=-1),
    )
    coverage = survey.overlap / survey.overlap.diagonal()[:, None].clip(min=1)
    matrices = (
        survey.imputed_correlations,
        survey.correlations * coverage**0.5,
        coverage >= MIN_OVERLAP,
    )
    return EncodedSurvey(survey, features, *(torch.tensor(m, device=device) for m in matrices))


def train_head(
    surveys: Sequence[EncodedSurvey],
    step_count: int,
    on_step: Callable[[float], object],
) -> Head:
    """`on_step` receives each step's loss."""
    rng, head = random.Random(torch.initial_seed()), Head().to(surveys[0].between.device)
    survey_weights = weigh_surveys([encoded.survey for encoded in surveys]).tolist()

    def compute_loss() -> Tensor:
        chosen = rng.choices(surveys, survey_weights, k=SURVEYS_PER_STEP)
        batch = _concatenate([_draw_batch(encoded, rng) for encoded in chosen])
        output = head(*batch[:4])
        correlation, cross_entropy, share_errors = _compare(batch, output)
        # The score is trained only to correlate, and its reliability only to describe it.
        reliability_loss = functional.gaussian_nll_loss(
            output.correlation, correlation.detach(), output.correlation_std**2
        )
        spread_loss = output.share_logit_std.log() + share_errors / output.share_logit_std**2 / 2
        # tanh favors getting a weak question's sign right over sharpening a strong one.
        skill = correlation + 0.1 * torch.tanh(10 * correlation)
        return (cross_entropy - skill + 0.05 * spread_loss).mean() + 0.05 * reliability_loss

    minimize_loss(compute_loss, head.parameters(), LEARNING_RATE, step_count, on_step)
    return head.eval()


@torch.no_grad()
def score_head(head: Head, encoded: EncodedSurvey, *, hide_battery: bool) -> dict[str, Tensor]:
    """Predict every item from the others, and return each measure's value for each item."""
    device, count = encoded.between.device, len(encoded.between)
    rows, columns = torch.arange(count, device=device), defaultdict(list)
    for targets in rows.split(128):
        cutoffs = torch.full_like(targets, min(SCORED_BATTERY_SIZE, count // 3) * hide_battery)
        batch = _build_batch(encoded, rows, targets, cutoffs, torch.ones_like(rows).bool())
        output = head(*batch[:4])
        correlation, cross_entropy, share_errors = _compare(batch, output)
        measures = {
            "correlation": correlation,
            "expected correlation": output.correlation,
            "backwards": correlation < 0,
            "correlation z²": ((correlation - output.correlation) / output.correlation_std) ** 2,
            "share gain": batch.targets.option_count.log() - cross_entropy,
            "share z²": share_errors / output.share_logit_std**2,
        }
        for name, values in measures.items():
            columns[name].append(values[batch.mask.any(1)].float().cpu())
    return {name: torch.cat(values) for name, values in columns.items()}


def _draw_batch(encoded: EncodedSurvey, rng: random.Random) -> _Batch:
    """Vary the survey as real ones vary: in size, wording and how near a target's neighbors are."""
    device, count = encoded.between.device, len(encoded.between)
    is_reworded = torch.rand(count, device=device) < rng.choice([0, 0.2, 0.8])
    rows = torch.arange(count, device=device) + count * is_reworded
    targets = torch.randint(count, (TARGETS_PER_SURVEY,), device=device)
    limit = min(MAX_HIDDEN_NEIGHBORS, count // 3) + 1
    cutoffs = torch.randint(-limit, limit, targets.shape, device=device)
    is_visible = torch.rand(count, device=device) < rng.choice([1, 1, 100 / count, 25 / count])
    return _build_batch(encoded, rows, targets, cutoffs, is_visible)


def _build_batch(
    encoded: EncodedSurvey, rows: Tensor, targets: Tensor, cutoffs: Tensor, is_visible: Tensor
) -> _Batch:
    """`rows` selects each item's wording. A positive cutoff hides that many items and a stem."""
    visible = encoded.features.select(rows)
    target_features = visible.select(targets)
    ranks = (target_features.topic @ visible.topic.T).argsort(descending=True).argsort()
    shares_stem = encoded.features.stem_id[targets, None] == encoded.features.stem_id[: len(rows)]
    in_battery = (cutoffs[:, None] > 0) & (shares_stem | (ranks <= cutoffs[:, None]))
    is_allowed = encoded.is_overlapping[targets] & is_visible & ~in_battery
    is_allowed.scatter_(1, targets[:, None], False)
    indices, mask = select_neighbors(target_features, visible, is_allowed)
    padding = 0, NEIGHBOR_COUNT - indices.shape[1]
    indices, mask = functional.pad(indices, padding), functional.pad(mask, padding)
    return _Batch(
        target_features,
        visible.select(indices),
        encoded.between[indices[:, :, None], indices[:, None, :]],
        mask,
        encoded.with_target[targets[:, None], indices],
    )


def _concatenate(batches: Sequence[_Batch]) -> _Batch:
    targets, neighbors, *tensors = zip(*batches, strict=True)
    tables = [AxisFeatures(*map(torch.cat, zip(*t, strict=True))) for t in (targets, neighbors)]
    return _Batch(*tables, *map(torch.cat, tensors))


def _compare(batch: _Batch, output: HeadOutput) -> tuple[Tensor, Tensor, Tensor]:
    """Return each target's achieved correlation, share cross-entropy and squared log-odds error."""
    shares = batch.targets.shares
    errors = shares.logit(SHARE_SMOOTHING) - output.log_shares.detach().exp().logit(SHARE_SMOOTHING)
    return (
        (output.weights * batch.real_correlations).sum(1),
        -(shares * output.log_shares).sum(1),
        errors.square().sum(1) / batch.targets.option_count,
    )
