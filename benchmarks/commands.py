"""Times each command, and its Python call, on a study: `python -m benchmarks.commands STUDY`."""

import argparse
import subprocess
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import pandas as pd
import psutil

from lifemem_local import Study
from lifemem_local.core.formatting import format_bytes

# Model-written, and not asked by any survey that the product was developed on.
NEW_QUESTIONS = (
    "Do you trust your neighbours?",
    "Do you volunteer for a charity?",
    "Do you worry about money?",
    "Do you exercise every week?",
    "Would you like to move to another town?",
    "Do you read books for pleasure?",
    "Do you feel lonely?",
    "Did you vote in the last election?",
    "Do you sleep well?",
    "Have you ever been arrested?",
)
YES_OR_NO = ("--option", "Yes", "--option", "No")


def time_command(title: str, *arguments: object) -> None:
    """From a cold start. Memory is the most that its processes held together."""
    line = [sys.executable, "-m", "lifemem_local.cli", *map(str, arguments)]
    started, peak = time.perf_counter(), 0
    process = psutil.Popen(line, stdout=subprocess.DEVNULL)
    while True:
        with suppress(psutil.TimeoutExpired):
            if process.wait(0.1):
                sys.exit(f"{title} failed")
            break
        with suppress(psutil.Error):
            family = [process, *process.children(recursive=True)]
            peak = max(peak, sum(member.memory_info().rss for member in family))
    print(
        f"| {title} | {time.perf_counter() - started:.2f} | {format_bytes(peak) if peak else ''} |"
    )


def time_call(title: str, work: Callable[[], object]) -> None:
    started = time.perf_counter()
    work()
    print(f"| {title} | {time.perf_counter() - started:.2f} | |")


def time_commands(study: Path, changes: dict[str, str], directory: Path) -> None:
    sets = [part for key, value in changes.items() for part in ("--set", f"{key}={value}")]
    run, questions = directory / "run", directory / "questions.csv"
    opened = Study(study, changes=changes)
    print("| Work | Seconds | Peak memory |\n|---|---|---|")
    time_command("`--help`", "--help")
    time_command("`check`", "check", study, *sets)
    time_command("`events`", "events", study, *sets)
    time_command("`run`", "run", study, *sets, "--out", run)
    disk = sum(file.stat().st_size for file in run.rglob("*"))
    time_command("`run` again", "run", study, *sets, "--out", run)
    time_command("`report`", "report", run)
    people = pd.read_csv(run / "answers.csv", dtype=str)["respondent"].unique()
    time_command("`ask`, a new question", "ask", run, people[0], "Do you own a car?", *YES_OR_NO)
    time_command("`ask`, a seen question", "ask", run, people[1], "Do you own a car?", *YES_OR_NO)
    table = pd.DataFrame({"question": NEW_QUESTIONS, "values": "1=Yes|2=No"})
    table.rename(index="q{}".format).to_csv(questions, index_label="variable")
    time_command("`poll`, 10 new questions", "poll", run, questions)
    time_command("`export`", "export", run, "--format", "stata")
    time_call("Python: `check`", opened.check)
    time_call("Python: `events`", opened.events)
    with Study.open(run) as agents:
        agents.ask(people[0], "Do you own a bicycle?", ["Yes", "No"])
        for title, person in [("a new question", people[0]), ("a seen question", people[1])]:
            ask = partial(agents.ask, person, "Do you like your home?", ["Yes", "No"])
            time_call(f"Python, warm: `ask`, {title}", ask)
        time_call("Python, warm: `poll`, 10 seen questions", partial(agents.poll, questions))
    print(f"\nThe run left {format_bytes(disk)}. `check` said: {opened.check().expectation[0]}")


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.commands")
    parser.add_argument("study", type=Path)
    parser.add_argument("changes", nargs="*", metavar="KEY=VALUE")
    parser.add_argument("--keep", type=Path, help="a new folder to work in, which is kept")
    options = parser.parse_args()
    with TemporaryDirectory() as directory:
        changes = dict(change.split("=", 1) for change in options.changes)
        time_commands(options.study, changes, options.keep or Path(directory))


if __name__ == "__main__":
    main()
