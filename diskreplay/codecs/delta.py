"""Exact frames that change little: a chunk lists what differs from row to row, under zstd.

The first row is compared with the array's *reference*, a typical row. Where a listing does not
pay, as for noise, the chunk is plain zstd, and the size that its frame states tells the two apart.
"""

import base64
import threading
from collections.abc import Iterable
from typing import Any

import numpy as np
import zstandard

from diskreplay.batch import Array
from diskreplay.codecs.codec import Routine, fill, rows_in
from diskreplay.codecs.zstd import LEVEL, Zstd

_CHUNK_ROWS = 8
_LARGEST_CHUNK = 2**24
_SAMPLED_ROWS = 31
# Every commit repeats the reference, so one that compresses to more than this is left out.
_LARGEST_REFERENCE = 2**13


class Delta(Zstd):
    name = "delta"

    def __init__(self, reference: str = "") -> None:
        """`reference` is a row under zstd, in base64, or empty for a row of zeros."""
        self._reference = reference
        self._workspaces = threading.local()

    def fitted(self, sample: Array) -> "Delta":
        if not sample.size:
            return self
        rows = sample[np.linspace(0, len(sample) - 1, min(_SAMPLED_ROWS, len(sample)), dtype=int)]
        typical = np.sort(rows.reshape(len(rows), -1).view(np.uint8), axis=0)[len(rows) // 2]
        packed = zstandard.compress(typical.tobytes(), LEVEL)
        return (
            Delta(base64.b64encode(packed).decode()) if len(packed) <= _LARGEST_REFERENCE else self
        )

    def encode(self, chunk: Array) -> bytes:
        from diskreplay.codecs import differences

        chunk, space = np.ascontiguousarray(chunk), self._workspace(chunk)
        listed = differences.list_changes(space.address, chunk.ctypes.data, chunk.nbytes)
        forms = [space.scratch[:listed]] if listed >= 0 else []
        forms += [] if forms and differences.is_sparse(listed, chunk.nbytes) else [chunk]
        return min((Zstd.encode(self, form) for form in reversed(forms)), key=len)

    def decode(self, stored: bytes, out: Array, rows: Iterable[int] | None = None) -> bool:
        from diskreplay.codecs import differences

        try:
            if not 0 < (size := zstandard.frame_content_size(stored)) <= out.nbytes:
                return False
            content, space = zstandard.decompress(stored), self._workspace(out)
        except (zstandard.ZstdError, ValueError):
            return False
        if size == out.nbytes:
            return fill(out, content)
        fill(space.scratch[:size], content)
        return differences.apply_changes(space.address, out.ctypes.data, out.nbytes, size, -1)

    def zarr_codecs(self, item_bytes: int) -> list[dict[str, object]]:
        return [{"name": "diskreplay.delta", "configuration": {"reference": self._reference}}]

    def chunk_rows(self, row_bytes: int) -> int:
        most = min(_CHUNK_ROWS, rows_in(_LARGEST_CHUNK, row_bytes))
        return max(most, super().chunk_rows(row_bytes))

    def to_json(self) -> Any:
        return {"name": self.name, "reference": self._reference}

    def check(self, row_bytes: int) -> None:
        self._reference_row(row_bytes)

    def encoder(self, rows: int, row_bytes: int) -> Routine | None:
        return self._routine("encode", super().encoder(rows, row_bytes), rows, row_bytes)

    def decoder(self, rows: int, row_bytes: int) -> Routine | None:
        return self._routine("decode", super().decoder(rows, row_bytes), rows, row_bytes)

    def _routine(
        self, verb: str, zstd: Routine | None, rows: int, row_bytes: int
    ) -> Routine | None:
        from diskreplay.codecs import differences

        if zstd is None:
            return None
        space = self._sized_workspace(rows, row_bytes)
        space.context[3:] = zstd.function, zstd.context
        return Routine(differences.routine(verb), space.address, zstd.option)

    def _workspace(self, chunk: Array) -> "_Workspace":
        return self._sized_workspace(len(chunk), chunk.nbytes // len(chunk))

    def _sized_workspace(self, rows: int, row_bytes: int) -> "_Workspace":
        spaces, key = vars(self._workspaces), f"{rows}x{row_bytes}"
        if key not in spaces:
            spaces[key] = _Workspace(rows, self._reference_row(row_bytes))
        return spaces[key]

    def _reference_row(self, row_bytes: int) -> Array:
        row, packed = np.zeros(row_bytes, np.uint8), base64.b64decode(self._reference)
        if packed and not Zstd.decode(self, packed, row):
            raise ValueError("the reference of a delta array is not one of its rows")
        return row


class _Workspace:
    """What one thread's kernels point into, as `differences` lays it out."""

    def __init__(self, rows: int, reference: Array) -> None:
        self.reference = reference
        self.scratch = np.empty(2 * rows * len(reference) + 256, np.uint8)
        self.context = np.array(
            [len(reference), reference.ctypes.data, self.scratch.ctypes.data, 0, 0]
        )
        self.address = self.context.ctypes.data
