"""Converts questions and their options to short first-person claims for an entailment model.

Event statements quote a question that no template fits. An entailment model misreads quotations,
so these rules always produce a plain sentence, even an ungrammatical one.
"""

import re
from dataclasses import dataclass
from functools import lru_cache

import numpy as np

from lifemem_local.core.types import Floats, Ints, Option, Question
from lifemem_local.text.grammar import capitalize_first, convert_to_first_person
from lifemem_local.text.statements import (
    build_custom_event,
    format_first_person_statement,
    format_question,
)

NO_CLAIM = -1
MAX_QUESTION_WORDS = 32  # Longer wording is replaced by the variable's label.
NEUTRAL_RADIUS = 0.4  # Unlabelled scale points this close to the middle take neither side.
NEGATION = re.compile(r"\b(?:not|never|cannot)\b|n['’]t\b")

_AUXILIARY = r"am|is|are|was|were|do|does|did|have|has|had|can|could|should|would|will|must"
_INVERTED = re.compile(
    rf"(?P<lead>(?:[^,?]+, )*?)(?P<auxiliary>{_AUXILIARY})(?:n['’]t)? (?P<clause>.+)", re.I
)
_NOUN = r"(?:(?:your|the|an?|most|this) )?+\S+"
# Without a parser, a subject is a pronoun or the words before a typical start of a predicate.
_SUBJECT = re.compile(
    r"(?:you|it|there|we|they|he|she)\b"
    rf"|{_NOUN}(?: \S+){{0,5}}?(?= (?:be|been|too|very|ever|above|below|over|under)\b)",
    re.I,
)
_COPULA_SUBJECT = re.compile(
    rf"{_NOUN}(?: \S+){{0,4}}?(?= (?:an?|the|more|less|in|\w+ly|\S+ (?:to|for|about|than|an?))\b"
    r"| \w+ing \w+er\b| \S+$)",
    re.I,
)
_OPINION_FRAME = re.compile(
    r"^.*\b(?:(?:do|would) you (?:\w+ly )?(?:say|think|believe|feel|agree[a-z, ]*?)"
    r"|is it true|whether(?: or not)? you think)"
    rf"(?: that |,? (?=(?:you|your|it|there|we|the|most)\b.* (?:{_AUXILIARY})\b))",
    re.I,
)
_AGREEMENT_STEM = re.compile(r"^.*\b(?:agree|true|accurate)\b.*?[:?….]+ (?=\S)", re.I)
_SENTENCE_END = re.compile(r"(?<=[a-z]{2}[.?]) (?=[A-Z])")
_OBJECT_QUESTION = re.compile(
    rf"(?:who|what|which)(?: [\w-]+){{0,4}}? (?P<auxiliary>{_AUXILIARY}) (?P<clause>you .+)\?", re.I
)
_GAP_AT_END = re.compile(r"^you(?: \w+ly)? \w+$| (?:for|to|in|with|as|at|from|yourself)$")
# A label such as "THINK OF SELF AS LIBERAL" omits its subject.
_LABEL_VERB = re.compile(
    r"(?:voted?|think|feel|believe|favou?r|attend|(?:have|had)(?! you)) [^?.:]+", re.I
)
_STANCE = re.compile(r"\b(?:approve|favou?r|support) or (?:disapprove|oppose)\b", re.I)
_NEGATIVE_OPTION = re.compile(r"no$|no,|false$|.*\b(?:disagree|inaccurate|false)\b")
_POSITIVE_OPTION = re.compile(r"yes\b|true$|.*\b(?:agree|accurate|true)\b")
_NEUTRAL_OPTION = re.compile(r"\b(?:neither|nor|not)\b")

# Groups of words for one other person. A claim about them says nothing about the respondent.
_RELATIONS = (
    "spouse|husband|wife|partner|boyfriend|girlfriend",
    "mother|mom|mum|parent",
    "father|dad|parent",
    "brother|sibling",
    "sister|sibling",
    "son|daughter|child|children|kid|baby",
    "friend|peer|colleague|coworker|co-worker|neighbou?r|boss|roommate",
    "grand(?:mother|father|parent|child)|aunt|uncle|cousin",
)


@dataclass(frozen=True, eq=False)
class Claims:
    """The distinct claims that the options of one question make."""

    texts: tuple[str, ...]
    indices: Ints  # For each option, an index into `texts`, or NO_CLAIM for a neutral option.
    positions: Floats  # For each option, from -1 to 1 on an ordered scale, else 0.
    is_polar: bool = False  # `texts` is one claim and its negation.

    @property
    def is_ordered(self) -> bool:
        return bool(self.positions.any())


@lru_cache(maxsize=1 << 14)
def build_claims(question: Question) -> Claims:
    labels = [_normalize_text(option.label) for option in question.options]
    is_ordered = question.kind != "nominal"
    positions = np.linspace(-1, 1, len(labels)) * is_ordered
    # An unlabelled scale point borrows the label of the nearest labelled point.
    named = np.flatnonzero([not label.isdigit() for label in labels])
    sources = np.arange(len(labels))
    if is_ordered and len(labels) > 2 and {0, len(labels) - 1} <= set(named):
        sources = named[np.abs(sources[:, None] - named).argmin(axis=1)]
    is_neutral = (sources != np.arange(len(labels))) & (np.abs(positions) < NEUTRAL_RADIUS)

    signs = np.array([_get_polarity(labels[source]) for source in sources]) * ~is_neutral
    if len(labels) == 2 and _INVERTED.match(_select_wording(question)):
        # "Legal" and "Not legal" answer "Should it be legal?" as "Yes" and "No" do.
        stripped = {re.sub(r"\bnot ", "", label.lower()) for label in labels}
        if len(stripped) == 1 and stripped.pop().split()[-1] in question.text.lower():
            signs = np.array([-1 if NEGATION.search(label.lower()) else 1 for label in labels])
    has_own_wording = any(option.first_person_text for option in question.options)
    if {1, -1} <= set(signs) and not has_own_wording:
        indices = np.select([signs > 0, signs < 0], [0, 1], NO_CLAIM)
        return Claims(_format_polar_claims(question), indices, positions, is_polar=True)
    used, indices = np.unique(sources, return_inverse=True)
    texts = tuple(format_claim(question, question.options[source]) for source in used)
    return Claims(texts, np.where(is_neutral, NO_CLAIM, indices), positions)


def format_claim(question: Question, option: Option) -> str:
    """The claim that choosing `option` makes."""
    if option.first_person_text:
        return option.first_person_text
    wording, answer = _select_wording(question), _normalize_text(option.label)
    topic = _normalize_text(question.label)
    templated = format_first_person_statement(
        Question("", topic, wording, question.kind, ()), Option(answer, answer)
    )
    if '"' not in templated:
        return templated
    if question.kind != "numeric":
        # A premise that lists the other options would be read as asserting them too.
        labels = [_normalize_text(item.label) for item in question.options]
        if listing := _find_listing(wording, labels):
            claim = _declare(wording.replace(listing, answer.lower()))[0]
            is_on_topic = _extract_stems(topic) & _extract_stems(claim)
            return claim if is_on_topic else f"{_convert_voice(topic)}: {claim}"
        if " or " in wording and _extract_stems(" ".join(labels)) & _extract_stems(wording):
            wording = topic
        if match := _OBJECT_QUESTION.fullmatch(wording):
            # The answer fills the gap: "Who did you vote for?" gives "I did vote for Obama."
            clause, count = re.subn(r"\bto do\b", lambda _: f"to {answer.lower()}", match["clause"])
            if count or _GAP_AT_END.search(clause):
                return _declare(f"{match['auxiliary']} {clause}{'' if count else f' {answer}'}")[0]
    separator = " " if wording.endswith("?") else ": "
    return f"{_convert_voice(wording.rstrip('.:'))}{separator}{answer}."


def format_text_claim(text: str) -> str:
    """The claim that a custom event or a sentence of a custom profile makes."""
    claim = build_custom_event(text, 0).first_person_text
    has_subject = re.search(r"\b(?:I|[Mm]y|me)\b", claim) or is_about_another_person(claim, "")
    return claim if has_subject else f"About me: {claim}"


def is_about_another_person(first: str, second: str) -> bool:
    """Whether either claim has a relative or friend as its subject that the other never names."""

    def has_unshared_subject(claim: str, other: str) -> bool:
        opening = r"(?:(?!i\b)[\w']+,? ){0,5}?my (?:\w+ )?|(?:an? |the )?(?!child|kid)"
        subjects = [
            words for words in _RELATIONS if re.match(rf"(?:{opening})(?:{words})s?\b", claim, re.I)
        ]
        named = "|".join(subjects).replace("spouse", "spouse|married|single|marital")
        return bool(subjects) and not re.search(rf"\b(?:{named})s?\b", other, re.I)

    return has_unshared_subject(first, second) or has_unshared_subject(second, first)


def _normalize_text(text: str) -> str:
    """Undo label conventions: upper case, "R" for the respondent, "not strong" as a degree."""
    text = text.lower() if text.isupper() else text
    text = re.sub(r"\bnot (?:very )?str(?:ong)? (?=\w)", "moderate ", text, flags=re.I)
    text = re.sub(r"^(\w+) of respondent$", r"your \1", text, flags=re.I)
    text = re.sub(r"(?<![\w'’&-])(?:r'?s|respondent'?s)\b", "your", text, flags=re.I)
    return re.sub(r"(?<![\w'’&-])(?:r|[Rr]espondent)(?![\w&-])", "you", text)


def _select_wording(question: Question) -> str:
    text = question.text if question.text == question.label else format_question(question)
    text = re.sub(r" \([^()]*\)| NOTE:.*| ?-- ?that is,.*?(?:--|(?=\?))", "", text)
    text = text.removesuffix(": which answer is yours?")
    is_too_long = len(text.split()) > MAX_QUESTION_WORDS and question.label != question.text
    if is_too_long or ("?" not in text and 2 * len(text) < len(question.label)):
        text = question.label
    text = _normalize_text(text)
    return f"you {text[0].lower()}{text[1:]}" if _LABEL_VERB.fullmatch(text) else text


def _find_listing(wording: str, labels: list[str]) -> str | None:
    """Return the part of `wording` that lists the options, such as "good, fair or poor"."""
    if match := _STANCE.search(wording):
        return match[0]
    label = "|".join(map(re.escape, sorted(labels, key=len, reverse=True)))
    match = re.search(rf"\b(?:{label})\b(?:,? (?:or )?(?:an? )?(?:{label})\b)+", wording, re.I)
    if not match or not re.search(r"\?|^you ", wording):
        return None
    is_complete = not re.search(rf"\b(?:{label})\b|, or ", wording.replace(match[0], ""), re.I)
    return match[0] if is_complete else None


def _get_polarity(label: str) -> int:
    label = label.lower().rstrip(".")
    if _NEUTRAL_OPTION.search(label) and not label.startswith("no,"):
        return 0
    return -1 if _NEGATIVE_OPTION.match(label) else int(bool(_POSITIVE_OPTION.match(label)))


def _extract_stems(text: str) -> set[str]:
    return {word[:5] for word in re.findall(r"[a-z]{4,}", text.lower())}


def _convert_voice(text: str) -> str:
    text = convert_to_first_person(" ".join(text.split()))
    text = re.sub(rf"\b({_AUXILIARY}) me\b", r"\1 I", text, flags=re.I)
    return capitalize_first(re.sub(r"\b[Aa]re I\b", "am I", text))


def _format_polar_claims(question: Question) -> tuple[str, str]:
    wording, stem_count = _AGREEMENT_STEM.subn("", _select_wording(question))
    wording = (_SENTENCE_END.split(wording)[0] if stem_count else wording).strip('"“”')
    if re.search(r"[?.]$|^(?:I|My) |\byou\b", wording) or len(wording.split()) > 6:
        return _declare(wording)
    return f"{_convert_voice(wording)}: yes.", f"{_convert_voice(wording)}: no."


def _declare(wording: str) -> tuple[str, str]:
    """Turns a yes/no question or a statement into a first-person claim and its negation."""
    *context, sentence = _SENTENCE_END.split(wording)
    is_fragment = len(sentence.split()) < 4 or (context and context[-1].endswith("?"))
    if context and is_fragment and not _INVERTED.match(sentence):
        sentence = f"{context[-1].rstrip('.?')}: {sentence}"  # The item of a grid, after its stem.
    sentence = _OPINION_FRAME.sub("", sentence.rstrip("?. ")).removesuffix(" or not")
    if match := _INVERTED.fullmatch(sentence):
        affirmative, negative = _uninvert(
            match["lead"], match["auxiliary"].lower(), match["clause"]
        )
    else:
        affirmative = sentence
        negative = re.sub(r"\b(am|is|are|was|were|should|can)\b", r"\1 not", sentence, count=1)
    if match := NEGATION.search(affirmative):  # Entailment models misread a double negation.
        negative = NEGATION.sub("can" if match[0] == "cannot" else "", affirmative, count=1)
    elif negative == affirmative:
        negative = f"it is not true that {affirmative}"
    return _convert_voice(f"{affirmative}."), _convert_voice(f"{negative}.")


def _uninvert(lead: str, auxiliary: str, clause: str) -> tuple[str, str]:
    """Moves `auxiliary` behind the subject of `clause`, without and with a negation."""
    is_copula = auxiliary in ("is", "are", "was", "were")
    subject = _SUBJECT.match(clause) or (is_copula and _COPULA_SUBJECT.match(clause))
    subject = subject or re.match(_NOUN, clause, re.I)
    assert subject
    predicate, ever_count = re.subn(r"^( \w+ly)? ever\b", "", clause[subject.end() :])
    opening, positive = lead + subject[0], re.sub(r" any\b(?! reason)", " some", predicate)
    if auxiliary not in ("do", "does"):
        negation = "never" if ever_count else "not"
        return f"{opening} {auxiliary}{positive}", f"{opening} {auxiliary} {negation}{predicate}"
    if subject[0].lower() != "you":
        return lead + clause, lead + clause
    if ever_count:
        return f"{opening} sometimes{positive}", f"{opening} never{predicate}"
    return opening + positive, f"{opening} do not{predicate}"
