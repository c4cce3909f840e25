"""The user's cache folder, which holds things made from models and never from respondents."""

import hashlib
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from platformdirs import user_cache_path
lazy from filelock import FileLock

from lifemem_local.core.errors import translate_storage_errors
from lifemem_local.core.hashing import compute_cache_key

QUICK_TO_HASH = 16 * 2**20
SHA256_HEX_LENGTH = 64


def get_cache_directory(part: str) -> Path:
    return Path(os.environ.get("LIFEMEM_CACHE") or user_cache_path("lifemem-local")) / part


def get_conversion_directory(identity: str) -> Path:
    """Where the conversions of one model are kept."""
    return get_cache_directory("converted") / identity


@contextmanager
def create_cache_entry(path: Path) -> Iterator[Path | None]:
    """Yields a name to make a shared file or folder under, or None where it is there already.

    A second process waits for the first. What a killed one left behind is cleared away.
    """
    if path.exists():
        yield None
        return

    workroom = path.with_name(path.name + ".partial")
    path.parent.mkdir(parents=True, exist_ok=True)
    with translate_storage_errors(path), FileLock(path.with_name(path.name + ".lock")):
        if path.exists():
            yield None
            return
        shutil.rmtree(workroom, ignore_errors=True)
        workroom.mkdir()
        try:
            yield workroom / path.name
            (workroom / path.name).replace(path)
        finally:
            shutil.rmtree(workroom)


def compute_sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def get_content_hash(path: Path) -> str:
    """A file's SHA-256. That of a large file is remembered until the file changes."""
    status = path.stat()
    if status.st_size < QUICK_TO_HASH:
        return compute_sha256(path)
    version = compute_cache_key(
        path.resolve(), status.st_size, status.st_mtime_ns, status.st_ctime_ns
    )
    note = get_cache_directory("hashes") / version
    if note.exists() and len(digest := note.read_text()) == SHA256_HEX_LENGTH:
        return digest
    digest = compute_sha256(path)
    with suppress(OSError):  # On a full or read-only cache, the next call hashes the file again.
        note.parent.mkdir(parents=True, exist_ok=True)
        note.write_text(digest)
    return digest
