"""The bytes of one shard, in zarr's `sharding_indexed` form.

A shard is an index of (offset, size) pairs with its CRC-32C, the SHA-256 of the chunks, and the
chunks, each followed by its own CRC-32C. Zarr skips the SHA-256, which ties the file to its commit.
"""

import hashlib
from typing import Any, NamedTuple

import google_crc32c
import numpy as np
import zstandard

from diskreplay.backends.backend import Bytes
from diskreplay.batch import Array
from diskreplay.errors import CorruptionError
from diskreplay.native.intrinsics import call, crc32c, kernel, libzstd, memcpy, store32
from diskreplay.storage.array import ZSTD_LEVEL, ArraySpec
from diskreplay.storage.commit import byte_view

CRC_BYTES = 4
_DIGEST_BYTES = 32


class Shard(NamedTuple):
    """What a commit records about a shard."""

    number: int
    size: int
    digest: str


def body_start(spec: ArraySpec) -> int:
    return 16 * spec.chunks_per_shard + CRC_BYTES + _DIGEST_BYTES


def encode_shard(spec: ArraySpec, rows: Array) -> tuple[list[Bytes], int, str]:
    """A shard's parts, size and digest. The last chunk is padded with zeros."""
    plain = byte_view(rows)
    whole = len(plain) - len(plain) % spec.chunk_bytes
    pieces = [plain[:whole]]
    if whole < len(plain):
        pieces.append(np.pad(plain[whole:], (0, spec.chunk_bytes - (len(plain) - whole))))
    body, piece_sizes = zip(*(_encode_chunks(spec, piece) for piece in pieces), strict=True)
    sizes = np.concatenate(piece_sizes)
    index = np.full((spec.chunks_per_shard, 2), -1, "<i8")
    index[: len(sizes), 0] = body_start(spec) + np.cumsum(sizes) - sizes
    index[: len(sizes), 1] = sizes
    digest = hashlib.sha256()
    for part in body:
        digest.update(part)
    parts = [_with_crc(index.tobytes()), digest.digest(), *body]
    return parts, body_start(spec) + int(sizes.sum()), digest.hexdigest()


def read_index(name: str, spec: ArraySpec, shard: Shard, start: Bytes) -> Array:
    """The verified (offset, size) of each chunk present, from a shard's first bytes."""
    head = bytes(start[: body_start(spec)])
    if len(head) != body_start(spec) or not _crc_holds(head[:-_DIGEST_BYTES]):
        raise CorruptionError(f"{name} is damaged: its index fails its checksum")
    if head[-_DIGEST_BYTES:].hex() != shard.digest:
        raise CorruptionError(f"{name} is damaged: it is not the shard that was committed")
    index = np.frombuffer(head, "<i8", 2 * spec.chunks_per_shard).reshape(-1, 2)
    index = index[: np.count_nonzero(index[:, 0] != -1)]
    offsets, sizes = index.T
    fits = (sizes > CRC_BYTES) & (sizes <= shard.size)
    if spec.codec is None:
        fits &= sizes == spec.chunk_bytes + CRC_BYTES
    ends = body_start(spec) + np.cumsum(sizes)
    if not (len(index) and fits.all() and ends[-1] == shard.size and all(offsets == ends - sizes)):
        raise CorruptionError(f"{name} is damaged: its index does not match its size")
    return index


def decode_chunk(name: str, spec: ArraySpec, number: int, stored: Bytes) -> Array:
    """A chunk's verified rows, as bytes."""
    stored = bytes(stored)
    if not _crc_holds(stored):
        raise damaged_chunk(name, number)
    try:
        plain = _decompress(spec, stored[:-CRC_BYTES])
    except (zstandard.ZstdError, RuntimeError):
        raise damaged_chunk(name, number) from None
    if len(plain) != spec.chunk_bytes:
        raise damaged_chunk(name, number)
    return np.frombuffer(plain, np.uint8)


def verify_shard(name: str, spec: ArraySpec, shard: Shard, content: Array) -> None:
    """Check every byte of a shard against its commit."""
    check_size(name, shard, len(content))
    read_index(name, spec, shard, content)
    if hashlib.sha256(content[body_start(spec) :].data).hexdigest() != shard.digest:
        raise CorruptionError(f"{name} is damaged: it fails its checksum")


def check_size(name: str, shard: Shard, size: int) -> None:
    if size != shard.size:
        raise CorruptionError(f"{name} is damaged: it has {size} bytes, not {shard.size}")


def damaged_chunk(name: str, number: int) -> CorruptionError:
    return CorruptionError(f"{name} is damaged: chunk {number} fails its checksum")


def _with_crc(content: bytes) -> bytes:
    return content + google_crc32c.value(content).to_bytes(CRC_BYTES, "little")


def _crc_holds(stored: bytes) -> bool:
    crc = int.from_bytes(stored[-CRC_BYTES:], "little")
    return len(stored) > CRC_BYTES and google_crc32c.value(stored[:-CRC_BYTES]) == crc


def _blosc() -> Any:
    from numcodecs import Blosc, blosc

    blosc.use_threads = False  # Its shared context is safe neither in threads nor after a fork.
    return Blosc("zstd", ZSTD_LEVEL, Blosc.SHUFFLE)


def _decompress(spec: ArraySpec, packed: bytes) -> bytes:
    """Sizes are checked first, so that a forged chunk cannot claim memory."""
    if spec.codec == "zstd":
        fits = zstandard.frame_content_size(packed) == spec.chunk_bytes
        return zstandard.decompress(packed) if fits else b""
    if spec.codec == "blosc":
        sizes = [int.from_bytes(packed[at : at + 4], "little") for at in (4, 12)]
        return _blosc().decode(packed) if sizes == [spec.chunk_bytes, len(packed)] else b""
    return packed


def _encode_chunks(spec: ArraySpec, plain: Array) -> tuple[Bytes, Array]:
    """Whole chunks, encoded end to end, and the size of each."""
    chunks = plain.reshape(-1, spec.chunk_bytes)
    zstd = libzstd()
    if spec.codec == "blosc" or (spec.codec and zstd is None):
        compress: Any = zstandard.ZstdCompressor(ZSTD_LEVEL).compress
        compress = _blosc().encode if spec.codec == "blosc" else compress
        packed = [_with_crc(bytes(compress(chunk.view(spec.dtype)))) for chunk in chunks]
        return b"".join(packed), np.array([len(chunk) for chunk in packed], np.int64)
    # One call for all chunks: taking the GIL back after each would stall behind the trainer.
    room = spec.chunk_bytes + spec.chunk_bytes // 128 + 128
    body, sizes = np.empty(room * len(chunks), np.uint8), np.empty(len(chunks), np.int64)
    functions = zstd[:3] if zstd and spec.codec else (0, 0, 0)
    end = _encode(plain.ctypes.data, spec.chunk_bytes, room, body.ctypes.data, sizes, *functions)
    if end < 0:
        raise MemoryError(f"zstd could not compress a chunk of {spec.path}")
    return body[:end], sizes


@kernel
def _encode(
    source: int, size: int, room: int, body: int, sizes: Array, make: int, pack: int, free: int
) -> int:
    context = call(make, 0, 0, 0, 0, 0, 0) if pack else 0
    end = -1 if pack and not context else 0
    for chunk in range(len(sizes) if end == 0 else 0):
        start, stored = source + chunk * size, size
        if pack:
            stored = call(pack, context, body + end, room - CRC_BYTES, start, size, ZSTD_LEVEL)
        else:
            memcpy(body + end, start, size)
        if stored < 0:
            end = -1
            break
        store32(body + end + stored, crc32c(body + end, stored))
        sizes[chunk] = stored + CRC_BYTES
        end += stored + CRC_BYTES
    if context:
        call(free, context, 0, 0, 0, 0, 0)
    return end
