"""Holding a store's shards to `max_bytes`.

Steps are sealed in *blocks*. Each is charged the size that it has when first sealed whole, and the
oldest are evicted until the charges fit. Where a block ends depends only on the steps added. One
that a close or a crash has split is sealed again, so neither timing nor reopening changes a result.
"""

from typing import NamedTuple

import numpy as np

from diskreplay.batch import Array
from diskreplay.errors import UsageError
from diskreplay.index.records import ADDED
from diskreplay.schema.field import step_bytes, varies
from diskreplay.schema.schema import Schema
from diskreplay.storage.array import SEGMENT_BYTES
from diskreplay.store.state import State
from diskreplay.store.values import Values
from diskreplay.store.writing.sealer import Sealer

_OPEN = "open"
_SEGMENTS = 9  # An eighth of `max_bytes` each, less room for checksums and tables of chunks.
_SHARD_OVERHEAD = 64


class _Open(NamedTuple):
    """The block that is being filled.

    Attributes:
        added: the store's count of steps when it began.
        varying: the bytes of its ragged and text values.
    """

    first_id: int
    added: int
    most_steps: int
    varying: int


class Blocks:
    """`state.blocks` has the open block, and each full one's bytes and steps by the id after it.

    Attributes:
        has_evicted: files are waiting for a commit to delete them.
    """

    def __init__(self, values: Values, state: State, sealer: Sealer, max_bytes: int) -> None:
        self._values, self._state, self._sealer = values, state, sealer
        self._max_bytes, self._ledger, self.has_evicted = max_bytes, state.blocks, False
        self._most_varying = min(max_bytes // _SEGMENTS // 2, SEGMENT_BYTES)

    def most_rows(self, schema: Schema) -> int:
        """The longest segment that is within an eighth of `max_bytes`, uncompressed."""
        fields = [schema.fields[name] for name in schema.stored]
        room = self._max_bytes // _SEGMENTS - self._most_varying * any(map(varies, fields))
        # A store that was laid out for no such limit may have long tables of chunks.
        tables = sum(16 * spec.chunks_per_shard for spec in self._state.catalog.specs.values())
        room -= max(tables - self._max_bytes // 80, 0) + _SHARD_OVERHEAD * len(fields)
        if (rows := room // max(step_bytes(fields), 1)) < 2:
            raise UsageError(
                f"max_bytes={self._max_bytes} is too small for steps of {step_bytes(fields)} bytes"
                + f", in segments whose tables take {tables}" * (tables > 0)
            )
        return 1 << rows.bit_length() - 1

    def begin(self, half: int) -> int:
        """Returns the steps in a block. In a new store, that is this half of the tail."""
        state = self._state
        if _OPEN not in self._ledger:
            self._charge_segments()
            self._ledger[_OPEN] = self._fresh(half)
        try:
            rows = self.most_rows(state.require_schema())
        except UsageError:  # A field has been added since.
            rows = 2
        if rows < state.catalog.segment_rows:  # At worst, each step needs a row to end its run.
            steps = min(self._open.most_steps, rows // 2)
            self._ledger[_OPEN] = self._open._replace(most_steps=steps)
        return self._open.most_steps

    def charge(self, sizes: dict[int, int]) -> None:
        """Add a new field's bytes to some full blocks, by the id after each."""
        for end, more in sizes.items():
            size, steps = self._ledger[str(end)]
            self._ledger[str(end)] = [size + more, steps]

    def fit(self) -> None:
        """Evict down to a new `max_bytes`."""
        if self._state.schema:
            self.most_rows(self._state.schema)
            if _OPEN not in self._ledger:
                self._sealer.seal_all()
                self._charge_segments()
            self._evict()

    @property
    def is_full(self) -> bool:
        return _OPEN in self._ledger and not self.room(None)

    def room(self, sizes: Array | None) -> int:
        """How many more steps the block takes. `sizes` are running totals of varying bytes."""
        block = self._open
        steps = block.most_steps - (int(self._state.index.counters[ADDED]) - block.added)
        if block.varying >= self._most_varying:
            return 0
        if sizes is not None:
            limit = sizes[0] + self._most_varying - block.varying
            steps = min(steps, int(np.searchsorted(sizes, limit)))
        return max(steps, 0)

    def note_varying(self, size: int) -> None:
        self._ledger[_OPEN] = self._open._replace(varying=self._open.varying + size)

    def close(self) -> None:
        """Seal the open block, charge it, and evict. After a failure it may be called again."""
        state, index, block = self._state, self._state.index, self._open
        self._sealer.finish()
        was_split = state.unsealed_from > block.first_id
        self._sealer.seal_all()
        if len(positions := index.live_positions(index.position_from(block.first_id))):
            if was_split:
                self._seal_again(positions)
            numbers = np.unique(index.steps.read(positions)["row"] >> index.segment_shift).tolist()
            size = sum(state.catalog.segments[number].size for number in numbers)
            self._ledger[str(index.next_id)] = [size, len(positions)]
        self._ledger[_OPEN] = self._fresh(block.most_steps)
        self._evict()

    @property
    def _open(self) -> _Open:
        return _Open(*self._ledger[_OPEN])

    def _fresh(self, most_steps: int) -> _Open:
        index = self._state.index
        return _Open(index.next_id, int(index.counters[ADDED]), most_steps, 0)

    def _seal_again(self, positions: Array) -> None:
        schema, sealer = self._state.require_schema(), self._sealer
        names = [*schema.stored, *schema.predecessors]
        columns = self._values.read_encoded(names, positions, schema.lossy)
        plans = sealer.plan(positions, np.arange(len(positions)), columns)
        sealer.install(sealer.write(columns, plans))
        self.has_evicted = True

    def _charge_segments(self) -> None:
        """In a store that has had no `max_bytes`, each segment stands for a block."""
        self._ledger.clear()
        for number, steps in self._state.live_segments().items():
            segment = self._state.catalog.segments[number]
            size, count = self._ledger.get(key := str(segment.last_id + 1), (0, 0))
            self._ledger[key] = [size + segment.size, count + steps]

    def _evict(self) -> None:
        index, ledger = self._state.index, self._ledger
        if self._total(0) <= self._max_bytes:
            return
        if self._total(1) != len(index):
            self._forget_empty()
        excess, leaving = self._total(0) - self._max_bytes, [0]
        for end in self.ends():
            if excess <= 0:
                break
            excess -= ledger[str(end)][0]
            leaving.append(end)
        if index.remove(index.live_positions(0, index.position_from(leaving[-1])), by_hand=False):
            self.has_evicted = self._state.is_dirty = True
        for end in leaving[1:]:
            del ledger[str(end)]

    def _forget_empty(self) -> None:
        """Steps have been removed in other ways. A block is charged until it has none left."""
        index, start = self._state.index, 0
        for end in self.ends():
            steps = len(index.live_positions(start, start := index.position_from(end)))
            size, before = self._ledger[str(end)]
            if not steps:
                del self._ledger[str(end)]
            elif steps != before:
                self._ledger[str(end)] = [size, steps]

    def ends(self) -> list[int]:
        return sorted(int(key) for key in self._ledger if key != _OPEN)

    def _total(self, column: int) -> int:
        return sum(entry[column] for key, entry in self._ledger.items() if key != _OPEN)


def is_at_limit(state: State) -> bool:
    """Whether another block like the largest would make the store evict."""
    if not state.config.max_bytes:
        return False
    sizes = [entry[0] for key, entry in state.blocks.items() if key != _OPEN]
    return sum(sizes) + max(sizes, default=0) > state.config.max_bytes
