"""Builds English clauses, and converts text between the first and second person."""

import re

PLACEHOLDER = "\0"  # Marks verbatim text, which is exempt from pronoun conversion.
Sentence = tuple[str, ...]  # A template, then the text for each PLACEHOLDER in it.

LEADING_PHRASE = (
    r"(?P<lead>(?:(?:in|during|since|over|on|at|within|overall|generally|excluding|apart from"
    r"|thinking|compared|all in all|all things|taken)\b[^,?]*, ){0,2})"
)
AUXILIARY = r"(?P<aux>do|did|have|had|are|were|can|could|would|will)"
# A negation, a second clause or a choice would make "not" ambiguous.
COMPLEX_CLAUSE = re.compile(
    r"\b(?:not|never|no|nor|neither)\b(?! (?:belong|prescribed))|n't|^(?:and|or)\b|[;:]"
    r"|\b(?:or|and|but),? (?:do|does|did|have|has|had|are|is|were|was|can|could|would|will|you)\b",
    re.I,
)
# The item of a grid question, as Google Forms and LimeSurvey export it: "Do you own one? [Boat]".
GRID_ITEM = re.compile(r"(?<=\?)(?: (?:Please|By|Where) [^?:\[]*)? \[([^\]]{0,300})\]$")
_IRREGULAR_VERBS = (
    "become:became begin:began buy:bought do:did drink:drank drive:drove eat:ate feel:felt"
    " find:found get:got give:gave go:went have:had leave:left lose:lost make:made meet:met"
    " pay:paid read:read see:saw sell:sold sleep:slept spend:spent steal:stole take:took"
    " think:thought try:tried study:studied stop:stopped skip:skipped apply:applied"
)
_REGULAR_VERBS = (
    "attend change complete earn exercise finish live look miss move own play pray receive save"
    " smoke start talk use visit volunteer vote walk watch work"
)
PAST_TENSE = {verb: verb.removesuffix("e") + "ed" for verb in _REGULAR_VERBS.split()}
PAST_TENSE |= dict(pair.split(":") for pair in _IRREGULAR_VERBS.split())
ADVERBS = r"(?:(?:usually|typically|normally|currently|personally|actually|also|first|last) )?"
_FIRST_VERB = re.compile(rf"({ADVERBS})({'|'.join(PAST_TENSE)})\b(.*)")
_COORDINATED_VERB = re.compile(
    r"^,? (?:or|and)\b|^[,/]|(?:\bor|\band|,) (?:" + "|".join(PAST_TENSE) + r")\b"
)


def build_clause(prefix: str, auxiliary: str, adverb: str, predicate: str) -> Sentence:
    """Convert `auxiliary` "did" and `predicate` "go to church" to "You went to church"."""
    verbs = {"do": [adverb], "did": [adverb, auxiliary]}.get(auxiliary, [auxiliary, adverb])
    match = _FIRST_VERB.fullmatch(predicate) if auxiliary == "did" else None
    if match and not _COORDINATED_VERB.search(match[3]):
        verbs, predicate = [adverb], match[1] + PAST_TENSE[match[2]] + match[3]
    return (capitalize_first(" ".join(filter(None, [f"{prefix}you", *verbs, predicate])) + "."),)


_TOKEN = re.compile(r"\"[^\"]*\"|“[^”]*”|\w+(?:['’]\w+)?|[^\w\s]")
_FIRST_PERSON_FORMS = {
    "your": "my",
    "yours": "mine",
    "yourself": "myself",
    "you're": "I'm",
    "you've": "I've",
    "you'd": "I'd",
    "you'll": "I'll",
}
_SECOND_PERSON_FORMS = {first.casefold(): second for second, first in _FIRST_PERSON_FORMS.items()}
_SECOND_PERSON_FORMS |= {"i": "you", "me": "you"}
_FIRST_PERSON_VERBS = {"are": "am", "were": "was", "aren't": "am not", "weren't": "wasn't"}
_SECOND_PERSON_VERBS = {"am": "are", "was": "were", "wasn't": "weren't"}
_CLAUSE_OPENER = re.compile(
    r"that|but|when|whenever|if|because|where|what|how|which|who|whom|why|while|so|as|whether"
    r"|unless|although|though|then|now|once|think|feel|believe|say|said|wish|hope|[^\w\"“]?"
)
_VERB = re.compile(
    r"(?:are|were|have|had|do|did|would|could|should|might|must|need)(?:n't)?|will|won't|can"
    r"|can't|cannot|may|\w+[^e]ed|usually|ever|never|often|always|currently|last|just|still|live"
    r"|work|want|like|think|feel|felt|know|knew|go|went|get|got|lost|left|took|made|met|drank|use"
    r"|spend|spent|became|bought|sold|quit|won|found|gave|began|grew|saw|came|fell|broke"
)
# After these, "you" is an object whatever follows: "it made you feel", "near you are".
_TAKES_OBJECT = re.compile(
    r"to|for|with|of|at|on|about|from|by|near|around|ma[dk]es?|making|lets?|help(?:s|ed)?|left"
)
_MEDIAL_ADVERB = re.compile(r"\w+ly|also|still|now|never|always|often|just|too|sometimes|really")
# Nouns that take a Roman numeral, as in "Type I diabetes".
_NUMBERED_NOUN = re.compile(
    r"type|stage|phase|class|grade|level|tier|part|title|schedule|division|category|chapter|volume"
    r"|section|bipolar|algebra|calculus"
)


def convert_to_first_person(text: str) -> str:
    """Convert "You lost your job" to "I lost my job". Quoted text is unchanged."""
    tokens = list(_TOKEN.finditer(text))
    words = ["", *(_normalize_token(token[0]) for token in tokens), ""]
    replacements = {}
    is_speaker_subject = False  # Whether the clause's subject is "I".
    for index, word in enumerate(words[1:-1]):
        previous, following = words[index], words[index + 2]
        if word == "you":
            starts_clause = _CLAUSE_OPENER.fullmatch(previous) or (
                previous == "and" and following not in ("", ".")
            )
            precedes_verb = _VERB.fullmatch(following) and not _TAKES_OBJECT.fullmatch(previous)
            is_subject = bool(starts_clause or precedes_verb) and following not in (
                "",
                ".",
                "?",
                "!",
            )
            replacements[index] = "I" if is_subject else "me"
            is_speaker_subject |= is_subject and following not in ("and", "or") and previous != "or"
        elif word in _FIRST_PERSON_FORMS:
            replacements[index] = _FIRST_PERSON_FORMS[word]
        elif (
            word in _FIRST_PERSON_VERBS
            and is_speaker_subject
            and _is_verb_of(words[: index + 1][-3:], "you")
        ):
            replacements[index] = _FIRST_PERSON_VERBS[word]
        elif word in ".?!;":
            is_speaker_subject = False
    return _replace_tokens(text, tokens, replacements)


def convert_to_second_person(text: str) -> str:
    """Convert "I lost my job" to "You lost your job". Quoted text is unchanged."""
    tokens = list(_TOKEN.finditer(text))
    words, replacements = [_normalize_token(token[0]) for token in tokens], {}
    for index, word in enumerate(words):
        if word in _SECOND_PERSON_VERBS and _is_verb_of(words[max(0, index - 3) : index], "i"):
            replacements[index] = _SECOND_PERSON_VERBS[word]
        elif word in _SECOND_PERSON_FORMS and word != "mine":  # "mine" is also a noun.
            if _is_pronoun(text, tokens[index]):
                replacements[index] = _SECOND_PERSON_FORMS[word]
            else:
                words[index] = ""
    return _replace_tokens(text, tokens, replacements)


def is_first_person(text: str) -> bool:
    return bool(re.match(r"(?:I|My)\b", text))


def capitalize_first(text: str) -> str:
    return text[:1].upper() + text[1:]


def _is_pronoun(text: str, token: re.Match[str]) -> bool:
    """False for a numeral or an abbreviation: "Type I", "I-95", "I.T.", "ME"."""
    word, prefix, suffix = token[0], text[: token.start()], text[token.end() :]
    if word in ("ME", "MY"):
        return text.isupper()
    if word.casefold() != "i":
        return True
    if re.match(r"-\w|\.[A-Z]\b(?!['’ ])|/[A-Z]", suffix) or re.search(
        r"(?:\b[A-Z]\.|\w-|World War )$", prefix
    ):
        return False
    previous, following = re.search(r"(\w+) $", prefix), re.match(r" (\w+(?:['’]t)?)", suffix)
    if not previous:
        return True
    is_capitalised = previous[1].istitle() and previous.start() > 0
    if not _NUMBERED_NOUN.fullmatch(previous[1].casefold()):
        return not is_capitalised or bool(suffix.strip(" .!?"))  # "Elizabeth I."
    if is_capitalised or not following:
        return False
    verb = _normalize_token(following[1])
    if verb in _SECOND_PERSON_VERBS or _VERB.fullmatch(verb) or _MEDIAL_ADVERB.fullmatch(verb):
        return True
    # "In class I sat at the back" and "the part I play" have a pronoun, whatever the verb.
    return bool(re.search(r"\b(?:in|the|this|that|every|\d+th) \w+ $", prefix, re.I))


def _normalize_token(token: str) -> str:
    return token.casefold().replace("’", "'")


def _is_verb_of(preceding_words: list[str], subject: str) -> bool:
    """Whether `subject` is the subject of the verb after `preceding_words`."""
    if preceding_words and _MEDIAL_ADVERB.fullmatch(preceding_words[-1]):
        preceding_words = preceding_words[:-1]
    if preceding_words[-1:] == [subject]:
        return not (len(preceding_words) > 1 and _TAKES_OBJECT.fullmatch(preceding_words[-2]))
    return preceding_words[-1:] in (["and"], ["but"])


def _replace_tokens(text: str, tokens: list[re.Match[str]], replacements: dict[int, str]) -> str:
    pieces, offset = [], 0
    for index, word in sorted(replacements.items()):
        token = tokens[index]
        starts_sentence = index == 0 or tokens[index - 1][0] in ".?!"
        pieces += [
            text[offset : token.start()],
            capitalize_first(word) if starts_sentence else word,
        ]
        offset = token.end()
    return "".join(pieces) + text[offset:]
