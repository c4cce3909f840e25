"""Formats answers as English statements, with deterministic templates."""

import re
from collections.abc import Iterable
from functools import lru_cache
from itertools import chain, zip_longest

from lifemem_local.core.codes import parse_number
from lifemem_local.core.types import Event, Option, Question
from lifemem_local.text.grammar import (
    GRID_ITEM,
    PLACEHOLDER,
    convert_to_first_person,
    convert_to_second_person,
    is_first_person,
)
from lifemem_local.text.sentence_rules import build_sentence

_OTHER_TENSE = re.compile(r"\b(are|is|do|does|feel|have) \((?:were|was|did|felt|had)\)")
_BRACKETED_FILL = re.compile(r"(?<= )\[(?!(?:the|this|that|your|an?|his|her)\b)([a-z ]{3,30})\]")
_TRAILING_EXPLANATION = re.compile(
    r"(?<=\?) (?:\([^?]*\)\.?|(?:By .{1,40} we mean|Please|Where 1 means) [^?:]*)$"
)
_NUMBER_SENTINEL = "90817263.54453627"
_INTERVIEWER_NOTE = re.compile(r" ?\[(?:READ|SHOW|HAND|PROBE|CODE|DO NOT|INTERVIEWER)\b[^\]]*\]")
_INSTRUCTION = re.compile(
    r"(?:READ|SHOW|HAND|PROBE|CODE|DO NOT|INTERVIEWER|IF|ASK|RECORD|ENTER)\b"
    r"|(?i:(?:please )?(?:select|check|tick|mark|choose|circle) (?:all|one|only|up to)\b)|\s*$"
)
_DEFINITION = re.compile(r"\bwe mean\b")


def build_event(question: Question, answer: int, wave: int) -> Event:
    option = question.options[answer]
    first_person_text = format_first_person_statement(question, option)
    return Event(wave, format_statement(question, option), first_person_text, question, answer)


def build_custom_event(text: str, wave: int) -> Event:
    """Accept `text` in either person: "You lost your job", "I lost my job" or "Lost a job"."""
    if is_first_person(text):
        return Event(wave, convert_to_second_person(text), text)
    return Event(wave, text, convert_to_first_person(text))


def format_statement(question: Question, option: Option) -> str:
    return option.statement or _format_statement_pair(question, option)[0]


def format_first_person_statement(question: Question, option: Option) -> str:
    return option.first_person_text or _format_statement_pair(question, option)[1]


def format_recall_cue(question: Question | None) -> str:
    """Return the training prompt for a first-person statement. A custom event passes None."""
    if question is None:
        return "Tell me something about your life."
    return f"Tell me about this part of your life: {question.label.rstrip('.?:')}."


def format_question(question: Question) -> str:
    """Return the wording that agents are asked, without questionnaire annotations."""
    text = _remove_annotations(question.text)
    if question.text == question.label and not re.search(r"[?.!:]", text) and len(text) < 80:
        # Many data files record only a topic.
        return text if is_first_person(text) else f"{text}: which answer is yours?"
    return text


def format_profile(answers: Iterable[tuple[Question, Option]]) -> str:
    return " ".join(format_statement(question, option) for question, option in answers)


def _format_statement_pair(question: Question, option: Option) -> tuple[str, str]:
    """Return the statement in the second person and in the first."""
    text, topic, answer = question.text, question.label, option.label
    if question.kind == "numeric" and answer == option.code and (option.number or 0) > 1:
        # Share one cache entry among the thousands of values of a continuous variable.
        second, first = _render_statement_pair(text, topic, _NUMBER_SENTINEL, True)
        return second.replace(_NUMBER_SENTINEL, answer), first.replace(_NUMBER_SENTINEL, answer)
    return _render_statement_pair(text, topic, answer, question.kind == "numeric")


@lru_cache(maxsize=1 << 16)
def _render_statement_pair(text: str, topic: str, answer: str, is_numeric: bool) -> tuple[str, str]:
    question = _remove_annotations(text)
    # Keep the explanation for a numeric answer, since it may state the unit.
    if not GRID_ITEM.search(question) and (
        parse_number(answer) is None or _DEFINITION.search(question)
    ):
        question = _TRAILING_EXPLANATION.sub("", question)
    template, *arguments = build_sentence(
        question, topic.replace(PLACEHOLDER, ""), answer, is_numeric
    )
    second, first = (
        "".join(chain(*zip_longest(variant.split(PLACEHOLDER), arguments, fillvalue="")))
        for variant in (template, _convert_template(template))
    )
    return second, first


_convert_template = lru_cache(maxsize=1 << 12)(convert_to_first_person)


@lru_cache(maxsize=1 << 12)
def _remove_annotations(text: str) -> str:
    text = " ".join(text.replace(PLACEHOLDER, "").split())
    if item := GRID_ITEM.search(text):
        stem = _remove_annotations(text[: item.start()])
        return stem if _INSTRUCTION.match(item[1]) else stem + item[0]
    text = _INTERVIEWER_NOTE.sub("", text)
    text = re.sub(r"(?<=\w)( \([a-z][^()?]{0,200})\?\)$", r"\1)?", text)
    text = _BRACKETED_FILL.sub(r"the \1", _OTHER_TENSE.sub(r"\1", text))
    return re.sub(r"\[([A-Za-z][^\[\]]{2,300})\]", r"\1", text)
