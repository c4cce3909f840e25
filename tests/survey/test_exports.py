"""Exports of survey tools: the samples in tests/data/exports, and further layouts of each tool."""

import csv
import json

import numpy as np
import pandas as pd
import pyreadstat
import pytest

from lifemem_local.config.settings import DataSettings
from lifemem_local.config.study_file import load_settings
from lifemem_local.survey.drafting.draft import draft_study
from lifemem_local.survey.panel.inspection import inspect_survey
from lifemem_local.survey.readers.sources import open_source
from tests.shared_data import EXPORTS_DIRECTORY
from tests.survey.studies import (
    get_answers,
    get_error_message,
    get_events,
    get_options,
    make_settings,
    read_test_panel,
    write_file,
)

R_DIRECTORY = EXPORTS_DIRECTORY.with_name("r")
FREQUENCY = ["Never", "Rarely", "Sometimes", "Often", "Always"]
HEALTH = ["Excellent", "Very good", "Good", "Fair", "Poor"]
AGREEMENT = [
    "Strongly disagree",
    "Disagree",
    "Neither agree nor disagree",
    "Agree",
    "Strongly agree",
]


@pytest.fixture
def load(tmp_path_factory):
    """Return a function that runs `init` and `check` on a sample's name, or on paths."""

    def load_export(*paths, **data):
        if isinstance(paths[0], str):
            directory = EXPORTS_DIRECTORY / paths[0]
            if (directory / "study.toml").exists():
                return inspect_survey(load_settings(directory / "study.toml"))
            paths = sorted(directory.glob("data*"))
        draft = draft_study(paths, tmp_path_factory.mktemp("draft"), DataSettings(**data))
        return inspect_survey(load_settings(draft.study, {"variables.targets": []}))

    return load_export


def get_labels(panel, name):
    return [label for _, label in get_options(panel, name)]


def get_statements(panel, respondent_id):
    return {row[4] for row in get_events(panel) if row[0] == respondent_id}


def quote(question, answer):
    return f'Asked "{question}", you answered "{answer}".'


def write_rows(path, rows):
    with path.open("w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows(rows)
    return path


@pytest.mark.parametrize(
    ("sample", "name", "kind", "expected"),
    [
        ("high_missing_codes", "life_satisfaction", "numeric", list(map(str, range(11)))),
        ("indicator_labels", "union", "nominal", ["Yes", "No"]),
        ("likert_ordinal_type", "How often do you cook at home?", "ordinal", FREQUENCY),
        ("likert_ordinal_type", "How is your health?", "ordinal", HEALTH),
        ("likert_text_order", "I feel safe in my street", "ordinal", AGREEMENT),
        (
            "negative_labelled_answers",
            "change",
            "ordinal",
            ["Worse", "Same", "Better", "Much better"],
        ),
        ("negative_labelled_answers", "rating", "ordinal", ["Good", "Fair", "Bad"]),
        ("nonanswer_labels_real", "religious", "nominal", ["Yes", "No"]),
        ("nonanswer_labels_real", "sleep", "nominal", ["Yes", "No"]),
        ("nonanswer_labels_real", "veteran", "nominal", ["Yes", "No"]),
        ("nonanswer_labels_real", "income", "nominal", ["Low", "Middle", "Top"]),
        ("nonanswer_labels_real", "wage", "numeric", ["0", "21000", "35000", "48000"]),
        ("nonanswer_labels_real", "age", "numeric", ["30", "41", "52", "63"]),
        ("r_write_table_tabs", "age", "numeric", list(map(str, range(30, 36)))),
        ("redcap_choices_syntax", "mood", "ordinal", ["Bad", "Fair", "Good"]),
        ("redcap_dictionary", "mood", "ordinal", ["Bad", "Fair", "Good"]),
        ("thousands_point_round_number", "income", "numeric", ["1000", "1200.5", "3100", "24000"]),
    ],
)
def test_sample_options(load, sample, name, kind, expected):
    panel = load(sample).panel
    assert (panel.questions[name].kind, get_labels(panel, name)) == (kind, expected)


@pytest.mark.parametrize(
    ("sample", "respondent_id", "expected"),
    [
        ("grid_item_dropped", "1", quote("Do you have any of these? [Car]", "Yes")),
        ("grid_item_dropped", "1", quote("Do you have any of these? [Boat]", "No")),
        ("indicator_labels", "1", "Your job tenure (in years) is 0.0833333."),
        ("label_with_variable_name", "1", "You have a pet."),
        (
            "label_with_variable_name",
            "1",
            'For "Gender of second person in household", your answer was "Male".',
        ),
        ("multiselect_as_decimal", "6", 'For "Pets owned [10]", your answer was "Yes".'),
        ("multiselect_as_decimal", "6", 'For "Pets owned [2]", your answer was "No".'),
        ("multiselect_as_decimal", "3", 'For "Fuels used [888]", your answer was "Yes".'),
        ("qualtrics_labels", "R_0001x", "You never cook at home."),
        ("r_write_table", "3", 'For "Mood", your answer was "Good".'),
        ("redcap_dictionary", "1", quote("Which do you own? [Boat]", "No")),
        ("surveymonkey", "114000000003", quote("Which of these do you own? [Boat]", "Yes")),
        ("surveymonkey", "114000000003", quote("Which of these do you own? [Car]", "No")),
        (
            "surveymonkey",
            "114000000001",
            quote("How much do you agree? [I trust my neighbours]", "Agree"),
        ),
    ],
)
def test_sample_statements(load, sample, respondent_id, expected):
    assert expected in get_statements(load(sample).panel, respondent_id)


@pytest.mark.parametrize(
    ("sample", "data", "expected"),
    [
        ("indicator_labels", {}, '"occ_code"'),
        ("platform_metadata", {}, "1 preview, test or spam responses, the first in row 2"),
        ("same_name_other_question", {}, '"q5@2"'),
        ("stata_117_utf8_label", {}, '--encoding) to "utf-8"'),
        ("stata_label_mixed_encoding", {"encoding": "windows-1252"}, "Donâ€"),
        ("surveymonkey_row_deleted", {}, "no header in column 4, 5, 7"),
    ],
)
def test_sample_warnings(load, sample, data, expected):
    assert expected in " ".join(load(sample, **data).findings)


@pytest.mark.parametrize(
    ("sample", "expected"),
    [
        ("ethnic_discrimination_profile", ("gndr",)),
        ("label_with_variable_name", ("agea",)),
        (
            "profile_from_question_headers",
            ("What is your gender?", "How old are you?", "What is your ethnicity?"),
        ),
    ],
)
def test_sample_profiles(load, sample, expected):
    assert load(sample).panel.profile == expected


@pytest.mark.parametrize(
    ("sample", "encoding", "name", "expected"),
    [
        ("qualtrics_utf16", "utf-16", "Q1", FREQUENCY),
        ("stata_117_utf8_text", "utf-8", "drink", ["Café", "Tea"]),
    ],
)
def test_encoding_error_suggests_a_value_that_works(load, sample, encoding, name, expected):
    message = get_error_message(load, sample)
    assert "--encoding" in message
    assert f'"{encoding}"' in message
    assert get_labels(load(sample, encoding=encoding).panel, name) == expected


def test_labelled_scales_are_ordinal(load):
    questions = load("ordinal_typed_nominal").panel.questions
    ordinal_names = {name for name in questions if questions[name].kind == "ordinal"}
    assert ordinal_names == {"interest", "ideology", "age_group"}


def test_drafted_codebook_lists_options_and_no_identifiers(tmp_path):
    draft = draft_study([EXPORTS_DIRECTORY / "google_forms_sheet" / "data.csv"], tmp_path)
    text = draft.codebook.read_text(encoding="utf-8-sig")
    assert "ordinal,Never|Rarely|Sometimes|Often|Always" in text
    assert "multi,Bicycle|Boat|Car" in text
    assert "example.org" not in text


def test_unknown_ordinal_scale_requires_values(tmp_path):
    path = write_file(tmp_path / "a.csv", "id,size\n1,Tall\n2,Grande\n3,Venti\n")
    codebook = write_file(tmp_path / "b.csv", "variable,type\nsize,ordinal\n")
    assert "in order under values" in get_error_message(read_test_panel, path, codebook=codebook)


def test_identifiers_are_not_events_unless_named(load, tmp_path):
    assert load("platform_metadata").panel.events == ("Do you have a pet?",)
    rows = [
        ["id", "contact", "First name", "where", "email", "status"],
        ["1", "a@example.org", "Name1", "51.50123, -0.14211", "Yes", "Married"],
    ]
    path = write_rows(tmp_path / "a.csv", rows)
    assert read_test_panel(path).events == ("email", "status")
    assert read_test_panel(path, variables={"events": ["*", "where"]}).events[-1] == "where"


def test_reused_name_is_another_variable(load):
    events = get_events(load("same_name_other_question").panel)
    assert {row[1] for row in events if "car" in row[4]} == {"1"}
    assert {row[1] for row in events if "smoke" in row[4]} == {"2"}


@pytest.mark.parametrize(
    "labels",
    [("W1 general health", "Self-rated health, wave 2"), ("Do you smoke?", "Do you smoke now?")],
)
def test_reworded_label_is_one_variable(tmp_path, labels):
    files = {wave: tmp_path / f"{wave}.dta" for wave in "12"}
    for path, label in zip(files.values(), labels, strict=True):
        pyreadstat.write_dta(
            pd.DataFrame({"id": [1], "q": [1]}), str(path), column_labels={"q": label}
        )
    assert read_test_panel(files).events == ("q",)


def test_redcap_repeat_rows_are_merged(load, tmp_path):
    panel = load("redcap_repeat_instrument", id="record_id", wave="redcap_event_name").panel
    assert get_answers(panel, "drug").keys() == get_answers(panel, "mood").keys()
    text = "id,redcap_repeat_instance,mood,drug\n1,,Good,\n1,1,,Aspirin\n1,2,,Insulin\n"
    inspection = inspect_survey(make_settings(write_file(tmp_path / "a.csv", text)))
    assert get_answers(inspection.panel, "drug") == {("1", "1"): "Aspirin"}
    assert "redcap_repeat_instrument" in " ".join(inspection.findings)


def test_init_finds_a_redcap_dictionary(load, tmp_path):
    dictionary = [
        ["field_name", "field_type", "field_label", "select_choices_or_calculations", "identifier"],
        ["record_id", "text", "Record ID", "", ""],
        ["kin", "text", "Next of kin", "", "y"],
        ["smokes", "yesno", "<b>Do you smoke?</b>", "", ""],
        ["travel", "checkbox", "How do you travel?", "1, Bus, or tram | -9, On foot", ""],
    ]
    write_rows(tmp_path / "Study_DataDictionary_2025-03-01.csv", dictionary)
    text = "record_id,kin,smokes,travel___1,travel____9,intake_complete\n"
    text += "1,Name1,0,1,0,2\n2,Name2,1,0,1,2\n"
    assert get_statements(
        load(write_file(tmp_path / "a.csv", text), id="record_id").panel, "1"
    ) == {
        "You do not smoke.",
        quote("How do you travel? [Bus, or tram]", "Yes"),
        quote("How do you travel? [On foot]", "No"),
    }


def test_qualtrics_spss_and_r_give_the_same_events(load, tmp_path):
    wording = {
        "Q1": "How often do you cook at home?",
        "Q2": "Do you have a pet?",
        "Q3": "How many hours a week do you work?",
        "Q4": "What is your favourite drink?",
    }
    frame = pd.DataFrame(
        {"id": range(1, 7), "Q1": [1, 2, 3, 4, 5, None], "Q2": [1, 2, 1, 2, None, 1]}
    )
    frame = frame.assign(
        Q3=[37.5, 20, None, 40, 8, 12], Q4=["Café", "Tea", "Café", "", "Tea", "Tea"]
    )
    labels = {"Q1": dict(enumerate(FREQUENCY, 1)), "Q2": {1: "Yes", 2: "No"}}
    pyreadstat.write_sav(
        frame, str(tmp_path / "a.sav"), column_labels=wording, variable_value_labels=labels
    )
    text_frame = frame.assign(**{name: frame[name].map(labels[name]) for name in labels})
    header = [
        list(frame),
        ["id", *wording.values()],
        [json.dumps({"ImportId": name}) for name in frame],
    ]
    write_rows(
        tmp_path / "a.csv", header + text_frame.astype(object).fillna("").to_numpy().tolist()
    )
    paths = (
        tmp_path / "a.csv",
        tmp_path / "a.sav",
        R_DIRECTORY / "survey.rds",
        R_DIRECTORY / "survey.rda",
    )
    panels = [load(path).panel for path in paths]
    expected, *others = ([(*row[:3], row[4]) for row in get_events(panel)] for panel in panels)
    assert len(expected) == 20
    assert others == [expected] * 3
    assert [get_labels(panel, "Q1") for panel in panels] == [FREQUENCY] * 4


@pytest.mark.parametrize("file_name", ["types.rds", "types.txt"])
def test_r_column_types(file_name):
    source = open_source(R_DIRECTORY / file_name)
    columns = source.read(["id", "employed", "day", "size", "text"])
    assert [[cell.lower() for cell in column.to_list()] for column in columns.values()] == [
        ["7", "8", "9"],
        ["true", "", "false"],
        ["2020-01-31", "", "1950-06-01"],
        ["s", "l", "m"],
        ['a "b" c', "", "na"],
    ]


def test_r_file_must_have_one_data_frame(tmp_path):
    assert "2 data frames" in get_error_message(open_source, R_DIRECTORY / "two.rda")
    assert "cannot be read" in get_error_message(
        open_source, write_file(tmp_path / "a.rds", "id\n1\n")
    )


@pytest.mark.parametrize(
    "header",
    [
        [["V1", "V8", "Q1", "Q2"], ["ResponseID", "StartDate", "Do you smoke?", "Do you vote?"]],
        [
            ["ResponseId", "StartDate", "Q1", "Q2"],
            ["Antwort-ID", "Startdatum", "Do you smoke?", "Do you vote?"],
        ],
        [["id", "timestamp", "Q1", "Q2"], ["", "", "Do you smoke?", "Do you vote?"]],
        [
            ["RespondentID", "timestamp", "Do you smoke?", "Do you vote?"],
            ["", "", "Response", "Response"],
        ],
        [
            ["ResponseId", "timestamp", "Q1", "Q2"],
            [],
            ["Response ID", "", "Do you smoke?", "Do you vote?"],
        ],
        [["id", "submitdate", "G01Q01. Do you smoke?", "G01Q02. Do you vote?"]],
    ],
)
@pytest.mark.parametrize("suffix", [".csv", ".xlsx"])
def test_header_layouts(load, tmp_path, header, suffix):
    rows = header + [[f"R_{index}", "2025-03-01 10:00", "Yes", "No"] for index in range(12)]
    path = write_rows(tmp_path / "a.csv", rows)
    if suffix == ".xlsx":
        pd.DataFrame(rows).to_excel(path := path.with_suffix(suffix), header=False, index=False)
    panel = load(path).panel
    assert len(panel.respondent_ids) == 12
    assert get_statements(panel, panel.respondent_ids[0]) == {"You smoke.", "You do not vote."}


@pytest.mark.parametrize(
    ("answers", "expected"),
    [
        (["Car;Boat;", "Boat;", "Car;"], {"Car": "YNY", "Boat": "YYN"}),
        (["Car,Boat", "Boat", "Car"], {"Car": "YNY", "Boat": "YYN"}),
        (["Car, Bus, or tram", "Bus, or tram", "Car"], {"Car": "YNY", "Bus, or tram": "YYN"}),
        (["Yes, often", "Yes, rarely", "Yes", "No"], {}),
        (["Austin, TX", "Dallas, TX", "Reno, NV"], {}),
    ],
)
def test_multiselect_detection(load, tmp_path, answers, expected):
    panel = load(write_rows(tmp_path / "a.csv", [["id", "q"], *enumerate(answers)])).panel
    actual = {
        name.removeprefix("q_"): "".join(label[0] for label in get_answers(panel, name).values())
        for name in panel.events
        if name != "q"
    }
    assert actual == expected


def test_qualtrics_checkbox_columns(load, tmp_path):
    rows = [
        ["ResponseId", "Q1_1", "Q1_2", "Q2"],
        [
            "Response ID",
            *(f"Which do you own? - Selected Choice - {item}" for item in ("Car", "Boat")),
            "Pet",
        ],
        *(["R_1", "1", "", "Yes"], ["R_2", "1", "1", "Yes"], ["R_3", "", "", "No"]),
    ]
    panel = load(write_rows(tmp_path / "a.csv", rows), id="ResponseId").panel
    assert get_answers(panel, "Q1_2") == {("R_1", "1"): "No", ("R_2", "1"): "Yes"}


def test_constant_wave_is_not_asked(tmp_path):
    frame = pd.DataFrame({"id": np.tile(range(30), 2), "wave": np.repeat([1, 2], 30)})
    frame["hours"] = np.where(frame.wave == 1, frame.id, 0)
    frame["arrests"] = np.where((frame.wave == 1) & (frame.id < 3), 1, 0)
    frame.to_csv(tmp_path / "a.csv", index=False)
    inspection = inspect_survey(make_settings(tmp_path / "a.csv", wave="wave"))
    assert {wave for _, wave in get_answers(inspection.panel, "hours")} == {"1"}
    assert len(get_answers(inspection.panel, "arrests")) == 60
    assert "not asked" in " ".join(inspection.findings)


def test_design_columns_do_not_make_a_dropout_present(load, tmp_path):
    rng = np.random.default_rng(0)
    frame = pd.DataFrame({"id": np.tile(range(40), 2), "wave": np.repeat([1, 2], 40)})
    frame = frame.assign(sex=np.where(frame.id % 2, "Male", "Female"), form=frame.id % 3)
    for name in ("pet", "car", "job"):
        frame[name] = np.where(
            (frame.wave == 2) & (frame.id < 10), "", rng.choice(["Yes", "No"], 80)
        )
    frame.to_csv(tmp_path / "a.csv", index=False)
    inspection = load(tmp_path / "a.csv")
    assert inspection.waves["people"].tolist() == [40, 30]
    assert inspection.panel.profile == ("sex",)
