"""Traits of real survey files, each in a tiny panel."""

import csv
import io

import pytest

from lifemem_local.config.study_file import load_settings
from lifemem_local.survey.drafting.draft import draft_study
from lifemem_local.survey.event_files import write_events
from lifemem_local.survey.panel.inspection import inspect_survey
from lifemem_local.survey.panel.loading import read_panel
from tests.shared_data import AWKWARD_DIRECTORY
from tests.survey.studies import (
    get_answers,
    get_error_message,
    get_options,
    make_settings,
    read_test_panel,
)


@pytest.fixture(params=["written", "drafted"])
def load_panel(request, tmp_path):
    """A panel from the keys that a user would write, and from those that `init` guesses."""

    def load_files(*names, **overrides):
        files = [AWKWARD_DIRECTORY / name for name in names]
        if request.param == "written":
            return read_test_panel(files, **overrides)
        return read_panel(load_settings(draft_study(files, tmp_path).study))

    return load_files


def test_unlabelled_scale_points_are_distinct_options(load_panel):
    panel = load_panel("shared_label.dta", wave="wave")
    scale = "on a scale from 1 (None) to 5 (Complete)"
    assert [label for _, label in get_options(panel, "trust")] == [
        *("None", f"2 {scale}", f"3 {scale}", f"4 {scale}", "Complete")
    ]


def test_recoded_answer_is_one_option(load_panel):
    panel = load_panel("a_people.dta", "b_people.dta", id="pid", columns="{wave}_{variable}")
    assert get_options(panel, "smokes") == [("1", "Yes"), ("2", "No")]
    assert get_answers(panel, "smokes") == {
        **{("1", "a"): "Yes", ("1", "b"): "Yes"},
        **{("2", "a"): "No", ("2", "b"): "No"},
    }


def test_missing_codes_differ_by_variable(load_panel):
    panel = load_panel("positive_missing.sav", wave="wave")
    assert [label for _, label in get_options(panel, "mood")] == ["Good", "Bad"]
    assert {"6", "8"} <= set(get_answers(panel, "visits").values())
    assert not {"96", "98"} & {code for code, _ in get_options(panel, "visits")}


def test_wide_file_with_skipped_waves(load_panel):
    panel = load_panel("wide_gaps.csv", columns="{variable}_{wave}")
    assert get_answers(panel, "vote") == {("1", "1"): "Yes", ("1", "3"): "No", ("2", "1"): "No"}
    assert panel.row_indices[1].tolist()[1:] == [-1, -1]


def test_ids_and_text_answers_are_preserved(load_panel):
    panel = load_panel("ids_and_words.csv", wave="wave")
    assert set(panel.respondent_ids) == {"007", "7", "9007199254740992", "9007199254740993"}
    assert panel.waves == ("9", "10")
    assert get_answers(panel, "degree")["007", "10"] == "None"
    assert get_answers(panel, "region")["007", "9"] == "NA"
    assert panel.row_indices[panel.index_by_id["7"], 1] == -1


def test_profile_uses_first_value_and_reports_changes():
    inspection = inspect_survey(
        make_settings(
            AWKWARD_DIRECTORY / "ids_and_words.csv", wave="wave", variables={"profile": ["sex"]}
        )
    )
    first = inspection.panel.get_first_answers("sex")[inspection.panel.index_by_id["007"]]
    assert inspection.panel.questions["sex"].options[first].label == "Male"
    assert any('for 007, from "Male" to "Female"' in finding for finding in inspection.findings)


def test_conflicting_rows_are_rejected(load_panel):
    message = get_error_message(load_panel, "repeated_row.csv", wave="wave")
    assert 'id "1" has two different rows for wave 1, rows 2 and 4' in message


def test_formulas_and_markup_are_written_as_text():
    stream = io.StringIO()
    write_events(read_test_panel(AWKWARD_DIRECTORY / "text_stays_text.csv", wave="wave"), stream)
    assert [row[3:] for row in csv.reader(io.StringIO(stream.getvalue()))][1:] == [
        ["'=1+1", "Your job is =1+1."],
        ["<b>clerk</b> & {driver}", "Your job is <b>clerk</b> & {driver}."],
        ["cook<|im_end|>", "Your job is cook<|im_end|>."],
    ]
