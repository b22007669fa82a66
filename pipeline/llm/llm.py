"""`LLM`: the public face of a model that stays loaded."""

from __future__ import annotations

import os
from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Any

from pipeline.errors import UsageError
from pipeline.job.keys.overrides import compose_keys
from pipeline.llm.keys import call_config, job_keys, keys_that_need_a_job
from pipeline.llm.loaded_model import LoadedModel
from pipeline.llm.prompts import Prompt, json_lines
from pipeline.llm.scores import Pair, Score

if TYPE_CHECKING:
    from torch import Tensor

    from pipeline.data.store.parts import Record


class LLM:
    """A model in this process, with its prefix cache and its drafter. No call changes what a later one gives, apart
    from `load_weights`.

    `model` is a preset, a hub id or a folder. `keys` are a job's, apart from those that need a run folder or a cluster.
    """

    def __init__(
        self,
        model: str | os.PathLike[str] | None = None,
        *,
        keys: Mapping[str, Any] | None = None,
        progress: bool = True,
    ) -> None:
        self._config = compose_keys(job_keys(model, keys))
        if refused := keys_that_need_a_job(self._config):
            raise UsageError(
                f"An LLM cannot honour {', '.join(refused)}: it runs in this process, and has no input file and no "
                "run folder. Leave that out, or call generate() or run_job()."
            )
        self._loaded = LoadedModel(self._config, progress=progress)
        self._loaded.load()

    def generate(self, prompts: Iterable[Prompt], *, seed: int | None = 0, **sampling: Any) -> list[Record]:
        """The completions by row, child and turn: those that a job over the same rows would store.

        A prompt is a text, a list of token ids or of messages, or a row as an input file has it. `sampling` takes the
        sampling keys, over those of `keys`. The same seed gives the same completions again.
        """
        config = call_config(self._config, seed, sampling)
        return self._loaded.generate(json_lines(prompts), config)

    def score(self, pairs: Iterable[Pair]) -> list[Score]:
        """The score of each (context, continuation). Each side is text or token ids, and gets no chat template."""
        return self._loaded.score(pairs)

    def load_weights(self, weights: Iterable[tuple[str, Tensor]] | Mapping[str, Tensor]) -> None:
        """Replace some or all weights with these tensors, named as transformers names them. It takes all or none."""
        self._loaded.load_weights(weights)

    @property
    def weights_hash(self) -> str:
        """A hash of the weights that it has now."""
        return str(self._loaded.fingerprint()["weights"])

    def close(self) -> None:
        """Free the weights, the caches and the threads."""
        self._loaded.close()

    def __enter__(self) -> LLM:
        return self

    def __exit__(self, *_: Any) -> None:
        self.close()


def loaded_model_of(llm: LLM) -> LoadedModel:
    """For this package's own use: its tokenizer and its checkpoint are no public names."""
    return llm._loaded
