"""Synthetic panels, and stub agents with known properties."""

import numpy as np

from lifemem_local.config.settings import Settings
from lifemem_local.core.types import NO_ANSWER, Option, Panel, Question
from lifemem_local.results import Cell, MethodResults, Probe, Results, StoredPrediction

SCALE = ("Never", "Sometimes", "Often", "Always")


def make_question(name, labels, kind="ordinal"):
    options = tuple(Option(str(code), str(label)) for code, label in enumerate(labels, 1))
    return Question(name, name.replace("_", " ").capitalize(), f"What of {name}?", kind, options)


def make_panel(columns, waves=1, weights=None, kind="ordinal", **roles):
    """Build a balanced panel. Each column is sorted by respondent, then wave."""
    answers = {name: np.asarray(column, dtype=np.int16) for name, column in columns.items()}
    people = len(next(iter(answers.values()))) // waves
    return Panel(
        respondent_ids=tuple(f"person-{n:05}" for n in range(people)),
        waves=tuple(str(2000 + 2 * wave) for wave in range(waves)),
        row_respondent=np.repeat(np.arange(people), waves),
        row_wave=np.tile(np.arange(waves), people),
        questions={
            name: make_question(name, range(max(column.max() + 1, 2)), kind)
            for name, column in answers.items()
        },
        answers=answers,
        row_weight=None if weights is None else np.asarray(weights, dtype=float),
        **roles,
    )


def generate_panel(people=600, waves=2, targets=4, seed=0, groups=("sex", "region")):
    """Generate answers from a latent trait, which depends on sex and region, plus noise."""
    rng = np.random.default_rng(seed)
    sex, region = rng.integers(0, 2, people), rng.integers(0, 3, people)
    trait = np.repeat(rng.normal(size=people) + 0.9 * sex + 0.5 * region - 0.95, waves)
    columns = {"sex": np.repeat(sex, waves), "region": np.repeat(region, waves)}
    names = [f"target_{n}" for n in range(targets)]
    for name in [*names, "event_0", "event_1"]:
        answers = np.digitize(trait + rng.normal(size=len(trait)), [-1.2, 0, 1.2])
        columns[name] = np.where(rng.random(len(trait)) < 0.03, NO_ANSWER, answers)
    roles = {"profile": ("sex", "region"), "events": ("event_0", "event_1"), "groups": groups}
    panel = make_panel(columns, waves, targets=tuple(names), **roles)
    panel.questions.update({name: make_question(name, SCALE) for name in names})
    panel.questions["sex"] = make_question("sex", ["Male", "Female"], "nominal")
    panel.questions["region"] = make_question("region", ["North", "South", "West"], "nominal")
    return panel


def make_results(panel, agents, people=None, waves=None, settings=None):
    """`agents` maps each name to a function of (panel, cell, people) that gives probabilities."""
    people = np.arange(len(panel.respondent_ids)) if people is None else np.asarray(people)
    cells = tuple(
        Cell(wave, panel.questions[name], people, panel.get_answers_by_wave(name)[people, wave])
        for wave in (range(len(panel.waves)) if waves is None else waves)
        for name in panel.targets
    )
    methods = {
        name: _make_method_results(panel, cells, agent, name) for name, agent in agents.items()
    }
    return Results(settings or Settings(), panel, cells, methods, {})


def _make_method_results(panel, cells, agent, name):
    rng = np.random.default_rng(list(name.encode()))
    answers, swapped, reordered = [], [], []
    for index, cell in enumerate(cells):
        probabilities = agent(panel, cell, cell.respondent_indices)
        sampled = (probabilities.cumsum(axis=1) > rng.random((len(probabilities), 1))).argmax(
            axis=1
        )
        option_mass = np.full(len(probabilities), 0.2 if agent is predict_off_options else 0.98)
        answers.append(StoredPrediction(probabilities, sampled, option_mass))
        rows = np.arange(len(probabilities))
        swapped.append(Probe(index, rows, agent(panel, cell, np.roll(cell.respondent_indices, 1))))
        reordered.append(
            Probe(index, rows, probabilities[:, :: -1 if agent is predict_first_option else 1])
        )
    if name in ("uniform", "marginal", "last-answer", "logistic"):
        return MethodResults(tuple(StoredPrediction(a.probabilities, a.sampled) for a in answers))
    return MethodResults(tuple(answers), swapped=tuple(swapped), reordered=tuple(reordered))


def encode_one_hot(cell, answers):
    return np.eye(len(cell.question.options))[answers]


def make_fixed_agent(*answers_by_wave):
    return lambda panel, cell, people: encode_one_hot(
        cell, np.array(answers_by_wave[cell.wave])[people]
    )


def predict_real_answers(panel, cell, people):
    return encode_one_hot(cell, panel.get_answers_by_wave(cell.question.name)[people, cell.wave])


def predict_uniform(panel, cell, people):
    options = len(cell.question.options)
    return np.full((len(people), options), 1 / options)


def predict_first_option(panel, cell, people):
    return encode_one_hot(cell, np.zeros(len(people), dtype=int))


def predict_marginal(panel, cell, people):
    return estimate_conditional(panel, cell, np.zeros(len(panel.respondent_ids), dtype=int))[people]


def predict_off_options(panel, cell, people):
    return predict_marginal(panel, cell, people)


def predict_from_profile(panel, cell, people):
    """Return calibrated probabilities from the profile, which a persona swap does not change."""
    return estimate_conditional(panel, cell, panel.get_first_answers(panel.profile[0]))[
        cell.respondent_indices
    ]


def predict_group_mode(panel, cell, people):
    return encode_one_hot(cell, predict_from_profile(panel, cell, people).argmax(axis=1))


def predict_from_events(panel, cell, people):
    """Return calibrated probabilities from two of the respondent's events."""
    first, second = (panel.get_answers_by_wave(name)[:, cell.wave] + 1 for name in panel.events[:2])
    return estimate_conditional(panel, cell, first + second)[people]


def estimate_conditional(panel, cell, strata):
    answers = panel.get_answers_by_wave(cell.question.name)[:, cell.wave]
    counts = np.full((strata.max() + 1, len(cell.question.options)), 0.5)
    np.add.at(counts, (strata[answers >= 0], answers[answers >= 0]), 1)
    return (counts / counts.sum(axis=1, keepdims=True))[strata]
