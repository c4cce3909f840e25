"""Charts of the answers of humans and agents: shares, transitions, and groups in a PCA plane."""

from collections.abc import Iterator, Sequence
from math import isnan

import numpy as np
from matplotlib import colormaps
from scipy.linalg import eigh

from lifemem_local.core.formatting import format_count, format_number, format_percent
from lifemem_local.core.types import Floats, Ints
from lifemem_local.evaluation.cohort import MIN_CELL_SIZE
from lifemem_local.evaluation.metrics import DECODINGS, build_answer_vectors
from lifemem_local.evaluation.scores import Scores
from lifemem_local.report import disclosure
from lifemem_local.report.canvas import (
    BACKGROUND,
    BLACK,
    BLUE,
    COLORS,
    GRAY,
    HUMANS_LABEL,
    LABEL_WIDTH,
    WIDTH,
    Canvas,
    Chart,
    Style,
    compute_grid,
    get_series_style,
    measure_text,
)
from lifemem_local.results import AdapterStates

BAR_HEIGHT, COLUMN_GAP = 14.0, 12.0
MAX_WAVE_COLUMNS = 4
MAX_ANNOTATED_ROWS = 3  # Text is slow to draw, so only the first rows show percentages.
MAX_NUMBERED_OPTIONS = 9  # A larger transition matrix numbers only its first and last option.
SUPPRESSED_STYLE = {"facecolor": "white", "edgecolor": GRAY, "linewidth": 0.4, "hatch": "////"}
ELLIPSE_RADIUS = 1.177  # In standard deviations: encloses half of a bivariate normal distribution.
_UNIT_CIRCLE = np.array([function(np.linspace(0, 2 * np.pi, 37)) for function in (np.cos, np.sin)])


def draw_shares_chart(scores: Scores, stem: str, cell_indices: Sequence[int]) -> Chart:
    """Draw stacked bars for each wave of one question. A method's bar is its mean probability."""
    question, names = scores.cells[cell_indices[0]].question, [HUMANS_LABEL, *scores.ranking]
    labels = disclosure.suppress_rare_labels(scores.panel, question)
    shades = np.linspace(0.05, 0.95, len(labels))
    styles: list[Style] = [{"facecolor": colormaps["cividis"](shade)} for shade in shades]
    tables = {index: _compute_shares(scores, index) for index in cell_indices}
    legend = list(zip(labels, styles, strict=True))
    if any(shares[0, -1] > 0 for shares, _ in tables.values()):
        legend.append(("Withheld to hide rare answers", SUPPRESSED_STYLE))
    canvas = Canvas()
    top = canvas.draw_legend(0, legend)
    column_count = min(MAX_WAVE_COLUMNS, len(tables))
    width = (WIDTH - LABEL_WIDTH + COLUMN_GAP) / column_count - COLUMN_GAP - 1
    offsets = 16 + (BAR_HEIGHT + 2) * np.arange(len(names))
    offsets[1:] += 4
    boxes: list[list[tuple[float, ...]]] = [[] for _ in range(len(labels) + 1)]
    for panel_index, (index, (shares, understated)) in enumerate(tables.items()):
        cell, (grid_row, column) = scores.cells[index], divmod(panel_index, column_count)
        left = LABEL_WIDTH + column * (width + COLUMN_GAP)
        y = top + grid_row * (offsets[-1] + BAR_HEIGHT + 14)
        count = int(np.count_nonzero(scores.cohort.get_cell_weights(cell)))
        size = format_count(count, "person", "people")
        size = size if count >= MIN_CELL_SIZE else "under five people"
        canvas.draw_text(
            left, y + 6, f"{scores.panel.waves[cell.wave]} · {size}", width, color=GRAY
        )
        starts = left + width * (shares.cumsum(axis=1) - shares)
        middles = y + offsets + BAR_HEIGHT / 2
        for row, option in np.argwhere(shares * width > 0.1):
            start, length = starts[row, option], width * shares[row, option]
            boxes[option].append((start, y + offsets[row], length, BAR_HEIGHT))
            text = ("≥" if option == understated[row] else "") + format_percent(shares[row, option])
            if row < MAX_ANNOTATED_ROWS and option < len(labels) and length > measure_text(text):
                x, color = start + length / 2, "white" if shades[option] < 0.55 else BLACK
                canvas.draw_text(x, middles[row], text, ha="center", size=8, color=color)
        if column == 0:
            for name, middle in zip(names, middles, strict=True):
                canvas.draw_method_name(LABEL_WIDTH - 8, middle, name, LABEL_WIDTH - 8, ha="right")
    for style, option_boxes in zip([*styles, SUPPRESSED_STYLE], boxes, strict=True):
        canvas.draw_boxes(option_boxes, **{"edgecolor": "white", "linewidth": 0.7} | style)
    title = f"Answer shares: {scores.get_label(question.name)}"
    return canvas.build_chart(f"shares-{stem}", title, y + offsets[-1] + BAR_HEIGHT + 6)


def _compute_shares(scores: Scores, cell_index: int) -> tuple[Floats, tuple[int | None, ...]]:
    """Stack the results of `suppress_rare_shares` for the humans and then for each method."""
    cell = scores.cells[cell_index]
    weights = scores.cohort.get_cell_weights(cell)
    is_real = cell.human[:, None] == np.arange(len(cell.question.options))
    matrices = [run.answers[cell_index].probabilities for run in scores.ranked_runs.values()]
    rows = [
        disclosure.suppress_rare_shares(probabilities, weights, is_real)
        for probabilities in (is_real.astype(np.float64), *matrices)
    ]
    shares, understated = zip(*rows, strict=True)
    return np.array(shares), understated


def _collect_answers(
    scores: Scores, decoding: str, indices: Sequence[int]
) -> dict[str, list[Ints]]:
    """Return the answers in the cells at `indices`: the humans', and then each method's."""
    return {HUMANS_LABEL: [scores.cells[index].human for index in indices]} | {
        name: [getattr(run.answers[index], decoding) for index in indices]
        for name, run in scores.ranked_runs.items()
    }


def draw_transitions_chart(scores: Scores, stem: str, cell_indices: Sequence[int]) -> Chart | None:
    """Draw one question's transition matrices, pooled over waves. Agents' answers are sampled.

    They are suppressed like the humans', because an accurate agent discloses its respondent.
    """
    cells = [scores.cells[index] for index in cell_indices]
    matrices = {
        name: disclosure.suppress_rare_transitions(scores.cohort, cells, answers)
        for name, answers in _collect_answers(scores, "sampled", cell_indices).items()
    }
    if not matrices[HUMANS_LABEL][0].any():
        return None
    canvas, labels = Canvas(), disclosure.suppress_rare_labels(scores.panel, cells[0].question)
    top = canvas.draw_legend(0, [(f"{n} = {label}", {}) for n, label in enumerate(labels, 1)])
    caption = "Down: the earlier answer. Across: the next. Area: the share of moves."
    top = canvas.draw_legend(top - 6, [(caption, {}), ("Moves are rounded down to fives.", {})])
    side, corners = compute_grid(len(matrices), top, 32)
    step, max_share = side / len(labels), max(shares.max() for shares, _ in matrices.values())
    row_centers, column_centers = step * (np.indices((len(labels),) * 2).reshape(2, -1) + 0.5)
    ticks = range(len(labels)) if len(labels) <= MAX_NUMBERED_OPTIONS else (0, len(labels) - 1)
    for (x, y), (name, (shares, unchanged)) in zip(corners, matrices.items(), strict=True):
        left, top = x + 14, y + 26
        canvas.draw_method_name(left, y + 6, name, side + 30)
        if not isnan(unchanged):
            canvas.draw_note(left, y + 18, f"{format_percent(unchanged)} unchanged")
        canvas.draw_boxes([(left, top, side, side)], facecolor=BACKGROUND)
        sizes = 0.92 * step * np.sqrt(shares / max_share)
        lefts, tops = left + column_centers - sizes / 2, top + row_centers - sizes / 2
        squares = np.column_stack([lefts, tops, sizes, sizes])[sizes > 0.2]
        canvas.draw_boxes(squares.tolist(), facecolor=BLACK if name == HUMANS_LABEL else BLUE)
        for tick in ticks if name == HUMANS_LABEL else ():
            center = step * (tick + 0.5)
            canvas.draw_note(left - 3, top + center, str(tick + 1), size=7, ha="right")
            canvas.draw_note(left + center, top + side + 6, str(tick + 1), size=7, ha="center")
    title = f"Moves between waves: {scores.get_label(cells[0].question.name)}"
    return canvas.build_chart(f"transitions-{stem}", title, top + side + 16)


def draw_group_charts(scores: Scores) -> Iterator[tuple[str, Chart]]:
    """Yield the label and the PCA chart of each group variable that has two large groups."""
    weights = scores.respondent_weights
    projections: dict[tuple[str, str], Floats] = {}
    for index, grouping in enumerate(scores.cohort.groupings):
        groups = disclosure.select_large_groups(scores.panel, grouping, weights > 0, len(COLORS))
        if len(groups) < 2:
            continue
        canvas = Canvas()
        legend = [(label, get_series_style(n)) for n, (label, _) in enumerate(groups)]
        if len(groups) < len(grouping.options):
            legend.append(("(smaller groups are not drawn)", {}))
        top = canvas.draw_legend(0, legend)
        for decoding in DECODINGS:
            heading = f"{decoding.capitalize()} answers"
            canvas.draw_text(0, top + 4, heading, weight="bold", color=GRAY)
            answers = _collect_answers(scores, decoding, range(len(scores.cells)))
            side, corners = compute_grid(len(answers), top + 14, 12)
            for (x, y), name in zip(corners, answers, strict=True):
                key = name, "" if name == HUMANS_LABEL else decoding
                if key not in projections:
                    vectors = build_answer_vectors(scores.cohort, scores.cells, answers[name])
                    projections[key] = _project_to_plane(vectors, weights)
                canvas.draw_method_name(x, y + 6, name, side + 8)
                method_scores = scores.methods.get(name, scores.humans)
                silhouette = method_scores.estimate("silhouette", key[1], index).value
                if not isnan(silhouette):
                    canvas.draw_note(x, y + 18, f"silhouette {format_number(silhouette, 2)}")
                _draw_ellipses(canvas, (x, y + 26, side), projections[key], weights, groups)
            top = y + side + 42
        label = scores.get_label(grouping.variable)
        yield label, canvas.build_chart(f"diagnostic-{index + 1}", f"Groups by {label}", top - 6)


def _draw_ellipses(
    canvas: Canvas,
    square: tuple[float, float, float],
    points: Floats,
    weights: Floats,
    groups: Sequence[disclosure.Group],
) -> None:
    """Draw each group's mean and ellipse in `square`, which is (left, top, side)."""
    left, top, side = square
    canvas.draw_boxes([(left, top, side, side)], facecolor=BACKGROUND)
    center_x, center_y = left + side / 2, top + side / 2
    if not points.any():
        canvas.draw_text(center_x, center_y, "all answer alike", ha="center", color=GRAY)
        return
    ellipses = [_fit_ellipse(points[is_member], weights[is_member]) for _, is_member in groups]
    scale = 0.45 * side / max(np.abs(ellipses).max(), 1e-9)
    for index, ellipse in enumerate(ellipses):
        x, y = center_x + scale * ellipse[0], center_y - scale * ellipse[1]
        # Markers on the ellipse match it to its mean without relying on colour.
        canvas.draw_line(
            x, y, linewidth=0.8, markersize=2.5, markevery=9, **get_series_style(index)
        )
        canvas.draw_line([x[1:].mean()], [y[1:].mean()], markersize=6, **get_series_style(index))


def draw_adapter_chart(scores: Scores, method: str, states: AdapterStates) -> Chart | None:
    """Draw the mean adapter in each wave, by the first group variable that has two large groups."""
    respondents = scores.cohort.respondents
    is_tracked = np.isin(respondents, states.respondent_indices) & (scores.respondent_weights > 0)
    if is_tracked.sum() < MIN_CELL_SIZE:
        return None
    partitions = (
        disclosure.select_large_groups(scores.panel, grouping, is_tracked, len(COLORS))
        for grouping in scores.cohort.groupings
    )
    groups = next((groups for groups in partitions if len(groups) > 1), [("Everyone", is_tracked)])
    rows = np.searchsorted(respondents, states.respondent_indices).clip(max=len(respondents) - 1)
    weights = scores.respondent_weights[rows] * (respondents[rows] == states.respondent_indices)
    points = _project_to_plane(states.vectors.astype(np.float64), weights)
    canvas = Canvas()
    legend = [(label, get_series_style(n)) for n, (label, _) in enumerate(groups)]
    top = canvas.draw_legend(0, legend)
    axes = canvas.add_axes(24, top, WIDTH - 40, 250)
    axes.set(xticks=[], yticks=[], xlabel="First component", ylabel="Second component")
    axes.margins(0.08)
    for (_, is_member), (_, style) in zip(groups, legend, strict=True):
        means = []
        for wave in np.unique(states.waves):
            mask = is_member[rows] & (states.waves == wave) & (weights > 0)
            if mask.sum() >= MIN_CELL_SIZE:
                ellipse = _fit_ellipse(points[mask], weights[mask])
                axes.plot(*ellipse, color=style["color"], linewidth=0.7, alpha=0.35)
                means.append(ellipse[:, 1:].mean(axis=1))
        if means:
            axes.plot(*np.transpose(means), linewidth=1.2, markersize=4, **style)
            axes.plot(*means[-1], markersize=9, markeredgecolor="white", **style)
    first, last = (scores.panel.waves[wave] for wave in (states.waves.min(), states.waves.max()))
    caption = f"Each line runs from {first} to {last}, which has the large marker."
    caption = caption if first != last else f"Wave {last}."
    canvas.draw_text(32, top + 8, f"{caption} It follows {is_tracked.sum()} people.", color=GRAY)
    title = f"Adapters of {method} through the waves"
    return canvas.build_chart(f"adapters-{method}", title, top + 272)


def _fit_ellipse(points: Floats, weights: Floats) -> Floats:
    """Return a closed outline as [2, vertices]. Charts never show an individual's point."""
    variances, directions = np.linalg.eigh(np.cov(points.T, aweights=weights, ddof=0))
    mean = np.average(points, axis=0, weights=weights)
    return mean[:, None] + directions * ELLIPSE_RADIUS * np.sqrt(variances.clip(0)) @ _UNIT_CIRCLE


def _project_to_plane(vectors: Floats, weights: Floats) -> Floats:
    """Project onto the first two weighted principal components."""
    centred = vectors - np.average(vectors, axis=0, weights=weights)
    centred = np.pad(centred, ((0, 0), (0, max(0, 2 - centred.shape[1]))))
    size = centred.shape[1]
    directions = eigh((centred.T * weights) @ centred, subset_by_index=(size - 2, size - 1))[1]
    # An eigenvector's sign is arbitrary. Fixing it gives similar plots the same orientation.
    return (centred @ (directions * np.where(directions.sum(axis=0) < 0, -1, 1)))[:, ::-1]
