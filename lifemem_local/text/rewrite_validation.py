"""Checks that a model's rewrite of a statement preserves the respondent's answer.

The rules favor precision, since a rejected rewrite falls back to the template.
"""

import re

from lifemem_local.core.types import Option, Question

NEGATIONS = frozenset(["no", "not", "never", "none", "nothing", "neither", "nor", "false"])
POLAR_WORDS = frozenset(["yes", "no", "true", "false"])
STOP_WORDS = frozenset(
    "a an the you your yours yourself i me my myself it is are am was were be been do does did "  # noqa: SIM905
    "have has had to of in on at for with as that this and or how what which would s".split()
)


def validate_rewrite(text: str, question: Question, option: Option) -> str:
    """Return the reason for rejecting the rewrite `text`, or "" if it is valid."""
    if not re.fullmatch(r"Your?\b[^?!\n]*\.", text) or re.search(r"\. [A-Z]", text):
        return "not one statement about the person"
    rewrite_words, question_words = _tokenize(text), _tokenize(f"{question.text} {question.label}")
    answer = _tokenize(option.label)
    if _count_negations(question_words):
        return "the question has a negation, so a flip could not be seen"
    if _count_negations(rewrite_words) != _count_negations(answer):
        return "flips the answer"
    stems = _get_content_stems(rewrite_words)
    if not set(answer) <= POLAR_WORDS and not _get_content_stems(answer) <= stems:
        return "loses the answer"
    option_stems = {
        word for other in question.options for word in _get_content_stems(_tokenize(other.label))
    }
    if stems & (option_stems - _get_content_stems(answer)) - _get_content_stems(
        _tokenize(question.label)
    ):
        return "has words of another answer"
    if stems - _get_content_stems(question_words) - _get_content_stems(answer):
        return "adds to the answer"
    topics = [_get_content_stems(_tokenize(part)) for part in (question.text, question.label)]
    # A yes/no answer has no content words, so the rewrite must keep the whole question.
    min_overlap = 1.0 if set(answer) <= POLAR_WORDS else 0.5
    if not any(topic and len(topic & stems) >= min_overlap * len(topic) for topic in topics):
        return "loses the question"
    return ""


def _tokenize(text: str) -> list[str]:
    expanded = re.sub(r"n['’]t\b|(?<=\bcan)not\b", " not", text.casefold())
    return re.findall(r"\w+", expanded)


def _count_negations(words: list[str]) -> int:
    return sum(word in NEGATIONS for word in words)


def _get_content_stems(words: list[str]) -> set[str]:
    """Drop stop words and strip suffixes, so that "smokes" and "smoked" match "smoke"."""
    content_words = set(words) - STOP_WORDS - NEGATIONS - POLAR_WORDS
    return {re.sub(r"(?<=\w\w\w)(ing|ed|es|e|s)$", "", word) for word in content_words}
