import json
import math

import numpy as np
import pytest
import torch
import transformers
from safetensors.torch import save_file

from drafters.mlp.drafter import MlpDrafter
from drafters.mlp.speculator_config import check
from drafters.protocol import DrafterError
from pipeline.engine.speculation.drafter_config import MlpConfig
from tests.drafters.driving import assert_well_formed, feed, ints
from tests.support.engines import content, generate, make_engine, plainly, request
from tests.support.tiny import SHAPE, VOCABULARY

HIDDEN, STAGES = SHAPE["hidden_size"], 3


class Reference:
    """A speculator as it is trained: every stage is given the true token before the one that it predicts."""

    def __init__(self, inner=96, tied=False, scaled=False):
        self.config = {"model_type": "mlp_speculator", "vocab_size": VOCABULARY, "emb_dim": HIDDEN, "inner_dim": inner}
        self.config |= {"n_predict": STAGES, "tie_weights": tied, "scale_input": scaled}
        self.inner = inner = inner or HIDDEN
        self.weights, random = {}, torch.Generator().manual_seed(0)
        for i in range(STAGES):
            shapes = {"emb.{}.weight": (VOCABULARY, inner), "head.{}.weight": (VOCABULARY, inner)}
            shapes |= {"proj.{}.weight": (inner, inner if i else HIDDEN), "ln.{}.weight": inner, "ln.{}.bias": inner}
            for name, shape in shapes.items():
                fresh = (torch.randn(shape, generator=random) / 10 + (name == "ln.{}.weight")).requires_grad_()
                shared = tied and i > name.startswith("proj")
                self.weights[name.format(i)] = self.weights[name.format(i - 1)] if shared else fresh

    def logits(self, state, tokens):
        def unit(x):
            return x / (x.square().mean(-1, keepdim=True) + 1e-6).sqrt()

        state, w, decay = unit(state) / 2**0.5 if self.config["scale_input"] else state, self.weights, 0.5 ** (0.5 / 3)
        for i, token in enumerate(tokens):
            embedded = w[f"emb.{i}.weight"][token] * math.sqrt(1 - decay**2) * math.sqrt(self.inner / 2)
            state = unit(state @ w[f"proj.{i}.weight"].T * decay + embedded) * w[f"ln.{i}.weight"] + w[f"ln.{i}.bias"]
            state = state * (1 + torch.erf(state / 2**0.5)) / 2
            yield state @ w[f"head.{i}.weight"].T

    def save(self, folder, prefix="speculator.", files=1, repeats=False):
        """Like transformers, it stores a tied tensor under its first name only, unless told to repeat it."""
        firsts = {id(tensor): name for name, tensor in reversed(self.weights.items())}
        names = list(self.weights if repeats else firsts.values())
        for i in range(files):
            tensors = {prefix + name: self.weights[name].detach().clone() for name in names[i::files]}
            save_file(tensors, folder / ("model.safetensors" if files == 1 else f"model-{i}.safetensors"))
        (folder / "config.json").write_text(json.dumps(self.config))
        return folder


@pytest.mark.parametrize(
    ("shape", "storage"),
    [
        ({}, {}),
        ({"inner": 0}, {"prefix": "", "files": 3}),
        ({"tied": True, "scaled": True}, {}),
        ({"tied": True}, {"repeats": True}),
    ],
)
@torch.no_grad()
def test_each_drafted_token_has_the_chance_that_the_speculator_gives_its_path(tmp_path, shape, storage):
    reference = Reference(**shape)
    reference.weights["head.0.weight"] *= 8  # sure enough of itself for trees to grow deep
    reference.weights["head.1.weight"] *= 4
    drafter = MlpDrafter(reference.save(tmp_path, **storage), 5, "cpu")
    hidden, gains = (
        torch.randn(4, HIDDEN, generator=torch.Generator().manual_seed(1)),
        {3: [9, 5], 0: [6], 4: [7], 1: [8]},
    )
    for seq_id in gains:
        drafter.start(seq_id, ints([1]), 0, None)
    feed(drafter, gains, hidden)
    limits = ints([16, 0, 1, 6])
    drafts = drafter.propose(ints(gains), limits, 0.0)
    assert_well_formed(drafts, limits)
    assert drafts.counts.tolist() == [12, 0, 1, 6]
    for row, tokens in enumerate(gains.values()):
        paths = {-1: tokens[-1:]}
        for node in range(drafts.counts[row]):
            path = paths[node] = [*paths[drafts.parents[row, node]], int(drafts.tokens[row, node])]
            shares = [logits.softmax(-1) for logits in reference.logits(hidden[row], path[:-1])]
            prob = math.prod(float(share[token]) for share, token in zip(shares, path[1:], strict=True))
            assert drafts.probs[row, node] == pytest.approx(prob, rel=1e-3)
            assert node or path[1] == shares[0].argmax()
    min_prob = float(drafts.probs[0, 2:4].mean())
    assert drafter.propose(ints([3]), ints([16]), min_prob).counts.tolist() == [3]


@pytest.mark.parametrize("temperature", [0.0, 1.0])
def test_a_speculator_fitted_to_the_model_is_accepted_and_changes_no_output(tiny_model, tmp_path, temperature):
    prompts = np.random.default_rng(0).integers(VOCABULARY, size=(8, 6))
    settings = {"temperature": temperature, "max_tokens": 40, "logprobs": 1, "ignore_eos": True}
    requests = [request(prompt, seed, **settings) for seed, prompt in enumerate(prompts.tolist())]
    plain = plainly(tiny_model, requests)
    text = torch.tensor(np.hstack([prompts, [one.token_ids for one in plain]]))
    with torch.no_grad():
        model = transformers.AutoModel.from_pretrained(tiny_model, dtype=torch.float32)
        hidden = model(text).last_hidden_state[:, 5 : -STAGES - 1]
    ahead = [text[:, 6 + i :][:, : hidden.shape[1]] for i in range(STAGES + 1)]

    # It learns these outputs by heart, so it is right only if it is given the state that the engine promises.
    reference = Reference()
    optimiser = torch.optim.Adam(set(reference.weights.values()), 0.01)
    for _ in range(30):
        optimiser.zero_grad()
        for logits, truth in zip(reference.logits(hidden, ahead[:-1]), ahead[1:], strict=True):
            torch.nn.functional.cross_entropy(logits.flatten(0, 1), truth.flatten()).backward(retain_graph=True)
        optimiser.step()

    engine = make_engine(tiny_model, MlpConfig(6, False, str(reference.save(tmp_path))), max_sequences=5)
    assert content(generate(engine, requests)) == plain
    assert engine.counters.accepted_tokens > 2.5 * engine.counters.drafts > 0


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"emb_dim": 4096}, f"hidden size of 4096, and the model's is {HIDDEN}"),
        ({"vocab_size": 32000}, f"vocabulary of 32000, and the model's is {VOCABULARY}"),
        ({"model_type": "llama"}, "model_type 'llama'"),
        ({"n_predict": "3"}, "n_predict .* positive integer"),
        ({"tie_weights": "no"}, "tie_weights .* true or false"),
    ],
)
def test_the_check_names_what_does_not_fit(tmp_path, change, message):
    config = Reference().config
    with pytest.raises(DrafterError, match="Cannot read"):
        check(tmp_path, HIDDEN, VOCABULARY)
    (tmp_path / "config.json").write_text(json.dumps(config))
    check(tmp_path, HIDDEN, VOCABULARY)
    (tmp_path / "config.json").write_text(json.dumps(config | change))
    with pytest.raises(DrafterError, match=message):
        check(tmp_path, HIDDEN, VOCABULARY)


@pytest.mark.parametrize(
    ("change", "spoil", "message"),
    [
        ({"n_predict": 4}, None, r"lacks emb\.3\.weight"),
        ({"inner_dim": 64}, None, r"speculator\.emb\.0\.weight .* shape"),
        ({}, lambda file: file.write_bytes(file.read_bytes()[:5000]), "Cannot read"),
        ({}, lambda file: file.rename(file.with_name("pytorch_model.bin")), r"no weights in a \.safetensors"),
    ],
)
def test_weights_that_do_not_fit_their_config_are_refused(tmp_path, change, spoil, message):
    reference = Reference()
    reference.config |= change
    reference.save(tmp_path)
    if spoil:
        spoil(tmp_path / "model.safetensors")
    with pytest.raises(DrafterError, match=message):
        MlpDrafter(tmp_path, 1, "cpu")
