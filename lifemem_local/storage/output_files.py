"""Tracks which files in a run directory lifemem wrote, so that it changes no other file.

The manifest is a list of relative paths in the store's metadata. A path enters it before the file
appears, so `forget` also finds the files of a killed command. Only the holder of the run
directory's write lock may call the functions that change files.
"""

import errno
import os
import re
import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from lifemem_local.core.errors import UserError
from lifemem_local.core.files import get_temporary_path, write_atomically
from lifemem_local.storage.database import Store
from lifemem_local.storage.polls import list_poll_names

RESULT_FILES = (
    "answers.csv",
    "probabilities.csv",
    "metrics.csv",
    "comparisons.csv",
    "ablations.csv",
    "self_assessment.csv",
    "report.html",
)
SWEEP_FILES = ("sweep.csv", "sweep.svg")
SUBDIRECTORIES = ("adapters", "polls", "export")
STAGING_DIRECTORY = ".lifemem-staging"

_MANIFEST = "output_files"
_ADAPTER_NAME = re.compile(r"[0-9a-f]{32}\.gguf(?P<temporary>.*\.partial)?")
_ADAPTER_MARKER = b"lifemem.base_identity"  # A metadata key in each adapter's GGUF header.


@contextmanager
def stage_output_files(store: Store) -> Iterator[Path]:
    """Yield an empty directory, then move its files to the same paths in the run directory.

    Nothing is moved if the block raises or if a destination is not in the manifest.
    """
    run_directory = store.path.parent
    staging_directory = run_directory / STAGING_DIRECTORY
    staging_directory.mkdir(mode=0o700)
    try:
        yield staging_directory
        files = [path for path in sorted(staging_directory.rglob("*")) if path.is_file()]
        names = [path.relative_to(staging_directory) for path in files]
        check_output_paths(store, names)
        _save_manifest(store, {*_load_manifest(store), *names, *map(get_temporary_path, names)})
        for file, name in zip(files, names, strict=True):
            for parent in reversed(name.parents):
                (run_directory / parent).mkdir(mode=0o700, exist_ok=True)
            file.chmod(0o600)
            _move_file(file, run_directory / name)
    finally:
        shutil.rmtree(staging_directory)


def _move_file(source: Path, destination: Path) -> None:
    """Replace `destination` atomically, even if its directory is a link to another disk."""
    try:
        source.replace(destination)
    except OSError as error:
        if error.errno != errno.EXDEV:
            raise
        with write_atomically(destination) as temporary_path:
            shutil.copyfile(source, temporary_path)


def check_output_paths(store: Store, names: Iterable[str | Path]) -> None:
    """Raise `UserError` if writing one of the relative paths would replace a user's file."""
    manifest, run_directory = _load_manifest(store), store.path.parent
    for name in map(Path, names):
        if name not in manifest:
            check_path_unused(run_directory / name)
        for parent in name.parents:
            if not (run_directory / parent).is_dir():
                check_path_unused(run_directory / parent)


def check_path_unused(path: Path) -> None:
    if os.path.lexists(path):
        raise UserError(
            f"{path} was not written by lifemem, and this command would overwrite it. "
            "Move it, or use another directory."
        )


def delete_output_files(store: Store, *patterns: str, exclude: str = "") -> None:
    """Delete the manifest's files that match a glob pattern, and directories that this empties.

    Files that match the pattern `exclude` are kept.
    """
    manifest, run_directory = _load_manifest(store), store.path.parent
    names = {name for name in manifest if any(map(name.full_match, patterns))}
    names = {name for name in names if not name.full_match(exclude)}
    for name in names:
        (run_directory / name).unlink()
        for parent in name.parents[:-1]:
            with suppress(OSError):  # It is not empty, or is a symbolic link.
                (run_directory / parent).rmdir()
    _save_manifest(store, manifest - names)


def refresh_manifest(store: Store) -> None:
    """Remove a killed command's staged files, and drop missing files from the manifest."""
    with suppress(FileNotFoundError):
        shutil.rmtree(store.path.parent / STAGING_DIRECTORY)
    _save_manifest(store, _load_manifest(store))


def list_adapter_files(store: Store) -> list[Path]:
    """Return the trained adapters, including those left incomplete or without a database row."""
    return [
        path
        for path in sorted(store.path.parent.glob("adapters/*"))
        if (match := _ADAPTER_NAME.fullmatch(path.name))
        and path.is_file()
        and (store.has(get_adapter_key(path)) or match["temporary"] or _has_adapter_marker(path))
    ]


def delete_adapter_files(store: Store, paths: Iterable[Path]) -> None:
    for path in paths:
        path.unlink()
        if path.suffix == ".gguf":  # A temporary file shares its key with the complete adapter.
            store.delete(get_adapter_key(path))


def get_adapter_key(path: Path) -> str:
    return path.name.partition(".")[0]


def _has_adapter_marker(path: Path) -> bool:
    with path.open("rb") as file:
        return _ADAPTER_MARKER in file.read(4096)


def _load_manifest(store: Store) -> set[Path]:
    """Return the recorded paths that are still regular files. lifemem writes no symbolic link."""
    names = store.get_metadata(_MANIFEST)
    paths = {
        store.path.parent / name: Path(name)
        for name in (_infer_manifest(store) if names is None else names)
    }
    return {name for path, name in paths.items() if path.is_file(follow_symlinks=False)}


def _save_manifest(store: Store, names: set[Path]) -> None:
    store.set_metadata(_MANIFEST, sorted(name.as_posix() for name in names))


def _infer_manifest(store: Store) -> list[str]:
    """For a directory from before the manifest, match the names that its contents could produce."""
    run_directory, table_suffix = store.path.parent, r"\.(csv|parquet|dta|sav)"
    patterns = [
        rf"(polls/{name}\.csv|export/poll-{name}{table_suffix})" for name in list_poll_names(store)
    ]
    if store.get_metadata("settings"):
        patterns.append(
            r"export/adapter-lifemem[\w-]+(\.gguf|-(peft|mlx)/"
            r"(adapter_config\.json|adapter_model\.safetensors|adapters\.safetensors))"
        )
    if store.get_metadata("run"):
        tables = "|".join(name.removesuffix(".csv") for name in RESULT_FILES[:-1])
        patterns += [
            *map(re.escape, RESULT_FILES),
            rf"export/({tables}){table_suffix}",
            r"export/charts/(methods-(personal|crowds|groups)|calibration|diagnostic-\d+"
            r"|(parts|self-assessment|adapters)-lifemem[\w-]*|(shares|transitions)-\d[\w-]*)"
            r"\.(svg|pdf)",
        ]
    if store.get_metadata("seen") and _is_sweep_table(run_directory / SWEEP_FILES[0]):
        patterns += map(re.escape, SWEEP_FILES)
    names = (
        path.relative_to(run_directory).as_posix()
        for pattern in ("*", "polls/*", "export/*", "export/*/*")
        for path in run_directory.glob(pattern)
    )
    regex = re.compile(rf"({'|'.join(patterns)})(\.partial)?")
    return list(filter(regex.fullmatch, names)) if patterns else []


def _is_sweep_table(path: Path) -> bool:
    return path.is_file() and path.read_bytes().startswith(b"setting,value_of_setting,")
