"""The commands `export`, `forget`, `prune`, `doctor` and `completion`."""

import sys
from pathlib import Path

import click
from click.shell_completion import BashComplete, FishComplete, ZshComplete

from lifemem_local.cli import options
from lifemem_local.cli.terminal import TerminalProgress, print_lines, print_table
from lifemem_local.core.formatting import format_bytes
lazy from lifemem_local.study import Study

SHELLS = {"bash": BashComplete, "zsh": ZshComplete, "fish": FishComplete}


@click.command()
@options.run_directory
@click.option(
    "--format",
    "formats",
    metavar="F",
    multiple=True,
    help="csv, parquet, stata, spss, sqlite or charts; for an adapter gguf, peft or mlx.",
)
@click.option("--poll", metavar="NAME", help="Only this poll.")
@click.option("--respondent", metavar="ID", help="This respondent's adapter.")
@options.wave
@options.method
def export(run_directory: Path, formats: tuple[str, ...], **selection: str | None) -> None:
    """Write results, polls, charts or an adapter for other programs.

    Files go to DIR/export. With no options: the tables and polls as CSV, and the charts.

    \b
    Examples:
      lifemem export results --format stata
      lifemem export results --respondent 17 --format peft
    """
    print_lines(*map(str, options.open_run(run_directory).export(*formats, **selection)))


@click.command()
@options.run_directory
@click.argument("respondent")
@options.yes
def forget(run_directory: Path, respondent: str, yes: bool) -> None:
    """Permanently erase one respondent from a run directory.

    Their events, answers and adapters are deleted, and whatever was fitted to them is fitted again.
    Later runs in this directory exclude them. Your own data file is not changed.

    \b
    Example:
      lifemem forget results 17
    """
    if not yes:
        prompt = f"Erase {respondent} from {run_directory}? It cannot be undone."
        click.confirm(prompt, abort=True, err=True)
    options.open_run(run_directory).forget(respondent)
    print_lines(
        f"Erased {respondent} from all that lifemem keeps in {run_directory}.",
        "Your own data files are unchanged, wherever they are.",
    )


@click.command()
@options.run_directory
@options.yes
def prune(run_directory: Path, yes: bool) -> None:
    """Delete adapters that the last run no longer uses.

    Adapters from earlier settings stay on disk until you prune them.

    \b
    Example:
      lifemem prune results
    """
    study = options.open_run(run_directory)
    paths = study.prune(dry_run=True)
    if not paths:
        print_lines("Every adapter is in use.")
        return
    amount = f"{len(paths):,} adapters ({format_bytes(sum(path.stat().st_size for path in paths))})"
    if not yes:
        click.confirm(f"Delete {amount}?", abort=True, err=True)
    study.prune()
    print_lines(f"Deleted {amount}.")


@click.command()
@click.argument("run_directory", metavar="[DIR]", required=False, type=options.PATH)
@click.option("--self-test", is_flag=True, help="Also convert, train and serve the model.")
def doctor(run_directory: Path | None, self_test: bool) -> None:
    """Check this computer and a run directory, and say what to fix.

    Exits with 1 if anything needs fixing.

    \b
    Examples:
      lifemem doctor
      lifemem doctor runs/first --self-test
    """
    results = Study.doctor(run_directory, self_test=self_test, progress=TerminalProgress())
    rows = [(row.topic, "FIX" if row.fix else "ok", row.detail) for row in results.itertuples()]
    print_table(("Check", "State", "Found"), rows)
    fixes = dict.fromkeys(f"{row.topic}: {row.fix}" for row in results.itertuples() if row.fix)
    print_lines(*fixes or ["Nothing needs fixing."])
    if fixes:
        sys.exit(1)


@click.command()
@click.argument("shell", type=click.Choice(list(SHELLS)))
def completion(shell: str) -> None:
    """Print the script that completes commands when you press Tab.

    \b
    Example, for ~/.zshrc:
      eval "$(lifemem completion zsh)"
    """
    root = click.get_current_context().find_root().command
    click.echo(SHELLS[shell](root, {}, "lifemem", "_LIFEMEM_COMPLETE").source())
