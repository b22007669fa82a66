"""Bounds on one row of the input. Each lies far above real use, and turns a wrong file into a quick refusal."""

MAX_ROW_CHARS = 16 << 20  # also of a template's output
MAX_NESTING = 100
