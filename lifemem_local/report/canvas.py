"""The chart style, and a canvas in point coordinates, which draws much faster than `Axes`."""

import io
import re
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from itertools import accumulate
from pathlib import Path
from typing import Any, NamedTuple

import matplotlib.path
import matplotlib.style
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.font_manager import findfont, get_font
from matplotlib.lines import Line2D
from matplotlib.patches import PathPatch
from matplotlib.transforms import Affine2D, Bbox

from lifemem_local.core.files import write_atomically
from lifemem_local.methods.registry import is_baseline

Style = dict[str, Any]

HUMANS_LABEL = "People"
WIDTH, LABEL_WIDTH, LINE_HEIGHT, FONT_SIZE = 720.0, 125.0, 14.0, 9  # In points.
TITLE_INCHES = 0.3
BLACK, GRAY, LIGHT_GRAY, BACKGROUND = "#1c2430", "#5b6675", "#c9cfd8", "#eef1f5"
# Okabe and Ito's palette, which is safe for colour-blind readers.
BLUE, ORANGE = "#0072b2", "#d55e00"
COLORS = (BLUE, ORANGE, "#009e73", "#000000", "#cc79a7", "#e69f00", "#56b4e9", "#777777")
MARKERS = "os^DvPX*"
DASHED: Style = {"color": GRAY, "linewidth": 0.8, "linestyle": (0, (3, 2))}
_RC_PARAMS = {
    "font.size": FONT_SIZE,
    "text.parse_math": False,
    "text.color": BLACK,
    "svg.fonttype": "none",
    "svg.hashsalt": "lifemem",
    "pdf.fonttype": 42,
    "hatch.linewidth": 0.6,
    "axes.edgecolor": LIGHT_GRAY,
    "axes.labelcolor": GRAY,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.formatter.useoffset": False,
    "xtick.color": LIGHT_GRAY,
    "ytick.color": LIGHT_GRAY,
    "xtick.labelcolor": GRAY,
    "ytick.labelcolor": GRAY,
    "xtick.labelsize": 8,
    "ytick.labelsize": 8,
}


@contextmanager
def use_chart_style() -> Iterator[None]:
    """Replace the user's matplotlib style. Charts must be both drawn and saved in this context."""
    with matplotlib.style.context(_RC_PARAMS, after_reset=True), warnings.catch_warnings():
        # An SVG stores text as text, so the viewer's fonts supply any missing glyphs.
        warnings.filterwarnings("ignore", r"Glyph \d+|Matplotlib currently does not support")
        yield


class Chart(NamedTuple):
    name: str  # Safe as a file name.
    title: str
    figure: Figure

    def render_inline_svg(self) -> str:
        """Return SVG with no XML preamble and no group ids, which would repeat between charts."""
        buffer = io.StringIO()
        metadata = dict.fromkeys(("Creator", "Date", "Format", "Type"))
        with matplotlib.rc_context({"svg.hashsalt": self.name}):
            self.figure.savefig(buffer, format="svg", metadata=metadata)
        attributes, body = buffer.getvalue().partition("<svg ")[2].split(">", 1)
        view_box = re.findall(r'viewBox="[^"]*"', attributes)[0]
        return f"<svg {view_box}>" + re.sub(r'<g id="[^"]*"', "<g", re.sub(r"\n\s*", " ", body))

    def save(self, path: Path) -> None:
        """Write the chart under its title, with no timestamp. `path.suffix` sets the format."""
        file_format = path.suffix.lstrip(".").lower()
        metadata = {"svg": {"Date": None}, "pdf": {"CreationDate": None}}.get(file_format)
        width, height = self.figure.get_size_inches()
        text = truncate_text(self.title, 0.8 * WIDTH)  # Bold glyphs are wider than measured.
        title = self.figure.text(0, 1 + TITLE_INCHES / 2 / height, text, weight="bold", va="center")
        bounds = Bbox.from_bounds(0, 0, width, height + TITLE_INCHES)
        with write_atomically(path) as temporary:
            self.figure.savefig(
                temporary, format=file_format, metadata=metadata, bbox_inches=bounds
            )
        title.remove()


def truncate_text(text: str, width: float) -> str:
    """Return `text` as one printable line, with an ellipsis if it exceeds `width` points."""
    line = " ".join("".join(c if c.isprintable() else " " for c in text).split())
    if measure_text(line) <= width:
        return line
    length = sum(end <= width - FONT_SIZE for end in accumulate(map(_measure_character, line)))
    return line[:length].rstrip() + "…"


def measure_text(text: str) -> float:
    return sum(map(_measure_character, text))


@cache
def _measure_character(character: str) -> float:
    """Return the advance in DejaVu Sans, which is wider than the fonts of browsers."""
    font = get_font(findfont("DejaVu Sans"))
    if not font.get_char_index(ord(character)):
        return FONT_SIZE
    font.set_size(FONT_SIZE, 72)
    return font.load_char(ord(character)).linearHoriAdvance / 65536


def get_series_style(index: int) -> Style:
    """Return a colour and a marker. Each cycle through the colours shifts the markers."""
    cycle, offset = divmod(index, len(COLORS))
    return {"color": COLORS[offset], "marker": MARKERS[(offset + 3 * cycle) % len(MARKERS)]}


class Canvas:
    """A figure of WIDTH points, with its origin at the top left. `build_chart` sets its height."""

    def __init__(self) -> None:
        self.figure = Figure()
        self._points_to_inches = Affine2D()
        self._transform = self._points_to_inches + self.figure.dpi_scale_trans
        self._axes_boxes: dict[Axes, tuple[float, float, float, float]] = {}

    def draw_text(self, x: float, y: float, text: str, width: float = WIDTH, **style: Any) -> None:
        self.figure.text(x, y + 3, truncate_text(text, width), transform=self._transform, **style)

    def draw_note(self, x: float, y: float, text: str, size: int = 8, **style: Any) -> None:
        self.draw_text(x, y, text, color=GRAY, size=size, **style)

    def draw_method_name(self, x: float, y: float, name: str, width: float, **style: Any) -> None:
        """Draw HUMANS_LABEL in bold and baselines in italics, as the page does."""
        weight = "bold" if name == HUMANS_LABEL else "normal"
        slant = "italic" if is_baseline(name) else "normal"
        self.draw_text(x, y, name, width, weight=weight, style=slant, **style)

    def draw_boxes(self, boxes: Sequence[Sequence[float]], **style: Any) -> None:
        """Draw rectangles of (left, top, width, height) as one compound path."""
        if len(boxes):
            left, top, width, height = np.round(boxes, 1).T
            right, bottom = left + width, top + height
            corners = np.array([(left, top), (right, top), (right, bottom), (left, bottom)])
            path = matplotlib.path.Path.make_compound_path_from_polys(corners.transpose(2, 0, 1))
            style = {"linewidth": 0} | style
            self.figure.add_artist(PathPatch(path, transform=self._transform, **style))

    def draw_line(self, x: Any, y: Any, **style: Any) -> None:
        style = {"linewidth": 1, "markersize": 5} | style
        self.figure.add_artist(Line2D(*np.round([x, y], 1), transform=self._transform, **style))

    def draw_segments(self, x1: Any, y1: Any, x2: Any, y2: Any, **style: Any) -> None:
        """Draw many segments as one line, separated by NaN. The coordinates are broadcast."""
        points = np.column_stack(np.broadcast_arrays(x1, y1, x2, y2, np.nan, np.nan))
        self.draw_line(*points.reshape(-1, 2).T, **style)

    def add_axes(self, left: float, top: float, width: float, height: float) -> Axes:
        axes = self.figure.add_axes((0, 0, 1, 1))
        self._axes_boxes[axes] = left, top, width, height
        return axes

    def draw_legend(self, top: float, entries: Sequence[tuple[str, Style]]) -> float:
        """Draw `entries` in wrapped rows, and return the y coordinate below them.

        An entry has a marker if its style has one, no key if its style is empty, and else a box.
        """
        x, y = 0.0, top + LINE_HEIGHT / 2
        for label, style in entries:
            label, key_width = truncate_text(label, WIDTH - 40), 15 if style else 0
            width = 14 + key_width + measure_text(label)
            if x and x + width > WIDTH:
                x, y = 0, y + LINE_HEIGHT
            if "marker" in style:
                self.draw_line([x + 6], [y], **style)
            elif style:
                self.draw_boxes([(x + 1, y - 4.5, 10, 9)], **style)
            self.draw_text(x + key_width, y, label)
            x += width
        return y + LINE_HEIGHT

    def build_chart(self, name: str, title: str, height: float) -> Chart:
        self.figure.set_size_inches(WIDTH / 72, height / 72)
        self._points_to_inches.translate(0, -height).scale(1 / 72, -1 / 72)
        for axes, (left, top, axes_width, axes_height) in self._axes_boxes.items():
            bottom = 1 - (top + axes_height) / height
            axes.set_position((left / WIDTH, bottom, axes_width / WIDTH, axes_height / height))
        return Chart(name, title, self.figure)


def compute_grid(count: int, top: float, margin: float) -> tuple[float, list[tuple[float, float]]]:
    """Return the side length and top left corners of `count` squares, `margin` points apart.

    Each row has space for two lines of text above its squares and one below.
    """
    columns = 4 if count <= 4 else 5 if count in (5, 9, 10) else 6
    side = WIDTH / columns - margin
    indices = (divmod(index, columns) for index in range(count))
    return side, [(column * WIDTH / columns, top + row * (side + 42)) for row, column in indices]
