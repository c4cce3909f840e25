"""Recognizes personal identifiers and survey platforms' metadata, which are not life events."""

import re
from collections.abc import Collection
from functools import lru_cache

from lifemem_local.survey.panel.layout import ColumnLocation

_IDENTIFIER_NAME = re.compile(
    r"(?:(?:what is|please (?:enter|provide|give)|enter) )?(?:your |recipient |respondent s? ?"
    r"|participant |patient |contact )?(?:(?:first|last|middle|full|given|family|sur|user|nick) ?"
    r"name|[fl]?name|initials|e ?mail(?: address)?|(?:tele|cell |mobile )?phone(?: number)?|ssn"
    r"|mobile number|(?:street |home |mailing |postal |ip ?)?address|ipaddr|ip|mrn"
    r"|social security number|medical record number)"
    r"|(?:.* )?(?:(?:location)?(?:latitude|longitude)|gps(?: coordinates| location)?|geopoint)"
    r"|lat|lon|lng|prolific p?id|(?:worker|assignment|hit|session) ?id"
)
_IDENTIFIER_VALUE = re.compile(
    r"[^@\s]+@[^@\s]+\.[a-z]{2,}"  # An e-mail address.
    r"|(?:[0-9]{1,3}\.){3}(?:[0-9]{1,2}|[12][0-9][0-9])|(?:[0-9a-f]{0,4}:){4,7}[0-9a-f]{1,4}"  # IP.
    r"|\+[0-9][0-9 ().-]{8,17}|\(?[0-9]{3}\)?[ -][0-9]{3}-[0-9]{4}"  # A telephone number.
    r"|-?[0-9]{1,2}\.[0-9]{4,},? -?[0-9]{1,3}\.[0-9]{4,}.*",  # A GPS position.
    re.I,
)
# For each platform: a column that identifies its exports, and then its metadata columns.
_PLATFORMS = {
    "responseid|response id": (  # Qualtrics, LimeSurvey
        r"(?:start|end|recorded) ?date|status|progress|duration(?: in seconds)?|finished"
        r"|response ?id|responseset|external(?:data)?reference|distributionchannel"
        r"|userlanguage|locationaccuracy"
        r"|q (?:recaptcha|relevantid|ballotbox|url|totalduration).*|.* (?:first click|last click"
        r"|page submit|click count|browser|operating system|resolution)|date (?:submitted|started"
        r"|last action)|last page|start language|seed|referrer url|token|access code|total time"
    ),
    "submitdate": (  # LimeSurvey
        r"(?:submit|start)date|lastpage|startlanguage|seed|token|datestamp|refurl|interviewtime"
    ),
    "collector ?id": (  # SurveyMonkey
        r"(?:respondent|collector) ?id|(?:start|end) ?date|date (?:created|modified)"
        r"|custom (?:data )?\d"
    ),
    "record id|redcap .*": (
        r"redcap .*|.* (?:complete|timestamp)|complete|repeat inst\w+|survey identifier"
    ),
    "uuid|submissiondate": (  # KoboToolbox, ODK
        r"start|end|today|deviceid|uuid|index|status|notes|tags|version|validation status|key"
        r"|submission ?(?:time|date)|submitted by|(?:meta )?instanceid|.* (?:altitude|precision)"
    ),
    "completion time": r"(?:start|completion|last modified) time",  # Microsoft Forms
    "timestamp": r"timestamp",  # Google Forms
}
_CLOSED_ANSWER = re.compile(r"-?[0-9]{0,2}|\.[a-z]?|yes|no|true|false|(?:un)?checked", re.I)
_SAMPLE_SIZE = 20


def normalize_name(text: str) -> str:
    return re.sub(r"[\W_]+", " ", text.casefold()).strip()


def classify_identifier(locations: Collection[ColumnLocation]) -> str | None:
    """Return why a variable with these columns is not an event, or None if it can be one."""
    for location in locations:
        source, name = location.data_file.source, location.column_name
        if name not in location.data_file.columns:  # It belongs to a wave outside the study.
            continue
        metadata = source.get_metadata(name)
        texts = normalize_name(name), normalize_name(metadata.label)
        values = [value for value in location.column.values[:_SAMPLE_SIZE] if value]
        if 2 * sum(map(bool, map(_IDENTIFIER_VALUE.fullmatch, values))) > len(values):
            return "personal identifiers"
        # A question about e-mail use can be named "email", but has closed answers.
        is_closed = values and all(map(_CLOSED_ANSWER.fullmatch, values))
        if not is_closed and any(map(_IDENTIFIER_NAME.fullmatch, texts)):
            return "personal identifiers"
        if texts[0] in _find_metadata_names(tuple(source.names)):
            return "platform metadata"
    return None


@lru_cache(maxsize=64)
def _find_metadata_names(column_names: tuple[str, ...]) -> set[str]:
    names = set(map(normalize_name, column_names))
    return {
        name
        for marker, pattern in _PLATFORMS.items()
        if any(map(re.compile(marker).fullmatch, names))
        for name in filter(re.compile(pattern).fullmatch, names)
    }
