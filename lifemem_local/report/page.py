"""Writes `report.html`, a self-contained page that is safe to share, and its charts as files."""

import re
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from lifemem_local.core.files import write_atomically
from lifemem_local.evaluation.checks import DATA_SUBJECT, run_trust_checks
from lifemem_local.evaluation.metrics import METRICS, PRIMARY_METRICS
from lifemem_local.evaluation.scores import Scores
from lifemem_local.methods.registry import is_baseline
from lifemem_local.report import answer_charts, score_charts, tables
from lifemem_local.report.canvas import Chart, use_chart_style
from lifemem_local.report.summary import build_summary, describe_scope
from lifemem_local.report.templates import load_template

METRIC_CHARTS = {  # The title and metrics of each chart that compares the methods.
    "personal": ("Each agent against its own person", (*PRIMARY_METRICS, "accuracy")),
    "crowds": (
        "Agents against people, as crowds",
        ("share_error", "total_variation", "kl", "entropy_gap", "transition_js"),
    ),
    "groups": (
        "Groups of agents against groups of people",
        ("within_group_gap", "between_group_ratio", "silhouette"),
    ),
}


class SectionChart(NamedTuple):
    section: str
    chart: Chart | None  # None if the run has no data for it.
    heading: str = ""  # For a section with several charts.
    note: str = ""


def write_report(scores: Scores, path: Path) -> list[str]:
    """Write the page to `path`, and return its summary sentences."""
    checks = run_trust_checks(scores) if scores.is_reportable else {}
    summary = build_summary(scores, checks)
    page = load_template("report.html").render(
        task=scores.results.settings.design.task,
        summary=summary,
        checks=checks,
        provenance=tables.build_provenance(scores.results),
        **(_build_results_context(scores) if scores.is_reportable else {}),
    )
    with write_atomically(path) as temporary_path:
        temporary_path.write_text(page, encoding="utf-8")
    return summary


def write_charts(scores: Scores, output_directory: Path) -> list[Path]:
    """Write each chart of the page as SVG and as PDF, and return the paths."""
    if not scores.is_reportable:
        return []
    paths = []
    with use_chart_style():
        for chart in filter(None, (item.chart for item in _draw_charts(scores))):
            for suffix in ("svg", "pdf"):
                paths.append(output_directory / f"{chart.name}.{suffix}")
                chart.save(paths[-1])
    return paths


def _build_results_context(scores: Scores) -> dict[str, Any]:
    charts = defaultdict(list)
    with use_chart_style():
        for section, chart, heading, note in _draw_charts(scores):
            if chart is not None:
                text = {"title": chart.title, "heading": heading, "note": note}
                charts[section].append(text | {"svg": chart.render_inline_svg()})
    metrics = scores.methods[scores.ranking[0]].filter_defined(METRICS)
    return {
        "scope": describe_scope(scores),
        "overview": tables.build_overview(scores),
        "ranking": scores.ranking,
        "is_baseline": is_baseline,
        "data_subject": DATA_SUBJECT,
        "charts": charts,
        "metrics": [METRICS[name] for name in metrics],
        "leaderboard": tables.build_leaderboard(scores),
        "decoding_tables": list(tables.build_decoding_tables(scores)),
        "ablation_tables": list(tables.build_ablation_tables(scores)),
        "assessment_tables": list(tables.build_assessment_tables(scores.results)),
        "draw_count": scores.bootstrap_weights.shape[1] - 1,
    }


def _draw_charts(scores: Scores) -> Iterator[SectionChart]:
    """Draw lazily, so that only one figure is in memory at a time."""
    methods = {name: scores.methods[name] for name in scores.ranking}
    for key, (title, metrics) in METRIC_CHARTS.items():
        chart = score_charts.draw_interval_chart(scores, f"methods-{key}", title, methods, metrics)
        yield SectionChart(key, chart)
    yield SectionChart("calibration", score_charts.draw_calibration_chart(scores))
    for name, run in scores.ranked_runs.items():
        if run.ablations:
            stem, title = f"parts-{name}", f"The parts of {name}"
            rows = {name: methods[name]} | scores.ablations[name]
            chart = score_charts.draw_interval_chart(scores, stem, title, rows, PRIMARY_METRICS)
            yield SectionChart("ablations", chart)
        if run.assessment:
            chart = score_charts.draw_assessment_chart(name, run.assessment)
            yield SectionChart("assessment", chart)
        if run.states is not None:
            chart = answer_charts.draw_adapter_chart(scores, name, run.states)
            yield SectionChart("adapters", chart, name)
    for number, (name, indices) in enumerate(scores.cell_indices.items(), 1):
        stem = f"{number}-{re.sub(r'[^A-Za-z0-9_]+', '-', name)[:40]}".rstrip("-")
        label, text = scores.get_label(name), scores.panel.questions[name].text
        chart = answer_charts.draw_shares_chart(scores, stem, indices)
        yield SectionChart("shares", chart, label, text)
        chart = answer_charts.draw_transitions_chart(scores, stem, indices)
        yield SectionChart("transitions", chart, label, text)
    for label, chart in answer_charts.draw_group_charts(scores):
        yield SectionChart("diagnostic", chart, label)
