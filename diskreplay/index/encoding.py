"""How a table's records are stored, in page files and in commits."""

import math
from typing import Any

import numpy as np

from diskreplay import codecs
from diskreplay.batch import Array
from diskreplay.kernels import tables
from diskreplay.storage.array import ArraySpec
from diskreplay.storage.commit import Blob, Commit
from diskreplay.storage.pages import Encoded
from diskreplay.storage.shard import encode_chunks

_SHUFFLED_BYTES = 64


class Encoding:
    """Small records are *shuffled*: every record's first byte is stored, then every second.

    The removal of a whole segment then takes a few kilobytes, which fit in a full disk's reserve.
    """

    def __init__(self, name: str, dtype: Any, shape: tuple[int, ...]) -> None:
        self._name, self._dtype, self._shape = name, np.dtype(dtype), shape
        self.record_bytes = self._dtype.itemsize * math.prod(shape)
        self._shuffle = self.record_bytes if self.record_bytes <= _SHUFFLED_BYTES else 0
        self._parts = [f"files/{name}", *(f"{name}/{part}" for part in ("at", "changed", "added"))]

    def encode_pages(self, pages: Array, skipped: int) -> Encoded:
        """`pages` has a row of bytes for each. The `skipped` before them are stored as empty."""
        if self._shuffle:
            tables.transpose(pages, pages := np.empty_like(pages), range(len(pages)), self._shuffle)
        spec = ArraySpec("", "uint8", pages.shape[1:], codecs.ZSTD, 1, 1)
        body, sizes = encode_chunks(spec, pages)
        return Encoded(body, np.pad(sizes, (skipped, 0)), 0)

    def unshuffle(self, pages: Array, chosen: Array) -> None:
        """Turn some rows of bytes, each a decompressed page, into records."""
        if self._shuffle:
            tables.transpose(pages, pages, chosen, pages.shape[1] // self._shuffle)

    def records_of(self, plain: bytes) -> Array:
        """The records of a decompressed page."""
        self.unshuffle(content := np.frombuffer(plain, np.uint8)[None].copy(), np.arange(1))
        return self._as_records(content)

    def blobs(self, added: Array, at: Array, changed: Array, kept: Array | None) -> dict[str, Blob]:
        """The parts of a commit: new records, those `at` some positions, and which stay."""
        blobs = {}
        if added.nbytes:
            blobs["added"] = Blob(added, True, self._shuffle)
        if changed.nbytes:
            blobs["at"] = Blob(lambda: np.diff(at, prepend=0).astype("<u4"))
            blobs["changed"] = Blob(changed, True, self._shuffle)
        if kept is not None:
            blobs["kept"] = Blob(np.packbits(kept))
        return {f"{self._name}/{part}": blob for part, blob in blobs.items()}

    def is_in(self, commit: Commit) -> bool:
        """Whether a commit has any record or file of the table."""
        return any(map(commit.has, self._parts))

    def kept_by(self, commit: Commit, count: int) -> Array | None:
        """Which of `count` records a commit keeps, if it drops any."""
        if not commit.has(f"{self._name}/kept"):
            return None
        return np.unpackbits(commit.blob(f"{self._name}/kept"), count=count).view(bool)

    def changed_by(self, commit: Commit) -> Array:
        """The positions of a commit's "changed" records."""
        if not commit.has(f"{self._name}/at"):
            return np.zeros(0, np.int64)
        return np.cumsum(commit.blob(f"{self._name}/at").view("<u4"), dtype=np.int64)

    def records_in(self, commit: Commit, part: str) -> Array:
        """The records that a commit has "added" or "changed"."""
        if not commit.has(f"{self._name}/{part}") or not self.record_bytes:
            return np.zeros((0, *self._shape), self._dtype)
        stored, size = commit.sizes(f"{self._name}/{part}")
        count, rest = divmod(size, self.record_bytes)
        if rest:
            raise ValueError(f"table {self._name!r} has part of a record")
        content = commit.blob(f"{self._name}/{part}")
        if stored < size and self._shuffle:
            tables.transpose(content, content := np.empty((1, size), np.uint8), [0], count)
        return self._as_records(content)

    def _as_records(self, content: Array) -> Array:
        shape = content.nbytes // self.record_bytes, *self._shape
        return np.ndarray(shape, self._dtype, content)
