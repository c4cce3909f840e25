"""The immutable data types that every layer shares."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Literal, Self

import numpy as np
from numpy.typing import NDArray

from lifemem_local.core.hashing import Hashes, hash_texts

Ints = NDArray[np.integer[Any]]
Floats = NDArray[np.floating[Any]]
Numbers = Floats | Ints | np.floating[Any] | np.integer[Any]  # An array, or the sum of one.
QuestionKind = Literal["nominal", "ordinal", "numeric"]

NO_ANSWER = -1
MAX_OPTIONS = 26  # One letter each.


@dataclass(frozen=True, slots=True)
class Option:
    """One possible answer. Each distinct value of a numeric question is an option."""

    code: str  # As written in the user's data.
    label: str
    number: float | None = None
    statement: str = ""  # Overrides the template's statement.
    first_person_text: str = ""

    def to_record(self) -> dict[str, Any]:
        return {
            "code": self.code,
            "label": self.label,
            "number": self.number,
            "statement": self.statement,
            "retelling": self.first_person_text,
        }


@dataclass(frozen=True)
class Question:
    name: str
    label: str  # A short topic.
    text: str  # The full wording.
    kind: QuestionKind
    options: tuple[Option, ...]
    declared: bool = True  # False where the options are just the values found in the data.

    def to_record(self) -> dict[str, Any]:
        """The form that is hashed and stored. Its keys are part of the store format."""
        return {
            "name": self.name,
            "label": self.label,
            "text": self.text,
            "kind": self.kind,
            "options": [option.to_record() for option in self.options],
            "declared": self.declared,
        }

    @classmethod
    def from_record(cls, record: Mapping[str, Any]) -> Self:
        options = tuple(
            Option(
                item["code"], item["label"], item["number"], item["statement"], item["retelling"]
            )
            for item in record["options"]
        )
        return cls(
            record["name"],
            record["label"],
            record["text"],
            record["kind"],
            options,
            record["declared"],
        )


@dataclass(frozen=True)
class Event:
    """One respondent's answer at one wave, as a statement. A custom event has no `question`."""

    wave: int
    statement: str  # In the second person.
    first_person_text: str  # In the first person.
    question: Question | None = None
    answer: int = NO_ANSWER  # An index into the question's options.


@dataclass(frozen=True)
class CustomEvent:
    """A free-text event entered by the user."""

    respondent_id: str
    wave: str
    text: str
    trained: bool = False  # Included in the training data of the respondent's adapter.
    is_hypothetical: bool = False  # Applies to one call only, and is never stored.


@dataclass(frozen=True, eq=False)
class Panel:
    """A survey as integer columns, with one row for each respondent and wave of participation.

    Rows are sorted by respondent, then wave. `row_respondent` and `row_wave` index `respondent_ids`
    and `waves`. `answers[name]` holds an option index or NO_ANSWER for each row, in the smallest
    signed dtype that fits: cast it to a wider dtype before doing arithmetic.
    """

    respondent_ids: tuple[str, ...]
    waves: tuple[str, ...]
    row_respondent: Ints
    row_wave: Ints
    questions: Mapping[str, Question]
    answers: Mapping[str, Ints]
    profile: tuple[str, ...] = ()
    events: tuple[str, ...] = ()  # Never a profile variable or a target.
    targets: tuple[str, ...] = ()
    groups: tuple[str, ...] = ()
    row_weight: Floats | None = None
    custom_events: tuple[CustomEvent, ...] = ()
    custom_profiles: Mapping[str, str] = field(default_factory=dict)  # By custom agent id.

    @cached_property
    def index_by_id(self) -> dict[str, int]:
        return {respondent_id: index for index, respondent_id in enumerate(self.respondent_ids)}

    @cached_property
    def respondent_hashes(self) -> Hashes:
        """Inputs for `hash_to_uniform`, which make a respondent's draws independent of others."""
        return hash_texts(self.respondent_ids)

    @cached_property
    def row_indices(self) -> Ints:
        """The row index of each [respondent, wave], or -1 for no participation."""
        rows = np.full((len(self.respondent_ids), len(self.waves)), -1, dtype=np.int32)
        rows[self.row_respondent, self.row_wave] = np.arange(len(self.row_respondent))
        return rows

    def get_indices(self, ids: Iterable[str]) -> Ints:
        return np.array([self.index_by_id[respondent_id] for respondent_id in ids], dtype=np.int64)

    def get_answers_by_wave(self, name: str) -> Ints:
        """Return the option indices of variable `name` as [respondent, wave]."""
        table = np.full(self.row_indices.shape, NO_ANSWER, dtype=np.int32)
        table[self.row_respondent, self.row_wave] = self.answers[name]
        return table

    def get_first_answers(self, name: str) -> Ints:
        """Return each respondent's earliest option index for variable `name`."""
        table = self.get_answers_by_wave(name)
        return table[np.arange(len(table)), (table != NO_ANSWER).argmax(axis=1)]


@dataclass(frozen=True, eq=False)
class Lora:
    """Adds `scale * b @ a` to each named weight.

    Names and row order are Hugging Face's, as in "model.layers.3.self_attn.q_proj".
    """

    a: Mapping[str, Floats]  # [rank, inputs]
    b: Mapping[str, Floats]  # [outputs, rank]
    scale: float
    answer_only: bool = False  # Active from the last prompt token on.
