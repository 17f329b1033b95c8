"""The bytes of one commit: a checksummed JSON header, then checksummed blobs."""

import hashlib
import json
import struct
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np
import zstandard

from diskreplay.backends.backend import Bytes
from diskreplay.batch import Array
from diskreplay.errors import NONSENSE, CorruptionError, UsageError
from diskreplay.native import maps

# A store has the usual version, which release 2.0 reads, until it needs a newer one.
USUAL_FORMAT, NEWEST_FORMAT = 2, 3
MAX_HEADER_BYTES = 16 * 2**20
MAX_EXPANSION = 2**29

_MAGIC = b"DSKRPLAY"
_PREFIX = struct.Struct("<8sI32s")  # magic, the header's length, the header's SHA-256
# What blobs expand to beyond this many times their stored size counts towards MAX_EXPANSION.
_FREE_RATIO = 64
_LARGEST_IN_HEAP = 2**27  # Only a tail that lies in files is larger.


class Blob(NamedTuple):
    """With `record_bytes`, what is compressed is every record's first byte, then every second.

    `content` may be a function, for bytes that are worth making after the store's lock is released.
    """

    content: Bytes | Callable[[], Bytes]
    compress: bool = True
    record_bytes: int = 0


class Encoded(NamedTuple):
    parts: list[Bytes]
    digest: str
    sizes: dict[str, tuple[int, int]]  # Each blob's, stored and plain.


def encode(header: dict[str, Any], blobs: dict[str, Blob]) -> Encoded:
    body: list[Bytes] = []
    entries: dict[str, list[Any]] = {}
    offset = expansion = 0
    for name, blob in blobs.items():
        plain = byte_view(blob.content() if callable(blob.content) else blob.content)
        stored: Bytes = _compressed(plain, blob.record_bytes) if blob.compress else plain
        if expansion + _expansion(len(stored), len(plain)) > MAX_EXPANSION:
            stored = plain
        expansion += _expansion(len(stored), len(plain))
        entries[name] = [offset, len(stored), len(plain), hashlib.sha256(stored).hexdigest()]
        body.append(stored)
        offset += len(stored)
    text = json.dumps({"format": USUAL_FORMAT, **header, "blobs": entries}).encode()
    if len(text) > MAX_HEADER_BYTES:
        raise UsageError(f"a commit's header is over the limit of {MAX_HEADER_BYTES} bytes")
    digest = hashlib.sha256(text)
    parts = [_PREFIX.pack(_MAGIC, len(text), digest.digest()), text, *body]
    return Encoded(parts, digest.hexdigest(), {name: (e[1], e[2]) for name, e in entries.items()})


def header_end(name: str, start: Bytes) -> int:
    """How many bytes hold the header, from the first few of the commit."""
    if len(start) < _PREFIX.size or bytes(start[: len(_MAGIC)]) != _MAGIC:
        raise CorruptionError(f"{name} is damaged: it does not start like a commit")
    length = _PREFIX.unpack_from(start)[1]
    if length > MAX_HEADER_BYTES:
        raise CorruptionError(
            f"{name} is damaged: its header claims {length} bytes; the limit is {MAX_HEADER_BYTES}"
        )
    return _PREFIX.size + length


class Commit:
    """A commit being read. `content` must hold at least the header."""

    def __init__(self, name: str, content: Array) -> None:
        self.name, self.size = name, len(content)
        self.content = content
        self._body = header_end(name, content)
        text = bytes(content[_PREFIX.size : self._body])
        digest = hashlib.sha256(text)
        if digest.digest() != _PREFIX.unpack_from(content.data)[2]:
            raise self.damaged("its header fails its checksum")
        self.digest = digest.hexdigest()
        self.header: dict[str, Any] = self._parse(text)
        self.is_snapshot: bool = self.header["base"] == self.header["number"]

    def damaged(self, why: str) -> CorruptionError:
        return CorruptionError(f"{self.name} is damaged: {why}")

    def has(self, blob: str) -> bool:
        return blob in self.header["blobs"]

    def sizes(self, blob: str) -> tuple[int, int]:
        """A blob's stored and plain sizes."""
        return tuple(self.header["blobs"][blob][1:3])

    def blob(self, blob: str) -> Array:
        """A blob's verified, read-only bytes."""
        offset, size, plain_size, digest = self.header["blobs"][blob]
        stored = self.content[self._body + offset :][:size]
        if len(stored) != size or hashlib.sha256(stored.data).hexdigest() != digest:
            raise self.damaged(f"part {blob!r} fails its checksum")
        if size == plain_size:
            return stored
        try:
            if zstandard.frame_content_size(stored.data) != plain_size:
                raise self.damaged(f"part {blob!r} has the wrong size")
            return _expanded(stored, plain_size)
        except zstandard.ZstdError as error:
            raise self.damaged(f"part {blob!r} does not decompress ({error})") from None

    def verify(self) -> None:
        """Check every byte, padding included."""
        end = self._body
        for blob, (offset, size, _, _) in self.header["blobs"].items():
            self.blob(blob)
            if self.content[end : self._body + offset].any():
                raise self.damaged("its padding is not blank")
            end = self._body + offset + size
        if end != len(self.content):
            raise self.damaged(f"it has {len(self.content)} bytes, not {end}")

    def _parse(self, text: bytes) -> dict[str, Any]:
        try:
            header = json.loads(text)
            version, number, base = header["format"], header.get("number"), header.get("base")
        except (ValueError, KeyError, TypeError, RecursionError):
            raise self.damaged("its header is not a commit's") from None
        if type(version) is not int or version < 1:
            raise self.damaged("its header has no valid format version")
        if version > NEWEST_FORMAT:
            raise UsageError(
                f"{self.name} has format version {version}, and this release reads up to "
                f"version {NEWEST_FORMAT}; upgrade diskreplay"
            )
        if not (type(number) is type(base) is int and 0 <= base <= number):
            raise self.damaged("its header has no valid number")
        entries = header.get("blobs")
        if type(entries) is not dict or not all(map(_is_entry, entries.values())):
            raise self.damaged("its header has no valid list of parts")
        if sum(_expansion(*entry[1:3]) for entry in entries.values()) > MAX_EXPANSION:
            raise self.damaged(
                f"its parts claim to expand past the limit of {_FREE_RATIO} times their size "
                f"plus {MAX_EXPANSION} bytes"
            )
        return header


@contextmanager
def blaming(commit: Commit) -> Iterator[None]:
    """A commit whose checksums hold may still say impossible things.

    Only parse and check in such a block. Other work may have a bug, which is not damage.
    """
    try:
        yield
    except NONSENSE as error:
        detail = error if isinstance(error, ValueError) else f"{type(error).__name__}: {error}"
        raise commit.damaged(str(detail)) from error


def byte_view(content: Bytes) -> Array:
    """The bytes of an array or a bytes object, copied only if they are not contiguous."""
    if isinstance(content, np.ndarray):
        return np.ascontiguousarray(content).reshape(-1).view(np.uint8)
    return np.frombuffer(content, np.uint8)


def _is_entry(entry: Any) -> bool:
    is_listed = type(entry) is list and list(map(type, entry)) == [int, int, int, str]
    return is_listed and 0 <= entry[0] < 2**60 and 0 <= entry[1] <= entry[2] < 2**60


def _expansion(stored: int, plain: int) -> int:
    return max(plain - _FREE_RATIO * stored, 0)


def _expanded(stored: Array, size: int) -> Array:
    if size < _LARGEST_IN_HEAP:
        return np.frombuffer(zstandard.decompress(stored.data), np.uint8)
    plain = maps.scratch_bytes(None, size)
    if zstandard.ZstdDecompressor().stream_reader(stored.data).readinto(plain.data) != size:
        raise zstandard.ZstdError("it ends early")
    return plain


def _compressed(plain: Array, record_bytes: int) -> Bytes:
    """The zstd form, or `plain` if that is no smaller. Equal sizes mark a plain blob."""
    probe = plain[: len(plain) // 16]
    if len(plain) >= _LARGEST_IN_HEAP and len(zstandard.compress(probe.data, 1)) > len(probe) // 2:
        return plain
    packed = zstandard.compress(byte_view(plain.reshape(-1, record_bytes or 1).T).data, 1)
    return packed if len(packed) < len(plain) else plain
