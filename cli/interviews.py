"""Commands for working with one agent at a time: `show`, `chat` and `serve`."""

import json
import sys
from collections.abc import Iterator
from contextlib import suppress
from itertools import groupby
from pathlib import Path
from typing import Any

import click

from lifemem_local.cli import options
from lifemem_local.cli.agents import print_memories, print_probabilities
from lifemem_local.cli.terminal import print_lines, sanitize_text
from lifemem_local.core.errors import UserError, format_suggestion
lazy from lifemem_local.agents.interview import Interview
lazy from lifemem_local.study import Study

CHAT_COMMANDS = {
    "/options": "QUESTION | A | B ...  Ask a question with options.",
    "/scale": "QUESTION | A | B ...  The same, with options that are steps on a scale.",
    "/memories": "Show the memories behind the last reply.",
    "/wave": "W  Interview the same person as of another wave.",
    "/event": "TEXT  Suppose an event from now on.",
    "/reset": "Drop the earlier turns and the supposed events.",
    "/save": "[NAME]  Save the transcript.",
    "/help": "List these commands.",
    "/quit": "End the interview, as Ctrl-D does.",
}


@click.command()
@options.run_directory
@click.argument("respondent")
@click.option("--search", metavar="TOPIC", help="Show the events that this topic retrieves.")
@options.wave
@options.as_json
def show(run_directory: Path, as_json: bool, **arguments: Any) -> None:
    """Show one agent's profile and events, wave by wave.

    Within a wave, changed answers (~) come first, then new ones (+), then unchanged ones.

    \b
    Examples:
      lifemem show results 17
      lifemem show results 17 --search "work and pay"
    """
    timeline = options.open_run(run_directory).show(**arguments)
    if as_json:
        click.echo(json.dumps(timeline.as_dict(), indent=2))
        return
    print_lines(f"{timeline.respondent}, as of wave {timeline.wave}", timeline.profile, "")
    if not timeline.events:
        print_lines("No events are recorded.")
    elif timeline.search:
        print_lines("The score is the cosine to the topic, reduced by the event's age.")
        print_memories(timeline.matches)
        return
    for wave, events in groupby(timeline.events, key=lambda event: event.wave):
        click.secho(sanitize_text(f"Wave {wave}"), bold=True)
        for event in events:
            if event.status == "changed":
                print_lines(f"~ {event.statement} ({event.previous_wave}: {event.previous_answer})")
            else:
                print_lines(f"{'+' if event.status == 'new' else ' '} {event.statement}")
        click.echo()


@click.command()
@options.run_directory
@click.argument("respondent")
@options.wave
@options.method
@click.option("--event", "events", multiple=True, help="Suppose this happened, in this interview.")
@click.option("--save", "transcript_name", metavar="NAME", help="Save the transcript at the end.")
def chat(run_directory: Path, transcript_name: str | None, **arguments: Any) -> None:
    """Interview one agent, with follow-up questions.

    Reads one question a line, from the terminal or a pipe. /help lists the commands, such as /wave
    and /memories. Nothing is saved unless you ask.

    \b
    Examples:
      lifemem chat results 17
      lifemem chat results 17 --wave 1984 --save first < questions.txt
    """
    interview = options.open_run(run_directory).chat(**arguments)
    is_interactive = sys.stdin.isatty()
    print_lines(
        f"Simulated interview with {interview.respondent}, by {interview.method}, as of wave "
        f"{interview.wave}." + (" /help lists the commands." if is_interactive else "")
    )
    try:
        for line in _read_lines(is_interactive):
            try:
                _handle_line(interview, line)
            except (UserError, KeyboardInterrupt) as error:
                if not is_interactive:  # Later answers would depend on the line that failed.
                    raise
                click.echo(f"Error: {error}" if isinstance(error, UserError) else "", err=True)
    finally:
        if transcript_name is not None and interview.replies:
            print_lines(f"Saved {interview.save(transcript_name)}")


def _read_lines(is_interactive: bool) -> Iterator[str]:
    """Yield the non-blank input lines until /quit or the end of input. Piped ones are echoed."""
    if is_interactive:
        with suppress(ImportError):
            import readline  # noqa: F401  Gives `input` line editing. It saves no history file.
    with suppress(EOFError):
        while (line := input("\n> " if is_interactive else "").strip("\ufeff \t\r")) != "/quit":
            if line and not is_interactive:
                print_lines(f"\n> {line}")
            if line:
                yield line


def _handle_line(interview: Interview, line: str) -> None:
    if not line.startswith("/"):
        interview.ask(line, on_text=lambda text: click.echo(sanitize_text(text), nl=False))
        click.echo()
        return
    command, _, argument = line.partition(" ")
    match command:
        case "/options" | "/scale":
            question, *labels = argument.split("|")
            if not labels:
                raise UserError(f"Separate the options with |, as in: {command} Happy? | Yes | No")
            print_probabilities(interview.ask(question, labels, ordered=command == "/scale"))
        case "/memories":
            if not interview.replies:
                raise UserError("There is no reply yet. Ask a question first.")
            reply = interview.replies[-1]
            print_memories(reply.memories)
            print_lines(*([] if reply.memories else ["No memory was used."]), *reply.caveats)
        case "/wave":
            interview.set_wave(argument)
            print_lines(f"Now as of wave {interview.wave}.")
        case "/event":
            interview.add_event(argument)
            print_lines("Supposed from now on. This is a simulation, not a causal estimate.")
        case "/reset":
            interview.reset()
            print_lines("Dropped the earlier turns and the supposed events.")
        case "/save":
            print_lines(f"Saved {interview.save(argument.strip() or 'interview')}")
        case "/help":
            print_lines(*(f"{name:<10} {text}" for name, text in CHAT_COMMANDS.items()))
        case _:
            suggestion = format_suggestion(command, CHAT_COMMANDS)
            raise UserError(f"There is no command {command}.{suggestion} /help lists them.")


@click.command()
@options.run_directory
@click.option(
    "--port",
    metavar="P",
    type=click.IntRange(0, 65535),
    default=8400,
    help="The loopback port, or 0 for any free one.  [default: 8400]",
)
@click.option(
    "--api-key",
    metavar="KEY",
    envvar="LIFEMEM_API_KEY",
    help="The key that clients must send.  [default: $LIFEMEM_API_KEY, or a random one]",
)
@options.wave
@options.method
def serve(run_directory: Path, **arguments: Any) -> None:
    """Serve the agents to OpenAI-compatible clients on this computer.

    A request's `model` is a respondent's id. Requires the extra `serve`. Stop it with Ctrl-C.

    \b
    Example:
      lifemem serve results --port 8400
    """
    # The default Progress draws no bars, which would flicker with each request.
    with Study.open(run_directory) as study, suppress(KeyboardInterrupt):
        click.echo("Loading the models.", err=True)
        server = study.serve(**arguments)
        print_lines(f"Serving simulated agents at {server.url}")
        if not arguments["api_key"]:
            print_lines(f"API key: {server.api_key}")
        server.wait()
