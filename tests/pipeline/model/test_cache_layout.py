import pytest

from pipeline.errors import UsageError
from pipeline.model.cache_layout import lay_out
from pipeline.model.layers.layer import KVState, RecurrentState
from reprise_kernels.interface import DeltaHeads, Heads

FULL, LOCAL = KVState(Heads(32, 16, 128), 0), KVState(Heads(32, 16, 128), 1024)
WIDE, NARROW = KVState(Heads(32, 4, 512), 0), KVState(Heads(32, 16, 256), 1024)
DELTA = RecurrentState(DeltaHeads(16, 16, 128, 128, 4))


@pytest.mark.parametrize(
    ("states", "layers"),
    [
        ([FULL] * 30, [30]),
        ([LOCAL, FULL] * 12, [12, 12]),
        ([*[LOCAL] * 5, FULL] * 10 + [LOCAL] * 2, [11, 11, 11, 11, 8, 10]),
        ([*[NARROW] * 5, WIDE] * 10, [5] * 10 + [10]),
        ([*[NARROW] * 5, WIDE] * 10 + [NARROW._replace(window=0)], [2] * 25 + [5, 5, 1]),
    ],
    ids=["llama", "gpt-oss", "gemma3-27b", "gemma4-31b", "gemma4-31b with an EAGLE-3 head"],
)
def test_groups_fill_a_block_with_little_padding(states, layers):
    layout = lay_out(states)
    assert [group.layers for group in layout.groups] == layers
    held = [
        KVState(group.heads, window) for group, window in zip(*layout[:2], strict=True) for _ in range(group.layers)
    ]
    assert [held[index] for index in layout.cache_layers] == states
    assert sorted(layout.cache_layers) == list(range(len(states)))


def test_layers_that_share_or_recur_take_no_blocks():
    layout = lay_out([DELTA, LOCAL, FULL, DELTA, FULL._replace(source=2), LOCAL._replace(source=1)])
    assert [group.layers for group in layout.groups] == [1, 1]
    assert layout.cache_layers == (-1, 0, 1, -1, 1, 0)
    assert layout.slot_bytes == 2 * DELTA.heads.slot_bytes


@pytest.mark.parametrize(
    ("states", "error"), [([DELTA], "no attention layer"), ([FULL, LOCAL._replace(source=0)], "layer 1 cannot share")]
)
def test_what_cannot_be_laid_out_is_refused(states, error):
    with pytest.raises(UsageError, match=error):
        lay_out(states)
