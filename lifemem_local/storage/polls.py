"""Stores polls by name: one JSON definition, and one JSON record for each respondent."""

from collections.abc import Mapping
from typing import Any

from lifemem_local.storage.codec import parse_json, serialize_json
from lifemem_local.storage.database import Store

Record = Mapping[str, Any]


def list_poll_names(store: Store) -> list[str]:
    return [name for (name,) in store.connection.execute("SELECT name FROM polls ORDER BY rowid")]


def save_poll_records(
    store: Store, name: str, definition: Record, answers: Mapping[str, Record]
) -> bool:
    """Save a poll unless `name` is taken. Return whether the poll stored under `name` equals it."""
    with store.transaction() as connection:
        if name in list_poll_names(store):
            return serialize_json(load_poll_records(store, name)) == serialize_json(
                [definition, answers]
            )
        connection.execute("INSERT INTO polls VALUES (?, ?)", (name, serialize_json(definition)))
        connection.executemany(
            "INSERT INTO poll_answers VALUES (?, ?, ?)",
            [(name, respondent, serialize_json(record)) for respondent, record in answers.items()],
        )
    return True


def load_poll_records(store: Store, name: str) -> tuple[Record, dict[str, Record]]:
    """Return the poll's definition, and its answers by respondent id."""
    definition = store.connection.execute("SELECT definition FROM polls WHERE name = ?", [name]).get
    rows = store.connection.execute(
        "SELECT person, answers FROM poll_answers WHERE poll = ? ORDER BY rowid", [name]
    )
    return parse_json(definition), {respondent: parse_json(record) for respondent, record in rows}
