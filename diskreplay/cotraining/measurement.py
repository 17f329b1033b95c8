"""The statistics of a robot's vectors as training sees them: in chunks, and made relative."""

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from diskreplay.batch import Array
from diskreplay.cotraining.forms import width_of
from diskreplay.cotraining.robot import Robot
from diskreplay.reading.source import whole

Report = dict[str, list[Any]]

_TAIL = 0.01
_BLOCK_VALUES = 2**18  # Of one element, which stay in the CPU's cache.
# The tails of so many values take 256 MB. Beyond, evenly spaced steps stand for all.
_MOST_VALUES = 2**30


class _Block(NamedTuple):
    """Whole runs of unbroken steps.

    Attributes:
        columns: each field's values, with a row for each element.
        starts: the steps that can be drawn, and `before` and `after` the room in their runs.
    """

    columns: dict[str, Array]
    starts: Array
    before: Array
    after: Array


def measured(robot: Robot, shifts: Mapping[str, Array]) -> dict[str, Report]:
    """Each shift counts as often as it comes, except where it passes an episode's end."""
    ids = np.sort(robot.source.ids())
    values = sum(len(each) * width_of(robot.fields[name]) for name, each in shifts.items())
    ids = ids[:: len(ids) * values // _MOST_VALUES + 1]
    elements = {
        name: [_Element(len(ids) * len(each)) for _ in range(width_of(robot.fields[name]))]
        for name, each in shifts.items()
    }
    for block in _blocks(robot, list(shifts), ids) if shifts else ():
        for name, each in shifts.items():
            for starts, targets in _pairs(block, each):
                reference = robot.relative.get(name)
                for at, element in enumerate(elements[name]):
                    column = block.columns[name][at].take(targets)
                    if reference and reference.mask[at]:
                        column = column - block.columns[reference.name][at].take(starts)
                    element.add(column)
    reports = {name: [each.report() for each in own] for name, own in elements.items()}
    return {name: {key: [r[key] for r in own] for key in own[0]} for name, own in reports.items()}


def _blocks(robot: Robot, names: list[str], drawn: Array) -> Iterator[_Block]:
    references = [robot.relative[name].name for name in names if name in robot.relative]
    stored = {name: robot.stored[name] for name in (*names, *references)}
    waiting, steps, episodes = [], 0, whole(robot.source).episodes
    for episode_id in robot.source.episodes.ids().tolist():
        try:
            waiting.append(episodes.get(episode_id, fields=list(stored.values())))
        except KeyError:  # A writer has evicted it meanwhile.
            continue
        if (steps := steps + waiting[-1].size) >= _BLOCK_VALUES // 16:
            yield _block(waiting, stored, drawn)
            waiting, steps = [], 0
    if waiting:
        yield _block(waiting, stored, drawn)


def _block(episodes: list[Any], stored: Mapping[str, str], drawn: Array) -> _Block:
    lengths = np.concatenate([np.diff([0, *each.gaps, each.size]) for each in episodes])
    ids, ends = np.concatenate([each.ids for each in episodes]), lengths.cumsum()
    starts = np.flatnonzero(drawn.take(drawn.searchsorted(ids), mode="clip") == ids)
    columns = {}
    for name, own in stored.items():
        values = np.concatenate([each[own] for each in episodes]).reshape(len(ids), -1)
        columns[name] = values.T.astype(np.promote_types(values.dtype, np.float32), order="C")
    first, last = np.repeat(ends - lengths, lengths)[starts], np.repeat(ends - 1, lengths)[starts]
    return _Block(columns, starts, starts - first, last - starts)


def _pairs(block: _Block, shifts: Array) -> Iterator[tuple[Array, Array]]:
    """The drawn step and the step that is read, for each real entry of each chunk."""
    size = max(_BLOCK_VALUES // len(shifts), 1)
    for at in range(0, len(block.starts), size):
        starts, before, after = (each[at : at + size, None] for each in block[1:])
        is_real = (-before <= shifts) & (shifts <= after)
        yield np.broadcast_to(starts, is_real.shape)[is_real], (starts + shifts)[is_real]


class _Element:
    """Exact statistics of at most `most` values. Two outer quantiles need only the tails."""

    def __init__(self, most: int) -> None:
        self._low, self._high = _Least(int(most * _TAIL) + 2), _Least(int(most * _TAIL) + 2)
        self._count, self._mean, self._squares = 0, 0.0, 0.0

    def add(self, values: Array) -> None:
        if not (is_finite := np.isfinite(values)).all():
            values = values[is_finite]
        if not len(values):
            return
        self._low.add(values)
        self._high.add(-values)
        wide = values.astype(np.float64)
        mean, total = wide.mean(), self._count + len(wide)
        wide -= mean
        self._squares += np.einsum("i,i", wide, wide)
        self._squares += (mean - self._mean) ** 2 * self._count * len(wide) / total
        self._mean += (mean - self._mean) * len(wide) / total
        self._count = total

    def report(self) -> dict[str, Any]:
        """An element with no finite value is as one that is always 0."""
        if not self._count:
            return {"count": 0} | dict.fromkeys(["min", "max", "mean", "std", "q01", "q99"], 0.0)
        low, high, rank = self._low.ordered(), -self._high.ordered(), (self._count - 1) * _TAIL
        q01, q99 = (np.interp(rank, np.arange(len(each)), each) for each in (low, high))
        std = np.sqrt(self._squares / self._count)
        found = {"min": low[0], "max": high[0], "mean": self._mean, "std": std}
        found |= {"q01": q01, "q99": q99}
        return {"count": self._count} | {key: float(value) for key, value in found.items()}


class _Least:
    """The `size` least of the values that it is given."""

    def __init__(self, size: int) -> None:
        self._size, self._bound, self._held = size, np.inf, list[Array]()

    def add(self, values: Array) -> None:
        self._held.append(values[values < self._bound])
        if sum(map(len, self._held)) > 2 * self._size:
            least = np.partition(np.concatenate(self._held), self._size - 1)[: self._size].copy()
            self._held, self._bound = [least], least[-1]

    def ordered(self) -> Array:
        return np.sort(np.concatenate(self._held))[: self._size].astype(np.float64)
