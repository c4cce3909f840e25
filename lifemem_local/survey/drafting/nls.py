"""Converts the .sdf and .cdb metadata of an NLS Investigator download to codebook entries."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from difflib import SequenceMatcher
from itertools import batched, takewhile
from pathlib import Path

from lifemem_local.core.codes import is_non_answer
from lifemem_local.core.errors import UserError
from lifemem_local.survey.panel.codebook import CodebookEntry
from lifemem_local.survey.readers.small_tables import read_text
from lifemem_local.text.grammar import capitalize_first

METADATA_SUFFIXES = (".sdf", ".cdb")  # In reading order: the .cdb file has more detail.
MISSING_CODES = ("-1", "-2", "-3", "-4", "-5")  # Refused, don't know, two skips, not interviewed.
MAX_LINE_LENGTH = 400
_REFERENCE = r"([A-Z][0-9]{5}\.[0-9]{2})"
_SDF_ROW = re.compile(rf"{_REFERENCE} +([0-9]{{4}}|XRND) +(.*)")
_CDB_HEADING = re.compile(rf"^{_REFERENCE} +\[([^\]\n]{{1,100}})\] +Survey Year: *(\w+)", re.M)
_FREQUENCY_ROW = re.compile(r" +[0-9]+ {2,}(-?[0-9]+)( TO -?[0-9]+)?(?::? +(.*))?")
_FOOTER_PREFIXES = ("  ---", "Refusal(", "TOTAL =", "---")
_NOTE_PREFIXES = ("UNIVERSE:", "COMMENT:", "RESPONSE CHOICE:", "NOTE:", "If ", "IF ")
_ABBREVIATIONS = {
    r" ?\(symbol\)|^ ?r'?s ": "",
    r"\bpr'?s\b": "your parent's",
    r"\bpr\b": "your parent",
    r"\br'?s\b": "respondent's",
    r"\br\b": "respondent",
    r"^ ?# ": "number of ",
}


@dataclass(frozen=True)
class Item:
    """One column of the download: a question in one year."""

    reference: str  # As in the data's header: R4893400.
    year: str
    name: str
    title: str
    wording: str = ""
    labels: dict[str, str] = field(default_factory=dict)
    is_numeric: bool = False  # Its frequencies are listed by range.


def find_metadata_files(data_path: Path) -> list[Path]:
    return [path for path in map(data_path.with_suffix, METADATA_SUFFIXES) if path.is_file()]


def read_items(metadata_paths: Sequence[Path], encoding: str | None = None) -> list[Item]:
    """Parse each file. An item in a later file replaces one with the same reference."""
    items_by_reference: dict[str, Item] = {}
    for path in metadata_paths:
        lines = [line[:MAX_LINE_LENGTH].rstrip() for line in read_text(path, encoding).split("\n")]
        if path.suffix == ".cdb":
            fields = _CDB_HEADING.split("\n".join(lines))[1:]
            items = [_parse_cdb_item(*item) for item in batched(fields, 4, strict=True)]
        else:
            items = [_parse_sdf_item(match) for match in map(_SDF_ROW.fullmatch, lines) if match]
        if not items:
            raise UserError(f"{path} lists no variables. Download it from NLS Investigator again.")
        items_by_reference |= {item.reference: item for item in items}
    return list(items_by_reference.values())


def build_entries(
    items: Sequence[Item], header: Sequence[str]
) -> tuple[str, dict[str, CodebookEntry]]:
    """Return the id column, and an entry for each question that joins its years' columns."""
    columns = {_normalize_name(name): name for name in header}
    last_year = max((item.year for item in items if item.year.isdigit()), default="1")
    id_column = ""
    groups: dict[str, list[Item]] = {}
    for item in sorted(items, key=lambda item: (item.year, item.reference)):
        dated_name = _normalize_name(f"{item.name} {item.year}")
        column = columns.get(item.reference) or columns.get(dated_name)
        name = _normalize_name(item.name).removesuffix(f"_{item.year}") or item.reference
        if column and name in ("PUBID", "CASEID", "CPUBID"):
            id_column = column
        elif column:
            # A cross-round (XRND) variable may depend on any round, so it belongs to the last.
            year = item.year if item.year.isdigit() else last_year
            item = replace(item, reference=column, year=year)
            for key in (name, f"{name}_{year}", f"{name}_{_normalize_name(column)}"):
                if key not in groups or _is_same_question(groups[key][-1], item):
                    break
            groups.setdefault(key, []).append(item)
    return id_column, {name.casefold(): _build_entry(name, groups[name]) for name in groups}


def _is_same_question(previous: Item, item: Item) -> bool:
    """Compare titles and labels, since NLS reuses names for other questions and other codings."""
    codes = previous.labels.keys() & item.labels.keys()
    pairs = [(previous.title, item.title), *((previous.labels[c], item.labels[c]) for c in codes)]
    return previous.year != item.year and all(_are_similar(*pair) for pair in pairs)


def _are_similar(first: str, second: str) -> bool:
    """Accept a truncated text, but no other substring: "agree" is not "disagree"."""
    first, second = first.casefold(), second.casefold()
    if first in second or second in first:
        return first.startswith(second) or second.startswith(first)
    return SequenceMatcher(None, first, second).ratio() > 0.7


def _build_entry(name: str, items: list[Item]) -> CodebookEntry:
    labels = {code: text for item in reversed(items) for code, text in item.labels.items()}
    labels = {code: labels[code] for code in sorted(labels, key=int)}
    if is_numeric := any(item.is_numeric for item in items):
        # A top code such as "29 or greater" applies only to the years that list it.
        labels = {code: labels[code] for code in labels if all(code in i.labels for i in items)}
    # The wording of a parent's question would attribute the answer to the respondent.
    is_parent_item = re.search(r"\bPR'?S?\b", items[0].title)
    return CodebookEntry(
        variable=name,
        label=_clean_title(items[0].title, items[0].name),
        question="" if is_parent_item else items[0].wording,
        kind="numeric" if is_numeric else None,
        values=labels if any(labels.values()) else {},
        columns={item.year: item.reference for item in items},
    )


def _parse_sdf_item(match: re.Match[str]) -> Item:
    title, _, name = match[3].rpartition(" ")
    return Item(match[1].replace(".", ""), match[2], name, title.strip())


def _parse_cdb_item(reference: str, name: str, year: str, body: str) -> Item:
    """Parse `body`: a title, paragraphs of wording, a frequency table and a footer."""
    lines = [line for line in body.split("\n") if not line.endswith(" VARIABLE")]
    lines = list(takewhile(lambda line: not line.startswith(_FOOTER_PREFIXES), lines))
    preamble = list(takewhile(lambda line: not _FREQUENCY_ROW.fullmatch(line), lines))
    title, *paragraphs = (" ".join(p.split()) for p in "\n".join(preamble).strip().split("\n\n"))
    labels: dict[str, str] = {}
    is_numeric, code = False, None
    for line in lines[len(preamble) :]:
        if match := _FREQUENCY_ROW.fullmatch(line):
            is_numeric |= bool(match[2])
            code, line = None if match[2] else str(int(match[1])), match[3] or ""
        if code is not None:  # A label may continue on the following lines.
            labels[code] = f"{labels.get(code, '')} {line}"[:MAX_LINE_LENGTH]
    labels = {
        code: label
        for code in labels
        if (label := _clean_label(labels[code])) or not is_numeric
        if code not in MISSING_CODES and not is_non_answer(label, as_label=True)
    }
    title, wording = title[:MAX_LINE_LENGTH], _extract_wording(paragraphs)
    return Item(reference.replace(".", ""), year, name, title, wording, labels, is_numeric)


def _clean_label(text: str) -> str:
    text = re.sub(r"^[0-9]+\. | ?\((?:Go To [^)]*|SPECIFY)\)", "", " ".join(text.split()))
    is_acronym = len(text) <= 3 and text not in ("YES", "NO")
    return text.capitalize() if text.isupper() and not is_acronym else text


def _extract_wording(paragraphs: list[str]) -> str:
    """Return the text that was read to the respondent, without interviewer instructions."""
    text = " ".join(p for p in paragraphs if not p.startswith(_NOTE_PREFIXES) or p.endswith("?"))
    sentences = re.split(r"(?<=[.?]) ", re.sub(r"\([A-Z][^a-z()]{5,200}\) ?", "", text[:4000]))
    spoken = [s for s in sentences if not s.isupper() and not s.startswith("And now")]
    return capitalize_first(" ".join(spoken).strip().removeprefix("First, "))


def _clean_title(title: str, name: str) -> str:
    title = title.removeprefix(name.partition("_")[0] + ",").removeprefix(name + ",").lower()
    for pattern, replacement in _ABBREVIATIONS.items():
        title = re.sub(pattern, replacement, title)
    if name.endswith(("_M", "_Y")):
        title = title.replace("month/year", "month" if name.endswith("M") else "year")
    return capitalize_first(re.sub(r"birthdate (month|year)$", r"\1 of birth", title.strip()))


def _normalize_name(name: str) -> str:
    return "_".join(re.findall(r"[A-Z0-9]+", name.upper()))
