"""A chunk as one Blosc 1 frame: its items' bytes are shuffled, then compressed by zstd."""

from collections.abc import Iterable
from functools import cache
from typing import Any

from diskreplay.batch import Array
from diskreplay.codecs.codec import Codec
from diskreplay.errors import storage_errors

_LEVEL = 3


class Blosc(Codec):
    name = "blosc"

    def encode(self, chunk: Array) -> bytes:
        return bytes(_library().encode(chunk))

    def decode(self, stored: bytes, out: Array, rows: Iterable[int] | None = None) -> bool:
        sizes = [int.from_bytes(stored[at : at + 4], "little") for at in (4, 12)]
        try:  # The library trusts the header's sizes.
            return sizes == [out.nbytes, len(stored)] and _library().decode(stored, out) is not None
        except RuntimeError:
            return False

    def stored_size(self, start: Array, chunk_bytes: int) -> int:
        return int.from_bytes(start[12:16].tobytes(), "little")

    def zarr_codecs(self, item_bytes: int) -> list[dict[str, object]]:
        settings = {"cname": "zstd", "clevel": _LEVEL, "shuffle": "shuffle", "blocksize": 0}
        return [{"name": "blosc", "configuration": settings | {"typesize": item_bytes}}]


@cache
def _library() -> Any:
    with storage_errors("load numcodecs"):
        import numcodecs.blosc

    # Its shared context is safe neither in threads nor after a fork.
    numcodecs.blosc.use_threads = False
    return numcodecs.Blosc("zstd", _LEVEL, numcodecs.Blosc.SHUFFLE)
