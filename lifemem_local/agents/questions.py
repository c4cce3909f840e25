"""Validates the text that users enter, and prepares their questions and events for a method."""

from collections.abc import Iterable, Sequence
from dataclasses import replace

from lifemem_local.core.errors import UserError
from lifemem_local.core.hashing import compute_cache_key
from lifemem_local.core.types import MAX_OPTIONS, CustomEvent, Option, Question
from lifemem_local.masking import MaskedPanel
from lifemem_local.methods.base import Method
from lifemem_local.methods.registry import PERSONAL_ADAPTER_METHOD, RECOMMENDED_METHOD
from lifemem_local.survey.panel.questions import fill_scale_gaps
from lifemem_local.text.statements import format_question

MAX_TEXT_LENGTH = 2000  # Characters. Several such texts must fit in one prompt.


def validate_text(text: str, field_name: str) -> str:
    """Return `text` with its whitespace collapsed. `field_name` names it in error messages."""
    text = " ".join(text.split())
    if not text:
        raise UserError(f"The {field_name} is empty. Give it some text.")
    if len(text) > MAX_TEXT_LENGTH:
        raise UserError(
            f'The {field_name} that starts "{text[:40]}" has {len(text):,} characters, and the '
            f"limit is {MAX_TEXT_LENGTH:,}. Shorten it."
        )
    if any("\ud800" <= character <= "\udfff" for character in text):
        raise UserError(f"The {field_name} has bytes that are not UTF-8 text. Type it again.")
    return text


def build_question(text: str, option_labels: Sequence[str], ordered: bool) -> Question:
    text = validate_text(text, "question")
    labels = [validate_text(label, "option") for label in option_labels]
    if len(labels) == 1 or len(labels) > MAX_OPTIONS:
        raise UserError(f"Give 2 to {MAX_OPTIONS} options, or none for a reply in free text.")
    if len({label.casefold() for label in labels}) < len(labels):
        raise UserError("Two options are the same. Give each once.")
    if ordered and not labels:
        raise UserError("--ordered describes the options, and there are none. Add --option.")
    options = tuple(Option(str(code), label) for code, label in enumerate(labels, start=1))
    kind, _ = fill_scale_gaps({option.code: option.label for option in options}, None)
    return Question("typed", text, text, "ordinal" if ordered else kind, options)


def resolve_question(question: Question, masked_panel: MaskedPanel) -> Question:
    """Return the target with the same wording and options, or else `question` named by its hash.

    Methods identify a target by its name, so no other question may have that name.
    """
    labels = [option.label.casefold() for option in question.options]
    for name in masked_panel.panel.targets:
        target = masked_panel.panel.questions[name]
        option_by_label = {option.label.casefold(): option for option in target.options}
        wordings = {target.text.casefold(), format_question(target).casefold()}
        if question.text.casefold() in wordings and sorted(labels) == sorted(option_by_label):
            return replace(target, options=tuple(option_by_label[label] for label in labels))
    return replace(question, name=f"new {compute_cache_key(question.text, labels)[:8]}")


def add_hypothetical_events(
    masked_panel: MaskedPanel, respondents: Iterable[str], texts: Sequence[str], method: Method
) -> MaskedPanel:
    """Give each of `respondents` the events `texts` in the last wave, without storing them."""
    if texts and not method.uses_events:
        raise UserError(
            f"{method.name} reads none of a person's events, so --event could not change its "
            f"answer. Use a method with memory, such as {PERSONAL_ADAPTER_METHOD.name} or "
            f"{RECOMMENDED_METHOD.name}."
        )
    events = [
        CustomEvent(respondent, masked_panel.panel.waves[-1], text, is_hypothetical=True)
        for respondent in respondents
        for text in texts
    ]
    return masked_panel.with_custom_events([*masked_panel.panel.custom_events, *events])
