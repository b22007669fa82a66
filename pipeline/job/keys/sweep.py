"""`--multirun`: Hydra's sweeper combines the swept words, and each combination is then read as one command line.

Only the swept words travel through the sweeper, as quoted text. They name the job's subfolder as they were typed.
"""

from __future__ import annotations

import math
import re
from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import islice
from typing import Any

from hydra._internal.config_loader_impl import ConfigLoaderImpl
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Override
from hydra.errors import HydraException
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf, open_dict

from pipeline.data.store.credentials import redact
from pipeline.errors import UsageError
from pipeline.job.keys.composer import Composer, has_hydra_folder
from pipeline.job.keys.overrides import to_overrides
from pipeline.job.keys.quoting import escape, quote, unescape
from pipeline.job.keys.setting import Word
from pipeline.job.keys.values import split_at_commas, unquote

MAX_JOBS = 1000
_NUMBERED = "${hydra.job.num}"  # the default of hydra.sweep.subdir


class SweepLoader(ConfigLoaderImpl):
    """The config loader that Hydra's sweeper and launcher are given. A launcher may pickle it for another process."""

    def __init__(
        self, composer: Composer, words: Sequence[Word], scratch: str, check: Callable[[DictConfig], None]
    ) -> None:
        """`check` gets each job's config. The sweeper loads them all before it launches the first."""
        super().__init__(composer.loader.get_search_path())
        self._composer, self._scratch, self._check = composer, scratch, check
        self._options = [_options(composer, word) for word in words]
        if math.prod(map(len, self._options)) > MAX_JOBS:
            raise UsageError(f"The sweep has more than {MAX_JOBS:,} jobs. Split it.")
        self._axes: dict[str, int] = {}  # each swept word's name for the sweeper, and its index among the words
        for index, word in enumerate(words):
            if len(self._options[index]) > 1:
                # The sweeper takes a key once only, and in Hydra's grammar. Any other word goes by its index.
                usable = word.key not in self._axes and re.fullmatch(r"\w+(\.\w+)*", word.key, re.ASCII)
                self._axes[word.key if usable else f"word{index}"] = index

    def load_configuration(self, *args: Any, **kwargs: Any) -> DictConfig:
        """The config of the sweep as a whole: its first job's, with the swept words for its overrides."""
        first_job = [options[0] for options in self._options]
        config = self._compose(first_job)
        config.hydra.mode = RunMode.MULTIRUN
        config.hydra.overrides.task = [_axis(name, self._options[index]) for name, index in self._axes.items()]
        if params := config.hydra.sweeper.get("params"):  # a config file's sweep, which the command line overrides
            typed = {word.key for word in first_job}
            config.hydra.sweeper.params = {key: params[key] for key in params if key.lstrip("+") not in typed}
        if not has_hydra_folder(config.hydra, sweeping=True):
            config.hydra.sweep.dir = self._scratch  # the sweeper saves the whole config there, credentials and all
        OmegaConf.select(config, "output.dir", throw_on_resolution_failure=False)  # fixes its ${now:...} for all jobs
        return config

    def load_sweep_config(self, master_config: DictConfig, sweep_overrides: list[str]) -> DictConfig:
        """The config of one job. It gains `hydra.job.swept`, the words that set it apart, and `hydra.job.subfolder`."""
        typed = [options[0] for options in self._options]
        from_config_file, swept = [], []
        for word in map(_word, OverridesParser.create().parse_overrides(sweep_overrides)):
            if (index := self._axes.get(word.key)) is None:
                from_config_file.append(word)
            else:
                word = typed[index] = replace(typed[index], text=word.text)
            swept.append(word)
        config = self._compose([*from_config_file, *typed])
        OmegaConf.copy_cache(master_config, config)

        shown = [redact(f"{word.key}={word.text}") for word in swept]
        sweep: Any = OmegaConf.to_container(config.hydra.sweep)
        subfolder = sweep["subdir"]
        if subfolder == _NUMBERED:
            subfolder = "-".join([_NUMBERED, *map(_slug, shown)])
        with open_dict(config.hydra.job):
            config.hydra.job.swept = list(map(escape, shown))
            config.hydra.job.subfolder = subfolder
        if not has_hydra_folder(config.hydra, sweeping=True):
            config.hydra.sweep.subdir = ""  # or Hydra would make an empty folder for each job
        self._check(config)
        return config

    def _compose(self, words: list[Word]) -> DictConfig:
        return self._composer.compose(to_overrides(self._composer, words, sweeping=True))


def _slug(word: str) -> str:
    return re.sub(r"[^\w.]+", "-", word, flags=re.ASCII).strip("-.")[-40:]


def _options(composer: Composer, word: Word) -> list[Word]:
    if word.text is None or word.key == "output.dir" or word.key.startswith("hydra."):
        return [word]
    if re.fullmatch(r"(range|choice|glob)\(.*\)", word.text):
        texts = _evaluate(composer, word)
    else:
        texts = list(map(unquote, split_at_commas(word.text)))
    if len(texts) > 1 and word.key.startswith("hydra/"):
        raise UsageError(f"Hydra cannot sweep over its own {word.key}. Give it one choice.")
    return [replace(word, text=text) for text in texts]


def _evaluate(composer: Composer, word: Word) -> list[str]:
    group = "key" if "." in word.key else word.key  # for glob(), which lists a group's files
    try:
        (sweep,) = OverridesParser.create(composer.loader).parse_overrides([f"{group}={word.text}"])
        texts = list(map(unquote, islice(sweep.sweep_string_iterator(), MAX_JOBS + 1)))
    except (HydraException, ValueError) as error:
        raise UsageError(f"Cannot sweep {word.key} over {word.text}: {str(error).splitlines()[0]}") from None
    if not texts:
        raise UsageError(f"{word} sweeps over nothing.")
    return texts


def _axis(name: str, options: list[Word]) -> str:
    texts = (quote(escape(str(word.text))) for word in options)
    return f"{name}={','.join(texts)}"


def _word(override: Override) -> Word:
    value = override.value()
    text = unescape(value) if isinstance(value, str) else override.get_value_element_as_str()
    return Word.parse(f"{override.get_key_element()}={text}")
