"""The `poll` command and its tables."""

from math import isnan
from pathlib import Path
from typing import Any

import click
lazy import pandas as pd

from lifemem_local.cli import options
from lifemem_local.cli.terminal import print_lines, print_table
lazy from lifemem_local.agents.poll_result import Poll


@click.command()
@options.run_directory
@click.argument("questions", type=options.PATH)
@click.option("--by", metavar="VARIABLE", help="Show shares and gaps by this variable.")
@click.option("--where", metavar="VARIABLE=CODE,CODE", multiple=True, help="Ask only these people.")
@click.option("--event", "events", multiple=True, help="Suppose this happened to everyone.")
@click.option("--pilot", type=options.FILE, help="Real answers from a random sample of them.")
@click.option("--draw-pilot", metavar="N", type=int, help="Only write a blank pilot for N people.")
@click.option(
    "--margin",
    metavar="POINTS",
    type=click.FloatRange(0.1, 50),
    default=5,
    help="The margin of error to plan a pilot for.  [default: 5]",
)
@click.option("--name", help="Store the poll under this name.  [default: the file's]")
@options.wave
@options.method
def poll(
    run_directory: Path, questions: Path, draw_pilot: int | None, margin: float, **arguments: Any
) -> None:
    """Put new questions to the agents, and estimate the real shares.

    QUESTIONS is a table in codebook form, with the columns variable, question and values. Each
    agent's answers go to DIR/polls.

    \b
    Examples:
      lifemem poll results questions.csv --by sex
      lifemem poll results questions.csv --draw-pilot 100
      lifemem poll results questions.csv --pilot questions-pilot.csv
    """
    study = options.open_run(run_directory)
    if draw_pilot is not None:
        if arguments["events"]:
            raise click.UsageError("A pilot cannot suppose an --event. Put it in the wording.")
        path = arguments["pilot"] or questions.with_name(f"{questions.stem}-pilot.csv")
        audience = {key: arguments[key] for key in ("where", "wave", "method")}
        study.draw_pilot(questions, draw_pilot, out=path, **audience)
        print_lines(
            f"Wrote {path}, with {draw_pilot:,} people drawn at random.",
            f"Enter their real answers, then repeat this poll with --pilot {path}",
        )
        return
    result = study.poll(questions, **arguments)
    _print_poll(result, margin)
    answers_path = run_directory / "polls" / f"{result.name}.csv"
    print_lines(f'Stored as "{result.name}". Each agent\'s answers are in {answers_path}')
    print_lines(f"A page that is safe to share: {answers_path.with_suffix('.html')}")


def _print_poll(result: Poll, margin: float) -> None:
    print_lines(
        f"Simulated poll of {len(result.respondent_ids):,} agents, by {result.method}, "
        f"as of wave {result.wave}",
        "Figures are percentages, with 95% intervals for the real people's value.",
        *result.caveats[""],
        "",
    )
    shares, gaps = result.shares().assign(group="all"), None
    if result.by:
        shares, gaps = pd.concat([shares, result.shares(result.by)]), result.gaps(result.by)
    variants, pilots = result.variants(), result.pilot(margin / 100)
    for question in result.questions:
        print_lines(f"{question.name}: {question.text}")
        rows = shares[shares.question == question.name]
        _print_estimates(rows, ["group", "agents", "option"] if result.by else ["option"], "share")
        if gaps is not None and len(rows := gaps[gaps.question == question.name]):
            print_lines(f"Gaps from {rows.reference.iloc[0]}:")
            _print_estimates(rows, ["group", "option"], "gap")
        if len(rows := variants[variants.question == question.name]):
            print_lines(f"Against {rows.variant_of.iloc[0]}:")
            _print_estimates(rows, ["option"], "change")
        for row in pilots[pilots.question == question.name].itertuples():
            print_lines(
                f"With the agents, {row.pilot_size:,} real answers are worth "
                f"{row.effective_size:,.0f}. A margin of {margin:g} points needs "
                + (f"about {row.more_needed:,} more." if row.more_needed else "no more.")
            )
        print_lines(*result.caveats[question.name], "")


def _print_estimates(rows: pd.DataFrame, key_columns: list[str], value_column: str) -> None:
    columns = {name: list(rows[name]) for name in key_columns}
    for heading, prefix in [(value_column, ""), ("pilot alone", "pilot_")]:
        if f"{prefix}low" in rows and rows[f"{prefix}low"].notna().any():
            values = rows[[prefix + name for name in (value_column, "low", "high")]].to_numpy()
            spec = ".1f" if value_column == "share" else "+.1f"
            columns[heading] = [
                "" if isnan(value) else f"{value:{spec}} ({low:{spec}} to {high:{spec}})"
                for value, low, high in 100 * values
            ]
    print_table(list(columns), zip(*columns.values(), strict=True))
