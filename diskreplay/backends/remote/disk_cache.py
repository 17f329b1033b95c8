"""Remote objects as sparse local files, under one bound for all the processes that use them.

A file has its object's bytes at their own offsets, a block at a time. Its trailer follows: the
file's name, the object's version, and a byte for each block that says whether it is there. A file
only gains blocks, or is unlinked whole, so no process's eviction disturbs another's map.

The cache is only ever a help: when the disk fails, reads miss and writes are skipped. It checks
no content, as every chunk has its own checksum.
"""

import errno
import fcntl
import hashlib
import math
import os
import re
import shutil
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from weakref import WeakValueDictionary

import numpy as np

from diskreplay.backends.backend import Bytes, Mapped, Permit, Ranges
from diskreplay.backends.remote.watcher import watcher
from diskreplay.base import checks
from diskreplay.batch import Array
from diskreplay.errors import UsageError
from diskreplay.kernels.files import map_descriptor

BLOCK_BYTES = 2**18
VERSION_BYTES = 16

_BOUND = "DISKREPLAY_DISK_CACHE"
_NAME = re.compile(r"[0-9a-f]{32}|staged")  # Those of release 1.0 too, which count and age alike.
_FLAGS_AT = 16 + VERSION_BYTES
_PAGE = 4096
_KEPT_SHARE = 0.9  # Eviction lists the folder, so it makes room for many blocks at once.
_TOUCH_SECONDS = 10
_IN_USE_SECONDS = 60
_LOCK_TRIES = 100
_CEILING_SECONDS = 3600  # Then the cache finds out again how much it may have.

Parts = list[tuple[int, int]]


def bound() -> int:
    text = os.environ.get(_BOUND) or "10GB"
    return checks.byte_size(_BOUND, int(text) if text.isdecimal() else text)


def local_folder(cache_dir: str | None) -> str | None:
    """The folder for a store's local side, or None if no default one can be written to."""
    if cache_dir is not None:
        try:
            os.makedirs(cache_dir, exist_ok=True)
        except OSError as error:
            raise UsageError(f"cache_dir {cache_dir} cannot be used: {error.strerror}") from None
        return cache_dir
    home = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    for folder in f"{home}/diskreplay", f"{tempfile.gettempdir()}/diskreplay-{os.getuid()}":
        with suppress(OSError):
            os.makedirs(folder, 0o700, exist_ok=True)
            if os.stat(folder).st_uid == os.getuid() and os.access(folder, os.W_OK):
                return os.path.abspath(folder)
    return None


class DiskCache:
    """The files of one store, in a folder that others share."""

    def __init__(self, home: str, url: str, limit: int) -> None:
        self._folder = f"{home}/blocks"
        self._url = url
        self._limit = limit
        self._lock_tries = _LOCK_TRIES
        self._mapped: WeakValueDictionary[str, Permit] = WeakValueDictionary()
        self._shunned: set[str] = set()  # Damaged files that could not be removed.
        self._touched = time.monotonic()

    def map(self, wanted: Ranges) -> Mapped | None:
        """An object's file, if it has every wanted part and we would hear of a change to it."""
        name = self._name(wanted)
        if permit := watcher.permit(self._folder, name):
            with suppress(OSError), self._opened(wanted, os.O_RDONLY) as (file, version, flags):
                if _covers(flags, wanted):
                    is_there = np.frombuffer(b"\0" + flags + b"\0", np.uint8) == 1
                    edges = np.minimum(np.flatnonzero(np.diff(is_there)) * BLOCK_BYTES, wanted.size)
                    content = map_descriptor(file, wanted.size, random_access=True)
                    self._mapped[name] = permit
                    return Mapped(content, edges.reshape(-1, 2), version, permit)
        return None

    def has(self, wanted: Ranges) -> bool:
        with suppress(OSError), self._opened(wanted, os.O_RDONLY) as (_, _, flags):
            return _covers(flags, wanted)
        return False

    def revocations(self) -> int:
        """Called for each read. Reading a map leaves no mark on its file, so this does."""
        if time.monotonic() - self._touched > _TOUCH_SECONDS:
            self._touched = time.monotonic()
            for name in list(self._mapped):
                _touch(f"{self._folder}/{name}")
        return watcher.poll()

    def read(self, wanted: Ranges, parts: Parts, content: Array) -> tuple[bytes, Parts]:
        """Copy parts, each within a block, to `content`. Returns their version, and the rest."""
        with suppress(OSError), self._opened(wanted, os.O_RDONLY) as (file, version, flags):
            return version, [
                (lo, hi)
                for lo, hi in parts
                if flags[lo // BLOCK_BYTES] != 1
                or os.preadv(file, [content.data[lo:hi]], lo) < hi - lo
            ]
        return b"", parts

    def write(self, whole: Ranges, version: bytes, number: int, block: Bytes) -> None:
        cost = len(block) + -len(block) % _PAGE + 2 * _PAGE  # With a trailer, and the disk's own.
        with suppress(OSError), self._locked() as tally:
            if self._has(whole, version, number):  # Another process missed it at the same time.
                return
            used = _read_tally(tally)
            if used is None or used + cost > self._bound(used):
                used = self._evict(cost)
            fits = used + cost <= self._bound(used)
            with self._giving_way(tally, used):
                # Counted first: a kill leaves the tally too high, which the next eviction mends.
                _write_tally(tally, used + cost * fits)
                if fits and (grown := self._add(whole, version, number, block)) > cost:
                    _write_tally(tally, used + grown)  # This disk has no sparse files.

    def drop(self, whole: Ranges) -> None:
        try:
            os.unlink(f"{self._folder}/{self._name(whole)}")
        except FileNotFoundError:
            pass
        except OSError:
            self._shunned.add(self._name(whole))

    def room(self) -> int | None:
        """The bytes that can be added without evicting, or None if nothing can be kept."""
        with suppress(OSError), self._locked() as tally:
            if (used := _read_tally(tally)) is None:
                _write_tally(tally, used := self._evict(0))
            if (most := self._bound(used)) > BLOCK_BYTES:
                return max(int(most * _KEPT_SHARE) - used, 0)
        return None

    def _bound(self, used: int) -> int:
        """Never more than half of the space that the disk would have without us."""
        return min(self._ceiling(), (shutil.disk_usage(self._folder).free + used) // 2)

    def _ceiling(self) -> int:
        """The limit, or the lower one that any process has lately set on meeting a quota."""
        with suppress(OSError, ValueError), open(f"{self._folder}/ceiling", "rb") as file:
            if abs(time.time() - os.fstat(file.fileno()).st_mtime) < _CEILING_SECONDS:
                return min(self._limit, int(file.read(20)))
        return self._limit

    @contextmanager
    def _giving_way(self, tally: int, used: int) -> Iterator[None]:
        """A quota does not show in the free space. On meeting one, give half of our share back."""
        try:
            yield
        except OSError as error:
            if error.errno != errno.EDQUOT:
                raise
            _write_tally(tally, self._evict(0, most=used // 2))
            with open(f"{self._folder}/ceiling", "wb") as file:
                file.write(b"%d" % (used // 2))

    def _name(self, whole: Ranges) -> str:
        identity = repr((self._url, whole.key, whole.tag, whole.size, BLOCK_BYTES))
        return hashlib.blake2b(identity.encode(), digest_size=16).hexdigest()

    @contextmanager
    def _opened(self, whole: Ranges, mode: int) -> Iterator[tuple[int, bytes, bytes]]:
        """An object's file, its version and its blocks' flags. `OSError` without a good trailer."""
        name, length = self._name(whole), _FLAGS_AT + _blocks(whole)
        if name in self._shunned:
            raise FileNotFoundError(name)
        file = os.open(f"{self._folder}/{name}", mode)
        try:
            trailer = os.pread(file, length, whole.size)
            if len(trailer) < length or trailer[:16].hex() != name:
                raise FileNotFoundError(name)
            _touch(file)
            yield file, trailer[16:_FLAGS_AT], trailer[_FLAGS_AT:]
        finally:
            os.close(file)

    def _has(self, whole: Ranges, version: bytes, number: int) -> bool:
        with suppress(OSError), self._opened(whole, os.O_RDONLY) as (_, known, flags):
            return known == version and flags[number] == 1
        return False

    def _add(self, whole: Ranges, version: bytes, number: int, block: Bytes) -> int:
        """Write a block, and then its flag. Returns the space that a new file took."""
        with suppress(FileNotFoundError), self._opened(whole, os.O_RDWR) as (file, known, _):
            if known == version:
                _write_all(file, block, number * BLOCK_BYTES)
                _write_all(file, b"\1", whole.size + _FLAGS_AT + number)
                return 0
        self.drop(whole)
        name, flags = self._name(whole), bytes(n == number for n in range(_blocks(whole)))
        with open(f"{self._folder}/{name}", "xb", buffering=0) as new:
            _write_all(new.fileno(), block, number * BLOCK_BYTES)
            _write_all(new.fileno(), bytes.fromhex(name) + version + flags, whole.size)
            return 512 * os.fstat(new.fileno()).st_blocks

    def _evict(self, needed: int, most: float = math.inf) -> int:
        """Make room within the bound and within `most`, and return the bytes to count as used.

        The least recently used files leave first. Of those in use the largest do, as each of their
        bytes serves the fewest reads.
        """
        files, in_use = [], time.time() - _IN_USE_SECONDS
        for name in filter(_NAME.fullmatch, os.listdir(self._folder)):
            with suppress(FileNotFoundError):
                status = os.stat(f"{self._folder}/{name}")
                files.append((min(status.st_mtime, in_use), -512 * status.st_blocks, name))
        used = -sum(size for _, size, _ in files)
        target = int(min(self._bound(used), most) * _KEPT_SHARE) - needed
        if used <= target:  # The tally was too high.
            return used
        for _, size, name in sorted(files):
            if used <= target:
                break
            with suppress(FileNotFoundError):
                os.unlink(f"{self._folder}/{name}")
            used += size
        # What a large file frees beyond the target is not room: filling it at once would be churn.
        return max(used, target)

    @contextmanager
    def _locked(self) -> Iterator[int]:
        """Gives up soon, and then at once, as the holder may be a process that is paused."""
        os.makedirs(self._folder, 0o700, exist_ok=True)  # It may be deleted at any time.
        tally = os.open(f"{self._folder}/tally", os.O_RDWR | os.O_CREAT, 0o600)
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
            with suppress(OSError):
                fcntl.flock(tally, fcntl.LOCK_UN)  # Closing is not enough, after a fork.
            os.close(tally)


def _covers(flags: bytes, wanted: Ranges) -> bool:
    spans = (flags[lo // BLOCK_BYTES : -(-hi // BLOCK_BYTES)] for lo, hi in wanted.bounds.tolist())
    return all(span and not span.strip(b"\1") for span in spans)


def _write_all(file: int, content: Bytes, at: int) -> None:
    """Only the write after a short one says what is wrong."""
    done = 0
    while done < len(content):
        done += os.pwrite(file, memoryview(content)[done:], at + done)


def _read_tally(tally: int) -> int | None:
    """The number is written twice, so that damage shows."""
    text = os.pread(tally, 40, 0)
    return int(text[:20]) if text.isdigit() and text[:20] == text[20:] else None


def _write_tally(tally: int, used: int) -> None:
    os.pwrite(tally, b"%020d" % used * 2, 0)


def _touch(file: int | str) -> None:
    with suppress(OSError):
        os.utime(file)


def _blocks(whole: Ranges) -> int:
    return -(-whole.size // BLOCK_BYTES)
