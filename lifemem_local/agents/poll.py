"""`poll`: puts new questions to many agents, and corrects their answers with a pilot."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import pandas as pd

from lifemem_local.agents.caveats import build_event_caveats, build_question_caveats
from lifemem_local.agents.error_models import (
    build_error_models,
    describe_error_model,
    measure_target_error,
)
from lifemem_local.agents.intervals import ErrorModel
from lifemem_local.agents.pilot import build_pilot_template, read_pilot
from lifemem_local.agents.pilot_model import rake_probabilities, update_probabilities
from lifemem_local.agents.poll_result import Poll, PollItem, get_option_order
from lifemem_local.agents.poll_storage import save_poll, slugify
from lifemem_local.agents.population import Population, get_population, match_variable
from lifemem_local.agents.questions import add_hypothetical_events, resolve_question, validate_text
from lifemem_local.agents.session import AgentSession
from lifemem_local.core.errors import UserError
from lifemem_local.core.types import NO_ANSWER, Floats, Ints, Question
from lifemem_local.masking import MaskedPanel
from lifemem_local.methods.base import Method, Predictor
from lifemem_local.pipeline.predict import sample_answers
from lifemem_local.storage.run_directory import lock_run_directory
from lifemem_local.storage.runs import load_results
from lifemem_local.survey.poll_file import PollQuestion

DRIVER_SAMPLE_SIZE = 20  # Respondents whose supporting events are summed.
MAX_DRIVER_COUNT = 5


@dataclass(frozen=True, eq=False)
class Audience:
    """The agents that a poll asks. Each custom agent has a masked panel of its own."""

    method: Method
    wave: str
    parts: list[tuple[MaskedPanel, Ints]]
    population: Population | None  # None for custom agents.
    where: Sequence[str]
    events: Sequence[str]

    @property
    def ids(self) -> tuple[str, ...]:
        return tuple(part.panel.respondent_ids[i] for part, indices in self.parts for i in indices)


def select_audience(
    session: AgentSession,
    wave: str | None,
    method_name: str | None,
    where: Sequence[str] = (),
    events: Sequence[str] = (),
) -> Audience:
    """Select the survey's respondents or, where there is no survey, the custom agents."""
    events, population = [validate_text(event, "event") for event in events], None
    if session.has_survey or not session.custom_profiles:
        masked_panel, method = session.get_survey_panel(wave), session.select_method(method_name)
        panel = masked_panel.panel
        wave = panel.waves[-1]
        population = get_population(session.run.panel, wave)
        ids = [panel.respondent_ids[index] for index in masked_panel.evaluated_indices]
        if method.polls_everyone:
            ids = list(filter(panel.index_by_id.__contains__, population.list_present()))
        if not ids:
            raise UserError(f"{session.run_directory} has no agents. Run `lifemem run` or `new`.")
        selections = [(masked_panel, population.filter_respondents(ids, where))]
    elif where:
        raise UserError("--where selects by survey variables, and custom agents have none.")
    else:
        method = session.select_method(method_name)
        selections = [
            (session.get_agent_panel(id_, wave)[0], [id_]) for id_ in session.custom_profiles
        ]
    parts = [
        (add_hypothetical_events(part, ids, events, method), part.panel.get_indices(ids))
        for part, ids in selections
    ]
    return Audience(method, wave or "last", parts, population, where, events)


def draw_pilot(
    session: AgentSession, audience: Audience, entries: Sequence[PollQuestion], size: int
) -> pd.DataFrame:
    _check_pilot_is_possible(audience)
    questions = [entry.question for entry in entries]
    return build_pilot_template(audience.ids, questions, size, session.runtime.settings.design.seed)


def poll_agents(
    session: AgentSession,
    audience: Audience,
    entries: Sequence[PollQuestion],
    name: str,
    by: str | None = None,
    pilot: Path | pd.DataFrame | None = None,
) -> Poll:
    ids, population, method = audience.ids, audience.population, audience.method
    questions = {entry.question.name: entry.question for entry in entries}
    by = by and match_variable(by, population.panel.questions if population else ())
    weights: Floats = np.ones(len(ids))
    groups = {}
    if population:
        weights = population.get_weights(ids)
        variables = filter(None, [*population.panel.groups, by])
        groups = {variable: population.get_labels(variable, ids) for variable in variables}
    caveats = {"": _build_poll_caveats(session, audience)}
    pilot_answers: dict[str, Ints] = {}
    if pilot is not None:
        _check_pilot_is_possible(audience)
        encoding = session.runtime.settings.data.encoding
        pilot_answers, unused_count = read_pilot(
            pilot, ids, list(questions.values()), session.store, encoding
        )
        caveats[""].append("The pilot's intervals hold only if its members were drawn at random.")
        if unused_count:
            caveats[""].append(f"Pilot rows left out, as this poll omits them: {unused_count}.")

    with lock_run_directory(session.run_directory):
        masked_panel, indices = audience.parts[0]
        resolved = [resolve_question(question, masked_panel) for question in questions.values()]
        predictions = []
        for part in audience.parts:
            predictor = session.get_predictor(method, *part)
            predictions.append(predictor.predict_probabilities(*part, resolved))
        error_models = _build_error_models(session, audience, predictor, resolved)
        expectations = build_question_caveats(session, audience.parts, resolved, method)
        items, seed = [], session.runtime.settings.design.seed
        for index, entry in enumerate(entries):
            question, error_model = entry.question, error_models[index]
            probabilities: Floats = np.vstack(
                [part[index].probabilities for part in predictions]
            ).astype(np.float64)
            answers = pilot_answers.get(question.name, np.full(len(ids), NO_ANSWER))
            if question.name in pilot_answers:
                visible = Population(masked_panel.panel, masked_panel.wave)
                covariates = visible.encode_covariates(error_model.relevance, ids)
                probabilities = update_probabilities(
                    question, probabilities, answers, covariates, error_model
                )
                caveats[question.name] = []
            else:
                caveats[question.name] = (
                    describe_error_model(error_model, question) + expectations[index]
                )
                if pilot is not None:
                    caveats[question.name].append("The pilot has no answers to this question.")
            if entry.shares is not None:
                probabilities = rake_probabilities(probabilities, weights, np.array(entry.shares))
                error_model = replace(error_model, has_known_shares=True)
                caveats[question.name].append(
                    "Its overall shares were calibrated to those that you gave."
                )
            # Two wordings share each respondent's random draw, so only the wording differs.
            original = questions[entry.variant_of or question.name]
            order = get_option_order(question, original)
            sampled = order[
                sample_answers(
                    probabilities[:, order], ids, seed, method.name, audience.wave, original.name
                )
            ]
            drivers = (
                _sum_supporting_events(predictor, masked_panel, indices, resolved[index])
                if population
                else {}
            )
            items.append(
                PollItem(
                    question,
                    entry.variant_of,
                    probabilities,
                    sampled,
                    answers,
                    error_model,
                    drivers,
                )
            )
        poll = Poll(
            slugify(name),
            method.name,
            audience.wave,
            session.compute_run_hash(method.name),
            tuple(items),
            caveats,
            ids,
            weights,
            groups,
            population,
            by,
            audience.where,
            audience.events,
        )
        return save_poll(session.store, poll)


def _check_pilot_is_possible(audience: Audience) -> None:
    if audience.population is None:
        raise UserError("A pilot holds real people's answers, and this directory has no survey.")
    if audience.events:
        raise UserError(
            "A pilot's members have not lived the --event. Put it in the question's wording."
        )


def _build_poll_caveats(session: AgentSession, audience: Audience) -> list[str]:
    caveats = [
        text for part in audience.parts for text in build_event_caveats(*part, audience.method)
    ]
    if audience.population and session.custom_profiles:
        caveats.append("Custom agents are not in the survey's sample. Use `lifemem ask`.")
    return list(dict.fromkeys(caveats))


def _build_error_models(
    session: AgentSession, audience: Audience, predictor: Predictor, questions: Sequence[Question]
) -> list[ErrorModel]:
    masked_panel, _ = audience.parts[0]
    models = build_error_models(predictor, masked_panel, questions, session.runtime)
    if audience.events:  # No real answers under a supposed event exist to measure an error on.
        return [ErrorModel(relevance=model.relevance) for model in models]
    is_visible = [question.name in masked_panel.visible_variables for question in questions]
    results = load_results(session.store, session.run) if any(is_visible) else None
    return [
        measure_target_error(model, results, audience.method.name) if results and visible else model
        for model, visible in zip(models, is_visible, strict=True)
    ]


def _sum_supporting_events(
    predictor: Predictor, masked_panel: MaskedPanel, indices: Ints, question: Question
) -> dict[str, float]:
    """Return the top variables' proportions of the supporting events' scores, over a sample."""
    sample = indices[masked_panel.panel.respondent_hashes[indices].argsort()[:DRIVER_SAMPLE_SIZE]]
    scores: Counter[str] = Counter()
    for index in sample:
        for retrieved in predictor.get_supporting_events(masked_panel, int(index), question):
            if retrieved.event.question and retrieved.score > 0:
                scores[retrieved.event.question.name] += float(retrieved.score)  # type: ignore[assignment]
    return {name: score / scores.total() for name, score in scores.most_common(MAX_DRIVER_COUNT)}
