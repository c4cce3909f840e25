"""The database schema, as named migrations. Append new ones, and never change a released one."""

import apsw

from lifemem_local.core.errors import UserError

APPLICATION_ID = 0x4C4D454D  # "LMEM"

MIGRATIONS = {
    "panel, notes, embeddings and derived work": """
        CREATE TABLE facts (name TEXT PRIMARY KEY, json TEXT NOT NULL);
        CREATE TABLE columns (name TEXT PRIMARY KEY, dtype TEXT NOT NULL, cells BLOB NOT NULL);
        CREATE TABLE questions (
            name TEXT PRIMARY KEY, label TEXT NOT NULL, text TEXT NOT NULL, kind TEXT NOT NULL,
            declared INTEGER NOT NULL, options TEXT NOT NULL,
            dtype TEXT NOT NULL, answers BLOB NOT NULL
        );
        CREATE TABLE typed_profiles (person TEXT PRIMARY KEY, text TEXT NOT NULL);
        CREATE TABLE notes (
            id INTEGER PRIMARY KEY, person TEXT NOT NULL, wave TEXT NOT NULL, text TEXT NOT NULL,
            trained INTEGER NOT NULL, UNIQUE (person, wave, text)
        );
        CREATE TABLE texts (id INTEGER PRIMARY KEY, text TEXT NOT NULL UNIQUE);
        CREATE TABLE embeddings (
            encoder TEXT NOT NULL, text INTEGER NOT NULL REFERENCES texts ON DELETE CASCADE,
            vector BLOB NOT NULL, PRIMARY KEY (text, encoder)
        );
        CREATE TABLE derived (
            key TEXT PRIMARY KEY, kind TEXT NOT NULL, from_everyone INTEGER NOT NULL,
            arrays BLOB NOT NULL
        );
        CREATE TABLE derived_from (
            key TEXT NOT NULL REFERENCES derived ON DELETE CASCADE, person TEXT NOT NULL,
            PRIMARY KEY (key, person)
        ) WITHOUT ROWID;
        CREATE TABLE polls (name TEXT PRIMARY KEY, definition TEXT NOT NULL);
        CREATE TABLE poll_answers (
            poll TEXT NOT NULL REFERENCES polls ON DELETE CASCADE, person TEXT NOT NULL,
            answers TEXT NOT NULL, PRIMARY KEY (poll, person)
        );
        CREATE TABLE forgotten (salted_hash TEXT PRIMARY KEY);
    """,
}
FORMAT_VERSION = len(MIGRATIONS)


def migrate(connection: apsw.Connection) -> None:
    version = connection.pragma("user_version")
    has_tables = connection.execute("SELECT count(*) FROM sqlite_schema").get
    if has_tables and connection.pragma("application_id") != APPLICATION_ID:
        raise UserError(f"{connection.filename} belongs to another program. Use another directory.")
    if version > FORMAT_VERSION:
        raise UserError(
            f"{connection.filename} has format {version}, and this lifemem reads up to "
            f"{FORMAT_VERSION}. Upgrade lifemem-local to open it."
        )
    for number, script in enumerate(MIGRATIONS.values(), start=1):
        if number > version:
            with connection:
                connection.execute(script)
                connection.pragma("application_id", APPLICATION_ID)
                connection.pragma("user_version", number)
