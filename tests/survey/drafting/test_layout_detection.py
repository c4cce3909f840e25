"""`init` chooses the id and the layout from the values, and a wrong id stops a run."""

import numpy as np
import pandas as pd
import pyreadstat
import pytest

from lifemem_local import Study, UserError
from lifemem_local.config.study_file import load_settings
from lifemem_local.survey.panel.loading import read_panel
from lifemem_local.survey.panel.waves import sort_stages
from tests.shared_data import EXPORTS_DIRECTORY

ROW_COUNT = 300


def draft(directory, *paths, **options):
    """Return the drafted settings, the panel and the printed guesses."""
    result = Study.init(*paths, out=directory / "out", **options).draft
    settings = load_settings(result.study)
    return settings, read_panel(settings), "\n".join(result.guesses)


def write_frame(directory, frame):
    pd.DataFrame(frame).to_csv(directory / "data.csv", index=False)
    return directory / "data.csv"


@pytest.mark.parametrize(
    ("name", "id_name", "respondent_count", "waves", "expected"),
    [
        ("household_person_id", "_n", 8, ("1",), "--id serial --wave pernum"),
        ("paid_as_id", "_n", 12, ("1",), ""),
        ("qualtrics_response_id_two_files", "PROLIFIC_PID", 12, ("1", "2"), ""),
        ("question_numbers_as_waves", "id", 6, ("1",), "--columns '{variable}_{wave}'"),
        ("same_timestamp", "_n", 140, ("1",), ""),
        ("wave_inside_name", "id", 12, ("1",), "--columns 'stress{wave}_{variable}'"),
        ("wave_order_first_person_late", "id", 5, ("pre", "post"), ""),
        (
            "redcap_event_order",
            "record_id",
            4,
            ("baseline_arm_1", "month_3_arm_1", "month_12_arm_1"),
            "",
        ),
    ],
)
def test_export_layout(tmp_path, name, id_name, respondent_count, waves, expected):
    settings, panel, guesses = draft(tmp_path, *sorted((EXPORTS_DIRECTORY / name).glob("data*")))
    assert (settings.data.id, panel.waves) == (id_name, waves)
    assert len(panel.respondent_ids) == respondent_count and expected in guesses
    assert ("Monthly rent paid" in panel.events) == (name == "paid_as_id")


def test_suggested_pattern_reads_the_wave_inside_a_name(tmp_path):
    path = EXPORTS_DIRECTORY / "wave_inside_name" / "data.csv"
    assert draft(tmp_path, path, columns="stress{wave}_{variable}")[1].waves == ("1", "2")


def make_series(lengths, persistence=None, seed=0):
    """Items share one factor. With `persistence`, each column follows the one before it."""
    rng, frame = np.random.default_rng(seed), {"id": np.arange(ROW_COUNT)}
    for stem, length in lengths.items():
        factor = rng.normal(size=ROW_COUNT)
        for number in range(1, length + 1):
            if persistence is not None:
                noise = rng.normal(size=ROW_COUNT)
                factor = persistence * factor + np.sqrt(1 - persistence**2) * noise
            values = factor + 0.5 * rng.normal(size=ROW_COUNT)
            frame[f"{stem}_{number}"] = np.digitize(values, [-1, 0, 1])
    return frame


@pytest.mark.parametrize(
    ("frame", "wave_count"),
    [
        (make_series({"phq": 9}), 1),
        (make_series({"phq": 9, "gad": 7}), 1),
        (make_series({"warmth": 5, "trust": 5}), 1),
        (make_series({"owns__": 3, "uses__": 3}), 1),
        (make_series({"reason": 3, "brand": 3}, persistence=0), 1),
        (make_series({"health": 3, "mood": 3}, persistence=0.7), 3),
        (make_series({"health": 6, "mood": 6}, persistence=0.7), 6),
        (make_series({"sex": 3, "age": 3}, persistence=0), 1),
    ],
    ids=["scale", "two scales", "equal scales", "checkboxes", "lists", "panel", "long", "roster"],
)
def test_numbered_columns_are_waves_only_if_the_values_agree(tmp_path, frame, wave_count):
    _, panel, guesses = draft(tmp_path, write_frame(tmp_path, frame))
    assert len(panel.waves) == wave_count
    assert ("--single-wave" in guesses) == (wave_count > 1)


def test_different_labels_make_items_and_single_wave_overrides(tmp_path):
    frame = pd.DataFrame(make_series({"trust": 3}))
    assert len(draft(tmp_path / "a", write_frame(tmp_path, frame))[1].waves) == 3
    assert len(draft(tmp_path / "b", tmp_path / "data.csv", single_wave=True)[1].waves) == 1
    labels = ["Id", "Trust in courts", "Trust in police", "Trust in banks"]
    pyreadstat.write_dta(frame, str(tmp_path / "data.dta"), column_labels=labels)
    assert len(draft(tmp_path / "c", tmp_path / "data.dta")[1].waves) == 1


@pytest.fixture
def two_id_panel():
    """`id` is renumbered in each wave, and `firstid` is the true id."""
    rng = np.random.default_rng(0)
    traits = pd.DataFrame({"firstid": range(ROW_COUNT), "sex": rng.integers(1, 3, ROW_COUNT)})
    traits["cohort"] = rng.integers(1930, 1990, ROW_COUNT)
    waves = [
        traits.assign(id=rng.permutation(ROW_COUNT), year=year, mood=rng.integers(1, 4, ROW_COUNT))
        for year in (2006, 2008, 2010)
    ]
    return pd.concat(waves)[["id", "year", "firstid", "sex", "cohort", "mood"]]


def test_stable_id_is_preferred_to_a_per_wave_id(tmp_path, two_id_panel):
    settings, _, _ = draft(tmp_path, write_frame(tmp_path, two_id_panel))
    assert (settings.data.id, settings.data.wave) == ("firstid", "year")


@pytest.mark.parametrize(
    ("id_offset", "expected"), [(0, 'joins different people: "sex" changes'), (1, "links nobody")]
)
def test_wrong_id_stops_check_and_run(tmp_path, two_id_panel, id_offset, expected):
    two_id_panel["id"] += id_offset * 1000 * two_id_panel["year"]
    study = Study.init(write_frame(tmp_path, two_id_panel), out=tmp_path, id="id", wave="year")
    for command in (study.check, lambda: study.run(tmp_path / "run")):
        with pytest.raises(UserError, match=f'{expected}.*such as "firstid"'):
            command()
    assert read_panel(load_settings(study.draft.study, {"data.check_ids": False})).respondent_ids


@pytest.mark.parametrize(
    "expected",
    [["pre", "mid", "post", "follow-up"], ["Baseline", "2 weeks", "month_1", "1 year follow-up"]],
)
def test_stage_names_sort_chronologically(expected):
    assert sort_stages(expected[::-1]) == expected
    assert sort_stages([*expected, "spring"]) is None
    assert sort_stages(["post", "month_3"]) is None


def test_check_groups_warnings_by_cause(tmp_path):
    rng = np.random.default_rng(0)
    frame = {"id": np.arange(60)} | {f"V{n}": rng.integers(1, 5, 60) for n in range(200)}
    study = Study.init(write_frame(tmp_path, frame), out=tmp_path, single_wave=True)
    codes, wording = Study(study.draft.study, changes={"design.respondents": 10}).check().findings
    assert codes.startswith("Agents cannot interpret") and "; and 197 more." in codes
    assert wording.startswith('Full wording would help most for "V0", "V1", "V2", "V3", "V4".')
