"""Exact frames that change little: a chunk lists what differs from row to row, under zstd.

The first row is compared with the array's *reference*, a typical row. Where a listing does not
pay, as for noise, the chunk is plain zstd, and the size that its frame states tells the two apart.
"""

import base64
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np
import zstandard

from diskreplay.batch import Array
from diskreplay.codecs.codec import rows_in
from diskreplay.codecs.zstd import LEVEL, Zstd
from diskreplay.kernels.chunks import DELTA, Format

_CHUNK_ROWS = 8
_LARGEST_CHUNK = 2**24
_SAMPLED_ROWS = 31
# Every commit repeats the reference, so one that compresses to more than this is left out.
_LARGEST_REFERENCE = 2**13


@dataclass(frozen=True)
class Delta(Zstd):
    """`reference` is a row under zstd, in base64, or empty for a row of zeros."""

    name = "delta"
    reference: str = ""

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
        form = self.format(len(chunk), chunk.nbytes // len(chunk))
        (size,) = form.encode(np.ascontiguousarray(chunk)[None], body := np.empty(form.room, "u1"))
        return body[: size - 4].tobytes()  # Without its CRC.

    def decode(self, stored: bytes, out: Array, rows: Iterable[int] | None = None) -> bool:
        return self.format(len(out), out.nbytes // len(out)).decode(bytes(stored), out)

    def zarr_codecs(self, item_bytes: int) -> list[dict[str, object]]:
        return [{"name": "diskreplay.delta", "configuration": {"reference": self.reference}}]

    def chunk_rows(self, row_bytes: int) -> int:
        most = min(_CHUNK_ROWS, rows_in(_LARGEST_CHUNK, row_bytes))
        return max(most, super().chunk_rows(row_bytes))

    def to_json(self) -> Any:
        return {"name": self.name, "reference": self.reference}

    def check(self, row_bytes: int) -> None:
        self._reference_row(row_bytes)

    def format(self, rows: int, row_bytes: int) -> Format:
        return Format(DELTA, rows, row_bytes, self._reference_row(row_bytes))

    def _reference_row(self, row_bytes: int) -> Array:
        row, packed = np.zeros(row_bytes, np.uint8), base64.b64decode(self.reference)
        if packed and not Zstd.decode(self, packed, row):
            raise ValueError("the reference of a delta array is not one of its rows")
        return row
