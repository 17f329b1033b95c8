"""Exact 16-bit images: a chunk is its size, and its rows one above another as a JPEG XL file."""

from collections.abc import Iterable
from functools import cache
from types import ModuleType

from diskreplay.batch import Array
from diskreplay.codecs.codec import Codec
from diskreplay.errors import import_extra

_SIZE_BYTES = 4
_SMALL_PIXELS = 2**17


class Depth(Codec):
    name = "depth"

    def require(self, shape: tuple[int, ...]) -> None:
        _library()

    def encode(self, chunk: Array) -> bytes:
        image = _stacked(chunk)
        # Effort 2 is a seventh smaller and three times slower, which small images can afford. Those
        # within 256x256 need it: on noise, effort 1 writes past its buffer for them (libjxl 0.11).
        effort = 2 if image.shape[0] * image.shape[1] <= _SMALL_PIXELS else 1
        file = _library().jpegxl_encode(image, lossless=True, effort=effort)
        return (_SIZE_BYTES + len(file)).to_bytes(_SIZE_BYTES, "little") + file

    def decode(self, stored: bytes, out: Array, rows: Iterable[int] | None = None) -> bool:
        decode = _library().jpegxl_decode
        if int.from_bytes(stored[:_SIZE_BYTES], "little") != len(stored):
            return False
        try:  # It refuses an image of another size or type than `out`.
            decode(stored[_SIZE_BYTES:], index=0, out=_stacked(out))
        except (ValueError, IndexError, RuntimeError):
            return False
        return True

    def stored_size(self, start: Array, chunk_bytes: int) -> int:
        return int.from_bytes(start[:_SIZE_BYTES].tobytes(), "little")

    def zarr_codecs(self, item_bytes: int) -> list[dict[str, object]]:
        return [{"name": "diskreplay.depth", "configuration": {}}]


def _stacked(chunk: Array) -> Array:
    """A view of a chunk as one tall image, which is grey unless its last axis is RGB."""
    if chunk.ndim == 4 and chunk.shape[3] == 3:
        return chunk.reshape(-1, *chunk.shape[2:])
    return chunk.reshape(-1, chunk.shape[2 if chunk.shape[-1] == 1 else -1])


@cache
def _library() -> ModuleType:
    library = import_extra("imagecodecs", "depth")
    library.jpegxl_version()  # It loads each codec when that is first named.
    return library
