"""Any input gives a result or a UserError, and input past a limit is refused in little memory."""

import gzip
import random
import re
import subprocess
import sys
from contextlib import suppress

import openpyxl
import pytest

from lifemem_local.config.study_file import load_settings
from lifemem_local.core.errors import UserError
from lifemem_local.survey.drafting.draft import draft_study
from lifemem_local.survey.panel.inspection import inspect_survey
from lifemem_local.survey.poll_file import read_poll
from tests.survey.studies import get_events, write_file

SEED_COUNT = 50
FILES = {
    "study.toml": """[data]
files = ["data.csv"]
codebook = "book.csv"
id = "id"
wave = "wave"
missing = [-1]
weight = "w"
[variables]
profile = ["sex"]
targets = ["pay", "mood"]
events = ["*"]
[design]
waves = [1, 2]
respondents = 2
[memory]
decay = 0.5
""",
    "data.csv": "id,wave,sex,pay,mood,w\n1,1,M,5,1,1\n1,2,M,-1,3,2\n2,1,F,30.5,9,1\n2,2,F,7,2,1\n",
    "book.csv": """variable,question,type,values,missing,bins,columns,shares,variant_of
pay,How many hours do you work?,numeric,0=None,,10|20,,20%|30%|50%,
mood,Are you well?,ordinal,1=Low|2=2|3=High,9,,1=mood,,pay
""",
    "nls.csv": "R0000100,R0000200,S0000200\n1,1,-5\n2,0,1\n",
    "nls.sdf": "R00001.00 1997 PUBID, CODE  PUBID\nR00002.00 1997 RS VOTE  Q-1\n",
    "nls.cdb": """S00002.00    [Q-1]    Survey Year: 1998
  PRIMARY VARIABLE

     RS VOTE

Did you vote?

    10       1 YES
     4       0 NO (Go To S00003.00)
     0       2 TO 9: 2+
  -------
Refusal(-1)  0
""",
}
MUTATION_TOKENS = [
    *"\"',;|=\n\r\t\0[]{}*?#.-% é“٣²\\",
    *("", "-1", "0", "1e999", "nan", "9" * 400, "true", "[[a]]", "{wave}", "2020-01-01", "multi"),
    *("numeric", "Refused", "id", "wave", "1=", "[]", "{}", "XRND", " TO ", "\n\n", "~nobody/a"),
]


def mutate_text(text, rng):
    tokens = re.findall(r"\w+|\W", text)
    for _ in range(rng.choice([1, 1, 2, 5])):
        index = rng.randrange(len(tokens) + 1)
        tokens[index : index + rng.choice([0, 1, 1, 8])] = [
            rng.choice(rng.choice([MUTATION_TOKENS, tokens]))
        ]
    return "".join(tokens)


def read_study(directory):
    get_events(inspect_survey(load_settings(directory / "study.toml")).panel)


def draft_and_read_study(directory, name):
    """What `init` writes must itself be readable."""
    draft = draft_study([directory / name], directory / "draft")
    try:
        get_events(inspect_survey(load_settings(draft.study)).panel)
    except UserError as error:
        pytest.fail(f"{(directory / name).read_text()!r} drafted a faulty study: {error}")
    finally:
        draft.study.unlink()
        draft.codebook.unlink()


READERS = {
    "study": ("study.toml", read_study),
    "data": ("data.csv", read_study),
    "codebook": ("book.csv", read_study),
    "poll": ("book.csv", lambda directory: read_poll(directory / "book.csv")),
    "init": ("data.csv", lambda directory: draft_and_read_study(directory, "data.csv")),
    "sdf": ("nls.sdf", lambda directory: draft_and_read_study(directory, "nls.csv")),
    "cdb": ("nls.cdb", lambda directory: draft_and_read_study(directory, "nls.csv")),
}


@pytest.mark.parametrize("reader", READERS)
def test_mutated_files_give_a_result_or_user_error(tmp_path, reader):
    for name, text in FILES.items():
        write_file(tmp_path / name, text)
    name, read = READERS[reader]
    read(tmp_path)
    success_count = 0
    for seed in range(SEED_COUNT):
        write_file(tmp_path / name, mutate_text(FILES[name], random.Random(seed)))
        with suppress(UserError):
            read(tmp_path)
            success_count += 1
    assert 0 < success_count < SEED_COUNT


RESOURCE_LIMITED_SCRIPT = """
import resource, sys
from pathlib import Path
from lifemem_local.core.errors import UserError
from lifemem_local.survey.panel.loading import read_panel
from lifemem_local.config.study_file import load_settings
resource.setrlimit(resource.RLIMIT_DATA, (2 * 2**30,) * 2)
resource.setrlimit(resource.RLIMIT_CPU, (30, 30))
for study in sys.argv[1:]:
    try:
        read_panel(load_settings(Path(study)))
    except UserError as error:
        print(error.problems[-1][-300:])
"""


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux enforces a cap on memory")
def test_oversized_input_is_rejected_under_a_memory_limit(tmp_path):
    def write_5_gb_gzip(name, header, row):
        megabyte = gzip.compress(row * (1_000_000 // len(row)))
        (tmp_path / name).write_bytes(gzip.compress(header) + megabyte * 5000)
        return name

    def write_rows(name, header, rows):
        return write_file(tmp_path / name, header + "".join(rows)).name

    def format_study(file, extra_settings=""):
        return f'[data]\nfiles = "{file}"\nid = "id"\n{extra_settings}\n'

    book = openpyxl.Workbook()
    book.active["A1"], book.active["XFD1048576"] = "id", 1
    book.save(tmp_path / "far.xlsx")
    small, long = write_rows("small.csv", "id,a\n", ["1,1\n"]), 'wave = "wave"'
    write_rows("book.csv", "variable\n", ["a\n"] * 500_001)
    studies = {
        "over 1 MB": "#" * 2_000_000,
        "too many dots": "a." * 400_000 + "a = 1",
        "more problems": "[data]\n" + "".join(f"key{n} = 1\n" for n in range(5000)),
        "over 20,000,000 lines": format_study(write_5_gb_gzip("rows.csv.gz", b"id,a\n", b"1,1\n")),
        "do not fit its header": format_study(write_rows("short.csv", "id,a\n", ["1\n"] * 500_001)),
        "a row of over 2 MB": format_study(write_5_gb_gzip("cell.csv.gz", b"id,a\n1,", b"x")),
        "over 100,000 columns": format_study(write_rows("wide.csv", "id", [",a"] * 100_000)),
        "over 30,000,000 cells": format_study("far.xlsx"),
        "the limit is 1,000": format_study(
            write_rows("waves.csv", "id,wave,a\n", (f"1,{n},1\n" for n in range(1001))), long
        ),
        "the two multiplied": format_study(
            write_rows("grid.csv", "id,wave,a\n", (f"{n},{n % 1000},1\n" for n in range(50_001))),
            long,
        ),
        "over 50 MB": format_study(small, 'codebook = "rows.csv.gz"'),
        "over 500,000 rows": format_study(small, 'codebook = "book.csv"'),
    }
    paths = [write_file(tmp_path / f"{n}.toml", text) for n, text in enumerate(studies.values())]
    process = subprocess.run(
        [sys.executable, "-c", RESOURCE_LIMITED_SCRIPT, *paths], capture_output=True, text=True
    )
    assert process.returncode == 0, process.stderr
    for expected_message, message in zip(studies, process.stdout.splitlines(), strict=True):
        assert expected_message in message
