"""The learner's side of the protocol, whatever carries the messages.

A client opens with its id. Each later message has numbered calls, and is answered by a report of
how far they have got. `state.clients` holds the last number applied for each client, and changes
under the same lock as the steps, so a commit has both or neither. A connection that opens with
the name of a line goes to a `Desk` instead.
"""

import logging
import re
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from itertools import islice
from typing import Any

from diskreplay.errors import CorruptionError, Error, LockedError, RateTimeout, StorageError
from diskreplay.reading.source import Source
from diskreplay.server import wire
from diskreplay.server.desk import Desk, Desks
from diskreplay.server.failures import described
from diskreplay.server.received import Received, parse
from diskreplay.server.wire import Malformed, Message
from diskreplay.store.store import Store
from diskreplay.store.writing.writer import Writer

# After a restart, the open episodes of clients that have not come back by then are cut.
GRACE_SECONDS = 5.0
REMEMBERED_CLIENTS = 2**14

_MOST_STEPS = 2048
_REPORT_SECONDS = 0.25
_STREAM = re.compile(r"actor-([0-9a-f]{16})/")

_logger = logging.getLogger("diskreplay")


class _Refused(Exception):
    """A call failed for good, and was passed over. Its argument is what the client will raise."""


class Sessions:
    """The clients of one store that are connected now."""

    def __init__(self, store: Store, buffer: Source[Any]) -> None:
        """`desks` keeps the buffer, as the store would be closed if that were dropped."""
        self.store, self.is_closed = store, False
        self.desks = Desks(store, buffer)
        with store.reading():  # Our threads commit, for actors that flush.
            store.chain.keeps_snapshots = True
            store.chain.take_snapshots(store.chain.links)
        self._connected: dict[str, Session] = {}
        self._grace = threading.Timer(GRACE_SECONDS, self._cut_absent)
        self._grace.name, self._grace.daemon = "diskreplay-serve", True
        self._grace.start()

    def begin(self, hello: Message) -> "Session | Desk":
        header = hello.header()
        if "line" in header:
            return self.desks.begin(header["line"])
        client = header.get("client")
        if not isinstance(client, str) or not _STREAM.fullmatch(f"actor-{client}/"):
            raise Malformed("a malformed message: the first one must have the client's id")
        with self.serving():
            self._connected[client] = session = Session(self, client)
        return session

    def end(self, session: "Session") -> None:
        """Its client is gone. Its number is kept, in case only the connection was lost."""
        with suppress(ConnectionError), self.serving(), self.store.changing() as state:
            if self._connected.get(session.client) is session:
                del self._connected[session.client]
                self.cut(lambda client, stream: client == session.client)
                gone = (client for client in state.clients if client not in self._connected)
                for client in list(islice(gone, max(len(state.clients) - REMEMBERED_CLIENTS, 0))):
                    del state.clients[client]

    def close(self) -> None:
        """No call is applied after this returns. Open episodes stay open, for the next server."""
        self._grace.cancel()
        with self.store.lock:
            self.is_closed = True

    @contextmanager
    def serving(self) -> Iterator[Writer]:
        with self.store.lock:
            self.require_open()
            yield self.store.require_writer()

    def require_open(self) -> None:
        if self.is_closed or self.store.access.is_closed:
            raise ConnectionError("the learner has stopped serving")

    def cut(self, is_chosen: Callable[[str, str], bool]) -> None:
        """Cut open episodes, chosen by their client and their stream."""
        with self.serving() as writer:
            for stream in writer.open_streams():
                owner = isinstance(stream, str) and _STREAM.match(stream)
                if owner and is_chosen(owner[1], str(stream)):
                    try:
                        writer.end_episode(stream, None)
                    except Exception as error:
                        _logger.warning("could not cut the episode of %s: %s", stream, error)

    def _cut_absent(self) -> None:
        with suppress(ConnectionError):
            self.cut(lambda client, stream: client not in self._connected)


class Session:
    """One connection. `ConnectionError` means that the learner has stopped serving."""

    def __init__(self, sessions: Sessions, client: str) -> None:
        self.client, self._sessions, self._store = client, sessions, sessions.store
        self._pending: deque[Received] = deque()
        self._held_since: float | None = None
        self._has_reported_hold = False
        self._retry_at = 0.0
        self._singly_until = 0  # A run of adds was refused, so we look for the one to blame.

    def greeting(self) -> Message:
        return self._report()

    def handle(self, message: Message) -> Message:
        """Do what can be done soon. The client asks again, with no calls, until all is done."""
        header, (data,) = message.header(), message.parts
        with wire.parsing():
            calls = list(parse(header["calls"], data, f"actor-{self.client}/"))
            leave, commit = bool(header["leave"]), bool(header["commit"])
        if calls and self._pending:
            raise Malformed("a malformed message: it has calls, and earlier ones are waiting")
        self._pending += calls
        time.sleep(max(self._retry_at - time.monotonic(), 0))
        try:
            if not self._apply_pending():
                return self._report(done=False)
            if leave:
                self._leave()
            if commit or leave:
                self._store.flush()
            return self._report(committed=commit or leave)
        except _Refused as refusal:
            return self._report(done=False, refusal=described(refusal.args[0]))
        except Error as error:  # A full disk, say. The calls stay, and are tried again.
            self._retry_at = time.monotonic() + _REPORT_SECONDS
            return self._report(done=False, setback=described(error))

    def end(self) -> None:
        self._sessions.end(self)

    def _report(self, done: bool = True, committed: bool = False, **failure: Any) -> Message:
        limiter, self._has_reported_hold = self._store.limiter, self._held_since is not None
        with self._sessions.serving(), self._store.reading() as state:
            report = {
                "applied": state.clients.get(self.client, 0),
                "commit": state.number,
                "done": done,
                "committed": committed,
                "held": self._has_reported_hold,
                "most_steps": min(limiter.queue_steps, _MOST_STEPS) if limiter else _MOST_STEPS,
            }
        return Message.of(report | failure)

    def _apply_pending(self) -> bool:
        limiter, deadline = self._store.limiter, time.monotonic() + _REPORT_SECONDS
        while self._pending:
            if time.monotonic() > deadline:
                return False
            with self._sessions.serving() as writer:
                wait = self._advance(writer, self._pending[0])
            if wait and limiter:
                self._held_since = self._held_since or time.monotonic()
                if not self._has_reported_hold:  # The client's own draws may be waiting for these.
                    return False
                try:
                    limiter.wait_to_add(self._held_since)
                except RateTimeout:
                    self._held_since = None
                    raise
        return True

    def _advance(self, writer: Writer, call: Received) -> bool:
        """Apply as much of a call as the rate limit admits. True if it admits none."""
        limiter = self._store.limiter
        with self._store.reading() as state:
            applied = state.clients.get(self.client, 0)
            if call.last <= applied:
                self._pending.popleft()
                return False
            start = max(applied + 1, call.first)
            count = 1 if start <= self._singly_until else call.last + 1 - start
            if limiter and call.adds_steps and not (count := limiter.admit(state, count)):
                return True
        self._held_since = None
        if start > applied + 1:  # A rewind has dropped steps that the client no longer has.
            self._sessions.cut(lambda client, stream: client == self.client)
        part = slice(start - call.first, start - call.first + count)
        try:
            with self._store.changing() as state:
                call.apply(writer, part)
                state.clients[self.client] = start + count - 1
        except (StorageError, LockedError, CorruptionError):
            raise
        except Exception as error:
            self._pass_over(call, part, error)
        writer.advice.give()
        return False

    def _pass_over(self, call: Received, part: slice, error: Exception) -> None:
        """No episode goes on across steps that were refused."""
        if part.stop - part.start > 1:
            self._singly_until = call.first + part.stop - 1
            return
        with self._sessions.serving(), self._store.changing() as state:
            state.clients[self.client] = call.first + part.start
        if call.adds_steps:
            streams = [call.streams[call.rows[part.start]]] if call.rows else call.streams
            self._sessions.cut(lambda client, stream: stream in streams)
        is_ours = isinstance(error, Error)  # `Client.close` tells refusals by that.
        raise _Refused(error if is_ours else Error(f"{type(error).__name__}: {error}"))

    def _leave(self) -> None:
        self._sessions.desks.forget(self.client)
        self._sessions.cut(lambda client, stream: client == self.client)
        with self._store.changing() as state:
            state.clients.pop(self.client, None)
