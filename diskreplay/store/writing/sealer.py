"""Moving steps from the tail into segments, in the background."""

import threading
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import partial

import numpy as np

from diskreplay.backends.backend import Backend
from diskreplay.batch import Array
from diskreplay.codecs.frames import close_groups
from diskreplay.errors import StorageError
from diskreplay.index.runs import Alignment, plan_segments
from diskreplay.kernels.runs import successors_among
from diskreplay.native.threads import in_background, run_each
from diskreplay.schema.field import held_bytes
from diskreplay.schema.schema import Schema
from diskreplay.storage.catalog import Segment
from diskreplay.storage.segment import Plan, SegmentWriter, laid_out
from diskreplay.storage.tail import TAIL, Tail
from diskreplay.store.faults import Faults
from diskreplay.store.state import State

Written = list[tuple[Plan, Segment]]

_MOST_THREADS = 4  # Much of their time is spent waiting for the disk.


class Sealer:
    """One seal runs at a time. Its thread never takes the store's lock, so the holder may wait."""

    def __init__(self, backend: Backend, state: State, faults: Faults, budget: int = 0) -> None:
        """`budget` is the memory for half of the tail, and again for the segments being written."""
        self._backend, self._state, self._faults, self._budget = backend, state, faults, budget
        self._writer = SegmentWriter(backend, state.catalog)
        self._usual_half: int | None = None  # Set while the tail overflows.
        self._thread: threading.Thread | None = None
        self._below_id: int | None = None  # What the unfinished seal covers.
        self._written: Written | None = None

    def start(self) -> None:
        """Begin sealing the whole tail. The last seal must have been finished."""
        self._below_id = self._state.index.next_id
        write = self._tail_writing()

        def seal() -> None:
            try:
                self._written = write()
            except Exception as error:
                self._faults.note(error)

        self._thread = in_background("seal", seal)

    @property
    def is_running(self) -> bool:
        return self._thread is not None and self._thread.is_alive()

    def wait(self) -> None:
        """Wait for the running seal, without needing the lock."""
        if thread := self._thread:
            thread.join()

    def finish(self, retry: bool = True) -> None:
        """Wait for the running seal and enter its segments. `retry` redoes one that failed."""
        self.wait()
        if self._below_id is None or (self._written is None and not retry):
            return
        if self._written is None:
            self._faults.raise_fatal()
            self._faults.latest = None
            self._written = self._tail_writing()()
        self.install(self._written)
        self._state.unsealed_from = self._below_id
        self._thread = self._below_id = self._written = None

    def seal_all(self) -> None:
        self.finish()
        if len(self._state.tail_positions()):
            self._below_id = self._state.index.next_id
            self.finish()
        if self._usual_half is not None:
            self.replace_tail(self._usual_half)
            self._usual_half = None

    def replace_tail(self, half: int) -> Tail:
        """Give the state an empty tail of another length."""
        schema = self._state.require_schema()
        self._state.tail = Tail(schema, half, self._backend.scratch, self._budget)
        return self._state.tail

    def overflow(self, longer: Tail) -> None:
        """Go on in a longer tail, for the rest of a call in which something has failed."""
        usual = self._state.tail
        assert usual is not None
        for name, column in usual.columns.items():
            longer.columns[name][: len(column)] = column
        self._usual_half, self._state.tail = usual.half, longer

    def end_overflow(self) -> None:
        """Neither a commit nor another step fits beside a tail that overflows, so seal it."""
        if self._usual_half is not None:
            self.seal_all()

    def plan(self, positions: Array, sources: Array, columns: Mapping[str, Array]) -> list[Plan]:
        """Lay out steps whose values are at `sources` in the columns."""
        return self._planning(positions, sources, columns)()

    def write(self, columns: Mapping[str, Array], plans: list[Plan]) -> Written:
        """Write segments, all or none. Needs no lock."""
        schema, catalog = self._state.require_schema(), self._state.catalog
        written: Written = []

        def write_one(plan: Plan) -> None:
            written.append(
                (plan, self._writer.write(partial(laid_out, schema, columns, plan), plan))
            )

        first = 0 if catalog.specs else 1  # It lays the arrays out, whichever thread is quicker.
        size = catalog.segment_rows * held_bytes([schema.fields[name] for name in schema.stored])
        try:
            run_each(write_one, plans[:first], 1)
            run_each(write_one, plans[first:], min(self._budget // max(size, 1), _MOST_THREADS))
        except Exception as error:
            self._faults.note(error, pending=False)
            self.discard(written)
            raise
        return sorted(written, key=lambda each: each[1].number)

    def discard(self, written: Written) -> None:
        with suppress(StorageError):
            for _, segment in written:
                self._backend.delete(self._state.catalog.keys_of(segment))

    def install(self, written: Written) -> None:
        for plan, segment in written:
            self._state.catalog.add(segment)
            self._state.index.relocate(segment.number, plan.ids, plan.rows)
            self._state.is_dirty = True

    def _planning(
        self, positions: Array, sources: Array, columns: Mapping[str, Array]
    ) -> Callable[[], list[Plan]]:
        """Copies what it needs of the index, so that the rest can be done without the lock."""
        state, schema = self._state, self._state.require_schema()
        for name in schema.lossy:
            close_groups(columns[name][sources])
        label, successors = state.label(positions), successors_among(state.index.steps, positions)
        rows, paired = state.catalog.segment_rows, bool(schema.successors)
        aligned = _alignment(schema, columns, sources)
        return partial(plan_segments, label, successors, sources, rows, paired, aligned)

    def _tail_writing(self) -> Callable[[], Written]:
        state = self._state
        assert state.tail is not None
        positions, columns = state.tail_positions(below_id=self._below_id), dict(state.tail.columns)
        plan = self._planning(positions, state.index.steps.column("row", positions) - TAIL, columns)
        return lambda: self.write(columns, plan())


def _alignment(schema: Schema, columns: Mapping[str, Array], sources: Array) -> Alignment | None:
    """A chunk must hold every packet that its rows need, so a group across two is stored twice."""
    lengths = {n: codec.group for n, codec in schema.lossy.items() if n not in schema.predecessors}
    if not lengths:
        return None
    name = max(lengths, key=lengths.__getitem__)
    phases = np.array([frame.phase for frame in columns[name][sources]], np.int64)
    return Alignment(phases, lengths[name])
