"""The newest steps, until they are sealed into segments."""

import threading
from functools import partial
from weakref import WeakSet

import numpy as np

from diskreplay.batch import Array
from diskreplay.codecs import frames
from diskreplay.native import maps
from diskreplay.schema.field import held_bytes, is_lossy, varies
from diskreplay.schema.schema import Schema
from diskreplay.storage import ragged
from diskreplay.storage.commit import Blob, Commit

# A step's row is at least this while it is in the tail; the rest is its slot there.
TAIL = 1 << 60
# The limits on a half that is longer than a segment.
MAX_HALF_SLOTS, MAX_HALF_BYTES = 2**22, 2**30

_USUAL_ROOM = 2**27
_PIECE_BYTES = 2**24


class Tail:
    """Two halves of `half` slots: steps arrive in one while the other is being sealed.

    If a half takes more than `room` bytes, the columns lie in nameless files in `scratch`. With no
    `room`, they take only address space until they are written.
    """

    def __init__(
        self, schema: Schema, half: int, scratch: str | None = None, room: int | None = _USUAL_ROOM
    ) -> None:
        self.half = half
        self.columns: dict[str, Array] = {}
        self._scratch, self._is_spare = scratch, room is None
        self._spills = room is not None and half > max(room // slot_bytes(schema), 1)
        self._promised: WeakSet[_Copy] = WeakSet()
        self.follow(schema)

    @property
    def spilled_bytes(self) -> int:
        return self._spills * sum(column.nbytes for column in self.columns.values())

    def follow(self, schema: Schema) -> None:
        """Add columns for any new fields."""
        for name, field in schema.fields.items():
            if name in self.columns:
                continue
            if varies(field) or is_lossy(field):
                self.columns[name] = np.zeros(2 * self.half, object)
            else:
                self.columns[name] = self.new_rows((2 * self.half, *field.shape), field.dtype)
        self._schema = schema

    def new_rows(self, shape: tuple[int, ...], dtype: np.typing.DTypeLike) -> Array:
        if self._spills:
            return maps.scratch_array(self._scratch, shape, dtype)
        return maps.zero_array(shape, dtype) if self._is_spare else np.zeros(shape, dtype)

    def reuse(self, start: int) -> None:
        """Make the half that begins at a slot free for new steps."""
        for copy in list(self._promised):
            copy.settle(start, start + self.half)
        for column in self.columns.values():
            if column.dtype == object:
                column[start : start + self.half] = None

    def capture(self, slots: Array, successors: Array) -> dict[str, Blob]:
        """Some slots, for a commit. The slow work is left until it no longer holds up other calls.

        `successors` says which of them has each one's `next_obs` as its `obs`, or -1 if none does.
        """
        blobs = {"tail/slots": Blob(slots), "tail/successors": Blob(successors)}
        for name in [*self._schema.stored, *self._schema.predecessors]:
            field = self._schema.fields[name]
            chosen = slots[successors < 0] if name in self._schema.predecessors else slots
            if varies(field):
                values, lengths = ragged.pack(field, self.columns[name][chosen])
                blobs[f"tail/lengths/{name}"], blob = Blob(lengths), Blob(values)
            elif is_lossy(field):
                frames.close_groups(values := self.columns[name][chosen])
                blob = Blob(partial(frames.pack, values), compress=False)
            else:
                self._promised.add(copy := _Copy(self, self.columns[name], chosen))
                blob = Blob(copy.rows)
            blobs[f"tail/values/{name}"] = blob
        return blobs

    def apply(self, commit: Commit) -> None:
        slots = commit.blob("tail/slots").view(np.int64)
        successors = commit.blob("tail/successors").view(np.int64)
        alone = successors < 0
        for name in self._schema.stored:
            self.columns[name][slots] = self._values(commit, name, len(slots))
        for name, before in self._schema.predecessors.items():
            self.columns[name][slots[alone]] = self._values(commit, name, int(alone.sum()))
            followed, own = np.flatnonzero(~alone), self.columns[before]
            for part in np.array_split(
                followed, len(followed) * own[:1].nbytes // _PIECE_BYTES + 1
            ):
                self.columns[name][slots[part]] = own[slots[successors[part]]]

    def _values(self, commit: Commit, name: str, count: int) -> Array:
        field = self._schema.fields[name]
        flat = commit.blob(f"tail/values/{name}")
        if is_lossy(field):
            return frames.unpack(flat.tobytes(), count)
        if not varies(field):
            return flat.view(field.dtype).reshape(count, *field.shape)
        lengths = commit.blob(f"tail/lengths/{name}").view(np.int64).reshape(count)
        return ragged.unpack(field, flat.copy(), lengths)


def slot_bytes(schema: Schema) -> int:
    return max(held_bytes(list(schema.fields.values())), 1)


def longest_half(schema: Schema, segment_rows: int) -> int:
    return max(min(MAX_HALF_SLOTS, MAX_HALF_BYTES // slot_bytes(schema)), segment_rows)


class _Copy:
    """Slots of a column, copied by the commit that holds them, or just before they are reused."""

    def __init__(self, tail: Tail, column: Array, slots: Array) -> None:
        self._tail, self._column, self._slots = tail, column, slots
        self._rows: Array | None = None
        self._turn = threading.Lock()

    def rows(self) -> Array:
        with self._turn:
            if self._rows is None:
                column, slots = self._column, self._slots
                out = self._tail.new_rows((len(slots), *column.shape[1:]), column.dtype)
                self._rows = column.take(slots, axis=0, out=out, mode="clip")
            return self._rows

    def settle(self, start: int, stop: int) -> None:
        if self._rows is None and ((self._slots >= start) & (self._slots < stop)).any():
            self.rows()
