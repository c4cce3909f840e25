"""The tables of the report page, apart from those of the trust checks."""

from collections.abc import Iterator, Sequence
from dataclasses import fields, is_dataclass
from math import inf

import numpy as np

from lifemem_local.core.formatting import format_number, format_p_value, format_percent
from lifemem_local.evaluation.bootstrap import Estimate, average_finite
from lifemem_local.evaluation.checks import Row, Table
from lifemem_local.evaluation.comparisons import compare_methods
from lifemem_local.evaluation.metrics import DECODINGS, METRICS, PRIMARY_METRICS
from lifemem_local.evaluation.scores import Scores
from lifemem_local.methods.registry import METHODS
from lifemem_local.report.disclosure import format_without_directories
from lifemem_local.results import HeldOutScore, Results

SIMILARITY_BANDS = {
    "far (under 0.5)": (-inf, 0.5),
    "middling (0.5 to 0.7)": (0.5, 0.7),
    "near (0.7 or more)": (0.7, inf),
    "any": (-inf, inf),
}
HELD_OUT_LABELS = {"question": "alone", "battery": "with its battery"}


def build_overview(scores: Scores) -> Table:
    """List the three figures beside each method's verdicts, in the order of `scores.ranking`."""
    rows = [
        (
            format_number(scores.methods[name].estimate("share_error").value, 1),
            format_percent(scores.group_gaps[name].overall.estimate_slope().value),
            format_number(scores.methods[name].estimate("person_auc").value, 2),
        )
        for name in scores.ranking
    ]
    return Table("", ("Share error", "Gaps shown", "Person AUC"), rows)


def build_leaderboard(scores: Scores) -> Table:
    """List each method's primary metrics, with its paired difference from the best method."""
    methods, best = scores.methods, scores.ranking[0]
    columns = ["Method"]
    rows: dict[str, list[str | Estimate]] = {name: [name] for name in scores.ranking}
    for metric in PRIMARY_METRICS:
        columns += [METRICS[metric].title, f"Minus {best}", "Corrected p"]
        tests = {frozenset((t.method, t.versus)): t for t in compare_methods(scores, metric)}
        rows[best] += [methods[best].estimate(metric), "", ""]
        for name in scores.ranking[1:]:
            difference = methods[name].subtract(methods[best], metric)
            p_text = format_p_value(tests[frozenset((name, best))].p_holm)
            rows[name] += [methods[name].estimate(metric), difference, p_text]
    note = (
        "Differences are paired: both methods are scored on the same people in each draw. "
        "p is from a paired t-test over questions, with Holm's correction for every pair of "
        "methods. It asks whether a lead holds across questions, so it needs two or more."
    )
    title = "The figures, and each method against the best"
    return Table(title, columns, list(rows.values()), note=note)


def build_decoding_tables(scores: Scores) -> Iterator[Table]:
    methods, note = scores.methods, ""
    defined = methods[scores.ranking[0]].filter_defined(METRICS)
    metrics = [metric for metric in defined if METRICS[metric].decodings == DECODINGS]
    columns = ["Method", *(METRICS[metric].title for metric in metrics)]
    if "silhouette" in metrics:
        silhouette = scores.humans.estimate("silhouette").format_with_interval()
        note = f"The people's own silhouette is {silhouette}."
    for decoding in reversed(DECODINGS):
        rows: list[Row] = [
            (name, *(methods[name].estimate(metric, decoding) for metric in metrics))
            for name in scores.ranking
        ]
        yield Table(f"Every metric of {decoding} answers", columns, rows, note=note)


def build_ablation_tables(scores: Scores) -> Iterator[Table]:
    for name, ablations in scores.ablations.items():
        columns = ["Part"]
        rows: list[list[str | Estimate]] = [[label] for label in ablations]
        for metric in PRIMARY_METRICS:
            columns += [METRICS[metric].title, "Minus the whole"]
            for row, ablation in zip(rows, ablations.values(), strict=True):
                row += [ablation.estimate(metric), ablation.subtract(scores.methods[name], metric)]
        yield Table(f"The parts of {name} against the whole", columns, rows)


def build_assessment_tables(results: Results) -> Iterator[Table]:
    columns = "Questions", "Person AUC", "Log loss", "if uniform", "Share error", "if uniform"
    for run in results.methods.values():
        band_rows, part_rows = [], []
        for held_out, label in HELD_OUT_LABELS.items():
            scores = [score for score in run.assessment if score.held_out == held_out]
            for band, (low, high) in SIMILARITY_BANDS.items():
                if selected := [
                    s for s in scores if s.part in METHODS and low <= s.closeness < high
                ]:
                    band_rows.append((label, band, *_format_means(selected)))
            for part in dict.fromkeys(score.part for score in scores):
                selected = [score for score in scores if score.part == part]
                part_rows.append((label, part, *_format_means(selected)))
        if band_rows:
            title = "What to expect of a new question"
            note = "Means over questions. Share error is in points, for an average option."
            yield Table(title, ("Held out", "Closeness", *columns), band_rows, 2, note)
        if len({row[1] for row in part_rows}) > 1:
            yield Table("The same, for each part", ("Held out", "Part", *columns), part_rows, 2)


def _format_means(scores: Sequence[HeldOutScore]) -> list[str]:
    values = [
        (s.person_auc, s.log_loss, s.uniform_log_loss, s.share_error, s.uniform_share_error)
        for s in scores
    ]
    means = average_finite(np.array(values)).tolist()
    return [str(len(scores)), *map(format_number, means, (3, 3, 3, 1, 1), strict=True)]


def build_provenance(results: Results) -> dict[str, dict[str, str]]:
    """Return the versions, hashes and non-empty settings that reproduce the run, by heading."""
    sections: dict[str, dict[str, object]] = {"Run": dict(results.provenance)}
    for section in fields(results.settings):
        if is_dataclass(settings := getattr(results.settings, section.name)):
            items = ((field.name, getattr(settings, field.name)) for field in fields(settings))
            sections[f"[{section.name}]"] = {k: v for k, v in items if v not in (None, (), "")}
    return {
        heading: {key: format_without_directories(value) for key, value in values.items()}
        for heading, values in sections.items()
        if values
    }
