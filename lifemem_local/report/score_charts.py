"""Charts of scores: metrics with intervals, calibration, the self-assessment and sweeps."""

from collections.abc import Mapping, Sequence
from math import ceil
from pathlib import Path

import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator
from numpy.typing import ArrayLike
lazy import pandas as pd

from lifemem_local.core.types import Floats
from lifemem_local.evaluation.bootstrap import summarize_quantiles
from lifemem_local.evaluation.cohort import MIN_CELL_SIZE
from lifemem_local.evaluation.metrics import METRICS
from lifemem_local.evaluation.scores import MethodScores, Scores
from lifemem_local.methods.registry import METHODS
from lifemem_local.report.canvas import (
    BACKGROUND,
    BLACK,
    BLUE,
    DASHED,
    LABEL_WIDTH,
    LIGHT_GRAY,
    ORANGE,
    WIDTH,
    Canvas,
    Chart,
    Style,
    compute_grid,
    get_series_style,
    measure_text,
    truncate_text,
    use_chart_style,
)
from lifemem_local.report.disclosure import format_without_directories
from lifemem_local.results import HeldOutScore

ROW_HEIGHT, COLUMN_GAP = 18.0, 22.0
FLOOR_COLOR = "#dde3ea"
DECODING_STYLES: dict[str, Style] = {
    "": {"color": BLACK, "marker": "D", "markersize": 4.5},
    "sampled": {"color": BLUE, "marker": "o", "markersize": 5},
    "greedy": {"color": ORANGE, "marker": "s", "markersize": 4.5, "markerfacecolor": "white"},
}
SWEEP_METRIC_KEYS = (
    ("person_auc", ""),
    ("log_loss", ""),
    ("total_variation", "sampled"),
    ("kl", "greedy"),
    ("within_group_gap", "greedy"),
    ("entropy_gap", "greedy"),
)
SWEEP_AXES_WIDTH, SWEEP_AXES_HEIGHT = WIDTH / 3 - 52, 105.0


def draw_interval_chart(
    scores: Scores, name: str, title: str, rows: Mapping[str, MethodScores], metrics: Sequence[str]
) -> Chart | None:
    """Draw a dot plot of `rows` for each of `metrics` that is defined. Return None if none is."""
    metrics = next(iter(rows.values())).filter_defined(metrics)
    if not metrics:
        return None
    canvas, top = Canvas(), 0.0
    legend = [(f"{key.title()} answers", DECODING_STYLES[key]) for key in ("sampled", "greedy")]
    if any(metric in scores.human_floor.metrics for metric in metrics):
        legend.append(("Two samples of real people (95% of pairs)", {"facecolor": FLOOR_COLOR}))
    if any(METRICS[metric].decodings != ("",) for metric in metrics):
        top = canvas.draw_legend(top, legend)
    width = (WIDTH - LABEL_WIDTH) / len(metrics)
    row_edges = top + 30 + ROW_HEIGHT * np.arange(len(rows) + 1)
    for label, y in zip(rows, row_edges + ROW_HEIGHT / 2, strict=False):
        canvas.draw_method_name(LABEL_WIDTH - 8, y, label, LABEL_WIDTH - 8, ha="right")
    for index, metric in enumerate(metrics):
        left = LABEL_WIDTH + index * width
        canvas.draw_text(left, top + 8, METRICS[metric].title, weight="bold")
        canvas.draw_note(left, top + 21, METRICS[metric].interpretation)
        _draw_intervals(canvas, left, left + width - COLUMN_GAP, row_edges, scores, rows, metric)
    return canvas.build_chart(name, title, row_edges[-1] + 22)


def _draw_intervals(
    canvas: Canvas,
    left: float,
    right: float,
    row_edges: Floats,
    scores: Scores,
    rows: Mapping[str, MethodScores],
    metric: str,
) -> None:
    top, bottom, row_tops = row_edges[0], row_edges[-1], row_edges[:-1]
    estimates = {
        decoding: np.array([row.estimate(metric, decoding) for row in rows.values()])
        for decoding in METRICS[metric].decodings
    }
    floors = scores.human_floor.metrics
    floor = summarize_quantiles(floors[metric])[1:] if metric in floors else ()
    silhouette = scores.humans.estimate("silhouette").value
    references = {"person_auc": 0.5, "between_group_ratio": 1, "silhouette": silhouette}
    reference = references.get(metric, np.nan)
    values = np.append(list(estimates.values()), [*floor, reference])
    margin = max(0.06 * (np.nanmax(values) - np.nanmin(values)), 0.005)
    minimum, maximum = np.nanmin(values) - margin, np.nanmax(values) + margin

    def scale_to_x(values: ArrayLike) -> Floats:
        return left + (right - left) * (np.asarray(values) - minimum) / (maximum - minimum)

    if floor:
        low, high = scale_to_x(floor)
        canvas.draw_boxes([(low, top, max(high - low, 1), bottom - top)], facecolor=FLOOR_COLOR)
    canvas.draw_segments(left, row_tops, right, row_tops, color=BACKGROUND, linewidth=0.8, zorder=0)
    canvas.draw_segments(scale_to_x(reference), top, scale_to_x(reference), bottom, **DASHED)
    ticks = np.array(MaxNLocator(5, steps=[1, 2, 5, 10]).tick_values(minimum, maximum)).round(9)
    ticks = ticks[(minimum <= ticks) & (ticks <= maximum)]
    tick_xs = scale_to_x(ticks)
    canvas.draw_segments(left, bottom, right, bottom, color=LIGHT_GRAY, linewidth=0.8)
    canvas.draw_segments(tick_xs, bottom, tick_xs, bottom + 3, color=LIGHT_GRAY, linewidth=0.8)
    for tick, x in zip(ticks, tick_xs, strict=True):
        canvas.draw_note(x, bottom + 10, f"{tick:zg}".replace("-", "−"), ha="center")
    for decoding, table in estimates.items():
        (value, low, high), style = scale_to_x(table.T), DECODING_STYLES[decoding]
        y = row_tops + ROW_HEIGHT * {"": 0.5, "sampled": 0.33, "greedy": 0.67}[decoding]
        canvas.draw_segments(low, y, high, y, color=style["color"], linewidth=1.2)
        canvas.draw_line(value, y, linestyle="none", **style)


def draw_calibration_chart(scores: Scores) -> Chart:
    canvas = Canvas()
    caption = "Across: the chance that agents gave. Up: how often it came true. Dashed: perfect."
    side, corners = compute_grid(len(scores.methods), canvas.draw_legend(0, [(caption, {})]), 32)
    for (x, y), (name, curve) in zip(corners, scores.calibrations.items(), strict=True):
        left, bottom = x + 28, y + 16 + side
        canvas.draw_method_name(min(left, left + side - measure_text(name)), y + 6, name, side + 28)
        canvas.draw_boxes([(left, bottom - side, side, side)], facecolor=BACKGROUND)
        canvas.draw_line([left, left + side], [bottom, bottom - side], **DASHED)
        is_large = curve.respondent_counts >= MIN_CELL_SIZE
        xs, ys = left + side * curve.predicted[is_large], bottom - side * curve.observed[is_large]
        canvas.draw_line(xs, ys, markersize=3.5, **get_series_style(0))
        if x == 0:
            canvas.draw_note(left - 3, bottom + 7, "0", ha="right")
            canvas.draw_note(left + side, bottom + 7, "100%", ha="right")
            canvas.draw_note(left - 3, bottom - side + 4, "100%", ha="right")
    return canvas.build_chart("calibration", "Calibration of each method", bottom + 18)


def draw_assessment_chart(method: str, assessment: Sequence[HeldOutScore]) -> Chart:
    # A question with no battery has two equal scores, so a hollow square surrounds the dot.
    hollow_square = DECODING_STYLES["greedy"] | {"markersize": 7, "markerfacecolor": "none"}
    legend = {
        "question": ("Held out alone", DECODING_STYLES["sampled"]),
        "battery": ("Held out with its battery", hollow_square),
    }
    canvas = Canvas()
    top = canvas.draw_legend(0, list(legend.values()))
    plots = (
        (34, "Person AUC of each question", 0.5, lambda score: score.person_auc),
        (
            394,
            "Share error saved against uniform, in points",
            0,
            lambda score: score.uniform_share_error - score.share_error,
        ),
    )
    for left, title, reference, get_value in plots:
        canvas.draw_text(left, top + 6, title, weight="bold")
        axes = canvas.add_axes(left, top + 18, 315, 150)
        axes.axhline(reference, **DASHED)
        for held_out, (_, style) in legend.items():
            scores = [s for s in assessment if s.held_out == held_out and s.part in METHODS]
            axes.plot([s.closeness for s in scores], list(map(get_value, scores)), ls="", **style)
        axes.set_xlabel("Closeness to the nearest question left visible (cosine)")
    return canvas.build_chart(
        f"self-assessment-{method}", f"Self-assessment of {method}", top + 205
    )


def write_sweep_chart(frame: pd.DataFrame, path: Path) -> None:
    """Plot SWEEP_METRIC_KEYS against each setting's values, evenly spaced in the order run."""
    frame = frame.fillna({"decoding": ""}).astype({"value_of_setting": str})
    methods = list(frame.method.unique())
    with use_chart_style():
        canvas = Canvas()
        top = canvas.draw_legend(0, [(name, get_series_style(n)) for n, name in enumerate(methods)])
        for setting, rows in frame.groupby("setting", sort=False):
            values = list(rows.value_of_setting.unique())
            names = (format_without_directories(value).split("/")[-1] for value in values)
            labels = [truncate_text(name, 130) for name in names]
            height, label_style = SWEEP_AXES_HEIGHT + 58, Style()
            if max(map(measure_text, labels)) > SWEEP_AXES_WIDTH / len(values):
                height += 3 * max(map(len, labels))
                label_style = {"rotation": 35, "ha": "right"}
            canvas.draw_text(3, top + 8, str(setting), weight="bold", size=11)
            tables = rows.dropna(subset="value").groupby(["metric", "decoding"])
            keys = [key for key in SWEEP_METRIC_KEYS if key in tables.groups]
            for index, (metric, decoding) in enumerate(keys):
                left, y = 42 + index % 3 * WIDTH / 3, top + 22 + index // 3 * height
                title = ", ".join(filter(None, (METRICS[metric].title, decoding)))
                canvas.draw_text(left, y + 6, title)
                canvas.draw_note(left, y + 18, METRICS[metric].interpretation)
                axes = canvas.add_axes(left, y + 27, SWEEP_AXES_WIDTH, SWEEP_AXES_HEIGHT)
                _plot_sweep(axes, tables.get_group((metric, decoding)), values, methods)
                axes.set_xticks(range(len(values)), labels, **label_style)
            top += 22 + height * ceil(len(keys) / 3)
        canvas.build_chart("sweep", "Sweep", top).save(path)


def _plot_sweep(axes: Axes, table: pd.DataFrame, values: list[str], methods: list[str]) -> None:
    for method, rows in table.groupby("method", sort=False):
        index = methods.index(method)
        offset = 0.3 * (index - (len(methods) - 1) / 2) / max(len(methods), 4)
        x = np.array([values.index(value) for value in rows.value_of_setting]) + offset
        axes.vlines(x, rows.low, rows.high, color=get_series_style(index)["color"], linewidth=0.8)
        axes.plot(x, rows.value, linewidth=1, markersize=4, **get_series_style(index))
    axes.set_xlim(-0.5, len(values) - 0.5)
    axes.yaxis.set_major_locator(MaxNLocator(4, steps=[1, 2, 5, 10]))
