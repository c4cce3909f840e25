"""Reading poll files."""

import pandas as pd
import pytest

from lifemem_local.survey.poll_file import read_poll
from tests.survey.studies import get_error_message


def parse_poll_rows(*rows):
    return read_poll(pd.DataFrame([{"variable": "q", "question": "Why?"} | row for row in rows]))


def test_multi_expands_to_yes_no_questions():
    questions = parse_poll_rows({"type": "Multi", "values": "1=Cat|2=Dog", "shares": "30%|80%"})
    assert [(q.question.name, q.part_of) for q in questions] == [("q_1", "q"), ("q_2", "q")]
    assert questions[1].question.text == 'Why? Does "Dog" apply to you?'
    assert questions[1].shares == pytest.approx((0.8, 0.2))


@pytest.mark.parametrize("shares", ["0.6|0.4", "0,6|0,4", "60|40", "2=40%|1=60%", "No=40|Yes=60"])
def test_share_formats(shares):
    assert parse_poll_rows({"values": "1=Yes|2=No", "shares": shares})[0].shares == pytest.approx(
        (0.6, 0.4)
    )


def test_scale_gaps_and_bins_become_options():
    scale, ranges = parse_poll_rows(
        {"type": "ordinal", "values": "1=Low|5=High"}, {"variable": "n", "bins": "10"}
    )
    assert [option.code for option in scale.question.options] == list("12345")
    assert [option.label for option in ranges.question.options] == ["Less than 10", "10 or more"]


@pytest.mark.parametrize(
    ("row", "expected_message"),
    [
        ({"values": "Yes"}, "needs from 2 to 26"),
        ({"type": "several"}, "numeric or multi"),
        ({"question": ""}, "has no wording"),
        ({"shares": "0.9|0.9"}, "adding up to 1"),
        ({"variant_of": "frist"}, 'Did you mean "first"?'),
        ({"variant_of": "first", "values": "A|B"}, "the same option codes"),
        ({"variable": "FIRST"}, "Rename one"),
    ],
)
def test_invalid_row_error_suggests_a_fix(row, expected_message):
    valid_row = {"values": "Yes|No"}
    assert expected_message in get_error_message(
        parse_poll_rows, valid_row | {"variable": "first"}, valid_row | row
    )
