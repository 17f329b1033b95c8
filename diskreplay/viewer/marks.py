"""What the page marks on an episode's timeline: its labels, and its problems."""

from itertools import pairwise
from typing import Any

import numpy as np

from diskreplay.review import problems_of
from diskreplay.schema.field import Field, is_text
from diskreplay.viewer.labels import cut
from diskreplay.viewer.numbers import Report
from diskreplay.viewer.timeline import Timeline

_MOST_MARKS = 500  # In one lane.
_RECORDED_LABELS = ("subtask", "intervention")


def labels_of(timeline: Timeline) -> list[Report]:
    """A lane for each field of labels, with a mark for each run of steps that share one."""
    names = [name for name, field in timeline.schema.items() if _holds_labels(name, field)]
    return [_lane(name, _runs(timeline, name)) for name in names]


def problems_in(timeline: Timeline) -> list[Report]:
    """A lane for each kind of problem that `check` finds, in each field."""
    lanes: dict[tuple[str, str | None], list[Report]] = {}
    for problem in problems_of(timeline.reader, timeline.episode.id):
        text = f"{problem.field}: {problem.detail}" if problem.field else problem.detail
        mark = {"start": problem.step, "stop": problem.stop, "text": text}
        lanes.setdefault((problem.kind, problem.field), []).append(mark)
    return [_lane(kind, marks) for (kind, _), marks in lanes.items()]


def _lane(name: str, marks: list[Report]) -> Report:
    return {"name": name, "marks": marks[:_MOST_MARKS], "more": len(marks[_MOST_MARKS:])}


def _holds_labels(name: str, field: Field) -> bool:
    is_flag = field.dtype.kind == "b" and field.shape == ()
    return (is_flag or is_text(field)) and (field.mutable or name in _RECORDED_LABELS)


def _runs(timeline: Timeline, name: str) -> list[Report]:
    values = timeline.read(name, 0, len(timeline.ids))
    changes = (np.flatnonzero(values[1:] != values[:-1]) + 1).tolist()
    return [
        {"start": start, "stop": stop, "text": _text(values[start])}
        for start, stop in pairwise([0, *changes, len(values)])
        if values[start]
    ]


def _text(value: Any) -> str:
    return cut(value) if isinstance(value, str) else "true"
