"""The encoding of a CSV or text file for which `dataset.encoding` names none."""

from __future__ import annotations

import logging
import re

from pipeline.errors import UsageError
from pipeline.rules import Rules

log = logging.getLogger(__name__)

_UNICODE = ("utf-8", "utf-8-sig", "utf-16")
# These are recognised only to be refused: they are easily taken for one another, and a prompt must not rest on that.
# The other Latin code pages are left out, as too many Windows-1252 files would be taken for them.
OTHER_ENCODINGS = (
    *("cp1251", "koi8-r", "cp866", "cp1253", "cp1255", "cp1256", "cp874"),
    *("cp932", "euc_jis_2004", "gb18030", "big5hkscs", "cp949"),
)

# How a word in another script looks as Western text: a run of non-ASCII characters, with a letter at each end.
_GARBLED_WORD = re.compile(r"[À-ÿ][^\0-\x7f]{1,8}[À-ÿ]")
# Long stretches of ASCII would outvote the few cells that show the encoding. An even cut keeps UTF-16 aligned.
_INSIDE_ASCII_STRETCH = re.compile(rb"(?<=[\0-\x7f]{8})[\0-\x7f]{8}(?=[\0-\x7f]{8})")
_CONTROL_BYTE = re.compile(rb"[\0-\x08\x0e-\x1f]")  # a few colour codes would make a text count as binary


def detect_encoding(head: bytes) -> str:
    """The codec of a file that starts with these bytes. With no evidence for another, it is UTF-8."""
    if head.isascii():
        return "utf-8"
    import chardet

    sample = _CONTROL_BYTE.sub(b" ", _INSIDE_ASCII_STRETCH.sub(b"", head))
    western = _western_encoding(head)
    # Western accents and punctuation are letters in the others too. Only Shift-JIS spells words without such a run.
    others = OTHER_ENCODINGS if _GARBLED_WORD.search(sample.decode(western, "replace")) else ("cp932",)
    considered = (*_UNICODE, western, *others)
    found = chardet.detect(
        sample, max_bytes=len(sample), include_encodings=considered, no_match_encoding=None, compat_names=False
    )
    return found["encoding"] or "utf-8"


def choose_encoding(head: bytes, name: str, rules: Rules) -> str:
    """The codec to read the file `name` with. Raises UsageError if the user has to name it."""
    encoding = detect_encoding(head)
    if encoding in OTHER_ENCODINGS and rules.refuse_other_encodings:
        raise UsageError(
            f"{name} is not UTF-8, and looks like {encoding}. If that is right, set dataset.encoding={encoding}. "
            "If not, name its encoding with that key, or save the file as UTF-8."
        )
    if encoding in OTHER_ENCODINGS:
        warn_of_misread_input(name, encoding)
        return _western_encoding(head)
    if encoding not in _UNICODE:
        log.warning("%s is not UTF-8, and is read as %s. If it is not, set dataset.encoding.", name, encoding)
    return encoding


def warn_of_misread_input(name: str, encoding: str) -> None:
    log.warning(
        "%s looks like %s, but this run keeps the rules that it began under, which read it as Western European text. "
        "If its prompts are garbled, run the job in a new output.dir with dataset.encoding=%s.",
        *(name, encoding, encoding),
    )


def _western_encoding(head: bytes) -> str:
    """Only old Mac programs write Mac Roman, and they end their lines with a bare CR."""
    return "mac-roman" if b"\r" in head and b"\n" not in head else "cp1252"
