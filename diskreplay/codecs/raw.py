"""Rows stored as they are."""

from collections.abc import Iterable

from diskreplay.batch import Array
from diskreplay.codecs.codec import Codec, fill
from diskreplay.kernels.chunks import RAW, Format


class Raw(Codec):
    name = None
    compresses = False

    def encode(self, chunk: Array) -> bytes:
        return chunk.tobytes()

    def decode(self, stored: bytes, out: Array, rows: Iterable[int] | None = None) -> bool:
        return fill(out, stored)

    def stored_size(self, start: Array, chunk_bytes: int) -> int:
        return chunk_bytes

    def zarr_codecs(self, item_bytes: int) -> list[dict[str, object]]:
        return []

    def format(self, rows: int, row_bytes: int) -> Format:
        return Format(RAW, rows, row_bytes)
