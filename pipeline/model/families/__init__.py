"""One file for each `model_type`, under that name. Its class `Family` says how the model differs from Llama."""

from __future__ import annotations

import importlib
import pkgutil
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from pipeline.model import multimodal
    from pipeline.model.families import llama

MODEL_TYPES = sorted(module.name for module in pkgutil.iter_modules(__path__))


def find_family(model_type: str) -> type[llama.Family | multimodal.Family]:
    return importlib.import_module(f"{__name__}.{model_type}").Family
