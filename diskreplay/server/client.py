"""`connect`, and the client through which another process adds steps and samples."""

import logging
import os
import weakref
from collections.abc import Callable, Generator
from enum import Enum
from functools import partial
from math import inf, nan
from typing import Any, Self

from diskreplay.base import checks
from diskreplay.base.checks import ArrayLike, Json, Step
from diskreplay.base.urls import absolute_url, shown_url
from diskreplay.batch import Batch
from diskreplay.errors import Error, UsageError
from diskreplay.schema import nesting, rollouts
from diskreplay.schema.schema import common_length
from diskreplay.schema.steps import (
    Given,
    RowOptions,
    checked_autoreset,
    checked_names,
    checked_priorities,
    merged_step,
)
from diskreplay.server.asker import Asker
from diskreplay.server.calls import Call, Rows
from diskreplay.server.outbox import Mark, Outbox
from diskreplay.server.sockets import SocketLink
from diskreplay.server.wire import Link

# How long a client that is left by an exception, or never closed, tries to deliver its steps.
_PARTING_SECONDS = 2.0

_outboxes: weakref.WeakSet[Outbox] = weakref.WeakSet()


def connect(address: str | os.PathLike[str], timeout: float = 60) -> "Client":
    """Connect an actor, or another learner, to a buffer that is served on this machine.

    Args:
        address: the server's `address` or, if that is the default one, the store's path or URL.
        timeout: how many seconds to wait for a learner that is absent, now or in a later call.

    Returns: the connected `Client`.

    Raises: `StorageError` if no learner answers within `timeout`.
    """
    address, timeout = absolute_url(address), checks.number("timeout", timeout)
    dial, dial_line = partial(SocketLink, address), partial(SocketLink, address, timeout)
    return Client(dial, dial_line, shown_url(address), timeout)


class Client:
    """Adds steps to a served buffer, and samples from it. Get one from `connect`.

    Adding calls go to streams of the client's own. They are queued and sent in batches, so they
    return nothing, and they wait while the queue is full. If the learner refuses one, its error,
    such as a `SchemaError`, is raised by a later call, which then does nothing itself.

    The other calls, and `len(client)`, take effect after the client's earlier ones, and give the
    buffer's own results and errors. A call that waits raises `StorageError` once the learner has
    been absent for `timeout` seconds.

    A client is closed at the end of a `with` block. It cannot be pickled or used after a fork, so
    connect in each process.
    """

    def __init__(
        self, dial: Callable[[], Link], dial_line: Callable[[], Link], name: str, timeout: float
    ) -> None:
        self._outbox = outbox = Outbox(dial, name, timeout)
        self._asker = Asker(dial_line, name, timeout, outbox.id, lambda: outbox)
        self._is_copying = False
        _outboxes.add(outbox)
        try:
            _reach(outbox, Mark())
        except BaseException:
            outbox.end("is closed")
            raise
        self._finalizer = weakref.finalize(self, _part, outbox, self._asker)

    def add(
        self,
        step: Step | None = None,
        /,
        *,
        stream: int | str = 0,
        priority: float | None = None,
        **fields: Any,
    ) -> None:
        """Queue one step. It takes the same arguments as `Buffer.add`."""
        if step is not None:
            fields = step if type(step) is dict and not fields else merged_step(step, fields)
        if type(stream) is not int and type(stream) is not str:
            stream = checks.label("a stream", stream)
        if priority is None:
            priority = nan
        elif not (isinstance(priority, float) and 0 <= priority < inf):
            priority = checked_priorities(priority, 1).item()  # type: ignore[union-attr]
        outbox, entry = self._outbox, (stream, priority)
        with outbox.lock:
            rows = outbox.rows
            # Signal handlers run only around calls, so the step is added in lines that make none.
            if rows and len(rows.entries) < rows.room and not (outbox.errors or self._is_copying):
                self._is_copying = True
                try:
                    is_copied = rows.copy(fields)
                finally:
                    self._is_copying = False
                if is_copied and outbox.rows is rows:
                    rows.entries += (entry,)
                    return
            self._wait_for_room()
            outbox.put(Rows(fields, entry, outbox.most_steps))

    def extend(
        self, steps: Step, *, stream: int | str = 0, priority: ArrayLike | None = None
    ) -> None:
        """Queue consecutive steps of one stream. It takes the same arguments as `Buffer.extend`."""
        count, steps = _plain(steps)
        stream, priority = checks.label("a stream", stream), checked_priorities(priority, count)
        self._send("extend", count, steps=steps, stream=stream, priority=priority)

    def add_batch(
        self,
        steps: Step,
        *,
        streams: ArrayLike | None = None,
        mask: ArrayLike | None = None,
        priority: ArrayLike | None = None,
        autoreset: str | Enum | None = None,
        final_obs: Any = None,
    ) -> None:
        """Queue one step from each of N streams. It takes the arguments of `Buffer.add_batch`."""
        count, steps = _plain(steps)
        given = RowOptions(streams, mask, priority, autoreset, final_obs)
        self._send_rows(steps, count, count, given)

    def add_rollout(
        self,
        steps: Step,
        *,
        streams: ArrayLike | None = None,
        mask: ArrayLike | None = None,
        priority: ArrayLike | None = None,
        autoreset: str | Enum | None = None,
        final_obs: Any = None,
    ) -> None:
        """Queue `[time, stream, ...]` arrays. It takes the arguments of `Buffer.add_rollout`."""
        given = RowOptions(streams, mask, priority, autoreset, final_obs)
        steps, given, (length, width) = rollouts.flatten(steps, given)
        self._send_rows(_nested(steps), length * width, width, given)

    def add_episode(self, steps: Step, *, stream: int | str = 0, metadata: Json = None) -> None:
        """Queue one whole episode. It takes the same arguments as `Buffer.add_episode`."""
        count = common_length(Given.episode(steps).columns)
        stream, metadata = checks.label("a stream", stream), checks.json_value("metadata", metadata)
        steps = _nested(Given.many(steps))
        self._send("add_episode", count, steps=steps, stream=stream, metadata=metadata)

    def end_episode(self, stream: int | str = 0, *, metadata: Json = None) -> None:
        """Have the learner cut the stream's open episode, as `Buffer.end_episode` does."""
        stream, metadata = checks.label("a stream", stream), checks.json_value("metadata", metadata)
        self._send("end_episode", 0, stream=stream, metadata=metadata)

    def discard_episode(self, stream: int | str = 0) -> None:
        """Have the learner remove the stream's open episode, as `Buffer.discard_episode` does."""
        self._send("discard_episode", 0, stream=checks.label("a stream", stream))

    def sample(self, n: int, **options: Any) -> Batch:
        """Sample `n` steps. It takes the same arguments as `Buffer.sample`."""
        return self._asker.ask("sample", (n,), options)

    def sample_sequences(self, n: int, length: int, **options: Any) -> Batch:
        """Sample `n` sequences. It takes the same arguments as `Buffer.sample_sequences`."""
        return self._asker.ask("sample_sequences", (n, length), options)

    def sample_groups(self, n: int, by: str, **options: Any) -> Batch:
        """Sample `n` groups. It takes the same arguments as `Buffer.sample_groups`."""
        return self._asker.ask("sample_groups", (n, by), options)

    def get(self, ids: ArrayLike, **options: Any) -> Batch:
        """Read steps by id. It takes the same arguments as `Buffer.get`."""
        return self._asker.ask("get", (ids,), options)

    def batches(self, n: int, *, prefetch: int = 2, **options: Any) -> Generator[Batch, None, None]:
        """Sample batches without end, as `Buffer.batches` does. Each counts when you take it.

        Under `max_uses` nothing is read ahead, so a client that hangs keeps no step from others.

        Returns: a generator of `Batch`es.
        """
        return self._asker.batches(n, prefetch, options, self)

    def update_priorities(self, ids: ArrayLike, values: ArrayLike) -> int:
        """Set the priorities of some steps, as `Buffer.update_priorities` does."""
        return self._asker.ask("update_priorities", (ids, values), {})

    def update(self, ids: ArrayLike, **fields: ArrayLike) -> int:
        """Set mutable fields of some steps, as `Buffer.update` does."""
        return self._asker.ask("update", (ids,), fields)

    def stats(self) -> dict[str, Any]:
        """Report the served buffer's counts and sizes, as `Buffer.stats` does."""
        return self._asker.ask("stats", (), {})

    def __len__(self) -> int:
        return self._asker.ask("__len__", (), {})

    def __bool__(self) -> bool:
        """`if client:` asks whether there is one, and not whether the buffer has steps."""
        return True

    def flush(self) -> None:
        """Wait until the learner has committed every step that this client has added.

        Raises: the learner's error for an earlier call, if it refused one; `StorageError` if the
        learner cannot commit, or is absent for `timeout` seconds.
        """
        _reach(self._outbox, Mark(commit=True))

    def close(self) -> None:
        """Flush, cut this client's open episodes, and disconnect. Closing again does nothing.

        Raises: the errors of `flush`. The client is closed all the same.
        """
        if self._finalizer.detach():
            self._asker.close()
            _leave(self._outbox, None)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error: object, *details: object) -> None:
        if error is None:
            self.close()
        else:
            self._finalizer()

    def __reduce__(self) -> tuple[Any, ...]:
        raise UsageError("a client cannot be copied; pass the address, and connect in each process")

    def _wait_for_room(self) -> None:
        self._outbox.wait_for(lambda: self._outbox.has_room() and not self._outbox.ended)

    def _send_rows(self, steps: Any, count: int, width: int, options: RowOptions) -> None:
        streams, mode = checked_names(options.streams, width), checked_autoreset(options.autoreset)
        options = options._replace(streams=list(streams), autoreset=mode)
        self._send("add_batch", count, steps=steps, **options._asdict())

    def _send(self, name: str, count: int, /, **arguments: Any) -> None:
        call = Call.of(name, count, arguments)
        with self._outbox.lock:
            self._wait_for_room()
            self._outbox.put(call)


def outbox_of(client: Client) -> Outbox:
    return client._outbox  # noqa: SLF001


def _reach(outbox: Outbox, mark: Mark) -> None:
    with outbox.lock:
        outbox.require_open()
        outbox.put(mark)
        outbox.wait_for(lambda: mark.is_reached)


def _leave(outbox: Outbox, patience: float | None) -> None:
    """A refusal of one call does not stop the rest from being delivered. It is raised after."""
    mark, refusals = Mark(leave=True), []
    try:
        with outbox.lock:
            is_open = not outbox.ended
            outbox.put(Mark(commit=True))  # Once forgotten, we must have nothing left to resend.
            outbox.put(mark)
            while outbox.errors or (is_open and not mark.is_reached):
                try:
                    outbox.wait_for(lambda: mark.is_reached or not is_open, patience)
                except Error as error:
                    is_stuck = isinstance(error, OSError) or error is outbox.setback
                    if is_stuck or (outbox.ended and not mark.is_reached):
                        raise
                    refusals.append(error)
    finally:
        outbox.end("is closed")
    if refusals:
        raise refusals[0]


def _part(outbox: Outbox, asker: Asker) -> None:
    asker.close()
    try:
        _leave(outbox, _PARTING_SECONDS)
    except Error as error:
        if not outbox.has_had_calls:  # A learner that only sampled has nothing to lose.
            return
        logging.getLogger("diskreplay").warning(
            "an actor that was not closed may have lost its steps since its last flush: %s", error
        )


def _nested(given: Given) -> Any:
    """Steps in plain dicts and tuples."""
    return nesting.nest(nesting.outline_of(given.nested), given.columns)


def _plain(steps: Any) -> tuple[int, Any]:
    given = Given.many(steps)
    return common_length(given.columns), _nested(given)


def _disown_in_child() -> None:
    for outbox in list(_outboxes):
        outbox.disown()


os.register_at_fork(after_in_child=_disown_in_child)
