"""The main module of a grader's process. It reads pickles from one pipe, and writes lines of JSON to another.

The first pickle has the settings, and is answered with null, or with the reason why there is no grader. Each later one
is a list of submissions. Every outcome is written at once, so that the parent knows which submission a crash was at.
"""

from __future__ import annotations

import hashlib
import json
import os
import pickle
import re
import sys
from typing import IO, Any

from pipeline.errors import UsageError
from pipeline.grading.graders import Grader, extract, make_grader
from pipeline.grading.outcome import Outcome, Submission, describe, ungraded

_MAX_EXTRACTED_CHARS = 1000


def serve(requests: IO[bytes], replies: IO[bytes]) -> None:
    def reply(value: Any) -> None:
        replies.write(json.dumps(value).encode() + b"\n")
        replies.flush()

    config, working_folder = pickle.load(requests)
    try:
        grader = make_grader(config, working_folder)
    except UsageError as error:
        reply(str(error))
        return
    pattern = None if config.extract is None else re.compile(config.extract)
    reply(None)
    while True:
        for submission in pickle.load(requests):
            reply(_grade(grader, pattern, submission))


def _grade(grader: Grader, pattern: re.Pattern[str] | None, submission: Submission) -> Outcome:
    extracted = extract(pattern, submission.text)
    try:
        outcome = grader(submission, extracted)
    except BaseException as error:  # sys.exit too
        outcome = ungraded("raised", describe(error), extracted)
    if (text := outcome.extracted) and len(text) > _MAX_EXTRACTED_CHARS:  # the hash keeps unequal answers' votes apart
        return outcome._replace(extracted=f"{text[:200]}... {hashlib.sha256(text.encode()).hexdigest()[:16]}")
    return outcome


if __name__ == "__main__":
    request_pipe, reply_pipe = map(int, sys.argv[1:])
    os.set_inheritable(reply_pipe, False)  # or a program that the grader starts would hide this one's death
    with open(request_pipe, "rb") as request_file, open(reply_pipe, "wb") as reply_file:
        serve(request_file, reply_file)
