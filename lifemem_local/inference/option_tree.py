"""Scores options of any length as paths through the prefix tree of their tokens.

At each branch point, the next token's probability is renormalised over the tokens that continue an
option. A token that has no alternative counts as certain, so a long option is not penalised.
"""

from collections.abc import Mapping, Sequence

import numpy as np

from lifemem_local.core.types import Floats

type Tokens = tuple[int, ...]


def find_branches(replies: Sequence[Tokens]) -> dict[Tokens, Tokens]:
    """Map the empty prefix, and each prefix after which `replies` differ, to its next tokens.

    No reply may be a prefix of another.
    """
    next_tokens: dict[Tokens, dict[int, None]] = {}
    for reply in replies:
        for length, token in enumerate(reply):
            next_tokens.setdefault(reply[:length], {})[token] = None
    return {
        prefix: tuple(tokens)
        for prefix, tokens in next_tokens.items()
        if len(tokens) > 1 or not prefix
    }


def multiply_branches(
    replies: Sequence[Tokens], branch_probabilities: Mapping[Tokens, Mapping[int, float]]
) -> Floats:
    """Return each reply's probability, given each branch's probabilities by next token."""
    probabilities = np.ones(len(replies))
    for index, reply in enumerate(replies):
        for length, token in enumerate(reply):
            if branch := branch_probabilities.get(reply[:length]):
                probabilities[index] *= branch[token]
    return probabilities
