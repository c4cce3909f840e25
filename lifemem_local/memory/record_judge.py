"""Decides which option of a question each answer to one variable, or one custom event, implies.

An entailment model compares premises with the question's claims. A multinomial logit over its
outputs chooses a claim or abstains. `python -m benchmarks.record_reader` fits the coefficients.
"""

import re
import tomllib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path

import numpy as np
from scipy.special import softmax

from lifemem_local.core.types import Floats, Ints, Option, Question
from lifemem_local.text import quantities
from lifemem_local.text.claims import (
    NEGATION,
    NO_CLAIM,
    Claims,
    build_claims,
    format_claim,
    format_text_claim,
    is_about_another_person,
)
from lifemem_local.text.quantities import Interval

COEFFICIENTS_PATH = Path(__file__).with_name("record_coefficients.toml")
MAX_PREMISES = 12  # Of a variable with more options, those most similar to the question are judged.
MAX_PAIRS = 48  # Beyond this, each premise is compared with its most similar claims only.
# A variable is irrelevant if its answers differ less than this in support, and none is sure.
MIN_SUPPORT_RANGE, SURE_ENTAILMENT = 0.3, 0.8
TEMPERATURE = 2.0  # Softens the entailment model's probabilities, which are nearly all 0 or 1.
SCALE_WIDTH = 0.25  # Standard deviation of a position that is carried from one scale to another.

_PRESENT_NEGATION = re.compile(r"(?<=^I )do not|(?<=^I am )not")
_FUNCTION_WORDS = frozenset(
    re.findall(
        r"\w+",
        "about and any are been can did does for from had has have how not should some than that "
        "the there this true very was were what which who will with would yes myself",
    )
)

type Pair = tuple[str, str]


@cache
def load_coefficients() -> dict[str, list[float]]:
    return tomllib.loads(COEFFICIENTS_PATH.read_text())


@dataclass(frozen=True)
class Judge:
    """Each `read_*` method returns [answers, options]. A row sums to 1 minus P(abstain)."""

    # Logits of entailment, neutrality and contradiction, as [pairs, 3].
    classify: Callable[[Sequence[Pair]], Floats]
    compute_cosines: Callable[[Sequence[str], Sequence[str]], Floats]
    coefficients: Mapping[str, Sequence[float]] = field(default_factory=load_coefficients)

    def read_variable(self, variable: Question, question: Question) -> Floats:
        if (identical := match_identical(variable, question)) is not None:
            return identical
        values, ranges = get_option_intervals(variable), _get_question_intervals(question)
        if values and ranges:
            return self._read_intervals(variable, question, values, ranges)
        if variable.kind == "numeric":
            return self._read_anchors(variable, question)
        return self._read_claims(build_claims(variable), build_claims(question))

    def read_text(self, text: str, question: Question) -> Floats:
        """`text` is one sentence of a custom event or profile."""
        source = _build_plain_claims([format_text_claim(text)])
        ranges, numbers = _get_question_intervals(question), quantities.find_numbers(text)
        if not ranges or not numbers:
            return self._read_claims(source, build_claims(question))
        reading = np.zeros((1, len(question.options)))
        for number in numbers[:3]:
            claims = _format_probes(question, number)
            overlap = _compute_overlap([Interval(number, number, "")], ranges)
            reading = np.maximum(reading, self.predict_claims(source, claims)[0, 0] * overlap)
        return reading / max(1, reading.sum())

    def predict_claims(self, source: Claims, target: Claims) -> Floats:
        """[premises, claims]: the probability that a premise settles the question as a claim."""
        if self.is_irrelevant(source, target):
            return np.zeros((len(source.texts), len(target.texts)))
        features, coefficients = self.compute_features(source, target), self.coefficients
        scores = np.sum([values @ coefficients[name] for name, values in features.items()], axis=0)
        return softmax(np.pad(scores, [(0, 0), (0, 1)]), axis=1)[:, :-1]

    def is_irrelevant(self, source: Claims, target: Claims) -> bool:
        """A cheap test that spares most of the model calls on an unrelated variable."""
        if is_about_another_person(source.texts[0], target.texts[0]):
            return True
        if len(source.texts) == 1 or not (target.is_polar or target.is_ordered):
            return False
        entails, _, contradicts = self._compare(
            [(text, target.texts[0]) for text in source.texts]
        ).T
        return bool(
            np.ptp(entails - contradicts) < MIN_SUPPORT_RANGE and entails.max() < SURE_ENTAILMENT
        )

    def _compare(self, pairs: Sequence[Pair]) -> Floats:
        return softmax(self.classify(pairs) / TEMPERATURE, axis=1)

    def compute_features(self, source: Claims, target: Claims) -> dict[str, Floats]:
        """Return each feature as [premises, claims, 3]."""
        premises, claims, is_polar = source.texts, target.texts, target.is_polar
        cosines = self.compute_cosines(premises, claims)
        ranks = (-cosines[:, 1:]).argsort(axis=1).argsort(axis=1)
        rows, columns = np.nonzero(ranks < MAX_PAIRS // len(premises))
        judged = np.tile([0.0, 0.5, 0.5], (*cosines.shape, 1))
        # The first claim is a call of its own, which `is_irrelevant` has already cached.
        judged[:, 0] = self._compare([(premise, claims[0]) for premise in premises])
        judged[rows, columns + 1] = self._compare(
            [(premises[row], claims[column + 1]) for row, column in zip(rows, columns, strict=True)]
        )
        if len(premises) == 1 and is_polar and _PRESENT_NEGATION.search(claims[1]):
            # "I got divorced" entails "I am no longer married", where "not married" is doubted.
            ended = premises[0], _PRESENT_NEGATION.sub("no longer", claims[1], count=1)
            alternative = self._compare([ended])[0]
            judged[0, 1] = max(judged[0, 1], alternative, key=lambda row: row[0])
        entails, contradicts = judged[..., 0], judged[..., 2]
        support = entails - contradicts
        # A paraphrase entails in both directions, and a merely related statement in neither.
        row, column = np.unravel_index(entails.argmax(), entails.shape)
        converse = self._compare([(claims[column], premises[row])])[0]
        centered = support - support.mean(axis=1, keepdims=True)
        interaction = centered - centered.mean(axis=0)
        # On a scale, the answers that imply a claim are adjacent.
        envelope = np.minimum(
            np.maximum.accumulate(entails), np.maximum.accumulate(entails[::-1])[::-1]
        )
        is_affirmative = (np.arange(len(claims)) == 0) * is_polar
        # Whether each content word has a counterpart tells "my pay" from "my job".
        claim_coverage = self.compute_cosines(
            _list_content_words(claims[column]), _list_content_words(" ".join(premises))
        ).max(axis=1)
        premise_coverage = self.compute_cosines(
            _list_content_words(premises[row]), _list_content_words(" ".join(claims))
        ).max(axis=1)
        features = {
            "bias": 1.0,
            "entailment": entails,
            "contradiction": contradicts,
            "centered_support": centered,
            "interaction": interaction,
            "max_interaction": np.abs(interaction).max(),
            "premise_max_entailment": entails.max(axis=1, keepdims=True),
            "claim_max_entailment": entails.max(axis=0),
            "max_entailment": entails.max(),
            "mean_claim_max_entailment": entails.max(axis=0).mean(),
            "premise_max_contradiction": contradicts.max(axis=1, keepdims=True),
            "mean_claim_max_contradiction": contradicts.max(axis=0).mean(),
            "converse_entailment": converse[0],
            "converse_contradiction": converse[2],
            "max_cosine": 2 * cosines.max(),
            "centered_cosine": 5 * (cosines - cosines.mean(axis=1, keepdims=True)),
            "is_affirmative": is_affirmative,
            "scale_gap": 2 * (envelope - entails) * source.is_ordered * is_affirmative,
            "min_claim_coverage": 2 * claim_coverage.min(),
            "mean_claim_coverage": 2 * claim_coverage.mean(),
            "mean_premise_coverage": 2 * premise_coverage.mean(),
            "log_claim_count": np.log(len(claims) / 2),
        }
        # Each has a shared coefficient, and corrections for a single premise and for a choice list.
        groups = np.array([True, len(premises) == 1, not is_polar], dtype=float)
        return {
            name: np.multiply.outer(np.broadcast_to(values, cosines.shape), groups)
            for name, values in features.items()
        }

    def _read_claims(self, source: Claims, target: Claims) -> Floats:
        if len(source.texts) <= MAX_PREMISES:
            return _spread_over_options(self.predict_claims(source, target), source, target)
        cosines = self.compute_cosines(target.texts, source.texts).max(axis=0)
        order = np.argsort(-cosines, kind="stable")[:MAX_PREMISES]
        judged = self.predict_claims(_build_plain_claims([source.texts[i] for i in order]), target)
        # Answers that are not judged get the "No" of the least similar one that is.
        default = judged[-1] * (np.arange(len(target.texts)) == 1) * target.is_polar
        by_claim = np.tile(default, (len(source.texts), 1))
        by_claim[order] = judged
        return _spread_over_options(by_claim, source, target)

    def _read_anchors(self, variable: Question, question: Question) -> Floats:
        """Judges a few values. A value between two of them gets what both imply."""
        anchors, target = select_anchors(variable), build_claims(question)
        premises = [format_claim(variable, variable.options[index]) for index in anchors]
        judged = self._read_claims(_build_plain_claims(premises), target)
        answers = np.arange(len(variable.options))
        below, above = (
            np.searchsorted(anchors, answers, "right") - 1,
            np.searchsorted(anchors, answers),
        )
        return np.minimum(judged[below], judged[above])

    def _read_intervals(
        self,
        variable: Question,
        question: Question,
        values: Sequence[Interval],
        ranges: Sequence[Interval | None],
    ) -> Floats:
        """The model decides whether both measure the same quantity, and arithmetic the rest."""
        bounds = [bound for item in ranges if item for bound in (item.low, item.high)]
        number = round(max(bound for bound in bounds if np.isfinite(bound)))
        labels = [quantities.format_number(item) for item in (number, 2 * number + 3)]
        premises = [format_claim(variable, Option(label, label)) for label in labels]
        judged = self.predict_claims(
            _build_plain_claims(premises), _format_probes(question, number)
        )
        return judged.diagonal().mean() * _compute_overlap(values, ranges)


def select_anchors(variable: Question) -> Ints:
    """The two lowest, the middle and the highest option of a numeric variable."""
    last = len(variable.options) - 1
    return np.unique([0, min(1, last), last // 2, last])


def get_option_intervals(question: Question) -> list[Interval] | None:
    """The values of each option, or None unless the options measure a quantity."""
    if question.kind == "numeric" and all(item.number is not None for item in question.options):
        return [Interval(item.number or 0, item.number or 0, "") for item in question.options]
    parsed = [
        item for option in question.options if (item := quantities.parse_option(option.label))
    ]
    is_quantity = any(item.low < item.high for item in parsed) or re.search(
        r"\bhow (?:many|old)\b|\bnumber of\b", question.text, re.I
    )
    return parsed if is_quantity and len(parsed) == len(question.options) else None


def _get_question_intervals(question: Question) -> Sequence[Interval | None] | None:
    """For a yes/no question about a range, "No" is None: the complement of that range."""
    claims = build_claims(question)
    if not claims.is_polar:
        return get_option_intervals(question)
    stated = quantities.find_range(claims.texts[0])
    if not stated or NEGATION.search(claims.texts[0]):
        return None
    empty = Interval(np.inf, -np.inf, "")
    return [{0: stated, 1: None, NO_CLAIM: empty}[index] for index in claims.indices.tolist()]


def _format_probes(question: Question, number: float) -> Claims:
    """The claims that the quantity in `question` is `number`, and that it is another number."""
    claims, numbers = build_claims(question), (number, 2 * number + 3)
    if claims.is_polar and (stated := quantities.find_range(claims.texts[0])):
        return _build_plain_claims([stated.substitute(claims.texts[0], item) for item in numbers])
    labels = map(quantities.format_number, numbers)
    return _build_plain_claims([format_claim(question, Option(label, label)) for label in labels])


def _compute_overlap(values: Sequence[Interval], ranges: Sequence[Interval | None]) -> Floats:
    """[values, ranges], with equal weights on the ranges that a value may lie in."""
    low, high = np.array([(item.low, item.high) for item in values]).T
    stated = [item for item in ranges if item]
    is_inside = np.any([(low >= item.low) & (high <= item.high) for item in stated], axis=0)
    overlap = np.array(
        [(high >= item.low) & (low <= item.high) if item else ~is_inside for item in ranges]
    ).T
    overlap &= ~overlap.all(
        axis=1, keepdims=True
    )  # A value that excludes no option settles nothing.
    return overlap / np.maximum(overlap.sum(axis=1, keepdims=True), 1)


def match_identical(variable: Question, question: Question) -> Floats | None:
    """A permutation matrix, if `question` repeats the wording and the options of `variable`."""
    if question.text.casefold() != variable.text.casefold() or variable.kind == "numeric":
        return None
    own, asked = ([item.label.casefold() for item in q.options] for q in (variable, question))
    is_same = len(set(asked)) == len(asked) and set(own) <= set(asked)
    return np.equal.outer(own, asked).astype(float) if is_same else None


def _list_content_words(text: str) -> list[str]:
    return sorted(set(re.findall(r"[a-z]{3,}", text.lower())) - _FUNCTION_WORDS) or [text]


def _build_plain_claims(texts: Sequence[str]) -> Claims:
    return Claims(tuple(texts), np.arange(len(texts)), np.zeros(len(texts)))


def _spread_over_options(by_claim: Floats, source: Claims, target: Claims) -> Floats:
    """Options that share a claim, such as "Agree" and "Strongly agree", divide it by position."""
    # A last row and column stand for NO_CLAIM. A neutral answer stays neutral on another scale.
    padded = np.pad(by_claim, (0, 1))
    is_member = target.indices == np.array([*range(len(target.texts)), NO_CLAIM])[:, None]
    weights = np.ones((len(source.indices), len(target.indices)))
    if min(len(source.indices), len(target.indices)) > 2 and source.is_ordered:
        ends = padded[source.indices[[0, -1]]][:, target.indices]
        slope = (ends[1] - ends[0]) @ target.positions
        if ends[0] @ ends[1] < 0.1 and slope:
            padded[-1, -1] = padded[source.indices[[0, -1]]].sum(axis=1).min()
            distances = np.sign(slope) * source.positions[:, None] - target.positions
            weights = np.exp(-0.5 * (distances / SCALE_WIDTH) ** 2)
    totals = (weights @ is_member.T)[:, target.indices]
    return padded[source.indices][:, target.indices] * weights / totals
