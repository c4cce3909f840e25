"""Events that determine a target are detected, and events that only correlate with it are not."""

import tomllib
from dataclasses import replace

import numpy as np
import pytest

from lifemem_local.evaluation.near_copies import find_near_copies
from tests.evaluation.synthetic import (
    make_panel,
)

pytestmark = pytest.mark.filterwarnings("error")
RNG = np.random.default_rng(0)
ROW_COUNT = 600
TRAIT = RNG.normal(size=ROW_COUNT)
TARGET, *SIBLINGS = (np.digitize(TRAIT + RNG.normal(size=ROW_COUNT), [-1, 0, 1]) for _ in range(6))
NOISE = RNG.integers(0, 4, ROW_COUNT)


def make_survey(event, target=TARGET):
    events = {f"sibling_{n}": answers for n, answers in enumerate(SIBLINGS)} | {"suspect": event}
    return make_panel({"target": target, **events}, 2, targets=("target",), events=tuple(events))


@pytest.mark.parametrize(
    ("event", "reason"),
    [
        (TARGET, "explains 100%"),
        (np.array([2, 0, 3, 1])[TARGET], "explains 100%"),
        (np.where(RNG.random(ROW_COUNT) < 0.05, NOISE, TARGET), "explains"),
        (TARGET * 100 + RNG.integers(0, 100, ROW_COUNT), "explains"),
        (TARGET >= 2, "explains"),
        (TARGET == 3, "fewer categories"),
        (np.where(np.arange(ROW_COUNT) % 2, TARGET, -1), "explains 100%"),
        (TARGET + sum(SIBLINGS), "a score"),
        (9 - TARGET - SIBLINGS[0] - SIBLINGS[1], "a score"),
        (np.where(TARGET == 3, NOISE, -1), "asked only"),
        (np.where(TARGET > 0, NOISE, -1), "asked only"),
    ],
    ids=[
        "copy",
        "recoded",
        "noisy",
        "finer",
        "coarser",
        "top-answer",
        "one-wave",
        "sum",
        "reversed-sum",
        "follow-up",
        "skip",
    ],
)
def test_near_copy_is_detected(event, reason):
    (near_copy,) = find_near_copies(make_survey(event)).near_copies
    assert (near_copy.target, near_copy.event) == ("target", "suspect")
    assert reason in near_copy.message


@pytest.mark.parametrize(
    "event",
    [
        NOISE,
        RNG.permutation(ROW_COUNT),
        sum(SIBLINGS),
        np.where(RNG.random(ROW_COUNT) < 0.3, NOISE, -1),
        np.where(np.arange(ROW_COUNT) < 4, TARGET, -1),
        np.full(ROW_COUNT, -1),
        np.zeros(ROW_COUNT),
    ],
    ids=["noise", "unique", "sum-of-others", "random-third", "four-rows", "empty", "constant"],
)
def test_no_false_positive(event):
    search = find_near_copies(make_survey(event))
    assert (search.near_copies, search.exclude_line) == ((), "")


def test_single_wave_event_is_not_detected_as_routing():
    second_wave = np.arange(ROW_COUNT) % 2
    assert not find_near_copies(
        make_survey(np.where(second_wave, NOISE, -1), second_wave)
    ).near_copies


def test_renamed_question_is_detected():
    second_wave = np.arange(ROW_COUNT) % 2
    panel = make_survey(np.where(second_wave, -1, TARGET), np.where(second_wave, TARGET, -1))
    panel.questions["suspect"] = replace(panel.questions["target"], name="suspect")
    assert "another name" in find_near_copies(panel).near_copies[0].message


def test_exclude_line_preserves_existing_patterns():
    line = find_near_copies(make_survey(TARGET), ["ff_*", 'ré"gion']).exclude_line
    assert tomllib.loads(line) == {"exclude": ["ff_*", 'ré"gion', "suspect"]}
