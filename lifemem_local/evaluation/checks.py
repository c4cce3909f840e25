"""The trust checks, as data: each has a description, verdicts and a table, but no markup."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from math import isnan
from typing import NamedTuple

import numpy as np
from scipy.special import ndtri

from lifemem_local.core.formatting import (
    format_count,
    format_number,
    format_p_value,
    format_percent,
    join_with_and,
)
from lifemem_local.core.types import Ints
from lifemem_local.evaluation.bootstrap import (
    CellMean,
    Estimate,
    safe_divide,
    summarize_draws,
    summarize_quantiles,
)
from lifemem_local.evaluation.cohort import MIN_CELL_SIZE
from lifemem_local.evaluation.comparisons import apply_holm_correction
from lifemem_local.evaluation.diagnostics import (
    FLOOR_PAIR_COUNT,
    AttritionContrast,
    compute_attrition_contrasts,
)
from lifemem_local.evaluation.gaps import PREDICTIVE_EVENT_COUNT, GapProducts, compute_z_score
from lifemem_local.evaluation.metrics import (
    DISTANCE_METRICS,
    METRICS,
    PRIMARY_METRICS,
    compute_primary_metrics,
)
from lifemem_local.evaluation.near_copies import find_near_copies
from lifemem_local.evaluation.scores import Scores
from lifemem_local.methods.registry import METHODS, is_baseline

Row = Sequence[str | Estimate]
DATA_SUBJECT = "the data"  # The key of a verdict that is about the data and not about a method.
WITHHELD = "withheld"
MIN_GAP_RATIO, MAX_GAP_RATIO = 0.6, 1.4
DISTORTIONS = ("flattened", "reversed", "exaggerated")
PREDICTIVE_EVENTS_LABEL = "The most predictive events"
MAX_CALIBRATION_ERROR = 0.05
MAX_MOVED_PROBABILITY, MAX_CHANGED_ANSWERS = 0.1, 0.25
MAX_OFF_OPTION_MASS = 0.5
MIN_ATTRITION_GAP, ATTRITION_ALPHA = 0.05, 0.01


class Table(NamedTuple):
    title: str
    columns: Sequence[str]
    rows: Sequence[Row]
    text_column_count: int = 1  # The columns after these hold numbers.
    note: str = ""


class Verdict(NamedTuple):
    passed: bool | None  # None if the sample is too small to decide.
    message: str

    @property
    def is_failure(self) -> bool:
        return self.passed is not None and not self.passed


class Check(NamedTuple):
    title: str
    description: str
    verdicts: Mapping[str, Verdict]  # By method name or DATA_SUBJECT.
    skip_reason: str  # Shown when `verdicts` is empty.
    table: Table | None = None
    exclude_line: str = ""

    def has_failed(self, subject: str) -> bool:
        return subject in self.verdicts and self.verdicts[subject].is_failure


def run_trust_checks(scores: Scores) -> dict[str, Check]:
    return {
        "baselines": check_baselines(scores),
        "swap": check_persona_swap(scores),
        "floor": check_human_floor(scores),
        "groups": check_group_differences(scores),
        "calibration": check_calibration(scores),
        "order": check_option_order(scores),
        "outside": check_option_mass(scores),
        "attrition": check_attrition(scores),
        "near-copies": check_near_copies(scores),
    }


def check_baselines(scores: Scores) -> Check:
    verdicts = {}
    for name in scores.model_methods if any(map(is_baseline, scores.methods)) else ():
        sentences, outcomes = [], []
        for metric in PRIMARY_METRICS:
            baseline = next(filter(is_baseline, scores.rank_methods(metric)))
            difference = scores.methods[name].subtract(scores.methods[baseline], metric)
            outcome = "not clearly apart from"
            if difference.low > 0 or difference.high < 0:
                is_better = (difference.value > 0) == (metric == "person_auc")
                outcome = "better than" if is_better else "worse than"
            outcomes.append(outcome)
            sentences.append(f"{METRICS[metric].title} is {outcome} that of {baseline}.")
        passed = "better than" in outcomes and "worse than" not in outcomes
        loss = scores.methods[name].estimate("log_loss").value
        if loss > (uniform_loss := scores.uniform.estimate("log_loss").value) + 1e-6:
            passed = False
            sentences.append(
                f"Its log loss of {loss:.3f} is worse than the {uniform_loss:.3f} of equal chances."
            )
        verdicts[name] = Verdict(passed, " ".join(sentences))
    return Check(
        "Beats baselines",
        "Does it beat the simple methods in this run? It must beat the best of them on person AUC "
        "or log loss, and lose on neither, by more than the paired interval. It also fails if its "
        "log loss is above that of equal chances. A pass does not show "
        "which part of a method earns the lead.",
        verdicts,
        "It needs a method with a language model, and a baseline beside it.",
    )


def check_persona_swap(scores: Scores) -> Check:
    verdicts, rows = {}, []
    for name, run in scores.ranked_runs.items():
        means: dict[tuple[str, str], CellMean] = defaultdict(CellMean)
        for original, swapped, answers, weights in scores.iterate_probes(run, run.swapped):
            for condition, probabilities in ("original", original), ("swapped", swapped):
                for key, draws in compute_primary_metrics(probabilities, answers, weights).items():
                    means[condition, key].add(draws)
        original_auc, original_loss = (means["original", key].draws for key in PRIMARY_METRICS)
        swapped_auc, swapped_loss = (means["swapped", key].draws for key in PRIMARY_METRICS)
        auc_decrease = summarize_draws(original_auc - swapped_auc)
        if isnan(auc_decrease.value):
            continue
        sample = format_count(max(len(probe.rows) for probe in run.swapped), "person", "people")
        effect = (
            f"with another's life, person AUC for {sample} goes from "
            f"{format_number(original_auc[0], 2)} to {format_number(swapped_auc[0], 2)}"
        )
        if passed := auc_decrease.low > 0:
            message = f"Agents rely on their own person: {effect}."
        else:
            message = f"Agents may be ignoring their person: {effect}, which is no clear loss."
        verdicts[name] = Verdict(passed, message)
        rows.append((name, auc_decrease, summarize_draws(swapped_loss - original_loss)))
    return Check(
        "Persona swap",
        "Some agents are asked again with their own profile but someone else's memories and "
        "adapter. It fails unless they clearly get worse.",
        verdicts,
        "No method here has a person's own memories or adapter to swap.",
        Table("What the swap costs", ("Method", "Person AUC lost", "Log loss added"), rows),
    )


def check_human_floor(scores: Scores) -> Check:
    floor = scores.human_floor.metrics
    metrics = [metric for metric in DISTANCE_METRICS if metric in floor]
    verdicts = {}
    rows: list[Row] = [("Two samples of people", *(summarize_quantiles(floor[m]) for m in metrics))]
    for name in scores.ranking if metrics else ():
        estimates = {metric: scores.methods[name].estimate(metric, "sampled") for metric in metrics}
        exceeded = [
            METRICS[metric].title.lower().replace("kl ", "KL ")
            for metric in metrics
            if estimates[metric].value > floor[metric].max() + 1e-9
        ]
        message = "As close to the people as another sample of this size would be."
        if exceeded:
            titles = join_with_and(exceeded)
            message = (
                f"Further from the people than another sample of people would be, on {titles}."
            )
        verdicts[name] = Verdict(not exceeded, message)
        rows.append((name, *estimates.values()))
    columns = ["Method", *(METRICS[metric].title for metric in metrics)]
    return Check(
        "Human floor",
        "Two random samples of real people differ too. It fails if sampled answers are further "
        f"from the people, on any metric, than all {FLOOR_PAIR_COUNT} pairs of such samples were "
        "from each other. Small samples differ a lot, so with few people it is easy to pass.",
        verdicts,
        "Too few people answered.",
        Table("Sampled answers beside the floor", columns, rows),
    )


def check_group_differences(scores: Scores) -> Check:
    verdicts, rows = {}, list[Row]()
    for name in scores.ranking:
        gaps = scores.group_gaps[name]
        tests = [(PREDICTIVE_EVENTS_LABEL, gaps.events)]
        tests += [(scores.get_label(key), products) for key, products in gaps.by_variable.items()]
        if len(gaps.by_variable) > 1:
            tests.insert(1, ("The whole profile", gaps.profile))
        threshold = ndtri(1 - 0.025 / len(tests))  # Bonferroni's correction.
        distortions = []
        for label, products in tests:
            outcome, slope = _classify_gaps(products, threshold), products.estimate_slope()
            rows.append((name, label, outcome, slope))
            if outcome in DISTORTIONS:
                size = "" if isnan(slope.value) else f" ({format_percent(slope.value)})"
                distortions.append(f"{label}: {outcome}{size}.")
        outcome = _classify_gaps(gaps.overall, 1.96)
        passed: bool | None = not distortions and outcome not in DISTORTIONS
        is_low = any(p.estimate_slope().value < MIN_GAP_RATIO for p in (gaps.profile, gaps.events))
        if passed and (is_low or outcome == "uncertain"):
            passed = None
        sentences = [f"Agents show {describe_gaps(gaps.overall)}.", *distortions[:4]]
        if isnan(gaps.overall.estimate_slope().value):
            sentences[0] = "The real gaps are too small to measure in this sample."
        if labels := _find_greedy_exaggerations(scores, name):
            sentences.append(f"Its greedy answers exaggerate gaps by {join_with_and(labels)}.")
        verdicts[name] = Verdict(passed, " ".join(sentences))
    return Check(
        "Group differences",
        "Do the agents' probabilities differ between groups as the real answers do? Groups come "
        f"from each profile and group variable, and from the {PREDICTIVE_EVENT_COUNT} events that "
        "best predict each target. Numbers are banded. It fails if gaps are under "
        f"{MIN_GAP_RATIO:.0%} or over {MAX_GAP_RATIO:.0%} of the real ones, beyond sampling error. "
        "A pass needs real gaps that this sample can measure.",
        verdicts if scores.panel.profile + scores.panel.groups + scores.panel.events else {},
        "The study has no profile, group or event variable.",
        Table(
            "The proportion of the real gaps that agents show",
            ("Method", "Groups by", "Gaps are", "Proportion shown"),
            rows,
            text_column_count=3,
            note="1 is right, 0 is no gap, and a negative value is a gap in the wrong direction.",
        ),
    )


def describe_gaps(products: GapProducts) -> str:
    value, low, high = map(format_percent, products.estimate_slope())
    interval = "" if low == high else f" (95% interval {low} to {high})"
    return f"{value} of the real gaps between groups{interval}"


def _classify_gaps(products: GapProducts, z_threshold: float) -> str:
    """Exaggeration is tested on the size of the agents' gaps, so it includes invented gaps."""
    real, cross, agents = products
    is_large = agents[0] > MAX_GAP_RATIO**2 * real[0]
    if is_large and compute_z_score(agents - real) > z_threshold:
        return "exaggerated"
    slope = products.estimate_slope().value
    if slope < MIN_GAP_RATIO and compute_z_score(real - cross) > z_threshold:
        return "flattened" if slope > -MIN_GAP_RATIO else "reversed"
    return "reproduced" if slope >= MIN_GAP_RATIO and not is_large else "uncertain"


def _find_greedy_exaggerations(scores: Scores, method: str) -> list[str]:
    """Return the labels of group variables on which greedy answers exceed the human floor."""
    ratios = scores.methods[method].draws_by_variable["between_group_ratio", "greedy"][:, 0]
    columns = zip(scores.panel.groups, ratios, scores.human_floor.group_ratios, strict=True)
    return [
        scores.get_label(variable)
        for variable, ratio, floor in columns
        if len(floor) and ratio > floor.max(initial=MAX_GAP_RATIO)
    ]


def check_calibration(scores: Scores) -> Check:
    verdicts, tolerance = {}, f"{100 * MAX_CALIBRATION_ERROR:.0f}"
    for name, calibration in scores.calibrations.items():
        if passed := calibration.error <= MAX_CALIBRATION_ERROR + calibration.sampling_error:
            outcome = "No clear miscalibration"
        else:
            outcome = f"Too {'sure' if calibration.is_overconfident else 'unsure'} of its answers"
        verdicts[name] = Verdict(
            passed,
            f"{outcome}: its chances are off by {100 * calibration.error:.0f} points. Luck "
            f"explains {100 * calibration.sampling_error:.0f}, and {tolerance} more are allowed.",
        )
    return Check(
        "Calibration",
        "When agents give an answer a 70% chance, is it the real one 70% of the time? It fails if "
        f"the mean error is over {tolerance} points more than luck explains. "
        "It pools all questions and options, so even equal chances pass: it does not test shares.",
        verdicts,
        "Too few people answered.",
    )


def check_option_order(scores: Scores) -> Check:
    exempt = [n for n in scores.ranking if n in METHODS and METHODS[n].averages_option_orders]
    verdicts = {}
    for name, run in scores.ranked_runs.items():
        mean = CellMean()
        for original, reordered, _, weights in scores.iterate_probes(run, run.reordered):
            total_variation = np.abs(original - reordered).sum(axis=1) / 2
            is_changed = original.argmax(axis=1) != reordered.argmax(axis=1)
            sums = np.stack([total_variation, is_changed]) @ weights[:, 0]
            mean.add(safe_divide(sums, weights[:, 0].sum()))
        if mean.count.any() and name not in exempt:
            moved, changed = mean.draws.round(12).tolist()
            verdicts[name] = Verdict(
                moved <= MAX_MOVED_PROBABILITY and changed <= MAX_CHANGED_ANSWERS,
                f"Reversing the options moves {moved:.0%} of the probability, "
                f"and changes {changed:.0%} of the likeliest answers.",
            )
    description = (
        "Some agents are asked again with the options in reverse. It fails if more than "
        f"{MAX_MOVED_PROBABILITY:.0%} of their probability moves to other answers, or more than "
        f"{MAX_CHANGED_ANSWERS:.0%} of their likeliest answers change."
    )
    for name in exempt:
        description += f" {name} averages these two orders, so it is not judged."
    skip_reason = "No method here reads the options in one order."
    return Check("Option order", description, verdicts, skip_reason)


def check_option_mass(scores: Scores) -> Check:
    verdicts = {}
    for name, run in scores.ranked_runs.items():
        mean = CellMean()
        for cell, prediction in zip(scores.cells, run.answers, strict=True):
            if prediction.option_mass is not None:
                weights = scores.cohort.get_cell_weights(cell)[:, None]
                mean.add(safe_divide((1 - prediction.option_mass) @ weights, weights.sum(axis=0)))
        if not isnan(mass := float(mean.draws[0])):
            message = f"{format_percent(mass)} of the model's probability fell outside the options."
            verdicts[name] = Verdict(mass <= MAX_OFF_OPTION_MASS, message)
    return Check(
        "Stays on the options",
        "Answers are read from the probability that the model gives each option. It fails if more "
        f"than {MAX_OFF_OPTION_MASS:.0%} went to other words, since the rest then means little.",
        verdicts,
        "No method here reads its answers from a language model's next word.",
    )


def check_attrition(scores: Scores) -> Check:
    # If every wave evaluates all who are present, only the last wave identifies the retained.
    contrasts = list(compute_attrition_contrasts(scores.panel, scores.cells[-1].respondent_indices))
    p_values = apply_holm_correction([contrast.p_value for contrast in contrasts])
    tests = [
        (p_value < ATTRITION_ALPHA and contrast.gap >= MIN_ATTRITION_GAP, contrast, p_value)
        for contrast, p_value in zip(contrasts, p_values, strict=True)
        if contrast.dropout_counts.sum() >= MIN_CELL_SIZE
        and _is_disclosable(contrast.retained_counts + contrast.dropout_counts, contrast.option)
    ]
    differences, rows = [], {}
    for is_significant, contrast, p_value in sorted(tests, key=lambda t: (not t[0], -t[1].gap)):
        if (variable := contrast.question.name) in rows:  # Keep each variable's largest gap.
            continue
        label = scores.get_label(variable)
        retained, overall = _format_attrition_shares(contrast, variable in scores.panel.targets)
        if WITHHELD in (retained, overall):  # The p-value would disclose the withheld count.
            is_higher = contrast.retained_share > contrast.overall_share
            p_text, gap = WITHHELD, "commoner among them" if is_higher else "rarer among them"
        else:
            p_text = format_p_value(p_value)
            gap = f"{retained} of the evaluated, against {overall} of everyone"
        rows[variable] = label, contrast.label, retained, overall, p_text
        if is_significant:
            differences.append(f"{label}, “{contrast.label}”: {gap}.")
    message = "The evaluated people do not clearly differ from everyone in the first wave."
    if differences:
        message = " ".join(["The evaluated people are not typical.", *differences[:3]])
    return Check(
        "Who stayed",
        "People who stay in a panel can differ from those who began it. It compares profiles, "
        "groups and targets in the study's first wave, and fails on a gap of "
        f"{100 * MIN_ATTRITION_GAP:.0f} points that chance does not explain.",
        {DATA_SUBJECT: Verdict(not differences, message)} if rows else {},
        "It needs five people of the first wave who were not evaluated in the last, with a "
        "profile, a group or a target, and with a weight above zero.",
        Table(
            "The largest gap in each variable",
            ("Variable", "Answer", "Evaluated", "Everyone", "Corrected p"),
            list(rows.values()),
            text_column_count=2,
            note="A figure is withheld where it would tell of fewer than five people.",
        ),
    )


def _is_disclosable(counts: Ints, option: int) -> bool:
    """Test that both `option` and its complement have at least MIN_CELL_SIZE respondents."""
    return bool(min(counts[option], counts.sum() - counts[option]) >= MIN_CELL_SIZE)


def _format_attrition_shares(contrast: AttritionContrast, is_target: bool) -> tuple[str, str]:
    """Format the retained and overall shares, unless one or their difference is a small count."""
    show_retained = _is_disclosable(contrast.retained_counts, contrast.option)
    small_counts = contrast.retained_counts[contrast.retained_counts < MIN_CELL_SIZE]
    # A target's chart shows its other shares, so one more would disclose the small counts' sum.
    if is_target and len(small_counts) and small_counts.sum() < MIN_CELL_SIZE:
        show_retained = False
    show_overall = not show_retained or _is_disclosable(contrast.dropout_counts, contrast.option)
    return (
        format_percent(contrast.retained_share) if show_retained else WITHHELD,
        format_percent(contrast.overall_share) if show_overall else WITHHELD,
    )


def check_near_copies(scores: Scores) -> Check:
    settings, verdicts, exclude_line = scores.results.settings, {}, ""
    skip_reason = "A forecast hides the whole wave, copies included."
    if settings.design.task != "forecast":
        skip_reason = "Too few people answered the targets for a copy to show."
        search = find_near_copies(scores.panel, settings.variables.exclude)
        exclude_line = search.exclude_line
        if search.near_copies:
            messages = " ".join(near_copy.message for near_copy in search.near_copies)
            verdicts[DATA_SUBJECT] = Verdict(False, f"Scores may be too good. {messages}")
        elif search.has_enough_rows:
            verdicts[DATA_SUBJECT] = Verdict(True, "No event was found to give a target away.")
    description = (
        "A hidden answer is easy to guess if an event repeats it: the same question under another "
        "name, a score made from it, or a follow-up asked only of those who said yes."
    )
    return Check("Near-copies", description, verdicts, skip_reason, exclude_line=exclude_line)
