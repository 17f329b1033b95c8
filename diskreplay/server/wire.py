"""Messages between an actor and the learner: JSON, followed by the raw bytes of its arrays.

Reading one runs no code, and raises `Malformed` for anything that was not written here.
"""

import json
import math
import socket
import struct
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np

from diskreplay import checks
from diskreplay.batch import Array
from diskreplay.errors import UsageError
from diskreplay.schema import nesting

MAX_JSON_BYTES = 2**26
MAX_ARRAY_BYTES = 2**30

_MAGIC = b"DRP1"
_PREFIX = struct.Struct("<4sQQ")  # The magic, and the sizes of the JSON and of the arrays.
_ALIGNMENT = 16
_SCALARS = type(None), bool, int, float, str
_DTYPES = {np.dtype(code).str: np.dtype(code) for code in "?bBhHiIqQefdFD"}
_NONSENSE = ValueError, TypeError, LookupError, AttributeError, OverflowError, RecursionError


class Malformed(UsageError):
    """A message breaks the protocol, so its connection cannot go on."""


class Message(NamedTuple):
    """`parts` hold the arrays. A message that was received has them all in one."""

    header: dict[str, Any]
    parts: list[Array]


@contextmanager
def parsing() -> Iterator[None]:
    try:
        yield
    except Malformed:
        raise
    except _NONSENSE as error:
        raise Malformed(f"a malformed message ({type(error).__name__}: {error!s:.200})") from None


class Encoder:
    """Turns values into JSON, and collects the bytes of their arrays.

    Args:
        copy: whether the caller may change the arrays before they are sent.
    """

    def __init__(self, copy: bool) -> None:
        self.parts: list[Array] = []
        self.size, self._copy = 0, copy

    def encode(self, value: Any) -> Any:
        if type(value) in _SCALARS:
            return value
        if isinstance(value, str):
            return str(value)
        if isinstance(value, bytes | bytearray):
            return ["bytes", self._array(np.frombuffer(value, np.uint8))]
        if not isinstance(value, tuple) and nesting.is_branch(value):
            items = nesting.as_step(value).items()
            return ["dict", [[checks.label("a key", k), self.encode(v)] for k, v in items]]
        if isinstance(value, list | tuple):
            return ["list" if isinstance(value, list) else "tuple", list(map(self.encode, value))]
        array = checks.as_array(value)
        if array.dtype.kind in "OUT" and array.ndim:
            return ["list", list(map(self.encode, array))]
        if array.dtype.kind in "UT":
            return str(array)
        if array.dtype.newbyteorder("=").str not in _DTYPES:
            raise UsageError(f"it holds {value!r:.60}, where an array, a number or text is due")
        return ["array", self._array(array)]

    def _array(self, array: Array) -> list[Any]:
        plain = array.astype(array.dtype.newbyteorder("="), order="C", copy=self._copy)
        offset, padding = self.size, -plain.nbytes % _ALIGNMENT
        self.parts += [plain.reshape(-1).view(np.uint8), np.zeros(padding, np.uint8)]
        self.size += plain.nbytes + padding
        return [plain.dtype.str, plain.shape, offset]


def decode(value: Any, data: Array) -> Any:
    """What an `Encoder` was given, with arrays that are views of `data`."""
    if type(value) is not list:
        return value
    kind, content = value
    if kind == "dict":
        return {key: decode(item, data) for key, item in content}
    if kind in ("list", "tuple"):
        items = [decode(item, data) for item in content]
        return items if kind == "list" else tuple(items)
    code, shape, offset = content
    if kind not in ("array", "bytes") or min([offset, *shape]) < 0 or offset % _ALIGNMENT:
        raise ValueError(f"{value!r:.60} is not a value")
    dtype = _DTYPES[code]
    array = data[offset : offset + math.prod(shape) * dtype.itemsize].view(dtype).reshape(shape)
    return array.tobytes() if kind == "bytes" else array


def send(connection: socket.socket, message: Message) -> None:
    """Small parts go together, as each system call may cost a wait for the GIL."""
    text = json.dumps(message.header, separators=(",", ":")).encode()
    size = sum(map(len, message.parts))
    parts: list[Any] = [_PREFIX.pack(_MAGIC, len(text), size) + text]
    parts += [part.data for part in message.parts if len(part)]
    while parts:
        sent, done = connection.sendmsg(parts[:512]), 0
        while done < len(parts) and sent >= len(parts[done]):
            sent, done = sent - len(parts[done]), done + 1
        del parts[:done]
        if sent:
            parts[0] = memoryview(parts[0])[sent:]


class Receiver:
    """Reads whole messages from a socket. One that is cut short is a `ConnectionError`."""

    def __init__(self, connection: socket.socket) -> None:
        self._connection, self._ahead = connection, b""

    def receive(self) -> Message:
        magic, json_size, array_size = _PREFIX.unpack(self._read(_PREFIX.size).data)
        if magic != _MAGIC:
            raise Malformed(f"a malformed message: it starts with {magic!r}, not {_MAGIC!r}")
        if json_size > MAX_JSON_BYTES or array_size > MAX_ARRAY_BYTES:
            raise Malformed(
                f"an oversized message, of {json_size} bytes of JSON and {array_size} of arrays; "
                f"the limits are {MAX_JSON_BYTES} and {MAX_ARRAY_BYTES}"
            )
        text, data = self._read(json_size), self._read(array_size)
        with parsing():
            return Message({**json.loads(text.tobytes())}, [data])

    def _read(self, size: int) -> Array:
        result = np.empty(size, np.uint8)
        if size and not self._ahead:
            self._ahead = self._connection.recv(2**16)
        early, self._ahead = self._ahead[:size], self._ahead[size:]
        done, result.data[: len(early)] = len(early), early
        while done < size:
            if not (count := self._connection.recv_into(result.data[done:], 0, socket.MSG_WAITALL)):
                raise ConnectionError("the other side has closed the connection")
            done += count
        return result
