"""Decodes prompts without recomputing what they share.

`decode_prompts` merges the common prefixes of one respondent's prompts. `LastTokenDecoder` shares
all but the last token of a prompt between respondents, for answer-only adapters.
"""

from collections import OrderedDict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby

import numpy as np

from lifemem_local.inference.llama import Context, Model, Span, create_layer_callback

type Tokens = tuple[int, ...]

MIN_SHARED_TOKENS = 8  # A shorter common run saves less than its extra batch costs.
MAX_PREFIX_CACHE_BYTES = 512 * 2**20


def softmax(logits: np.ndarray) -> np.ndarray:
    weights = np.exp(logits - logits.max(axis=-1, keepdims=True))
    return weights / weights.sum(axis=-1, keepdims=True)


def measure_common_prefix(prompts: Sequence[Tokens]) -> int:
    """Return the common prefix's length, leaving each prompt at least one token for its logits."""
    limit, first, last = min(map(len, prompts)) - 1, min(prompts), max(prompts)
    return next((index for index in range(limit) if first[index] != last[index]), limit)


def group_prompts(
    context: Context, prompts: Sequence[Tokens], reply_tokens: int = 0
) -> Iterator[list[int]]:
    """Yield groups of indices into `prompts`, in lexicographic order, that fit in `context`."""
    group: list[int] = []
    for index in sorted(range(len(prompts)), key=prompts.__getitem__):
        members = [prompts[member] for member in (*group, index)]
        prefix_length = measure_common_prefix(members)
        cell_count = prefix_length + sum(len(p) - prefix_length + reply_tokens for p in members)
        if group and (len(members) > context.max_sequences or cell_count > context.max_tokens):
            yield group
            group = []
        group.append(index)
    if group:
        yield group


def decode_prompts(context: Context, prompts: Sequence[Tokens]) -> np.ndarray:
    """Return the logits after each prompt of a group, which stays cached as sequences 0, 1, ...

    The prompts' prefix tree is decoded one level at a time. A sequence is copied only at its
    end, as recurrent layers require.
    """
    context.clear()  # Switching adapters keeps the cache, which is the previous respondent's.
    decoded = [0] * len(prompts)  # The number of tokens cached for each prompt.
    subtrees = [list(range(len(prompts)))]
    while subtrees:
        ends = [measure_common_prefix([prompts[index] for index in tree]) for tree in subtrees]
        prefixes = [
            Span(first, decoded[first], np.array(prompts[first][decoded[first] : end]))
            for (first, *_), end in zip(subtrees, ends, strict=True)
            if end > decoded[first] and len(prompts) > 1
        ]
        if prefixes:
            context.decode(prefixes)
        for prefix, tree in zip(prefixes, subtrees, strict=False):
            for index in tree:
                decoded[index] = prefix.start + len(prefix.inputs)
                if index != prefix.sequence:
                    context.copy_sequence(prefix.sequence, index)
        subtrees = [
            child for tree in subtrees for child in _split_subtree(prompts, tree, decoded[tree[0]])
        ]
    return context.decode(
        [
            Span(index, start, np.array(prompts[index][start:]), return_logits=True)
            for index, start in enumerate(decoded)
        ]
    )


def _split_subtree(prompts: Sequence[Tokens], indices: list[int], start: int) -> list[list[int]]:
    """Return the runs of prompts that share MIN_SHARED_TOKENS more tokens after `start`."""
    end = start + MIN_SHARED_TOKENS
    longer = [index for index in indices if len(prompts[index]) > end]
    runs = [list(run) for _, run in groupby(longer, key=lambda index: prompts[index][start:end])]
    return [run for run in runs if len(run) > 1]


def generate_replies(
    context: Context,
    prompts: Sequence[Tokens],
    max_tokens: int,
    temperature: float,
    seeds: Sequence[int],
    end_of_turn: int,
    on_token: Callable[[list[int]], None] | None = None,
) -> list[list[int]]:
    """Sample a reply to each prompt of a group, without its end token.

    `on_token` is called with a reply whenever a token is added to it.
    """
    replies: list[list[int]] = [[] for _ in prompts]
    rngs = [np.random.default_rng(seed) for seed in seeds]
    active, logits = list(range(len(prompts))), decode_prompts(context, prompts)
    while True:
        spans = []
        for index, row in zip(active, logits, strict=True):
            noise = temperature * rngs[index].gumbel(size=len(row)) if temperature else 0
            token = int((row + noise).argmax())
            if token == end_of_turn or context.model.is_end_token(token):
                continue
            replies[index].append(token)
            if on_token:
                on_token(replies[index])
            if len(replies[index]) < max_tokens:
                position = len(prompts[index]) + len(replies[index]) - 1
                spans.append(Span(index, position, np.array([token]), return_logits=True))
        if not spans:
            return replies
        active, logits = [span.sequence for span in spans], context.decode(spans)


@dataclass(frozen=True)
class PrefixCacheEntry:
    """The part of a prompt's computation that no answer-only adapter changes."""

    kv_state: np.ndarray  # The adapted layers' KV cache before the last token.
    last_input: np.ndarray  # The adapted layers' input at the last token.
    letter_probabilities: np.ndarray  # Under the base model.


class LastTokenDecoder:
    """Decodes with adapters that are active only at a prompt's last token.

    All earlier tokens, and all layers below `first_layer`, are computed once per prompt. Each
    respondent then costs one token per prompt in `top`, whose model has only the adapted layers
    and the letters' output rows. If `first_layer` is 0, `top` is a context of the base model.
    """

    def __init__(
        self, base: Model, top: Context, first_layer: int, max_tokens: int, letters: Sequence[int]
    ) -> None:
        self._states: list[np.ndarray] = []
        # Kept as an attribute because llama.cpp holds only a raw pointer to it.
        self._callback = create_layer_callback(
            first_layer - 1, base.hidden_size, self._states.append
        )
        self._base = Context(base, max_tokens, 1, self._callback)
        self._top = top
        self._letters = list(letters)
        self._letter_columns = slice(None) if first_layer else self._letters
        self._entries: OrderedDict[Tokens, PrefixCacheEntry] = OrderedDict()
        self._cached_bytes = 0
        self._loaded_group: list[Tokens] = []

    def decode(
        self, prompts: Sequence[Tokens], adapter: str, scale: float
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return the letters' logits with the adapter, and their probabilities without it."""
        logits, probabilities = [], []
        for group in self._group_prompts(prompts):
            entries = [self._get_entry(prompt) for prompt in group]
            self._load_group(group, entries)
            spans = [
                Span(index, len(group[index]) - 1, entry.last_input, return_logits=True)
                for index, entry in enumerate(entries)
            ]
            with self._top.apply_adapter(adapter, scale):
                logits.append(self._top.decode(spans)[:, self._letter_columns])
            probabilities += [entry.letter_probabilities for entry in entries]
        return np.concatenate(logits), np.array(probabilities)

    def _group_prompts(self, prompts: Sequence[Tokens]) -> Iterator[list[Tokens]]:
        group: list[Tokens] = []
        for prompt in prompts:
            cell_count = sum(map(len, group)) + len(prompt)
            if len(group) == self._top.max_sequences or cell_count > self._top.max_tokens:
                yield group
                group = []
            group.append(prompt)
        yield group

    def _load_group(self, group: list[Tokens], entries: list[PrefixCacheEntry]) -> None:
        """Put the top context in a state that depends, bit for bit, only on `group`."""
        if group == self._loaded_group and not self._top.model.is_hybrid:
            for index, prompt in enumerate(group):
                self._top.truncate_sequence(index, len(prompt) - 1)
            return
        self._top.clear()
        for index, entry in enumerate(entries):
            self._top.restore_sequence(index, entry.kv_state)
        self._loaded_group = group

    def _get_entry(self, prompt: Tokens) -> PrefixCacheEntry:
        """Look up or compute an entry, evicting the least recently used ones."""
        if prompt not in self._entries:
            self._entries[prompt] = self._compute_entry(prompt)
            self._cached_bytes += self._entries[prompt].kv_state.nbytes
        self._entries.move_to_end(prompt)
        entry = self._entries[prompt]
        while self._cached_bytes > MAX_PREFIX_CACHE_BYTES:
            self._cached_bytes -= self._entries.popitem(last=False)[1].kv_state.nbytes
        return entry

    def _compute_entry(self, prompt: Tokens) -> PrefixCacheEntry:
        """Decode `prompt` alone, because other prompts in its batch would change the rounding."""
        self._states.clear()
        self._base.clear()
        logits = self._base.decode([Span(0, 0, np.array(prompt), return_logits=True)])[0]
        inputs = np.concatenate(self._states) if self._states else np.array(prompt)
        self._loaded_group = []
        self._top.clear()
        self._top.decode([Span(0, 0, inputs[:-1])])
        return PrefixCacheEntry(
            self._top.save_sequence(0), inputs[-1:].copy(), softmax(logits)[self._letters]
        )
