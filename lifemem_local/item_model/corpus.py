"""Reads an item table: the wording, answer shares and correlations of many surveys' questions."""

import csv
import gzip
import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from lifemem_local.item_model.items import NUMERIC_OPTIONS, Axis, build_ordered_axis, get_positions

CONSTRUCTS_PATH = Path(__file__).with_name("constructs.txt")
STATEMENT_RELIABILITY = 0.55  # The assumed correlation of two statements of one construct.


@dataclass(frozen=True)
class Item:
    label: str
    text: str
    options: tuple[str, ...]
    shares: tuple[float, ...]

    @property
    def axis(self) -> Axis:
        return build_ordered_axis(self.label, self.text, self.options)

    @property
    def mean_position(self) -> float:
        return float(get_positions(len(self.shares)) @ self.shares)


@dataclass(frozen=True, eq=False)
class Survey:
    name: str
    items: list[Item]
    correlations: NDArray[np.float32]  # Over the respondents who answered both items.
    overlap: NDArray[np.float32]  # The number of those respondents.

    @property
    def source(self) -> str:
        """The name without its year or edition. Surveys of one source repeat their items."""
        return re.sub(r"(_[a-z]+)?\d{4}$", "", self.name)

    @cached_property
    def imputed_correlations(self) -> NDArray[np.floating]:
        """The correlations with missing answers set to the mean, as at prediction time."""
        scale = np.sqrt(np.maximum(self.overlap.diagonal(), 1))
        return self.correlations * self.overlap / np.outer(scale, scale)


def read_corpus(directory: Path) -> list[Survey]:
    """Read `items.csv.gz` and `pairs.npz`, in the format that docs/item-model.md describes."""
    items: dict[str, dict[int, Item]] = defaultdict(dict)
    with gzip.open(directory / "items.csv.gz", "rt", encoding="utf-8-sig", newline="") as file:
        for row in csv.DictReader(file):
            options = tuple(row["options"].split("|"))
            shares = tuple(map(float, row["shares"].split("|")))
            item = Item(row["label"], row["question"] or row["label"], options, shares)
            items[row["survey"]][int(row["index"])] = item
    with np.load(directory / "pairs.npz") as pairs:
        return [
            Survey(
                name,
                [by_index[index] for index in range(len(by_index))],
                pairs[f"{name}/correlation"].astype(np.float32) / 127,
                pairs[f"{name}/overlap"].astype(np.float32),
            )
            for name, by_index in items.items()
        ]


def split_by_source(surveys: Sequence[Survey], fold_count: int) -> list[list[Survey]]:
    """Return at most `fold_count` folds of similar size, each source within one fold."""
    by_source = defaultdict(list)
    for survey in surveys:
        by_source[survey.source].append(survey)
    folds: list[list[Survey]] = [[] for _ in range(min(fold_count, len(by_source)))]
    for group in sorted(by_source.values(), key=_count_items, reverse=True):
        min(folds, key=_count_items).extend(group)
    return folds


def _count_items(surveys: Sequence[Survey]) -> int:
    return sum(len(survey.items) for survey in surveys)


def read_constructs() -> Survey:
    """Return the model-labelled statements as a survey, with correlations from trait loadings."""
    items, signs, construct_indices = [], [], []
    loadings: list[dict[str, float]] = []
    for line in CONSTRUCTS_PATH.read_text(encoding="utf-8").splitlines():
        if line.startswith(("+", "-")):
            for statement in line[1:].split("|"):
                items.append(_parse_statement(statement))
                signs.append(1 if line[0] == "+" else -1)
                construct_indices.append(len(loadings) - 1)
        elif line and not line.startswith("#"):
            pairs = re.findall(r"(\w+) (-?\d)", line.partition(":")[2])
            loadings.append({trait: int(tenths) / 10 for trait, tenths in pairs})
    traits = sorted({trait for construct in loadings for trait in construct})
    matrix = np.array([[construct.get(trait, 0) for trait in traits] for construct in loadings])
    between = matrix @ matrix.T
    np.fill_diagonal(between, 1)
    correlations = between[np.ix_(construct_indices, construct_indices)] * np.outer(signs, signs)
    correlations = (STATEMENT_RELIABILITY * correlations).astype(np.float32)
    return Survey("constructs", items, correlations, np.full_like(correlations, 1000))


def _parse_statement(statement: str) -> Item:
    percentage, text = statement.split(maxsplit=1)
    text = text.strip()
    if percentage == "n":
        return Item(text, text, NUMERIC_OPTIONS, (0.5, 0.5))
    share = int(percentage) / 100
    if text.startswith("How often"):
        scale = ("never", "always")
    elif text.startswith("How much"):
        scale = ("not at all", "a great deal")
    elif text.startswith("How good"):
        scale = ("poor", "excellent")
    elif text.startswith("How "):
        scale = (f"not at all {text.split()[1]}", f"very {text.split()[1]}")
    elif text.endswith("."):
        scale = ("strongly disagree", "strongly agree")
    else:
        return Item(text, text, ("no", "yes"), (1 - share, share))
    # Answers on a rating scale lie nearer its middle than yes and no do.
    return Item(text, text, (scale[0], "", scale[1]), (0.65 * (1 - share), 0.35, 0.65 * share))
