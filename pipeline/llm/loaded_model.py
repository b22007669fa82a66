"""One engine that serves call after call, through the code that a job has for rows, conversations and seeds."""

from __future__ import annotations

import gc
import logging
import threading
from collections.abc import Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager
from typing import TYPE_CHECKING, Any

from pipeline.data.sample import Sample
from pipeline.data.seeds import draw_seed
from pipeline.data.store.parts import Record
from pipeline.engine.request import Request
from pipeline.engine.sampling.params import SamplingParamsError
from pipeline.engine.speculation.drafter_factory import check_drafter
from pipeline.errors import JobError, UsageError
from pipeline.generation.conversation import Conversation, key_of
from pipeline.generation.prompt_prefetch import PrefetchQueue
from pipeline.job.job_config import JobConfig
from pipeline.job.job_model import JobModel
from pipeline.job.literal_values import warn_of_literal_values
from pipeline.job.prepare import check_model
from pipeline.job.scan import Scan
from pipeline.llm.progress import CallProgress
from pipeline.llm.prompts import read_samples
from pipeline.llm.scores import Pair, Score
from pipeline.rules import CURRENT_RULES
from pipeline.signals import signals_deferred

if TYPE_CHECKING:
    from torch import Tensor

log = logging.getLogger(__name__)
