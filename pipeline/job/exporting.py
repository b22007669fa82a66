"""`output.export`: the files under a run's exports/."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from pipeline.data.exports.write import Export, export_to_file
from pipeline.data.sources.listing import is_among_files
from pipeline.data.store.folder import RunFolder
from pipeline.data.store.location import Location
from pipeline.data.store.output_config import EXPORT_FORMATS
from pipeline.data.store.reader import open_run
from pipeline.errors import UsageError
from pipeline.tracking.observer import Observer
from pipeline.tracking.report import REPORT_FILE


class Exports(Observer):
    """Writes the exports when a run finishes. Every attempt first deletes the old ones, so none is ever stale.

    Unlike other observers it may raise: a job whose export is missing has failed, and running it again writes it.
    """

    def __init__(self, folder: RunFolder, formats: Sequence[str], model: str | None) -> None:
        self._folder, self._formats, self._model = folder, formats, model
        self.written: dict[str, str] = {}  # each file, and what it holds

    def start(self, run_id: str, job: Mapping[str, Any], folder: str) -> None:
        for format in EXPORT_FORMATS:
            _export_file(self._folder, format).delete()
        (self._folder.root / REPORT_FILE).delete()  # it would be stale too

    def finish(self, fingerprint: str, summary: Mapping[str, Any]) -> None:
        self.write_missing()

    def write_missing(self) -> None:
        for format in self._formats:
            file = _export_file(self._folder, format)
            if file.is_written():
                self.written.setdefault(str(file), "as before")
            else:
                run = open_run(self._folder.root.address, finished=True)
                self.written[str(file)] = export_to_file(run, Export(format, self._model), file)


def refuse_input_among_exports(folder: RunFolder, input_path: str | None) -> None:
    for file in (_export_file(folder, format) for format in EXPORT_FORMATS):
        if input_path and is_among_files(file, input_path):
            raise UsageError(f"{file} is the job's input, and the job would replace it. Choose another output.dir.")


def _export_file(folder: RunFolder, format: str) -> Location:
    return folder.root / f"exports/{format}.jsonl"
