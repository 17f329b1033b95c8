"""Telling a slow upload from a stalled one, for every library that sends through aiohttp.

aiohttp's read time-out starts once a request has been handed to the socket. But the buffers below
hold megabytes, so it runs out while a slow link is still sending them, and it never starts if a
larger request gets stuck. So we start it afresh whenever a connection's backlog has moved.
"""

import asyncio
import fcntl
import socket
import sys
import termios
from contextlib import suppress
from typing import Any

_LOOK_SECONDS = 0.2
_SO_NWRITE = 0x1024  # On macOS.


class WatchfulLoop(asyncio.SelectorEventLoop):
    """The libraries do not show us their connections, but they all get them from the loop."""

    async def create_connection(self, *args: Any, **kwargs: Any) -> Any:
        transport, protocol = await super().create_connection(*args, **kwargs)
        self._watch(transport, protocol)
        return transport, protocol

    async def start_tls(self, transport: Any, protocol: Any, *args: Any, **kwargs: Any) -> Any:
        """This is how a connection through a proxy is made."""
        secure = await super().start_tls(transport, protocol, *args, **kwargs)
        self._watch(secure, protocol)
        return secure

    def _watch(self, transport: Any, protocol: Any, before: int = 0) -> None:
        if hasattr(protocol, "start_timeout") and protocol.is_connected():
            backlog = transport.get_write_buffer_size() + _unacknowledged(transport)
            if backlog not in (0, before):
                protocol.start_timeout()
            self.call_later(_LOOK_SECONDS, self._watch, transport, protocol, backlog)


def _unacknowledged(transport: asyncio.Transport) -> int:
    """The bytes that the system has taken from us, and the other end has not yet received."""
    if connection := transport.get_extra_info("socket"):
        with suppress(OSError, ValueError):  # It has just been closed.
            if sys.platform == "darwin":
                return connection.getsockopt(socket.SOL_SOCKET, _SO_NWRITE)
            return int.from_bytes(
                fcntl.ioctl(connection, termios.TIOCOUTQ, bytes(4)), sys.byteorder
            )
    return 0
