"""A client's connection for the calls that have results, with one question at a time."""

import time
from collections.abc import Callable
from typing import Any

import numpy as np

from diskreplay.batch import Batch, map_leaves
from diskreplay.errors import Error, UsageError
from diskreplay.server import questions
from diskreplay.server.failures import unreachable
from diskreplay.server.outbox import Outbox
from diskreplay.server.questions import HELD, STAMP
from diskreplay.server.wire import Link, Message

_RETRY_SECONDS = 0.05
_SHARED_BYTES = 2**18


class Line:
    """Its name and its numbers outlast a connection, so the learner knows a repeated question."""

    def __init__(
        self,
        name: str,
        dial: Callable[[], Link],
        learner: str,
        timeout: float,
        outbox: Callable[[], Outbox | None],
    ) -> None:
        self.name, self.number, self._outbox = name, 0, outbox
        self._dial, self._learner, self._timeout = dial, learner, timeout
        self._link: Link | None = None
        self._is_ended = self._is_busy = False

    def ask(self, question: Message) -> Any:
        self.number += 1
        started, waited = time.monotonic(), 0.0
        while True:
            question.parts[0] = STAMP.pack(self.number, waited)
            reply = self._exchange(question)
            if (result := questions.read_answer(reply)) is not HELD:
                return result if reply.size < _SHARED_BYTES else _detached(result)
            waited = time.monotonic() - started

    def interrupt(self) -> None:
        self._is_ended = True
        if link := self._link:
            link.interrupt()

    def close(self) -> None:
        """A thread that is waiting on the line closes the connection itself."""
        self.interrupt()
        if not self._is_busy:
            self._hang_up()

    def _exchange(self, question: Message) -> Message:
        deadline = None
        while True:
            self._is_busy, reply = True, None
            try:
                if self._is_ended:
                    raise UsageError(f"the connection to {self._learner} is closed")
                reply = (self._link or self._connect()).exchange(question)
                return reply
            except OSError as error:
                is_silent = isinstance(error, BlockingIOError) and self._link is not None
                if isinstance(error, Error):
                    raise
                if is_silent or (deadline and time.monotonic() > deadline):
                    cause = None if is_silent else error
                    raise unreachable(self._learner, self._timeout, cause) from None
            finally:
                self._is_busy = False
                if reply is None or self._is_ended:  # After Ctrl-C, a stale reply would follow.
                    self._hang_up()
            if deadline:
                time.sleep(_RETRY_SECONDS)
            deadline = deadline or time.monotonic() + self._timeout

    def _connect(self) -> Link:
        self._link = link = self._dial()
        questions.read_answer(link.exchange(Message.of({"line": self.name})))
        if outbox := self._outbox():
            outbox.catch_up()
        return link

    def _hang_up(self) -> None:
        link, self._link = self._link, None
        if link:
            link.close()


def _detached(result: Any) -> Any:
    """Whoever keeps the ids or the rewards of a large batch should not keep its pictures too."""

    def detach(value: Any) -> Any:
        is_small = isinstance(value, np.ndarray) and value.nbytes < _SHARED_BYTES
        return value.copy() if is_small else value

    for batch in result if type(result) is list else [result]:
        if isinstance(batch, Batch):
            vars(batch).update(map_leaves(detach, vars(batch)))
    return result
