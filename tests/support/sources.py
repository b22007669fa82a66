"""Read an input as a job would, with no model."""

from pipeline.data.dataset_config import FileConfig
from pipeline.data.sources.source import open_source


class Read:
    def __init__(self, config):
        source = open_source(config)
        batches = list(source.batches)
        self.type, self.reading = source.input_type, source.reading
        self.inputs = [value for batch in batches for value in batch.inputs.to_pylist()]
        rows = [row for batch in batches for row in batch.rows]
        self.samples = [source.reading.sample(number, row.values) for number, row in enumerate(rows)]
        assert self.samples == [source.reading.sample(*stored) for stored in enumerate(self.inputs)]

    @property
    def ids(self):
        return [sample.id for sample in self.samples]

    @property
    def prompts(self):
        """The last message before each row's first answer, or the code of the row's error."""
        return [
            sample.error.partition(":")[0] if sample.error else sample.text or sample.turns[0][-1]["content"]
            for sample in self.samples
        ]


def read_path(path, **keys):
    return Read(FileConfig(path=str(path), **keys))


def user(text):
    return {"role": "user", "content": text}


def assistant(text):
    return {"role": "assistant", "content": text}
