"""One writer at a time, where there are no locks.

The lease is a series of numbered terms, of which the highest counts. Taking, renewing and
releasing it all create the next term, so of any two who try, exactly one succeeds.
"""

import asyncio
import errno
import hashlib
import json
import math
import os
import re
import secrets
import socket
import time
import uuid
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from diskreplay.backends.backend import wiped
from diskreplay.backends.remote.client import BucketClient, unguarded
from diskreplay.backends.remote.driver import Body
from diskreplay.errors import Error, LockedError, StorageError, UsageError

FOLDER = "_log/lease"
LONGEST_TERM = 3600.0

# As shares of a term: when it is renewed, and how long its holder relies on it.
_RENEW_AFTER = 1 / 3
_TRUSTED_FOR = 2 / 3
_TERM_BYTES = 4096
_SLOW_RENEWALS = 3
_LEASE_SECONDS = "DISKREPLAY_LEASE_SECONDS"


def lease_seconds() -> float:
    text = os.environ.get(_LEASE_SECONDS) or "30"
    with suppress(ValueError):
        if 1 <= float(text) <= LONGEST_TERM:
            return float(text)
    raise UsageError(f"{_LEASE_SECONDS} must be from 1 to {LONGEST_TERM:g}, not {text!r}")


class Process(NamedTuple):
    """`realm` is the same for processes whose ids mean the same. `born` tells reused ids apart."""

    host: str
    pid: int
    realm: str
    born: str

    @classmethod
    def this(cls) -> "Process":
        return cls(socket.gethostname(), os.getpid(), _realm(), _status(os.getpid())[1])

    def is_known_dead(self) -> bool:
        if self.realm != _realm() or self.pid <= 0:
            return False
        try:
            os.kill(self.pid, 0)
        except ProcessLookupError:
            return True
        except (OSError, OverflowError):
            return False
        state, born = _status(self.pid)
        return state == "Z" or bool(born and self.born and born != self.born)

    def __str__(self) -> str:
        return f"process {self.pid} on {self.host}"


class _Term(NamedTuple):
    """`process` is None once the lease is released. `left` is in seconds."""

    number: int
    token: str = ""
    process: Process | None = None
    left: float = 0

    def is_held(self) -> bool:
        return self.process is not None and self.left > 0 and not self.process.is_known_dead()


class Lease:
    def __init__(self, client: BucketClient, seconds: float) -> None:
        self._client = client
        self._seconds = seconds
        self._token = secrets.token_hex(16)
        self._number = 0
        self._renewed = -math.inf, -math.inf
        self._ended: str | None = None
        self._turn = asyncio.Lock()
        self._renewer: asyncio.Task[None] | None = None

    async def holder(self) -> str | None:
        term = await self._newest()
        return str(term.process) if term.is_held() else None

    async def acquire(self) -> bool:
        """Returns whether the last writer was lost, and did not release it."""
        term = await self._newest()
        while not term.is_held():
            if await self._claim(term.number + 1, Process.this()):
                self._renewer = asyncio.create_task(self._keep_renewing())
                return term.process is not None
            term = await self._newest()
        raise LockedError(
            f"{self._client.url} already has a writer ({term.process}); close it, or open with "
            f"mode='r'. If it has died, its lease runs out in {math.ceil(term.left)} s"
        )

    async def confirm(self) -> None:
        """Return only while nobody else can have become the writer."""
        for _ in range(_SLOW_RENEWALS):
            if self._age() > _TRUSTED_FOR * self._seconds:
                await self._renew()
            if self._ended:
                raise LockedError(self._ended)
            if self._age() <= _TRUSTED_FOR * self._seconds:
                return
        raise StorageError(
            errno.ETIMEDOUT,
            f"{self._client.url} answers too slowly for a lease of {self._seconds:g} s; "
            "DISKREPLAY_LEASE_SECONDS sets a longer one",
        )

    async def release(self) -> None:
        """If this fails, the lease runs out by itself."""
        if self._renewer:
            self._renewer.cancel()
        async with self._turn:
            was_held, self._ended = not self._ended, f"{self._client.url} was closed for writing"
            with suppress(Error):
                if was_held:
                    await self._follow_own_term(None)

    async def _keep_renewing(self) -> None:
        while self._ended is None:
            await asyncio.sleep(max(_RENEW_AFTER * self._seconds - self._age(), self._seconds / 30))
            with suppress(Error):  # The next write reports it, if it lasts.
                await self._renew()

    async def _renew(self) -> None:
        async with self._turn:
            if self._ended or self._age() < _RENEW_AFTER * self._seconds:
                return
            if (other := await self._follow_own_term(Process.this())) is None:
                return
            self._ended = (
                f"another writer has taken over {self._client.url}; changes since the last "
                "commit are not saved"
            )
            if other.number < self._number:  # A successor's terms would go on from ours.
                self._ended = wiped(self._client.url)

    async def _follow_own_term(self, process: Process | None) -> _Term | None:
        """A term that ran out is still ours to follow. If the newest is not ours, returns that."""
        while True:
            term = await self._newest()
            if term.token != self._token:
                return term
            if await self._claim(term.number + 1, process):
                return None

    async def _claim(self, number: int, process: Process | None) -> bool:
        began = time.monotonic(), time.time()
        about = {"token": self._token, "process": process, "seconds": self._seconds}
        body = Body([json.dumps({**about, "time": began[1]}).encode()])
        try:
            await self._create(number, body)
        except FileExistsError:
            return False
        numbers = await self._numbers()
        if max(numbers, default=number) > number:  # The number was free only for being so old.
            return False
        self._number, self._renewed = number, began
        with suppress(StorageError):
            await self._client.delete([_key(old) for old in numbers if old < number], unguarded)
        return True

    async def _create(self, number: int, body: Body) -> None:
        """The first term doubles as the test that the back end can refuse a create."""
        refusal = UsageError(
            f"cannot write to {self._client.url}: its back end does not honour conditional "
            "creates (If-None-Match), so two writers could destroy each other's commits. "
            "Mode 'r' can read it"
        )
        try:
            await self._client.create(_key(number), body, unguarded)
        except StorageError as error:
            raise refusal if error.errno == errno.ENOTSUP else error from None
        if not self._number and await self._client.accepts_twice(_key(number), body):
            await self._client.delete([_key(number)], unguarded)
            raise refusal

    async def _numbers(self) -> list[int]:
        names = (key.removeprefix(FOLDER + "/") for key in await self._client.list(FOLDER))
        return [int(name) for name in names if re.fullmatch(r"[0-9]{12}", name)]

    async def _newest(self) -> _Term:
        missed = None
        while (number := max(await self._numbers(), default=0)) not in (0, missed):
            try:
                piece = await self._client.get(_key(number), 0, _TERM_BYTES)
            except FileNotFoundError:  # Its holder has just renewed it.
                missed = number
            else:
                return _parse(number, piece.content, piece.age)
        return _Term(number)

    def _age(self) -> float:
        """By two clocks: one stops while a machine sleeps, and the other can be set back."""
        return max(time.monotonic() - self._renewed[0], time.time() - self._renewed[1])


def _key(number: int) -> str:
    return f"{FOLDER}/{number:012d}"


def _parse(number: int, content: bytes, age: float | None) -> _Term:
    """A damaged term holds nothing. Commits still stop the writer that it belonged to."""
    with suppress(ValueError, LookupError, TypeError, OverflowError, RecursionError):
        about = json.loads(content)
        host, pid, realm, born = about["process"]
        age = time.time() - about["time"] if age is None else age
        left = min(about["seconds"], LONGEST_TERM) - max(age, 0)
        return _Term(number, about["token"], Process(str(host), int(pid), realm, born), left)
    return _Term(number)


def _realm() -> str:
    try:
        boot = Path("/proc/sys/kernel/random/boot_id").read_text()
        machine = boot + os.readlink("/proc/self/ns/pid")
    except OSError:
        machine = str(uuid.getnode())
    return hashlib.sha256(f"{socket.gethostname()} {machine}".encode()).hexdigest()[:32]


def _status(pid: int) -> tuple[str, str]:
    """A process's state and start time, where the system shows them."""
    with suppress(OSError, IndexError):
        fields = Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].decode().split()
        return fields[0], fields[19]
    return "", ""
