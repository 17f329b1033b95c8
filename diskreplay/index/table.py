"""A growing, mapped array of records that can say what changed since the last commit."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from diskreplay.batch import Array
from diskreplay.native import maps
from diskreplay.storage.commit import Blob, Commit

# The marks in `dirty`. Kernels write CHANGED.
CLEAN, CHANGED, CAPTURED = range(3)

_BLOCK_BYTES = 2**22
_SHUFFLED_BYTES = 64
_STRETCH = 4096


@dataclass
class _Baseline:
    """How the table relates to a commit: its first `count` records are those that `kept` marks."""

    count: int = 0
    kept: Array | None = None

    def drop(self, keep: Array) -> None:
        keep = keep[: self.count]
        if not keep.all():
            if self.kept is None:
                self.kept = keep.copy()
            else:
                self.kept[self.kept.copy()] = keep
            self.count = int(np.count_nonzero(keep))


class Table:
    """`data[:count]` are the records. Whoever changes one sets its entry in `dirty`."""

    def __init__(self, name: str, dtype: Any, scratch: str | None, shape: tuple[int, ...] = ()):
        self.name = name
        self.count = 0
        self.data = np.zeros((0, *shape), dtype)
        self.dirty = np.zeros(0, np.uint8)
        self.record_bytes = self.data.itemsize * math.prod(shape)
        # Shuffled, the removal of a whole segment takes a few kilobytes: a full disk's reserve.
        self._shuffle = self.record_bytes if self.record_bytes <= _SHUFFLED_BYTES else 0
        self._scratch = scratch
        self._durable = _Baseline()
        self._captured = _Baseline()

    def reserve(self, count: int) -> bool:
        """Make room for `count` records. True if that moved the arrays."""
        if count <= len(self.data):
            return False
        room = max(count + count // 2, 16)
        self._move_to(self._allocate(room))
        return True

    def keep(self, keep: Array) -> None:
        """Drop the records that `keep` does not mark, closing the gaps."""
        for baseline in (self._durable, self._captured):
            baseline.drop(keep)
        count = int(np.count_nonzero(keep))
        shrink = len(self.data) > 4 * count + 4096
        data = self._allocate(2 * count + 16) if shrink else self.data
        dirty = self._allocate_marks(len(data)) if shrink else self.dirty
        for source, target in ((self.data, data), (self.dirty, dirty)):
            _compress(_opaque(source), keep, _opaque(target))
        dirty[count : self.count] = CLEAN
        self.data, self.dirty, self.count = data, dirty, count

    def capture(self, whole: bool) -> dict[str, Blob]:
        """Copies of all records, or of what differs from the last confirmed capture."""
        changed = _marked(self.dirty[: self.count])
        self.dirty[changed] = CAPTURED
        self._captured = _Baseline(self.count)
        start = 0 if whole else self._durable.count
        added = self._allocate(self.count - start)
        _opaque(added)[:] = _opaque(self.data)[start : self.count]
        can_be_mapped = whole and added.nbytes >= maps.HEAP_LIMIT
        blobs = {"added": Blob(added, not can_be_mapped, self._shuffle)} if added.nbytes else {}
        changed = changed[: np.searchsorted(changed, start)]
        if len(changed) and self.record_bytes:
            blobs["at"] = Blob(np.diff(changed, prepend=0).astype("<u4"))
            blobs["changed"] = Blob(_opaque(self.data)[changed], True, self._shuffle)
        if not whole and self._durable.kept is not None:
            blobs["kept"] = Blob(np.packbits(self._durable.kept))
        return {f"{self.name}/{part}": blob for part, blob in blobs.items()}

    def confirm(self) -> None:
        """Note that the last capture is durable."""
        self._durable, self._captured = self._captured, _Baseline()
        marked = _marked(self.dirty[: self.count])
        self.dirty[marked[self.dirty[marked] == CAPTURED]] = CLEAN

    def kept_by(self, commit: Commit) -> Array | None:
        """Which of the records a commit keeps, if it drops any."""
        if not commit.has(f"{self.name}/kept"):
            return None
        return np.unpackbits(commit.blob(f"{self.name}/kept"), count=self.count).view(bool)

    def changed_by(self, commit: Commit) -> Array:
        """The older positions whose records a commit changes."""
        if not commit.has(f"{self.name}/at"):
            return np.zeros(0, np.int64)
        return np.cumsum(commit.blob(f"{self.name}/at").view("<u4"), dtype=np.int64)

    def records_in(self, commit: Commit, part: str, count: int) -> Array:
        """The records that a commit has "added" or "changed"."""
        stored, size = commit.sizes(f"{self.name}/{part}")
        if size != count * self.record_bytes:
            raise ValueError(f"table {self.name!r} claims {count} records in {size} bytes")
        content = commit.blob(f"{self.name}/{part}")
        if stored < size and self._shuffle:
            content = np.ascontiguousarray(content.reshape(self.record_bytes, count).T)
        return np.ndarray((count, *self.data.shape[1:]), self.data.dtype, content)

    def apply(self, commit: Commit, count: int, share: bool) -> Array:
        """Follow a commit, after `keep`. Returns the older positions that it changes.

        With `share`, a snapshot is mapped copy-on-write, so that processes share its pages.
        """
        changed = self.changed_by(commit)
        if len(changed):
            records = self.records_in(commit, "changed", len(changed))
            _opaque(self.data)[: self.count][changed] = _opaque(records)
        if count < self.count:
            raise ValueError(f"table {self.name!r} shrinks to {count} records unannounced")
        if count > self.count and self.record_bytes:
            self._append(commit, count, share)
        self.reserve(count)
        self.count = count
        self._durable = _Baseline(count)
        return changed

    def _append(self, commit: Commit, count: int, share: bool) -> None:
        name, room = f"{self.name}/added", count + count // 2
        records = _opaque(self.records_in(commit, "added", count - self.count))
        can_share = share and commit.is_snapshot
        shared = commit.private_map(name, room * self.record_bytes) if can_share else None
        if shared is None:
            self.reserve(count)
            _opaque(self.data)[self.count : count] = records
        else:
            self._move_to(np.ndarray((room, *self.data.shape[1:]), self.data.dtype, shared))

    def _move_to(self, data: Array) -> None:
        dirty = self._allocate_marks(len(data))
        _opaque(data)[: self.count] = _opaque(self.data)[: self.count]
        dirty[: self.count] = self.dirty[: self.count]
        self.data, self.dirty = data, dirty

    def _allocate(self, room: int) -> Array:
        return maps.scratch_array(self._scratch, (room, *self.data.shape[1:]), self.data.dtype)

    def _allocate_marks(self, room: int) -> Array:
        return maps.scratch_array(self._scratch, (room,), np.uint8)


def in_blocks(count: int, record_bytes: int, visit: Callable[[slice], Any]) -> list[Any]:
    """Visit a long table a few megabytes at a time, so that temporaries stay small."""
    step = max(_BLOCK_BYTES // max(record_bytes, 1), 1)
    return [visit(slice(start, min(start + step, count))) for start in range(0, count, step)]


def _marked(marks: Array) -> Array:
    """The positions that are not clean. Long clean stretches are skipped at the speed of memory."""
    whole = len(marks) - len(marks) % _STRETCH
    stretches = marks[:whole].reshape(-1, _STRETCH)
    (touched,) = np.bitwise_or.reduce(stretches.view(np.uint64), axis=1).nonzero()
    if 4 * len(touched) >= len(stretches):
        return np.flatnonzero(marks != CLEAN)
    rows, offsets = stretches[touched].nonzero()
    return np.append(touched[rows] * _STRETCH + offsets, whole + np.flatnonzero(marks[whole:]))


def _opaque(data: Array) -> Array:
    """Records as plain bytes, which NumPy copies many times faster than field by field."""
    return data.view(f"V{data.itemsize}") if data.dtype.names else data


def _compress(source: Array, keep: Array, target: Array) -> None:
    filled = 0

    def move(block: slice) -> None:
        nonlocal filled
        kept = source[block].compress(keep[block], axis=0)
        target[filled : filled + len(kept)] = kept
        filled += len(kept)

    in_blocks(len(keep), source[:1].nbytes, move)
