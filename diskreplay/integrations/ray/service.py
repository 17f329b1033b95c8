"""What runs in the Ray actor that holds a served buffer."""

import threading
import time
import warnings
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import numpy as np
import ray

from diskreplay.buffer import Buffer
from diskreplay.buffer import open as open_store
from diskreplay.errors import Error
from diskreplay.integrations.ray.restarts import reopened
from diskreplay.server.desk import Desk
from diskreplay.server.session import Session, Sessions
from diskreplay.server.wire import Message
from diskreplay.view import store_of

# Ray does not say when a caller dies, so a client that is silent for this long is taken to have.
SILENCE_SECONDS = 10.0


class Service:
    """Ray starts it again when it dies. Its methods run on many threads."""

    _buffer: Buffer

    def __init__(self, url: str, options: Mapping[str, Any]) -> None:
        self._failure: Error | None = None
        self._heard: dict[str, tuple[Session | Desk, float]] = {}  # By connection.
        try:
            self._buffer = _opened(url, dict(options))
        except Error as error:
            self._failure = error  # Ray would hide its type.
            return
        self._sessions = Sessions(store_of(self._buffer), self._buffer)
        threading.Thread(target=self._end_silent, name="diskreplay-serve", daemon=True).start()

    def manage(self, name: str, arguments: tuple[Any, ...], options: dict[str, Any]) -> Any:
        """What only a store's owner does, and so the protocol has no message for."""
        if self._failure:
            raise self._failure
        if name == "close":
            self._sessions.close()
            self._sessions.desks.close()
        member = getattr(self._buffer, name)
        return member(*arguments, **options) if callable(member) else member

    def exchange(self, connection: str, message: Message, is_first: bool) -> Message:
        if self._failure:
            raise self._failure
        if is_first:
            session = self._sessions.begin(message)
            self._heard[connection] = session, time.monotonic()
            return joined(session.greeting())
        if (heard := self._heard.pop(connection, None)) is None:
            raise ConnectionError("the buffer's actor has been started again, or has hung up")
        try:
            return joined(heard[0].handle(message))
        finally:
            self._heard[connection] = heard[0], time.monotonic()

    def _end_silent(self) -> None:
        while not self._sessions.is_closed:
            time.sleep(SILENCE_SECONDS / 10)
            for connection, (_, when) in self._heard.copy().items():
                if time.monotonic() - when > SILENCE_SECONDS:
                    with suppress(KeyError):
                        self._heard.pop(connection)[0].end()


def joined(message: Message) -> Message:
    """With its arrays in one part, as a socket would deliver it."""
    parts = [np.frombuffer(part, np.uint8) for part in message.parts]
    return message._replace(parts=[np.concatenate([np.zeros(0, np.uint8), *parts])])


def _opened(url: str, options: dict[str, Any]) -> Buffer:
    with warnings.catch_warnings(action="ignore"):  # Ray warns of its own use of an old call.
        is_restart = ray.get_runtime_context().was_current_actor_reconstructed
    if not is_restart:
        return open_store(url, **options)
    # A restart goes on from the last commit. It must neither rewind again, nor refuse the store.
    options |= {"mode": "a", "checkpoint": None}
    return reopened(lambda: open_store(url, **options))
