"""Draft heads in plain torch, over transformers' own layers: to compare with, to fit to a tiny model, and to save."""

import copy
import json
import tempfile
from functools import cache
from pathlib import Path

import torch
import transformers
from safetensors.torch import load_file, save_file
from torch import nn

from drafters.best_of import BestOfDrafter
from pipeline.engine.speculation.drafter_config import Eagle3Config, MtpConfig
from pipeline.engine.speculation.drafter_factory import find_head
from tests.support.engines import generate, make_engine, opened, request
from tests.support.families import FAMILIES
from tests.support.tiny import SHAPE, VOCABULARY, model_class, save_tiny

KINDS = {"mtp": "qwen3_5_text", "eagle3": "qwen3"}  # and the family of each one's fitted target
AUX_LAYERS = [0, 1, 2]
DRAFT_VOCABULARY = 240


class Target:
    """A checkpoint in transformers, in float32."""

    def __init__(self, folder):
        config = transformers.AutoConfig.from_pretrained(folder)
        whole = model_class(config).from_pretrained(folder, dtype=torch.float32).requires_grad_(False)
        self.model, self.lm_head = getattr(whole.model, "language_model", whole.model), whole.lm_head
        self.config = self.model.config

    def states(self, tokens):
        """The residual stream after 0, 1, ... and all layers, and then the final, normed state."""
        last = []
        with self.model.norm.register_forward_pre_hook(lambda _, inputs: last.append(inputs[0])):
            *earlier, normed = self.model(tokens, output_hidden_states=True, use_cache=False).hidden_states
        return [*earlier, *last, normed]


def causal_mask(length, window=None):
    distance = torch.arange(length)[:, None] - torch.arange(length)
    return torch.where((distance >= 0) & (distance < (window or length)), 0, -torch.inf)[None, None]


class Head(nn.Module):
    """`forward(hidden, tokens)` gives each row's logits, and the hidden state for a row that is drafted after it."""

    def __init__(self, target):
        super().__init__()
        self.target = target
        self.token_ids = torch.arange(VOCABULARY)  # of its logits

    def randomize(self):
        """To values that 16 bits can hold, with no norm's weight left at its default."""
        generator = torch.Generator().manual_seed(0)
        for _, weight in sorted(self.named_parameters()):
            noise = torch.randn(weight.shape, generator=generator)
            weight.data = weight.data + noise / 6 if weight.dim() == 1 else noise / weight.shape[-1] ** 0.5
        return self.bfloat16().float()

    @torch.no_grad()
    def draft_logits(self, tokens, path):
        """After a sequence's real tokens and a drafted path."""
        hidden = self.first_hidden(self.target.states(torch.tensor([tokens[:-1]])))
        for depth in range(len(path) + 1):
            logits, following = self(hidden, torch.tensor([tokens[1:] + path[:depth]]))
            hidden = torch.cat([hidden, following[:, -1:]], 1)
        return logits[0, -1]

    def fit(self, texts, steps):
        """To the target's distribution, for two tokens ahead and for three."""
        states = self.target.states(texts)
        wanted = self.target.lm_head(states[-1])[..., self.token_ids].softmax(-1)
        optimizer = torch.optim.Adam(self.parameters(), 1e-2)
        for step in range(steps):
            rows = slice(step % 8, None, 8)
            hidden, loss = self.first_hidden([state[rows] for state in states]), 0
            for ahead in (1, 2):
                logits, hidden = self(hidden[:, :-1], texts[rows, ahead:])
                loss -= (wanted[rows, ahead:] * logits.log_softmax(-1)).sum(-1).mean()
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
        return self.bfloat16().float()


class Mtp(Head):
    def __init__(self, target):
        super().__init__(target)
        layer_index, norm = target.config.layer_types.index("full_attention"), type(target.model.norm)
        width, eps = target.config.hidden_size, target.config.rms_norm_eps
        self.layers = nn.ModuleList([type(target.model.layers[0])(target.config, layer_index)])
        self.fc = nn.Linear(2 * width, width, bias=False)
        self.pre_fc_norm_embedding, self.pre_fc_norm_hidden, self.norm = (norm(width, eps) for _ in range(3))

    def first_hidden(self, states):
        return states[-1]

    def forward(self, hidden, tokens):
        embedded = self.pre_fc_norm_embedding(self.target.model.embed_tokens(tokens))
        x = self.fc(torch.cat([embedded, self.pre_fc_norm_hidden(hidden)], -1))
        positions = torch.arange(tokens.shape[1]).expand(3, *tokens.shape)
        rotation = self.target.model.rotary_emb(x, positions)
        x = self.norm(self.layers[0](x, position_embeddings=rotation, attention_mask=causal_mask(tokens.shape[1])))
        return self.target.lm_head(x), x

    def save(self, folder, *, separate_experts=False):
        """Into the target's checkpoint."""
        tensors = {f"mtp.{name}": value.bfloat16() for name, value in self.state_dict().items()}
        if separate_experts:
            experts = "mtp.layers.0.mlp.experts"
            gates, ups = tensors.pop(f"{experts}.gate_up_proj").chunk(2, 1)
            for part, stack in {"gate": gates, "up": ups, "down": tensors.pop(f"{experts}.down_proj")}.items():
                tensors |= {f"{experts}.{i}.{part}_proj.weight": matrix.clone() for i, matrix in enumerate(stack)}
        file = folder / "model.safetensors"
        save_file({name: value.clone() for name, value in load_file(file).items()} | tensors, file)


class Eagle3(Head):
    """`options` are fields of a speculators config, and `layer` those of its `transformer_layer_config`."""

    def __init__(self, target, layer=(), *, own_embedding=False, **options):
        super().__init__(target)
        self.options = {"draft_vocab_size": DRAFT_VOCABULARY, "eagle_aux_hidden_state_layer_ids": AUX_LAYERS} | options
        layer = SHAPE | {"model_type": "llama", "num_hidden_layers": 1} | dict(layer)
        self.config = transformers.AutoConfig.for_model(**copy.deepcopy(layer))
        plain = transformers.AutoModel.from_config(self.config)
        width, eps, norm = self.config.hidden_size, self.config.rms_norm_eps, type(plain.norm)
        self.layers, self.norm, self.rotation = plain.layers, plain.norm, plain.rotary_emb.forward
        self.embed_tokens = plain.embed_tokens if own_embedding else None
        self.layers[0].hidden_norm = norm(width, eps)
        for name in ("q_proj", "k_proj", "v_proj"):
            outputs = getattr(self.layers[0].self_attn, name).out_features
            setattr(self.layers[0].self_attn, name, nn.Linear(2 * width, outputs, self.config.attention_bias))

        layers = target.config.num_hidden_layers
        self.aux_layers = self.options["eagle_aux_hidden_state_layer_ids"] or [2, layers // 2, layers - 3]
        self.fc = nn.Linear(len(self.aux_layers) * width, width, bias=False)
        self.input_norm = norm(self.fc.in_features, eps) if options.get("norm_before_fc") else None
        self.fc_norm = nn.ModuleList(norm(width, eps) for _ in self.aux_layers if options.get("fc_norm"))
        shuffled = torch.randperm(VOCABULARY, generator=torch.Generator().manual_seed(0))
        self.token_ids = shuffled[: self.options["draft_vocab_size"]].sort().values
        self.lm_head = nn.Linear(width, len(self.token_ids), bias=False)

    def first_hidden(self, states):
        chosen = [states[index] for index in self.aux_layers]
        if self.fc_norm:
            chosen = [norm(state) for norm, state in zip(self.fc_norm, chosen, strict=True)]
        joined = torch.cat(chosen, -1)
        return self.fc(self.input_norm(joined) if self.input_norm else joined)

    def forward(self, hidden, tokens):
        first, length = self.layers[0], tokens.shape[1]
        context = {
            "position_embeddings": self.rotation(hidden, torch.arange(length)[None]),
            "attention_mask": causal_mask(length, getattr(self.config, "sliding_window", None)),
        }
        embedded = first.input_layernorm((self.embed_tokens or self.target.model.embed_tokens)(tokens))
        normed = first.hidden_norm(hidden)
        x = normed if self.options.get("norm_before_residual") else hidden
        x = x + first.self_attn(torch.cat([embedded, normed], -1), **context)[0]
        x = x + first.mlp(first.post_attention_layernorm(x))
        for layer in self.layers[1:]:
            x = layer(x, **context)
        return self.lm_head(self.norm(x)), self.norm(x) if self.options.get("norm_output") else x

    def save(self, folder, verifier):
        tensors = {"embed_tokens.weight": self.target.model.embed_tokens.weight} | self.state_dict()
        tensors = {name: value.bfloat16() for name, value in tensors.items()}
        if len(self.token_ids) < VOCABULARY:
            tensors["d2t"] = self.token_ids - torch.arange(len(self.token_ids))
            tensors["t2d"] = torch.isin(torch.arange(VOCABULARY), self.token_ids)
        config = {
            "speculators_model_type": "eagle3",
            "speculators_config": {
                "algorithm": "eagle3",
                "default_proposal_method": "greedy",
                "proposal_methods": [{"proposal_type": "greedy", "speculative_tokens": 3}],
                "verifier": {"name_or_path": str(verifier), "architectures": []},
            },
            "transformer_layer_config": self.config.to_diff_dict(),
        }
        folder.mkdir()
        save_file(tensors, folder / "model.safetensors")
        (folder / "config.json").write_text(json.dumps(config | self.options))
        return folder


class WithHead:
    """A tiny model of a family, with an MTP head or an EAGLE-3 one. `steps` of fitting make its drafts good."""

    def __init__(self, folder, kind, family, *, steps=0, target=(), separate_experts=False, **options):
        model_type, config = FAMILIES[family]
        self.model = save_tiny(folder / "model", model_type, **config | dict(target))
        self.head_folder = folder / "eagle3" if kind == "eagle3" else None
        if steps:
            _make_predictable(self.model)
        reference = Target(self.model)
        self.head = (Eagle3(reference, **options) if self.head_folder else Mtp(reference)).randomize()
        if steps:
            self.head.fit(_own_texts(self.model), steps)
        if self.head_folder:
            self.head.save(self.head_folder, self.model)
        else:
            self.head.save(self.model, separate_experts=separate_experts)
        opened.cache_clear()  # it may hold the checkpoint as it was without the head

    def config(self, **keys):
        keys = {"adaptive": False, "max_draft": 3} | keys
        return Eagle3Config(name=str(self.head_folder), **keys) if self.head_folder else MtpConfig(**keys)

    def engine(self, other=None, *, kv_blocks=None, max_draft=3, adaptive=False, **engine):
        """As `make_engine`. With `other`, each sequence takes that drafter's draft or the head's."""
        config = self.config(max_draft=max_draft, adaptive=adaptive)
        if kv_blocks:
            checkpoint, _ = opened(self.model)
            attached = find_head(checkpoint, config).attached_to(checkpoint)
            kv_blocks *= attached.architecture.kv_bytes / checkpoint.architecture.kv_bytes + 1e-6
        made = make_engine(self.model, config, kv_blocks=kv_blocks, **engine)
        if other:
            made._spec_decoder.drafter = BestOfDrafter(made.drafter, other)
        return made

    @property
    def words(self):
        """For a job."""
        drafter = ["drafter=eagle3", f"drafter.name={self.head_folder}"] if self.head_folder else ["drafter=mtp"]
        return [f"model.name={self.model}", *drafter]


@cache
def fitted(kind):
    """One for all tests, in a folder that lasts as long as the process."""
    scratch = tempfile.TemporaryDirectory()
    pair = WithHead(Path(scratch.name), kind, KINDS[kind], steps=64)
    pair.scratch = scratch
    return pair


def _make_predictable(model):
    """A model with random weights is too chaotic to learn in a second, unless each layer changes its state less."""
    file, outputs = model / "model.safetensors", ("o_proj.weight", "out_proj.weight", "down_proj.weight")
    save_file({name: value / (8 if name.endswith(outputs) else 1) for name, value in load_file(file).items()}, file)


def _own_texts(model):
    requests = [request([5 + seed], seed, temperature=4, max_tokens=24, ignore_eos=True) for seed in range(128)]
    outputs = generate(make_engine(model, max_sequences=128), requests)
    return torch.tensor([[*one.prompt, *output.token_ids] for one, output in zip(requests, outputs, strict=True)])


def watch_drafts(engine):
    """A list that gains (real tokens, drafted path, the head's logits after them) for each row that the head drafts."""
    drafter, sequences, seen = engine._spec_decoder._head, engine.block_manager.sequences, []
    sample = drafter._sample

    def watched(seq_ids, paths):
        sampled = sample(seq_ids, paths)
        if (sampled.tokens >= 0).all():
            for seq_id, path, logits in zip(seq_ids, paths, drafter.decoder.logits().cpu(), strict=True):
                seen.append((sequences.all_tokens(seq_id).tolist(), path.tolist(), logits))
        return sampled

    drafter._sample = watched
    return seen


def worst_error(head, seen):
    """Of the logits that `watch_drafts` saw, as a share of their spread. No other token may be drafted at all."""
    errors = []
    for tokens, path, logits in seen:
        expected = head.draft_logits(tokens, path)
        assert (logits > -1e20).nonzero()[:, 0].tolist() == head.token_ids.tolist()
        errors.append(((logits[head.token_ids] - expected).abs().max() / expected.std()).item())
    return max(errors)
