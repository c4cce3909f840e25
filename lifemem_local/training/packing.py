"""Packs token sequences into prefix trees, so that each shared prefix is computed once."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import takewhile
from operator import eq

import numpy as np
from numpy.typing import NDArray

from lifemem_local.core.types import Ints

BLOCK_SIZE = 32  # Queries that attend together. Packs are padded to it, so few shapes occur.
KEY_COUNT_MULTIPLE = 16
MIN_BUCKET_FILL = 0.6  # A block that needs at most this fraction of a bucket's keys starts another.


@dataclass(frozen=True, eq=False)
class BlockBucket:
    """Blocks of queries that attend to a similar number of keys."""

    blocks: Ints
    keys: Ints  # [block, key]: the rows of the pack that each block attends to.
    attention_mask: NDArray[np.bool_]  # [block, query, key]


@dataclass(frozen=True, eq=False)
class Pack:
    """A tree of tokens in depth-first order. A token attends to itself and its ancestors."""

    tokens: Ints
    positions: Ints
    attention_mask: NDArray[np.bool_]  # [query, key]
    paths: Mapping[int, Ints]  # The rows of each sequence's tokens, by the sequence's index.

    def bucket_blocks(self) -> Iterator[BlockBucket]:
        """Group the blocks. Each attends to one branch, so its cost is independent of pack size."""
        mask = self.attention_mask.reshape(-1, BLOCK_SIZE, len(self.tokens))
        is_needed = np.asarray(mask.any(axis=1))
        key_counts = -(-is_needed.sum(axis=1) // KEY_COUNT_MULTIPLE) * KEY_COUNT_MULTIPLE
        remaining = np.ones(len(key_counts), dtype=bool)
        while remaining.any():
            maximum = key_counts[remaining].max()
            (blocks,) = np.nonzero(remaining & (key_counts > maximum * MIN_BUCKET_FILL))
            keys = np.argsort(~is_needed[blocks], axis=1, kind="stable")[:, :maximum]
            yield BlockBucket(blocks, keys, np.take_along_axis(mask[blocks], keys[:, None], axis=2))
            remaining[blocks] = False

    def find_ancestors(self, distance: int) -> Ints:
        """Return the row `distance` positions before each token, or `len(tokens)` if none."""
        matches = self.attention_mask & (self.positions == self.positions[:, None] - distance)
        return np.where(matches.any(axis=1), matches.argmax(axis=1), len(self.tokens))


def pack_sequences(sequences: Sequence[Sequence[int]], max_tokens: int) -> Iterator[Pack]:
    """Yield trees of at most `max_tokens` tokens. A longer sequence gets a tree of its own."""
    tokens: list[int] = []
    paths: dict[int, list[int]] = {}
    path: list[int] = []
    for index, sequence in sorted(enumerate(map(list, sequences)), key=lambda item: item[1]):
        previous = (tokens[row] for row in path)
        shared = sum(takewhile(bool, map(eq, previous, sequence, strict=False)))
        if shared < len(sequence) and len(tokens) + len(sequence) - shared > max_tokens and paths:
            yield _build_pack(tokens, paths)
            tokens, paths, shared = [], {}, 0
        path = [*path[:shared], *range(len(tokens), len(tokens) + len(sequence) - shared)]
        tokens += sequence[shared:]
        paths[index] = path
    if paths:
        yield _build_pack(tokens, paths)


def _build_pack(tokens: list[int], paths: dict[int, list[int]]) -> Pack:
    padded = np.pad(tokens, (0, -len(tokens) % BLOCK_SIZE))
    mask = np.eye(len(padded), dtype=bool)
    for path in paths.values():
        mask[np.ix_(path, path)] = np.tri(len(path), dtype=bool)
    rows = {index: np.array(path) for index, path in paths.items()}
    return Pack(padded, mask.sum(axis=1) - 1, mask, rows)
