"""Refusing a draw that is too large to send, before it takes the store's lock and its memory."""

from collections.abc import Mapping, Sized
from typing import Any

import numpy as np

from diskreplay.base import checks
from diskreplay.errors import UsageError
from diskreplay.reading.source import Source
from diskreplay.schema.field import Field, step_bytes
from diskreplay.schema.nesting import is_under
from diskreplay.server import wire
from diskreplay.server.questions import Question

# The names of each reading call's positional arguments.
_POSITIONS = {
    "sample": ["n"],
    "sample_sequences": ["n", "length"],
    "sample_groups": ["n", "by"],
    "sample_episodes": ["n"],
    "get": ["ids"],
    "plan_batches": ["n"],
    "read_ahead": ["n"],
}
_ATTRIBUTE_BYTES = 32  # A step's id, episode, weight and so on.


class Gauge:
    """Arguments that make no sense count as small, and the call itself refuses them."""

    def __init__(self, source: Source[Any]) -> None:
        self._source = source
        self._fitting: dict[str, bytes] = {}  # The last question of each call that has passed.

    def require_fit(self, question: Question, text: bytes) -> None:
        name = question.name
        if name not in _POSITIONS or self._fitting.get(name) == text:
            return
        given = question.options | dict(zip(_POSITIONS[name], question.arguments, strict=False))
        schema = self._source.schema
        if (size := _steps(given) * _bytes_a_step(schema, given)) > wire.MAX_ARRAY_BYTES:
            raise UsageError(
                f"this batch would have about {size} bytes, and a message holds "
                f"{wire.MAX_ARRAY_BYTES}; ask for fewer steps or fields at a time"
            )
        if schema and not _has_numpy_numbers(given):
            self._fitting[name] = text


def _has_numpy_numbers(given: Mapping[str, Any]) -> bool:
    """NumPy's numbers travel among the arrays, so the same JSON may ask for more next time."""
    return any(getattr(value, "ndim", None) == 0 for value in given.values())


def _steps(given: Mapping[str, Any]) -> int:
    ids = given.get("ids")
    rows = ids.size if isinstance(ids, np.ndarray) else _length(ids) * _count(given.get("n"))
    width = _count(given.get("length", given.get("size"))) + _count(given.get("burn_in"), 0)
    return rows * width


def _bytes_a_step(schema: Mapping[str, Field], given: Mapping[str, Any]) -> int:
    fields, offsets = given.get("fields"), given.get("offsets")
    chosen = [fields] if isinstance(fields, str) else fields
    widths = dict.fromkeys(("obs", "next_obs"), _count(given.get("stack")))
    if isinstance(offsets, dict):
        widths |= {str(key): _length(shifts) for key, shifts in offsets.items()}
    size = _ATTRIBUTE_BYTES
    for name, field in schema.items():
        if not np.iterable(chosen) or any(is_under(name, str(each)) for each in chosen):
            width = max((each for key, each in widths.items() if is_under(name, key)), default=1)
            size += width * step_bytes([field])
    return size


def _count(value: Any, least: int = 1) -> int:
    return max(checks.integer(value) or 0, least)


def _length(value: Any) -> int:
    return len(value) if isinstance(value, Sized) and np.iterable(value) else 1
