"""Builds a `Question` from a variable's harmonized codes and labels."""

import re
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from lifemem_local.core.codes import (
    get_natural_sort_key,
    normalize_cell,
    parse_number,
    parse_numbers,
    strip_code_prefixes,
)
from lifemem_local.core.errors import UserError
from lifemem_local.core.formatting import format_quoted_list
from lifemem_local.core.types import MAX_OPTIONS, NO_ANSWER, Ints, Option, Question, QuestionKind
from lifemem_local.survey.panel.harmonization import CodeHarmonizer, is_placeholder
from lifemem_local.survey.panel.scales import rank_labels
from lifemem_local.survey.readers.columns import get_index_dtype
from lifemem_local.text.grammar import capitalize_first

_ORDINAL_WORD = re.compile(
    r"\b(strongly|agree|disagree|very|somewhat|fairly|extremely|slightly|never|rarely|sometimes"
    r"|often|always|excellent|good|fair|poor|less|more|most|some|little|lot|low|medium|high"
    r"|definitely|probably|likely|satisfied|dissatisfied|important|once|week|month)\b",
    re.I,
)


@dataclass(frozen=True)
class EncodedQuestion:
    question: Question
    lookup: Ints  # Maps an index into `CodeHarmonizer.codes` to an option index or NO_ANSWER.
    undeclared_indices: list[int]  # Of observed codes that are neither options nor missing.


def build_question(
    name: str, harmonizer: CodeHarmonizer, observed: Ints, *, target: bool, source: str
) -> EncodedQuestion:
    """Build the question whose answers are at the indices `observed` of `harmonizer.codes`.

    Answer frequencies are not an input, so a target's options cannot leak them.
    """
    entry = harmonizer.entry
    location = entry.location or source
    codes = [harmonizer.codes[index] for index in observed.tolist()]
    if entry.values:
        labels = {code: entry.values[code] for code in harmonizer.codes if code in entry.values}
    else:
        labels = _sort_labels(harmonizer.labels)
    numbers = parse_numbers(codes)
    kind, labels, is_declared = _infer_kind(harmonizer, labels, codes, numbers is not None)
    if target and kind == "numeric" and not entry.kind and len(codes) <= MAX_OPTIONS:
        kind, is_declared = "ordinal", False
        labels = _sort_labels({code: code for code in codes} | labels)

    lookup = np.full(len(harmonizer.codes) + 1, NO_ANSWER)  # Index -1 maps NO_ANSWER to itself.
    if kind != "numeric":
        options = build_labelled_options(labels, kind)
        index_by_code = {option.code: index for index, option in enumerate(options)}
        lookup[:-1] = [index_by_code.get(code, NO_ANSWER) for code in harmonizer.codes]
    elif numbers is None:
        invalid = format_quoted_list(sorted(code for code in codes if parse_number(code) is None))
        raise UserError(
            f'{location}: "{name}" is numeric, but the data has {invalid} in it. List what is'
            " not an answer in data.missing, or in this variable's missing codes."
        )
    elif target and not entry.bins:
        raise UserError(
            f'{location}: the target "{name}" is a number, so it is asked as ranges. Give it cut'
            " points in the codebook's bins column, such as 10|20|50."
        )
    elif target:
        kind, is_declared, options = "ordinal", True, build_range_options(entry.bins)
        lookup[observed] = np.searchsorted(entry.bins, numbers, "right")
    else:
        order = np.argsort(numbers, kind="stable")
        labels = _drop_placeholders(labels)
        option_labels = [labels.get(code, code) for code in codes]
        unsorted = list(map(Option, codes, option_labels, numbers, strict=True))
        options = tuple(map(unsorted.__getitem__, order.tolist()))
        lookup[observed[order]] = np.arange(len(order))
    if target and len(options) > MAX_OPTIONS:
        raise UserError(
            f'{location}: the target "{name}" has {len(options)} options, and the limit is'
            f" {MAX_OPTIONS}. Regroup it into fewer: with bins in the codebook if it is a number,"
            " or else in the data."
        )

    question = Question(name, *get_wording(name, harmonizer), kind, options, is_declared)
    undeclared_indices = observed[lookup[observed] == NO_ANSWER].tolist()
    return EncodedQuestion(
        question, lookup.astype(get_index_dtype(len(options))), undeclared_indices
    )


def get_wording(name: str, harmonizer: CodeHarmonizer) -> tuple[str, str]:
    """Return a variable's short label and its full wording."""
    entry, default_label = (
        harmonizer.entry,
        capitalize_first(name.replace("_", " ").strip() or name),
    )
    label = entry.label or harmonizer.label or entry.question or default_label
    return label, entry.question or label


def _drop_placeholders(labels: Mapping[str, str]) -> dict[str, str]:
    return {code: label for code, label in labels.items() if not is_placeholder(code, label)}


def _sort_labels(labels: Mapping[str, str]) -> dict[str, str]:
    """Sort `labels` by code if all codes are numeric. Otherwise keep the declared order."""
    if any(parse_number(code.partition("@")[0]) is None for code in labels):
        return dict(labels)
    return {code: labels[code] for code in sorted(labels, key=get_natural_sort_key)}


def _infer_kind(
    harmonizer: CodeHarmonizer, labels: dict[str, str], codes: list[str], is_numeric: bool
) -> tuple[QuestionKind, dict[str, str], bool]:
    """Return the question's kind, its labels by code, and whether its options are declared."""
    kind = harmonizer.entry.kind
    is_numeric = is_numeric and parse_numbers(labels) is not None
    if kind == "numeric" or (kind is None and is_numeric and codes and not labels):
        return "numeric", labels, False
    if not labels:
        codes = sorted(codes, key=get_natural_sort_key)
        ranks = rank_labels(codes) if kind != "nominal" and not is_numeric else None
        if ranks:
            kind, codes = "ordinal", [code for _, code in sorted(zip(ranks, codes, strict=True))]
        elif kind == "ordinal" and not is_numeric and len(codes) > 2:
            raise UserError(
                f'{harmonizer.entry.location}: "{harmonizer.entry.variable}" is ordinal, but the'
                f" order of {format_quoted_list(codes)} is unknown. List them in order under"
                " values, as in Low|Medium|High."
            )
        return kind or "nominal", {code: code for code in codes}, False
    if kind is None and not harmonizer.entry.values and not harmonizer.is_ordered:
        ranks = rank_labels(list(labels.values()))
        if ranks and not _is_monotonic(ranks):  # As with R's alphabetical factor levels.
            labels = {code: labels[code] for _, code in sorted(zip(ranks, labels, strict=True))}
    inferred_kind, labels = fill_scale_gaps(labels, kind, codes)
    unlabelled = [code for code in codes if code not in labels]
    if unlabelled and not harmonizer.entry.values:
        # Data files label only the special values of a numeric variable, such as 0 for "None".
        if kind is None and is_numeric and (len(unlabelled) > 2 or len(labels) < 2):
            return "numeric", labels, False
        if not is_numeric:
            return kind or "nominal", labels | {code: code for code in sorted(unlabelled)}, False
    return kind or ("ordinal" if harmonizer.is_ordered else inferred_kind), labels, True


def fill_scale_gaps(
    labels: dict[str, str], kind: QuestionKind | None, observed_codes: Sequence[str] = ()
) -> tuple[QuestionKind, dict[str, str]]:
    """Return the inferred kind, and `labels` with "" for each unlabelled point of a scale."""
    if points := _find_scale_points(labels, observed_codes, kind):
        first_code, last_code = next(iter(labels)), next(reversed(labels))
        is_descending = get_natural_sort_key(first_code) > get_natural_sort_key(last_code)
        labels = dict.fromkeys(points, "") | labels
        codes = sorted(labels, key=get_natural_sort_key, reverse=is_descending)
        return "ordinal", {code: labels[code] for code in codes}
    return kind or ("ordinal" if _is_ordinal(list(labels.values())) else "nominal"), labels


def _is_ordinal(labels: list[str]) -> bool:
    """Whether `labels` are a scale in the order given."""
    if ranks := rank_labels(labels):
        return _is_monotonic(ranks)
    yes_no_count = sum(bool(re.match(r"(?:yes|no)\b", label, re.I)) for label in labels)
    ordinal_count = sum(bool(_ORDINAL_WORD.search(label)) for label in labels)
    return len(labels) > 2 and 2 * ordinal_count > len(labels) >= 2 * yes_no_count


def _is_monotonic(ranks: list[float]) -> bool:
    return ranks in (sorted(ranks), sorted(ranks, reverse=True))


def _find_scale_points(
    labels: Mapping[str, str], observed_codes: Sequence[str], kind: QuestionKind | None
) -> list[str]:
    """Return every point of a scale with labelled ends and unlabelled interior points, or []."""
    anchors = _drop_placeholders(labels)
    numbers = [int(code) for code in anchors if re.fullmatch(r"-?[0-9]{1,3}", code)]
    if kind == "nominal" or len(numbers) < 2 or max(numbers) - min(numbers) >= MAX_OPTIONS:
        return []
    points = [str(point) for point in range(min(numbers), max(numbers) + 1)]
    # "1=Yes|5=No" is not a scale, so require evidence that interior points are in use.
    uses_interior = not set(points).difference(anchors).isdisjoint((*observed_codes, *labels))
    if kind != "ordinal":
        return points if uses_interior and len(anchors) <= 3 else []
    is_yes_no = any(label.casefold() in ("yes", "no") for label in labels.values())
    is_rating_scale = len(labels) == 2 and 5 <= len(points) <= 11 and not is_yes_no
    return points if uses_interior or is_rating_scale else []


def build_labelled_options(labels: Mapping[str, str], kind: QuestionKind) -> tuple[Option, ...]:
    """Return options with unique labels. An unlabelled scale point is described by the ends."""
    labels = strip_code_prefixes(dict(labels))
    label_counts = Counter(label.casefold() for label in labels.values())
    anchor_codes = _drop_placeholders(labels) if kind == "ordinal" else {}
    anchors = sorted(
        (number, code) for code in anchor_codes if (number := parse_number(code)) is not None
    )
    options = []
    for code, label in labels.items():
        if is_placeholder(code, label):
            label, number = code, parse_number(code)
            if anchors and number is not None and anchors[0][0] < number < anchors[-1][0]:
                low, high = anchors[0][1], anchors[-1][1]
                label += f" on a scale from {low} ({labels[low]}) to {high} ({labels[high]})"
        elif label_counts[label.casefold()] > 1:
            label = f"{label} (code {code})"
        options.append(Option(code, label))
    return tuple(options)


def build_range_options(bins: Sequence[float]) -> tuple[Option, ...]:
    """Return an option for each interval of `bins`. An interval includes its lower bound."""
    bounds = list(map(normalize_cell, bins))
    inner_labels = [f"{low} to less than {high}" for low, high in pairwise(bounds)]
    labels = [f"Less than {bounds[0]}", *inner_labels, f"{bounds[-1]} or more"]
    return tuple(Option(str(code), label) for code, label in enumerate(labels, 1))
