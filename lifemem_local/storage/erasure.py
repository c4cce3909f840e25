"""Erases a respondent from the database, keeping a salted hash to exclude them from later runs."""

import hashlib
import secrets
from collections.abc import Iterable

from lifemem_local.core.errors import RunError
from lifemem_local.storage.database import Store

ERASURE_COUNT = "erasure_count"  # Tells open sessions to discard what they have loaded.


def select_forgotten(store: Store, respondent_ids: Iterable[str]) -> list[str]:
    hashes = {row[0] for row in store.connection.execute("SELECT salted_hash FROM forgotten")}
    if not hashes:
        return []
    salt = store.get_metadata("salt")
    return [id_ for id_ in respondent_ids if _hash_id(id_, salt) in hashes]


def record_seen(store: Store, respondent_ids: Iterable[str]) -> None:
    """Record each id's hash, so that `forget` accepts it after it has left the data."""
    with store.transaction():
        salt = store.get_metadata("salt") or secrets.token_hex(16)
        seen = set(store.get_metadata("seen") or ())
        if new_hashes := {_hash_id(id_, salt) for id_ in respondent_ids} - seen:
            store.set_metadata("salt", salt)
            store.set_metadata("seen", sorted(seen | new_hashes))


def was_seen(store: Store, respondent: str) -> bool:
    seen = store.get_metadata("seen")
    return bool(seen) and _hash_id(respondent, store.get_metadata("salt")) in seen


def erase_respondent(store: Store, respondent: str, in_survey: bool) -> None:
    """Delete the respondent's rows and every result derived from them, except the panel."""
    with store.connection as connection:
        connection.execute(
            """
            DELETE FROM derived WHERE key IN (SELECT key FROM derived_from WHERE person = :person)
                OR (from_everyone AND :in_survey);
            DELETE FROM notes WHERE person = :person;
            DELETE FROM typed_profiles WHERE person = :person;
            DELETE FROM poll_answers WHERE person = :person;
            -- A poll of this respondent alone has their answers in its filter.
            DELETE FROM polls WHERE name NOT IN (SELECT poll FROM poll_answers)
            """,
            {"person": respondent, "in_survey": in_survey},
        )
        delete_embedded_texts(store)
        store.set_metadata(ERASURE_COUNT, (store.get_metadata(ERASURE_COUNT) or 0) + 1)
        if in_survey:
            salted_hash = _hash_id(respondent, store.get_metadata("salt"))
            connection.execute("REPLACE INTO forgotten VALUES (?)", [salted_hash])


def delete_embedded_texts(store: Store) -> None:
    """Delete all texts, since none records its source. Embedding them again takes seconds."""
    store.connection.execute("DELETE FROM texts")


def delete_cached_predictions(store: Store, respondent: str) -> None:
    """Delete the cache entries that name `respondent` as a source, except adapters' records."""
    store.connection.execute(
        "DELETE FROM derived WHERE kind != 'adapter' "
        "AND key IN (SELECT key FROM derived_from WHERE person = ?)",
        [respondent],
    )


def purge_deleted_pages(store: Store) -> None:
    """Rebuild the file and empty its write-ahead log, so that no page keeps deleted data."""
    store.connection.execute("VACUUM")
    is_busy, _, _ = store.connection.execute("PRAGMA wal_checkpoint(TRUNCATE)").get
    if is_busy:
        raise RunError(
            f"Another program is reading {store.path}, so its log still holds deleted data. "
            "Close that program and run the same command again."
        )


def _hash_id(respondent: str, salt: str) -> str:
    return hashlib.blake2b(respondent.encode(), key=bytes.fromhex(salt), digest_size=16).hexdigest()
