"""Formatting answers as statements."""

import re

import pytest

from lifemem_local.config.study_file import load_settings
from lifemem_local.core.codes import parse_number
from lifemem_local.core.types import Option, Question
from lifemem_local.survey.drafting.demo import write_demo
from lifemem_local.survey.panel.loading import read_panel
from lifemem_local.text.statements import (
    build_custom_event,
    format_first_person_statement,
    format_statement,
)
from tests.shared_data import shared

SENTENCES = """
Are you married? | No | You are not married.
Have you ever been arrested? | No | You have never been arrested.
Did you vote last May? | Yes | You voted last May.
Did you smoke or drink? | Yes | You did smoke or drink.
Do you have any pets? | Yes | You have some pets.
Can you speak any foreign languages? | Yes | You can speak some foreign languages.
Do you smoke? [Select one] | No | You do not smoke.
I have Type I diabetes. | True | You have Type I diabetes.
How often do you pray? | Once a week | You pray once a week.
How often do you feel lonely? | Hardly ever | You hardly ever feel lonely.
How satisfied are you with your job? | Very satisfied | You are very satisfied with your job.
How many children do you have? | 1 | You have 1 child.
How many children do you have? | 12 | You have 12 children.
How many hours a week do you work? | 37.5 | You work 37.5 hours a week.
How many times have you moved house? | 3 | You have moved house 3 times.
On how many days did you exercise in the past week? | 2 | In the past week, you exercised on 2 days.
On how many days did you exercise? | 0 | You did not exercise on any day.
What share of your friends smoke? | About half | You say that about half of your friends smoke.
Should marijuana be legal? | No | You think that marijuana should not be legal.
How do you feel about your school? | Dislike it a lot | You dislike your school a lot.
Are you married, single or widowed? | Single | You are single.
Would you say your health is good, fair or poor? | Fair | You think that your health is fair.
How safe do you think your area is? | Very safe | You think that your area is very safe.
I like my work. | Strongly agree | You strongly agree with the statement "I like my work".
I am happy. | False | It is not true that you are happy.
I never lie. | False | You say that the statement "I never lie" is false.
Marital status | Divorced | Your marital status is divorced.
Smoker | Yes | For "Smoker", your answer was "Yes".
"""
# A rule could flip or garble each of these.
QUOTED = """
Do you not like it? | Yes
Do you rent, or do you own? | No
Are you for or against the plan? | For
Should taxes be raised or cut? | Yes
How many hours do you sleep? | 30 minutes
How is your job going? | Well
Would you take any job? | Yes
Would you take any job? | No
How much do you agree? – I feel safe | Agree
Are you willing to move anywhere? | Yes
Do you work harder than anyone else? | Yes
Do you have any of these? [Boat] | No
Do you have any of these? Please answer each row. [boat] | Yes
Do you agree that these are safe? [Boats] | Agree
"""


def parse_cases(text):
    return [line.split(" | ") for line in text.strip().splitlines()]


def format_statements(text, answer):
    option = Option(answer, answer, parse_number(answer))
    question = Question("q", text, text, "nominal" if option.number is None else "numeric", ())
    return format_statement(question, option), format_first_person_statement(question, option)


@pytest.mark.parametrize(("text", "answer", "expected"), parse_cases(SENTENCES))
def test_answer_is_formatted_as_statement(text, answer, expected):
    assert format_statements(text, answer)[0] == expected


@pytest.mark.parametrize(("text", "answer"), parse_cases(QUOTED))
def test_ambiguous_question_is_quoted(text, answer):
    template = f'Asked "{text}", {{}} answered "{answer}".'
    assert format_statements(text, answer) == (template.format("you"), template.format("I"))


@pytest.mark.parametrize(
    ("second", "first"),
    [
        ("You were fired, and your boss thanked you.", "I was fired, and my boss thanked me."),
        ("You are sure that you hurt yourself.", "I am sure that I hurt myself."),
        ("You have type I diabetes and ME.", "I have type I diabetes and ME."),
        ("You took I-95 to your I.T. job.", "I took I-95 to my I.T. job."),
        ("You think World War I was long.", "I think World War I was long."),
        ("You like the class you took.", "I like the class I took."),
    ],
)
def test_custom_event_accepts_either_person(second, first):
    for text in (second, first):
        event = build_custom_event(text, 0)
        assert (event.statement, event.first_person_text) == (second, first)


@pytest.mark.parametrize("survey", ["demo", "nlsy97"])
def test_real_survey_statements_are_unique(tmp_path, survey):
    path = write_demo(tmp_path) if survey == "demo" else shared("studies/nlsy97.toml")
    for question in read_panel(load_settings(path)).questions.values():
        sampled_options = question.options[:40]
        assert len({format_statement(question, option) for option in sampled_options}) == len(
            sampled_options
        )
        for option in sampled_options:
            unquoted = re.sub(r'"[^"]*"', "", format_first_person_statement(question, option))
            assert not re.search(r"\byour?\b|\bI (?:are|were)\b|[\[\]\0]", unquoted, re.I)
