import gc
import shutil

import psutil
import pytest
import torch
from safetensors.torch import load_file

from pipeline.engine.speculation.drafter_config import SuffixConfig
from pipeline.errors import UsageError
from reprise_kernels.interface import DeviceError
from tests.support.dequantized import save_small
from tests.support.engines import generate, request
from tests.support.families import save_family
from tests.support.formats import PROJECTIONS, awq, load_tensors, quantize, save_like
from tests.support.new_weights import PROMPT, answer, check_updates, in_transformers, save_beside, start, train
from tests.support.tiny import save_tiny

KEYS, NORM = "model.layers.1.self_attn.k_proj.weight", "model.norm.weight"


@pytest.fixture
def loaded(tiny_model):
    return start(tiny_model)


@pytest.fixture(scope="module")
def trained(tiny_model, tmp_path_factory):
    """New tensors, and a fresh engine's answer with them."""
    model = in_transformers(tiny_model)
    tensors = train(model, 0)
    return tensors, answer(start(save_beside(model, tiny_model, tmp_path_factory.mktemp("trained") / "model"))[0])


@pytest.mark.parametrize(
    ("family", "quantize"),
    [("smollm2", "int8"), ("qwen3_5_moe", "none"), ("gemma4-small", "none"), ("gpt-oss", "none"), ("mixtral", "int8")],
)
def test_outputs_are_those_of_a_fresh_engine_on_the_saved_weights(tmp_path, family, quantize):
    """tests/long/new_weights.py has every family, and the Triton kernels."""
    check_updates(save_family(tmp_path / "model", family), tmp_path, quantize=quantize)


def test_one_expert_is_taken_by_its_name_in_the_checkpoint(tmp_path):
    folder, name = save_family(tmp_path / "model", "mixtral"), "model.layers.0.block_sparse_moe.experts.2.w3.weight"
    (engine, updater), tensors = start(folder), load_tensors(folder)
    before = answer(engine)
    tensors[name] *= 3
    updater.load({name: tensors[name]})
    assert before != answer(engine) == answer(start(save_like(folder, tmp_path / "saved", tensors))[0])


def test_in_a_quantised_checkpoint_only_the_other_tensors_can_be_replaced(tmp_path):
    source = save_small(tmp_path / "source", "qwen2")
    folder, _ = quantize(source, tmp_path / "quantised", {"k_proj": None, PROJECTIONS: awq()})
    (engine, updater), tensors = start(folder), load_tensors(folder)
    with pytest.raises(UsageError, match=r"q_proj.weight is stored as awq int4 .* 16-bit form"):
        updater.load({KEYS.replace("k_", "q_"): torch.zeros(96, 96)})
    before = answer(engine)
    new = {name: tensors[name] * 2 for name in (KEYS, KEYS.replace("k_proj.weight", "v_proj.bias"))}
    updater.load(new)
    assert before != answer(engine) == answer(start(save_like(folder, tmp_path / "saved", tensors | new))[0])


def test_a_tied_head_is_the_embedding(tmp_path):
    folder = save_tiny(tmp_path / "model", tie_word_embeddings=True)
    (engine, updater), model = start(folder), in_transformers(folder)
    head = train(model, 0, lambda _, name: name == "lm_head.weight")
    with pytest.raises(UsageError, match=r"lm_head.weight and model.embed_tokens.weight differ, but .* one tensor"):
        updater.load(head | {"model.embed_tokens.weight": head["lm_head.weight"] + 1})
    updater.load(head)
    assert answer(engine) == answer(start(save_beside(model, folder, tmp_path / "saved"))[0])


def test_neither_the_files_nor_the_given_tensors_are_read_again(tiny_model, tmp_path, trained):
    engine, updater = start(shutil.copytree(tiny_model, tmp_path / "model"))
    shutil.rmtree(tmp_path / "model")
    for name, tensor in trained[0].items():
        given = torch.nn.Parameter(tensor.float() if "norm" in name else tensor.clone())
        updater.load([(name, given)])
        given.data.zero_()
    assert answer(engine) == trained[1]
    assert updater.fingerprint()["weights"]


def test_an_iterator_may_fill_one_buffer_again_and_again(loaded, trained):
    def broadcast():
        buffer = torch.empty(max(tensor.numel() for tensor in trained[0].values()), dtype=torch.bfloat16)
        for name, tensor in trained[0].items():
            yield name, buffer[: tensor.numel()].view(tensor.shape).copy_(tensor)

    engine, updater = loaded
    updater.load(broadcast())
    assert answer(engine) == trained[1]


def test_the_suffix_cache_is_kept(tiny_model):
    engine, updater = start(tiny_model, drafter=SuffixConfig(adaptive=False))
    asked = [request(PROMPT, max_tokens=40, min_tokens=40, temperature=4.0)]
    (first,) = generate(engine, asked)
    updater.load(load_file(tiny_model / "model.safetensors"))
    (second,) = generate(engine, asked)
    assert second.token_ids == first.token_ids
    assert len(second.spec_stats.drafted) > len(first.spec_stats.drafted) + 20


def test_the_hash_follows_the_values_and_not_the_way_to_them(tiny_model, tmp_path, loaded, trained):
    (_, ours), (_, theirs) = loaded, start(save_tiny(tmp_path, seed=1))
    hashes = [ours.fingerprint()]
    for updater in (ours, theirs):
        updater.load({NORM: trained[0][NORM]})
        hashes.append(updater.fingerprint())
    ours.load(trained[0])
    theirs.load((name, tensor.float()) for name, tensor in reversed(trained[0].items()))
    assert ours.fingerprint() == theirs.fingerprint()
    hashes.append(ours.fingerprint())
    ours.load({NORM: trained[0][NORM] * 2})
    hashes.append(ours.fingerprint())
    assert len({one.pop("weights") for one in hashes}) == 5
    assert all(one == hashes[0] for one in hashes)


def test_a_bad_tensor_after_good_ones_changes_nothing(loaded, trained):
    engine, updater = loaded
    before = answer(engine), updater.fingerprint()
    good, keys = [pair for pair in trained[0].items() if pair[0] != KEYS], trained[0][KEYS]
    for bad, message in [
        ((KEYS.replace("k_proj", "k_prj"), keys), rf"no tensor .*k_prj.weight; the nearest name is {KEYS}"),
        ((f"_orig_mod.{KEYS}", keys), rf"the nearest name is {KEYS}\. .* unwrap"),
        ((KEYS.replace("1", "2"), keys), "no tensor model.layers.2"),
        ((KEYS, keys.T), r"has the shape \(72, 32\), but in .* it has \(32, 72\)"),
        ((KEYS, keys.to(torch.int8)), "is torch.int8. Convert it"),
        ((KEYS, keys.to("meta")), "does not hold all its values"),
        ((KEYS, keys.float().numpy()), "is a ndarray, not a torch tensor"),
        ((NORM, trained[0][NORM] * 2), "differ"),
        (keys, "pairs of a name and a tensor.* one of its items is a Tensor"),
    ]:
        with pytest.raises(UsageError, match=message):
            updater.load(iter([*good, bad]))
    for nothing, message in [("a/folder", "not a str"), (torch.nn.ReLU(), "not a ReLU"), (iter([]), "only once")]:
        with pytest.raises(UsageError, match=message):
            updater.load(nothing)
    assert (answer(engine), updater.fingerprint()) == before


@pytest.mark.parametrize("error", [OSError, KeyboardInterrupt])
def test_an_iterator_that_raises_changes_nothing(loaded, trained, error):
    def tensors():
        yield from trained[0].items()
        raise error

    engine, updater = loaded
    before = answer(engine), updater.fingerprint()
    with pytest.raises(error):
        updater.load(tensors())
    assert (answer(engine), updater.fingerprint()) == before


def fail_in_the_write(engine, monkeypatch, errors):
    """The first layer's attention is written by then, and its MLP is not."""
    kernels, errors = engine.decoder.kernels, list(errors)
    overwrite = kernels.overwrite_gated_matrix

    def failing(*arguments):
        if errors:
            raise errors.pop()
        overwrite(*arguments)

    monkeypatch.setattr(kernels, "overwrite_gated_matrix", failing)


def test_ctrl_c_in_the_write_lets_it_finish(loaded, trained, monkeypatch):
    engine, updater = loaded
    before = answer(engine), updater.fingerprint()
    fail_in_the_write(engine, monkeypatch, [KeyboardInterrupt])
    with pytest.raises(KeyboardInterrupt):
        updater.load(trained[0])
    assert answer(engine) == trained[1]
    assert updater.fingerprint() != before[1]


@pytest.mark.parametrize(
    ("errors", "raised"), [([KeyboardInterrupt] * 2, KeyboardInterrupt), ([DeviceError("No room")], UsageError)]
)
def test_half_changed_weights_are_refused_until_all_of_them_are_loaded_again(
    loaded, trained, monkeypatch, errors, raised
):
    engine, updater = loaded
    fail_in_the_write(engine, monkeypatch, errors)
    with pytest.raises(raised):
        updater.load(trained[0])
    updater.load({NORM: trained[0][NORM]})
    with pytest.raises(UsageError, match=f"cut short, and left {len(trained[0]) - 1} tensors half changed"):
        updater.check_whole()
    updater.load(trained[0])
    updater.check_whole()
    assert answer(engine) == trained[1]


def test_weights_are_not_replaced_under_a_request(loaded, trained):
    engine, updater = loaded
    engine.submit(request(PROMPT))
    with pytest.raises(UsageError, match="while the model is generating"):
        updater.load(trained[0])


def test_memory_does_not_grow(tmp_path):
    folder = save_tiny(tmp_path, hidden_size=240, intermediate_size=1024)
    (engine, updater), tensors = start(folder), load_file(folder / "model.safetensors")
    sizes = []
    for rounds in (10, 30):
        for _ in range(rounds):
            updater.load(iter(tensors.items()))
            answer(engine)
        gc.collect()
        sizes.append(psutil.Process().memory_info().rss)
    assert sizes[1] - sizes[0] < 5 * sum(tensor.nbytes for tensor in tensors.values())
