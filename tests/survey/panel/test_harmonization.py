"""Values that have two readings, the input that Arrow receives, and the output of `check`."""

import shlex

import pyarrow as pa
import pytest
from click.testing import CliRunner
from pyarrow import csv as arrow_csv

from lifemem_local.cli.surveys import check
from lifemem_local.survey.drafting.demo import write_demo
from tests.survey.studies import get_answers, get_error_message, read_test_panel, write_file


def read_labels(directory, cells, separator, row_end="", **data):
    rows = [f'{index}{separator}"{cell}"{row_end}\n' for index, cell in enumerate(cells, 1)]
    path = write_file(directory / "a.csv", f"id{separator}value\n" + "".join(rows))
    return list(get_answers(read_test_panel(path, **data), "value").values())


@pytest.mark.parametrize("row_end", ["", ";"])
@pytest.mark.parametrize(
    ("cells", "decimal", "expected"),
    [
        (["1.200,5", "24.000", "3.100"], None, ["1200.5", "24000", "3100"]),
        (["24.000", "24"], ",", ["24000", "24"]),
        (["(24.000)", "1.000"], ",", ["-24000", "1000"]),
        (["24.000", "7"], ".", ["24", "7"]),
        (["24.000", "0.500"], None, ["24", "0.500"]),
    ],
)
def test_round_thousands_keep_their_zeros(tmp_path, cells, decimal, expected, row_end):
    data = {"decimal": decimal} if decimal else {}
    assert read_labels(tmp_path, cells, ";", row_end, **data) == expected


def test_ambiguous_round_thousands_require_the_decimal_setting(tmp_path):
    assert "data.decimal" in get_error_message(read_labels, tmp_path, ["24.000", "7"], ";")
    assert read_labels(tmp_path, ["24.000", "7"], ",") == ["24", "7"]


@pytest.mark.parametrize("separator", [",", "\t"])
@pytest.mark.parametrize(
    "cells", [["1", "1,2", "2,4", "1,10"], ["1", "2", "2,1"], ["1", "1 888", "3"]]
)
def test_multiselect_answers_stay_text(tmp_path, cells, separator):
    assert read_labels(tmp_path, cells, separator) == cells


def test_numbers_are_not_read_as_multiselect_answers(tmp_path):
    assert read_labels(tmp_path, ["37,5", "1,5"], ",") == ["37.5", "1.5"]
    assert read_labels(tmp_path, ["1,2", "1"], ",", decimal=",") == ["1.2", "1"]
    assert read_labels(tmp_path, ["1 250", "1 888", "1"], ",") == ["1250", "1888", "1"]


def test_arrow_threads_receive_no_python_object(tmp_path, monkeypatch):
    read_csv, threaded_calls = arrow_csv.read_csv, []

    def record_call(source, read_options, parse_options, convert_options):
        assert isinstance(source, pa.NativeFile)
        assert not isinstance(source, pa.PythonFile)
        assert not (read_options.use_threads and parse_options.invalid_row_handler)
        threaded_calls.append(read_options.use_threads)
        return read_csv(source, read_options, parse_options, convert_options)

    monkeypatch.setattr(arrow_csv, "read_csv", record_call)
    assert read_labels(tmp_path, ["cook", "vet"], ",", row_end=",") == ["cook", "vet"]
    assert threaded_calls == [True, False]


def test_check_suggests_a_run_with_the_same_options(tmp_path):
    study_path = write_demo(tmp_path / "my study")
    arguments = [str(study_path), "--respondents", "12", "--set", "memory.top_k=3"]
    result = CliRunner().invoke(check, arguments, catch_exceptions=False)
    suggestion = result.output.partition("Nothing stops a run:")[2]
    assert shlex.split(suggestion) == ["lifemem", "run", *arguments, "--out", "results"]
