"""Unix sockets that only their owner can open, and that no forked child keeps."""

import hashlib
import math
import os
import socket
import stat
import struct
import weakref
from contextlib import suppress
from typing import Any

from diskreplay.base import forks
from diskreplay.base.urls import absolute_url, shown_url
from diskreplay.errors import LockedError, UsageError, storage_errors
from diskreplay.server import wire

_LONGEST_PATH = 103  # On macOS. Linux allows 4 bytes more.
_BUFFER_BYTES = 2**22

_open: weakref.WeakSet[socket.socket] = weakref.WeakSet()


class SocketLink:
    """A client's connection. With a `timeout` it is for questions, where the caller waits."""

    def __init__(self, address: str, timeout: float | None = None) -> None:
        self._socket = _connect(address)
        self._receiver = wire.Receiver(self._socket, is_wary=False)
        if timeout is not None:
            _limit_waits(self._socket, timeout)
            self._receiver.is_eager = True

    def exchange(self, message: wire.Message) -> wire.Message:
        try:  # noqa: SIM105, as `suppress` would slow each draw.
            wire.send(self._socket, message)
        except BrokenPipeError:
            pass  # A learner that hangs up may first have said why.
        return self._receiver.receive()

    def interrupt(self) -> None:
        hang_up(self._socket)

    def close(self) -> None:
        self._socket.close()


def default_address(url: str) -> str:
    """It depends on no environment variable, so that every process finds the same one."""
    folder = f"/tmp/diskreplay-{os.getuid()}"
    with storage_errors(f"make the folder {folder}"):
        os.makedirs(folder, 0o700, exist_ok=True)
        about = os.lstat(folder)
    if not stat.S_ISDIR(about.st_mode) or about.st_uid != os.getuid() or about.st_mode & 0o077:
        raise UsageError(f"{folder} must be a folder of yours alone; fix that, or give an address")
    name = os.fsencode(shown_url(url) if "://" in url else os.path.realpath(url))
    return f"{folder}/{hashlib.sha256(name).hexdigest()[:24]}.sock"


def checked_address(address: Any) -> str:
    path = absolute_url(address)
    if "://" in path:
        raise UsageError(
            f"the address is the path of a Unix socket, not {shown_url(path)}; across machines, "
            "use diskreplay.integrations.ray.serve"
        )
    if len(os.fsencode(path)) > _LONGEST_PATH:
        raise UsageError(f"a socket's path has at most {_LONGEST_PATH} bytes, and {path} has more")
    return path


def listen(path: str) -> socket.socket:
    """Takes the place of a socket that a killed learner has left."""
    with storage_errors(f"listen at {path}"):
        if os.path.lexists(path):
            if not _is_socket(path):
                raise UsageError(f"{path} exists, and is not a socket")
            with suppress(ConnectionRefusedError), _connect(path):
                raise LockedError(f"another server is listening at {path}")
            os.unlink(path)
        listener = _new_socket()
        try:
            listener.bind(path)
            os.chmod(path, 0o600)  # No one can connect before `listen`.
            listener.listen(socket.SOMAXCONN)
            listener.setblocking(False)
        except BaseException:
            listener.close()
            raise
    return listener


def accept(listener: socket.socket) -> socket.socket:
    with forks.barred:
        _open.add(connection := listener.accept()[0])
    connection.setblocking(True)
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, _BUFFER_BYTES)
    return connection


def _connect(address: str) -> socket.socket:
    """`address` is a socket's path, or that of a store with the default address."""
    connection = _new_socket()
    try:
        connection.setblocking(False)  # A full backlog must not hold us past our time-out.
        connection.connect(address if _is_socket(address) else default_address(address))
        connection.setblocking(True)
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, _BUFFER_BYTES)
    except BaseException:
        connection.close()
        raise
    return connection


def _limit_waits(connection: socket.socket, seconds: float) -> None:
    """A longer wait raises `BlockingIOError`. Python's own time-out would cost a system call."""
    interval = struct.pack("ll", min(math.ceil(seconds), 2**31 - 1) or 1, 0)
    for option in (socket.SO_RCVTIMEO, socket.SO_SNDTIMEO):
        connection.setsockopt(socket.SOL_SOCKET, option, interval)


def hang_up(connection: socket.socket) -> None:
    """Wake whichever thread waits on a socket. That thread closes it."""
    with suppress(OSError):
        connection.shutdown(socket.SHUT_RDWR)


def _new_socket() -> socket.socket:
    with forks.barred:
        _open.add(made := socket.socket(socket.AF_UNIX, socket.SOCK_STREAM))
    return made


def _is_socket(path: str) -> bool:
    try:
        return stat.S_ISSOCK(os.stat(path).st_mode)
    except OSError:
        return False


def _close_in_child() -> None:
    """A child that kept a socket open would hide its parent's death from the other side."""
    for inherited in list(_open):
        inherited.close()


os.register_at_fork(after_in_child=_close_in_child)
