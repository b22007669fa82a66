import numpy as np

from pipeline.engine.kv.prefix_ids import NO_ID, PrefixIds


def test_an_id_never_stands_for_two_prefixes_however_many_are_forgotten():
    ids, random, meanings = PrefixIds(2, 2), np.random.default_rng(0), {NO_ID: []}
    for _ in range(2000):
        tokens = random.integers(0, 2, random.integers(8), np.int32)
        prefix_id = ids.of(tokens, ids.of_blocks(tokens))
        assert meanings.setdefault(prefix_id, tokens.tolist()) == tokens.tolist()
    assert 2**8 < len(meanings) < 2000


def test_a_prefix_keeps_its_id_and_looking_one_up_adds_none():
    ids, tokens = PrefixIds(100, 16), np.arange(70, dtype=np.int32)
    blocks = ids.of_blocks(tokens)
    assert ids.of_blocks(tokens[:40]).tolist() == blocks[:2].tolist()
    assert ids.of(tokens, blocks, add=False) == ids.of(tokens, blocks, add=False) == NO_ID
    assert ids.of(tokens, blocks) == ids.of(tokens, blocks, add=False) != NO_ID
