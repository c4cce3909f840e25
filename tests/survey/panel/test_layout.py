"""One panel gives the same events in every layout and format."""

import numpy as np
import pandas as pd
import pyreadstat
import pytest

from lifemem_local.config.study_file import load_settings
from lifemem_local.survey.drafting.draft import draft_study
from lifemem_local.survey.panel.loading import read_panel
from tests.survey.studies import (
    get_answers,
    get_error_message,
    get_events,
    make_settings,
    read_test_panel,
    write_file,
)

CODEBOOK = """variable,label,type,values
health,General health,ordinal,1=Good|2=Fair|3=Poor
smokes,Smoker,nominal,1=Yes|2=No
income,Monthly income,numeric,
"""
LABELS = {"health": "General health", "smokes": "Smoker", "income": "Monthly income"}
VALUES = {"health": {1: "Good", 2: "Fair", 3: "Poor"}, "smokes": {1: "Yes", 2: "No"}}


@pytest.fixture(scope="module")
def long_frame():
    rng = np.random.default_rng(1)
    frame = pd.DataFrame(
        {
            "id": np.repeat(np.arange(1, 41), 3),
            "wave": np.tile([1, 2, 10], 40),
            "health": rng.choice([1, 2, 3, -1, np.nan], 120),
            "smokes": rng.choice([1, 2, -1], 120),
            "income": rng.integers(0, 90_000, 120) / 4,
        }
    )
    return frame.sample(100, random_state=1)


@pytest.fixture
def expected(long_frame, tmp_path):
    long_frame.to_csv(tmp_path / "long.csv", index=False)
    codebook = write_file(tmp_path / "book.csv", CODEBOOK)
    actual = get_events(
        read_test_panel(tmp_path / "long.csv", wave="wave", missing=[-1], codebook=codebook)
    )
    assert len(actual) == (long_frame[list(LABELS)] >= 0).sum().sum()
    return actual


def save_labelled(frame, path, get_variable=str):
    save = pyreadstat.write_sav if path.suffix == ".sav" else pyreadstat.write_dta
    names = {name: get_variable(name) for name in frame if name != "id"}
    save(
        frame,
        str(path),
        column_labels={name: LABELS[item] for name, item in names.items()},
        variable_value_labels={n: VALUES[item] for n, item in names.items() if item in VALUES},
    )
    return path


@pytest.mark.parametrize("pattern", ["{variable}_{wave}", "w{wave}_{variable}", "{variable}{wave}"])
def test_wide_spss(long_frame, expected, tmp_path, pattern):
    wide = long_frame.pivot(index="id", columns="wave")
    variable_by_column = {pattern.format(variable=name, wave=wave): name for name, wave in wide}
    wide.columns = list(variable_by_column)
    path = save_labelled(wide.reset_index(), tmp_path / "wide.sav", variable_by_column.get)
    assert get_events(read_test_panel(path, columns=pattern, missing=[-1])) == expected
    drafted = load_settings(draft_study([path], tmp_path).study, {"variables.targets": []})
    assert [row[2:] for row in get_events(read_panel(drafted))] == [row[2:] for row in expected]


def test_one_stata_file_per_wave(long_frame, expected, tmp_path):
    files = {
        str(wave): save_labelled(rows.drop(columns="wave"), tmp_path / f"wave{wave}.dta")
        for wave, rows in long_frame.groupby("wave")
    }
    assert get_events(read_test_panel(files, missing=[-1])) == expected
    drafted = draft_study(sorted(files.values()), tmp_path).study
    assert get_events(read_panel(load_settings(drafted, {"variables.targets": []}))) == expected


@pytest.mark.parametrize("name", ["a.tsv", "a.csv.gz", "a.csv.zip", "a.xlsx", "a.parquet", None])
def test_other_tables_and_data_frames(long_frame, expected, tmp_path, name):
    path = tmp_path / (name or "unused")
    if path.suffix in (".xlsx", ".parquet"):
        (long_frame.to_excel if path.suffix == ".xlsx" else long_frame.to_parquet)(
            path, index=False
        )
    elif name:
        long_frame.to_csv(path, sep="\t" if path.suffix == ".tsv" else ",", index=False)
    settings = make_settings(path, wave="wave", missing=[-1], codebook=tmp_path / "book.csv")
    assert get_events(read_panel(settings, None if name else long_frame)) == expected


def test_crosswalk_joins_renamed_items(tmp_path):
    files = {
        "1": write_file(tmp_path / "one.csv", "id,H1GH1\n1,1\n2,96\n"),
        "2": write_file(tmp_path / "two.csv", "ID,h2gh7\n1,2\n2,1\n"),
    }
    codebook = "variable,values,missing,columns\nhealth,1=Good|2=Bad,96,1=H1GH1|2=H2GH7\n"
    panel = read_test_panel(files, codebook=write_file(tmp_path / "book.csv", codebook))
    assert panel.events == ("health",)
    assert get_answers(panel, "health") == {
        ("1", "1"): "Good",
        ("1", "2"): "Bad",
        ("2", "2"): "Good",
    }


def test_file_without_wave_column_is_static(tmp_path):
    files = [
        write_file(tmp_path / "long.csv", "id,wave,job\n1,1,cook\n1,2,vet\n2,2,vet\n"),
        write_file(tmp_path / "people.csv", "id,sex\n2,F\n1,M\n3,F\n"),
    ]
    panel = read_test_panel(files, wave="wave", variables={"profile": ["sex"]})
    assert get_answers(panel, "sex") == {("1", "1"): "M", ("1", "2"): "M", ("2", "2"): "F"}


def test_profile_is_filled_from_earlier_waves(tmp_path):
    path = write_file(tmp_path / "a.csv", "id,wave,sex,job\n1,1,M,cook\n1,2,,vet\n")
    panel = read_test_panel(
        path, wave="wave", variables={"profile": ["sex"]}, design={"waves": [2]}
    )
    assert get_answers(panel, "sex") == {("1", "2"): "M"}
    assert get_answers(panel, "job") == {("1", "2"): "vet"}


def read_waves(tmp_path, waves, **overrides):
    rows = "".join(f'1,"{wave}",cook\n' for wave in sorted(waves, reverse=True))
    return read_test_panel(
        write_file(tmp_path / "a.csv", f"id,wave,job\n{rows}"), wave="wave", **overrides
    ).waves


@pytest.mark.parametrize(
    "waves",
    [
        ("2019-11-03", "2020-01-15", "2020-10-01"),
        ("30/11/2019", "15/01/2020", "01/10/2020"),
        ("11/30/2019", "1/15/2020", "10/1/2020"),
        ("30.11.19", "15.01.20"),
        ("3 Nov 2019", "15 Jan 2020"),
        ("March 2020", "April 2020", "January 2021"),
        ("Nov-19", "Jan-20"),
        ("2019-11-03T09:00:00", "2020-01-15T10:30:00"),
        ("Q4 2019", "Q1 2020"),
        ("w2", "w9", "w10"),
        ("II", "IV", "IX"),
    ],
)
def test_waves_are_sorted_chronologically(tmp_path, waves):
    assert read_waves(tmp_path, waves) == waves


@pytest.mark.parametrize("waves", [("02/01/2020", "01/02/2020"), ("spring", "autumn")])
def test_ambiguous_wave_order_requires_design_waves(tmp_path, waves):
    assert "design.waves" in get_error_message(read_waves, tmp_path, waves)
    assert read_waves(tmp_path, waves, design={"waves": waves}) == waves
