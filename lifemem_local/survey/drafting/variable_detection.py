"""Detects missing codes, profile variables, targets and variables to exclude, for `init`."""

import re
from collections import Counter
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from lifemem_local.core.codes import (
    NO_NUMBER,
    get_natural_sort_key,
    is_non_answer,
    parse_number,
    parse_numbers,
)
from lifemem_local.core.types import NO_ANSWER, Question
from lifemem_local.survey.drafting.wide_detection import strip_wave
from lifemem_local.survey.panel.codebook import CodebookEntry
from lifemem_local.survey.panel.files import SurveyFiles
from lifemem_local.survey.panel.harmonization import CodeHarmonizer, is_placeholder
from lifemem_local.survey.panel.identifiers import normalize_name
from lifemem_local.survey.panel.multiselect import detect_options
from lifemem_local.survey.panel.questions import build_question
from lifemem_local.survey.panel.scales import rank_labels
from lifemem_local.text.grammar import capitalize_first

_NEGATIVE_CODE = re.compile(r"-(?:[1-9]|1[01]|2[01]|66|77|88|9+[0-9])")
_HIGH_CODE = re.compile(r"9+[6-9]|([678])\1+")
_MISSING_WORD = re.compile(r"proxy|miss|valid|applic|availab|skip|unknown|refus|answer|asked", re.I)
_INDICATOR_LABEL = re.compile(r"(?:dummy[:,]? )?= ?1 if (.+)|1 if (.+)", re.I)
_MAX_LISTED_OPTIONS = 12  # An unordered variable with more may be free text.
_OTHER_PERSON = re.compile(
    r"partner|spouse|mother|father|parent|child|interviewer|household|discriminat|reason"
    r"|\bof (?!birth|resp|the following|these)"
)
_PROFILE_PATTERNS = [  # For sex, age and race, each in order of preference.
    [
        r"^(?:\w+ )?(?:sex|gender|female|male)(?: dv)?$",
        r"^(?:sex|gender)\b(?! with| partn| freq)"
        r"|^(?:what|which)\b.* (?:your (?:sex|gender)|gender do you)\b",
    ],
    [
        r"birth ?y(?:ea)?r|year of birth|\b(?:doby|yob|byear|cohort)\b|year were you born",
        r"^age(?: dv| years| at interview.*)?$|^how old are you$|^what is your age\b",
    ],
    [r"^race\b|\brace$|^racel\b|\bethnic(?:ity| group)|\byour race\b"],
]
_EXCLUSION_PATTERNS = {
    "ids and sample design": (
        r"\b(?:id|pid|pidp|hid|hidp|hhid|pno|ppid|caseid|psu|strat(?:a|um)|cluster|serial|ballot"
        r"|identifi(?:er|cation (?:code|number))|sample (?:type|origin|status)|oversample"
        r"|imputation)\b"
    ),
    "interviewer fields": (
        r"\binterviewer|^(?:intid|intnum|iwer|intdat|istrtdat|ienddat)|\b(?:timestamp|ip address)\b"
        r"|\b(?:date|time|length|duration|mode|day|month) of (?:the )?interview$"
        r"|^interview (?:date|time|length|mode|outcome)"
    ),
}
_SURVEY_WEIGHT = re.compile(r"weight|wgt|wght|(?:^| )wt|wt[0-9]*(?: |$)|gswgt| [xl]w$")
_BODY_WEIGHT = re.compile(
    r"pound|\blbs?\b|kilo|\bkg\b|stone|body|birth|\byour?\b|\bown\b|(?:over|under)weight"
)
MAX_TARGETS = 5


class VariableSummary(NamedTuple):
    entry: CodebookEntry  # Its row in the drafted codebook.
    question: Question
    wave_count: int  # The number of waves with an answer.
    response_rate: float  # Over the rows of all waves.
    exclusion_reason: str | None
    is_always_filled: bool  # Whether each wave has it for every row or for none.


def detect_missing_codes(survey: SurveyFiles) -> tuple[list[str], dict[str, list[str]]]:
    """Return the codes that are missing in every variable, and each variable's further codes."""
    likely: dict[str, set[str]] = {}  # Negative codes and "NA" that appear to be missing.
    ambiguous: dict[str, set[str]] = {}  # Negative codes among values that can be negative.
    high_outliers: dict[str, set[str]] = {}  # Such as 98 among values up to 7.
    valid: set[str] = set()  # Codes that are answers in some variable.
    labels_by_key = {key: _collect_labels(survey, key) for key in survey.variable_keys}
    # A missing code's label recurs across different sets of options. A scale point's does not.
    option_sets = {frozenset(labels.items()) for labels in labels_by_key.values()}
    label_counts = Counter(pair for option_set in option_sets for pair in option_set)
    for key, labels in labels_by_key.items():
        locations = survey.layout.locations[key]
        values = set().union(*(location.column.values for location in locations))
        values -= {"", *survey.settings.data.missing}
        numbers = dict(zip(values, parse_numbers(values) or (), strict=False)) or {
            code: number for code in values if (number := parse_number(code)) is not None
        }
        answers = {code for code in labels if not is_non_answer(labels[code], as_label=True)}
        negative = {code for code in values if code[0] == "-" and _NEGATIVE_CODE.fullmatch(code)}
        scale = _get_negative_scale_codes(answers)
        if any(code[:1] != "-" for code in answers):
            is_scale = bool(rank_labels([labels[code] for code in answers]))
            scale |= {
                code
                for code in negative & answers
                if is_scale
                or (
                    label_counts[code, labels[code]] == 1 and not _MISSING_WORD.search(labels[code])
                )
            }
        valid |= scale
        negative -= scale
        low, high = min(numbers.values(), default=0), max(numbers.values(), default=0)
        has_many_negatives = sum(number < 0 for number in numbers.values()) > len(negative) + 5
        is_signed = has_many_negatives or (low == -high and "0" in values)
        ambiguous[key] = negative - labels.keys() if is_signed else set()
        likely[key] = negative - ambiguous[key]
        if numbers and values - numbers.keys() <= NO_NUMBER:
            likely[key] |= values & NO_NUMBER
        nines = {c for c in numbers.keys() - answers if c[0] in "6789" and _HIGH_CODE.fullmatch(c)}
        maximum = max((numbers[code] for code in numbers.keys() - nines), default=0)
        # 77 and 88 are ordinary ages and scores, so they need a short scale beside them.
        high_outliers[key] = {
            code for code in nines if 0 < maximum < (0.4 if code[0] == "9" else 0.2) * numbers[code]
        }
    # An ambiguous code counts as missing only if it is likely to be in three other variables.
    counts = Counter(code for codes in likely.values() for code in codes)
    for key, codes in ambiguous.items():
        valid |= {code for code in codes if counts[code] < 3}
        likely[key] |= {code for code in codes if counts[code] >= 3}
    shared = {*survey.settings.data.missing, *counts} - valid
    by_variable = {key: list(high_outliers[key] | (likely[key] & valid)) for key in likely}
    return sorted(shared, key=get_natural_sort_key, reverse=True), by_variable


def _collect_labels(survey: SurveyFiles, key: str) -> dict[str, str]:
    labels = dict(survey.get_entry(key).values)
    for location in survey.layout.locations[key]:
        labels |= location.data_file.source.get_metadata(location.column_name).labels
    return labels


def _get_negative_scale_codes(codes: set[str]) -> set[str]:
    """Return the negative codes if `codes` form a symmetric scale, such as -2 to 2."""
    numbers = {code: number for code in codes if (number := parse_number(code)) is not None}
    negative = {code for code in numbers if code.startswith("-")}
    is_mirrored = negative and all(code[1:] in codes for code in negative)
    return negative if is_mirrored and min(numbers.values()) == -max(numbers.values()) else set()


def describe_variable(
    survey: SurveyFiles,
    key: str,
    shared_missing: list[str],
    variable_missing: list[str],
    is_row_answered: np.ndarray,
) -> VariableSummary:
    """Draft a variable's codebook entry. Sets `is_row_answered` where it shows participation."""
    entry = replace(survey.get_entry(key), missing=tuple(variable_missing))
    harmonizer = CodeHarmonizer(entry, shared_missing)
    in_wave = np.zeros_like(is_row_answered)  # Excludes the answers of a static variable.
    answers = survey.gather_answers(harmonizer, survey.grid, in_wave)
    codes, is_answered = harmonizer.codes, answers != NO_ANSWER
    counts = np.bincount(answers[is_answered], minlength=len(codes))
    observed = np.flatnonzero(counts)
    numbers = parse_numbers([codes[index] for index in observed.tolist()])
    # 500 values are enough to determine the type of a continuous variable.
    sample = observed[:: len(observed) // 500 + 1] if numbers and not entry.values else observed
    source = survey.settings.source
    encoded = build_question(entry.variable, harmonizer, sample, target=False, source=source)
    question = encoded.question
    labels = entry.values or harmonizer.labels
    labels = {c: labels[c] for c in codes if c in labels and not is_placeholder(c, labels[c])}
    values = labels if question.kind == "numeric" else {}
    if question.declared:
        option_codes = [option.code for option in question.options]
        option_codes += [codes[index] for index in encoded.undeclared_indices]
        values = {code: labels.get(code, code) for code in option_codes}
    bins: tuple[float, ...] = ()
    if question.kind == "numeric" and numbers and (len(observed) > 10 or values or entry.kind):
        bins = _compute_quartiles(numbers, counts[observed])
    missing = {*variable_missing, *harmonizer.missing_codes}.difference(shared_missing, codes)
    label = entry.label or _clean_label(harmonizer.label or question.label, entry.variable)
    kind = question.kind if question.declared or bins else None
    observed_codes = [codes[index] for index in observed[:2000].tolist()]
    options = detect_options(observed_codes) if not numbers and not values else []
    reason = survey.classify_identifier(key)
    if options and not reason:
        kind, values = None, {code: code for code in options}
    else:
        respondent_count = len(survey.grid.respondent_ids)
        reason = reason or _get_exclusion_reason(
            replace(question, label=label), counts[observed], respondent_count
        )
    if reason == "personal identifiers":
        values, bins = {}, ()
    elif not (reason or values or numbers) and (
        question.kind == "ordinal" or len(observed) <= _MAX_LISTED_OPTIONS
    ):
        kind, values = question.kind, {option.code: option.code for option in question.options}
    if (
        (match := _INDICATOR_LABEL.fullmatch(label))
        and not values
        and {"0", "1"}.issuperset(observed_codes)
    ):
        label, kind, values = (
            capitalize_first(match[1] or match[2]),
            "nominal",
            {"1": "Yes", "0": "No"},
        )
    fits_in_cell = len(values) <= 200 and not any("|" in code or "=" in code for code in values)
    entry = replace(
        entry,
        label=label,
        kind=kind,
        values=values if fits_in_cell or entry.values else {},
        missing=tuple(sorted((c for c in missing if c[:1] != "."), key=get_natural_sort_key)),
        bins=bins,
        is_multiselect=bool(options) and not reason,
    )
    wave_counts = np.bincount(survey.grid.row_wave[is_answered], minlength=len(survey.waves.names))
    waves = np.flatnonzero(wave_counts).tolist()
    is_always_filled = bool(in_wave.any()) and all(
        wave_counts[wave] == len(survey.grid.rows_by_wave[wave]) for wave in waves
    )
    if not (reason or is_always_filled):
        is_row_answered |= in_wave
    # Only the first options are kept, to save memory.
    question = replace(question, label=label, options=question.options[:30])
    response_rate = counts.sum() / max(1, len(answers))
    return VariableSummary(entry, question, len(waves), response_rate, reason, is_always_filled)


def exclude_design_columns(
    survey: SurveyFiles, variables: list[VariableSummary], is_row_answered: np.ndarray
) -> list[VariableSummary]:
    """Exclude the variables that are filled in for dropouts, and complete `is_row_answered`.

    Dropouts are the rows after the first wave that have answers only to always-filled variables.
    """
    included = [variable for variable in variables if not variable.exclusion_reason]
    profile = select_profile(included)
    suspects = [
        v.entry.variable for v in included if v.is_always_filled and v.entry.variable not in profile
    ]
    first_rows, *later_rows = survey.grid.rows_by_wave.values()
    # Variables that are complete in the first wave but not later show who left.
    has_dropouts = (
        len(included) - len(profile) >= max(3, 2 * len(suspects))
        and is_row_answered[first_rows].mean() > 0.98
        and any(0 < is_row_answered[rows].mean() < 0.95 for rows in later_rows)
    )
    if not has_dropouts:
        is_row_answered |= bool(suspects) or not is_row_answered.any()
        return variables
    reason = "filled in for people who dropped out"
    return [
        v._replace(exclusion_reason=reason)
        if v.entry.variable in suspects and v.wave_count > 1
        else v
        for v in variables
    ]


def _clean_label(label: str, name: str) -> str:
    """Remove item numbers and notes: "PET. Do you have a pet?", "Age of respondent, calculated"."""
    if match := re.fullmatch(r"([\w\[\]]+)[.:] (.+)", label := strip_wave(label)):
        is_name = match[1].isupper() and name.casefold().startswith(match[1].casefold())
        label = match[2] if is_name or re.match(r"[A-Za-z]{1,3}[0-9]", match[1]) else label
    return re.sub(
        r" of (?:the )?respondent(?:,? \(?(?:calculated|derived|recoded)\)?)?$", "", label
    )


def _compute_quartiles(numbers: list[float], counts: np.ndarray) -> tuple[float, ...]:
    """Return distinct cut points, rounded to two significant digits unless that merges them."""
    order = np.argsort(numbers)
    ranks = np.searchsorted(np.cumsum(counts[order]) / counts.sum(), [0.25, 0.5, 0.75], "right")
    cuts = {numbers[order[min(max(rank, 1), len(order) - 1)]] for rank in ranks.tolist()}
    rounded = {float(f"{cut:.2g}") for cut in cuts}
    return tuple(sorted(rounded if len(rounded) == len(cuts) else cuts))


def _matches_pattern(question: Question, pattern: str | re.Pattern[str]) -> bool:
    return any(re.search(pattern, normalize_name(t)) for t in (question.name, question.label))


def _get_exclusion_reason(
    question: Question, counts: np.ndarray, respondent_count: int
) -> str | None:
    """`counts` holds the frequency of each distinct answer."""
    if not counts.any():
        return "no answers"
    # "Party ID" and "Age at date of interview" match the patterns, but describe the respondent.
    if not _matches_pattern(question, r"\bparty\b|^age\b"):
        for reason, pattern in _EXCLUSION_PATTERNS.items():
            if _matches_pattern(question, pattern):
                return reason
    options = question.options
    if question.kind == "numeric":
        name, label = normalize_name(question.name), normalize_name(question.label)
        is_body_weight = _BODY_WEIGHT.search(f"{name} {label} {question.text.casefold()}") or (
            label == "weight" and 35 < (options[len(options) // 2].number or 0) < 250
        )
        is_coded = 1 < len(counts) <= 20 and all("." not in option.code for option in options)
        if _matches_pattern(question, _SURVEY_WEIGHT) and not is_body_weight and not is_coded:
            return "weights"
        if name.endswith("id") and len(counts) > max(30, respondent_count / 10):
            return "ids and sample design"
    elif not question.declared:
        labels = [option.label for option in options]
        if all(re.match(r"[0-9]{1,4}[-/.:][0-9]{2}[-/.:][0-9]{2}", label) for label in labels):
            return "dates"
        are_long = sum(len(label.split()) for label in labels) > 4 * len(labels)
        are_mostly_unique = len(labels) > min(counts.sum(), respondent_count) / 2
        if len(labels) > 300 or (are_mostly_unique and (len(labels) > 15 or are_long)):
            return "free text"
    return None


def select_profile(variables: list[VariableSummary]) -> list[str]:
    """Select sex, birth year or else age, and race. The highest response rate breaks ties."""
    candidates = [
        v
        for v in variables
        if not v.entry.is_multiselect and not _matches_pattern(v.question, _OTHER_PERSON)
    ]
    profile = []
    for patterns in _PROFILE_PATTERNS:
        for pattern in patterns:
            if matches := [v for v in candidates if _matches_pattern(v.question, pattern)]:
                best = max(matches, key=lambda v: v.response_rate / v.wave_count)
                profile.append(best.entry.variable)
                break
    return list(dict.fromkeys(profile))


def select_targets(variables: list[VariableSummary], profile: list[str]) -> list[str]:
    """Select well-answered labelled scales, leaving three quarters of the variables as events."""
    others = [v for v in variables if v.entry.variable not in profile]
    scales = [
        v
        for v in others
        if 2 <= len(v.question.options) <= 10 and not (v.entry.bins or v.entry.is_multiselect)
    ]
    scales.sort(
        key=lambda v: (not v.question.declared, v.question.kind != "ordinal", -v.response_rate)
    )
    count = min(MAX_TARGETS, max(1, len(others) // 4)) if len(others) > 1 else 0
    return [variable.entry.variable for variable in scales[:count]]
