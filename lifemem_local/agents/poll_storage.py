"""Converts a `Poll` to and from its database records, and writes its CSV file and page."""

import os
import re
from dataclasses import asdict, replace
from itertools import count

import numpy as np

from lifemem_local.agents.intervals import ErrorModel
from lifemem_local.agents.poll_page import render_poll_page
from lifemem_local.agents.poll_result import Poll, PollItem
from lifemem_local.agents.population import get_population
from lifemem_local.core.errors import UserError, format_suggestion
from lifemem_local.core.types import NO_ANSWER, Question
from lifemem_local.storage.database import Store
from lifemem_local.storage.output_files import stage_output_files
from lifemem_local.storage.panels import load_custom_profiles, load_panel
from lifemem_local.storage.polls import list_poll_names, load_poll_records, save_poll_records
from lifemem_local.storage.runs import has_run
from lifemem_local.survey.csv_writer import write_csv

FILE_SUFFIXES = (".csv", ".html")


def slugify(text: str) -> str:
    """Return a file name for `text` that is valid on every system."""
    return re.sub(r"[^\w-]+", "-", text.casefold()).strip("-")[:60] or "poll"


def save_poll(store: Store, poll: Poll) -> Poll:
    """Save `poll`, with a number after its name if another poll or a user's file has that name."""
    definition = {
        "method": poll.method,
        "wave": poll.wave,
        "made_from": poll.source_run_hash,
        "questions": [question.to_record() for question in poll.questions],
        "variant_of": {i.question.name: i.variant_of for i in poll.items if i.variant_of},
        "caveats": poll.caveats,
        "groups": list(poll.groups),
        "error_models": [asdict(item.error_model) for item in poll.items],
        "drivers": [item.drivers for item in poll.items],
        "where": poll.where,
        "events": poll.events,
    }
    answers = {
        respondent: {
            "weight": float(poll.weights[row]),
            "groups": [labels[row] for labels in poll.groups.values()],
            "probabilities": [item.probabilities[row].tolist() for item in poll.items],
            "sampled": [int(item.sampled[row]) for item in poll.items],
            "real": [int(item.pilot_answers[row]) for item in poll.items],
        }
        for row, respondent in enumerate(poll.respondent_ids)
    }
    for number in count(1):
        name = poll.name if number == 1 else f"{poll.name}-{number}"
        has_file = len(_list_missing_suffixes(store, name)) < len(FILE_SUFFIXES)
        is_user_file = has_file and name not in list_poll_names(store)
        if not is_user_file and save_poll_records(store, name, definition, answers):
            break
    poll = replace(poll, name=name)
    _write_poll_files(store, poll)
    return poll


def load_poll(store: Store, name: str) -> Poll:
    stored_names = list_poll_names(store)
    slug = name if name in stored_names else slugify(name)  # A number may exceed the slug's length.
    if slug not in stored_names:
        raise UserError(
            f'{store.path.parent} has no poll "{name}".{format_suggestion(slug, stored_names)} '
            + (f"It has {', '.join(stored_names)}." if stored_names else "Run `lifemem poll`.")
        )
    definition, answers = load_poll_records(store, slug)
    items, rows, question_count = [], answers.values(), len(definition["questions"])
    # A poll stored by 0.1.0 has no pilot, error models, drivers, filters or events.
    for index, question in enumerate(map(Question.from_record, definition["questions"])):
        probabilities = [row["probabilities"][index] for row in rows]
        items.append(
            PollItem(
                question,
                definition["variant_of"].get(question.name),
                np.reshape(probabilities, (-1, len(question.options))),
                np.array([row["sampled"][index] for row in rows], dtype=np.int64),
                np.array(
                    [row["real"][index] if "real" in row else NO_ANSWER for row in rows],
                    dtype=np.int64,
                ),
                ErrorModel(**definition.get("error_models", [{}] * question_count)[index]),
                definition.get("drivers", [{}] * question_count)[index],
            )
        )
    has_survey = has_run(store) and not answers.keys() & load_custom_profiles(store).keys()
    return Poll(
        slug,
        definition["method"],
        definition["wave"],
        definition["made_from"],
        tuple(items),
        definition["caveats"],
        tuple(answers),
        weights=np.array([row["weight"] for row in rows]),
        groups={
            group: [row["groups"][index] for row in rows]
            for index, group in enumerate(definition["groups"])
        },
        population=get_population(load_panel(store), definition["wave"]) if has_survey else None,
        where=definition.get("where", ()),
        events=definition.get("events", ()),
    )


def restore_poll_files(store: Store) -> None:
    """Write each stored poll's CSV file and page, unless they exist."""
    for name in list_poll_names(store):
        if _list_missing_suffixes(store, name):
            _write_poll_files(store, load_poll(store, name))


def _list_missing_suffixes(store: Store, name: str) -> list[str]:
    directory = store.path.parent / "polls"
    return [suffix for suffix in FILE_SUFFIXES if not os.path.lexists(directory / (name + suffix))]


def _write_poll_files(store: Store, poll: Poll) -> None:
    suffixes = _list_missing_suffixes(store, poll.name)
    with stage_output_files(store) as staging_directory:
        directory = staging_directory / "polls"
        directory.mkdir()
        if ".csv" in suffixes:
            write_csv(poll.answers(), directory / f"{poll.name}.csv")
        if ".html" in suffixes:
            (directory / f"{poll.name}.html").write_text(render_poll_page(poll), encoding="utf-8")
