"""lm-eval's back end `reprise`. It tokenises, truncates and decodes as `hf` does, so that their results agree."""

from __future__ import annotations

import hashlib
import json
import logging
import math
import os
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, TypeVar

from lm_eval.api.instance import Instance
from lm_eval.api.model import TemplateLM
from lm_eval.models.utils import normalize_gen_kwargs, postprocess_generated_text
from lm_eval.utils import get_rolling_token_windows, make_disjoint_window

from pipeline.data.sample import Sample
from pipeline.engine.sampling.params import SamplingParams, SamplingParamsError
from pipeline.errors import RowError, UsageError, require
from pipeline.llm.llm import LLM, loaded_model_of
from pipeline.llm.lm_eval_keys import llm_keys

log = logging.getLogger(__name__)

_Item = TypeVar("_Item")
_TokenPair = tuple[list[int], list[int]]
_REQUESTS_PER_SAVE = 1024  # with --use_cache, an evaluation that is stopped loses no more


class RepriseLM(TemplateLM):
    """`pretrained` is a preset, a hub id, a folder or an `LLM`. `llm_keys` reads the other `model_args`."""

    def __init__(
        self,
        pretrained: str | os.PathLike[str] | LLM | None = None,
        *,
        seed: int = 0,
        max_gen_toks: int = 256,
        add_bos_token: bool | None = None,
        prefix_token_id: int | None = None,
        think_end_token: str | int | None = None,
        **model_args: Any,
    ) -> None:
        super().__init__()
        if isinstance(pretrained, LLM) and model_args:
            raise UsageError(f"The LLM is loaded already, so {', '.join(model_args)} cannot apply. Give it keys.")
        self.llm = pretrained if isinstance(pretrained, LLM) else LLM(pretrained, keys=llm_keys(model_args))
        self._model = loaded_model_of(self.llm).model
        self._tokenizer = self._model.tokenizer
        self.max_length = self._model.checkpoint.max_context
        self.max_gen_toks = max_gen_toks
        self._seed, self._add_bos_token = seed, add_bos_token
        self._prefix_token_id, self._think_end_token = prefix_token_id, think_end_token

    # Tokens and chats

    @property
    def eot_token_id(self) -> int | None:
        return self._tokenizer.eos_token_id

    @property
    def prefix_token_id(self) -> int:
        """What a text with no context follows."""
        start = self._tokenizer.bos_token and self._tokenizer.backend_tokenizer.token_to_id(self._tokenizer.bos_token)
        for token in (self._prefix_token_id, start, self.eot_token_id):
            if isinstance(token, int):
                return token
        raise UsageError("The tokenizer has no start or end token to begin a text with. Set prefix_token_id.")

    def tok_encode(self, string: str, add_special_tokens: bool | None = None) -> list[int]:
        if add_special_tokens is None:
            start = self._tokenizer.bos_token
            add_special_tokens = self._add_bos_token is not False and not (start and string.startswith(start))
        return self._tokenizer.encode(string, add_special_tokens=add_special_tokens, verbose=False)

    def apply_chat_template(self, chat_history: list[dict[str, str]], add_generation_prompt: bool = True) -> str:
        try:
            return self._model.renderer.chat_text(chat_history, Sample("", continue_final=not add_generation_prompt))
        except RowError as error:
            raise UsageError(f"Cannot apply the chat template. {error}") from None

    def chat_template(self, chat_template: bool | str = False) -> str | None:
        """For lm-eval's record of the run."""
        require(not isinstance(chat_template, str), "--apply_chat_template", chat_template, "given with no name")
        if not chat_template:
            return None
        self._model.renderer.check_template()
        return self._tokenizer.get_chat_template()

    @property
    def tokenizer_name(self) -> str:
        """`--cache_requests` files rendered chats under it, so it follows the template and its arguments."""
        fingerprint = loaded_model_of(self.llm).fingerprint()
        rendering = [fingerprint["tokenizer"], fingerprint["chat_template"], self._model.pinned().template_args]
        return "reprise-" + hashlib.sha256(json.dumps(rendering, sort_keys=True).encode()).hexdigest()[:16]

    def get_model_info(self) -> dict[str, Any]:
        """It joins the `config` of lm-eval's results, and says what it takes to repeat them."""
        loaded = loaded_model_of(self.llm)
        return {
            "model_revision": self._model.checkpoint.revision,
            "model_fingerprint": loaded.fingerprint(),
            "numerics": loaded.numerics,
        }

    # Scoring

    def _loglikelihood_tokens(
        self, requests: list[tuple[tuple[str, str], list[int], list[int]]], disable_tqdm: bool = False
    ) -> list[tuple[float, bool]]:
        results = []
        for chunk in self._chunks(requests):
            pairs = [(context, continuation) for _, context, continuation in chunk]
            for (texts, _, _), result in zip(chunk, self._score(pairs), strict=True):
                self.cache_hook.add_partial("loglikelihood", texts, result)
                results.append(result)
        return results

    def loglikelihood_rolling(self, requests: list[Instance], disable_tqdm: bool = False) -> list[float]:
        results = []
        for chunk in self._chunks(requests):
            windows = [self._windows(request.args[0]) for request in chunk]
            scores = iter(self._score([window for of_text in windows for window in of_text]))
            for request, of_text in zip(chunk, windows, strict=True):
                total = math.fsum(next(scores)[0] for _ in of_text)
                self.cache_hook.add_partial("loglikelihood_rolling", request.args, total)
                results.append(total)
        return results

    def _windows(self, text: str) -> list[_TokenPair]:
        windows = get_rolling_token_windows(self.tok_encode(text), self.prefix_token_id, self.max_length, context_len=1)
        return list(map(make_disjoint_window, windows))

    def _score(self, pairs: Sequence[_TokenPair]) -> list[tuple[float, bool]]:
        """Each pair's log-likelihood, and whether greedy decoding gives its continuation."""
        # The last token is scored and not read, so it takes no room. A context keeps at least one token.
        contexts = [context[-max(self.max_length + 1 - len(continuation), 1) :] for context, continuation in pairs]
        self._warn_of_cuts([context for context, _ in pairs], contexts)
        scores = self.llm.score(zip(contexts, (continuation for _, continuation in pairs), strict=True))
        for (context, _), score in zip(pairs, scores, strict=True):
            self._refuse_error(score.error, context)
        return [(math.fsum(score.logprobs or ()), score.greedy) for score in scores]

    # Generation

    def generate_until(self, requests: list[Instance], disable_tqdm: bool = False) -> list[str]:
        results = []
        for chunk in self._chunks(list(zip(requests, _row_ids(requests), strict=True))):
            rows = [self._row(request, row_id) for request, row_id in chunk]
            self._fit_prompts(rows)
            for (request, _), record in zip(chunk, self.llm.generate(rows, seed=self._seed), strict=True):
                self._refuse_error(record.error, record.prompt_token_ids or [])
                text = self._answer(record.token_ids, _stop_strings(request))
                self.cache_hook.add_partial("generate_until", request.args, text)
                results.append(text)
        return results

    def _row(self, request: Instance, row_id: str) -> dict[str, Any]:
        context, gen_kwargs = request.args
        sampling = dict(normalize_gen_kwargs(gen_kwargs, self.max_gen_toks))
        del sampling["until"]
        if not sampling.pop("do_sample"):
            sampling["temperature"] = 0
        if sampling.get("num_beams") == 1:
            del sampling["num_beams"]
        sampling["max_tokens"] = sampling.pop("max_gen_toks")
        if self._think_end_token is None:  # else a stop string counts only in the answer, and `_answer` cuts there
            sampling["stop"] = _stop_strings(request)
        try:
            children = SamplingParams().updated(sampling).n
        except SamplingParamsError as error:
            raise UsageError(f"Cannot follow the generation_kwargs of {request.task_name}: {error}") from None
        require(children == 1, f"`n` of {request.task_name}", children, "1, as a task samples again by `repeats`")
        tokens = self.tok_encode(context) or [self.prefix_token_id]
        return {"id": row_id, "prompt_token_ids": tokens, "sampling": sampling | {"n": 1}}

    def _fit_prompts(self, rows: Sequence[dict[str, Any]]) -> None:
        """Cut each from the left, to leave room for the longest answer."""
        whole = [row["prompt_token_ids"] for row in rows]
        for row in rows:
            max_tokens = row["sampling"]["max_tokens"]
            require(max_tokens < self.max_length, "max_gen_toks", max_tokens, f"below the context, {self.max_length}")
            row["prompt_token_ids"] = row["prompt_token_ids"][max_tokens - self.max_length :]
        self._warn_of_cuts(whole, [row["prompt_token_ids"] for row in rows])

    def _answer(self, tokens: list[int], stop: list[str]) -> str:
        think_end = self._think_end_token
        if isinstance(think_end, int):
            start = max((index + 1 for index, token in enumerate(tokens) if token == think_end), default=0)
            text, think_end = self._tokenizer.decode(tokens[start:], skip_special_tokens=True).lstrip(), None
        else:
            text = self._tokenizer.decode(tokens, skip_special_tokens=True)
        return str(postprocess_generated_text(text, stop, think_end))

    # Shared by both

    def _chunks(self, requests: Sequence[_Item]) -> Iterator[Sequence[_Item]]:
        """All at once, which keeps the batch full, unless there is a cache to save results to."""
        size = max(len(requests), 1) if self.cache_hook.dbdict is None else _REQUESTS_PER_SAVE
        return (requests[start : start + size] for start in range(0, len(requests), size))

    def _warn_of_cuts(self, whole: Sequence[list[int]], kept: Sequence[list[int]]) -> None:
        if cut := sum(len(after) < len(before) for before, after in zip(whole, kept, strict=True)):
            log.warning("%d requests lose their first tokens, to fit a context of %d.", cut, self.max_length)

    def _refuse_error(self, error: str | None, context: list[int]) -> None:
        """lm-eval has no place for one request's error, and any number in its stead would bend the score."""
        if error is not None:
            ending = self._tokenizer.decode(context[-20:])
            raise UsageError(f"Cannot answer the request whose context ends in {ending!r}. {error}")


def _stop_strings(request: Instance) -> list[str]:
    gen_kwargs: Mapping[str, Any] = request.args[1]
    until = gen_kwargs.get("until") or []
    return [text for text in ([until] if isinstance(until, str) else until) if text]


def _row_ids(requests: Sequence[Instance]) -> Iterator[str]:
    """A request's seed follows from its id: its task, its document and its repeat. No other document changes that."""
    seen: Counter[str] = Counter()
    for request in requests:
        document = f"{request.task_name}/{request.doc_id}"
        yield f"{document}/{seen[document]}"
        seen[document] += 1
