"""Stata, SPSS and SAS files, against their expected contents and against pyreadstat."""

import csv
from pathlib import Path

import numpy as np
import pandas as pd
import pyreadstat
import pytest

from lifemem_local.core.codes import get_comparison_key, normalize_cell
from lifemem_local.survey.panel.codebook import CodebookEntry
from lifemem_local.survey.panel.harmonization import CodeHarmonizer
from lifemem_local.survey.readers.labelled import READERS
from lifemem_local.survey.readers.sources import open_source
from tests.shared_data import shared
from tests.survey.studies import get_answers, get_error_message, read_test_panel, write_file

SAMPLES = [f"sample.{kind}" for kind in ("dta", "por", "sas7bdat", "sav", "xpt", "zsav")]
EDGE_CASES = """hebrews.sav missing_char.sav missing_test.dta missing_test.sas7bdat missing_test.sav
    ordered_category.sav sample_missing.sav sas.xpt8 simple_alltypes.sav tegulu.sav
    test_data_linux.sas7bdat"""


def open_sample(name):
    return open_source(shared(f"data/formats/{name}"))


def read_expected_cells(name):
    with shared(f"data/formats/{name}").open(encoding="utf-8-sig") as file:
        return {name: list(cells) for name, *cells in zip(*csv.reader(file), strict=True)}


def read_cells(source):
    return {name.lower(): column.to_list() for name, column in source.read(source.names).items()}


@pytest.mark.parametrize("name", SAMPLES)
def test_every_format_holds_the_same_sample(name):
    expected_cells = read_expected_cells("sample.csv")
    expected_cells["dtime"] = [
        cell[:19].removesuffix("T00:00:00") for cell in expected_cells["dtime"]
    ]
    expected_cells["mytime"] = [
        cell and cell.split(".")[0].zfill(8) for cell in expected_cells["mytime"]
    ]
    assert read_cells(open_sample(name)) == expected_cells


@pytest.mark.parametrize("name", SAMPLES + EDGE_CASES.split())
def test_missing_values_match_pyreadstat(name):
    source = open_sample(name)
    frame, _ = getattr(pyreadstat, READERS[Path(name).suffix])(source.name)
    assert source.names == list(frame)
    for variable, column in source.read(source.names).items():
        harmonizer = CodeHarmonizer(CodebookEntry(variable), ())
        indices = harmonizer.encode_values(column.values, source.get_metadata(variable), None)[
            column.index
        ]
        actual = [harmonizer.codes[index] if index >= 0 else "" for index in indices]
        assert actual == ["" if pd.isna(cell) else normalize_cell(cell) for cell in frame[variable]]


@pytest.mark.parametrize(
    ("name", "contents"),
    [
        ("missing_test.dta", "missing_dta_labeled.csv"),
        ("missing_test.sas7bdat", "missing_sas_labeled.csv"),
        ("missing_test.sav", "missing_sav_labeled.csv"),
        ("test_data_linux.sas7bdat", "sas_formatted.csv"),
    ],
)
def test_value_labels_match_their_codes(name, contents):
    source = open_sample(name)
    for variable, expected_cells in read_expected_cells(contents).items():
        labels = source.get_metadata(variable).labels
        actual = [
            labels.get(code, code).lstrip(".") for code in read_cells(source)[variable.lower()]
        ]
        assert [cell.lower() for cell in actual] == [
            normalize_cell(cell).lower().replace("nan", "") for cell in expected_cells
        ]


def test_declared_missing_values_are_read_unchanged():
    actual, expected_cells = (
        read_cells(open_sample("sample_missing.sav")),
        read_expected_cells("sample_missing_user.csv"),
    )
    for name in ("mychar", "mynum", "mylabl", "myord"):
        assert actual[name] == [
            get_comparison_key(normalize_cell(cell.replace("#NULL!", "")))
            for cell in expected_cells[name]
        ]


@pytest.mark.parametrize("version", [114, 117, 118, 119])
@pytest.mark.parametrize("order", ["<", ">"])
def test_stata_round_trip(tmp_path, version, order):
    frame = pd.DataFrame(
        {
            "id": np.int32([1, 2, 2_000_000]),
            "name": ["Ann", "", "Bo"],
            "small": np.int8([-9, 0, 100]),
            "wide": np.int16([-300, 7, 32_740]),
            "single": np.float32([1.1, np.nan, -2]),
            "precise": [1e-5, 2.25, np.nan],
        }
    )
    frame.to_stata(tmp_path / "a.dta", write_index=False, version=version, byteorder=order)
    assert read_cells(open_source(tmp_path / "a.dta")) == {
        "id": ["1", "2", "2000000"],
        "name": ["Ann", "", "Bo"],
        "small": ["-9", "0", "100"],
        "wide": ["-300", "7", "32740"],
        "single": ["1.1", "", "-2"],
        "precise": ["0.00001", "2.25", ""],
    }


def test_declared_range_is_missing_for_unlabelled_numbers(tmp_path):
    frame = pd.DataFrame({"id": [1, 2, 3], "pay": [12.5, 9998, 9990]})
    ranges = {"pay": [{"lo": 9990, "hi": 9999}]}
    pyreadstat.write_sav(frame, str(tmp_path / "a.sav"), missing_ranges=ranges)
    assert get_answers(read_test_panel(tmp_path / "a.sav"), "pay") == {("1", "1"): "12.5"}


def test_missing_value_can_be_given_by_label(tmp_path):
    labels = {"vote": {1: "Yes", 2: "No", 7: "Proxy"}}
    frame = pd.DataFrame({"id": [1, 2], "vote": [1, 7]})
    pyreadstat.write_sav(frame, str(tmp_path / "a.sav"), variable_value_labels=labels)
    assert get_answers(read_test_panel(tmp_path / "a.sav", missing=["proxy"]), "vote") == {
        ("1", "1"): "Yes"
    }


@pytest.mark.parametrize("suffix", [*READERS, ".xlsx", ".parquet", ".csv.gz", ".zip", ".csv.xz"])
def test_wrong_format_error_names_the_file(tmp_path, suffix):
    path = write_file(tmp_path / f"data{suffix}", "id,wave\n1,1\n" * 50)
    assert str(path) in get_error_message(read_test_panel, path)


@pytest.mark.parametrize("name", ["sample.dta", "sample.sav", "sample.zsav"])
def test_truncated_file_is_rejected(tmp_path, name):
    content = shared(f"data/formats/{name}").read_bytes()
    (tmp_path / name).write_bytes(content[: -300 if name.endswith("dta") else -100])
    assert "again" in get_error_message(read_test_panel, tmp_path / name, id="mychar")
