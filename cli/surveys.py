"""Commands that prepare a study: `init`, `check`, `events` and `reword`."""

import os
import shlex
import sys
from pathlib import Path
from typing import Any

import click

from lifemem_local.cli import options
from lifemem_local.cli.terminal import print_lines, print_table
from lifemem_local.core.formatting import format_bytes, format_duration
lazy from lifemem_local.study import Study

MAX_COVERAGE_ROWS, MAX_COVERAGE_WAVES = 15, 8


@click.command()
@click.argument("files", metavar="FILE...", nargs=-1, type=options.PATH)
@options.out(type=options.DIRECTORY, default=".", help="Output directory.  [default: here]")
@click.option("--template", metavar="NAME", help="understanding-society or add-health.")
@click.option("--id", metavar="COLUMN", default="", help="The respondent id column.")
@click.option("--wave", metavar="COLUMN", help="The wave column of a long file.")
@click.option("--columns", metavar="PATTERN", help="A wide file's names: '{variable}_{wave}'.")
@click.option("--single-wave", is_flag=True, help="The file has one wave, and a row per person.")
@click.option("--encoding", metavar="NAME", help="Sets data.encoding, such as windows-1252.")
@click.option("--decimal", type=click.Choice([".", ","]), help="Sets data.decimal.")
def init(files: tuple[Path, ...], template: str | None, **arguments: Any) -> None:
    """Draft a study and a codebook from your data files.

    Reads Stata, SPSS, SAS, CSV, Excel and Parquet files, and NLS Investigator downloads. It prints
    what it guessed, and never overwrites a file.

    \b
    Examples:
      lifemem init survey.dta
      lifemem init a_indresp.dta b_indresp.dta c_indresp.dta
      lifemem init panel.csv --id pid --wave year
      lifemem init --template add-health
    """
    if bool(files) == bool(template):
        raise click.UsageError("Give either data files or --template, as in: lifemem init data.dta")
    draft = Study.init(*files, template=template, **arguments).draft
    print_lines(
        f"Wrote {draft.study} and {draft.codebook}." + (" These are guesses:" if files else ""),
        *(f"  {guess}" for guess in draft.guesses),
        f"Read both files, choose your targets, then run: lifemem check {draft.study}",
    )


@click.command()
@options.study_path
@options.methods
@options.task
@options.respondents
@options.overrides
@click.option("--all-variables", is_flag=True, help="Show the coverage of every variable.")
def check(
    study_path: Path, overrides: tuple[str, ...], all_variables: bool, **design: str | None
) -> None:
    """Validate a study, and estimate the cost of a run. Loads no model.

    \b
    Examples:
      lifemem check study.toml
      lifemem check study.toml --methods all
    """
    result = options.load_study(study_path, overrides, **design).check()
    print_lines(result.overview, "")
    print_table([name.replace("_", " ") for name in result.waves], result.waves.to_numpy())

    coverage = result.coverage.sort_values("role", ascending=False, kind="stable")
    if not all_variables and len(result.waves) > MAX_COVERAGE_WAVES:
        coverage = coverage.drop(columns=coverage.columns[4:-MAX_COVERAGE_WAVES])
    rows = [
        [*row[:4], *(f"{share:.0%}" if share else "-" for share in row[4:])]
        for row in coverage.to_numpy()[: None if all_variables else MAX_COVERAGE_ROWS]
    ]
    waves = "each wave" if coverage.shape[1] == result.coverage.shape[1] else "each recent wave"
    print_lines(f"The share of {waves}'s people who answered:")
    print_table(list(coverage), rows)
    if hidden_count := len(coverage) - len(rows):
        print_lines(f"And {hidden_count:,} more, which --all-variables shows.\n")
    print_lines("Some of the statements that agents will remember:")
    print_lines(*(f"  {statement}" for statement in result.statements), "")
    if cost_rows := [
        [cost.method, format_duration(cost.seconds), *map(format_bytes, (cost.memory, cost.disk))]
        for cost in result.costs.itertuples()
    ]:
        print_table(["method", "time", "memory", "disk"], cost_rows)
    print_lines(*result.expectation, "")
    if result.findings:
        print_lines("Warnings:", *(f"- {finding}" for finding in result.findings), "")

    arguments = ["lifemem", "run", str(study_path)]
    for option, value in [*design.items(), *(("set", override) for override in overrides)]:
        if value is not None:
            arguments += [f"--{option}", value]
    print_lines(f"Nothing stops a run: {shlex.join(arguments)} --out results")


@click.command()
@options.study_path
@options.overrides
@click.option(
    "--respondent", "respondents", metavar="ID", multiple=True, help="Only this one. Repeat it."
)
def events(study_path: Path, overrides: tuple[str, ...], respondents: tuple[str, ...]) -> None:
    """Print every respondent's events as CSV. Loads no model.

    \b
    Examples:
      lifemem events study.toml > events.csv
      lifemem events study.toml --respondent 17
    """
    options.load_study(study_path, overrides).write_events(sys.stdout.buffer, *respondents)


@click.command()
@options.study_path
@options.out(
    metavar="FILE",
    type=options.FILE,
    help="The table.  [default: data.wording, or wording.csv beside the study]",
)
@options.overrides
def reword(study_path: Path, out: Path | None, overrides: tuple[str, ...]) -> None:
    """Have the model rewrite each answer as a natural statement, in a table to edit.

    A rewrite that drops or negates the answer is rejected, and that answer keeps its template.
    Existing rows of the table are never changed.

    \b
    Example:
      lifemem reword study.toml
    """
    study = options.load_study(study_path, overrides)
    out = out or study.wording_file
    table = study.reword(out)
    count = (table["statement"] != "").sum()
    print_lines(f"{count:,} of the {len(table):,} answers in {out} have a statement of their own.")
    if study.settings.data.wording is None:
        relative_path = Path(os.path.relpath(out, study_path.parent)).as_posix()
        print_lines(f'Read them. To use them, set wording = "{relative_path}" under [data].')
