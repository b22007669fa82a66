"""One engine that serves call after call, through the code that a job has for rows, conversations and seeds."""

from __future__ import annotations

import gc
import logging
import threading
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import replace
from typing import TYPE_CHECKING, Any, NamedTuple, cast

from pipeline.data.dataset_config import ColumnsConfig
from pipeline.data.seeds import draw_seed
from pipeline.data.sources.template_file import with_template_text
from pipeline.data.store.parts import Record
from pipeline.engine.sampling.params import SamplingParams
from pipeline.engine.speculation.drafter_factory import check_drafter
from pipeline.errors import JobError, UsageError
from pipeline.generation.conversation import Conversation
from pipeline.job.job_config import JobConfig
from pipeline.job.job_model import JobModel
from pipeline.job.literal_values import warn_of_literal_values
from pipeline.job.parsing import warn_of_unknown_format
from pipeline.job.prepare import check_model
from pipeline.job.scan import Scan
from pipeline.llm.call import Call
from pipeline.llm.progress import CallProgress
from pipeline.llm.prompts import read_samples
from pipeline.llm.scores import Pair, Score, scored_contexts, scores_in_order
from pipeline.rules import CURRENT_RULES
from pipeline.signals import signals_deferred

if TYPE_CHECKING:
    from torch import Tensor

    from pipeline.engine.engine import Engine
    from pipeline.engine.weight_updater import WeightUpdater

log = logging.getLogger(__name__)


class _Loaded(NamedTuple):
    engine: Engine
    weights: WeightUpdater


class LoadedModel:
    """Calls from several threads take turns. A call that is interrupted leaves its requests for the next to drop.

    No local variable holds the engine: a notebook keeps the last traceback, whose frames would outlive `close`.
    """

    def __init__(self, config: JobConfig, *, progress: bool = True) -> None:
        """The weights load at `load` or in the first call, once its prompts have been checked."""
        warn_of_literal_values(config)
        self._config, self._shows_progress = config, progress
        self._dataset = with_template_text(cast(ColumnsConfig, config.dataset))
        self._model: JobModel | None = JobModel(config.model, CURRENT_RULES, fetch_weights=True)  # None once closed
        self._loaded: _Loaded | None = None
        self._last_checked: tuple[Scan, SamplingParams] | None = None
        self._lock = threading.RLock()

    @property
    def model(self) -> JobModel:
        if self._model is None:
            raise UsageError("This LLM is closed. Make a new one.")
        return self._model

    @property
    def numerics(self) -> str:
        return self._engine.numerics

    def load(self) -> None:
        self._check(Scan(), self._config)
        self._load_once()

    def generate(self, lines: Sequence[str], config: JobConfig) -> list[Record]:
        """`config` is this model's, with the call's seed and sampling keys."""
        model = self.model
        if not lines:
            return []
        sampling = config.sampling.given()
        samples, scanned = read_samples(lines, self._dataset, sampling)
        self._check(scanned, config)
        if scanned.chats and not self._dataset.split_special_tokens:
            model.warn_of_special_tokens(samples)
        seed = draw_seed() if config.seed is None else config.seed
        parser = model.parser if config.output.parse else None
        conversations = [
            Conversation(row, sample, seed, sampling, model.renderer, parser=parser)
            for row, sample in enumerate(samples)
        ]
        self._run(conversations)
        records = [record for conversation in conversations for record in conversation.records]
        records.sort(key=lambda record: (record.row, record.child, record.turn))
        # A row that failed before it had a prompt has no tokens.
        return [record._replace(prompt_token_ids=record.prompt_token_ids or []) for record in records]

    def score(self, pairs: Iterable[Pair]) -> list[Score]:
        split_special_tokens = self._dataset.split_special_tokens
        contexts = scored_contexts(pairs, self.model.renderer, split_special_tokens=split_special_tokens)
        self._run(contexts)
        return scores_in_order(contexts)

    def load_weights(self, weights: Iterable[tuple[str, Tensor]] | Mapping[str, Tensor]) -> None:
        with self._lock:
            self._drop_requests()
            self._load_once().weights.load(weights)

    def fingerprint(self) -> dict[str, Any]:
        with self._lock:
            return self._load_once().weights.fingerprint()

    def close(self) -> None:
        with self._lock:
            was_loaded = self._loaded is not None
            self._model = self._loaded = None
        if was_loaded:
            import torch

            gc.collect()  # an engine's parts refer to each other
            torch.cuda.empty_cache()

    @property
    def _engine(self) -> Engine:
        return self._load_once().engine

    def _load_once(self) -> _Loaded:
        if self._loaded is None:
            from pipeline.engine.build import load_engine  # it imports torch and the kernels, which takes seconds
            from pipeline.engine.weight_updater import WeightUpdater

            model, config = self.model, self._config
            check_drafter(model.checkpoint, config.drafter)
            with _memory_errors():
                engine = load_engine(model.checkpoint, model.tokenizer, config.engine, config.drafter)
            log.info("Loaded %s: %s.", model.checkpoint.name, engine.description)
            self._loaded = _Loaded(engine, WeightUpdater(engine, model.checkpoint))
        return self._loaded

    def _check(self, scanned: Scan, config: JobConfig) -> None:
        """A call of the same kind as the last is not checked again, which would repeat the warnings too."""
        kind = replace(scanned, sha256="", rows=0, completions=0), config.sampling.params()
        if kind != self._last_checked:
            check_model(self.model, scanned, config.sampling.params())
            if config.output.parse:
                warn_of_unknown_format(self.model.parser, config, scanned)
            self._last_checked = kind

    def _run(self, conversations: Sequence[Conversation]) -> None:
        """Take each to its end. Their `row` is their index."""
        with self._lock, _memory_errors(), ExitStack() as stack:
            self._load_once().weights.check_whole()
            self._drop_requests()
            self._engine.reset_output_lengths()  # a call has prompts and settings of its own
            call = stack.enter_context(closing(Call(conversations)))
            progress = stack.enter_context(closing(CallProgress(self._engine, call.total)))
            while True:
                while self._engine.room > 0 and (request := call.next_request()):
                    self._engine.submit(request)
                if self._shows_progress:
                    progress.update(self._engine, call.finished)
                if self._engine.idle:
                    return
                with self._engine_work():
                    completions = self._engine.step()
                for completion in completions:
                    if request := call.proceed(completion):
                        self._engine.submit(request, urgent=True)  # while its earlier turns are in the prefix cache

    def _drop_requests(self) -> None:
        if not self._engine.idle:
            with self._engine_work():
                self._engine.cancel_all()

    @contextmanager
    def _engine_work(self) -> Iterator[None]:
        """An engine that is stopped in the middle of a step is unsound. So Ctrl-C waits, and any other fault closes."""
        with signals_deferred():
            try:
                yield
            except JobError:  # the scheduler has refused a sequence, before the step began
                raise
            except BaseException:
                self.close()
                raise


@contextmanager
def _memory_errors() -> Iterator[None]:
    import torch

    try:
        yield
    except (MemoryError, torch.OutOfMemoryError) as error:
        remedy = "Lower engine.kv_cache_gb or engine.max_sequences."
        raise JobError(f"The model ran out of memory ({error}). {remedy}") from None
