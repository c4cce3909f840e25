"""`export --format sqlite` holds the same data as the other tables."""

import sqlite3
from contextlib import closing

import pandas as pd
import pytest

from lifemem_local import Study


def query_database(path, sql):
    with closing(sqlite3.connect(path)) as connection:
        return pd.read_sql(sql, connection)


def test_database_matches_the_events_answers_and_polls(study, run):
    questions = pd.DataFrame({"variable": ["q"], "question": "Happy?", "values": "1=Yes|0=No"})
    with Study.open(run) as agents:
        poll = agents.poll(questions, method="profile")
        [path] = agents.export("sqlite")
    assert query_database(path, "PRAGMA foreign_key_check").empty
    events = query_database(path, "SELECT * FROM events")
    assert events.to_numpy().tolist() == Study(study).events().to_numpy().tolist()
    answers = query_database(path, "SELECT * FROM answers")
    assert answers.pop("simulated").eq(1).all()
    assert answers.equals(pd.read_csv(run / "answers.csv", dtype=str))
    people = query_database(path, "SELECT * FROM people")
    assert (len(people), people["evaluated"].sum()) == (30, 4)
    shares = query_database(
        path,
        "SELECT label, sum(weight * probability) / sum(weight) AS share FROM poll_answers "
        "JOIN poll_options USING (poll, question, code) GROUP BY code ORDER BY position",
    )
    assert list(shares["label"]) == ["Yes", "No"]
    assert list(shares["share"]) == pytest.approx(list(poll.shares()["share"]))


def test_custom_agents_are_exported_and_forget_deletes_the_database(tmp_path):
    with Study.open(tmp_path / "agents") as agents:
        agents.new("007", "A nurse'); --")
        agents.remember("007", "You moved.")
        [path] = agents.export("sqlite")
        rows = query_database(
            path, "SELECT respondent, custom_profile, statement FROM people NATURAL JOIN events"
        )
        assert rows.to_numpy().tolist() == [["007", "A nurse'); --", "You moved."]]
        agents.forget("007")
    assert not path.exists()
