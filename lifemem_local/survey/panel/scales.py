"""Recognizes ordered answer scales from their labels."""

import re
from collections.abc import Sequence
from functools import lru_cache

# Each scale lists its points in order, separated by "<". Synonyms are separated by "/".
_SCALES = (
    "outstanding < excellent < very good < good < fairly good/above average < fair/average/ok/okay"
    "/only fair/adequate < below average/not so good < poor/bad < very poor/very bad < terrible",
    "never/not at all/none of the time/at no time < almost never/hardly ever/very rarely"
    " < rarely/seldom/a little of the time/not often < occasionally/once in a while/several days"
    " < sometimes/some of the time < about half the time/about half of the time < fairly often"
    "/more than half the days/a good bit of the time < often/frequently < very often/usually"
    "/most of the time < almost always/nearly always/nearly every day < always/all of the time"
    "/all the time",
    "never < less often/rarely/seldom < less than once a year < once a year/yearly/annually"
    " < once or twice a year < a few times a year/several times a year < less than once a month"
    "/less than monthly < once a month/monthly/once a month or less < once or twice a month"
    " < a few times a month/several times a month/2 3 times a month < less than once a week"
    " < nearly every week < once a week/weekly/every week < once or twice a week"
    " < a few times a week"
    "/several times a week/more than once a week/2 3 times a week < 4 6 times a week/most days"
    "/almost every day/almost daily < once a day/daily/every day < several times a day"
    "/more than once a day < almost constantly",
    "none/not at all/none at all/nothing/nothing at all < very little/hardly any < not much"
    "/not too much/not very much < a little/a little bit/only a little/slightly/a few/mild < some"
    "/somewhat/only some < a moderate amount/moderately/moderate < a fair amount/quite a bit"
    "/quite a lot < a lot/much/many/severe < very/very much/a great deal/most/very severe"
    " < extremely/completely/all",
    "less than high school/no high school/no formal education < primary/primary school"
    " < some high school < high school/high school graduate/high school diploma/high school or less"
    "/secondary/secondary school < some college < associate/associate degree/junior college"
    "/2 year degree < bachelor/bachelor degree/college graduate/4 year degree/undergraduate degree"
    " < master/master degree/graduate/graduate degree/postgraduate/postgraduate degree"
    " < doctorate/doctoral degree/phd",
    "none/zero < one/once < two/twice < three < four < five < six",
    "definitely not/definitely no < probably not/probably no < might or might not/maybe"
    " < probably/probably yes < definitely/definitely yes",
    "too little/too few/too low < about right/about the right amount < too much/too many/too high",
    "lower class < working class < lower middle class < middle class < upper middle class"
    " < upper class",
    "strong democrat < not very strong democrat/weak democrat < lean democrat < independent"
    " < lean republican < not very strong republican/weak republican < strong republican",
)
_RANKS = [
    {label: rank for rank, point in enumerate(scale.split(" < ")) for label in point.split("/")}
    for scale in _SCALES
]
# The intensity that a modifier gives to any adjective or verb. A bare word has intensity 6.
_INTENSITIES = {
    modifier: intensity
    for intensity, modifiers in enumerate(
        (
            "not at all/not",
            "not very/not too/not so/not that/hardly",
            "slightly/a little/a bit/lean/mildly",
            "somewhat/tend to/partly/probably",
            "moderately/fairly/rather/pretty",
            "quite/mostly",
            "",
            "very/much/a lot/strongly/greatly/highly/definitely",
            "extremely/completely/totally/very strongly/a great deal",
        )
    )
    for modifier in modifiers.split("/")
}
_MODIFIER = "|".join(sorted(filter(None, _INTENSITIES), key=len, reverse=True))
_GRADED_LABEL = re.compile(rf"(?:({_MODIFIER}) )?(.+?)(?: ({_MODIFIER}|at all))?")
_OPPOSITES = frozenset(  # Each is "negative:positive".
    [
        "conservative:liberal",
        "worse:better",
        "bad:good",
        "poor:good",
        "oppose:favor",
        "oppose:support",
        "oppose:favour",
        "negative:positive",
        "difficult:easy",
        "less:more",
        "low:high",
        "false:true",
        "cold:warm",
        "decrease:increase",
        "lower:higher",
        "left:right",
        "weak:strong",
        "decreased:increased",
    ]
)
_MIDPOINT = re.compile(
    r"neither .*|neutral|moderate|medium|middle|average|mixed|undecided"
    r"|(?:moderate )?middle of the road|(?:about |stay )?(?:the )?same|no change|cent(?:er|re)"
)
_NUMERIC_LABEL = re.compile(
    r"(?P<below>(?:less|fewer|younger) than |under |below |up to |< ?)?"
    r"(?P<above>(?:more|older|greater) than |over |above |> ?)?[$£€]?"
    r"(?P<number>[0-9][0-9,]*(?:\.[0-9]+)?)(?P<thousands>k\b)?(?P<rest>.*)"
)
_RANGE_WORDS = re.compile(
    r"\b(?:to|or|and|less|fewer|more|than|under|over|older|above|up|k)\b|s\b|[\W0-9]"
)


def rank_labels(labels: Sequence[str]) -> list[float] | None:
    """Return each label's rank if `labels` are distinct points of one scale, or else None."""
    return _rank_labels(tuple(labels)) if 2 < len(labels) <= 30 else None


@lru_cache(maxsize=1 << 12)
def _rank_labels(labels: tuple[str, ...]) -> list[float] | None:
    words = [
        " ".join(re.findall(r"\w+", re.sub(r"['’]s\b|\(.*\)", "", label.casefold())))
        for label in labels
    ]
    # A label can add a qualifier or join synonyms: "About once a week", "Rarely or never".
    variants = [
        [text, text.removeprefix("about "), *re.split(" ?/ ?| or ", label.casefold())]
        for text, label in zip(words, labels, strict=True)
    ]
    candidates: list[Sequence[float | None]] = [
        [next((ranks[text] for text in texts if text in ranks), None) for texts in variants]
        for ranks in _RANKS
    ]
    for candidate in (*candidates, _rank_graded_labels(words), _rank_numeric_labels(labels)):
        ranks = [rank for rank in candidate if rank is not None]
        if len(set(ranks)) == len(labels):
            return ranks
    return None


def _rank_graded_labels(labels: list[str]) -> list[float]:
    """Rank labels such as "very satisfied", "neither ..." and "somewhat dissatisfied"."""
    matches = {
        label: match
        for label in labels
        if not _MIDPOINT.fullmatch(label) and (match := _GRADED_LABEL.fullmatch(label))
    }
    poles = sorted({match[2] for match in matches.values()}, key=len)
    if len(poles) == 2 and _are_opposites(poles[0], poles[1]):
        poles.reverse()
    elif len(poles) != 1 and not (len(poles) == 2 and _are_opposites(poles[1], poles[0])):
        return []
    is_bipolar = len(poles) == 2 or any(label.startswith("neither ") for label in labels)
    ranks: list[float] = []
    for label in labels:
        if not (match := matches.get(label)):
            ranks.append(0 if is_bipolar else 4.5)
            continue
        modifier = match[1] or (match[3] or "").removeprefix("at all")
        rank = 1.0 + _INTENSITIES[modifier] - (0.5 if "at all" in label else 0)
        if is_bipolar and modifier.startswith("not"):  # "Not likely" is on the side of "unlikely".
            rank -= 9
        ranks.append(rank if match[2] == poles[0] else -rank)
    return ranks


def _are_opposites(negative: str, positive: str) -> bool:
    has_prefix = re.fullmatch(rf"(?:dis|un|in|im|ir) ?{re.escape(positive)}", negative)
    return bool(has_prefix) or f"{negative}:{positive}" in _OPPOSITES


def _rank_numeric_labels(labels: Sequence[str]) -> list[float]:
    """Rank ranges of one unit, such as "Under 18", "18-29" and "30 or older"."""
    ranks, units = [], set()
    for label in map(str.casefold, labels):
        if label in ("none", "never"):
            ranks.append(-1.0)
        elif match := _NUMERIC_LABEL.fullmatch(label):
            number = float(match["number"].replace(",", "")) * (1000 if match["thousands"] else 1)
            if match["below"]:
                number -= 1e-6
            if match["above"]:
                number += 1e-6
            ranks.append(number)
            is_anchor = re.match(r" ?[-=(:] ?[a-z]", match["rest"])  # As in "7 - Very much".
            units.add(
                "" if is_anchor else _RANGE_WORDS.sub("", re.sub("[0-9]k?", " ", match["rest"]))
            )
    return ranks if len(units - {""}) <= 1 else []
