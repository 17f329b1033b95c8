"""The learner's side of a line, on which a client asks for draws and updates.

Each is the buffer's own call, so it obeys all that the learner's do. The last answer on a line is
kept, and is given again if its question comes again.
"""

import re
import threading
import time
import weakref
from contextlib import suppress
from typing import Any

from diskreplay.batch import Batch
from diskreplay.errors import Error
from diskreplay.reading.delivery import Undelivered
from diskreplay.reading.prefetch import Ahead
from diskreplay.reading.source import Source, order_of, run
from diskreplay.sampling.population import Population
from diskreplay.server import questions, sizes
from diskreplay.server.questions import Question
from diskreplay.server.wire import Malformed, Message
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
        self._feed: Ahead | None = None  # On a line that reads ahead for `batches`.
        self._waiting: dict[int, Undelivered] = {}  # Its batches, by their questions' numbers.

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
            self.drop_batches()
        self._desks.end(self)

    def take_batch(self, number: int, population: Population) -> Batch | None:
        ahead = self._waiting.pop(number, None)
        return self._feed.take(ahead, population) if self._feed and ahead else None

    def drop_batches(self) -> None:
        if self._feed:
            run(self._buffer, self._feed.drop_all)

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
        """How many to read ahead: 0 if a client that hangs would keep steps from the rest."""
        self._buffer.batches(n, prefetch=prefetch, **question.options).close()
        return 0 if run(self._buffer, lambda each: each.quota is not None) else int(prefetch)

    def _read_ahead(self, question: Question, n: Any) -> Batch | None:
        """The batch is sent now, unless connectors must see it when it is taken."""
        self._feed = self._feed or Ahead(order_of(self._buffer, n, question.options))
        self._waiting[question.number] = ahead = self._feed.one_by_one()
        return None if run(self._buffer, lambda each: bool(each.links)) else ahead.drawn

    def _take(self, question: Question, line: str, number: int) -> Batch | bool | None:
        """True if the client has the batch already, and None if it must draw another."""

        def deliver(population: Population) -> Batch | bool | None:
            desk = self._desks.connected.get(line)
            batch = desk.take_batch(number, population) if desk else None
            return batch if batch is None or population.links else True

        return run(self._buffer, deliver)

    def _give_up(self, question: Question, *lines: str) -> None:
        """Ending a line does the same, but perhaps only after the client's next call."""
        for desk in filter(None, map(self._desks.connected.get, lines)):
            desk.drop_batches()
