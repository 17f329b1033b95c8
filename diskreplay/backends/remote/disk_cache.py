"""Blocks of remote objects on the local disk, under one bound for all the processes that use it.

The cache is only ever a help: when the disk fails, reads miss and writes are skipped. It checks
no content, as every chunk has its own checksum.
"""

import fcntl
import hashlib
import os
import re
import shutil
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress

VERSION_BYTES = 16

_NAME = re.compile(r"[0-9a-f]{32}")
_HEADER_BYTES = 16 + VERSION_BYTES  # The block's name, and the version of its object.
_PAGE = 4096
_KEPT_SHARE = 0.9  # Eviction lists the folder, so it makes room for many blocks at once.
_TOUCH_SECONDS = 1.0
_LOCK_TRIES = 100


def block_name(*identity: object) -> str:
    return hashlib.blake2b(repr(identity).encode(), digest_size=16).hexdigest()


class DiskCache:
    """One file a block. The least recently used leave first."""

    def __init__(self, folder: str, limit: int) -> None:
        self._folder = folder
        self._limit = limit
        self._lock_tries = _LOCK_TRIES

    def read(
        self, name: str, ranges: Sequence[tuple[int, int]]
    ) -> tuple[bytes, list[bytes]] | None:
        """The version of a block's object and parts of the block, or None if it lacks any."""
        try:
            file = os.open(f"{self._folder}/{name}", os.O_RDONLY)
            try:
                header = os.pread(file, _HEADER_BYTES, 0)
                parts = [os.pread(file, hi - lo, _HEADER_BYTES + lo) for lo, hi in ranges]
                _touch(file)
            finally:
                os.close(file)
        except OSError:
            return None
        is_whole = sum(map(len, parts)) == sum(hi - lo for lo, hi in ranges)
        return (header[16:], parts) if is_whole and header[:16].hex() == name else None

    def write(self, name: str, version: bytes, content: bytes | memoryview) -> None:
        cost, staged = _cost(_HEADER_BYTES + len(content)), f"{self._folder}/staged"
        with suppress(OSError), self._locked() as tally:
            used = _read_tally(tally)
            if used is None or used + cost > self._bound(used):
                used = self._evict(cost)
            fits = used + cost <= self._bound(used)
            # Counted first: a kill leaves the tally too high, which the next eviction mends.
            os.pwrite(tally, b"%020d" % (used + cost * fits) * 2, 0)
            if fits:
                with open(staged, "wb") as file:
                    file.writelines([bytes.fromhex(name), version, content])
                os.replace(staged, f"{self._folder}/{name}")

    def drop(self, name: str) -> None:
        with suppress(OSError):
            os.unlink(f"{self._folder}/{name}")

    def room(self) -> int | None:
        """The bytes that can be added without evicting, or None if nothing can be kept."""
        with suppress(OSError):
            tally = self._open_tally()
            try:
                used = _read_tally(tally) or 0
            finally:
                os.close(tally)
            if bound := self._bound(used):
                return max(int(bound * _KEPT_SHARE) - used, 0)
        return None

    def _bound(self, used: int) -> int:
        """Never more than half of the space that the disk would have without us."""
        return min(self._limit, (shutil.disk_usage(self._folder).free + used) // 2)

    def _evict(self, needed: int) -> int:
        """Make room, and return the bytes still in use."""
        blocks = []
        for name in filter(_NAME.fullmatch, os.listdir(self._folder)):
            with suppress(FileNotFoundError):
                status = os.stat(f"{self._folder}/{name}")
                blocks.append((status.st_mtime_ns, _cost(status.st_size), name))
        used = sum(cost for _, cost, _ in blocks)
        target = self._bound(used) * _KEPT_SHARE - needed
        for _, cost, name in sorted(blocks):
            if used <= target:
                break
            with suppress(FileNotFoundError):
                os.unlink(f"{self._folder}/{name}")
            used -= cost
        return used

    def _open_tally(self) -> int:
        os.makedirs(self._folder, 0o700, exist_ok=True)  # It may be deleted at any time.
        return os.open(f"{self._folder}/tally", os.O_RDWR | os.O_CREAT, 0o600)

    @contextmanager
    def _locked(self) -> Iterator[int]:
        """Gives up soon, and then at once, as the holder may be a process that is paused."""
        tally = self._open_tally()
        try:
            for _ in range(self._lock_tries):
                with suppress(BlockingIOError):
                    fcntl.flock(tally, fcntl.LOCK_EX | fcntl.LOCK_NB)
                    break
                time.sleep(0.001)
            else:
                self._lock_tries = 1
                raise BlockingIOError
            self._lock_tries = _LOCK_TRIES
            yield tally
        finally:
            fcntl.flock(tally, fcntl.LOCK_UN)  # Closing is not enough, after a fork.
            os.close(tally)


def _read_tally(tally: int) -> int | None:
    """The number is written twice, so that damage shows."""
    text = os.pread(tally, 40, 0)
    return int(text[:20]) if text.isdigit() and text[:20] == text[20:] else None


def _touch(file: int) -> None:
    if time.time() - os.fstat(file).st_mtime > _TOUCH_SECONDS:
        with suppress(OSError):
            os.utime(file)


def _cost(size: int) -> int:
    return size + -size % _PAGE
