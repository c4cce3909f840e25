"""`lifemem models`: lists, downloads and removes models, and copies them to offline computers."""

from collections.abc import Sequence
from pathlib import Path

import click

from lifemem_local.cli import options
from lifemem_local.cli.terminal import TerminalProgress, print_lines, print_table
from lifemem_local.core.formatting import format_bytes
lazy from lifemem_local.models.cache import get_cache_directory
lazy from lifemem_local.models.transfer import measure_conversion_bytes
lazy from lifemem_local.study import Study

study_option = click.option(
    "--study", "study_path", type=options.FILE, help="Add the models that this study file uses."
)


@click.group(invoke_without_command=True)
@click.pass_context
def models(context: click.Context) -> None:
    """List, download, remove and transfer models.

    \b
    Examples:
      lifemem models
      lifemem models download Qwen/Qwen3-0.6B
      lifemem models pack /media/stick/models
    """
    if context.invoked_subcommand is None:
        context.invoke(list_models)


@models.command("list")
def list_models() -> None:
    """Show the installed models, and others that are known to work.

    \b
    Example:
      lifemem models list
    """
    installed, known = Study.models(), Study.list_known_models()
    rows = [(row.name, row.kind, format_bytes(row.size)) for row in installed.itertuples()]
    print_table(("On this computer", "Type", "Size"), rows)
    missing = known[~known["name"].isin(installed["name"])]
    print_table(
        ("Language models to download", "Least memory to train"),
        [(row.name, format_bytes(row.training_memory)) for row in missing.itertuples()],
    )
    if byte_count := measure_conversion_bytes():
        directory = get_cache_directory("converted")
        print_lines(f"Conversions take {format_bytes(byte_count)} in {directory}.")


@models.command()
@click.argument("names", nargs=-1)
@study_option
def download(names: tuple[str, ...], study_path: Path | None) -> None:
    """Download models from Hugging Face. With no NAMES, the default ones.

    \b
    Examples:
      lifemem models download
      lifemem models download --study study.toml
    """
    paths = Study.download_models(*_select_names(names, study_path), progress=TerminalProgress())
    print_lines(*(f"{name} is in {path}" for name, path in paths.items()))


@models.command()
@click.argument("name")
@options.yes
def remove(name: str, yes: bool) -> None:
    """Delete a downloaded model and its conversions. Of your own files, only the conversions.

    \b
    Example:
      lifemem models remove Qwen/Qwen3-0.6B
    """
    freed_bytes = Study.remove_model(name, confirm=None if yes else _confirm_removal)
    print_lines(f"Removed {name}, freeing {format_bytes(freed_bytes)}.")


@models.command()
@click.argument("directory", metavar="DIR", type=options.DIRECTORY)
@click.argument("names", nargs=-1)
@study_option
def pack(directory: Path, names: tuple[str, ...], study_path: Path | None) -> None:
    """Copy models into DIR, for another computer. With no NAMES, the default ones.

    \b
    Example:
      lifemem models pack /media/stick/models --study study.toml
    """
    selected_names = _select_names(names, study_path)
    packed_names = Study.pack_models(directory, *selected_names, progress=TerminalProgress())
    print_lines(f"Packed {', '.join(packed_names)}.")
    print_lines(f"On the other computer: lifemem models unpack {directory}")


@models.command()
@click.argument("directory", metavar="DIR", type=options.PATH)
def unpack(directory: Path) -> None:
    """Verify and install the models that `pack` put in DIR.

    \b
    Example:
      lifemem models unpack /media/stick/models
    """
    names = Study.unpack_models(directory, progress=TerminalProgress())
    print_lines(*(f"{name} is ready." for name in names))


def _select_names(names: tuple[str, ...], study_path: Path | None) -> list[str]:
    study_names = Study(study_path).model_names if study_path else []
    if study_path and not names and not study_names:
        raise click.UsageError(f"{study_path} uses no model from Hugging Face.")
    return list(dict.fromkeys([*names, *study_names]))


def _confirm_removal(paths: Sequence[Path]) -> bool:
    print_lines(*map(str, paths))
    return click.confirm("Delete these? Other programs share Hugging Face's cache.", abort=True)
