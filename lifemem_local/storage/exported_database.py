"""The schema of `export --format sqlite`, a database for users to query. It is never read back."""

from collections.abc import Iterable, Mapping
from contextlib import closing
from pathlib import Path
from typing import Any

import apsw

from lifemem_local.core.files import write_atomically

type Row = tuple[Any, ...]

# SQLite keeps the comments inside each statement, so `.schema` and Datasette show them.
SCHEMA = """
CREATE TABLE people (
    respondent TEXT PRIMARY KEY,
    source TEXT NOT NULL,  -- 'survey', or 'custom' for an agent from `lifemem new`
    evaluated INTEGER NOT NULL,  -- 1 if the respondent has rows in answers
    custom_profile TEXT
);
CREATE TABLE waves (wave TEXT PRIMARY KEY, position INTEGER NOT NULL);
CREATE TABLE questions (question TEXT PRIMARY KEY, label TEXT, text TEXT, type TEXT, role TEXT);
CREATE TABLE options (
    question TEXT REFERENCES questions, code TEXT, label TEXT, position INTEGER,
    PRIMARY KEY (question, code)
);
CREATE TABLE profiles (
    -- Real data: the first recorded answer to each profile or group variable
    respondent TEXT REFERENCES people, question TEXT REFERENCES questions, code TEXT, label TEXT,
    PRIMARY KEY (respondent, question)
);
CREATE TABLE events (
    -- Real data. question and code are NULL for an event from `lifemem remember`
    respondent TEXT, wave TEXT, question TEXT REFERENCES questions, code TEXT, statement TEXT
);
CREATE TABLE answers (
    -- human is the real answer's code; greedy and sampled are simulated
    method TEXT, respondent TEXT REFERENCES people, wave TEXT REFERENCES waves,
    question TEXT REFERENCES questions, human TEXT, greedy TEXT, sampled TEXT,
    simulated INTEGER AS (1)
);
CREATE TABLE probabilities (
    method TEXT, respondent TEXT REFERENCES people, wave TEXT REFERENCES waves,
    question TEXT REFERENCES questions, code TEXT, probability REAL, simulated INTEGER AS (1)
);
CREATE TABLE metrics (method TEXT, decoding TEXT, metric TEXT, value REAL, low REAL, high REAL);
CREATE TABLE polls (poll TEXT PRIMARY KEY, method TEXT, wave TEXT);
CREATE TABLE poll_options (
    poll TEXT REFERENCES polls, question TEXT, text TEXT, code TEXT, label TEXT, position INTEGER,
    PRIMARY KEY (poll, question, code)
);
CREATE TABLE poll_answers (
    -- One row for each option. sampled is 1 for the answer that was drawn
    poll TEXT REFERENCES polls, respondent TEXT, question TEXT, code TEXT,
    probability REAL, sampled INTEGER, weight REAL, simulated INTEGER AS (1)
);
"""
INDEXED_TABLES = ("events", "answers", "probabilities", "poll_answers")


def write_exported_database(path: Path, rows_by_table: Mapping[str, Iterable[Row]]) -> None:
    """Create the tables of SCHEMA at `path`. A table missing from `rows_by_table` is empty."""
    with (
        write_atomically(path) as temporary_path,
        closing(apsw.Connection(str(temporary_path))) as connection,
    ):
        connection.pragma("journal_mode", "memory")
        connection.pragma("temp_store", "memory")  # Sorting must not spill to a shared directory.
        with connection:
            connection.execute(SCHEMA)
            for table, rows in rows_by_table.items():
                columns = connection.execute(f"PRAGMA table_info({table})").fetchall()
                placeholders = ", ".join("?" * len(columns))
                connection.executemany(f"INSERT INTO {table} VALUES ({placeholders})", rows)
            for table in INDEXED_TABLES:
                connection.execute(f"CREATE INDEX {table}_respondent ON {table} (respondent)")
