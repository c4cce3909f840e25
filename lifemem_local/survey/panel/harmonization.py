"""Normalizes number formats, and merges a variable's codes and labels across files and waves."""

import re
from collections import Counter
from collections.abc import Collection
from itertools import count, filterfalse, pairwise

import numpy as np

from lifemem_local.core.codes import (
    NO_NUMBER,
    PLAIN_NUMBER,
    get_comparison_key,
    is_non_answer,
    normalize_cell,
    parse_number,
    strip_code_prefixes,
)
from lifemem_local.core.errors import UserError
from lifemem_local.core.types import NO_ANSWER, Ints
from lifemem_local.survey.panel.codebook import CodebookEntry
from lifemem_local.survey.readers.columns import Column, ColumnMetadata, get_index_dtype

_NUMERAL = re.compile(r"[+\-−]?[0-9][0-9.,' ’]*")
_ACCOUNTING_NEGATIVE = re.compile(r"\(([0-9][0-9.,]*)\)|([0-9][0-9.,]*)-")
_SCIENTIFIC = re.compile(r"[+-]?[0-9](?:[.,][0-9]+)?[eE][+-][0-9]{2}")
_CODE_LIST = re.compile(r"[1-9][0-9]{0,2}(?:[, ][1-9][0-9]{0,2})+")
_OPTION_CODE = re.compile(r"[0-9]{1,2}|([6-9])\1\1|99[5-8]")  # 888 and the like mean "other".
_NUMBER_FORMATS = {  # By decimal mark.
    decimal: re.compile(
        rf"[+\-−]?(?:[0-9]+|[1-9][0-9]{{0,2}}(?:[{thousands}' ’][0-9]{{3}})+)(?:[{decimal}][0-9]+)?"
    )
    for decimal, thousands in [(".", ","), (",", ".")]
}
_MISSING_TAG = re.compile(r"\.[a-z_]")
_NO_METADATA = ColumnMetadata()


def normalize_numbers(
    column: Column, separator: str | None, decimal: str | None, context: str
) -> Column:
    """Rewrite "1.234,5", "1 234.5", "1.2E+03" and "(1)" as plain numbers.

    Raises `UserError` if both decimal marks fit the column, they disagree, and `decimal` is None.
    """
    values = column.values
    if column.spellings:
        values = [column.spellings.get(index, value) for index, value in enumerate(values)]
    text = "\n".join(values) + "\n"
    if any(marker in text for marker in (")\n", "-\n", "E+", "E-", "e+", "e-")):
        values = _expand_notation(values)
        column = Column(list(map(normalize_cell, values)), column.index)
    # A point can separate thousands only with a decimal comma, which semicolons suggest.
    marks = re.compile("[,' ’−.]" if separator == ";" or decimal == "," else "[,' ’−]")
    if not marks.search(text):
        return column
    numerals = list(filter(_NUMERAL.fullmatch, values))
    formatted = list(filter(marks.search, numerals))
    candidates = [
        mark for mark, regex in _NUMBER_FORMATS.items() if all(map(regex.fullmatch, numerals))
    ]
    has_decimal_comma = decimal == "," or (decimal is None and separator == ";")
    if (
        not formatted
        or not candidates
        or _is_multiselect(formatted, set(numerals), has_decimal_comma)
    ):
        return column
    for value in formatted if len(candidates) == 2 and decimal is None else ():
        with_point, with_comma = _convert_numeral(value, "."), _convert_numeral(value, ",")
        if with_point != with_comma:
            raise UserError(
                f'{context}: "{value}" could be {with_point} or {with_comma}. Set data.decimal to'
                ' "." or ",": the mark that this file puts before decimals.'
            )
    decimal = decimal if decimal in candidates else candidates[0]
    converted = {value: _convert_numeral(value, decimal) for value in numerals}
    return Column(list(map(converted.get, values, column.values, strict=True)), column.index)


def _is_multiselect(values: list[str], numerals: set[str], has_decimal_comma: bool) -> bool:
    """Whether all `values` are lists of codes, such as "1,2" (Qualtrics) or "1 888" (ODK)."""
    for value in values:
        if not _CODE_LIST.fullmatch(value) or (has_decimal_comma and "," in value):
            return False
        codes = re.split("[, ]", value)
        if len(set(codes)) == len(codes) and numerals.issuperset(codes):
            continue
        is_ascending = all(int(left) < int(right) for left, right in pairwise(codes))
        if not is_ascending or not all(map(_OPTION_CODE.fullmatch, codes)):
            return False
        if len(codes[-1]) == 3 and not any(len(numeral) == 1 for numeral in numerals):
            return False  # "1 999" among prices.
    return True


def _expand_notation(values: list[str]) -> list[str]:
    """Expand exponents, and read "(1)" and "1-" as -1 if the column has other numbers."""
    has_numerals, expanded = any(map(_NUMERAL.fullmatch, values)), []
    for value in values:
        if _SCIENTIFIC.fullmatch(value):
            value = normalize_cell(parse_number(value.replace(",", ".")))
        elif has_numerals and (match := _ACCOUNTING_NEGATIVE.fullmatch(value)):
            value = f"-{match[1] or match[2]}"
        expanded.append(value)
    return expanded


def _convert_numeral(numeral: str, decimal: str | None) -> str:
    digits = re.sub(rf"[^0-9\-{decimal}]", "", numeral.replace("−", "-"))
    return normalize_cell(digits.replace(",", "."))


class CodeHarmonizer:
    """Builds one list of answer codes for a variable, from its columns in wave order.

    An answer that is recoded between waves keeps its earliest code. A `key` is the result of
    `get_comparison_key`.
    """

    def __init__(self, entry: CodebookEntry, missing: Collection[str]) -> None:
        self.entry = entry
        self.codes: list[str] = []  # Observed in the data, or only declared.
        self.labels: dict[str, str] = {}  # The files' value labels, by code.
        self.missing_codes: list[str] = []  # Labelled codes that are missing values.
        self.label = ""
        self.is_ordered = False
        self._missing_keys = set(map(get_comparison_key, filter(None, (*missing, *entry.missing))))
        self._index_by_key: dict[str, int] = {}
        self._first_code_by_label: dict[str, str] = {}
        # The codebook's codes, by the key of the code and by the key of its label.
        self._declared = {
            get_comparison_key(text): code for code, text in entry.values.items() if text
        }
        self._declared |= {get_comparison_key(code): code for code in entry.values}
        for code in entry.values:
            self._add_code(code)

    def detect_missing_markers(self, columns: Collection[list[str]]) -> None:
        """Treat "NA" and similar markers as missing if every other answer is a number."""
        markers = {marker for values in columns for marker in NO_NUMBER.intersection(values)}
        if not markers:
            return
        other_values = set().union(*columns) - markers - {""}
        texts = {value for value in other_values if parse_number(value) is None}
        if other_values > texts and all(map(self._is_missing, texts)):
            self._missing_keys |= set(map(get_comparison_key, markers)) - self._declared.keys()

    def encode_values(self, values: list[str], metadata: ColumnMetadata, wave: str | None) -> Ints:
        """Return an index into `codes`, or NO_ANSWER, for each of a column's distinct `values`."""
        self.label = self.label or metadata.label
        self.is_ordered |= metadata.is_ordered
        labelled_indices = self._add_labels(metadata, wave)
        lookup = list(map(self._add_numbers(values, labelled_indices, metadata).get, values))
        for index in [index for index, code_index in enumerate(lookup) if code_index is None]:
            value = values[index]
            if (key := get_comparison_key(value)) in labelled_indices:
                lookup[index] = labelled_indices[key]
            elif not value or self._is_missing(value, metadata):
                lookup[index] = NO_ANSWER
            else:
                lookup[index] = self._add_code(value)
        return np.array(lookup, dtype=get_index_dtype(len(self.codes)))

    def _add_numbers(
        self, values: list[str], labelled_keys: Collection[str], metadata: ColumnMetadata
    ) -> dict[str, int]:
        """Add new unlabelled numbers in bulk, a fast path for continuous variables."""
        special_keys = {*labelled_keys, *self._missing_keys, *self._declared}
        numbers = filter(PLAIN_NUMBER.fullmatch, values)
        new_numbers = filterfalse(self._index_by_key.__contains__, numbers)
        codes = list(dict.fromkeys(filterfalse(special_keys.__contains__, new_numbers)))
        if metadata.missing_ranges:
            codes = [code for code in codes if not self._is_missing(code, metadata)]
        indices = dict(zip(codes, count(len(self.codes))))
        self._index_by_key |= indices
        self.codes += codes
        return indices

    def _add_labels(self, metadata: ColumnMetadata, wave: str | None) -> dict[str, int]:
        """Match a column's labelled codes to earlier ones by label. Return their indices by key."""
        labels = strip_code_prefixes(dict(metadata.labels))
        label_counts = Counter(label.casefold() for label in labels.values())
        indices = {}
        for code, label in labels.items():
            key, folded_label = get_comparison_key(code), label.casefold()
            if self._is_missing(code, metadata, label):
                indices[key] = NO_ANSWER
                self.missing_codes.append(code)
                continue
            is_distinctive = label_counts[folded_label] == 1 and not is_placeholder(code, label)
            previous_label = self.labels.get(code, "").casefold()
            if is_distinctive:
                if self._first_code_by_label.get(previous_label) == code:
                    # A relabelled code is a new answer. It is the same answer only if the codebook
                    # declares it, and its previous label has not moved to another code.
                    wave_code = f"{code}@{wave}"
                    is_same = key in self._declared and previous_label not in label_counts
                    if not is_same or get_comparison_key(wave_code) in self._declared:
                        code = wave_code
                code = self._first_code_by_label.setdefault(folded_label, code)
            indices[key] = self._add_code(code)
            if indices[key] != NO_ANSWER and (is_distinctive or not previous_label):
                self.labels.setdefault(self.codes[indices[key]], label)
        return indices

    def _is_missing(
        self, code: str, metadata: ColumnMetadata = _NO_METADATA, label: str = ""
    ) -> bool:
        key = get_comparison_key(code)
        if key in self._missing_keys:
            return True
        if parse_number(label) is None and get_comparison_key(label) in self._missing_keys:
            return True
        if key in self._declared:  # A later wave can reuse a declared code for "Refused".
            declared_label = self.entry.values[self._declared[key]]
            is_reused = code in self.labels and bool(label) and is_non_answer(label, as_label=True)
            return is_reused and not is_non_answer(declared_label, as_label=True)
        number = parse_number(code)
        for low, high in metadata.missing_ranges:
            if isinstance(low, str):
                if code == low.strip():
                    return True
            elif number is not None and low <= number <= high:
                return True
        if number is None:
            is_tag = metadata.has_missing_tags and _MISSING_TAG.fullmatch(code)
            if code == "." or is_tag or is_non_answer(code, as_label=False):
                return True
        return bool(label) and is_non_answer(label, as_label=label != code)

    def _add_code(self, code: str) -> int:
        """Return the index of `code` in `codes`, appending it if it is new, or NO_ANSWER."""
        code = self._declared.get(get_comparison_key(code), code)
        if (key := get_comparison_key(code)) in self._missing_keys:
            return NO_ANSWER
        index = self._index_by_key.setdefault(key, len(self.codes))
        if index == len(self.codes):
            self.codes.append(code)
        elif code != self.codes[index] and self.codes[index] not in self.labels:
            # The chosen spelling must not depend on row order.
            self.codes[index] = min(code, self.codes[index], key=_rank_spelling)
        return index


def is_placeholder(code: str, label: str) -> bool:
    """Whether `label` is uninformative: punctuation, or the numeric `code` itself."""
    if label == code:
        return parse_number(code) is not None
    return not re.search(r"\w", label)


def _rank_spelling(code: str) -> tuple[bool, int, bool, bool, str]:
    """Return a sort key that prefers ASCII, then short, then mixed-case spellings."""
    return not code.isascii(), len(code), code.isupper(), code.islower(), code
