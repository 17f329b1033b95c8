"""LeRobot's columns of language records. A store keeps each row's list as JSON text."""

import json
from typing import Any

import numpy as np

from diskreplay.batch import Array
from diskreplay.errors import UsageError
from diskreplay.formats.containers import arrow
from diskreplay.formats.containers.text import text_column
from diskreplay.formats.names import way_without

SUBTASK = "subtask"
KEYS = ("language_persistent", "language_events")


def to_text(column: Any) -> Array:
    return text_column(json.dumps(row, ensure_ascii=False) for row in column.to_pylist())


def counted_from(start: float, texts: Array) -> Array:
    """Persistent records tell when they take effect, so they move with the rows' timestamps."""
    if not start:
        return texts
    rows = to_records("language_persistent", texts).to_pylist()
    for record in (
        record for row in rows for record in row or () if record["timestamp"] is not None
    ):
        record["timestamp"] -= start
    return text_column(map(json.dumps, rows))


def with_subtasks(labels: Array, times: Array, texts: Array | None) -> Array:
    """An episode's persistent records, with its own subtasks if it has labels.

    A record holds until the next, so a blank one ends a label that no other follows.
    """
    starts = np.flatnonzero(labels != np.append("", labels[:-1]))
    if texts is not None and not len(starts):
        return texts
    known = [] if texts is None else json.loads(texts[0] or "[]")
    records = [each for each in known if each.get("style") != SUBTASK] + [
        {
            "role": "assistant",
            "content": labels[at],
            "style": SUBTASK,
            "timestamp": float(times[at]),
        }
        for at in starts
    ]
    return text_column([json.dumps(records)] * len(labels))


def to_records(key: str, texts: Array) -> Any:
    pa = arrow.pa()
    parts = dict.fromkeys(("role", "content", "style"), pa.string())
    parts |= {"timestamp": pa.float32()} if key == "language_persistent" else {}
    parts |= {"camera": pa.string(), "tool_calls": pa.list_(pa.string())}
    try:
        return pa.array([json.loads(text or "[]") for text in texts], pa.list_(pa.struct(parts)))
    except (ValueError, TypeError) as error:
        problem = f"{key!r} must hold LeRobot's language records as JSON: {error}"
        raise UsageError(problem + way_without(key)) from None
