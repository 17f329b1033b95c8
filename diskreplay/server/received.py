"""An actor's calls, as the learner has read them from a message."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

from diskreplay.base import checks
from diskreplay.batch import Array
from diskreplay.schema.schema import common_length
from diskreplay.schema.steps import Given, RowOptions
from diskreplay.server.layouts import builder
from diskreplay.store.writing.writer import Writer

Apply = Callable[[Writer, slice], object]


class Received(NamedTuple):
    """A call, or a run of single adds with the numbers `first` to `last`.

    Attributes:
        apply: makes the call, or a slice of the adds.
        rows: for each single add, its place in `streams`.
    """

    first: int
    last: int
    streams: list[str]
    apply: Apply
    adds_steps: bool
    rows: list[int]


def parse(headers: list[dict[str, Any]], data: Array, prefix: str) -> Iterator[Received]:
    """`prefix` sets the client's streams apart from all others."""
    offset = 0
    for header in headers:
        name, first = header["name"], checks.whole("first", header["first"])
        start, offset = offset, offset + checks.whole("bytes", header["bytes"], least=0)
        own = data[start:offset]
        given = {key: builder(layout)(own) for key, layout in header["arguments"].items()}
        names = given.pop("streams") if "streams" in given else [given.pop("stream")]
        streams = [prefix + repr(checks.label("a stream", each)) for each in names]
        apply = _CALLS[name](streams, **given)
        rows = given["rows"].tolist() if name == "add" else []
        yield Received(first, first + max(len(rows), 1) - 1, streams, apply, "steps" in given, rows)


def _add(streams: list[str], steps: Any, rows: Any, priorities: Any) -> Apply:
    """A priority of NaN stands for none."""
    columns = Given.many(steps).columns
    shapes = {rows.shape, priorities.shape, (common_length(columns),)}
    fits = rows.dtype == np.int64 and priorities.dtype == np.float64 and len(shapes) == 1
    if not (fits and 0 <= rows.min() <= rows.max() < len(streams) == len(set(streams))):
        raise ValueError("its steps, streams and priorities disagree")
    has_any = len(checks.priority_array(priorities[~np.isnan(priorities)])) > 0

    def apply(writer: Writer, part: slice) -> None:
        given = Given({name: column[part] for name, column in columns.items()}, steps)
        writer.add_rows(given, streams, rows[part], priorities[part] if has_any else None)

    return apply


def _extend(streams: list[str], steps: Any, priority: Any) -> Apply:
    return lambda writer, _: writer.extend(Given.many(steps), streams[0], priority)


def _add_batch(streams: list[str], steps: Any, **options: Any) -> Apply:
    """A rollout comes as this too, with the rows of one moment after another."""
    checked = RowOptions(streams, **options)
    if common_length(Given.many(steps).columns) % max(len(streams), 1):
        raise ValueError("its steps and its streams disagree")
    return lambda writer, _: writer.add_batch(Given.many(steps), checked, len(streams))


def _add_episode(streams: list[str], steps: Any, metadata: Any) -> Apply:
    return lambda writer, _: writer.add_episode(Given.episode(steps), streams[0], metadata)


def _end_episode(streams: list[str], metadata: Any) -> Apply:
    return lambda writer, _: writer.end_episode(streams[0], metadata)


def _discard_episode(streams: list[str]) -> Apply:
    return lambda writer, _: writer.discard_episode(streams[0])


_CALLS: dict[str, Callable[..., Apply]] = {
    "add": _add,
    "extend": _extend,
    "add_batch": _add_batch,
    "add_episode": _add_episode,
    "end_episode": _end_episode,
    "discard_episode": _discard_episode,
}
