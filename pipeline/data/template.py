"""`dataset.template`: sandboxed Jinja over a row. The row's values are only ever data, never a template."""

from __future__ import annotations

import json
from collections.abc import Iterator, Mapping
from functools import lru_cache
from typing import Any

import jinja2
from jinja2 import meta, nodes, sandbox

from pipeline.data.limits import MAX_ROW_CHARS
from pipeline.data.row import cell, find_column, map_as_dict
from pipeline.errors import RowError, UsageError

_WHOLE_ROW = "row"
_TOO_LONG = f"dataset.template makes more than {MAX_ROW_CHARS:,} characters of it. Correct the template."


class RowTemplate:
    def __init__(self, source: str) -> None:
        environment = _Sandbox(undefined=_Missing, finalize=_printable, keep_trailing_newline=True)
        environment.filters["tojson"] = _to_json
        del environment.filters["random"], environment.globals["lipsum"]
        try:
            tree = environment.parse(source)
            needed = meta.find_undeclared_variables(tree)
            self._template = environment.from_string(source)
        except jinja2.TemplateSyntaxError as error:
            raise UsageError(f"dataset.template is broken at line {error.lineno}: {error.message}") from None
        except (RecursionError, SyntaxError):  # the second is Python's, for the code that Jinja makes
            raise UsageError("dataset.template nests too deeply. Flatten it.") from None
        self._names = {node.name for node in tree.find_all(nodes.Name)}  # a column may be named `range`, too
        self.reads_row = bool(self._names)
        row_fields = {
            node.attr if isinstance(node, nodes.Getattr) else getattr(node.arg, "value", None)
            for node in tree.find_all((nodes.Getattr, nodes.Getitem))
            if isinstance(node, nodes.Getattr | nodes.Getitem) and getattr(node.node, "name", "") == _WHOLE_ROW
        }
        methods = set(dir(dict))
        self.columns = sorted(needed - {_WHOLE_ROW} | {name for name in row_fields - methods if isinstance(name, str)})

    def render(self, row: Mapping[str, Any]) -> str:
        """Raises RowError for a fault that depends on the row's values, and UsageError past the limit."""
        values = {name: value for name in self._names if (value := map_as_dict(cell(row, name))) is not None}
        if _WHOLE_ROW in self._names:
            values.setdefault(_WHOLE_ROW, row)
        pieces, length = [], 0
        try:
            for piece in self._template.generate(values):
                pieces.append(piece)
                length += len(piece)
                if length > MAX_ROW_CHARS:
                    raise UsageError(_TOO_LONG)
        except (UsageError, MemoryError):
            raise UsageError(_TOO_LONG) from None
        except sandbox.SecurityError as error:
            raise UsageError(f"dataset.template does what its sandbox forbids: {error}") from None
        except Exception as error:  # a template is a program, and can fail in any way on a row's values
            raise RowError("bad_template", f"dataset.template fails on this row: {error}") from None
        return "".join(pieces)


compile_template = lru_cache(maxsize=8)(RowTemplate)


class _Missing(jinja2.Undefined):
    """A missing or null value. `if` and `default` may test it; printing it fails."""

    __str__ = __iter__ = __len__ = jinja2.Undefined._fail_with_undefined_error


class _Sandbox(sandbox.ImmutableSandboxedEnvironment):
    intercepted_binops = frozenset({"*", "**"})

    def call_binop(self, context: Any, operator: str, left: Any, right: Any) -> Any:
        for sequence, times in ((left, right), (right, left)):
            repeats = isinstance(sequence, str | list | tuple) and isinstance(times, int)
            if repeats and len(sequence) * times > MAX_ROW_CHARS:
                raise UsageError(_TOO_LONG)
        if operator == "**" and isinstance(left, int) and isinstance(right, int) and left.bit_length() * right > 1e5:
            raise UsageError(_TOO_LONG)
        return super().call_binop(context, operator, left, right)

    def getattr(self, owner: Any, name: str) -> Any:
        """A field comes before a method, so that `order.items` is the order's."""
        if isinstance(owner, dict) and find_column(name, map(str, owner)) is not None:
            return self.getitem(owner, name)
        return super().getattr(owner, name)

    def getitem(self, owner: Any, name: Any) -> Any:
        if not (isinstance(owner, dict) and isinstance(name, str)):
            return super().getitem(owner, name)
        value = map_as_dict(owner.get(find_column(name, map(str, owner))))
        return self.undefined(name=name) if value is None else value


def _to_json(value: Any, indent: int | None = None) -> str:
    """Jinja's own filter escapes for HTML."""

    def text(other: Any) -> str:
        return str(_printable(other))

    return json.dumps(value, ensure_ascii=False, indent=indent, default=text)


def _printable(value: Any) -> Any:
    """What a value prints as. The text of a method or a generator would hold an address, which varies."""
    if isinstance(value, jinja2.Undefined):
        return value
    if value is None or callable(value) or isinstance(value, Iterator):
        raise TypeError(f"it prints {'null' if value is None else 'a ' + type(value).__name__}, which is not text")
    return _to_json(value) if isinstance(value, bool | list | dict) else value
