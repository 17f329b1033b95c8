"""Holding draws and adds to the ratio that a `RateLimit` asks for.

The *lead* is `samples_per_insert * (added - min_size) - sampled`, by the store's lifetime counts,
plus an offset for the draws that are no longer owed: under another limit, or for steps that left.
Adds wait while it is `slack` or more, and draws while it is `-slack` or less, so never both.
"""

import math
import threading
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar

from diskreplay.batch import Array
from diskreplay.errors import NotEnoughData, RateTimeout
from diskreplay.index.records import ADDED, NO_THRESHOLD, SAMPLED, THRESHOLD
from diskreplay.options import RateLimit
from diskreplay.store.access import Access
from diskreplay.store.state import State
from diskreplay.store.writing.blocks import is_at_limit

# Waiters also look this often, which is how they notice an edit, or that the store has closed.
_POLL_SECONDS = 0.05

# Set in a thread that draws for a client, where `Held` is let through to the caller.
draws_for_client = ContextVar("draws_for_client", default=False)


class _Turns:
    """What one side waits on, until the other has made a call."""

    def __init__(self) -> None:
        self._count, self._changed = 0, threading.Condition()
        self._seen = threading.local()

    def note_wait(self) -> None:
        """Called under the store's lock, so that no later call is missed."""
        self._seen.count = self._count

    def note_call(self) -> None:
        with self._changed:
            self._count += 1
            self._changed.notify_all()

    def wait(self, seconds: float) -> None:
        with self._changed:
            if self._seen.count == self._count:
                self._changed.wait(seconds)


class Held(Exception):
    """A draw must let go of every lock, `wait`, and be made again."""

    def __init__(self, limiter: "Limiter", reason: str) -> None:
        self._limiter, self._reason = limiter, reason

    def wait(self, since: float) -> None:
        if draws_for_client.get():
            raise self
        self.wait_once(since)

    def wait_once(self, since: float) -> None:
        self._limiter.wait_to_draw(since, self._reason)


class Limiter:
    """A call is checked and made under one hold of the store's lock, and waits outside it.

    Attributes:
        queue_steps: how many steps an actor may queue, so that they are not stale when admitted.
    """

    def __init__(
        self, access: Access, state: State, limit: RateLimit, undelivered: Mapping[object, Array]
    ) -> None:
        self._access, self._limit, self._undelivered = access, limit, undelivered
        self._offset = self._first_offset(state)
        self._removals, self._uses_at_removal = state.index.removals, state.index.uses_at_removal
        # A store that fills before it has had `min_size` steps owes no more adds.
        self._is_warming_up = bool(state.index.counters[ADDED] < limit.min_size)
        self._adds, self._draws = _Turns(), _Turns()
        self._is_starving = False  # A draw has found nothing eligible since the last add.
        self.queue_steps = max(int(limit.slack / limit.samples_per_insert), 16)

    def pace(self, state: State) -> list[float]:
        """What a commit holds, for the next writer."""
        self._lead(state)
        return [self._limit.samples_per_insert, self._limit.min_size, self._offset]

    @contextmanager
    def adding(self) -> Iterator[None]:
        since = time.monotonic()
        while True:
            with self._access.reading() as state:
                if self.admit(state, 1):
                    yield
                    return
            self.wait_to_add(since)

    def admit(self, state: State, calls: int) -> int:
        """How many of these calls, of a step each, may be made now. The caller then makes them.

        Adds never wait for a draw that needs more steps.
        """
        limit = self._limit
        room = math.ceil((limit.slack - self._unreserved_lead(state)) / limit.samples_per_insert)
        count = min(max(room, self._missing(state), int(self._is_starving)), calls)
        if count:
            self._is_starving = False
            self._adds.note_call()
        else:
            self._draws.note_wait()
        return count

    @contextmanager
    def drawing(self, state: State) -> Iterator[None]:
        """Raises `Held` if the draw must wait."""
        self._adds.note_wait()
        if missing := self._missing(state):
            raise Held(self, f"the store is {missing} steps short of min_size")
        if (lead := self._unreserved_lead(state)) <= -self._limit.slack:
            raise Held(self, f"draws are {-lead:g} steps ahead of the adds")
        try:
            yield
        except NotEnoughData as error:
            self._is_starving = True
            raise Held(self, str(error)) from None
        finally:
            self._draws.note_call()

    def wait_to_add(self, since: float) -> None:
        if not self._wait(self._draws, since):
            raise RateTimeout(f"{self._waited()} for draws, as the adds are ahead of them")

    def wait_to_draw(self, since: float, reason: str) -> None:
        if not self._wait(self._adds, since):
            raise NotEnoughData(f"{self._waited()}, and {reason}") from None

    def _wait(self, turns: _Turns, since: float) -> bool:
        """False if the time is up, or if the lock that we hold keeps the other side out."""
        timeout = self._limit.timeout
        left = math.inf if timeout is None else since + timeout - time.monotonic()
        if left <= 0 or self._access.is_inside_a_call():
            return False
        turns.wait(min(left, _POLL_SECONDS))
        return True

    def _waited(self) -> str:
        if self._access.is_inside_a_call():
            return "a call inside another call to the buffer cannot wait"
        return f"the rate limit's timeout of {self._limit.timeout:g} seconds has passed, waiting"

    def _first_offset(self, state: State) -> float:
        limit, lead = self._limit, self._lifetime_lead(state)
        if state.pace and state.pace[:2] == [limit.samples_per_insert, limit.min_size]:
            return state.pace[2]
        warm_up = limit.samples_per_insert * min(
            int(state.index.counters[ADDED]) - limit.min_size, 0
        )
        if state.pace or lead < warm_up - limit.slack:  # This limit applies from now on.
            return warm_up - lead
        # Steps that were added under no limit are owed their draws, if they are still there.
        return min(limit.samples_per_insert * len(state.index) - lead, 0)

    def _lifetime_lead(self, state: State) -> float:
        counters, limit = state.index.counters, self._limit
        due = limit.samples_per_insert * (int(counters[ADDED]) - limit.min_size)
        return due - int(counters[SAMPLED])

    def _lead(self, state: State) -> float:
        """Brings the offset up to date. No removal makes the draws wait."""
        index, limit = state.index, self._limit
        lead = before = self._lifetime_lead(state) + self._offset
        if index.removals != self._removals:
            due = limit.samples_per_insert * (index.removals - self._removals)
            lead -= max(min(due - (index.uses_at_removal - self._uses_at_removal), lead), 0)
            self._removals, self._uses_at_removal = index.removals, index.uses_at_removal
        if most := state.config.max_uses:  # No more draws are owed than the steps can give.
            lead = min(lead, most * state.recent_uses.unspent)
        if self._is_warming_up and (
            index.counters[ADDED] >= limit.min_size or self._is_full(state)
        ):
            self._is_warming_up, lead = False, max(lead, 0)
        self._offset += lead - before
        return lead

    def _unreserved_lead(self, state: State) -> float:
        """Both sides count the batches that wait to be delivered, or both could wait."""
        return self._lead(state) - sum(int((ids >= 0).sum()) for ids in self._undelivered.values())

    def _missing(self, state: State) -> int:
        missing = max(self._limit.min_size - state.recent_uses.unspent, 0)
        return 0 if missing and self._is_full(state) else missing

    def _is_full(self, state: State) -> bool:
        """Whether it is as large as its eviction lets it be."""
        index = state.index
        if len(index) >= state.keeping.capacity or index.counters[THRESHOLD] != NO_THRESHOLD:
            return True
        return is_at_limit(state)
