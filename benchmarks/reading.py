"""Reading a survey file into events, against pyreadstat or pandas reading that whole file.

The product reads every column too, and words each distinct answer. Imports are not timed.
"""

from collections.abc import Iterator
from functools import partial
from pathlib import Path

import pandas as pd
import pyreadstat

from benchmarks.harness import Comparison, Side
from benchmarks.survey_files import MISSING, write_survey
from lifemem_local.config.study_file import parse_settings
from lifemem_local.survey.panel.loading import read_panel
from lifemem_local.text.statements import format_statement

PEOPLE, VARIABLES = 20_000, 500
PEERS = {
    ".csv": {"pandas.read_csv": pd.read_csv},
    ".dta": {"pyreadstat.read_dta": pyreadstat.read_dta, "pandas.read_stata": pd.read_stata},
    ".sav": {"pyreadstat.read_sav": pyreadstat.read_sav},
}


def list_comparisons() -> list[Comparison]:
    return [
        Comparison(
            f"Reading a {suffix} file into events, {amounts} amounts",
            "the whole file",
            Side("lifemem", partial(_time_product, amounts + suffix)),
            tuple(
                Side(name, partial(_time_peer, amounts + suffix, name), 1 / 1.5) for name in peers
            ),
        )
        for suffix, peers in PEERS.items()
        for amounts in ("rounded", "exact")
    ]


def _write_survey_once(directory: Path, file: str, quick: bool) -> Path:
    path = directory / file
    if not path.exists():
        write_survey(path, PEOPLE // 4 if quick else PEOPLE, VARIABLES, path.stem == "exact")
    return path


def _time_product(file: str, directory: Path, quick: bool) -> Iterator[int]:
    data = {
        "files": [_write_survey_once(directory, file, quick)],
        "id": "pidp",
        "missing": list(MISSING),
    }
    settings = parse_settings({"data": data}, directory, "the benchmark")
    yield 0
    for question in read_panel(settings).questions.values():
        for option in question.options:
            format_statement(question, option)
    yield 1


def _time_peer(file: str, name: str, directory: Path, quick: bool) -> Iterator[int]:
    path = _write_survey_once(directory, file, quick)
    yield 0
    PEERS[path.suffix][name](path)
    yield 1
