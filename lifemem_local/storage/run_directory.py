"""Creates, opens and locks a run directory.

There are two locks, and the operating system releases both when their process ends:

- The write lock admits one command that changes output files, such as `run`, `poll` or `export`.
- The data lock is shared by all operations on a session, such as `ask`, and is exclusive during an
  erasure. So no operation that has loaded a respondent's data can write after its erasure.
"""

import time
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from pathlib import Path

import apsw

from lifemem_local.core.errors import UserError, translate_storage_errors
from lifemem_local.core.progress import Progress
from lifemem_local.storage.database import Store
from lifemem_local.storage.output_files import (
    RESULT_FILES,
    SUBDIRECTORIES,
    SWEEP_FILES,
    check_path_unused,
    refresh_manifest,
)

DATABASE = "study.db"
WRITE_LOCK = ".lifemem-write.lock"
DATA_LOCK = ".lifemem-data.lock"
DATA_LOCK_TIMEOUT_SECONDS = 600


def open_store(run_directory: Path, create: bool = False) -> Store:
    """Open the directory's database. With `create`, create both if they are missing."""
    if create and not _has_database(run_directory):
        _create_run_directory(run_directory)
    else:
        _require_database(run_directory)
    return Store(run_directory / DATABASE)


def _has_database(run_directory: Path) -> bool:
    path = run_directory / DATABASE
    return path.is_file() and path.stat().st_size > 0


def _require_database(run_directory: Path) -> None:
    if not _has_database(run_directory):
        raise UserError(
            f"{run_directory} holds no agents. Build some with `lifemem run STUDY --out "
            f"{run_directory}` or `lifemem new {run_directory} NAME --profile TEXT`."
        )


def _create_run_directory(run_directory: Path) -> None:
    """An existing directory keeps its mode. The files that lifemem writes there are private."""
    database = run_directory / DATABASE
    for name in RESULT_FILES + SWEEP_FILES + SUBDIRECTORIES:
        check_path_unused(run_directory / name)
    if not database.is_file(follow_symlinks=False):
        check_path_unused(database)
    try:
        run_directory.mkdir(mode=0o700, parents=True, exist_ok=True)
        database.touch(mode=0o600)
        database.chmod(0o600)  # It may have existed, empty. SQLite gives its log the same mode.
    except OSError as error:
        raise UserError(
            f"Cannot use {run_directory} as a run directory: {error.strerror}. Choose another."
        ) from error


@contextmanager
def lock_run_directory(run_directory: Path, create: bool = False) -> Iterator[Store]:
    """Take the write lock and yield the open `Store`. Raise `UserError` if the lock is held."""
    with (
        translate_storage_errors(run_directory / DATABASE),
        closing(open_store(run_directory, create)) as store,
        _acquire_lock(run_directory / WRITE_LOCK, exclusive=True),
    ):
        refresh_manifest(store)
        yield store


def is_locked(run_directory: Path) -> bool:
    """Return whether a command holds the write lock."""
    if not (run_directory / WRITE_LOCK).exists():
        return False
    try:
        with _acquire_lock(run_directory / WRITE_LOCK, exclusive=False):
            return False
    except UserError:
        return True
    except OSError:  # No command can write to a read-only directory.
        return False


@contextmanager
def lock_respondent_data(
    run_directory: Path, progress: Progress, *, exclusive: bool = False
) -> Iterator[None]:
    """Take the data lock, waiting for it. An exclusive request blocks later shared ones."""
    _require_database(run_directory)
    deadline = time.monotonic() + DATA_LOCK_TIMEOUT_SECONDS

    def wait_for_retry(attempt: int) -> bool:
        if attempt == 0:
            progress.note(f"Waiting for another lifemem command in {run_directory} to finish.")
        time.sleep(0.05)
        return time.monotonic() < deadline

    with _acquire_lock(run_directory / DATA_LOCK, exclusive, wait_for_retry):
        yield


@contextmanager
def _acquire_lock(
    path: Path, exclusive: bool, busy_handler: Callable[[int], bool] | None = None
) -> Iterator[None]:
    """A transaction on an empty database is a portable reader-writer lock, between threads too."""
    path.touch(mode=0o600)
    with closing(apsw.Connection(str(path))) as connection:
        connection.set_busy_handler(busy_handler)
        try:
            connection.pragma("journal_mode", "memory")
            connection.execute("BEGIN EXCLUSIVE" if exclusive else "BEGIN")
            connection.execute("SELECT * FROM sqlite_schema").fetchall()
        except apsw.BusyError as error:
            raise UserError(
                f"Another lifemem command has locked {path.parent}. "
                "Wait for it to finish, then run this one again."
            ) from error
        yield
