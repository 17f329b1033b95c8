"""What the store needs from a codec."""

from abc import ABC, abstractmethod
from collections.abc import Iterable
from typing import Any

from diskreplay.batch import Array
from diskreplay.kernels.chunks import Format

# A draw decodes a whole chunk. Images need several frames in one to compress; vectors do not.
IMAGE_BYTES = 2**10
IMAGE_CHUNK_BYTES = 2**16
SMALL_CHUNK_BYTES = 2**13


class Codec(ABC):
    """Encodes each chunk, a C-ordered array of rows, on its own. Any thread may call it.

    Attributes:
        name: as in commits, and in `Field.compression`.
        compresses: False if the stored bytes are the rows, which are then read in place.
        usual_ratio: how much smaller than their pixels frames are taken to be, before any is seen.
    """

    name: str | None
    compresses = True
    usual_ratio = 1

    @abstractmethod
    def encode(self, chunk: Array) -> bytes:
        """A chunk's stored bytes."""

    @abstractmethod
    def decode(self, stored: bytes, out: Array, rows: Iterable[int] | None = None) -> bool:
        """Fill the chunk `out`, or at least its `rows`. False if `stored` is no such chunk."""

    @abstractmethod
    def stored_size(self, start: Array, chunk_bytes: int) -> int:
        """The size that the chunk at the start of some bytes claims, for when no index says."""

    @abstractmethod
    def zarr_codecs(self, item_bytes: int) -> list[dict[str, object]]:
        """What zarr must apply between a chunk's little-endian bytes and its checksum."""

    def require(self, shape: tuple[int, ...]) -> None:
        """Raise `UsageError` unless rows of this shape can be encoded here."""
        return

    def chunk_rows(self, row_bytes: int) -> int:
        """The rows in a chunk of a new array: a power of two."""
        is_large = self.compresses and row_bytes >= IMAGE_BYTES
        return rows_in(IMAGE_CHUNK_BYTES if is_large else SMALL_CHUNK_BYTES, row_bytes)

    def fitted(self, sample: Array) -> "Codec":
        """The codec for a new array whose first rows are these."""
        return self

    def to_json(self) -> Any:
        return self.name

    def check(self, row_bytes: int) -> None:
        """Raise `ValueError` if its stored settings do not fit rows of this size."""
        return

    def format(self, rows: int, row_bytes: int) -> "Format | None":
        """The compiled codec for chunks of this size, if there is one."""
        return None


def rows_in(size: int, row_bytes: int) -> int:
    """The most rows that fit in `size` bytes, as a power of two, and at least one."""
    return 1 << (max(size // max(row_bytes, 1), 1).bit_length() - 1)


def fill(out: Array, plain: bytes) -> bool:
    """Copy bytes into a chunk, if they are as many as it has."""
    if len(plain) == out.nbytes:
        out.reshape(-1).view("u1").data[:] = plain
    return len(plain) == out.nbytes
