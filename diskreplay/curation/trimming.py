"""Which steps of each episode a trim keeps."""

from typing import NamedTuple

import numpy as np

from diskreplay.batch import Array
from diskreplay.errors import UsageError
from diskreplay.schema.field import varies
from diskreplay.store.scan import Scan


class Ends(NamedTuple):
    head: int
    tail: int

    def kept(self, source: Scan, records: Array) -> Array:
        """A start and a stop for each episode."""
        lengths = records["live"].astype(np.int64)
        return np.stack([np.full_like(lengths, self.head), lengths - self.tail], axis=1)


class Idle(NamedTuple):
    """Keeps the steps from just before the field's first change to just after its last."""

    field: str
    tolerance: float

    def kept(self, source: Scan, records: Array) -> Array:
        names = source.fields([self.field])
        if any(varies(source.known_fields[name]) for name in names):
            raise UsageError(f"--idle needs numbers of one shape, which {self.field!r} is not")
        ids = source.steps(records["id"]).ids
        has_moved = np.zeros(len(ids), bool)  # Since the step before.
        last: dict[str, Array] = {}
        for rows, columns in source.blocks(ids, names):
            for name, column in columns.items():
                values = np.concatenate([last.get(name, column[:1]), column])
                has_moved[rows] |= self._changes(values.reshape(len(values), -1))
                last[name] = column[-1:]
        ends = np.cumsum(records["live"], dtype=np.int64)
        spans = np.zeros((len(records), 2), np.int64)
        for span, moved in zip(spans, np.split(has_moved, ends[:-1]), strict=False):
            if len(moves := np.flatnonzero(moved[1:])):
                span[:] = moves[0], moves[-1] + 2
        return spans

    def _changes(self, values: Array) -> Array:
        """To or from NaN is a change."""
        values = values.astype(np.result_type(values, np.float64))
        with np.errstate(all="ignore"):
            before, after = values[:-1], values[1:]
            is_still = (np.abs(after - before) <= self.tolerance) | (after == before)
        return ~(is_still | (np.isnan(before) & np.isnan(after))).all(axis=1)
