"""Parameters that several commands share, and the `Study` that they describe."""

from collections.abc import Iterable
from functools import partial
from pathlib import Path

import click

from lifemem_local.cli.terminal import TerminalProgress
lazy from lifemem_local.study import Study

PATH = click.Path(path_type=Path)
FILE = click.Path(path_type=Path, dir_okay=False)
DIRECTORY = click.Path(path_type=Path, file_okay=False)

study_path = click.argument("study_path", metavar="STUDY", type=PATH)
run_directory = click.argument("run_directory", metavar="DIR", type=PATH)
out = partial(click.option, "--out", metavar="DIR", type=PATH, help="The run directory.")
wave = click.option("--wave", metavar="W", help="As of this wave.  [default: the last]")
method = click.option("--method", metavar="M", help="A method of the run.  [default: its best]")
methods = click.option("--methods", metavar="A,B", help='Methods to compare, or "all".')
task = click.option("--task", metavar="T", help="unasked, impute or forecast.")
respondents = click.option("--respondents", metavar="N", help='Sample size, or "all".')
seed = click.option("--seed", metavar="S", help="The seed of every random draw.")
overrides = click.option(
    "--set", "overrides", metavar="KEY=VALUE", multiple=True, help="Override any key of the study."
)
as_json = click.option("--json", "as_json", is_flag=True, help="Print JSON, for scripts.")
yes = click.option("--yes", is_flag=True, help="Do not ask for confirmation.")


def parse_assignments(assignments: Iterable[str]) -> dict[str, str]:
    """Parse the KEY=VALUE arguments of `--set`."""
    values = {}
    for assignment in assignments:
        key, separator, value = (part.strip() for part in assignment.partition("="))
        if not separator or key in values:
            raise click.BadParameter(
                f'"{assignment}": give each key once, as in memory.top_k=10', param_hint="--set"
            )
        values[key] = value
    return values


def load_study(path: Path, assignments: Iterable[str] = (), **design: str | None) -> Study:
    """Load a study file. The `design` options take precedence over the `--set` assignments."""
    changes = parse_assignments(assignments)
    changes |= {f"design.{key}": value for key, value in design.items() if value is not None}
    return Study(path, changes=changes, progress=TerminalProgress())


def open_run(directory: Path) -> Study:
    """Open a run directory until the current command ends."""
    study = Study.open(directory, progress=TerminalProgress())
    return click.get_current_context().with_resource(study)
