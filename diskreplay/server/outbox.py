"""The client's queue, and the thread that delivers it.

Calls are numbered, and the learner commits the last number that it applied together with the steps.
A call is kept here until a commit holds it. So after a restart the client sends again exactly
those calls that the store lacks.
"""

import secrets
import threading
import time
from collections import deque
from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass

from diskreplay.errors import StorageError, UsageError
from diskreplay.server.calls import MESSAGE_BYTES, Call, Rows
from diskreplay.server.failures import rebuilt, unreachable
from diskreplay.server.wire import Link, Malformed, Message

# The client asks for a commit when it keeps this much for a resend.
KEPT_BYTES = 2**27
HEARTBEAT_SECONDS = 0.5

_GAP_SECONDS = 0.008  # Between messages, so that steps gather.
_RETRY_SECONDS = 0.05
_POLL_SECONDS = 0.1
_MOST_CALLS = 256


@dataclass
class Mark:
    """A place in the queue. It is reached once the calls before it are applied and, with `commit`,
    committed. With `leave`, the learner then ends the client's episodes and forgets it."""

    commit: bool = False
    leave: bool = False
    is_reached: bool = False
    steps = size = 0


class Outbox:
    """Callers hold `lock`. They only append to the queue, so Ctrl-C cannot leave it torn.

    Attributes:
        rows: the last thing in the queue, while more single adds may join it.
        most_steps: how many steps may wait in the queue, as the learner says.
        errors: what the next calls will raise.
        setback: the one among them that cost no call, and lasts until the learner gets on.
        is_held: whether the learner's rate limit is holding our calls back.
    """

    def __init__(self, dial: Callable[[], Link], name: str, timeout: float) -> None:
        self.lock = threading.RLock()
        self.rows: Rows | None = None
        self.errors: deque[Exception] = deque(maxlen=16)
        self.setback: Exception | None = None
        self.most_steps, self.is_held, self.has_had_calls = 1, False, False
        self.ended: str | None = None  # Why no more calls are taken.
        self._dial, self._name, self._timeout = dial, name, timeout
        self.id = secrets.token_hex(8)
        self._changed = threading.Condition(self.lock)
        self._queue: deque[Call | Rows | Mark] = deque()
        self._silent_since: float | None = time.monotonic()
        self._cause: OSError | None = None
        # These are the sending thread's own.
        self._link: Link | None = None
        self._unapplied: deque[Call] = deque()
        self._applied: deque[Call] = deque()
        self._numbered = self._kept_bytes = 0
        self._sent_at = 0.0
        threading.Thread(target=self._run, name="diskreplay-send", daemon=True).start()

    def put(self, item: Call | Rows | Mark) -> None:
        self.rows = None
        self.has_had_calls |= not isinstance(item, Mark)
        self._queue.append(item)
        self.rows = item if isinstance(item, Rows) else None
        self._changed.notify_all()

    def has_room(self) -> bool:
        queue, rows = self._queue, self.rows
        if len(queue) >= _MOST_CALLS or (rows and rows.steps >= rows.room):
            return False
        steps, size = sum(item.steps for item in queue), sum(item.size for item in queue)
        return steps < self.most_steps and size < MESSAGE_BYTES

    def settle(self) -> None:
        """Wait until the learner has applied our calls, unless its rate limit holds them."""
        with self.lock:
            if self.errors:
                raise self.errors.popleft()
            self.require_open()
            if (self._queue or self._unapplied) and not self.is_held:
                self.put(mark := Mark())
                self.wait_for(lambda: mark.is_reached or self.is_held)

    def catch_up(self) -> None:
        """A learner that has just been reached may have restarted, and lost some of our calls."""
        with self.lock:
            if self._applied or self._unapplied:
                self.put(mark := Mark())
                self._changed.wait_for(
                    lambda: mark.is_reached or self.is_held or self.errors or self.ended,
                    self._timeout,
                )

    def wait_for(self, is_done: Callable[[], bool], patience: float | None = None) -> None:
        """Raises the oldest error that has not been raised, also if there is no need to wait."""
        started, is_announced = time.monotonic(), False
        while True:
            if self.errors:
                raise self.errors.popleft()
            if is_done():
                return
            self.require_open()
            now = time.monotonic()
            if now - max(self._silent_since or now, started) > self._timeout:
                self._silent_since = now
                raise unreachable(self._name, self._timeout, self._cause)
            if patience is not None and now - started > patience:
                raise StorageError(f"the learner at {self._name} took over {patience:g} seconds")
            if not is_announced:
                self._changed.notify_all()  # The sender need not wait for more steps.
                is_announced = True
            self._changed.wait(_POLL_SECONDS)

    def require_open(self) -> None:
        if self.ended:
            raise UsageError(f"the connection to {self._name} {self.ended}")

    def end(self, why: str) -> None:
        with self.lock:
            self.ended, self.rows = self.ended or why, None
            self._changed.notify_all()
        if link := self._link:
            link.interrupt()

    def disown(self) -> None:
        """In a forked child, the queue is the parent's to deliver."""
        self.lock = threading.RLock()
        self._changed, self._link = threading.Condition(self.lock), None
        self.errors.clear()
        self.end("belongs to the parent process; connect again in this one")

    def _run(self) -> None:
        try:
            while not self.ended:
                try:
                    with closing(self._dial()) as self._link:
                        self._converse()
                except OSError as error:
                    self._pause(error)
        except Exception as error:
            with self.lock:
                self.errors.append(error)
                self.end(f"has failed: {error}")

    def _pause(self, error: OSError) -> None:
        with self.lock:
            now, self._cause = time.monotonic(), error
            self._silent_since = self._silent_since or now
            if now - self._silent_since > self._timeout and not self.ended:
                self._silent_since = now
                self._note_setback(unreachable(self._name, self._timeout, error))
            self._changed.wait(_RETRY_SECONDS)

    def _converse(self) -> None:
        self._unapplied.extendleft(reversed(self._applied))
        self._applied.clear()
        self._exchange(Message.of({"client": self.id}))
        while not self.ended:
            calls, mark = self._next_calls()
            header = {
                "calls": [{**call.header, "first": call.first} for call in calls],
                "commit": mark.commit or self._kept_bytes > KEPT_BYTES,
                "leave": mark.leave,
            }
            self._sent_at = time.monotonic()
            message = Message.of(header, *(part for call in calls for part in call.parts))
            while not self._exchange(message):  # The learner keeps what it could not apply yet.
                message = Message.of(header | {"calls": []})
            with self.lock:
                if self._queue and self._queue[0] is mark:
                    self._queue.popleft()
                    mark.is_reached = True
                    self._changed.notify_all()
                    if mark.leave:
                        self.ended = self.ended or "is closed"

    def _next_calls(self) -> tuple[list[Call], Mark]:
        """A message's worth of calls, which may be none, and any mark that follows them."""
        with self.lock:
            queue = self._queue
            if not self._unapplied:
                self._changed.wait_for(lambda: queue or self.ended, HEARTBEAT_SECONDS)
                gap = self._sent_at + _GAP_SECONDS - time.monotonic()
                self._changed.wait_for(self._is_urgent, max(gap, 0))
                self.rows = None
                while queue and not isinstance(queue[0], Mark):
                    self._number(queue.popleft())  # type: ignore[arg-type]
                self._changed.notify_all()
            calls: list[Call] = []
            size = 0
            for call in self._unapplied:
                if size >= MESSAGE_BYTES:
                    return calls, Mark()
                calls.append(call)
                size += call.size
            return calls, queue[0] if queue and isinstance(queue[0], Mark) else Mark()

    def _is_urgent(self) -> bool:
        has_mark = bool(self._queue) and isinstance(self._queue[-1], Mark)
        return has_mark or not self._queue or not self.has_room() or bool(self.ended)

    def _number(self, item: Call | Rows) -> None:
        try:
            call = item.as_call() if isinstance(item, Rows) else item
        except UsageError as error:  # One step is too large to send.
            self.errors.append(error)
            return
        call.first = self._numbered + 1
        self._numbered, self._kept_bytes = call.last, self._kept_bytes + call.size
        self._unapplied.append(call)

    def _exchange(self, message: Message) -> bool:
        """True if the learner has done all that it was asked."""
        assert self._link is not None
        if self.ended:
            raise ConnectionAbortedError
        self._silent_since = self._silent_since or time.monotonic()
        report = self._link.exchange(message).header()
        if "hung_up" in report:
            raise Malformed(f"the learner at {self._name} hung up on {report['hung_up']}")
        # The commit after the newest may have been copying the state before these were applied.
        while self._unapplied and self._unapplied[0].last <= report["applied"]:
            self._applied.append(self._unapplied.popleft())
            self._applied[-1].safe_at = report["commit"] + 2
        kept = self._applied
        while kept and (report["committed"] or kept[0].safe_at <= report["commit"]):
            self._kept_bytes -= kept.popleft().size
        with self.lock:
            self._silent_since = self._cause = None
            self.most_steps, self.is_held = report["most_steps"], report["held"]
            if "refusal" in report:
                self.errors.append(rebuilt(*report["refusal"]))
                self._changed.notify_all()
            elif "setback" in report or report["done"]:
                self._note_setback(rebuilt(*report["setback"]) if "setback" in report else None)
            elif self.is_held:
                self._changed.notify_all()
        return report["done"]

    def _note_setback(self, error: Exception | None) -> None:
        """A setback loses nothing, so only the newest is raised, and none once it is over."""
        if self.setback in self.errors:
            self.errors.remove(self.setback)  # type: ignore[arg-type]
        self.setback = error
        if error:
            self.errors.append(error)
            self._changed.notify_all()
