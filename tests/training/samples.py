"""Seeded training sets, prompts and adapters for tiny models."""

import numpy as np

from lifemem_local.config.settings import AdapterSettings
from lifemem_local.core.types import Lora
from lifemem_local.training.examples import Example, WaveTrainingSet
from lifemem_local.training.optimizer import Parameters
from lifemem_local.training.personal_adapter import PersonalTrainer
from lifemem_local.training.shared_basis import Basis, BasisTrainer, Batch

# Large enough that clipping, the stability term and weight decay all move the result.
ADAPTER = AdapterSettings(rank=4, alpha=6, learning_rate=0.01, batch=4, clip=0.5, stability=0.3)
LETTERS = tuple(range(20, 46))
RANK = 6


def make_tokens(seed, count):
    return tuple(np.random.default_rng(seed).integers(10, 400, count).tolist())


def make_training_set(seed=0):
    """Branches at several depths, a repeat, and a prompt that shares nothing."""
    prefix, question = make_tokens(seed, 9), make_tokens(seed + 1, 21)
    examples = (
        Example(prefix + question, make_tokens(2, 3)),
        Example(prefix + question, make_tokens(3, 7), 0.5),
        Example(prefix + question, make_tokens(2, 3), 0.5),
        Example(prefix + question[:8] + make_tokens(4, 30), make_tokens(5, 1)),
        Example(prefix + make_tokens(6, 2), make_tokens(7, 12)),
        Example(make_tokens(8, 2), make_tokens(9, 4)),
    )
    return WaveTrainingSet(examples, str(seed))


PROMPTS = [
    (example.prompt, 2 + index) for index, example in enumerate(make_training_set().examples)
]


def make_random_b(start):
    rng = np.random.default_rng(1)
    return {name: rng.normal(0, 0.1, b.shape).astype("f4") for name, b in start.b.items()}


def make_lora(backend):
    start = PersonalTrainer(backend, ADAPTER, seed=1).initial
    return Lora(start.a, make_random_b(start), start.scale)


def make_basis_trainer(backend, layers=2):
    """Return a trainer and a non-zero basis."""
    trainer = BasisTrainer(backend, PROMPTS, LETTERS, layers)
    start = trainer.initial(RANK, 1, ("q_proj", "k_proj", "v_proj", "o_proj", "down_proj"))
    return trainer, Basis(start.a, make_random_b(start))


def make_codes(*shape):
    return np.random.default_rng(2).normal(size=(*shape, RANK))


def make_batch():
    rng = np.random.default_rng(3)
    targets = np.zeros((3, 5, 7))
    for row, options in enumerate((5, 2, 7)):
        targets[row, :, :options] = rng.dirichlet(np.ones(options), 5)
    offsets = rng.normal(size=targets.shape)
    return Batch(np.array([3, 0, 5]), make_codes(3, 5), targets, rng.random((3, 5)), offsets)


def compute_personal_gradient(backend):
    start = make_lora(backend)
    parameters = Parameters(backend, start.a, start.b)
    trainer = PersonalTrainer(backend, ADAPTER, seed=1)
    loss, gradient = trainer.compute_gradient(
        parameters, parameters.start, make_training_set().examples
    )
    return loss.item(), flatten(*parameters.to_matrices(gradient))


def flatten(a, b):
    return np.concatenate([np.ravel(half[name]) for half in (a, b) for name in sorted(half)])


def compute_relative_error(actual, expected):
    return np.linalg.norm(actual - expected) / np.linalg.norm(expected)


def compute_update_error(actual, expected, start):
    origin = flatten(start.a, start.b)
    return compute_relative_error(
        flatten(actual.a, actual.b) - origin, flatten(expected.a, expected.b) - origin
    )
