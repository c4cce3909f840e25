"""Embeds each distinct text once with sentence-transformers, and stores its vector."""

from collections.abc import Sequence
from functools import cached_property
from itertools import batched

lazy from sentence_transformers import SentenceTransformer
lazy from transformers.utils import logging

from lifemem_local.core.progress import Progress
from lifemem_local.core.types import Floats
from lifemem_local.models.download import resolve_model
from lifemem_local.storage.database import Store
from lifemem_local.storage.vectors import VectorTable

TEXTS_PER_COMMIT = 512


class Embeddings:
    def __init__(
        self, store: Store, encoder_name: str, progress: Progress, vector_hash: str = ""
    ) -> None:
        """A subclass that changes the vectors identifies them with `vector_hash`."""
        self._progress = progress
        self._files = resolve_model(encoder_name, progress)
        self.content_hash = self._files.content_hash
        self._table = VectorTable(store, vector_hash or self.content_hash)

    def embed(self, texts: Sequence[str]) -> Floats:
        """Return unit vectors as [texts, dimensions]."""
        self._embed_missing(texts)
        return self._table.load_vectors(texts)

    def compute_similarities(self, queries: Sequence[str], texts: Sequence[str]) -> Floats:
        """Return cosine similarities as [queries, texts]."""
        self._embed_missing(texts)
        return self._table.compute_similarities(self.embed(queries), texts)

    def compute_unstored_similarities(self, queries: Sequence[str], texts: Sequence[str]) -> Floats:
        """Like `compute_similarities`, for texts that must not reach the store."""
        return self.embed_unstored(queries) @ self.embed_unstored(texts).T

    def _embed_missing(self, texts: Sequence[str]) -> None:
        missing_texts = self._table.find_missing(texts)
        if not missing_texts:
            return
        with self._progress.stage("Embedding", len(missing_texts)) as advance:
            for batch in batched(missing_texts, TEXTS_PER_COMMIT, strict=False):
                self._table.save_vectors(batch, self.embed_unstored(batch))
                advance(len(batch))

    def embed_unstored(self, texts: Sequence[str]) -> Floats:
        """Like `embed`, but neither reads nor writes the store."""
        return self._encoder.encode(
            list(texts), batch_size=64, normalize_embeddings=True, show_progress_bar=False
        )

    @cached_property
    def _encoder(self) -> SentenceTransformer:
        logging.disable_progress_bar()
        return SentenceTransformer(
            str(self._files.path), device="cpu", model_kwargs={"use_safetensors": True}
        )
