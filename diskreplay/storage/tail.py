"""The newest steps, in RAM, until they are sealed into a segment."""

from functools import partial

import numpy as np

from diskreplay.batch import Array
from diskreplay.codecs import frames
from diskreplay.schema.field import is_lossy, varies
from diskreplay.schema.schema import Schema
from diskreplay.storage import ragged
from diskreplay.storage.commit import Blob, Commit

# A step's row is at least this while it is in the tail; the rest is its slot there.
TAIL = 1 << 60


class Tail:
    """Two halves of `half` slots: steps arrive in one while the other is being sealed."""

    def __init__(self, schema: Schema, half: int) -> None:
        self.half = half
        self.columns: dict[str, Array] = {}
        self.follow(schema)

    def follow(self, schema: Schema) -> None:
        """Add columns for any new fields."""
        self._schema = schema
        for name, field in schema.fields.items():
            if name not in self.columns:
                holds_objects = varies(field) or is_lossy(field)
                shape, dtype = ((), object) if holds_objects else (field.shape, field.dtype)
                self.columns[name] = np.zeros((2 * self.half, *shape), dtype)

    def capture(self, slots: Array, successors: Array) -> dict[str, Blob]:
        """Copies of some slots, for a commit.

        `successors` says which of them has each one's `next_obs` as its `obs`, or -1 if none does.
        """
        blobs = {"tail/slots": Blob(slots), "tail/successors": Blob(successors)}
        for name in [*self._schema.stored, *self._schema.predecessors]:
            field = self._schema.fields[name]
            chosen = slots[successors < 0] if name in self._schema.predecessors else slots
            values = self.columns[name][chosen]
            if varies(field):
                values, lengths = ragged.pack(field, values)
                blobs[f"tail/lengths/{name}"] = Blob(lengths)
            blobs[f"tail/values/{name}"] = _encoded(values) if is_lossy(field) else Blob(values)
        return blobs

    def apply(self, commit: Commit) -> None:
        slots = commit.blob("tail/slots").view(np.int64)
        successors = commit.blob("tail/successors").view(np.int64)
        alone = successors < 0
        for name in self._schema.stored:
            self.columns[name][slots] = self._values(commit, name, len(slots))
        for name, before in self._schema.predecessors.items():
            self.columns[name][slots[alone]] = self._values(commit, name, int(alone.sum()))
            self.columns[name][slots[~alone]] = self.columns[before][slots[successors[~alone]]]

    def _values(self, commit: Commit, name: str, count: int) -> Array:
        field = self._schema.fields[name]
        flat = commit.blob(f"tail/values/{name}")
        if is_lossy(field):
            return frames.unpack(flat.tobytes(), count)
        if not varies(field):
            return flat.view(field.dtype).reshape(count, *field.shape)
        lengths = commit.blob(f"tail/lengths/{name}").view(np.int64).reshape(count)
        return ragged.unpack(field, flat.copy(), lengths)


def _encoded(column: Array) -> Blob:
    """The commit waits for the packets as it is written, when it no longer holds up other calls."""
    frames.close_groups(column)
    return Blob(partial(frames.pack, column), compress=False)
