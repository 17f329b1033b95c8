"""Copying the live steps of thin segments forward, so that the old shards can go."""

import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager

import numpy as np

from diskreplay.batch import Array
from diskreplay.errors import CorruptionError, StorageError
from diskreplay.index.records import FIFO
from diskreplay.schema.field import held_bytes
from diskreplay.storage.array import SEGMENT_BYTES
from diskreplay.storage.catalog import Segment
from diskreplay.store.access import Access
from diskreplay.store.checkpoints import pinned_segments
from diskreplay.store.state import State
from diskreplay.store.values import Values
from diskreplay.store.writing.sealer import Sealer, Written

# Each close leaves a short segment. They are merged once there are this many.
MAX_SHORT_SEGMENTS = 16

_POLL_SECONDS = 0.01
_THIN = 0.55
_SHORT = 0.25


class Compactor:
    """Steps keep their ids and positions, so compaction changes no result."""

    def __init__(self, access: Access, values: Values, sealer: Sealer, budget: int) -> None:
        self._access, self._values, self._sealer, self._budget = access, values, sealer, budget
        self._busy = threading.RLock()  # Never waited for while the store's lock is held.
        self._damaged: set[int] = set()

    def tidy(self) -> bool:
        """Compact what is worth it, leaving what fails for another time. True if any was."""
        if not self._busy.acquire(blocking=False):
            return False
        copied = False
        try:
            for group in self._groups(thorough=False):
                try:
                    self._copy_forward(group)
                    copied = True
                except CorruptionError:
                    self._damaged.update(segment.number for segment in group)
                except StorageError:
                    break
        finally:
            self._busy.release()
        return copied

    def compact(self, commit: Callable[[], None]) -> None:
        """Commits after each group, so that it needs room for only one, and lets signals in."""
        for group in self._groups(thorough=True):
            with self._access.faults.shield, self.alone():
                self._copy_forward(group)
                commit()

    def amend(self, ids: Array, flags: Mapping[str, bool]) -> None:
        """Copy sealed steps forward with other flags, all or none. The caller must be `alone`."""
        with self._access.reading() as state:
            size = self._steps_in_a_group(state)
        written: Written = []
        try:
            for start in range(0, len(ids), size):
                written += self._copied(ids[start : start + size], flags)
        except Exception:
            self._sealer.discard(written)
            raise
        with self._access.changing():
            self._sealer.install(written)

    @contextmanager
    def alone(self) -> Iterator[None]:
        """Keep other compactions out. One that is running needs the store's lock to finish, and
        a connector may call with that held, so waiting lets go of it."""
        with self._access.lock:
            while not self._busy.acquire(blocking=False):
                threading.Condition(self._access.lock).wait(_POLL_SECONDS)
        try:
            yield
        finally:
            self._busy.release()

    def _groups(self, thorough: bool) -> list[list[Segment]]:
        """The segments to rewrite, in groups that each fill about one new segment."""
        with self._access.reading() as state:
            live = state.live_segments()
            if not live:
                return []
            # Copying a pinned segment would only take more space.
            numbers = live.keys() - pinned_segments(state) - (set() if thorough else self._damaged)
            segments = [state.catalog.segments[number] for number in sorted(numbers)]
            full = self._steps_in_a_group(state)
            thin = [s for s in segments if live[s.number] < s.steps * (1 if thorough else _THIN)]
            if not thorough:
                thin = [segment for segment in thin if not _is_draining(state, segment)]
            stale = [s for s in segments if thorough and _has_dropped_field(state, s)]
            thin += stale
            short = [s for s in segments if s.steps < full * _SHORT and _is_small(s)]
            is_merged = state.config.max_bytes is None  # There, a segment is evicted as a whole.
            if is_merged and len(short) > (1 if thorough else MAX_SHORT_SEGMENTS):
                thin += short
        groups: list[list[Segment]] = []
        room = 0
        for _, segment in sorted({s.number: s for s in thin}.items()):
            if live[segment.number] > room:
                groups.append([])
                room = full
            groups[-1].append(segment)
            room -= live[segment.number]
        return [g for g in groups if len(g) > 1 or live[g[0].number] < g[0].steps or g[0] in stale]

    def _steps_in_a_group(self, state: State) -> int:
        in_budget = self._budget // max(held_bytes(list(state.known_fields.values())), 1)
        return max(min(state.catalog.segment_rows * 7 // 8, in_budget), 1)

    def _copy_forward(self, group: list[Segment]) -> None:
        with self._access.reading() as state:
            positions = np.concatenate([state.segment_positions(each) for each in group])
            ids = state.index.steps.column("id", np.sort(positions))
            size = self._steps_in_a_group(state)
        for start in range(0, len(ids), size):
            with self._access.faults.shield:
                written = self._copied(ids[start : start + size], {})
                with self._access.changing():
                    self._sealer.install(written)

    def _copied(self, ids: Array, flags: Mapping[str, bool]) -> Written:
        with self._access.reading() as state:
            positions, schema = state.index.find(ids), state.require_schema()
            positions = positions[positions >= 0]
            names = [*schema.stored, *schema.predecessors]
            columns = self._values.read_encoded(names, positions, schema.lossy)
            columns |= {name: np.full_like(columns[name], flag) for name, flag in flags.items()}
            plans = self._sealer.plan(positions, np.arange(len(positions)), columns)
        return self._sealer.write(columns, plans)


def _is_draining(state: State, segment: Segment) -> bool:
    """Whether a full FIFO is evicting from this segment, and will soon empty it anyway."""
    rule, capacity = state.keeping
    is_reached = segment.first_id <= state.index.describe(np.array([state.index.head])).ids[0]
    return rule == FIFO and len(state.index) == capacity and bool(is_reached)


def _has_dropped_field(state: State, segment: Segment) -> bool:
    return any(segment.holds(home, field) for home, field in state.dropped_fields().items())


def _is_small(segment: Segment) -> bool:
    """A few steps with large ragged values are not short."""
    return segment.size < SEGMENT_BYTES // 16
