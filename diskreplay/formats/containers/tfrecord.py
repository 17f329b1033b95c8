"""TFRecord files of `tf.train.Example` messages, read without TensorFlow."""

import struct
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import google_crc32c
import numpy as np

from diskreplay.batch import Array
from diskreplay.errors import UsageError
from diskreplay.formats import limits
from diskreplay.schema.casts import object_column

_BYTES, _FLOATS = 1, 2
_VARINT, _DELIMITED = 0, 2
_FIXED_SIZES = {1: 8, 5: 4}


class DamagedRecord(UsageError):
    """Nothing after this point in the file can be trusted."""


def records(path: Path) -> Iterator[bytes]:
    with path.open("rb") as file:
        while header := file.read(12):
            damage = DamagedRecord(
                f"{path} is damaged or cut short at byte {file.tell() - len(header)}"
            )
            if header[8:] != _checksum(header[:8]):
                raise damage
            (size,) = struct.unpack("<Q", header[:8])
            limits.check_record(f"a record of {path}", size)
            if file.tell() + size > path.stat().st_size:
                raise damage
            content = file.read(size)
            if file.read(4) != _checksum(content):
                raise damage
            yield content


def features(example: bytes) -> dict[str, memoryview]:
    """Each feature by name, still encoded."""
    found = {}
    for _, group in _entries(memoryview(example)):
        for _, entry in _entries(group):
            parts = dict(_entries(entry))
            found[bytes(parts[1]).decode()] = parts.get(2, memoryview(b""))
    return found


def values(feature: memoryview) -> Any:
    """An array of float32, of int64, or of views of byte strings."""
    for kind, content in _entries(feature):
        items = [item for _, item in _entries(content)]
        if kind == _BYTES:
            return object_column(items)
        packed = b"".join(items)
        return np.frombuffer(packed, "<f4") if kind == _FLOATS else _varints(packed)
    return []


def _checksum(content: bytes) -> bytes:
    crc = google_crc32c.value(content)
    return struct.pack("<I", ((crc >> 15 | crc << 17) + 0xA282EAD8) % 2**32)


def _entries(message: memoryview) -> Iterator[tuple[int, memoryview]]:
    """A protocol buffer's field numbers and their bytes."""
    at = 0
    while at < len(message):
        tag, start = _varint(message, at)
        if tag & 7 == _DELIMITED:
            size, start = _varint(message, start)
            at = start + size
        else:
            at = _varint(message, start)[1] if tag & 7 == _VARINT else start + _FIXED_SIZES[tag & 7]
        if at > len(message):
            raise UsageError("a record is not a tf.train.Example")
        yield tag >> 3, message[start:at]


def _varint(message: memoryview, start: int) -> tuple[int, int]:
    value = 0
    for place, byte in enumerate(message[start : start + 10]):
        value |= (byte & 127) << 7 * place
        if byte < 128:
            return value, start + place + 1
    raise UsageError("a record is not a tf.train.Example")


def _varints(packed: bytes) -> Array:
    raw = np.frombuffer(packed, np.uint8)
    if not len(raw):
        return np.zeros(0, np.int64)
    ends = np.flatnonzero(raw < 128) + 1
    starts = np.append(0, ends[:-1])
    places = np.arange(len(raw)) - np.repeat(starts, ends - starts)
    parts = (raw & 127).astype(np.uint64) << (7 * places).astype(np.uint64)
    return np.bitwise_or.reduceat(parts, starts).view(np.int64)
