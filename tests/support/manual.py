"""Code as the manual has it."""

import re

from tests.support.jobs import ROOT


def python_block(page, heading):
    """The first one under that heading."""
    text = (ROOT / "docs" / page).read_text("utf-8")
    return re.search(rf"^#+ {heading}$.*?^```python\n(.*?)^```", text, re.MULTILINE | re.DOTALL)[1]
