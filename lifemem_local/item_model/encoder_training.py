"""Trains the encoder to predict correlations and mean answers from wording alone."""

import random
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from lifemem_local.item_model.augmentation import reword_item
from lifemem_local.item_model.corpus import Item, Survey, read_constructs
from lifemem_local.item_model.encoder import AxisEncoder
from lifemem_local.item_model.features import Encoding, predict_correlations

LEARNING_RATE = 2e-3
CONSTRUCTS_PROBABILITY = 0.15  # Of drawing an episode from the model-labelled statements.
PAIR_LOSS_WEIGHT = 60.0
MAX_HIDDEN_NEIGHBORS = 10


class _Episode(NamedTuple):
    """Related items of one survey."""

    items: list[Item]
    correlations: Tensor
    overlap: Tensor
    imputed_correlations: Tensor


def train_encoder(
    encoder: AxisEncoder,
    surveys: Sequence[Survey],
    step_count: int,
    batch_size: int,
    on_step: Callable[[float], object],
) -> None:
    """Train `encoder` in place. `on_step` receives each step's loss."""
    rng, device = random.Random(torch.initial_seed()), encoder.device
    constructs = read_constructs()
    encoder.eval().projection.initialize(encoder.embedder)
    survey_weights = [
        *(1 - CONSTRUCTS_PROBABILITY) * weigh_surveys(surveys),
        CONSTRUCTS_PROBABILITY,
    ]
    surveys = [*surveys, constructs]

    def compute_loss() -> Tensor:
        episodes: list[_Episode] = []
        items: list[Item] = []
        while len(items) < 0.75 * batch_size:
            survey = rng.choices(surveys, survey_weights)[0]
            episodes.append(_draw_episode(survey, batch_size // 2, rng, device))
            items += episodes[-1].items
        encoding = encoder([reword_item(item, rng) for item in items])
        mean_positions = torch.tensor([item.mean_position for item in items], device=device)
        loss = functional.mse_loss(encoding.mean_position_estimate, mean_positions)
        sizes = [len(episode.items) for episode in episodes]
        for episode, *columns in zip(episodes, *(c.split(sizes) for c in encoding), strict=True):
            weight = len(episode.items) / len(items)
            loss = loss + weight * _compute_episode_loss(episode, Encoding(*columns))
        return loss

    encoder.train().embedder.train(device.type == "cuda")  # Dropout is slow on a CPU.
    minimize_loss(compute_loss, encoder.parameters(), LEARNING_RATE, step_count, on_step)
    encoder.eval()


def minimize_loss(
    compute_loss: Callable[[], Tensor],
    parameters: Iterable[nn.Parameter],
    learning_rate: float,
    step_count: int,
    on_step: Callable[[float], object],
) -> None:
    """Run AdamW with a linear warm-up and decay."""
    trainable = [parameter for parameter in parameters if parameter.requires_grad]
    optimizer = torch.optim.AdamW(trainable, learning_rate, weight_decay=0.05, fused=True)
    for step in range(step_count):
        schedule = min((step + 1) / (0.06 * step_count), 1 - step / step_count)
        optimizer.param_groups[0]["lr"] = learning_rate * schedule
        loss = compute_loss()
        optimizer.zero_grad()
        loss.backward()
        nn.utils.clip_grad_norm_(trainable, 1.0)
        optimizer.step()
        on_step(loss.item())


def weigh_surveys(surveys: Sequence[Survey]) -> np.ndarray:
    """Return sampling probabilities under which a source counts by its distinct items."""
    texts: dict[str, set[str]] = defaultdict(set)
    for survey in surveys:
        texts[survey.source].update(item.text for item in survey.items)
    survey_counts = Counter(survey.source for survey in surveys)
    weights = np.array([len(texts[s.source]) ** 0.8 / survey_counts[s.source] for s in surveys])
    return weights / weights.sum()


def _draw_episode(survey: Survey, size: int, rng: random.Random, device: torch.device) -> _Episode:
    """Prefer items that correlate with one of a few random items, since most pairs are near 0."""
    anchors = rng.choices(range(len(survey.items)), k=max(1, size // 16))
    affinity = np.abs(survey.imputed_correlations[anchors]).max(axis=0) + 0.03
    noise = np.random.default_rng(rng.getrandbits(32)).gumbel(size=len(affinity))
    indices = np.argsort(-1.5 * np.log(affinity) - noise)[:size]
    matrices = survey.correlations, survey.overlap, survey.imputed_correlations
    return _Episode(
        [survey.items[index] for index in indices],
        *(torch.tensor(matrix[np.ix_(indices, indices)], device=device) for matrix in matrices),
    )


def _compute_episode_loss(episode: _Episode, encoding: Encoding) -> Tensor:
    """Return the error of pairwise correlations, minus the skill of a vote among neighbors."""
    predicted, real = predict_correlations(encoding, encoding), episode.imputed_correlations
    count, device = len(real), real.device
    is_self = torch.eye(count, dtype=torch.bool, device=device)
    pair_weights = episode.overlap / (episode.overlap + 300) * ~is_self
    errors = functional.huber_loss(predicted, episode.correlations, reduction="none", delta=0.2)
    pair_loss = (pair_weights * errors).sum() / (pair_weights.sum() + 1e-6)

    # Half of the items lose their nearest neighbors, as a question on a new topic has none.
    similarity = encoding.topic @ encoding.topic.T
    ranks = similarity.argsort(descending=True).argsort()
    cutoffs = (2 * torch.rand(count, 1, device=device) - 1) * min(MAX_HIDDEN_NEIGHBORS, count / 3)
    weights = predicted * (5 * similarity).masked_fill(is_self | (ranks < cutoffs), -1e4).softmax(1)
    variance = ((weights @ real) * weights).sum(1).clamp(min=0) + 0.01 * weights.square().sum(1)
    skill = (weights * real).sum(1) / (variance + 1e-12).sqrt()
    return PAIR_LOSS_WEIGHT * pair_loss - skill.mean()
