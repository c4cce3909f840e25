"""Each CSV dialect gives the same result as the baseline, or an error that names the cause."""

import csv
import io
import re
import unicodedata

import pytest

from lifemem_local.survey.event_files import read_custom_events
from lifemem_local.survey.panel.inspection import inspect_survey
from lifemem_local.survey.poll_file import read_poll
from tests.survey.studies import (
    get_answers,
    get_error_message,
    get_events,
    make_settings,
    read_test_panel,
    write_file,
)

TABLES = {
    "data": [
        ["id", "wave", "job", "pay", "health"],
        ["1", "1", "Café owner", "1250.5", "1"],
        ["1", "2", "Clerk, senior", "-1", "2"],
        ["2", "1", "None", "900", ""],
    ],
    "codebook": [
        ["variable", "question", "values", "bins"],
        ["health", "In general, how is your health?", "1=Très bien|2=Poor", ""],
        ["pay", "What is your pay?", "", "1000.5"],
    ],
    "wording": [["variable", "code", "statement"], ["job", "Café owner", "You run a café, alone."]],
    "poll": [
        ["variable", "question", "values", "shares", "variant_of"],
        ["tax", "Tax cafés, for once?", "1=Yes|2=No", "0.6|0.4", ""],
        ["levy", "A levy?", "1=Yes|2=No", "", "tax"],
    ],
    "notes": [["text", "wave"], ["You opened a café, at last.", "1"], ["You moved.", ""]],
}


def format_csv(rows, **dialect):
    stream = io.StringIO()
    csv.writer(stream, **{"lineterminator": "\n"} | dialect).writerows(rows)
    return stream.getvalue()


def map_cells(rows, transform):
    return [[transform(cell) for cell in row] for row in rows]


VARIANTS = {
    "byte-order mark": lambda rows: "\ufeff" + format_csv(rows),
    "semicolons": lambda rows: format_csv(rows, delimiter=";"),
    "tabs": lambda rows: format_csv(rows, delimiter="\t"),
    "decimal commas": lambda rows: re.sub(r"(\d)\.(\d)", r"\1,\2", format_csv(rows, delimiter=";")),
    "CRLF": lambda rows: format_csv(rows, lineterminator="\r\n"),
    "CR": lambda rows: format_csv(rows, lineterminator="\r"),
    "all quoted": lambda rows: format_csv(rows, quoting=csv.QUOTE_ALL),
    "stray spaces": lambda rows: format_csv(map_cells(rows, " {}\xa0".format)),
    "capital headers": lambda rows: format_csv(map_cells(rows[:1], str.upper) + rows[1:]),
    "headers in words": lambda rows: format_csv(rows).replace("variant_of", "Variant of"),
    "empty rows": lambda rows: format_csv([*rows[:2], [], [""] * len(rows[0]), *rows[2:], []]),
    "empty last column": lambda rows: format_csv([[*row, ""] for row in rows]),
    "short rows": lambda rows: re.sub(",+\n", "\n", format_csv(rows)),
    "title": lambda rows: format_csv([["My survey, 2020"], [], *rows]),
    "separator line": lambda rows: "sep=;\n" + format_csv(rows, delimiter=";"),
    "decomposed accents": lambda rows: unicodedata.normalize("NFD", format_csv(rows)),
}


def read_all_tables(directory, variant, file_encoding="utf-8", encoding=None):
    paths = {
        name: write_file(directory / f"{name}.csv", variant(t), file_encoding)
        for name, t in TABLES.items()
    }
    overrides = {"wave": "wave", "missing": [-1], "encoding": encoding}
    overrides |= {"codebook": paths["codebook"], "wording": paths["wording"]}
    return (
        [
            (*row[:2], row[2].lower(), *row[3:])
            for row in get_events(read_test_panel(paths["data"], **overrides))
        ],
        get_answers(
            read_test_panel(paths["data"], variables={"targets": ["pay"]}, **overrides), "pay"
        ),
        read_poll(paths["poll"], encoding),
        read_custom_events(paths["notes"], encoding),
    )


@pytest.fixture(scope="module")
def baseline(tmp_path_factory):
    return read_all_tables(tmp_path_factory.mktemp("clean"), format_csv)


def test_baseline_tables(baseline):
    assert baseline[0][:3] == [
        ("1", "1", "health", "1", "In general, your health is Très bien."),
        ("1", "1", "job", "Café owner", "You run a café, alone."),
        ("1", "1", "pay", "1250.5", "Your pay is 1250.5."),
    ]
    assert baseline[1] == {("1", "1"): "1000.5 or more", ("2", "1"): "Less than 1000.5"}
    assert [(q.shares, q.variant_of) for q in baseline[2]] == [((0.6, 0.4), None), (None, "tax")]
    assert baseline[3] == [("You opened a café, at last.", "1"), ("You moved.", None)]


@pytest.mark.parametrize("variant", VARIANTS)
def test_csv_variant_matches_baseline(tmp_path, baseline, variant):
    assert read_all_tables(tmp_path, VARIANTS[variant]) == baseline


@pytest.mark.parametrize("encoding", ["windows-1252", "utf-16"])
def test_non_utf8_file_requires_encoding_setting(tmp_path, baseline, encoding):
    assert "data.encoding" in get_error_message(read_all_tables, tmp_path, format_csv, encoding)
    assert "data.encoding" in get_error_message(read_poll, tmp_path / "poll.csv")
    assert "data.encoding" in get_error_message(read_test_panel, tmp_path / "data.csv", wave="wave")
    assert read_all_tables(tmp_path, format_csv, encoding, encoding) == baseline
    assert "data.encoding" in get_error_message(
        read_all_tables, tmp_path, format_csv, "utf-8", encoding
    )


def read_column(tmp_path, cells, **overrides):
    rows = [["id", "x"], *enumerate(cells)]
    panel = read_test_panel(
        write_file(tmp_path / "a.csv", format_csv(rows, delimiter=";")), missing=[-1], **overrides
    )
    return list(get_answers(panel, "x").values())


@pytest.mark.parametrize(
    ("cells", "expected"),
    [
        (["1,250.5", "1,300"], ["1250.5", "1300"]),
        (["1.250,5", "1.300"], ["1250.5", "1300"]),
        (["1\xa0250,5", "7"], ["1250.5", "7"]),
        (["1.2505E+03", "1e+05"], ["1250.5", "100000"]),
        (["１２．５", "3.0"], ["12.5", "3"]),
        (["−1", "(1)", "1-", "(2)", "4"], ["-2", "4"]),
        (["(1)", "(2)"], ["(1)", "(2)"]),
        (["NA", "NaN", "#DIV/0!", "Refused", "4"], ["4"]),
        (["NA", "EU"], ["NA", "EU"]),
        (["None", "2"], ["None", "2"]),
        (["Female", "FEMALE", "Female.", "Ｆｅｍａｌｅ"], ["Female"] * 4),
        (["Driver’s mate", "Driver's mate"], ["Driver's mate"] * 2),
        (["01", "1"], ["1", "1"]),
    ],
)
def test_cell_normalization(tmp_path, cells, expected):
    assert read_column(tmp_path, cells) == expected


def test_ambiguous_number_requires_decimal_setting(tmp_path):
    assert "data.decimal" in get_error_message(read_column, tmp_path, ["1.300", "7"])
    assert read_column(tmp_path, ["1.300", "7"], decimal=",") == ["1300", "7"]


def test_text_in_numeric_column_is_reported(tmp_path):
    path = write_file(tmp_path / "a.csv", "id,pay\n1,10\n2,20\n3,30\n4,about 40\n")
    assert '"about 40"' in inspect_survey(make_settings(path)).findings[0]


@pytest.mark.parametrize(
    ("rows", "expected_message"),
    [
        ("1,cook\nTotal,1\n", 'row 3 has the id "Total"'),
        ("1,cook\nid,job\n2,vet\n", 'row 3 has the id "id"'),
        ("1.23457E+11,cook\n", "a spreadsheet has rounded"),
        ("1,cook,senior\n", "row 2 has 3 cells"),
        ('1,"cook\n2,vet\n3,vet\n', "row 2 opens a quote"),
        (",cook\n1,vet\n", 'row 2 has answers but no "id"'),
        ("", "has no answers"),
    ],
)
def test_invalid_row_error_names_the_row(tmp_path, rows, expected_message):
    assert expected_message in get_error_message(
        read_test_panel, write_file(tmp_path / "a.csv", f"id,job\n{rows}")
    )
