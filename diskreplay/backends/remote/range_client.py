"""Range requests over kept-alive connections, each received straight into its place in memory.

A batch is hundreds of these, so their cost is the cost of sampling. Botocore spends about 1 ms on
one and aiohttp 0.2 ms, libcurl takes the GIL for every 16 kB, and obstore hangs in a forked child,
which a loader's worker usually is. This understands only the reply that serves a range as asked.
Anything else is `Declined`, and is left to a full client.
"""

import asyncio
import errno
import re
import resource
import ssl
from collections.abc import Mapping
from email.parser import HeaderParser
from typing import NamedTuple, cast
from urllib.parse import urlsplit

from diskreplay.backends.remote.driver import Failure, Piece, asked_wait, timed_out

MOST_CONNECTIONS = 256

_HEAD_BYTES = 2**14
_IDLE_SECONDS = 10  # Servers close an idle connection after about 20.
_NEXT_ADDRESS_SECONDS = 0.25  # As RFC 8305 advises.
_STATUS = re.compile(rb"HTTP/1\.[01] (\d{3})")
_LENGTH = re.compile(rb"\r\ncontent-length: *(\d+)\r", re.I)
_RANGE = re.compile(rb"\r\ncontent-range: *bytes (\d+)-\d+/(\d+)\r", re.I)
_TAG = re.compile(rb"\r\netag: *([^\r]*)", re.I)
_LAST = re.compile(rb"^HTTP/1\.0|\r\nconnection: *close", re.I)


class Declined(Exception):
    """The reply was not the range. `status` is 0 if there was no secure connection or no HTTP."""

    def __init__(self, status: int, wait: float = 0) -> None:
        self.status, self.wait = status, wait


class Template(NamedTuple):
    """A GET request that lacks only its range."""

    origin: tuple[str, int, bool]
    head: bytes

    @classmethod
    def of(cls, url: str, headers: Mapping[str, str]) -> "Template":
        parts = urlsplit(url)
        is_secure, host = parts.scheme == "https", parts.netloc.rpartition("@")[2]
        usual_port = 443 if is_secure else 80
        lines = [f"GET {parts.path}{parts.query and '?'}{parts.query} HTTP/1.1"]
        named = {"Host": host.removesuffix(f":{usual_port}"), **headers}
        lines += [f"{name}: {value}" for name, value in named.items()]
        origin = parts.hostname or "", parts.port or usual_port, is_secure
        return cls(origin, "\r\n".join([*lines, ""]).encode())


class _Connection(asyncio.BufferedProtocol):
    def __init__(self, patience: float | None) -> None:
        self.is_open = self.has_heard = False
        self._loop = asyncio.get_running_loop()
        self._patience = patience
        self._head = bytearray(_HEAD_BYTES)
        self._reply: asyncio.Future[Piece] | None = None
        self._piece: Piece | None = None
        self._target = memoryview(b"")
        self._start = self._filled = 0
        self._is_last = False
        self._heard_at = self._loop.time()

    async def get(self, head: bytes, start: int, target: memoryview) -> Piece:
        self._start, self._target, self._filled, self._piece = start, target, 0, None
        self.has_heard, self._heard_at = False, self._loop.time()
        self._reply = self._loop.create_future()
        self._transport.write(
            b"%sRange: bytes=%d-%d\r\n\r\n" % (head, start, start + len(target) - 1)
        )
        try:
            return await self._reply
        except BaseException:
            self.close()
            raise
        finally:
            self._reply, self._piece, self._target = None, None, memoryview(b"")

    def close(self) -> None:
        self.is_open = False
        self._transport.abort()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport, self.is_open = cast(asyncio.Transport, transport), True
        self._watch()

    def connection_lost(self, error: Exception | None) -> None:
        self._timer.cancel()
        self._fail(Failure(f"the connection broke ({error or 'closed early'})", transient=True))

    def get_buffer(self, hint: int) -> memoryview:
        if self._reply is None or self._reply.done():
            return memoryview(self._head)
        return (self._target if self._piece else memoryview(self._head))[self._filled :]

    def buffer_updated(self, count: int) -> None:
        if self._reply is None or self._reply.done():  # Nothing was asked.
            self.close()
            return
        self.has_heard, self._heard_at = True, self._loop.time()
        self._filled += count
        if self._piece is None:
            self._read_head()
        if self._piece and self._filled == len(self._target):
            self._reply.set_result(self._piece)
            if self._is_last:
                self.close()

    def _read_head(self) -> None:
        end = self._head.find(b"\r\n\r\n", 0, self._filled) + 4
        if end < 4:
            if self._filled == _HEAD_BYTES:
                self._fail(Declined(0))
            return
        head, body = bytes(self._head[:end]), memoryview(self._head)[end : self._filled]
        status = int(found[1]) if (found := _STATUS.match(head)) else 0
        length = int(found[1]) if (found := _LENGTH.search(head)) else -1
        start, size = (0, length) if status == 200 else (-1, 0)
        if status == 206 and (found := _RANGE.search(head)):
            start, size = int(found[1]), int(found[2])
        if start != self._start or not len(body) <= length == min(len(self._target), size - start):
            headers = HeaderParser().parsestr(head.decode("latin-1").partition("\r\n")[2])
            self._fail(Declined(status, asked_wait(dict(headers.items()))))
            return
        self._target, self._filled = self._target[:length], len(body)
        self._target[: len(body)] = body
        self._is_last, tag = _LAST.search(head) is not None, _TAG.search(head)
        self._piece = Piece(self._target, size, tag[1].decode("latin-1") if tag else "")

    def _watch(self) -> None:
        """One timer serves all requests, which is cheaper than one for each."""
        silence = self._loop.time() - self._heard_at
        if self._reply is None and silence >= _IDLE_SECONDS:
            self.close()
        elif self._reply and self._patience and silence >= self._patience:
            self._fail(timed_out())
        else:
            wait = min(self._patience or _IDLE_SECONDS, _IDLE_SECONDS) / 4
            self._timer = self._loop.call_later(wait, self._watch)

    def _fail(self, error: Exception) -> None:
        self.close()
        if self._reply and not self._reply.done():
            self._reply.set_exception(error)


class RangeClient:
    """Lives on the process's loop. A time-out of None waits for ever."""

    def __init__(self, connect_timeout: float | None, read_timeout: float | None) -> None:
        self._connect_timeout, self._read_timeout = connect_timeout, read_timeout
        self._idle: dict[tuple[str, int, bool], list[_Connection]] = {}
        descriptors, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
        share = MOST_CONNECTIONS if descriptors == resource.RLIM_INFINITY else descriptors // 4
        self._turns = asyncio.Semaphore(max(min(MOST_CONNECTIONS, share), 1))

    async def get(
        self, template: Template, tls: ssl.SSLContext | None, start: int, target: memoryview
    ) -> Piece:
        """Fill `target`, or as much of it as the object has. May raise `Failure` or `Declined`."""
        idle = self._idle.setdefault(template.origin, [])
        async with self._turns:
            while idle:
                if (connection := idle.pop()).is_open:
                    try:
                        return await self._ask(connection, template, start, target)
                    except Failure as failure:  # Unanswered, it may have been closed while idle.
                        if connection.has_heard or failure.code == errno.ETIMEDOUT:
                            raise
                        break
            return await self._ask(await self._connect(template, tls), template, start, target)

    def close(self) -> None:
        for idle in self._idle.values():
            while idle:
                idle.pop().close()

    async def _ask(
        self, connection: _Connection, template: Template, start: int, target: memoryview
    ) -> Piece:
        piece = await connection.get(template.head, start, target)
        self._idle[template.origin].append(connection)
        return piece

    async def _connect(self, template: Template, tls: ssl.SSLContext | None) -> _Connection:
        host, port, is_secure = template.origin
        assert is_secure == (tls is not None)
        try:
            async with asyncio.timeout(self._connect_timeout):
                _, connection = await asyncio.get_running_loop().create_connection(
                    lambda: _Connection(self._read_timeout),
                    host,
                    port,
                    ssl=tls,
                    happy_eyeballs_delay=_NEXT_ADDRESS_SECONDS,
                )
        except TimeoutError:
            raise timed_out() from None
        except ssl.SSLError:
            raise Declined(0) from None
        except OSError as error:
            raise Failure(f"{type(error).__name__}: {error}", transient=True) from None
        return connection
