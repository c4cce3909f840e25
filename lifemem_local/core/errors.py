"""The exceptions whose messages are shown to users, without a traceback."""

import errno
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from difflib import get_close_matches
from pathlib import Path

lazy import apsw

_DISK_FULL_ERRNOS = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
_READ_ONLY_ERRNOS = (errno.EROFS, errno.EACCES, errno.EPERM)
_DISK_FULL = (
    "The disk is full or failing. Finished work is kept: free some space and repeat the command."
)
_READ_ONLY = "The location is read-only or access is denied. Check its permissions, or use a copy."


class UserError(Exception):
    """Invalid input. Each of `problems` names the file, the location in it and the remedy."""

    def __init__(self, *problems: str) -> None:
        super().__init__("\n".join(problems))
        self.problems = problems


class RunError(Exception):
    """A system failure, such as a full disk or a crashed worker. Finished work is kept."""


@contextmanager
def translate_storage_errors(path: Path | None = None) -> Iterator[None]:
    """Convert file system and SQLite errors to `RunError`, or to `UserError` for corruption.

    `path` is named in the message, because SQLite's errors and failed writes carry no file name.
    Also usable as a decorator.
    """
    try:
        yield
    except BrokenPipeError:
        raise  # The reader closed the pipe, as `head` does. Click exits without a message.
    except OSError as error:
        target = path or error.filename or "the output"
        reason = error.strerror or error
        if error.errno in _DISK_FULL_ERRNOS:
            raise RunError(f"Cannot write {target} ({reason}). {_DISK_FULL}") from error
        advice = _READ_ONLY if error.errno in _READ_ONLY_ERRNOS else "Check the path and its disk."
        raise RunError(f"Cannot access {error.filename or target} ({reason}). {advice}") from error
    except apsw.Error as error:
        target = path or "study.db"
        # SQLite rolls back by itself after an I/O error, so the explicit rollback fails as well.
        cause = error
        while isinstance(cause.__context__, apsw.Error):
            cause = cause.__context__
        match cause:
            case apsw.CorruptError() | apsw.NotADBError():
                raise UserError(
                    f"{target} is damaged or is not a lifemem database ({cause}). Restore it from "
                    "a backup, or run the study again in another directory."
                ) from error
            case apsw.FullError() | apsw.IOError():
                raise RunError(f"Cannot write {target} ({cause}). {_DISK_FULL}") from error
            case apsw.ReadOnlyError() | apsw.CantOpenError() | apsw.PermissionsError():
                raise RunError(f"Cannot write {target} ({cause}). {_READ_ONLY}") from error
            case apsw.BusyError():
                raise RunError(f"{target} is locked by another program. Close it.") from error
        raise


def format_suggestion(name: str, valid_names: Iterable[str]) -> str:
    """Suggest the closest of `valid_names`, with a leading space. Empty if none is close."""
    spellings = {candidate.casefold(): candidate for candidate in valid_names}
    matches = get_close_matches(name.casefold(), spellings, n=1)
    return f' Did you mean "{spellings[matches[0]]}"?' if matches else ""
