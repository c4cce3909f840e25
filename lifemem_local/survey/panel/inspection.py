"""The survey summary of `check`: attrition, coverage and data-quality warnings."""

import re
from bisect import bisect_left
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import pandas as pd

from lifemem_local.config.settings import Settings
from lifemem_local.core.codes import NO_NUMBER, get_natural_sort_key, parse_number
from lifemem_local.core.formatting import format_count, format_quoted_list, join_examples
from lifemem_local.core.types import NO_ANSWER, Option, Panel, Question
from lifemem_local.survey.panel.loading import read_survey

MAX_WORDING_SUGGESTIONS = 5
_COMMON_MISSING_CODES = (*range(-9, 0), -77, -88, -98, -99, -999, -9999)


@dataclass(frozen=True, eq=False)
class Inspection:
    panel: Panel
    findings: tuple[str, ...]  # Warnings, none of which stops a run.
    waves: pd.DataFrame  # wave, people, new, returned, left, in_every_wave_so_far
    coverage: pd.DataFrame  # variable, role, type, options, and each wave's response rate.


def inspect_survey(settings: Settings, frame: pd.DataFrame | None = None) -> Inspection:
    survey = read_survey(settings, frame)
    panel = survey.panel
    inferred = [question for question in panel.questions.values() if not question.declared]
    coverage = _compute_coverage(panel)
    response_rates = dict(zip(coverage["variable"], coverage.iloc[:, 4:].sum(axis=1), strict=True))
    causes = [  # Worst first: lost answers, then wrong answers, then unclear ones.
        (
            "Answers with undeclared codes are left out",
            _find_undeclared_codes(survey.undeclared_counts),
            "List those codes in the codebook, under values or missing.",
        ),
        (
            "Some answers look like missing codes",
            _find_missing_codes(inferred),
            "If they are, list them in data.missing.",
        ),
        (
            "Numbers are read as text because of a few cells",
            _find_mixed_types(inferred),
            "Correct those cells, or list them in data.missing.",
        ),
        (
            "Profile values change between waves",
            _find_profile_changes(panel),
            "Profiles take the first value.",
        ),
        (
            "A code with a new label in a later wave counts as another answer",
            _find_relabelled_codes(panel),
            "If only the wording changed, list the variable's values in the codebook.",
        ),
        (
            "Agents cannot interpret unlabelled codes",
            _find_unlabelled_codes(inferred),
            "If those are codes, label them in the codebook, under values.",
        ),
    ]
    findings = []
    for cause, cases, remedy in causes:
        if examples := list(cases):
            findings.append(f"{cause}: {join_examples(examples)}. {remedy}")
    findings += survey.warnings
    if unanswered := [name for name, rate in response_rates.items() if not rate]:
        findings.append(f"Nobody answered {format_quoted_list(unanswered)} in the study's waves.")
    if row_count := survey.unweighted_row_count:
        findings.append(f"{row_count:,} rows have no weight, so weighted shares leave them out.")
    if names := _rank_missing_wording(panel, response_rates):
        findings.append(
            f"Full wording would help most for {format_quoted_list(names)}. Add it in the"
            " codebook's question column."
        )
    return Inspection(panel, tuple(findings), _compute_attrition(panel), coverage)


def _find_undeclared_codes(undeclared_counts: dict[str, dict[str, int]]) -> Iterator[str]:
    totals = {name: sum(counts.values()) for name, counts in undeclared_counts.items()}
    for name in sorted(totals, key=totals.__getitem__, reverse=True):
        codes = format_quoted_list(sorted(undeclared_counts[name], key=get_natural_sort_key), 4)
        yield f'"{name}" has undeclared codes: {codes} ({format_count(totals[name], "answer")})'


def _find_profile_changes(panel: Panel) -> Iterator[str]:
    for name in panel.profile:
        answers, options = panel.answers[name], panel.questions[name].options
        first_answers = panel.get_first_answers(name)[panel.row_respondent]
        rows = np.flatnonzero((answers != NO_ANSWER) & (answers != first_answers))
        if len(rows):
            row, count = rows[0], len(np.unique(panel.row_respondent[rows]))
            yield (
                f'"{name}" for {format_count(count, "person", "people")} (for'
                f" {panel.respondent_ids[panel.row_respondent[row]]}, from"
                f' "{options[first_answers[row]].label}" to "{options[answers[row]].label}")'
            )


def _find_missing_codes(questions: list[Question]) -> Iterator[str]:
    for question in questions:
        if question.kind == "numeric":  # Its options are sorted, and there may be millions.
            options = question.options
            indices = [bisect_left(options, n, key=_get_number) for n in _COMMON_MISSING_CODES]
            codes = [options[index].code for index in sorted(set(indices) - {len(options)})]
        else:
            codes = _get_codes(question)
        if codes := list(filter(_resembles_missing_code, codes)):
            yield f'"{question.name}" has the answers {format_quoted_list(codes, 4)}'


def _find_relabelled_codes(panel: Panel) -> Iterator[str]:
    for name, question in panel.questions.items():
        declared_codes = _get_codes(question) if question.declared else []
        if codes := [code for code in declared_codes if code.partition("@")[2] in panel.waves]:
            yield f'"{name}" has {format_quoted_list(codes, 4)}'


def _find_mixed_types(questions: list[Question]) -> Iterator[str]:
    for question in questions:
        codes = _get_codes(question) if question.kind == "nominal" else []
        texts = [code for code in codes if parse_number(code) is None]
        if 0 < 2 * len(texts) < len(codes):
            yield f'"{question.name}" has {format_quoted_list(texts, 4)}'


def _find_unlabelled_codes(questions: list[Question]) -> Iterator[str]:
    for question in questions:
        codes = _get_codes(question) if 1 < len(question.options) <= 7 else []
        if codes and all(len(code) == 1 and code.isdigit() for code in codes):
            yield f'"{question.name}" has only the numbers {", ".join(codes)}'


def _rank_missing_wording(panel: Panel, response_rates: dict[str, float]) -> list[str]:
    """Return targets with only a topic, then the most answered variables with only a number."""

    def is_topic(name: str) -> bool:
        question = panel.questions[name]
        return question.text == question.label and not re.search(r"[?.!:]|( \S+){5}", question.text)

    others = [
        name
        for name in panel.profile + panel.events
        if re.fullmatch(r"\w*( \w)?\d[\w ]{0,6}|\w+( \d+)+", panel.questions[name].text[:40])
    ]
    others.sort(key=response_rates.__getitem__, reverse=True)
    return [*filter(is_topic, panel.targets), *others][:MAX_WORDING_SUGGESTIONS]


def _get_number(option: Option) -> float:
    return option.number or 0.0


def _get_codes(question: Question) -> list[str]:
    return [option.code for option in question.options]


def _resembles_missing_code(code: str) -> bool:
    return parse_number(code) in _COMMON_MISSING_CODES if code[0] == "-" else code in NO_NUMBER


def _compute_attrition(panel: Panel) -> pd.DataFrame:
    is_present = panel.row_indices >= 0
    in_previous_wave = np.pad(is_present, ((0, 0), (1, 0)))[:, :-1]
    in_earlier_wave = np.logical_or.accumulate(in_previous_wave, axis=1)
    masks = {
        "people": is_present,
        "new": is_present & ~in_earlier_wave,
        "returned": is_present & in_earlier_wave & ~in_previous_wave,
        "left": in_previous_wave & ~is_present,
        "in_every_wave_so_far": np.logical_and.accumulate(is_present, axis=1),
    }
    return pd.DataFrame({"wave": panel.waves} | {name: masks[name].sum(axis=0) for name in masks})


def _compute_coverage(panel: Panel) -> pd.DataFrame:
    roles = dict.fromkeys(panel.groups, "group") | dict.fromkeys(panel.events, "event")
    roles |= dict.fromkeys(panel.profile, "profile") | dict.fromkeys(panel.targets, "target")
    wave_count = len(panel.waves)
    wave_sizes = np.maximum(1, np.bincount(panel.row_wave, minlength=wave_count))
    rows = []
    for name, question in panel.questions.items():
        is_answered = panel.answers[name] != NO_ANSWER
        rates = np.bincount(panel.row_wave, is_answered, wave_count) / wave_sizes
        rows.append([name, roles[name], question.kind, len(question.options), *rates.tolist()])
    return pd.DataFrame(rows, columns=["variable", "role", "type", "options", *panel.waves])
