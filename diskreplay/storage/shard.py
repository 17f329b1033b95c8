"""The bytes of one shard, in zarr's `sharding_indexed` form.

A shard is an index of (offset, size) pairs with its CRC-32C, the SHA-256 of the chunks, and the
chunks, each followed by its own CRC-32C. Zarr skips the SHA-256, which ties the file to its commit.
"""

import hashlib
from collections.abc import Iterable
from typing import NamedTuple

import google_crc32c
import numpy as np

from diskreplay.backends.backend import Bytes
from diskreplay.batch import Array
from diskreplay.errors import CorruptionError
from diskreplay.kernels.files import chunk_edges, is_intact
from diskreplay.native import maps
from diskreplay.storage.array import ArraySpec

CRC_BYTES = 4
DIGEST_BYTES = 32

_LARGEST_IN_HEAP = 2**28


class Shard(NamedTuple):
    """What a commit records about a shard."""

    number: int
    size: int
    digest: str


def body_start(spec: ArraySpec) -> int:
    return 16 * spec.chunks_per_shard + CRC_BYTES + DIGEST_BYTES


def encode_shard(spec: ArraySpec, rows: Array) -> tuple[list[Bytes], int, str]:
    """A shard's parts, size and digest. The last chunk is padded with blank rows."""
    whole = len(rows) - len(rows) % spec.chunk_rows
    pieces = [rows[:whole]]
    if whole < len(rows):
        pieces.append(blank_rows(spec, spec.chunk_rows))
        pieces[1][: len(rows) - whole] = rows[whole:]
    body, piece_sizes = zip(*(encode_chunks(spec, piece) for piece in pieces), strict=True)
    sizes = np.concatenate(piece_sizes)
    index = np.full((spec.chunks_per_shard, 2), -1, "<i8")
    index[: len(sizes), 0] = body_start(spec) + np.cumsum(sizes) - sizes
    index[: len(sizes), 1] = sizes
    digest = hashlib.sha256()
    for part in body:
        digest.update(part)
    parts = [_with_crc(index.tobytes()), digest.digest(), *body]
    return parts, body_start(spec) + int(sizes.sum()), digest.hexdigest()


def read_edges(name: str, spec: ArraySpec, shard: Shard, content: Array) -> Array:
    """Where each chunk begins and the last one ends, verified, from a shard's first bytes."""
    first = body_start(spec)
    if len(content) < first or not is_intact(content[: first - DIGEST_BYTES]):
        raise CorruptionError(f"{name} is damaged: its index fails its checksum")
    if content[first - DIGEST_BYTES : first].data.hex() != shard.digest:
        raise CorruptionError(f"{name} is damaged: it is not the shard that was committed")
    raw_size = 0 if spec.codec.compresses else spec.chunk_bytes + CRC_BYTES
    if (edges := chunk_edges(content, spec.chunks_per_shard, first, shard.size, raw_size)) is None:
        raise CorruptionError(f"{name} is damaged: its index does not match its size")
    return edges


def blank_rows(spec: ArraySpec, count: int) -> Array:
    """Rows as the store holds them, which for a lossy array is as frames."""
    if spec.is_lossy:
        return np.full(count, None, object)
    return np.zeros((count, *spec.shape), spec.dtype)


def held_chunk(spec: ArraySpec, stored: Array) -> Array | None:
    """A verified chunk as the store holds it, or None if it is damaged. It needs no extra."""
    return decode_chunk(spec, stored, out=blank_rows(spec, spec.chunk_rows))


def decode_chunk(
    spec: ArraySpec, stored: Array, rows: Iterable[int] | None = None, out: Array | None = None
) -> Array | None:
    """A verified chunk in which at least `rows` are filled, or None if it is damaged."""
    out = np.empty((spec.chunk_rows, *spec.shape), spec.dtype) if out is None else out
    is_sound = is_intact(stored) and spec.codec.decode(stored[:-CRC_BYTES].tobytes(), out, rows)
    return out if is_sound else None


def verify_shard(name: str, spec: ArraySpec, shard: Shard, content: Array) -> None:
    """Check every byte of a shard against its commit."""
    check_size(name, shard, len(content))
    read_edges(name, spec, shard, content)
    if hashlib.sha256(content[body_start(spec) :].data).hexdigest() != shard.digest:
        raise CorruptionError(f"{name} is damaged: it fails its checksum")


def check_size(name: str, shard: Shard, size: int) -> None:
    if size != shard.size:
        raise CorruptionError(f"{name} is damaged: it has {size} bytes, not {shard.size}")


def damaged_chunk(name: str, number: int) -> CorruptionError:
    return CorruptionError(f"{name} is damaged: chunk {number} fails its checksum")


def _with_crc(content: bytes) -> bytes:
    return content + google_crc32c.value(content).to_bytes(CRC_BYTES, "little")


def encode_chunks(spec: ArraySpec, rows: Array) -> tuple[Bytes, Array]:
    """Whole chunks, encoded end to end, and the size of each."""
    chunks = np.ascontiguousarray(rows).reshape(-1, spec.chunk_rows, *rows.shape[1:])
    if spec.format is None:
        packed = [_with_crc(spec.codec.encode(chunk)) for chunk in chunks]
        return b"".join(packed), np.array([len(chunk) for chunk in packed], np.int64)
    sizes = spec.format.encode(chunks, body := _room_for(spec.format.room * len(chunks)))
    return body[: sizes.sum()], sizes


def _room_for(size: int) -> Array:
    """Only a large field that was added to a store of small ones has shards too large for RAM."""
    return np.empty(size, np.uint8) if size < _LARGEST_IN_HEAP else maps.scratch_bytes(None, size)
