from types import SimpleNamespace

import pytest

from pipeline.engine.kv.memory_budget import cache_shapes, check_model_fits, checking_room
from pipeline.errors import UsageError
from pipeline.model.cache_layout import CacheLayout
from pipeline.model.checkpoint import resolve
from pipeline.model.model_config import ModelConfig
from reprise_kernels.interface import Heads, KVGroup, Limits

GIB = 2**30
# A block of 1 MiB in each of two groups, a slot of 1/4 GiB, and 1/2 GiB for two steps' drafts.
LAYOUT = CacheLayout((KVGroup(16, Heads(8, 8, 128)),) * 2, (0, 128), (), GIB // 4, GIB // 2048)
MODEL = SimpleNamespace(cache_layout=LAYOUT, kv_bytes=2 * LAYOUT.token_bytes, weight_bytes=10 * GIB, draft_head=None)


BIG = SimpleNamespace(name="big", architecture=MODEL, weight_bytes=10 * GIB, exact=False, quantized={})
BIG.bytes_of = lambda name, shape: GIB


def device(free_gib):
    return SimpleNamespace(limits=Limits(512, 512, 8, 2**20), block_size=16, cache_budget=lambda _: free_gib * GIB)


@pytest.mark.parametrize(("budget", "slots", "blocks"), [(0.75, 2, 256), (4, 8, 2048), (20, 24, 14_336)])
def test_states_take_up_to_half_of_the_budget_and_blocks_the_rest(budget, slots, blocks):
    [shape] = cache_shapes([MODEL], device(30), budget, 1.0)
    assert (shape.slots, shape.blocks) == (slots, blocks)


def test_the_default_budget_leaves_room_for_the_drafts_inputs_and_a_draft_model():
    shapes = cache_shapes([MODEL, MODEL], device(9), None, 1.0)
    assert [(shape.slots, shape.blocks) for shape in shapes] == [(8, 2048)] * 2


def test_a_draft_head_needs_room_for_its_weights_and_for_a_steps_states_and_logits():
    head = SimpleNamespace(aux_layers=(2, 5, 9), shapes=lambda: {"fc": (8, 8), "norm": (8,)})
    # Three copies of 512 rows of three states take 9/16 GiB, and eight rows of logits 7/16.
    model = SimpleNamespace(**vars(MODEL) | {"draft_head": head, "width": 2**15, "vocabulary": 7 * 2**21})
    assert cache_shapes([model], device(9), None, 1.0) == cache_shapes([MODEL], device(8), None, 1.0)
    with pytest.raises(UsageError, match=r"11\.0 GiB for its weights and at least 2\.0 GiB"):
        check_model_fits(SimpleNamespace(**vars(BIG) | {"architecture": model}), device(12), "cuda")


@pytest.mark.parametrize(
    ("budget", "problem"), [(0.25, "0.252 GiB less than the 0.502 GiB"), (12, "2.5 GiB more than the 9.5 GiB free")]
)
def test_a_cache_that_cannot_be_says_by_how_much(budget, problem):
    with pytest.raises(UsageError, match=problem):
        cache_shapes([MODEL], device(10), budget, 1.0)


def test_a_model_that_does_not_fit_says_by_how_much():
    check_model_fits(BIG, device(11.1), "cuda")
    with pytest.raises(UsageError, match=r"10\.0 GiB for its weights and at least 1\.0 GiB .* 3\.0 GiB too little"):
        check_model_fits(BIG, device(8), "cuda")


def test_a_model_that_fits_only_when_rounded_is_told_so_and_then_taken(tiny_model):
    plain, rounded = (resolve(ModelConfig(str(tiny_model), quantize=value)) for value in ("none", "int8"))
    assert rounded.bytes_of("lm_head.weight", (100, 72)) == 100 * (72 + 2 * 4)
    kernels = device((rounded.weight_bytes + 16 * plain.architecture.kv_bytes) / GIB)
    check_model_fits(rounded, kernels, "cpu")
    with pytest.raises(UsageError, match=r"model\.quantize=int8"):
        check_model_fits(plain, kernels, "cpu")


def test_workers_that_load_together_stop_before_the_memory_runs_out():
    def load(workers, memory_gib):
        """Each reads ten matrices of 1 GiB, in step with the others. Returns the GiB that are left."""
        taken = []
        kernels = SimpleNamespace(cache_budget=lambda _: (memory_gib - len(taken)) * GIB)
        readers = [checking_room(lambda name, _: taken.append(name), BIG, kernels) for _ in range(workers)]
        for index in range(10):
            for read in readers:
                read(f"matrix {index}", (GIB // 2, 1))
                assert len(taken) <= memory_gib
        return memory_gib - len(taken)

    assert load(1, 10) == load(3, 30) == 0
    with pytest.raises(UsageError, match=r"1\.0 GiB too little is left for the last 4\.0 GiB\. Each worker"):
        load(2, 16)
