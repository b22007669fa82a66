"""`--multirun`: one command line as several jobs."""

from __future__ import annotations

import math
import re
from collections.abc import Sequence
from itertools import islice, product
from typing import NamedTuple

from pipeline.data.store.credentials import redact
from pipeline.errors import UsageError
from pipeline.job.compose import GROUPS, Override, choices_of
from pipeline.job.values import split_at_commas, unquoted

MAX_JOBS = 1000


class Variant(NamedTuple):
    name: str  # of its subfolder
    words: list[str]
    swept: list[str]  # those of the words that differ between the jobs


def expand(words: Sequence[str]) -> list[Variant]:
    """Every combination, the last key changing fastest."""
    options = [_options(word) for word in words]
    if math.prod(map(len, options)) > MAX_JOBS:
        raise UsageError(f"The sweep has more than {MAX_JOBS:,} jobs. Split it.")
    variants = []
    for number, chosen in enumerate(product(*options)):
        swept = [word for word, among in zip(chosen, options, strict=True) if len(among) > 1]
        slugs = (re.sub(r"[^\w.]+", "-", redact(word), flags=re.ASCII).strip("-.")[-40:] for word in swept)
        variants.append(Variant("-".join([str(number), *slugs])[:200], list(chosen), swept))
    return variants


def _options(word: str) -> list[str]:
    key, text = Override.parse(word)
    if text is None or key == "output.dir":
        return [word]
    if re.fullmatch(r"(range|choice|glob)\(.*\)", text):
        return [f"{key}={value}" for value in _hydra_sweep(key, text)]
    return [f"{key}={unquoted(item)}" for item in split_at_commas(text)]


def _hydra_sweep(key: str, text: str) -> list[str]:
    from hydra.core.override_parser.overrides_parser import OverridesParser
    from hydra.core.override_parser.types import Glob
    from hydra.errors import HydraException

    try:
        override = OverridesParser.create().parse_override(f"key={text}")
        if isinstance(glob := override.value(), Glob):
            values = glob.filter(choices_of(key) if key in GROUPS else [])
        else:
            values = [unquoted(value) for value in islice(override.sweep_string_iterator(), MAX_JOBS + 1)]
    except (HydraException, ValueError) as error:
        raise UsageError(f"Cannot sweep {key} over {text}: {str(error).splitlines()[0]}") from None
    if not values:
        raise UsageError(f"{key}={text} sweeps over nothing.")
    return values
