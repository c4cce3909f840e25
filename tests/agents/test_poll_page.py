"""The page of a poll shows the poll's own estimates, and no figure about a few respondents."""

import re
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from playwright.sync_api import sync_playwright

from lifemem_local.agents.intervals import ErrorModel
from lifemem_local.agents.poll_page import render_poll_page
from lifemem_local.agents.poll_result import Poll, PollItem
from lifemem_local.agents.population import Population
from lifemem_local.core.types import NO_ANSWER
from lifemem_local.report.disclosure import suppress_small_cells
from tests.evaluation.synthetic import generate_panel, make_question
from tests.report.conftest import MARKUP_LABELS
from tests.report.test_browser import CHROMIUM

pytestmark = pytest.mark.filterwarnings("error")


def make_poll(size=400, pilot_answers=(), labels=("Yes", "No", "Unsure"), certainty=0.6):
    panel = generate_panel(size, waves=1)
    population = Population(panel, 0)
    favourites = panel.get_first_answers("sex")
    probabilities = np.full((size, len(labels)), (1 - certainty) / (len(labels) - 1))
    probabilities[np.arange(size), favourites] = certainty
    answers = np.full(size, NO_ANSWER)
    answers[: len(pilot_answers)] = pilot_answers
    question, model = make_question("tax", labels, "nominal"), ErrorModel(0.5, 0.3, 0.1)
    drivers = {"event_0": 0.7, "event_1": 0.2}
    item = PollItem(question, None, probabilities, favourites, answers, model, drivers)
    groups = {name: population.get_labels(name, panel.respondent_ids) for name in panel.groups}
    fields = (item,), {}, panel.respondent_ids, np.ones(size), groups, population
    return Poll("tax", "lifemem-plus", "2000", "", *fields)


def read_tables(poll):
    """Return the text of each row of each table body."""
    bodies = re.findall(r"<tbody>(.*?)</tbody>", render_poll_page(poll), re.S)
    rows = (re.findall(r"<tr.*?</tr>", body, re.S) for body in bodies)
    return [[" ".join(re.sub(r"<[^>]*>", " ", row).split()) for row in table] for table in rows]


def format_estimate(*values, unit="%"):
    value, low, high = (f"{100 * value:z.0f}".replace("-", "−") for value in values)
    return f"{value}{unit} ({low} to {high})"


def test_page_shows_shares_gaps_and_the_pilot():
    poll = make_poll(pilot_answers=np.arange(120) % 3)
    totals, _, gaps, *_ = read_tables(poll)
    assert totals == [
        f"{row.option} {format_estimate(row.share, row.low, row.high)} "
        + format_estimate(row.pilot_share, row.pilot_low, row.pilot_high)
        for row in poll.shares().itertuples()
    ]
    for text, row in zip(gaps, poll.gaps("sex").itertuples(), strict=True):
        assert f"{row.group} {format_estimate(row.gap, row.low, row.high, unit='')} " in text
    page = render_poll_page(poll)
    assert "Event 0" in page and "person-0" not in page and ">withheld<" not in page


def test_rare_pilot_answer_and_its_complement_are_withheld():
    totals, by_sex, *_ = read_tables(make_poll(pilot_answers=np.repeat([0, 1, 2], [70, 40, 2])))
    assert [row.endswith("withheld") for row in totals] == [False, True, True]
    assert [row.endswith("withheld") for row in by_sex] == [False] * 2 + [True] * 4
    assert re.fullmatch(r"Unsure \(0 to [12]0\) withheld", totals[2])


def test_estimates_that_would_reveal_a_few_respondents_are_withheld():
    assert read_tables(make_poll(size=4)) == []
    assert all("%" not in row for row in read_tables(make_poll(pilot_answers=[0, 1]))[0])
    assert "withheld" not in read_tables(make_poll(size=20, certainty=0.8))[0][2]
    assert read_tables(make_poll(size=20, certainty=0.99))[0][2] == "Unsure withheld"


@settings(derandomize=True, deadline=None, max_examples=100)
@given(st.integers(1, 4), st.integers(2, 5), st.integers(0, 10**6))
def test_no_margin_gives_away_a_small_cell(row_count, column_count, seed):
    counts = np.random.default_rng(seed).integers(0, 30, (row_count, column_count))
    is_hidden = suppress_small_cells(counts)
    assert is_hidden[counts < 5].all() and is_hidden.any() == (counts < 5).any()
    for line, mask in zip([*counts, *counts.T], [*is_hidden, *is_hidden.T], strict=True):
        assert mask.all() or not mask.any() or (mask.sum() > 1 and line[mask].sum() >= 5)


@pytest.mark.skipif(CHROMIUM is None, reason="needs chromium on PATH")
def test_dots_are_drawn_at_their_values_and_labels_stay_text(tmp_path):
    poll = replace(make_poll(labels=MARKUP_LABELS), events=[MARKUP_LABELS[2]])
    path = tmp_path / "poll.html"
    path.write_text(render_poll_page(poll), encoding="utf-8")
    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=CHROMIUM).new_page()
        page.goto(path.as_uri())
        track, dot = (page.locator(name).first.bounding_box() for name in (".track", ".dot"))
        text, script_count = page.inner_text("body"), page.locator("script").count()
    position = (dot["x"] + dot["width"] / 2 - track["x"]) / track["width"]
    assert position == pytest.approx(poll.shares().share[0], abs=0.01)
    assert script_count == 0 and all(label in text for label in MARKUP_LABELS)
