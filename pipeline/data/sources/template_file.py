"""`dataset.template_file`: a row template that is kept in a file."""

from __future__ import annotations

from dataclasses import replace

from pipeline.data.dataset_config import ColumnsConfig
from pipeline.data.limits import MAX_ROW_CHARS
from pipeline.data.store.location import Location, StorageError
from pipeline.data.template import compile_template
from pipeline.errors import UsageError


def with_template_text(config: ColumnsConfig) -> ColumnsConfig:
    """The keys with the file's text as `template`. The manifest keeps that text, so the run outlives the file."""
    if config.template_file is None:
        return config
    file = Location.of(config.template_file)
    text = _read(file).removesuffix("\n").removesuffix("\r")  # editors end a file with a line break
    try:
        compile_template(text)
    except UsageError as error:
        raise UsageError(f"In {file}: {error}") from None
    return replace(config, template=text, template_file=None)


def _read(file: Location) -> str:
    try:
        with file.open() as stream:
            content = stream.read(MAX_ROW_CHARS + 1)
        if len(content) > MAX_ROW_CHARS:
            raise UsageError(f"dataset.template_file names {file}, which has over {MAX_ROW_CHARS:,} bytes.")
        return str(content.decode("utf-8-sig"))
    except FileNotFoundError:
        raise UsageError(f"dataset.template_file names {file}, which does not exist.") from None
    except UnicodeDecodeError:
        raise UsageError(f"dataset.template_file names {file}, which is not UTF-8. Save it as UTF-8.") from None
    except StorageError as error:
        raise UsageError(f"dataset.template_file: {error}") from None
