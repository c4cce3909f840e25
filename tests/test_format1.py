"""A run directory of the released format 1, used only through the documented interface."""

import json
import logging
import shutil
from pathlib import Path

import pandas as pd
import pytest

from lifemem_local import Study, UserError

FIXTURE = Path(__file__).parent / "data" / "format1"
EXPECTED = json.loads((FIXTURE / "expected.json").read_text())
RELEASED_RUN = FIXTURE / "project" / "run"
PAPER_METHODS = ["profile", "event-rag", "random-event", "multilingual", "lifemem"]


@pytest.fixture
def run_directory(tmp_path):
    """A copy at a new path, so that the stored model paths no longer exist."""
    return shutil.copytree(FIXTURE / "project", tmp_path / "moved") / "run"


def list_adapters(run_directory):
    return {path.name: path.stat().st_mtime_ns for path in run_directory.glob("adapters/*")}


def assert_same_table(name, run_directory, methods=None):
    actual, expected = (pd.read_csv(path / name) for path in (run_directory, RELEASED_RUN))
    if methods:
        actual, expected = (t[t["method"].isin(methods)] for t in (actual, expected))
        assert set(actual["method"]) == set(methods)
    pd.testing.assert_frame_equal(
        actual.reset_index(drop=True), expected.reset_index(drop=True), atol=1e-9
    )


def test_report_rebuilds_the_same_tables(run_directory):
    names = ["answers.csv", "probabilities.csv"]
    for name in [*names, "metrics.csv"]:
        (run_directory / name).unlink()
    with Study.open(run_directory) as study:
        study.report()
    for name in names:
        assert_same_table(name, run_directory)
    keys = ["method", "decoding", "metric"]
    actual, expected = (
        pd.read_csv(path / "metrics.csv").fillna({"decoding": ""}).set_index(keys)
        for path in (run_directory, RELEASED_RUN)
    )
    pd.testing.assert_frame_equal(actual.loc[expected.index, expected.columns], expected)


def test_stored_poll_has_the_same_answers(run_directory):
    expected = pd.read_csv(RELEASED_RUN / "polls" / "questions.csv")
    with Study.open(run_directory) as study:
        poll = study.stored_poll("questions")
    assert list(poll.answers()["respondent"]) == list(expected["respondent"])
    assert list(poll.answers()["coast_p1"]) == pytest.approx(list(expected["coast_p1"]))
    assert poll.shares()["share"].iloc[0] == pytest.approx(expected["coast_p1"].mean())


def test_ask_gives_the_same_answers_without_training(run_directory):
    adapters = list_adapters(run_directory)
    with Study.open(run_directory) as study:
        for case in EXPECTED["answers"]:
            reply = study.ask(
                case["respondent"], case["question"], ["Yes", "No"], method=case["method"]
            )
            assert reply.probabilities == pytest.approx(case["probabilities"], abs=2e-3)
            assert [memory.statement for memory in reply.memories] == case["memories"]
        assert sorted(study.train()) == ["nurse", "p07"]
    assert list_adapters(run_directory) == adapters


def test_rerun_reuses_all_work(run_directory, caplog):
    adapters = list_adapters(run_directory)
    with Study(run_directory.parent / "study.toml") as study, caplog.at_level(logging.WARNING):
        study.run(run_directory, methods=PAPER_METHODS)
    assert "From scratch" not in caplog.text  # The estimate that precedes any new prediction.
    assert list_adapters(run_directory) == adapters
    for name in ("answers.csv", "probabilities.csv"):
        assert_same_table(name, run_directory, [*PAPER_METHODS, "uniform"])


def test_forgotten_respondent_stays_forgotten_and_another_can_be_forgotten(run_directory):
    respondent = pd.read_csv(run_directory / "answers.csv")["respondent"][0]
    with Study.open(run_directory) as study:
        with pytest.raises(UserError, match=EXPECTED["forgotten"]):
            study.ask(EXPECTED["forgotten"], "Do you swim?", ["Yes", "No"])
        study.forget(respondent)
        reply = study.ask("p07", "Do you swim?", ["Yes", "No"], method="lifemem-plus")
    assert sum(reply.probabilities.values()) == pytest.approx(1)
    tables = list(run_directory.rglob("*.csv"))
    assert tables
    assert [path for path in tables if respondent in path.read_text()] == []
