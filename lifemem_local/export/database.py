"""Builds the tidy tables of `export --format sqlite`."""

from collections.abc import Iterable, Iterator
from itertools import chain
from pathlib import Path

import numpy as np
import pandas as pd

from lifemem_local.agents.poll_result import Poll
from lifemem_local.agents.session import AgentSession
from lifemem_local.core.types import NO_ANSWER, Panel, Question
from lifemem_local.evaluation.scores import Scores
from lifemem_local.pipeline.outputs import build_result_tables
from lifemem_local.storage.exported_database import Row, write_exported_database
from lifemem_local.storage.panels import load_custom_events
from lifemem_local.survey.event_files import build_events_frame
from lifemem_local.text.statements import build_custom_event

DATABASE_NAME = "lifemem.sqlite"


def export_database(
    session: AgentSession, scores: Scores | None, polls: Iterable[Poll], path: Path
) -> Path:
    """Write `polls` and the custom agents to `path`, and the survey and its run if `scores`."""
    polls = list(polls)
    custom_events = [
        (event.respondent_id, event.wave, None, None, build_custom_event(event.text, 0).statement)
        for event in load_custom_events(session.store)
    ]
    rows: dict[str, Iterable[Row]] = {
        "people": [(name, "custom", 0, text) for name, text in session.custom_profiles.items()],
        "events": custom_events,
        "polls": [(poll.name, poll.method, poll.wave) for poll in polls],
        "poll_options": [
            (poll.name, question.name, question.text, *option)
            for poll in polls
            for question in poll.questions
            for option in _list_options(question)
        ],
        "poll_answers": chain.from_iterable(map(_iterate_poll_answers, polls)),
    }
    if scores is not None:
        for name, survey_rows in _build_survey_rows(scores).items():
            rows[name] = chain(survey_rows, rows.get(name, ()))
    write_exported_database(path, rows)
    return path


def _build_survey_rows(scores: Scores) -> dict[str, Iterable[Row]]:
    panel, tables = scores.results.panel, build_result_tables(scores)
    evaluated_ids = set(tables["answers"]["respondent"])
    roles = dict.fromkeys(panel.groups, "group") | dict.fromkeys(panel.events, "event")
    roles |= dict.fromkeys(panel.profile, "profile") | dict.fromkeys(panel.targets, "target")
    questions = [panel.questions[name] for name in panel.answers]
    rows: dict[str, Iterable[Row]] = {
        "people": [(id_, "survey", id_ in evaluated_ids, None) for id_ in panel.respondent_ids],
        "waves": [(wave, position) for position, wave in enumerate(panel.waves, start=1)],
        "questions": [(q.name, q.label, q.text, q.kind, roles.get(q.name)) for q in questions],
        "options": [(q.name, *option) for q in questions for option in _list_options(q)],
        "profiles": _iterate_profiles(panel),
        "events": _iterate_frame(build_events_frame(panel)),
    }
    for name in ("answers", "probabilities", "metrics"):
        rows[name] = _iterate_frame(tables[name])
    return rows


def _list_options(question: Question) -> list[Row]:
    options = enumerate(question.options, start=1)
    return [(option.code, option.label, position) for position, option in options]


def _iterate_profiles(panel: Panel) -> Iterator[Row]:
    """Yield each respondent's first answer to each profile and group variable."""
    for name in dict.fromkeys(panel.profile + panel.groups):
        options, answers = panel.questions[name].options, panel.get_first_answers(name)
        for index in np.flatnonzero(answers != NO_ANSWER):
            option = options[answers[index]]
            yield panel.respondent_ids[index], name, option.code, option.label


def _iterate_poll_answers(poll: Poll) -> Iterator[Row]:
    for item in poll.items:
        question, columns = item.question, (poll.weights, item.sampled, item.probabilities)
        for respondent, weight, sampled_index, probabilities in zip(
            poll.respondent_ids, *(column.tolist() for column in columns), strict=True
        ):
            for index, option in enumerate(question.options):
                values = option.code, probabilities[index], index == sampled_index, weight
                yield poll.name, respondent, question.name, *values


def _iterate_frame(frame: pd.DataFrame) -> Iterator[Row]:
    """A missing value is NaN, which SQLite stores as NULL."""
    return frame.itertuples(index=False, name=None)
