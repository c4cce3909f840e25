"""The Bayesian bootstrap over respondents, represented as a matrix of weights.

The draws are always an array's last axis. Draw 0 has unit weights, so one computation gives both
the point estimate and the replicates for its interval.
"""

from dataclasses import dataclass, field
from math import inf
from typing import NamedTuple

import numpy as np

from lifemem_local.core.formatting import format_number
from lifemem_local.core.hashing import Hashes, hash_to_uniform, mix_hashes
from lifemem_local.core.types import Floats, Numbers

MIN_DRAWS, MAX_DRAWS = 200, 1000
DRAW_BUDGET = 20_000_000  # Draws × answers. Large studies have narrow intervals, so fewer draws do.


class Estimate(NamedTuple):
    """A point estimate with its 95% interval."""

    value: float
    low: float
    high: float

    def format_interval(self, digits: int = 3) -> str:
        return f"{format_number(self.low, digits)} to {format_number(self.high, digits)}"

    def format_with_interval(self, digits: int = 3) -> str:
        value = format_number(self.value, digits)
        return f"{value} ({self.format_interval(digits)})" if self.high > self.low else value


def draw_bootstrap_weights(respondent_hashes: Hashes, answer_count: int, seed: int) -> Floats:
    """Return positive weights as [respondents, draws], so that no draw loses an option or group.

    Each row depends only on its respondent's hash, and not on the order of the respondents.
    """
    draw_count = min(MAX_DRAWS, max(MIN_DRAWS, DRAW_BUDGET // max(answer_count, 1)))
    draw_hashes = mix_hashes(np.arange(draw_count + 1, dtype=np.uint64), "draw")
    uniforms = hash_to_uniform(respondent_hashes[:, None] + draw_hashes, "bootstrap", seed)
    weights = -np.log1p(-uniforms)
    weights[:, 0] = 1.0
    return weights


def summarize_draws(draws: Floats, minimum: float = -inf, maximum: float = inf) -> Estimate:
    """Return draw 0 with a percentile interval, clipped to [`minimum`, `maximum`].

    Resampling biases any distance upwards, so the interval is shifted to put the median of the
    replicates on the point estimate.
    """
    replicates = draws[1:][np.isfinite(draws[1:])]
    if np.isnan(draws[0]) or not len(replicates):
        return Estimate(float(draws[0]), np.nan, np.nan)
    median, low, high = summarize_quantiles(replicates)
    shifted = draws[0] + np.array([0, low - median, high - median])
    # Without rounding, floating-point error could make a difference of zero significant.
    return Estimate(*(shifted.clip(minimum, maximum).round(12) + 0.0).tolist())


def summarize_quantiles(values: Floats) -> Estimate:
    """Return the median and the central 95% range."""
    return Estimate(*np.percentile(values, [50, 2.5, 97.5]).tolist())


def safe_divide(numerator: Numbers, denominator: Numbers, default: float = np.nan) -> Floats:
    """Divide elementwise, giving `default` wherever `denominator` is not positive."""
    shape = np.broadcast_shapes(np.shape(numerator), np.shape(denominator))
    quotient = np.full(shape, float(default))
    return np.divide(numerator, denominator, out=quotient, where=denominator > 0)


def average_finite(values: Floats) -> Floats:
    """Average over axis 0, ignoring NaN. Unlike `np.nanmean`, an empty mean raises no warning."""
    return safe_divide(np.nansum(values, axis=0), np.isfinite(values).sum(axis=0))


@dataclass
class CellMean:
    """A running mean over cells in every draw, which ignores NaN."""

    cell_values: list[float] = field(default_factory=list)  # Draw 0 of each cell.
    total: Floats = field(default_factory=lambda: np.zeros(1))
    count: Floats = field(default_factory=lambda: np.zeros(1))

    def add(self, draws: Floats) -> None:
        self.cell_values.append(float(draws[0]))
        self.total = self.total + np.nan_to_num(draws)
        self.count = self.count + np.isfinite(draws)

    @property
    def draws(self) -> Floats:
        return safe_divide(self.total, self.count)
