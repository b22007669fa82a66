"""Each kind of head against its reference, on the rows that the engine really gives it."""

import pytest

from tests.support.engines import generate, make_engine, request
from tests.support.formats import PROJECTIONS, fp8, gptq, quantize
from tests.support.heads import WithHead, watch_drafts, worst_error
from tests.support.tiny import VOCABULARY

QWEN3_LAYERS = {"model_type": "qwen3", "num_hidden_layers": 2, "head_dim": 24, "num_key_value_heads": 3}
WINDOW = {"model_type": "qwen3", "use_sliding_window": True, "sliding_window": 7, "layer_types": ["sliding_attention"]}
HEADS = {
    "mtp": ("mtp", "qwen3_5", {}),
    "mtp with stacked experts": ("mtp", "qwen3_5_moe_text", {}),
    "mtp with separate experts": ("mtp", "qwen3_5_moe", {"separate_experts": True}),
    "eagle3 at its default layers": (
        "eagle3",
        "qwen3",
        {
            "target": {"num_hidden_layers": 8},
            "eagle_aux_hidden_state_layer_ids": None,
            "norm_before_residual": True,
            "layer": {"max_position_embeddings": 16},
        },
    ),
    "eagle3 with one norm before fc": (
        "eagle3",
        "gpt-oss",
        {"norm_before_fc": True, "own_embedding": True, "layer": {"attention_bias": True}},
    ),
    "eagle3 of two layers": (
        "eagle3",
        "qwen3_5_text",
        {"fc_norm": True, "norm_output": True, "eagle_aux_hidden_state_layer_ids": [1, 3], "layer": QWEN3_LAYERS},
    ),
    "eagle3 with a window": ("eagle3", "mistral", {"draft_vocab_size": VOCABULARY, "layer": WINDOW}),
}


@pytest.mark.parametrize("name", HEADS)
def test_logits_match_the_reference_at_each_depth_after_accepted_and_rejected_drafts(tmp_path, name):
    kind, family, options = HEADS[name]
    pair = WithHead(tmp_path, kind, family, **options)
    engine = make_engine(pair.model, pair.config(), max_step_tokens=17)
    seen = watch_drafts(engine)
    # So hot that the shared noise decides most tokens, and even a random head is often right.
    settings = {"temperature": 12, "max_tokens": 9, "ignore_eos": True}
    generate(engine, [request(range(9, 9 + 27), 1, **settings), request([7, 8], 2, **settings)])
    assert 0 < engine.counters.accepted_tokens < engine.counters.draft_tokens
    assert {len(path) for _, path, _ in seen} == {0, 1, 2}
    assert worst_error(pair.head, seen) < 0.02


@pytest.mark.parametrize("writer", [fp8((16, 32)), gptq(8)], ids=["fp8", "gptq"])
def test_a_prediction_head_that_is_stored_quantised_is_read_with_its_scales(tmp_path, writer):
    pair = WithHead(tmp_path, "mtp", "qwen3_5_text", target={"hidden_size": 64, "intermediate_size": 96})
    folder, dequantized = quantize(
        pair.model, tmp_path / "quantised", {rf"^mtp\.(fc|{PROJECTIONS})|^model.*up_proj|^model.*gate_proj": writer}
    )
    for name, values in dequantized.items():
        module = pair.head if name.startswith("mtp.") else pair.head.target.model
        module.get_parameter(name.partition(".")[2]).data = values.float()
    engine = make_engine(folder, pair.config())
    seen = watch_drafts(engine)
    generate(engine, [request(range(9, 20), max_tokens=6, ignore_eos=True)])
    assert "mtp.fc.weight" in dequantized
    assert worst_error(pair.head, seen) < 0.3  # beside integers, all other matrices are rounded too
