"""Moving steps from the tail into segments, in the background."""

import threading
from collections.abc import Mapping
from contextlib import suppress

from diskreplay.batch import Array
from diskreplay.errors import StorageError
from diskreplay.index.runs import plan_segments
from diskreplay.storage.catalog import Segment
from diskreplay.storage.segment import Plan, SegmentWriter
from diskreplay.storage.tail import TAIL
from diskreplay.store.faults import Faults
from diskreplay.store.store import Store

Written = list[tuple[Plan, Segment]]


class Sealer:
    """One seal runs at a time. Its thread never takes the store's lock, so the holder may wait."""

    def __init__(self, store: Store, faults: Faults) -> None:
        self._store = store
        self._faults = faults
        self._writer = SegmentWriter(store.backend, store.state.catalog)
        self._thread: threading.Thread | None = None
        self._below_id: int | None = None  # What the unfinished seal covers.
        self._written: Written | None = None

    def start(self) -> None:
        """Begin sealing the whole tail. The last seal must have been finished."""
        self._below_id = self._store.state.index.next_id
        plans, columns = self._plan_tail()

        def seal() -> None:
            try:
                self._written = self.write(columns, plans)
            except Exception as error:
                self._faults.note(error)

        self._thread = threading.Thread(target=seal, name="diskreplay-seal", daemon=True)
        self._thread.start()

    def wait(self) -> None:
        """Wait for the running seal, without needing the lock."""
        if thread := self._thread:
            with suppress(RuntimeError):  # It is only about to start.
                thread.join()

    def finish(self, retry: bool = True) -> None:
        """Wait for the running seal and enter its segments. `retry` redoes one that failed."""
        self.wait()
        if self._below_id is None or (self._written is None and not retry):
            return
        if self._written is None:
            self._faults.raise_fatal()
            self._faults.latest = None
            plans, columns = self._plan_tail()
            self._written = self.write(columns, plans)
        self.install(self._written)
        self._store.state.unsealed_from = self._below_id
        self._thread = self._below_id = self._written = None

    def seal_all(self) -> None:
        self.finish()
        if len(self._store.state.tail_positions()):
            self._below_id = self._store.state.index.next_id
            self.finish()

    def plan(self, positions: Array, sources: Array) -> list[Plan]:
        state, paired = self._store.state, bool(self._store.schema.successors)
        plans = plan_segments(state.index, positions, sources, state.catalog.segment_rows, paired)
        return [plan._replace(label=state.label(plan.ids, plan.rows)) for plan in plans]

    def write(self, columns: Mapping[str, Array], plans: list[Plan]) -> Written:
        """Write segments, all or none. Needs no lock."""
        written: Written = []
        try:
            for plan in plans:
                written.append((plan, self._writer.write(self._store.schema, columns, plan)))
        except Exception as error:
            self._faults.note(error, pending=False)
            with suppress(StorageError):
                for _, segment in written:
                    self._store.backend.delete(self._store.state.catalog.keys_of(segment))
            raise
        return written

    def install(self, written: Written) -> None:
        for plan, segment in written:
            self._store.state.catalog.add(segment)
            self._store.state.index.relocate(segment.number, plan.ids, plan.rows)
            self._store.changed = True

    def _plan_tail(self) -> tuple[list[Plan], Mapping[str, Array]]:
        state = self._store.state
        assert state.tail is not None
        positions = state.tail_positions(below_id=self._below_id)
        slots = state.index.steps.data["row"][positions] - TAIL
        return self.plan(positions, slots), dict(state.tail.columns)
