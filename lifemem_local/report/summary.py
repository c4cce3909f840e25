"""The summary sentences at the top of the report, which the terminal also prints."""

from collections.abc import Mapping
from math import isnan

import numpy as np
from scipy.special import ndtri

from lifemem_local.core.formatting import format_count, format_number, format_percent, join_with_and
from lifemem_local.evaluation.checks import DATA_SUBJECT, Check, describe_gaps
from lifemem_local.evaluation.comparisons import compare_methods
from lifemem_local.evaluation.scores import Scores
from lifemem_local.methods.registry import CHANCE_METHOD

SMALL_SAMPLE_SIZE = 50
TASK_DESCRIPTIONS = {
    "unasked": "Nobody's answers to the targets were visible, as if they had never been asked.",
    "impute": "Their answers to the targets were hidden, and other people's were visible.",
    "forecast": "Each wave was predicted from earlier waves alone.",
}
DATA_FAILURES = {
    "near-copies": "an event gives a target away, which flatters scores",
    "attrition": "the evaluated people are not typical of the panel",
}


def describe_scope(scores: Scores) -> str:
    sample = format_count(scores.cohort.size, "person", "people")
    questions = format_count(len({cell.question.name for cell in scores.cells}), "question")
    waves = format_count(len({cell.wave for cell in scores.cells}), "wave")
    task = TASK_DESCRIPTIONS[scores.results.settings.design.task]
    weighting = "" if scores.panel.row_weight is None else " Scores and shares use survey weights."
    return f"Agents for {sample} answered {questions} in {waves}. {task}{weighting}"


def build_summary(scores: Scores, checks: Mapping[str, Check]) -> list[str]:
    if not scores.cells or not scores.results.methods:
        return ["The study has no targets, so nothing was scored."]
    if not scores.is_reportable:
        return ["Fewer than five people answered, so the report withholds every result."]
    method = (scores.model_methods or scores.ranking)[0]
    sentences = [
        _describe_share_error(scores, method),
        _describe_group_gaps(scores, method),
        _describe_auc(scores),
        _describe_log_loss(scores),
        _describe_checks(scores, checks),
    ]
    for name, failure in DATA_FAILURES.items():
        if checks[name].has_failed(DATA_SUBJECT):
            sentences.append(f"The data failed “{checks[name].title}”: {failure}.")
    if (size := scores.cohort.size) < SMALL_SAMPLE_SIZE:
        sentences.append(f"With only {size} people, every figure and verdict is rough.")
    return sentences


def _describe_share_error(scores: Scores, method: str) -> str:
    error, uniform_error = (
        s.estimate("share_error") for s in (scores.methods[method], scores.uniform)
    )
    sentence = f"The answer shares of {method} are off by {error.value:.1f} points on average"
    if error.high > error.low:
        sentence += f" (95% interval {error.format_interval(1)})"
    errors = scores.average_by_question(scores.methods[method].cell_values["share_error", ""])
    if len(errors) > 1 and error.value > 0:
        label = scores.get_label(list(scores.cell_indices)[np.nanargmax(errors)])
        sentence += f", and by {np.nanmax(errors):.1f} for “{label}”"
    return f"{sentence}. Equal shares for every option are off by {uniform_error.value:.1f}."


def _describe_group_gaps(scores: Scores, method: str) -> str:
    gaps = scores.group_gaps[method]
    if isnan(gaps.overall.estimate_slope().value):
        return "This sample has no measurable gap between groups, so the agents' gaps are untested."
    sentence = f"Its agents show {describe_gaps(gaps.overall)}"
    profile, events = (products.estimate_slope().value for products in (gaps.profile, gaps.events))
    if not isnan(profile + events):
        sentence += (
            f": {format_percent(profile)} by profile, and {format_percent(events)} by the events "
            "that best predict each target"
        )
    return sentence + "."


def _describe_auc(scores: Scores) -> str:
    methods, (best, *others) = scores.methods, scores.ranking
    auc = methods[best].estimate("person_auc")
    if isnan(auc.value):
        return "The people never disagreed, so no method could be tested on telling them apart."
    interval = f"95% interval {auc.format_interval(2)}; chance is 0.5"
    result = f"a person AUC of {auc.value:.2f} ({interval})"
    # Bonferroni correction for selecting the best of the methods whose AUC is not constant.
    test_count = sum(np.nanstd(item.draws["person_auc", ""]) > 1e-9 for item in methods.values())
    margin = ndtri(1 - 0.025 / max(test_count, 1)) / ndtri(0.975) * (auc.value - auc.low)
    if not auc.value - margin > 0.5:
        caveat = f" The best of {test_count} could do that by luck." if auc.low > 0.5 else ""
        return f"No method clearly tells people apart. The best is {best}, with {result}.{caveat}"
    if not others:
        return f"{best} tells people apart, with {result}."
    lead = methods[best].subtract(methods[others[0]], "person_auc")
    tests = compare_methods(scores, "person_auc")
    p_holm = next(test.p_holm for test in tests if {test.method, test.versus} == {best, others[0]})
    if not lead.low > 0:
        caveat = ", which could be chance"
    else:
        caveat = "" if p_holm <= 0.05 else ", though not surely on other questions"
    lead_text = lead.format_with_interval(2 if lead.value >= 0.05 else 3)
    return (
        f"{best} is best at telling people apart, with {result}. "
        f"It leads {others[0]} by {lead_text}{caveat}."
    )


def _describe_log_loss(scores: Scores) -> str:
    best, *others = scores.rank_methods("log_loss")
    losses = {n: format_number(s.estimate("log_loss").value) for n, s in scores.methods.items()}
    if not others:
        return f"Its log loss is {losses[best]}."
    if best == CHANCE_METHOD.name:
        return (
            "No method puts more probability on people's real answers than equal chances do: the "
            f"log loss of {others[0]} is {losses[others[0]]}, against {losses[best]}."
        )
    reference = CHANCE_METHOD.name if CHANCE_METHOD.name in others else others[0]
    return (
        f"{best} puts the most probability on people's real answers: its log loss is "
        f"{losses[best]}, against {losses[reference]} for {reference}."
    )


def _describe_checks(scores: Scores, checks: Mapping[str, Check]) -> str:
    best, *others = scores.model_methods or scores.ranking
    check_count = sum(best in check.verdicts for check in checks.values())
    titles = [f"“{check.title}”" for check in checks.values() if check.has_failed(best)]
    sentence = f"{best} failed {len(titles) or 'none'} of its {check_count} trust checks"
    sentence += f": {join_with_and(titles)}." if titles else "."
    for check in checks.values():
        if best in check.verdicts and check.verdicts[best].passed is None:
            sentence += f" The sample is too small to decide “{check.title}”."
    failing = [name for name in others if any(check.has_failed(name) for check in checks.values())]
    if failing:
        names = join_with_and(failing) if len(failing) <= 3 else f"{len(failing)} other methods"
        sentence += f" {names} failed at least one{' each' if len(failing) > 1 else ''}."
    return sentence
