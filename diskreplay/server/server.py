"""Serving a buffer on a Unix socket, with a thread for each connection."""

import logging
import os
import selectors
import socket
import threading
import time
from contextlib import suppress
from functools import partial
from typing import Any, Self

from diskreplay.reading.source import Source
from diskreplay.server import sockets, wire
from diskreplay.server.desk import Desk
from diskreplay.server.session import Sessions
from diskreplay.server.wire import Malformed, Message
from diskreplay.store.store import Store

_POLL_SECONDS = 0.2

_logger = logging.getLogger("diskreplay")


class Server:
    """Makes its clients' calls on a buffer, in the background. Get one from `Buffer.serve`.

    It is closed at the end of a `with` block, and when its buffer is closed.
    """

    def __init__(self, store: Store, address: Any, buffer: Source[Any]) -> None:
        store.require_writer()
        if address is None:
            self._address = sockets.default_address(store.backend.url)
        else:
            self._address = sockets.checked_address(address)
        self._listener = sockets.listen(self._address)
        self._sessions, self._process = Sessions(store, buffer), os.getpid()
        self._connections: set[socket.socket] = set()
        store.servers.append(self)
        threading.Thread(target=self._accept, name="diskreplay-serve", daemon=True).start()

    @property
    def address(self) -> str:
        """The path of the socket, which actors pass to `connect`."""
        return self._address

    def close(self) -> None:
        """Stop serving. Closing again does nothing.

        Actors keep their steps, and wait for a new server until their `timeout`.
        """
        if self._process != os.getpid():
            return
        with self._sessions.store.lock:
            if self._sessions.is_closed:
                return
            self._sessions.close()
            self._sessions.store.servers.remove(self)
        self._sessions.desks.close()
        with suppress(OSError):
            os.unlink(self._address)
        for each in [self._listener, *self._connections.copy()]:
            sockets.hang_up(each)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def _accept(self) -> None:
        with self._listener, selectors.PollSelector() as selector:
            selector.register(self._listener, selectors.EVENT_READ)
            while not self._sessions.is_closed:
                try:
                    if selector.select(_POLL_SECONDS):
                        serve = partial(self._serve, sockets.accept(self._listener))
                        threading.Thread(target=serve, name="diskreplay-serve", daemon=True).start()
                except (OSError, RuntimeError) as error:  # No descriptor or thread is free.
                    if not (self._sessions.is_closed or isinstance(error, BlockingIOError)):
                        _logger.warning("could not accept an actor at %s: %s", self._address, error)
                        time.sleep(_POLL_SECONDS)

    def _serve(self, connection: socket.socket) -> None:
        receiver, session = wire.Receiver(connection, is_wary=True), None
        self._connections.add(connection)
        try:
            self._sessions.require_open()
            session = self._sessions.begin(receiver.receive())
            receiver.is_eager = isinstance(session, Desk)
            wire.send(connection, session.greeting())
            while True:
                wire.send(connection, session.handle(receiver.receive()))
        except Malformed as error:
            _logger.warning("closed a connection at %s, which sent %s", self._address, error)
            with suppress(OSError):
                wire.send(connection, Message.of({"hung_up": str(error)}))
        except OSError:
            pass  # The client is gone, or we have stopped serving.
        finally:
            self._connections.discard(connection)
            connection.close()
            if session:
                session.end()
