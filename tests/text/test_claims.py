import math

import pytest

from benchmarks.record_reader import build_question
from lifemem_local.text.claims import NO_CLAIM, build_claims, is_about_another_person
from lifemem_local.text.quantities import find_range, parse_option


@pytest.mark.parametrize(
    ("text", "affirmative", "negative"),
    [
        ("Are you married?", "I am married.", "I am not married."),
        ("Do you ever ski?", "I sometimes ski.", "I never ski."),
        ("Don't you own a car?", "I own a car.", "I do not own a car."),
        ("Is it true that you never pray?", "I never pray.", "I pray."),
        ("Should the tax be cut?", "The tax should be cut.", "The tax should not be cut."),
        ("Is your street safe?", "My street is safe.", "My street is not safe."),
        ("DOES R SMOKE", "I smoke.", "I do not smoke."),
    ],
)
def test_yes_no_question_gives_claim_and_negation(text, affirmative, negative):
    claims = build_claims(build_question(text, "", "nominal", ["No", "Yes"]))
    assert claims.texts == (affirmative, negative)
    assert claims.indices.tolist() == [1, 0]


def test_unlabelled_scale_points_take_the_side_of_the_nearest_label():
    labels = ["Strongly disagree", "2", "3", "4", "5", "6", "Strongly agree"]
    claims = build_claims(build_question("I like my job.", "", "ordinal", labels))
    assert claims.indices.tolist() == [1, 1, NO_CLAIM, NO_CLAIM, NO_CLAIM, 0, 0]


def test_claim_omits_the_other_options_listed_in_the_question():
    text = "Do you favor or oppose the new bridge?"
    claims = build_claims(build_question(text, "", "nominal", ["Favor", "Oppose"]))
    assert claims.texts == ("I favor the new bridge.", "I oppose the new bridge.")


@pytest.mark.parametrize(
    ("premise", "claim", "expected"),
    [
        ("My mother is a nurse.", "I am a nurse.", True),
        ("I am a nurse.", "My wife is a nurse.", True),
        ("Spouse labor force status: retired.", "I am retired.", True),
        ("My husband is retired.", "My spouse is retired.", False),
        ("My husband is retired.", "I am married.", False),
        ("I live with my mother.", "I live alone.", False),
    ],
)
def test_subject_of_claim_is_compared(premise, claim, expected):
    assert is_about_another_person(premise, claim) is expected


@pytest.mark.parametrize(
    ("label", "inside", "outside"),
    [
        ("Over 40", 40.5, 40),
        ("65+", 65, 64),
        ("Three or more", 3, 2),
        ("No more than 2", 2, 3),
        ("Under $1,000", 999, 1000),
        ("$20,000 to $24,999", 24_999, 25_000),
        ("18-29", 18, 30),
        ("None", 0, 1),
    ],
)
def test_option_is_parsed_as_interval(label, inside, outside):
    interval = parse_option(label)
    assert interval.low <= inside <= interval.high
    assert not interval.low <= outside <= interval.high


def test_range_that_describes_a_noun_is_not_the_quantity():
    assert find_range("I have children under 18.") is None
    assert find_range("I have at least 2 children.").high == math.inf
