"""Atomic file writes."""

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from lifemem_local.core.errors import translate_storage_errors


def get_temporary_path(path: Path) -> Path:
    """The suffix is not just ".partial", which browsers and users also give their files."""
    return path.with_name(path.name + ".lifemem.partial")


@contextmanager
def write_atomically(path: Path, mode: int = 0o600) -> Iterator[Path]:
    """Yield a temporary path with permissions `mode`, then fsync it and rename it to `path`.

    A replaced file keeps its permissions. If the block raises, the temporary file is deleted and
    `path` is unchanged.
    """
    temporary_path = get_temporary_path(path)
    with translate_storage_errors(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            temporary_path.unlink(missing_ok=True)  # Left by a killed process.
            temporary_path.touch(mode)
            yield temporary_path
            with temporary_path.open("rb+") as file:
                os.fsync(file.fileno())
            if path.is_file(follow_symlinks=False):
                shutil.copymode(path, temporary_path)
            temporary_path.replace(path)
        finally:
            temporary_path.unlink(missing_ok=True)
