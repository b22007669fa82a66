"""`dataset=hub`: whatever the `datasets` library loads."""

from __future__ import annotations

import logging
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import pyarrow as pa

from pipeline.data.dataset_config import HubConfig
from pipeline.data.sources.batch import BATCH_ROWS, Batch
from pipeline.data.sources.tables import row_type, typed_batches
from pipeline.data.store.credentials import redact
from pipeline.errors import UsageError

log = logging.getLogger(__name__)


def read_hub(config: HubConfig, name: str) -> tuple[pa.DataType, Iterator[Batch]]:
    try:
        dataset = _load(config, config.name or config.path or "")
    except UsageError:
        raise
    except Exception as error:  # the library lets its HTTP client's and its readers' errors through
        cause = redact(" ".join(str(error.__cause__ or error).split())[:600])
        raise UsageError(
            f"Cannot load the dataset {name}: {cause} Check dataset.name, config, split and revision; a gated "
            "dataset needs `hf auth login`."
        ) from None
    input_type = row_type(dataset.data.schema, name)
    tables = dataset.with_format("arrow").iter(BATCH_ROWS)
    stored = (batch for table in tables for batch in table.combine_chunks().to_batches())
    return input_type, typed_batches(stored, input_type, name, {})


def _load(config: HubConfig, address: str) -> Any:
    import datasets

    datasets.config.HF_UPDATE_DOWNLOAD_COUNTS = False
    if not sys.stderr.isatty():
        datasets.disable_progress_bars()
    folder = Path(address).expanduser()
    if folder.is_dir() and config.revision:
        raise UsageError(f"{address} is a folder, which has no revision. Leave dataset.revision out.")
    if "://" in address or any((folder / name).is_file() for name in ("state.json", "dataset_dict.json")):
        saved = datasets.load_from_disk(address if "://" in address else str(folder))
        if config.config or (config.split and not isinstance(saved, dict)):
            key = "config" if config.config else "split"
            raise UsageError(f"{redact(address)} was saved with no {key} to choose. Leave dataset.{key} out.")
        return _split(saved, config.split)
    if config.path and not folder.is_dir():
        raise UsageError(f"dataset.path names {address}, which is no folder. For a hub id, use dataset.name.")
    source = str(folder) if folder.is_dir() else address
    return _split(datasets.load_dataset(source, config.config, split=config.split, revision=config.revision), None)


def _split(loaded: Any, wanted: str | None) -> Any:
    if not isinstance(loaded, dict):
        return loaded
    name = wanted or (next(iter(loaded)) if len(loaded) == 1 else "train")
    if name not in loaded:
        raise UsageError(f"The dataset has no split {name!r}. Set dataset.split to one of: {', '.join(loaded)}.")
    if not wanted:
        log.info("The split is %s, of: %s.", name, ", ".join(loaded))
    return loaded[name]
