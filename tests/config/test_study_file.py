"""Study files and codebooks: what their keys do, and what a mistake is told."""

import json
import re
from dataclasses import fields
from pathlib import Path

import pytest

from lifemem_local.config.settings import Settings
from lifemem_local.config.study_file import load_settings, parse_settings, serialize_settings
from lifemem_local.survey.panel.inspection import inspect_survey
from lifemem_local.survey.panel.loading import read_panel
from tests.survey.studies import (
    get_answers,
    get_error_message,
    get_options,
    make_settings,
    read_test_panel,
    write_file,
)

STUDY = """[data]
files = ["data.csv"]
id = "id"
wave = "wave"
missing = [-1]
[variables]
profile = ["sex"]
targets = ["health"]
[design]
seed = 7
"""
DATA = """id,wave,sex,health,ff_pay,ff_rent,w
1,1,M,3,10,5,1.5
1,2,F,1,20,-1,2
2,1,F,3,20.5,-9,
3,2,F,9,50,,1
"""


@pytest.fixture
def data(tmp_path):
    return write_file(tmp_path / "data.csv", DATA)


def coded(data, row, **keys):
    book = write_file(data.with_name("book.csv"), f"variable,type,values,missing,bins\n{row}\n")
    return read_test_panel(data, wave="wave", codebook=book, **keys)


def test_paths_are_relative_to_the_study_and_overrides_win(tmp_path, data):
    changes = {"design.methods": "direct, profile", "design.respondents": "3", "design.seed": None}
    settings = load_settings(write_file(tmp_path / "s.toml", "\ufeff" + STUDY), changes)
    assert settings.data.files == (data,)
    design = settings.design
    assert (design.methods, design.respondents, design.seed) == (("direct", "profile"), 3, 7)
    stored = json.loads(json.dumps(serialize_settings(settings)))
    assert parse_settings(stored, Path("elsewhere"), settings.source) == settings


def test_overrides_leave_the_callers_table_alone():
    table = {"design": {"seed": 1}}
    assert parse_settings(table, Path(), "t", {"design.seed": 2}).design.seed == 2
    assert table == {"design": {"seed": 1}}


@pytest.mark.parametrize(
    ("old", "new", "advice"),
    [
        ("seed", "sead", 'design.sead is not a setting. Did you mean "seed"?'),
        ("seed = 7", "top_k = 7", 'Move "top_k" under [memory]'),
        ("[design]", "[desing]", 'Did you mean "design"?'),
        ("seed = 7", "seed = 1.5", "must be a whole number"),
        ("seed = 7", "respondents = 0", "must be at least 1"),
        ("seed = 7", 'task = "guess"', '"unasked" or "impute" or "forecast"'),
        ("seed = 7", "seed = ", "line 10"),
        ("seed = 7", "waves = [1, 3]", 'The waves are "1", "2"'),
        ('"health"', '"helth"', 'Did you mean "health"?'),
        ('"health"', '"sex"', "is in both variables.targets and variables.profile"),
        ('id = "id"', 'id = "pid"', 'data.id is "pid", which is not in'),
        ('wave = "wave"', "", "name the wave column in data.wave"),
        ("data.csv", "gone.csv", "gone.csv: No such file"),
    ],
)
def test_a_mistake_is_told_its_fix(tmp_path, data, old, new, advice):
    path = write_file(tmp_path / "s.toml", STUDY.replace(old, new))
    assert advice in get_error_message(lambda: read_panel(load_settings(path)))


def test_all_problems_come_at_once(data):
    variables = {"profile": ["age"], "targets": ["helth"], "events": ["zz*"]}
    message = get_error_message(
        read_test_panel, data, wave="wave", variables=variables, design={"waves": [1, 5]}
    )
    assert len(message.splitlines()) == 4


def test_patterns_choose_events_and_the_weight_is_not_one(data):
    keys = {"wave": "wave", "weight": "w"}
    assert read_test_panel(data, variables={"exclude": ["FF_*"]}, **keys).events == (
        "health",
        "sex",
    )
    panel = read_test_panel(data, variables={"events": ["ff_*"], "exclude": ["ff_rent"]}, **keys)
    assert panel.events == ("ff_pay",)
    assert panel.row_weight.tolist() == [1.5, 2, 0, 1]


def test_options_come_from_the_codebook_in_its_order(data):
    panel = coded(data, "health,ordinal,3=Poor|2=Fair|1=Good,9,")
    assert get_options(panel, "health") == [("3", "Poor"), ("2", "Fair"), ("1", "Good")]
    assert ("3", "2") not in get_answers(panel, "health")


def test_options_are_otherwise_sorted_however_often_they_were_given(data):
    panel = read_test_panel(data, wave="wave", variables={"targets": ["health"]})
    assert [code for code, _ in get_options(panel, "health")] == ["1", "3", "9"]


def test_a_non_answer_counts_only_where_the_codebook_lists_it(tmp_path):
    path = write_file(tmp_path / "a.csv", "id,wave,vote\n1,1,Yes\n2,1,Don't know\n")
    assert list(get_answers(read_test_panel(path, wave="wave"), "vote").values()) == ["Yes"]
    assert get_answers(coded(path, "vote,,Yes|Don't know,,"), "vote")["2", "1"] == "Don't know"


def test_a_number_is_kept_as_an_event_and_asked_as_ranges(data):
    row = "ff_pay,numeric,,,20|50"
    assert list(get_answers(coded(data, row), "ff_pay").values()) == ["10", "20", "20.5", "50"]
    panel = coded(data, row, variables={"targets": ["ff_pay"]})
    assert [code for code, _ in get_options(panel, "ff_pay")] == ["1", "2", "3"]
    assert panel.answers["ff_pay"].tolist() == [0, 1, 1, 2]


@pytest.mark.parametrize(
    ("row", "advice"),
    [
        ("ff_pay,numeric,,,", "Give it cut points"),
        ("ff_pay,numeric,,,50|20", "rising cut points"),
        ("ff_pay,numbr,,,", 'Did you mean "numeric"?'),
        ("ff_pay,,1=A|1=B,,", 'has "1" twice'),
        ("ff_pay,,1=A; 2=B,,", "separate values with |"),
        ("ff_pay,,,96 98,", "Separate codes with |"),
        ("ff_pay,nominal,1=A|2=B,,", 'no answer to "ff_pay" is among its values'),
        ("ff_pay,," + "|".join(f"{n}=N{n}" for n in range(27)) + ",,", "Regroup it"),
    ],
)
def test_a_codebook_mistake_names_its_row(data, row, advice):
    message = get_error_message(coded, data, row, variables={"targets": ["ff_pay"]})
    assert advice in message
    assert "book.csv, row 2" in message


def test_an_inspection_counts_people_and_reports_what_was_decided(data):
    book = write_file(data.with_name("b.csv"), "variable,values\nhealth,1=Good|3=Poor\nhelth,\n")
    seen = inspect_survey(make_settings(data, wave="wave", codebook=book, missing=[-1], weight="w"))
    assert seen.waves.to_numpy().tolist() == [["1", 2, 2, 0, 0, 2], ["2", 2, 1, 0, 1, 1]]
    assert seen.coverage.set_index("variable").loc["health", ["1", "2"]].tolist() == [1, 0.5]
    told = ['undeclared codes: "9"', 'has the answers "-9"', 'rows for "helth"', "no weight"]
    assert all(part in finding for part, finding in zip(told, seen.findings, strict=True))


@pytest.mark.parametrize("section", ["data", "variables", "design", "model", "memory", "adapter"])
def test_every_key_is_documented(section):
    page = (Path(__file__).parents[2] / "docs" / "study-file.md").read_text(encoding="utf-8")
    table = page.split(f"## `[{section}]`")[1].split("\n## ")[0]
    keys = {field.name for field in fields(getattr(Settings(), section))}
    assert set(re.findall(r"^\| `(\w+)` \|", table, re.M)) == keys


@pytest.mark.parametrize("typed", ["age,ff_*", "[age, ff_*]", '["age", "ff_*"]', "['age','ff_*',]"])
def test_a_typed_list_may_be_written_as_in_the_file(tmp_path, typed):
    settings = load_settings(write_file(tmp_path / "s.toml", STUDY), {"variables.exclude": typed})
    assert settings.variables.exclude == ("age", "ff_*")
