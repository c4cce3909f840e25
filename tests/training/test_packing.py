import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from lifemem_local.training.packing import BLOCK_SIZE, pack_sequences

SEQUENCES = st.lists(st.lists(st.integers(0, 2), min_size=1, max_size=50), min_size=1, max_size=12)


@settings(derandomize=True, deadline=None, max_examples=60)
@given(SEQUENCES, st.integers(1, 200))
def test_each_token_attends_to_exactly_its_own_sequence(sequences, limit):
    numbers = []
    for pack in pack_sequences(sequences, limit):
        buckets = list(pack.bucket_blocks())
        blocks = {
            block: (bucket.keys[index], bucket.attention_mask[index])
            for bucket in buckets
            for index, block in enumerate(bucket.blocks)
        }
        assert (
            sum(len(bucket.blocks) for bucket in buckets)
            == len(pack.tokens) // BLOCK_SIZE
            == len(blocks)
        )
        for number, path in pack.paths.items():
            numbers.append(number)
            assert pack.tokens[path].tolist() == sequences[number]
            assert pack.positions[path].tolist() == list(range(len(path)))
            assert pack.find_ancestors(1)[path].tolist() == [len(pack.tokens), *path[:-1]]
            for index, row in enumerate(path):
                block, within = divmod(row, BLOCK_SIZE)
                keys, mask = blocks[block]
                assert keys[mask[within]].tolist() == path[: index + 1].tolist()
        assert len(pack.tokens) < max(limit, *map(len, sequences)) + BLOCK_SIZE
    assert sorted(numbers) == list(range(len(sequences)))


@settings(derandomize=True, deadline=None, max_examples=60)
@given(SEQUENCES)
def test_each_prefix_is_stored_once(sequences):
    (pack,) = pack_sequences(sequences, 1000)
    prefixes = {tuple(tokens[: index + 1]) for tokens in sequences for index in range(len(tokens))}
    assert len(np.unique(np.concatenate(list(pack.paths.values())))) == len(prefixes)
    assert len(pack.tokens) < len(prefixes) + BLOCK_SIZE
