"""The `texts` and `embeddings` tables, and cosine similarity over them with sqlite-vec."""

import json
from collections.abc import Sequence
from itertools import batched

import numpy as np

from lifemem_local.core.types import Floats
from lifemem_local.storage.database import Store

QUERY_BATCH_SIZE = 500  # Each query is a result column, and SQLite allows 2,000.
MAX_TEMPORARY_TEXTS = 2000

_FROM_REQUESTED_TEXTS = """
    FROM json_each(:texts) AS requested
    CROSS JOIN texts ON texts.text = requested.value
    CROSS JOIN embeddings ON embeddings.text = texts.id AND encoder = :encoder
    ORDER BY requested.key
"""


def use_temporary_vectors(store: Store) -> None:
    """Shadow both tables with in-memory copies, so that this connection stores no new text.

    Call it before each operation: it evicts the new texts once there are MAX_TEMPORARY_TEXTS.
    The connection can no longer delete stored texts, so it must not be used for an erasure.
    """
    connection = store.connection
    if not connection.table_exists("temp", "texts"):
        with connection:
            connection.execute("""
                CREATE TEMP TABLE texts (
                    id INTEGER PRIMARY KEY, text TEXT UNIQUE, is_new INTEGER DEFAULT 1
                );
                CREATE INDEX temp.new_texts ON texts (is_new);
                CREATE TEMP TABLE embeddings (
                    encoder TEXT, text INTEGER REFERENCES texts ON DELETE CASCADE, vector BLOB,
                    PRIMARY KEY (text, encoder)
                );
                INSERT INTO temp.texts SELECT id, text, 0 FROM main.texts;
                INSERT INTO temp.embeddings SELECT * FROM main.embeddings;
            """)
    new_count = connection.execute("SELECT count(*) FROM temp.texts WHERE is_new = 1").get
    if new_count >= MAX_TEMPORARY_TEXTS:
        connection.execute("DELETE FROM temp.texts WHERE is_new = 1")


class VectorTable:
    """The stored vectors of the encoder whose content hash is `encoder_hash`."""

    def __init__(self, store: Store, encoder_hash: str) -> None:
        self._connection, self._encoder_hash = store.connection, encoder_hash

    def find_missing(self, texts: Sequence[str]) -> list[str]:
        return sorted(set(texts) - {text for (text,) in self._select("texts.text", texts)})

    def save_vectors(self, texts: Sequence[str], vectors: Floats) -> None:
        with self._connection:
            self._connection.executemany(
                "INSERT OR IGNORE INTO texts (text) VALUES (:text);"
                "INSERT OR IGNORE INTO embeddings "
                "SELECT :encoder, id, :vector FROM texts WHERE text = :text",
                [
                    {"text": text, "encoder": self._encoder_hash, "vector": vector.tobytes()}
                    for text, vector in zip(texts, vectors.astype(np.float32), strict=True)
                ],
            )

    def load_vectors(self, texts: Sequence[str]) -> Floats:
        blobs = self._select("vector", texts)
        return np.stack([np.frombuffer(blob, dtype=np.float32) for (blob,) in blobs])

    def compute_similarities(self, query_vectors: Floats, texts: Sequence[str]) -> Floats:
        """Return cosine similarities as [queries, texts]."""
        distances = []
        for batch in batched(query_vectors, QUERY_BATCH_SIZE, strict=False):
            queries = {f"query{index}": vector.tobytes() for index, vector in enumerate(batch)}
            columns = ", ".join(f"vec_distance_cosine(vector, :{name})" for name in queries)
            distances.append(np.array(self._select(columns, texts, **queries)).T)
        return 1 - np.vstack(distances)

    def _select(self, columns: str, texts: Sequence[str], **queries: bytes) -> list:
        bindings: dict[str, str | bytes] = {"texts": json.dumps(list(texts)), **queries}
        bindings["encoder"] = self._encoder_hash
        return self._connection.execute(
            f"SELECT {columns} {_FROM_REQUESTED_TEXTS}", bindings
        ).fetchall()
