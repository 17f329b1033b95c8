"""The client's side of the calls that have results.

They go over *lines*: connections of their own, with one question at a time. The caller's thread
does the talking, and each thread takes a line that is idle, so none waits for another.
"""

import itertools
import time
import weakref
from collections.abc import Callable, Generator, Mapping
from contextlib import closing
from typing import Any

import numpy as np

from diskreplay import checks
from diskreplay.batch import Batch, map_leaves
from diskreplay.errors import Error, StorageError, UsageError
from diskreplay.server import questions
from diskreplay.server.questions import HELD, STAMP
from diskreplay.server.wire import Link, Message

_RETRY_SECONDS = 0.05
_SHARED_BYTES = 2**18


class Asker:
    """One client's lines.

    Args:
        client: its id, which the names of its lines start with.
        settle: waits until the client's earlier calls have taken effect.
    """

    def __init__(
        self,
        dial: Callable[[], Link],
        name: str,
        timeout: float,
        client: str,
        settle: Callable[[], None],
    ) -> None:
        self._dial, self._name, self._timeout, self._settle = dial, name, timeout, settle
        self._names = map(f"{client}/{{}}".format, itertools.count())
        self._lines: weakref.WeakSet[_Line] = weakref.WeakSet()
        self._idle: list[_Line] = []
        self._given_up: list[str] = []  # Lines whose batches will never be taken.
        self._is_closed = False

    def ask(self, name: str, arguments: tuple[Any, ...], options: Mapping[str, Any]) -> Any:
        """Make a call of the buffer's, and wait for its result."""
        question = questions.question(name, arguments, options)
        self._settle()
        try:
            line = self._idle.pop()
        except IndexError:
            line = self._new_line()
        try:
            while self._given_up:
                line.ask(questions.question("give_up", (self._given_up.pop(),), {}))
            return line.ask(question)
        finally:
            self._idle.append(line)
            if self._is_closed:
                line.close()

    def batches(
        self, n: int, prefetch: int, options: Mapping[str, Any], owner: object
    ) -> Generator[Batch, None, None]:
        """The generator keeps `owner`, which would close us if it were dropped."""
        options = checks.reusable(options)
        depth = self.ask("plan_batches", (n, prefetch), options)
        return self._batches(n, depth, options, owner)

    def close(self) -> None:
        self._is_closed = True
        for line in list(self._lines):
            line.interrupt()
        for line in self._idle:
            line.close()

    def _batches(
        self, n: int, depth: int, options: Mapping[str, Any], owner: object
    ) -> Generator[Batch, None, None]:
        from diskreplay.prefetch import drawn_ahead  # An actor need not load what this does.

        name = "sample_sequences" if "length" in options else "sample"
        while not depth:
            yield self.ask(name, (n,), options)
        line, question = self._new_line(), questions.question("read_ahead", (n,), options)
        try:
            with closing(drawn_ahead(lambda: (line.ask(question), line.number), depth)) as made:
                for batch, number in made:
                    taken = self.ask("take", (line.name, np.int64(number)), {})
                    if taken is None:  # The learner has lost it, in a restart for example.
                        taken = self.ask(name, (n,), options)
                    yield batch if taken is True else taken
        finally:  # The collector may bring us here in the middle of any call, so nothing waits.
            self._given_up.append(line.name)
            line.close()

    def _new_line(self) -> "_Line":
        line = _Line(next(self._names), self._dial, self._name, self._timeout)
        self._lines.add(line)
        if self._is_closed:
            line.close()
        return line


class _Line:
    """Its name and its numbers outlast a connection, so the learner knows a repeated question."""

    def __init__(self, name: str, dial: Callable[[], Link], learner: str, timeout: float) -> None:
        self.name, self.number = name, 0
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
        while not self._is_ended:
            self._is_busy, reply = True, None
            try:
                reply = (self._link or self._connect()).exchange(question)
                return reply
            except OSError as error:
                is_silent = isinstance(error, BlockingIOError) and self._link is not None
                if isinstance(error, Error):
                    raise
                if is_silent or (deadline and time.monotonic() > deadline):
                    raise self._unreachable(None if is_silent else error) from None
            finally:
                self._is_busy = False
                if reply is None or self._is_ended:  # After Ctrl-C, a stale reply would follow.
                    self._hang_up()
            if deadline:
                time.sleep(_RETRY_SECONDS)
            deadline = deadline or time.monotonic() + self._timeout
        raise UsageError(f"the connection to {self._learner} is closed")

    def _connect(self) -> Link:
        self._link = link = self._dial()
        questions.read_answer(link.exchange(Message.of({"line": self.name})))
        return link

    def _hang_up(self) -> None:
        link, self._link = self._link, None
        if link:
            link.close()

    def _unreachable(self, error: OSError | None) -> StorageError:
        cause = (error.strerror or error) if error else "it has not answered"
        return StorageError(
            f"could not reach the learner at {self._learner} within {self._timeout:g} seconds: "
            f"{cause}"
        )


def _detached(result: Any) -> Any:
    """Whoever keeps the ids or the rewards of a large batch should not keep its pictures too."""

    def detach(value: Any) -> Any:
        is_small = isinstance(value, np.ndarray) and value.nbytes < _SHARED_BYTES
        return value.copy() if is_small else value

    for batch in result if type(result) is list else [result]:
        if isinstance(batch, Batch):
            vars(batch).update(map_leaves(detach, vars(batch)))
    return result
