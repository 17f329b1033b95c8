"""Single requests to a back end, and trying them again."""

import asyncio
import errno
import itertools
import random
import re
import time
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from email.utils import parsedate_to_datetime
from typing import NamedTuple, TypeVar

from diskreplay.backends.backend import Bytes

Result = TypeVar("Result")
# Awaited just before a request that changes the store. It raises to forbid the request.
Guard = Callable[[], Awaitable[None]]

ATTEMPTS = 8
FIRST_WAIT = 0.1
PATIENCE = 60.0
# How long a request may wait in all when the server asks it to. Quotas often last five minutes.
LONGEST_WAIT = 330.0
# For a connection, and then for any byte to move, where a library has no such limits of its own.
CONNECT_SECONDS, STALL_SECONDS = 30.0, 60.0
TRANSIENT_STATUSES = {408, 409, 429, 500, 502, 503, 504}

_jitter = random.SystemRandom()  # The caller's seeded generator must not move.


class Failure(Exception):
    """A request failed. One that is `transient` may yet have been carried out.

    Attributes:
        wait: the seconds that the server asked us to leave before trying again.
    """

    def __init__(
        self, reason: str, code: int = errno.EIO, transient: bool = False, wait: float = 0
    ) -> None:
        super().__init__(reason)
        self.code = code
        self.transient = transient
        self.wait = wait


def refusal(status: int, detail: str, transient: bool = False, wait: float = 0) -> Failure:
    code = {401: errno.EACCES, 403: errno.EACCES, 501: errno.ENOTSUP}.get(status, errno.EIO)
    reason = f"the server answered {status} {detail}"
    return Failure(reason, code, transient or status in TRANSIENT_STATUSES, wait)


def asked_wait(headers: Mapping[str, str]) -> float:
    """The seconds in a reply's RateLimit or Retry-After. A date is by the server's clock."""
    named = {name.lower(): value.strip() for name, value in headers.items()}
    if spent := re.search(r"\br=0; *t=([0-9]+)", named.get("ratelimit", "")):
        return float(spent[1])
    if (text := named.get("retry-after", "")).replace(".", "", 1).isdecimal():
        return float(text)
    with suppress(ValueError, OverflowError):
        now = parsedate_to_datetime(named["date"]).timestamp() if "date" in named else time.time()
        return max(parsedate_to_datetime(text).timestamp() - now, 0)
    return 0


def timed_out() -> Failure:
    return Failure("the request timed out", errno.ETIMEDOUT, transient=True)


class Piece(NamedTuple):
    """Part of an object, and what the server said about the whole, if anything.

    Attributes:
        version: changes when the object is replaced.
        age: seconds since the object was written, by the server's own clock.
    """

    content: Bytes
    size: int | None = None
    version: str = ""
    age: float | None = None


def piece_of(
    content: bytes, start: int, stop: int, headers: Mapping[str, str], version: str = "etag"
) -> Piece:
    """The reply to a range request. `version` names a header, in lower case."""
    size, age = headers.get("content-range", "").rpartition("/")[2], None
    if not size:  # The server has sent the whole object.
        content, size = content[start:stop], str(len(content))
    with suppress(LookupError, ValueError, TypeError):
        now, written = (parsedate_to_datetime(headers[name]) for name in ("date", "last-modified"))
        age = (now - written).total_seconds() - 1  # Both are whole seconds.
    return Piece(content, int(size) if size.isdigit() else None, headers.get(version, ""), age)


class Page(NamedTuple):
    sizes: dict[str, int]
    next_page: str | None


class Driver(ABC):
    """Keys are relative to the store. Each call is one attempt, and may raise `Failure`.

    Attributes:
        attempts: how often a request is worth making.
        creates_atomically: whether of two racing creates, only one can succeed.
    """

    attempts = ATTEMPTS
    creates_atomically: bool

    @abstractmethod
    async def get(self, key: str, start: int, stop: int) -> Piece:
        """A range that is not empty, cut off at the object's end. May raise `FileNotFoundError`."""

    async def get_into(self, key: str, start: int, target: memoryview) -> Piece:
        """As `get`, for the range that fills `target`."""
        piece = await self.get(key, start, start + len(target))
        target[: len(piece.content)] = piece.content
        return piece

    @abstractmethod
    async def size(self, key: str) -> int:
        """An object's length."""

    @abstractmethod
    async def put(self, key: str, body: "Body", only_new: bool, guard: Guard) -> str:
        """Returns the version. With `only_new`, raises `FileExistsError` if the key is taken."""

    @abstractmethod
    async def delete(self, keys: Sequence[str]) -> None:
        """Remove up to 1,000 objects, skipping those that are missing."""

    @abstractmethod
    async def list(self, folder: str, after: str, page: str | None) -> Page:
        """Some of the objects under a folder. Keys up to `after` may be left out."""

    async def abort_uploads(self) -> None:  # noqa: B027
        """Discard the parts of unfinished uploads, if the service would keep them for ever."""


class Body:
    """An object's bytes, left in the parts that they came in."""

    def __init__(self, parts: Sequence[Bytes]) -> None:
        views = (memoryview(part) for part in parts)
        self._parts = [view.cast("B") for view in views if view.nbytes]
        self.size = sum(map(len, self._parts))

    def cut(self, start: int, stop: int) -> bytes:
        found = []
        for part in self._parts:
            found.append(part[max(start, 0) : max(stop, 0)])
            start, stop = start - len(part), stop - len(part)
        return b"".join(found)


def ranges(start: int, stop: int, step: int) -> Iterator[tuple[int, int]]:
    return ((at, min(at + step, stop)) for at in range(start, stop, step))


async def retrying(request: Callable[[], Awaitable[Result]], attempts: int) -> Result:
    """Repeat a request through transient failures, with growing waits or those asked for."""
    began, asked = time.monotonic(), 0.0
    for attempt in itertools.count(1):
        try:
            return await request()
        except Failure as failure:
            if not failure.transient or attempts == 1:
                raise
            # One long attempt is no sign of an outage: the process may have been paused.
            is_late = attempt > 1 and time.monotonic() - began - asked > PATIENCE
            if attempt >= attempts or is_late:
                raise Failure(f"{failure} (tried {attempt} times)", failure.code) from None
            if (asked := asked + (wait := failure.wait)) > LONGEST_WAIT:
                raise Failure(f"{failure} (try again in {wait:.0f} s)", failure.code) from None
        await asyncio.sleep(wait + FIRST_WAIT * 2 ** min(attempt - 1, 6) * _jitter.uniform(0.5, 1))
    raise AssertionError("the attempts are counted without end")
