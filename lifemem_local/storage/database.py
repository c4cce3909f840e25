"""The SQLite database, with a cache of derived results keyed by a hash of their inputs."""

from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Literal

import apsw
import sqlite_vec

from lifemem_local.core.errors import translate_storage_errors
from lifemem_local.storage.codec import (
    Arrays,
    parse_arrays,
    parse_json,
    serialize_arrays,
    serialize_json,
)
from lifemem_local.storage.schema import migrate

# The ids of the respondents whose data a cache entry was computed from. `forget` deletes by them.
Sources = Collection[str] | Literal["everyone"]


class Store:
    def __init__(self, path: Path) -> None:
        self.path = path
        with translate_storage_errors(path):
            self._connect()

    def _connect(self) -> None:
        self.connection = apsw.Connection(str(self.path))
        self.connection.set_busy_timeout(30_000)
        self.connection.enable_load_extension(True)
        self.connection.load_extension(sqlite_vec.loadable_path())
        self.connection.enable_load_extension(False)
        migrate(self.connection)
        for pragma, value in [
            ("journal_mode", "wal"),
            ("synchronous", "normal"),
            ("foreign_keys", "on"),
            ("secure_delete", "on"),
            ("temp_store", "memory"),  # Or SQLite would spill survey data to a shared directory.
        ]:
            self.connection.pragma(pragma, value)

    def close(self) -> None:
        self.connection.close()

    @contextmanager
    def transaction(self) -> Iterator[apsw.Connection]:
        """Hold the database's write lock, and commit the block's changes unless it raises."""
        with self.connection:
            # A write takes the lock now. After a read, SQLite would fail instead of waiting for it.
            self.connection.execute("DELETE FROM facts WHERE false")
            yield self.connection

    def has(self, key: str) -> bool:
        return bool(self.connection.execute("SELECT 1 FROM derived WHERE key = ?", [key]).get)

    def load(self, key: str) -> Arrays | None:
        stored = self.connection.execute("SELECT arrays FROM derived WHERE key = ?", [key]).get
        return None if stored is None else parse_arrays(stored)

    def save(self, key: str, kind: str, arrays: Arrays, sources: Sources) -> None:
        """Save `arrays` under `key`, and commit unless a `transaction` is open."""
        stored = serialize_arrays(arrays)
        with self.connection:
            self.connection.execute(
                "INSERT INTO derived VALUES (?, ?, ?, ?) "
                "ON CONFLICT DO UPDATE SET arrays = excluded.arrays",
                [key, kind, sources == "everyone", stored],
            )
            if sources != "everyone":
                self.connection.executemany(
                    "INSERT OR IGNORE INTO derived_from VALUES (?, ?)",
                    [(key, respondent) for respondent in sources],
                )

    def delete(self, key: str) -> None:
        self.connection.execute("DELETE FROM derived WHERE key = ?", [key])

    def list_sources(self, kind: str) -> set[str]:
        """Return the respondents named among the sources of any entry of `kind`."""
        query = "SELECT DISTINCT person FROM derived_from JOIN derived USING (key) WHERE kind = ?"
        return {respondent for (respondent,) in self.connection.execute(query, [kind])}

    def list_keys(self, respondent: str) -> set[str]:
        """Return the keys of the entries that name `respondent` among their sources."""
        query = "SELECT key FROM derived_from WHERE person = ?"
        return {key for (key,) in self.connection.execute(query, [respondent])}

    def get_or_compute(
        self, key: str, kind: str, compute: Callable[[], Arrays], sources: Sources
    ) -> Arrays:
        arrays = self.load(key)
        if arrays is None:
            arrays = compute()
            self.save(key, kind, arrays, sources)
        return arrays

    def get_metadata(self, name: str) -> Any:
        stored = self.connection.execute("SELECT json FROM facts WHERE name = ?", [name]).get
        return None if stored is None else parse_json(stored)

    def set_metadata(self, name: str, value: Any) -> None:
        self.connection.execute("REPLACE INTO facts VALUES (?, ?)", [name, serialize_json(value)])

    def check_integrity(self) -> None:
        if (result := self.connection.execute("PRAGMA quick_check(1)").get) != "ok":
            raise apsw.CorruptError(result)
