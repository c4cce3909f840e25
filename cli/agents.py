"""Commands that question or change agents: `ask`, `new`, `remember` and `train`."""

import json
from pathlib import Path
from typing import Any

import click

from lifemem_local.cli import options
from lifemem_local.cli.terminal import print_lines, print_table
lazy from lifemem_local.agents.ask import Memory, Reply


@click.command()
@options.run_directory
@click.argument("respondent")
@click.argument("question")
@click.option("--option", "options", multiple=True, help="An answer to choose from. Repeat it.")
@click.option("--ordered", is_flag=True, help="The options are steps on a scale.")
@options.wave
@options.method
@click.option("--event", "events", multiple=True, help="Suppose this happened, for this call only.")
@options.as_json
def ask(run_directory: Path, as_json: bool, **arguments: Any) -> None:
    """Ask one agent a question, and see the memories behind its answer.

    Without options the agent replies in its own words.

    \b
    Examples:
      lifemem ask results 17 "Do you trust your neighbours?" --option Yes --option No
      lifemem ask results 17 "How is work?" --event "You lost your job"
    """
    reply = options.open_run(run_directory).ask(**arguments)
    if as_json:
        click.echo(json.dumps(reply.as_dict(), indent=2))
        return
    print_lines(
        f"Simulated answer of {reply.respondent}, by {reply.method}, as of wave {reply.wave}\n"
    )
    if reply.text is not None:
        print_lines(reply.text + "\n")
    else:
        print_probabilities(reply)
    print_memories(reply.memories)
    print_lines(*reply.caveats)


def print_probabilities(reply: Reply) -> None:
    rows = ([option, f"{value:.3f}"] for option, value in reply.probabilities.items())
    print_table(["option", "probability"], rows)


def print_memories(memories: list[Memory]) -> None:
    if rows := [[memory.wave, f"{memory.score:.3f}", memory.statement] for memory in memories]:
        print_table(["wave", "score", "memory"], rows)


@click.command()
@options.run_directory
@click.argument("name")
@click.option("--profile", metavar="TEXT", required=True, help="Who the agent is.")
@click.option("--model", metavar="NAME", help="The base model of a new directory.")
def new(run_directory: Path, name: str, profile: str, model: str | None) -> None:
    """Create a custom agent, with no survey.

    \b
    Example:
      lifemem new agents nurse --profile "A nurse of 45 who lives in a small town"
    """
    options.open_run(run_directory).new(name, profile, model=model)
    print_lines(f"Created {name}. Add events with `lifemem remember`, then use `lifemem ask`.")


@click.command()
@options.run_directory
@click.argument("name")
@click.argument("text", required=False)
@click.option("--wave", metavar="W", help="When it happened.  [default: the agent's last wave]")
@click.option(
    "--file",
    type=options.PATH,
    help="A .txt file with one event a line, or a table with the columns text and wave.",
)
@click.option("--remove", is_flag=True, help="Remove these events.")
def remember(
    run_directory: Path, name: str, text: str | None, file: Path | None, **arguments: Any
) -> None:
    """Add free-text events to an agent's memory.

    `ask` and `poll` use them immediately. A run's scores depend on the survey alone.

    \b
    Examples:
      lifemem remember agents nurse "You moved to the coast" --wave 2
      lifemem remember agents nurse --file life.txt
    """
    if (text is None) == (file is None):
        raise click.UsageError("Give either TEXT or --file.")
    if text and " " not in text and Path(text).is_file():
        raise click.UsageError(f"{text} is a file. To read events from it, use --file {text}")
    count = options.open_run(run_directory).remember(name, file or str(text), **arguments)
    change = "fewer" if arguments["remove"] else "new"
    print_lines(f"{name} has {count} {change} {'memory' if count == 1 else 'memories'}.")


@click.command()
@options.run_directory
@click.argument("names", nargs=-1)
def train(run_directory: Path, names: tuple[str, ...]) -> None:
    """Train each agent's own adapter on its remembered events.

    Uses the paper's update, on the agents named or else all that have such events.

    \b
    Example:
      lifemem train agents
    """
    trained_ids = options.open_run(run_directory).train(*names)
    print_lines(f"Adapters are up to date for {', '.join(trained_ids)}.")
