"""The job that a command line describes, without running it."""

from functools import cache

from pipeline.job.job_config import KINDS, JobConfig
from pipeline.job.keys.composed import job_config_of
from pipeline.job.keys.composer import Composer
from pipeline.job.keys.overrides import to_overrides
from pipeline.job.keys.schema import Schema
from pipeline.job.keys.setting import Word

_composer = cache(Composer)


def schema_for(group, kind):
    """The keys of a job that differs from the default one in this choice."""
    default = JobConfig().flat()
    return Schema({name: default[name] for name in KINDS} | {group: kind})


def compose_job(words):
    return job_config_of(_composer().compose(to_overrides(_composer(), list(map(Word.parse, words)))))
