"""Combines what wording says about a new question with the survey's own correlations.

The head reads only similarities between axes, never their coordinates. It can therefore be trained
on the output of encoders that did not see the survey, and then used with another encoder.
"""

from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from lifemem_local.item_model.features import AxisFeatures, predict_correlations

NEIGHBOR_COUNT = 96
SIGNED_WIDTH = 12
HIDDEN_WIDTH = 48
LAYER_COUNT = 3
SHARE_ATTENTION_COUNT = 4
MASK_VALUE = -1e4
SHARE_FLOOR = 0.02  # Bounds the logarithm of a rare option's share.


class HeadOutput(NamedTuple):
    """For a batch of target axes. A score is the weighted sum of the neighbors' standard scores."""

    weights: Tensor  # [targets, neighbors], scaled so that the score has variance 1.
    correlation: Tensor  # The expected correlation of the score with the real answers.
    correlation_std: Tensor
    log_shares: Tensor  # [targets, options]
    share_logit_std: Tensor  # Of the error in the log-odds of one option's share.


def select_neighbors(
    targets: AxisFeatures, visible: AxisFeatures, is_allowed: Tensor
) -> tuple[Tensor, Tensor]:
    """Return the indices of each target's most relevant visible axes, and which are allowed."""
    relevance = targets.topic @ visible.topic.T + 2 * predict_correlations(targets, visible).abs()
    ranked = relevance.masked_fill(~is_allowed, MASK_VALUE).argsort(descending=True, stable=True)
    indices = ranked[:, :NEIGHBOR_COUNT]
    return indices, is_allowed.gather(1, indices)


class Head(nn.Module):
    """A graph network over a target's neighbors.

    Each neighbor has `signed` features, which change sign if its scale or the target's is
    reversed, and `hidden` features, which do not. Only the latter pass through biases and
    nonlinearities, so the order in which options are listed has no effect.
    """

    def __init__(self) -> None:
        super().__init__()
        self.signed_input = nn.Linear(8, SIGNED_WIDTH, bias=False)
        self.hidden_input = _build_mlp(20, HIDDEN_WIDTH)
        self.layers = nn.ModuleList(_PropagationLayer() for _ in range(LAYER_COUNT))
        self.signed_output = nn.Linear(SIGNED_WIDTH, 1, bias=False)
        self.attention = nn.Linear(HIDDEN_WIDTH, 1)
        self.reliability = _build_mlp(HIDDEN_WIDTH + 9, 2)
        self.share_head = _ShareHead()

    def forward(
        self, targets: AxisFeatures, neighbors: AxisFeatures, correlations: Tensor, mask: Tensor
    ) -> HeadOutput:
        """`neighbors` and `mask` are [targets, neighbors]; `correlations` is among neighbors."""
        identity = torch.eye(mask.shape[1], device=mask.device)
        pair_mask = mask[:, :, None] * mask[:, None, :] * (1 - identity)
        between = correlations * pair_mask
        signed_inputs, hidden_inputs = _build_inputs(targets, neighbors, between, pair_mask, mask)
        signed, hidden = self.signed_input(signed_inputs), self.hidden_input(hidden_inputs)
        whitening = torch.linalg.inv(between + 2.5 * identity)
        for layer in self.layers:
            signed, hidden = layer(signed, hidden, between, whitening, mask)

        attention = _masked_softmax(self.attention(hidden), mask)
        weights = (self.signed_output(signed) * attention)[..., 0] * mask
        weights = functional.normalize(weights, dim=1)
        loadings = (between @ weights[..., None])[..., 0] + weights
        std = ((loadings * weights).sum(1, keepdim=True).clamp(min=0) + 0.02).sqrt()
        weights, loadings = weights / std, loadings / std

        # How far each kind of evidence agrees with the score says how far to trust it.
        agreement = (signed_inputs * weights[..., None]).sum(1)
        summary = torch.cat([(attention * hidden).sum(1), agreement.detach(), std.detach()], -1)
        mean, log_std = self.reliability(summary).unbind(-1)
        correlation = torch.sigmoid(mean - 1) * mask.any(1)
        expected_loadings = (loadings * correlation[:, None]).detach()
        shares = self.share_head(
            targets, neighbors, signed_inputs, hidden_inputs, expected_loadings, mask
        )
        return HeadOutput(weights, correlation, 0.02 + 0.15 * log_std.exp(), *shares)


def _build_inputs(
    targets: AxisFeatures, neighbors: AxisFeatures, between: Tensor, pair_mask: Tensor, mask: Tensor
) -> tuple[Tensor, Tensor]:
    """Return each neighbor's signed and sign-invariant inputs."""
    target = targets.select((slice(None), None))
    predicted = predict_correlations(target, neighbors)[:, 0] * mask
    predicted_between = predict_correlations(neighbors, neighbors) * pair_mask
    topic = (target.topic * neighbors.topic).sum(-1)
    strength, target_strength = neighbors.signed.norm(dim=-1), target.signed.norm(dim=-1)
    cosine = functional.cosine_similarity(target.signed, neighbors.signed, dim=-1)
    same_scale = (target.scale_id == neighbors.scale_id) * target.direction * neighbors.direction
    same_stem = (target.stem_id == neighbors.stem_id).float()

    # Kriging: the combination of neighbors whose wording best reconstructs the target's.
    kernel = predicted_between + torch.diag_embed(strength**2 + 0.1)
    kriging = torch.linalg.solve(kernel, predicted)
    implied = (between @ kriging[..., None])[..., 0] + kriging
    skew = target.mean_position_estimate * neighbors.mean_position
    signed = [3 * predicted, cosine, 5 * kriging, 3 * implied, cosine * topic.clamp(min=0) ** 2]
    signed += [same_scale, same_scale * same_stem, skew]

    # A neighbor whose wording mispredicts its real correlations has probably been misread.
    fit = functional.cosine_similarity(predicted_between, between, dim=-1)
    count = mask.sum(1, keepdim=True).clamp(min=1)
    nearest_topic = topic.masked_fill(~mask, -1).amax(1, keepdim=True)
    hidden = [topic, topic - nearest_topic, 3 * predicted.abs(), cosine.abs(), 5 * kriging.abs()]
    hidden += [same_stem, same_scale.abs(), same_scale * cosine, 9 * predicted * implied]
    hidden += [fit, (fit * mask).sum(1, keepdim=True) / count, count.log() / 4]
    hidden += [between.square().sum(-1).log1p(), between.abs().amax(-1), strength, target_strength]
    hidden += [neighbors.mean_position.abs(), target.mean_position_estimate.abs()]
    hidden += [2 / neighbors.option_count, 2 / target.option_count]
    return _stack(signed) * mask[..., None], _stack(hidden)


class _PropagationLayer(nn.Module):
    """Spreads signed evidence through the real correlations, which outvotes a misread sign."""

    def __init__(self) -> None:
        super().__init__()
        self.attention = nn.Linear(HIDDEN_WIDTH, SIGNED_WIDTH)
        self.update = _build_mlp(2 * HIDDEN_WIDTH + 3 * SIGNED_WIDTH, HIDDEN_WIDTH)
        self.gates = nn.Linear(HIDDEN_WIDTH, 3 * SIGNED_WIDTH)
        self.mix = nn.Linear(3 * SIGNED_WIDTH, SIGNED_WIDTH, bias=False)

    def forward(
        self, signed: Tensor, hidden: Tensor, between: Tensor, whitening: Tensor, mask: Tensor
    ) -> tuple[Tensor, Tensor]:
        attention = _masked_softmax(self.attention(hidden), mask)
        message = torch.tanh(between @ (attention.clamp(min=1e-12).sqrt() * signed))
        context = (attention[..., :1] * hidden).sum(1, keepdim=True).expand_as(hidden)
        products = [signed * message, signed.abs(), message.abs()]
        hidden = hidden + self.update(torch.cat([hidden, context, *products], -1))
        candidates = torch.cat([signed, message, whitening @ signed], -1)
        signed = signed + self.mix(candidates * 2 * torch.sigmoid(self.gates(hidden)))
        return signed * mask[..., None], hidden


class _ShareHead(nn.Module):
    """Predicts shares from wording, from related scales, and from options with the same label."""

    def __init__(self) -> None:
        super().__init__()
        self.attention = _build_mlp(20, 2 * SHARE_ATTENTION_COUNT)
        self.output = _build_mlp(6 * SHARE_ATTENTION_COUNT + 6, 2)

    def forward(
        self,
        targets: AxisFeatures,
        neighbors: AxisFeatures,
        signed_inputs: Tensor,
        hidden_inputs: Tensor,
        loadings: Tensor,
        mask: Tensor,
    ) -> tuple[Tensor, Tensor]:
        counts = targets.option_count[:, None]
        indices = torch.arange(targets.option_ids.shape[1], device=mask.device)
        is_option = indices < counts
        positions = (2 * indices / (counts - 1) - 1) * is_option
        scale_weights, label_weights = (
            (self.attention(hidden_inputs) - 2).clamp(max=8).exp() * mask[..., None]
        ).chunk(2, -1)

        # Where most people are at one end of a related scale, they are at this one's matching end.
        residuals = neighbors.mean_position - neighbors.mean_position_estimate
        associations = (3 * loadings, signed_inputs[..., 0], signed_inputs[..., 5])
        tilts = [associations[0] * neighbors.mean_position, *(a * residuals for a in associations)]
        tilts = _stack(tilts).mT @ scale_weights / (1 + scale_weights.sum(1, keepdim=True))

        # [targets, neighbors, target options, neighbor options]
        matches = targets.option_ids[:, None, :, None] == neighbors.option_ids[:, :, None, :]
        popularity = ((neighbors.shares + SHARE_FLOOR) * neighbors.option_count[..., None]).log()
        support = matches.any(-1).float().mT @ label_weights
        label_popularity = (matches * popularity[:, :, None]).sum(-1).mT @ label_weights

        estimate = targets.mean_position_estimate[:, None]
        scalars = [positions**2, positions.abs() == 1, 2 / counts, counts == 2]
        scalars += [3 * positions * estimate, estimate.abs()]
        features = [
            _stack(scalars),
            3 * positions[..., None] * tilts.flatten(1)[:, None],
            label_popularity / (1 + support),
            support / (1 + support),
        ]
        logits, log_stds = self.output(torch.cat(features, -1)).unbind(-1)
        std = 0.1 + ((log_stds * is_option).sum(1) / counts[:, 0]).exp()
        return logits.masked_fill(~is_option, MASK_VALUE).log_softmax(1), std


def _build_mlp(input_width: int, output_width: int) -> nn.Module:
    return nn.Sequential(
        nn.Linear(input_width, HIDDEN_WIDTH), nn.GELU(), nn.Linear(HIDDEN_WIDTH, output_width)
    )


def _masked_softmax(logits: Tensor, mask: Tensor) -> Tensor:
    return logits.masked_fill(~mask[..., None], MASK_VALUE).softmax(1)


def _stack(columns: list[Tensor]) -> Tensor:
    return torch.stack(torch.broadcast_tensors(*(column.float() for column in columns)), -1)
