"""The client's side of the calls that have results.

The caller's thread does the talking. Each takes a `Line` that is idle, so none waits for another.
"""

import itertools
import weakref
from collections.abc import Callable, Generator, Mapping
from contextlib import closing
from typing import Any

import numpy as np

from diskreplay.base import checks
from diskreplay.batch import Batch
from diskreplay.server import questions
from diskreplay.server.line import Line
from diskreplay.server.outbox import Outbox
from diskreplay.server.wire import Link


class Asker:
    """One client's lines.

    Args:
        client: its id, which the names of its lines start with.
        outbox: gives the client's queue of adds, if it has one. Those take effect first.
    """

    def __init__(
        self,
        dial: Callable[[], Link],
        name: str,
        timeout: float,
        client: str,
        outbox: Callable[[], Outbox | None],
    ) -> None:
        self._dial, self._name, self._timeout, self._outbox = dial, name, timeout, outbox
        self._names = map(f"{client}/{{}}".format, itertools.count())
        self._lines: weakref.WeakSet[Line] = weakref.WeakSet()
        self._idle: list[Line] = []
        self._given_up: list[str] = []  # Lines whose batches will never be taken.
        self._is_closed = False

    def ask(self, name: str, arguments: tuple[Any, ...], options: Mapping[str, Any]) -> Any:
        """Make a call of the buffer's, and wait for its result."""
        question = questions.question(name, arguments, options)
        if outbox := self._outbox():
            outbox.settle()
        try:
            line = self._idle.pop()
        except IndexError:
            line = self._new_line()
        try:
            if self._given_up:
                given_up, self._given_up = self._given_up, []
                line.ask(questions.question("give_up", tuple(reversed(given_up)), {}))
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
        from diskreplay.reading.prefetch import drawn_ahead  # An actor need not load it.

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

    def _new_line(self) -> Line:
        line = Line(next(self._names), self._dial, self._name, self._timeout, self._outbox)
        self._lines.add(line)
        if self._is_closed:
            line.close()
        return line
