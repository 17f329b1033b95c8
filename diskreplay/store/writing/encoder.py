"""Encoding the pictures of lossy fields as they arrive, on threads of its own."""

import gc
import threading
from collections import deque
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import cache
from importlib import import_module

import numpy as np

from diskreplay import codecs
from diskreplay.batch import Array
from diskreplay.codecs.frames import Frame, Group
from diskreplay.codecs.lossy import LossyCodec
from diskreplay.codecs.settings import MAX_GROUP, is_lossy
from diskreplay.errors import CorruptionError, UsageError
from diskreplay.index import records as r
from diskreplay.index.records import BEGINS, ENDING
from diskreplay.native.threads import core_count
from diskreplay.schema.field import step_bytes
from diskreplay.schema.schema import Schema
from diskreplay.store.config import Config
from diskreplay.store.state import State
from diskreplay.store.values import Values


def warm_up(config: Config) -> None:
    """Load the codecs that `open` names, which would hold up a recording's first frames."""
    chosen = [codec for _, codec in config.compression.rules]
    chosen += [field.compression for field in config.declared.values()]
    for compression in chosen:
        with suppress(UsageError):  # The first step reports it.
            codecs.for_field(compression).require((1, 1, 1))
    if any(map(is_lossy, chosen)):
        import_module("numpy.ma")  # NumPy leaves it until the first add, where it takes 15 ms.
        _collect_once()


@cache
def _collect_once() -> None:
    """Importing a codec leaves Python due for a full collection, which would stop every thread for
    a tenth of a second in the middle of a recording."""
    gc.collect()


class Encoder:
    """Gathers each stream's pictures into groups. It is used under the store's lock.

    A group is closed when it is full, when its episode ends, when a commit or a seal takes one of
    its frames, or when open groups hold more pixels than the budget. The threads only work ahead:
    whoever needs a packet that is not there yet encodes it, and so meets any failure.

    Attributes:
        stored_bytes: the size of the packets that have been seen to arrive, until it is reset.
    """

    def __init__(self, values: Values, state: State, budget: int) -> None:
        self._values, self._state, self._budget = values, state, budget
        self._threads = ThreadPoolExecutor(core_count(), "diskreplay-encode")
        self._has_threads = False
        self._latest: dict[tuple[str, int], Frame] = {}  # By field and stream, during a call.
        self._open: dict[Group, None] = {}
        self._closed: deque[Group] = deque()
        self.stored_bytes = self._open_bytes = self._closed_bytes = 0

    def recall(self, owners: Array) -> None:
        """Find the newest picture of each of these streams' open episodes, before steps are added.

        A step that goes on takes that very frame as its `obs`, as encoding it again would differ.
        """
        _collect_once()
        if not self._has_threads:
            self._start_threads()
        index, schema, self._latest = self._state.index, self._state.require_schema(), {}
        owners = np.unique(owners[owners >= 0])
        streams = index.streams.data[owners]
        goes_on = (streams["ended"] == r.OPEN) & (streams["last"] >= 0) & (streams["gap"] == 0)
        positions = streams["last"][goes_on].astype(np.int64)
        for name in schema.lossy.keys() - schema.predecessors.keys() if len(positions) else ():
            with suppress(CorruptionError):  # Then nobody can compare the new picture with it.
                frames = self._values.read_frames(schema.successors.get(name, name), positions)
                for owner, frame in zip(owners[goes_on].tolist(), frames, strict=True):
                    self._latest[name, owner] = frame

    def most_steps(self, schema: Schema) -> int:
        """How many steps' pictures may be copied before any is encoded."""
        return max(self._budget // 8 // step_bytes([schema.fields[n] for n in schema.lossy]), 1)

    def take(self, columns: Mapping[str, Array], owners: Array, events: Array, ids: Array) -> None:
        """Put the frames in the newest slots of the tail into groups."""
        schema = self._state.require_schema()
        cameras = [item for item in schema.lossy.items() if item[0] not in schema.predecessors]
        for row, (owner, event) in enumerate(zip(owners.tolist(), events.tolist(), strict=True)):
            for name, codec in cameras:
                own, twin = columns[name], columns.get(schema.successors.get(name, ""))
                latest = self._latest.pop((name, owner), None)
                if ids[row] < 0:
                    own[row] = (own if twin is None else twin)[row] = None
                    continue
                before = None if event & BEGINS else latest
                if twin is not None and before and own[row].pixels is not None:
                    own[row] = latest = before
                else:
                    own[row] = latest = self._follow(codec, own[row], before)
                if twin is not None:
                    twin[row] = latest = self._follow(codec, twin[row], latest)
                self._latest[name, owner] = latest
                if event & ENDING and (group := latest.group):
                    group.close()
            self._keep_to_budget()

    def stop(self) -> None:
        self._threads.shutdown(cancel_futures=True)

    def _start_threads(self) -> None:
        """The pool would start each in the add that first needs it, and that add would wait."""
        self._has_threads, all_started = True, threading.Event()
        try:
            with suppress(RuntimeError):  # The interpreter is exiting.
                for _ in range(core_count()):
                    self._threads.submit(all_started.wait)
        finally:
            all_started.set()

    def _follow(self, codec: LossyCodec, given: Frame, before: Frame | None) -> Frame:
        """The frame that comes after `before`. One that is already encoded is kept as it is."""
        if given.pixels is None:
            self.stored_bytes += len(given.packet)
            return given
        phase, group = ((before.phase + 1) % MAX_GROUP, before.group) if before else (0, None)
        if not (group and group.is_open and group.frames[-1] is before):
            group = Group(codec.encode_group, self._start)
            self._open[group] = None
        frame = group.add(given.pixels, phase)
        self._open_bytes += given.pixels.nbytes
        # A chunk is at most a segment long.
        if (phase + 1) % min(codec.group, self._state.catalog.segment_rows) == 0:
            group.close()
        return frame

    def _start(self, group: Group) -> None:
        del self._open[group]
        self._closed.append(group)
        self._open_bytes -= group.raw_bytes
        self._closed_bytes += group.raw_bytes
        with suppress(RuntimeError):  # The interpreter is exiting.
            self._threads.submit(group.encode)

    def _keep_to_budget(self) -> None:
        """Waits when encoding has fallen behind."""
        while self._open_bytes > self._budget:
            next(iter(self._open)).close()
        closed = self._closed
        while closed and (not closed[0].frames or self._closed_bytes > self._budget // 2):
            group = closed.popleft()
            with suppress(Exception):  # The steps are stored by now, so the commit will raise it.
                group.encode()
            self._closed_bytes -= group.raw_bytes
            self.stored_bytes += group.stored_bytes
