"""Synthetic panels whose answers follow known rules."""

from contextlib import closing, contextmanager
from dataclasses import replace

import numpy as np

from lifemem_local.config.settings import DesignSettings, Settings
from lifemem_local.core.progress import Progress
from lifemem_local.core.types import NO_ANSWER, Option, Panel, Question
from lifemem_local.masking import mask_panel
from lifemem_local.methods.registry import METHODS
from lifemem_local.methods.statistical.readout import Readout
from lifemem_local.runtime import ModelRuntime
from lifemem_local.storage.database import Store


def create_fit_function(name):
    """Return `fit(masked_panel, runtime)` for a registered method."""

    def fit(masked_panel, runtime):
        return METHODS[name].fit(masked_panel, masked_panel.evaluated_indices, runtime)

    fit.__name__ = name  # The id of a parametrised test.
    return fit


fit_uniform, fit_marginal, fit_last_answer, fit_logistic = map(
    create_fit_function, ["uniform", "marginal", "last-answer", "logistic"]
)


def fit_readout(masked_panel, runtime):
    return Readout.fit(masked_panel, runtime.store, runtime.progress)


@contextmanager
def open_runtime(path):
    with closing(Store(path)) as store:
        yield ModelRuntime(store, Settings(), Progress())


def make_question(name, options, kind="ordinal"):
    choices = tuple(Option(str(code + 1), f"{name} {code + 1}") for code in range(options))
    return Question(name, name, f"{name}?", kind, choices)


def make_panel(tables, targets, profile=(), options=None, kinds=None):
    """From each variable's answers as [person, wave]. Everyone takes part in every wave."""
    tables = {name: np.asarray(table) for name, table in tables.items()}
    respondent_count, waves = next(iter(tables.values())).shape
    options = {name: max(table.max() + 1, 1) for name, table in tables.items()} | (options or {})
    return Panel(
        respondent_ids=tuple(f"p{person}" for person in range(respondent_count)),
        waves=tuple(str(2000 + wave) for wave in range(waves)),
        row_respondent=np.repeat(np.arange(respondent_count), waves),
        row_wave=np.tile(np.arange(waves), respondent_count),
        questions={
            name: make_question(name, options[name], (kinds or {}).get(name, "ordinal"))
            for name in tables
        },
        answers={name: table.ravel().astype(np.int8) for name, table in tables.items()},
        profile=tuple(profile),
        events=tuple(name for name in tables if name not in (*targets, *profile)),
        targets=tuple(targets),
    )


def make_autocorrelated_answers(respondent_count=400, waves=4, seed=0):
    """`mood` and `sleep` both follow a slowly changing trait, which is higher in one `group`."""
    rng = np.random.default_rng(seed)
    group = np.repeat(rng.integers(2, size=(respondent_count, 1)), waves, axis=1)
    trait = group - 0.5 + rng.normal(size=(respondent_count, 1))
    trait = trait + rng.normal(scale=0.3, size=(respondent_count, waves)).cumsum(axis=1)

    def measure_trait():
        return np.digitize(trait + rng.normal(scale=0.6, size=trait.shape), [-1, 0, 1])

    noise = rng.integers(3, size=trait.shape)
    return {"group": group, "mood": measure_trait(), "sleep": measure_trait(), "noise": noise}


def keep_waves(table, *waves):
    return np.where(np.isin(np.arange(table.shape[1]), waves), table, NO_ANSWER)


def mask_last_wave(panel, task, respondents=None):
    if respondents is None:
        respondents = len(panel.respondent_ids) // (1 if task == "forecast" else 3)
    return mask_panel(
        panel, DesignSettings(task=task), np.arange(respondents), len(panel.waves) - 1
    )


def predict_target(predictor, masked_panel, name):
    [prediction] = predictor.predict_probabilities(
        masked_panel, masked_panel.evaluated_indices, [masked_panel.panel.questions[name]]
    )
    return prediction.probabilities


def get_true_answers(panel, masked_panel, name):
    return panel.get_answers_by_wave(name)[: len(masked_panel.evaluated_indices), -1]


def reverse_options(original):
    return replace(original, options=original.options[::-1])
