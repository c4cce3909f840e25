"""The `lifemem` command: lists its subcommands, and maps errors to messages and exit codes."""

import atexit
import gc
import os
import sys
from typing import Any

import click

from lifemem_local.cli import agents, interviews, maintenance, models, poll, runs, surveys
from lifemem_local.core.errors import RunError, UserError, translate_storage_errors
from lifemem_local.version import VERSION

# In the order of `--help`, which is the order of use.
COMMANDS = {
    str(command.name): command
    for command in (
        *(runs.demo, surveys.init, surveys.check, surveys.events, surveys.reword),
        *(runs.run, runs.sweep, runs.report),
        *(interviews.show, agents.ask, interviews.chat, poll.poll, interviews.serve),
        *(agents.new, agents.remember, agents.train),
        *(maintenance.export, maintenance.forget, maintenance.prune),
        *(models.models, maintenance.doctor, maintenance.completion),
    )
}


class CommandGroup(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(self.commands)

    def main(self, *args: Any, **kwargs: Any) -> Any:
        try:
            with translate_storage_errors():
                return super().main(*args, **kwargs)
        except (UserError, RunError) as error:
            click.echo(f"Error: {error}", err=True)
            try:
                sys.stdout.flush()
            except OSError:
                sys.stdout = None  # Otherwise Python reports the full stdout again at exit.
            sys.exit(2 if isinstance(error, UserError) else 1)

    def invoke(self, ctx: click.Context) -> object:
        try:
            return super().invoke(ctx)
        except KeyboardInterrupt:
            click.echo("\nStopped. Finished work is kept: repeat the command to resume.", err=True)
            sys.exit(130)


@click.group(
    cls=CommandGroup, commands=COMMANDS, context_settings={"help_option_names": ["-h", "--help"]}
)
@click.version_option(VERSION, prog_name="lifemem")
def lifemem() -> None:
    """Survey agents built from real people's recorded lives, on this computer.

    \b
    Start with:
      lifemem demo
      lifemem init survey.dta
    """


def main() -> None:
    # The model libraries' progress bars and warnings would interleave with TerminalProgress.
    os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    # Those libraries allocate millions of long-lived objects on import. Scanning them at the
    # default threshold, and again at exit, would add a third to the start-up time.
    gc.set_threshold(200_000)
    atexit.register(_skip_final_collection)
    lifemem(prog_name="lifemem")


def _skip_final_collection() -> None:
    # Triton, which CUDA builds of torch import, prints warnings about uncollected objects.
    if "triton" not in sys.modules:
        gc.freeze()
