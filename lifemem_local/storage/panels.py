"""Stores the survey panel, as an integer column per question, and custom agents and events."""

from collections.abc import Iterable
from typing import Any

import numpy as np

from lifemem_local.core.types import CustomEvent, Option, Panel, Question
from lifemem_local.storage.codec import parse_json, serialize_column, serialize_json
from lifemem_local.storage.database import Store

# Stored names, which are part of the format, and the `Panel` fields that they hold.
_LIST_FIELDS = {"people": "respondent_ids"} | {
    name: name for name in ("waves", "profile", "events", "targets", "groups")
}
_COLUMN_FIELDS = {
    "row_person": "row_respondent",
    "row_wave": "row_wave",
    "row_weight": "row_weight",
}


def load_custom_profiles(store: Store) -> dict[str, str]:
    return dict(store.connection.execute("SELECT person, text FROM typed_profiles ORDER BY rowid"))


def add_custom_profile(store: Store, name: str, profile: str) -> None:
    store.connection.execute("INSERT INTO typed_profiles VALUES (?, ?)", (name, profile))


def load_custom_events(store: Store) -> tuple[CustomEvent, ...]:
    rows = store.connection.execute("SELECT person, wave, text, trained FROM notes ORDER BY id")
    return tuple(CustomEvent(id_, wave, text, bool(trained)) for id_, wave, text, trained in rows)


def save_custom_events(store: Store, events: Iterable[CustomEvent]) -> None:
    """Add `events`, ignoring duplicates. A stored event never changes back to untrained."""
    with store.connection as connection:
        connection.executemany(
            "INSERT INTO notes (person, wave, text, trained) VALUES (?, ?, ?, ?) "
            "ON CONFLICT DO UPDATE SET trained = max(trained, excluded.trained)",
            [(event.respondent_id, event.wave, event.text, event.trained) for event in events],
        )


def delete_custom_events(store: Store, events: Iterable[CustomEvent]) -> None:
    with store.connection as connection:
        connection.executemany(
            "DELETE FROM notes WHERE person = ? AND wave = ? AND text = ?",
            [(event.respondent_id, event.wave, event.text) for event in events],
        )


def save_panel(store: Store, panel: Panel) -> None:
    with store.connection as connection:
        connection.execute("DELETE FROM columns; DELETE FROM questions")
        lists = {key: getattr(panel, field) for key, field in _LIST_FIELDS.items()}
        store.set_metadata("panel", lists)
        for key, field in _COLUMN_FIELDS.items():
            if (column := getattr(panel, field)) is not None:
                row = key, *serialize_column(column)
                connection.execute("INSERT INTO columns VALUES (?, ?, ?)", row)
        for name, question in panel.questions.items():
            options = [list(option.to_record().values()) for option in question.options]
            connection.execute(
                "INSERT INTO questions VALUES (?, ?, ?, ?, ?, ?, ?, ?)",
                (
                    *(name, question.label, question.text, question.kind, question.declared),
                    *(serialize_json(options), *serialize_column(panel.answers[name])),
                ),
            )


def load_panel(store: Store) -> Panel:
    with store.connection as connection:
        lists = store.get_metadata("panel")
        fields: dict[str, Any] = {field: tuple(lists[key]) for key, field in _LIST_FIELDS.items()}
        for key, dtype, cells in connection.execute("SELECT * FROM columns"):
            fields[_COLUMN_FIELDS[key]] = np.frombuffer(cells, dtype)
        questions, answers = {}, {}
        for row in connection.execute("SELECT * FROM questions ORDER BY rowid"):
            name, label, text, kind, declared, options_json, dtype, cells = row
            options = tuple(Option(*values) for values in parse_json(options_json))
            questions[name] = Question(name, label, text, kind, options, bool(declared))
            answers[name] = np.frombuffer(cells, dtype)
    return Panel(questions=questions, answers=answers, **fields)
