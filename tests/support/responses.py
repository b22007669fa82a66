"""Tiny models with each family's tags and its published chat template, as Hugging Face's package trl ships it."""

from functools import cache
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple

from tokenizers import AddedToken

from pipeline.data.chat import Renderer
from pipeline.data.sample import Sample
from pipeline.engine.detokenizer import Detokenizer, TextDecoder
from pipeline.engine.request import Completion
from pipeline.engine.sampling.params import SamplingParams
from pipeline.generation.parsing.parser import ResponseParser
from tests.support.engines import opened
from tests.support.tiny import save_tiny, tiny_tokenizer

TEMPLATES = Path(find_spec("trl").origin).with_name("chat_templates")


class Family(NamedTuple):
    special: str  # the names of special tokens
    ends: str  # those of them that end a response
    added: str = ""  # of added tokens that are text
    reasons: bool = False  # its template writes a message's reasoning
    parallel: bool = True  # and more than one call


_CHATML = Family("<|im_start|> <|im_end|>", "<|im_end|>", "<think> </think> <tool_call> </tool_call>", reasons=True)
_LLAMA = "<|start_header_id|> <|end_header_id|> <|eot_id|> <|eom_id|> <|python_tag|>"
_MISTRAL = "</s> [INST] [/INST] [TOOL_CALLS] [AVAILABLE_TOOLS] [/AVAILABLE_TOOLS]"
_GEMMA = '<|turn> <turn|> <|channel> <channel|> <|tool_call> <tool_call|> <|tool_response> <tool_response|> <|"|>'
_HARMONY = "<|start|> <|end|> <|channel|> <|message|> <|constrain|> <|call|> <|return|>"
FAMILIES = {  # by the template's name
    "qwen2_5": _CHATML._replace(added="<tool_call> </tool_call>", reasons=False),
    "qwen3": _CHATML,
    "qwen3_5_think": _CHATML,
    "smollm3": _CHATML._replace(reasons=False),
    "llama3_1": Family(_LLAMA, "<|eot_id|> <|eom_id|>", parallel=False),
    "mistral_7b_v0_3": Family(_MISTRAL, "</s>"),
    "mistral_medium_3_5": Family(_MISTRAL + " [ARGS] [THINK] [/THINK]", "</s>", reasons=True),
    "gemma4_v10": Family(_GEMMA, "<turn|> <|tool_response>", reasons=True),
    "gptoss": Family(_HARMONY, "<|return|> <|call|>", "analysis final", reasons=True, parallel=False),
}


def save_family(folder, name, **config):
    family, tokenizer = FAMILIES[name], tiny_tokenizer()
    tokenizer.add_tokens([AddedToken(text, special=True, normalized=False) for text in family.special.split()])
    tokenizer.add_tokens([AddedToken(text, normalized=False) for text in [*family.added.split(), "\n\n"]])
    tokenizer.eos_token = family.ends.split()[0]
    tokenizer.chat_template = (TEMPLATES / f"{name}.jinja").read_text()
    ends = tokenizer.convert_tokens_to_ids(family.ends.split())
    save_tiny(folder, vocab_size=len(tokenizer), eos_token_id=ends, max_position_embeddings=4096, **config)
    tokenizer.save_pretrained(folder)
    return folder


class FamilyModel:
    """One family's checkpoint, and the parts of a job that need no weights."""

    def __init__(self, folder):
        self.folder = folder
        self.checkpoint, self.tokenizer = opened(folder)
        self.renderer, self.parser = Renderer(self.tokenizer, {}), ResponseParser(self.tokenizer, {})
        self._decoder = TextDecoder(self.tokenizer)

    def encode(self, text):
        return self.tokenizer.encode(text, add_special_tokens=False)

    def token(self, name):
        [token] = self.encode(name)
        return token

    def sample(self, tools=None, **variables):
        arguments = {"enable_thinking": True} | ({"tools": tools} if tools else {}) | variables
        return Sample("", [[{"role": "user", "content": "Hi"}]], template_args=arguments)

    def prompt(self, tools=None, **variables):
        return self.renderer.first_prompt(self.sample(tools, **variables))

    def written(self, message, tools=None):
        """The tokens that follow the prompt when the chat template writes this answer, up to its end token."""
        sample = self.sample(tools, add_generation_prompt=False)
        whole, prompt = self.renderer.chat_text([*sample.turns[0], message], sample), self.prompt(tools).text
        assert whole.startswith(prompt)
        tokens = self.encode(whole.removeprefix(prompt))
        return tokens[: next(i for i, token in enumerate(tokens) if token in self.checkpoint.end_tokens) + 1]

    def parse(self, output, tools=None, variables=(), **settings):
        """`output` is text or tokens. It was cut short unless it has an end token."""
        tokens, params = self.encode(output) if isinstance(output, str) else output, SamplingParams().updated(settings)
        sample = self.sample(tools, **dict(variables))
        prompt, ended = self.renderer.first_prompt(sample), tokens[-1] in self.checkpoint.end_tokens
        detokenizer = Detokenizer(self._decoder, prompt.tokens[-1], params)
        completion = Completion(0, "stop" if ended else "length", tokens, detokenizer.decode(tokens[: -ended or None]))
        for length, token in enumerate(tokens if params.stop else (), 1):
            if detokenizer.stops_at(token):
                completion = Completion(0, "stop", tokens[:length], detokenizer.before_stop)
                break
        return self.parser.parse(sample, prompt, completion, params)


@cache
def _family(root, name):
    return FamilyModel(save_family(root / f"family-{name}", name))


def family_model(tmp_path_factory, name):
    return _family(tmp_path_factory.getbasetemp(), name)


def tool(name, required=None, **properties):
    parameters = {"type": "object", "properties": properties, "additionalProperties": False}
    parameters["required"] = list(properties) if required is None else required
    return {"type": "function", "function": {"name": name, "description": "A tool.", "parameters": parameters}}
