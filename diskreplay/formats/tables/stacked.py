"""Arrays of shape (episodes, T, ...), in which each row is a whole episode.

The steps of several agents or environments have such a shape too, so the user must say which it is.
"""

from collections.abc import Callable, Mapping
from operator import attrgetter
from typing import Any

from diskreplay.batch import Array
from diskreplay.errors import UsageError
from diskreplay.formats.job import Job
from diskreplay.formats.names import MARKERS, top
from diskreplay.formats.recording import FLAGS
from diskreplay.formats.rows import Column, ReadAhead
from diskreplay.formats.tables.table import FlatTable

Shape = tuple[int, ...]

_FLAGS = ("done", *FLAGS)
_OF_A_STEP = ("obs", "next_obs", "action", "reward", *_FLAGS)


def unstack(
    table: FlatTable, job: Job, shape_of: Callable[[Any], Shape] = attrgetter("shape")
) -> None:
    """Give such a table a row a step if `--episode-length` is T, and otherwise suggest that."""
    if job.declared or job.ends_at or table.is_whole or table.ends is not None:
        return
    fields = {c: name for c in table.columns if (name := job.choose(c, table.names[c]))}
    if not (stacked := _stacked_shapes(table, fields, shape_of)):
        return
    length = min(shape[1] for shape in stacked.values())
    flags = [column for column in stacked if fields[column] in _FLAGS]
    if job.episode_length != length:
        way = f"if a row is a whole episode, pass --episode-length {length}"
        if flags:
            raise UsageError(f"{flags[0]!r} has {length:,} values a row; {way}")
        job.note(f"each row is taken as one step, though its arrays have {length:,} entries; {way}")
        return
    for column in flags:
        if table.columns[column].whole()[:, :-1].any():
            raise UsageError(
                f"{column!r} is set before the end of a row, so the rest of that row may be "
                "padding or another episode; save the arrays with a row a step"
            )
    job.note(f"each row is taken to be a whole episode of {length:,} steps")
    table.columns |= {c: _Unstacked(table.columns[c], shape) for c, shape in stacked.items()}


def _stacked_shapes(
    table: FlatTable, fields: Mapping[str, str], shape_of: Callable[[Any], Shape]
) -> dict[str, Shape]:
    """The shapes of the columns that have an episode a row. Nothing, if the table has none."""
    own = [column for column, name in fields.items() if top(name) in _OF_A_STEP]
    leader = next((column for column in own if top(fields[column]) in ("action", "reward")), None)
    if leader is None or any(name in MARKERS for name in fields.values()):
        return {}
    leading = shape_of(table.columns[leader])[:2]
    if len(leading) < 2 or leading[1] < 2:
        return {}
    with_final = leading[0], leading[1] + 1
    shapes = {column: shape_of(table.columns[column]) for column in fields}
    stacked = {c: shape for c, shape in shapes.items() if shape[:2] in (leading, with_final)}
    # Observations and actions that are vectors of one size are common, and are no sign of it.
    has_sign = any(len(s) > 2 or fields[c] in ("reward", *_FLAGS) for c, s in stacked.items())
    return stacked if has_sign and len(stacked) > 1 and stacked.keys() >= set(own) else {}


class _Unstacked(Column):
    """A column with its first two axes as one."""

    def __init__(self, column: Column, shape: Shape) -> None:
        self._episodes, self._length = ReadAhead(column), shape[1]
        self.shape, self.item_bytes = (shape[0] * shape[1], *shape[2:]), column.item_bytes
        self._column = column

    def value(self) -> Any:
        return self._column.value()

    def read(self, start: int, stop: int) -> Array:
        first, skipped = divmod(start, self._length)
        episodes = self._episodes.read(first, -(-stop // self._length))
        steps = episodes.reshape(len(episodes) * self._length, *self.shape[1:])
        return steps[skipped : skipped + stop - start]
