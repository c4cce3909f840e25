"""Rules that convert a question and its answer to one sentence in the second person.

A rule returns None for any input whose meaning it could change. The fallback quotes the question.
"""

import re

from lifemem_local.text.grammar import (
    ADVERBS,
    AUXILIARY,
    COMPLEX_CLAUSE,
    GRID_ITEM,
    LEADING_PHRASE,
    PAST_TENSE,
    PLACEHOLDER,
    Sentence,
    build_clause,
    capitalize_first,
    convert_to_second_person,
    is_first_person,
)

_HOW_MANY = re.compile(
    rf"{LEADING_PHRASE}(?:about |approximately )?(?P<on>on )?how many (?P<unit>[a-z]+)"
    r"(?P<of> of (?!the\b)[a-z]+)?"
    r"(?: from \d+ to \d+|(?: in)? total)?"
    r"(?P<per> (?:an?|per|each) (?:day|night|week|month|year))?"
    rf"(?P<when> (?:of|in|during) the (?:past|last) [\w ]+?)? {AUXILIARY} you (?P<rest>.+)",
    re.I,
)
_AMOUNT = re.compile(
    r"(?P<amount>(?:(?:less|fewer|more) than |about |at least )?[0-9.]+"
    r"(?: to (?:less than )?[0-9.]+| or (?:more|less|fewer))?)(?P<unit> [a-z ]+)?"
)
# Verbs whose object is the thing counted, as in "How many drinks did you have?".
_COUNTING_VERBS = (
    "have|own|smoke|drink|eat|spend|work|sleep|get|take|earn|receive|read|miss|complete"
)
_COUNTING_PAST_VERBS = "|".join(PAST_TENSE[verb] for verb in _COUNTING_VERBS.split("|"))
_COUNTING_PREDICATE = re.compile(
    rf"({ADVERBS}(?:{_COUNTING_VERBS}|{_COUNTING_PAST_VERBS}))"
    r"((?: (?:an? (?:day|night|week|month|year)|per|each|in|on|at|during|last|since|\w+ing)\b.*)?)"
)
_PERIOD = re.compile(r" ((?:during|in|within|over) the (?:past|last)(?: \w+){1,2})$")
_IRREGULAR_SINGULARS = {"children": "child", "people": "person"}
_WHAT_SHARE = re.compile(
    rf"{LEADING_PHRASE}(?:about )?what (?:percentage|percent|proportion|share) (?P<rest>of .+)",
    re.I,
)
_SHARE = re.compile(r"(?:almost |about |nearly )?(?:none|all|half|most|[0-9]+%)(?: \([^()]*\))?")
_AGREE_THAT = re.compile(r".*\bagree(?: or disagree)? that (?P<claim>[^?]+)\??", re.I)
_DEGREE = r"(?:strongly|somewhat|slightly|moderately|completely|totally|mostly|partly|tend to)"
_AGREEMENT = re.compile(rf"(?:{_DEGREE} )?(?:dis)?agree(?: {_DEGREE})?|neither agree nor disagree")
_SHOULD = re.compile(
    rf"{LEADING_PHRASE}should (?P<who>it|there|we|(?:the )?\w+(?= be )|the government)"
    r" (?P<rest>.+)",
    re.I,
)
_SHOULD_ANSWER = re.compile(r"(?P<surely>definitely |probably )?should(?P<no> not)?(?: be)?")
_FEEL_ABOUT = re.compile(r".*\bhow (?:do )?you feel about (?P<thing>[\w' -]+)", re.I)
_FEELING = re.compile(r"(?P<verb>like|dislike|love|hate|enjoy|think) it\b(?P<rest>[a-z ]*)")
_CHOICE = re.compile(
    rf"{LEADING_PHRASE}(?:(?P<view>would you say|do you think|do you feel)(?: that)?"
    r" (?P<claim>[\w' -]+? (?:is|are|was|were))|are you(?P<now> currently| now)?):? (?P<list>.+)",
    re.I,
)
_HOW_THINK = re.compile(
    rf"{LEADING_PHRASE}how (?P<quality>\w+) (?:do|would) you (?:think|believe|feel|say)(?: that)?"
    r" (?P<claim>[\w' -]+? (?:is|are|was|were))(?P<rest>(?: [\w' -]+)?)",
    re.I,
)
_YES_OR_NO = re.compile(rf"{LEADING_PHRASE}{AUXILIARY} you (?P<rest>.+)", re.I)
_ANY = re.compile(r"\bany(?=\b|one|thing|body|where)")
# Contexts in which "any" can mean "every" or "no", so that neither "some" nor "not any" is safe.
_NON_EXISTENTIAL_ANY = re.compile(
    r"\b(?:(?:willing|able|allowed|free|prepared|ready|entitled) to|think|believe|agree|feel that"
    r"|if|whether|without|avoid\w*|refus\w+|accept)\b.* any(?:one|thing|body|where)?\b"
    r"|\b(?:than|almost|nearly|hardly|just) any(?:one|thing|body|where)?\b"
    r"|\bany (?:longer\b|more$)"
)
_PLURAL_ANY = re.compile(r"\bany (?:of|(?:(?!(?:in|at|for|with|that)\b)\w+ ){0,2}\w+[^s\W]s)\b")
_HOW_OFTEN = re.compile(
    rf"{LEADING_PHRASE}(?:about )?how (?:often|frequently|much of the time)"
    rf"(?P<when> (?:during|in|over) [^,]+?)? {AUXILIARY} you (?P<rest>.+)",
    re.I,
)
_HOW_IS = re.compile(
    rf"{LEADING_PHRASE}(?:how|what) (?P<be>is|was|are|were) (?P<thing>your [\w' -]+?)(?:, if any)?",
    re.I,
)
_HOW_RATE = re.compile(
    rf"{LEADING_PHRASE}how (?:do|would) you (?P<verb>rate|describe) (?P<thing>[\w' -]+)", re.I
)
_HOW_MUCH = re.compile(
    rf"{LEADING_PHRASE}how (?P<quality>\w+)(?: or (?P<opposite>\w+))? (?P<be>is|was|are|were)"
    r" (?P<thing>[\w' -]+)",
    re.I,
)
_ADVERB = re.compile(
    r"(?:almost |nearly |very |quite |fairly )?(?:never|rarely|seldom|sometimes|occasionally|often"
    r"|frequently|usually|always)|hardly ever"
)
_FREQUENCY = re.compile(
    r"(?:all|most|some|a little|a good bit) of the time|daily|weekly|monthly"
    r"|(?:about |almost |less than |more than |at least )?(?:once|twice|every|several times"
    r"|a few times)[a-z ]*"
)
_HEAD_NOUNS = (
    "age|status|size|income|region|religion|sex|gender|race|ethnicity|occupation|industry|weight"
    "|height|health|degree|level|preference|education|residence|wage|salary|pay|satisfaction"
    "|qualification|nationality|language|tenure|class|situation|job|experience|group|attendance|grade"
)
_NOUN_PHRASE = re.compile(
    r"(?!(?:has|have|had|is|are|was|were|any|no|not|ever|how|what|whether|if|your|my|the|an?|in"
    r"|rs?|respondents?|likes?|wants?|lost|got|feels?|gets?|(?!combined|detailed|derived)\w+ed)\b)"
    rf"(?:(?:(?!(?:of|in|on|to|for|with|about|at|has|is)\b)[a-z'-]+ ){{0,3}}(?:{_HEAD_NOUNS})"
    r"|(?:year|month|country|place|date) of birth|birth (?:year|month)|number of [a-z ]+)"
    r"(?: (?:in|at|to|of|as of|last|per|completed|received)(?: [\w ]+)?)?",
    re.I,
)
# "Age of spouse" and "Partner age" are not the respondent's own age.
_OTHER_PERSON = re.compile(
    r"(?:^|(?<!number) (?:of|by|for) (?:\S+ ){0,2})(?:person|spouse|partner|husband|wife|mother"
    r"|father|parent|child|head|member|interviewer)\b(?!['’]s)",
    re.I,
)
_MATRIX_ITEM = re.compile(r"\? [-–—] ")  # Qualtrics writes "Question? - item".
_NUMBER_OF = re.compile(r"(Number of [\w ]+?)(?: as of [\w ]+)?\.?")
_COMMON_WORD = re.compile(
    r"(?:very|excellent|good|fair|poor|bad|great|about|slightly|somewhat|not|none|no|never|male"
    r"|female|married|single|divorced|widowed|separated|urban|rural|other|less|more|most|some"
    r"|high|low|medium|extremely|fairly|quite|average|enrolled|employed|unemployed|retired"
    r"|unknown|professional|working|self-employed|cohabiting|living|completely|mostly)\b"
    r"(?![\w -]*? (?-i:[A-Z][a-z]))",
    re.I,
)


def build_sentence(question: str, topic: str, answer: str, is_numeric: bool) -> Sentence:
    """Apply the first matching rule, or else quote `question`, whose short label is `topic`."""
    folded_answer = answer.casefold().rstrip(".")
    is_question = question.endswith("?")
    sentence = None
    if (
        len(question) <= 400
        and not GRID_ITEM.search(question)
        and not _MATRIX_ITEM.search(question)
    ):
        sentence = _format_agreement(question, folded_answer) or _format_true_false(
            question, folded_answer
        )
        if not sentence and is_question and not re.search(r"[.?!] |\"", question):
            text = question[:-1]
            sentence = (
                next(filter(None, (rule(text, folded_answer) for rule in _RULES)), None)
                # A number's unit is usually in its topic, as in "Weight in pounds".
                or (_format_topic(topic, answer) if is_numeric and _HOW_IS.search(text) else None)
                or _format_description(text, answer)
            )
    if sentence:
        return sentence
    if "?" in question:
        return f'Asked "{PLACEHOLDER}", you answered "{PLACEHOLDER}".', question, answer
    subject = topic if question.endswith(".") and not is_first_person(question) else question
    count_match = _NUMBER_OF.fullmatch(question) if is_numeric else None
    return (
        _format_topic(topic, answer)
        or (count_match and _append_answer(f"your n{count_match[1][1:]} is", answer))
        or (
            f'For "{PLACEHOLDER}", your answer was "{PLACEHOLDER}".',
            subject.rstrip(".:"),
            answer,
        )
    )


def _format_count(text: str, answer: str) -> Sentence | None:
    match = _HOW_MANY.fullmatch(text)
    answer_match = _AMOUNT.fullmatch("0" if answer == "none" else answer)
    if not match or not answer_match or COMPLEX_CLAUSE.search(match["rest"]):
        return None
    unit, rate, auxiliary, rest = (
        match["unit"],
        match["per"] or "",
        match["aux"].lower(),
        match["rest"],
    )
    if answer_match["unit"] and not answer_match["unit"].startswith(f" {unit.removesuffix('s')}"):
        return None
    singular = _IRREGULAR_SINGULARS.get(unit, re.sub(r"(?:(?<=ss)e|(?<=[cs]h)e)?s$", "", unit))
    noun = singular if answer_match["amount"] == "1" and not unit.endswith("ies") else unit
    amount = (
        answer
        if answer_match["unit"]
        else f"{answer_match['amount']} {noun}{match['of'] or ''}{rate}"
    )
    lead = match["lead"]
    if match["when"]:
        lead += f"in {match['when'].split(maxsplit=1)[1]}, "
    elif period := _PERIOD.search(rest):
        lead, rest = f"{lead}{period[1]}, ", rest[: period.start()]
    if (count_match := _COUNTING_PREDICATE.fullmatch(rest)) and not match["on"]:
        return build_clause(lead, auxiliary, "", f"{count_match[1]} {amount}{count_match[2]}")
    if amount == "0 days":
        rest = re.sub(r"\bsomething\b", "anything", rest)
        return (capitalize_first(f"{lead}you {auxiliary} not {rest} on any day."),)
    if unit == "days" and "," in rest:
        return build_clause(f"{lead}on {amount}, ", auxiliary, "", rest)
    if unit == "days":
        return build_clause(lead, auxiliary, "", f"{rest} on {amount}")
    if unit in ("times", "hours", "minutes", "weeks", "months", "years"):
        return build_clause(
            lead, auxiliary, "", f"{rest} {amount}" if unit == "times" else f"{rest} for {amount}"
        )
    return None


def _format_proportion(text: str, answer: str) -> Sentence | None:
    match = _WHAT_SHARE.fullmatch(text)
    if not match or not _SHARE.fullmatch(answer):
        return None
    if re.search(r"\b(?:do|does|did|would|will|should|can|are|were|have) you\b", match["rest"]):
        return None
    return (capitalize_first(f"{match['lead']}you say that {answer} {match['rest']}."),)


def _format_agreement(question: str, answer: str) -> Sentence | None:
    if not _AGREEMENT.fullmatch(answer):
        return None
    if match := _AGREE_THAT.fullmatch(question):
        return (f"You {answer} that {match['claim'].rstrip('.')}.",)
    claim = _extract_claim(question)
    return (f'You {answer} with the statement "{PLACEHOLDER}".', claim) if claim else None


def _format_true_false(question: str, answer: str) -> Sentence | None:
    claim = _extract_claim(question) if answer in ("true", "false") else None
    if not claim:
        return None
    is_double_negative = answer == "false" and re.search(r"\b(?:not|never|no)\b|n['’]t", claim)
    if not claim.startswith("I ") or re.search(r"\byour?\b|[.!] ", claim) or is_double_negative:
        return f'You say that the statement "{PLACEHOLDER}" is {answer}.', claim
    claim = convert_to_second_person(claim)
    return (f"{claim}." if answer == "true" else f"It is not true that y{claim[1:]}.",)


def _format_should(text: str, answer: str) -> Sentence | None:
    match = _SHOULD.fullmatch(text)
    answer_match = _SHOULD_ANSWER.fullmatch(
        {"yes": "should", "no": "should not"}.get(answer, answer)
    )
    if not match or not answer_match or re.search(r"\b(?:not|should|or)\b|n['’]t", match["rest"]):
        return None
    verb = f"{answer_match['surely'] or ''}should{answer_match['no'] or ''}"
    return (
        capitalize_first(f"{match['lead']}you think that {match['who']} {verb} {match['rest']}."),
    )


def _format_feeling(text: str, answer: str) -> Sentence | None:
    match, answer_match = _FEEL_ABOUT.fullmatch(text), _FEELING.fullmatch(answer)
    if not match or not answer_match:
        return None
    rest = re.sub(r"\bok\b", "OK", answer_match["rest"])
    return (f"You {answer_match['verb']} {match['thing']}{rest}.",)


def _format_choice(text: str, answer: str) -> Sentence | None:
    """Handle a question that lists its options: "Are you married, single or widowed?"."""
    match = _CHOICE.fullmatch(text)
    alternatives = re.split(r",? or |, ", match["list"]) if match else []
    chosen = [item for item in alternatives if item.casefold() == answer]
    # In "Are you for or against it?" the last item holds words that belong to all of them.
    if not match or not chosen or len(alternatives) < 2 + (len(alternatives[-1].split()) > 1):
        return None
    if len(alternatives[-1].split()) > 3 or len(alternatives[0].split()) > 2:
        return None
    prefix = f"think that {match['claim']}" if match["view"] else f"are{match['now'] or ''}"
    return (capitalize_first(f"{match['lead']}you {prefix} {chosen[0]}."),)


def _format_rated_opinion(text: str, answer: str) -> Sentence | None:
    match = _HOW_THINK.fullmatch(text)
    if not match or not re.fullmatch(rf"[a-z ]*{match['quality'].lower()}(?: at all)?", answer):
        return None
    claim = f"{match['claim']} {answer}{match['rest']}"
    return (capitalize_first(f"{match['lead']}you think that {claim}."),)


def _extract_claim(question: str) -> str | None:
    """Return the claim that `question` asks the respondent to evaluate, if there is one."""
    claim = (
        re.split(r"(?<=[?:]) ", question)[-1]
        if re.search("agree|true", question, re.I)
        else question
    )
    return None if "?" in claim or claim.endswith(":") else claim.strip('"“”').rstrip(".")


def _format_yes_no(text: str, answer: str) -> Sentence | None:
    match = _YES_OR_NO.fullmatch(text) if answer in ("yes", "no") else None
    if not match or COMPLEX_CLAUSE.search(match["rest"]):
        return None
    auxiliary, rest = match["aux"].lower(), match["rest"]
    if _NON_EXISTENTIAL_ANY.search(rest) or _is_free_choice(auxiliary, rest):
        return None
    first_word, _, remainder = rest.partition(" ")
    if answer == "no":
        adverb = {"ever": "never", "still": "no longer"}.get(first_word)
        if adverb:
            return build_clause(match["lead"], auxiliary, adverb, remainder)
        return (
            capitalize_first(
                f"{match['lead']}you {auxiliary} not {rest}.".replace("can not", "cannot")
            ),
        )
    rest = _ANY.sub("some", remainder if first_word == "ever" else rest)
    adverb = {"have": "", "had": "", "do": "sometimes"}.get(auxiliary, "at some time")
    return build_clause(match["lead"], auxiliary, adverb if first_word == "ever" else "", rest)


def _is_free_choice(auxiliary: str, rest: str) -> bool:
    """Whether "any" follows a modal verb and can mean "every": "Would you take any job?"."""
    is_modal = auxiliary in ("can", "could", "would", "will")
    is_request = rest.startswith(("like ", "need ", "want "))
    return is_modal and not is_request and bool(_ANY.search(_PLURAL_ANY.sub("", rest)))


def _format_frequency(text: str, answer: str) -> Sentence | None:
    match = _HOW_OFTEN.fullmatch(text)
    if not match or COMPLEX_CLAUSE.search(match["rest"]):
        return None
    lead, when, auxiliary, rest = (
        match["lead"],
        match["when"] or "",
        match["aux"].lower(),
        match["rest"],
    )
    answer = {"none of the time": "never", "everyday": "every day"}.get(answer, answer)
    if _ADVERB.fullmatch(answer):
        return build_clause(f"{lead}{when.strip()}, " if when else lead, auxiliary, answer, rest)
    if not _FREQUENCY.fullmatch(answer):
        return None
    if when:
        return build_clause(f"{lead}{answer}{when}, ", auxiliary, "", rest)
    return build_clause(lead, auxiliary, "", f"{rest} {answer}")


def _format_description(text: str, answer: str) -> Sentence | None:
    if match := _HOW_IS.fullmatch(text):
        if match["thing"].endswith("ing") and not _NOUN_PHRASE.fullmatch(match["thing"][5:]):
            return None  # "How is your job going?"
        return _append_answer(f"{match['lead']}{match['thing']} {match['be']}", answer)
    if match := _HOW_RATE.fullmatch(text):
        return _append_answer(f"{match['lead']}you {match['verb']} {match['thing']} as", answer)
    match = _HOW_MUCH.fullmatch(text)
    if not match or not re.fullmatch(r"[A-Za-z ]+", answer):
        return None
    if match["quality"].lower() not in answer.lower():
        return None
    lead, copula, (subject, _, rest) = match["lead"], match["be"], match["thing"].partition(" ")
    if subject in ("you", "it"):
        statement = f"{subject} {copula} {answer.lower()} {rest}".strip()
    else:
        statement = f"you say that {match['thing']} {copula} {answer.lower()}"
    return (capitalize_first(f"{lead}{statement}."),)


def _format_topic(topic: str, answer: str) -> Sentence | None:
    head, _, unit = topic.partition(", ")
    if _OTHER_PERSON.search(topic):
        return None
    if not _NOUN_PHRASE.fullmatch(head) or answer.casefold() in ("yes", "no", "true", "false"):
        return None
    name = head.lower() if head.isupper() or head.istitle() else head[0].lower() + head[1:]
    copula = "was" if re.search(r"\blast (?:year|month|week)$", name) else "is"
    return _append_answer(f"your {name}{f' ({unit})' if unit else ''} {copula}", answer)


def _append_answer(prefix: str, answer: str) -> Sentence:
    if re.search(r"\b(?:I|[Mm]y|me|[Yy]our?)\b|[.?!]$", answer):
        return capitalize_first(f'{prefix} "{PLACEHOLDER}".'), answer
    if _COMMON_WORD.match(answer) and not answer.isupper():
        answer = answer[0].lower() + answer[1:]
    return capitalize_first(f"{prefix} {PLACEHOLDER}."), answer


_RULES = (
    *(_format_yes_no, _format_frequency, _format_count, _format_proportion),
    *(_format_should, _format_feeling, _format_choice, _format_rated_opinion),
)
