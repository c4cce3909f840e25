"""Tests that an id links the same respondents across waves, from the stability of their answers."""

import re
from collections.abc import Iterable

import numpy as np

from lifemem_local.core.formatting import format_quoted_list
from lifemem_local.core.types import NO_ANSWER, Ints, Panel

MIN_PAIR_COUNT = 20  # Stability is not estimated from fewer pairs of answers.
MIN_TRAIT_STABILITY = 0.5  # Correctly linked traits are near 1, and those of strangers near 0.
_TRAIT = re.compile(
    r"(?:(?:r|resp|respondent|respondent s|your|what is your|key|bio) )?"
    r"(?:sex|gender|gndr|female|male|race|ethnicity|age|agea|cohort|yob|doby|byear|yrbrn|birthy"
    r"|birth ?y(?:ea)?r|year of birth)(?: dv| of respondent| years)?"
)
_ID_PATTERNS = (  # From most to least specific, on words separated by spaces.
    r"pidp|pid|aid|pubid|hhidpn|prolific pid"
    r"|(?:person|pers|resp|respondent|subject|participant|case|record) ?(?:id|no)",
    r"id|nr|idcode|respondent|person|subject|participant",
    r"(?!h+ ?id|.*(?:house|fam|int))(?:.*id|id .*|.* nr)",
)
_ENGLISH_WORD = re.compile(
    r".*(?:[pslm]aid|valid|covid|medicaid|\bkid|void|liquid|fluid|grid|hybrid|pid|acid|afraid|solid"
    r"| aid|\bdid|thyroid|opioid|steroid|android|party ?id)"
)


def _split_words(text: str) -> str:
    return re.sub(r"[\W_]+", " ", text.casefold()).strip()


def get_id_rank(name: str) -> int | None:
    """Return 0, 1 or 2 for a name that suggests a respondent id (0 is surest), or None."""
    words = _split_words(name)
    rank = next((i for i, pattern in enumerate(_ID_PATTERNS) if re.fullmatch(pattern, words)), None)
    return None if rank == 2 and _ENGLISH_WORD.fullmatch(words) else rank


def is_trait(*texts: str) -> bool:
    """Whether a name or label denotes a trait that is stable between waves, such as sex."""
    return any(_TRAIT.fullmatch(_split_words(text)) for text in texts)


def compute_stability(first: Ints, second: Ints) -> float:
    """Return the larger of Cohen's kappa and the correlation of paired answers, or NaN.

    Answers are indices into one sorted list of values. The correlation covers a value that
    shifts, such as age. The result is NaN with too few pairs, or too little variation.
    """
    has_both = (first != NO_ANSWER) & (second != NO_ANSWER)
    first, second = first[has_both].astype(np.intp), second[has_both].astype(np.intp)
    if len(first) < MIN_PAIR_COUNT:
        return np.nan
    size = max(first.max(), second.max()) + 1
    first_counts, second_counts = (np.bincount(side, minlength=size) for side in (first, second))
    if len(first) - max(first_counts.max(), second_counts.max()) < MIN_PAIR_COUNT / 4:
        return np.nan
    chance = first_counts @ second_counts / len(first) ** 2
    kappa = ((first == second).mean() - chance) / (1 - chance)
    return float(max(kappa, np.corrcoef(first, second)[0, 1]))


def find_linkage_error(panel: Panel, id_name: str, variable_names: Iterable[str]) -> str | None:
    """Return why the id cannot be right: it links nobody, or every trait changes under it."""
    if np.count_nonzero(np.bincount(panel.row_wave)) < 2:
        return None
    rows = np.flatnonzero(np.diff(panel.row_respondent) == 0)  # Row + 1 is the next wave's.
    if not len(rows):
        cause = "links nobody: no id occurs in two waves"
        alternative = "If each wave is a new sample"
    else:
        stabilities = {
            name: compute_stability(panel.answers[name][rows], panel.answers[name][rows + 1])
            for name, question in panel.questions.items()
            if is_trait(name, question.label)
        }
        traits = [name for name, stability in stabilities.items() if not np.isnan(stability)]
        if not traits or any(stabilities[name] >= MIN_TRAIT_STABILITY for name in traits):
            return None
        first, second = panel.answers[traits[0]][rows], panel.answers[traits[0]][rows + 1]
        has_changed = (first != second) & (first != NO_ANSWER) & (second != NO_ANSWER)
        count = len(np.unique(panel.row_respondent[rows[has_changed]]))
        cause = f'joins different people: "{traits[0]}" changes between waves for {count:,} ids'
        alternative = "If the id is right, and only the codes changed"
    candidates = [name for name in variable_names if get_id_rank(name) is not None]
    hint = f", such as {format_quoted_list(candidates, 3)}" if candidates else ""
    return (
        f'the id "{id_name}" {cause}. Set data.id to a column that identifies one person in every'
        f" wave{hint}. {alternative}, set data.check_ids = false."
    )
