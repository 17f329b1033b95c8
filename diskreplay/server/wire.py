"""Messages between a client and the learner: JSON, followed by the raw bytes of its arrays.

Reading one runs no code, and raises `Malformed` for anything that was not written here.
"""

import json
import socket
import struct
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple, Protocol

import numpy as np

from diskreplay.batch import Array
from diskreplay.errors import NONSENSE, UsageError

MAX_JSON_BYTES = 2**26
MAX_ARRAY_BYTES = 2**30

_MAGIC = b"DRP1"
_PREFIX = struct.Struct("<4sQQ")  # The magic, and the sizes of the JSON and of the arrays.
_SMALL_BYTES = 2**17
_POLL_SECONDS = 0.0005
_LONGEST_REST = 512

as_json = json.JSONEncoder(separators=(",", ":")).encode


class Malformed(UsageError):
    """A message breaks the protocol, so its connection cannot go on."""

    @classmethod
    def because(cls, error: Exception) -> "Malformed":
        return cls(f"a malformed message ({type(error).__name__}: {error!s:.200})")


class Message(NamedTuple):
    """`parts` hold the `size` bytes of the arrays. One that was received has them all in one."""

    text: bytes
    parts: list[Any]
    size: int

    @classmethod
    def of(cls, header: dict[str, Any], *parts: Array) -> "Message":
        return cls(as_json(header).encode(), list(parts), sum(part.nbytes for part in parts))

    def header(self) -> dict[str, Any]:
        with parsing():
            return {**json.loads(self.text)}


class Link(Protocol):
    """A connection to a learner. `OSError` means that it is lost, and another may be tried."""

    def exchange(self, message: Message) -> Message: ...

    def interrupt(self) -> None:
        """End an exchange that another thread is waiting in."""

    def close(self) -> None: ...


@contextmanager
def parsing() -> Iterator[None]:
    try:
        yield
    except Malformed:
        raise
    except NONSENSE as error:
        raise Malformed.because(error) from None


def require_fit(call: str, json_size: int, array_size: int) -> None:
    """It leaves room for the small calls that may share a message with this one."""
    if json_size > MAX_JSON_BYTES // 2 or array_size > MAX_ARRAY_BYTES - MAX_ARRAY_BYTES // 256:
        raise UsageError(
            f"this {call} has {array_size} bytes of arrays and {json_size} of text and lists, "
            "which is more than a message holds; divide it among several calls"
        )


def send(connection: socket.socket, message: Message) -> None:
    """Parts go together, as each system call may cost a wait for the GIL."""
    text, parts, size = message
    start = _PREFIX.pack(_MAGIC, len(text), size) + text
    if size < _SMALL_BYTES:
        connection.sendall(b"".join([start, *parts]))
        return
    parts = [start, *(np.frombuffer(part, np.uint8) for part in parts)]
    while parts:
        sent, done = connection.sendmsg(parts[:512]), 0
        while done < len(parts) and sent >= len(parts[done]):
            sent, done = sent - len(parts[done]), done + 1
        del parts[:done]
        if sent:
            parts[0] = parts[0][sent:]


class Receiver:
    """Reads whole messages from a socket. One that is cut short is a `ConnectionError`.

    Args:
        is_wary: whether to refuse an oversized message.

    Attributes:
        is_eager: whether to poll for a moment before sleeping. Waking two processes for each call
            takes longer than a small draw.
    """

    def __init__(self, connection: socket.socket, is_wary: bool) -> None:
        self._connection, self._is_wary = connection, is_wary
        self._array = np.empty(_SMALL_BYTES, np.uint8)
        self._bytes = self._array.data
        self._ahead = 0  # How many bytes of the next message have come.
        self.is_eager = False
        self._rest = self._rest_left = 0  # How many messages to sleep for, after polling in vain.

    def receive(self) -> Message:
        count = self._ahead or (self._poll() if self.is_eager else 0)
        while count < _PREFIX.size:
            count += self._read_into(self._bytes[count:], 0)
        magic, json_size, array_size = _PREFIX.unpack_from(self._bytes)
        if magic != _MAGIC:
            raise Malformed(f"a malformed message: it starts with {magic!r}, not {_MAGIC!r}")
        middle = _PREFIX.size + json_size
        if (end := middle + array_size) > _SMALL_BYTES:
            return self._receive_large(count, json_size, array_size)
        while count < end:
            count += self._read_into(self._bytes[count:], 0)
        text, data = self._bytes[_PREFIX.size : middle].tobytes(), self._array[middle:end].copy()
        self._ahead = count - end
        if self._ahead:
            self._bytes[: self._ahead] = self._bytes[end:count]
        return Message(text, [data], array_size)

    def _poll(self) -> int:
        """It is tried ever more rarely while the other side is slow, or has no core of its own."""
        if self._rest_left:
            self._rest_left -= 1
            return 0
        deadline = time.perf_counter() + _POLL_SECONDS
        while time.perf_counter() < deadline:
            try:
                count = self._read_into(self._bytes, socket.MSG_DONTWAIT)
            except BlockingIOError:
                continue
            self._rest -= self._rest > 0
            return count
        self._rest = self._rest_left = min(2 * self._rest + 8, _LONGEST_REST)
        return 0

    def _receive_large(self, count: int, json_size: int, array_size: int) -> Message:
        if self._is_wary and (json_size > MAX_JSON_BYTES or array_size > MAX_ARRAY_BYTES):
            raise Malformed(
                f"an oversized message, of {json_size} bytes of JSON and {array_size} of arrays; "
                f"the limits are {MAX_JSON_BYTES} and {MAX_ARRAY_BYTES}"
            )
        early, self._ahead = self._bytes[_PREFIX.size : count], 0
        text = self._completed(early[:json_size], json_size).tobytes()
        return Message(text, [self._completed(early[json_size:], array_size)], array_size)

    def _completed(self, early: memoryview, size: int) -> Array:
        result, done = np.empty(size, np.uint8), len(early)
        result.data[:done] = early
        while done < size:
            done += self._read_into(result.data[done:], socket.MSG_WAITALL)
        return result

    def _read_into(self, room: memoryview, flags: int) -> int:
        if count := self._connection.recv_into(room, 0, flags):
            return count
        raise ConnectionError("the other side has closed the connection")
