"""The learner's side of a line, on which a client asks for draws and updates.

Each is the buffer's own call, so it obeys all that the learner's do. The last answer on a line is
kept, and is given again if its question comes again.
"""

import re
import threading
import time
import weakref
from contextlib import suppress
from functools import partial
from typing import Any

from diskreplay.batch import Batch
from diskreplay.delivery import Undelivered, read_ahead
from diskreplay.errors import Error
from diskreplay.sampling.population import Population
from diskreplay.server import questions, sizes
from diskreplay.server.questions import Question
from diskreplay.server.wire import Malformed, Message
from diskreplay.source import Source, order_of, run
from diskreplay.store.store import Store
from diskreplay.store.writing.limiter import Held, draws_for_client

# Of the answers whose lines have been cut, the newest are kept, in case their clients come back.
KEPT_BYTES = 2**28
KEPT_LINES = 2**10

_LINE = re.compile(r"[0-9a-f]{16}/\d{1,20}")
_BUFFER_CALLS = {"sample", "sample_sequences", "sample_groups", "sample_episodes", "get", "ids"}
_BUFFER_CALLS |= {"__len__", "stats", "priorities", "update_priorities", "update"}
_BUFFER_CALLS |= {"delete", "expire"}
_OWN_CALLS = {"plan_batches", "read_ahead", "take", "give_up"}
_NOTHING = questions.answer(None)


class _Last:
    """The last answer on a line. Its lock makes a repeated question wait for the first."""

    def __init__(self) -> None:
        self.lock, self.number, self.answer = threading.Lock(), 0, _NOTHING


# By store, as a client may come back to another server of the same buffer.
_lasts: weakref.WeakKeyDictionary[Store, dict[str, _Last]] = weakref.WeakKeyDictionary()


class Desks:
    """The lines of one store that are connected now."""

    def __init__(self, store: Store, buffer: Source[Any]) -> None:
        self._store = store
        self._buffer: Source[Any] | None = buffer
        self.connected: dict[str, Desk] = {}
        self._lasts, self._lock = _lasts.setdefault(store, {}), threading.Lock()

    def begin(self, line: Any) -> "Desk":
        if not isinstance(line, str) or not _LINE.fullmatch(line):
            raise Malformed(f"a malformed message: {line!r:.60} is not the name of a line")
        with self._lock:
            last = self._lasts.setdefault(line, _Last())
            self.connected[line] = desk = Desk(self, line, last)
        return desk

    def end(self, desk: "Desk") -> None:
        with self._lock:
            if self.connected.get(desk.line) is desk:
                del self.connected[desk.line]
                if last := self._lasts.pop(desk.line, None):
                    self._lasts[desk.line] = last  # It is now the newest.
                self._forget_oldest()

    def forget(self, client: str) -> None:
        """A client that has closed asks nothing again."""
        with self._lock:
            for line in [line for line in list(self._lasts) if line.startswith(client)]:
                self._lasts.pop(line, None)

    def close(self) -> None:
        self._buffer = None

    def require_buffer(self) -> Source[Any]:
        if (buffer := self._buffer) is None or self._store.access.is_closed:
            raise ConnectionError("the learner has stopped serving")
        return buffer

    def _forget_oldest(self) -> None:
        size = 0
        cut = [item for item in list(self._lasts.items()) if item[0] not in self.connected]
        for count, (line, last) in enumerate(reversed(cut)):
            if count >= KEPT_LINES or size >= KEPT_BYTES:
                self._lasts.pop(line, None)
            size += last.answer.size + len(last.answer.text)


class Desk:
    """One connection. `ConnectionError` means that the learner has stopped serving."""

    def __init__(self, desks: Desks, line: str, last: _Last) -> None:
        self.line, self._desks, self._last = line, desks, last
        self._buffer = desks.require_buffer()
        self._sizes = sizes.Gauge(self._buffer)
        # Batches that wait to be taken, by their questions. These change under the store's lock.
        self._ahead: dict[int, Undelivered] = {}
        self._has_given_up = False

    def greeting(self) -> Message:
        return _NOTHING

    def handle(self, message: Message) -> Message:
        question, last = questions.read_question(message), self._last
        if question.name not in _BUFFER_CALLS and question.name not in _OWN_CALLS:
            raise Malformed(f"a malformed message: there is no call {question.name!r:.60}")
        with last.lock:
            if question.number > last.number:
                if (answer := self._answer(question, message.text)) is questions.HELD:
                    return answer
                last.number, last.answer = question.number, answer
            elif question.number < max(last.number, 1):
                raise Malformed("a malformed message: its number is out of order")
            return last.answer

    def end(self) -> None:
        """Its client is gone, or will connect again."""
        with suppress(Error):
            run(self._buffer, self._drop_all)
        self._desks.end(self)

    def _answer(self, question: Question, text: bytes) -> Message:
        try:
            try:
                self._sizes.require_fit(question, text)
                return questions.answer(self._call(question))
            except Held as held:  # The client may die meanwhile, so it must ask again.
                held.wait_once(time.monotonic() - question.waited)
                return questions.HELD
        except Exception as error:
            self._desks.require_buffer()  # If that is the cause, the next learner will answer.
            return questions.failure(error)

    def _call(self, question: Question) -> Any:
        name, _, _, arguments, options = question
        buffer = self._desks.require_buffer()
        draws_for_client.set(True)
        if name in _BUFFER_CALLS:
            return getattr(buffer, name)(*arguments, **options)
        return getattr(self, f"_{name}")(question, *arguments)

    def _plan_batches(self, question: Question, n: Any, prefetch: Any) -> int:
        """How many to read ahead. None, if a client that hangs would keep steps from the rest."""
        self._buffer.batches(n, prefetch=prefetch, **question.options).close()
        return 0 if run(self._buffer, lambda each: each.quota is not None) else int(prefetch)

    def _read_ahead(self, question: Question, n: Any) -> Batch | None:
        """The batch is sent now, unless connectors must see it when it is taken."""
        order = order_of(self._buffer, n, question.options)

        def make(may_postpone: bool, population: Population) -> tuple[Undelivered, bool]:
            if self._has_given_up:
                raise ConnectionAbortedError
            self._ahead[question.number] = ahead = read_ahead(order, may_postpone, population)
            return ahead, bool(population.links)

        ahead, has_connectors = run(self._buffer, partial(make, True))
        if not ahead.decode():
            run(self._buffer, ahead.drop)
            ahead, has_connectors = run(self._buffer, partial(make, False))
        return None if has_connectors else ahead.drawn

    def _take(self, question: Question, line: str, number: int) -> Batch | bool | None:
        """True if the client has the batch already, and None if it must draw another."""

        def deliver(population: Population) -> Batch | bool | None:
            desk = self._desks.connected.get(line)
            ahead = desk._ahead.pop(number, None) if desk else None  # noqa: SLF001
            if ahead is None:
                return None
            batch = ahead.deliver(population)
            return batch if population.links else True

        return run(self._buffer, deliver)

    def _give_up(self, question: Question, line: str) -> None:
        """Ending that line does the same, but perhaps only after the client's next call."""
        if desk := self._desks.connected.get(line):
            run(self._buffer, desk._drop_all)  # noqa: SLF001

    def _drop_all(self, population: Population) -> None:
        self._has_given_up = True
        while self._ahead:
            self._ahead.popitem()[1].drop(population)
