"""Objects behind an fsspec URL."""

import asyncio
import builtins
import hashlib
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from diskreplay.backends.backend import Bytes, Mapped, Ranges, Upload
from diskreplay.backends.remote import loop
from diskreplay.backends.remote.client import Client
from diskreplay.backends.remote.disk_cache import (
    BLOCK_BYTES,
    VERSION_BYTES,
    DiskCache,
    bound,
    local_folder,
)
from diskreplay.backends.remote.driver import Body, Piece, ranges
from diskreplay.backends.remote.lease import Lease, lease_seconds
from diskreplay.batch import Array
from diskreplay.errors import UsageError, storage_errors
from diskreplay.native import maps

PIECE_BYTES = 4 * 2**20

_OBJECTS_AT_ONCE = 32
_PIECES_AT_ONCE = 4
_RANGES_AT_ONCE = 64
_BYTES_AT_ONCE = 64 * 2**20
_GAP_BYTES = 2**16
_ADMITTED_WHEN_FULL = 8


class _Copy:
    """The wanted parts of an object, gathered from the cache and from the bucket."""

    def __init__(self, wanted: Ranges) -> None:
        self.wanted = wanted
        self.size = wanted.size
        self.content = maps.sparse_bytes(wanted.size)
        self.version = b""

    def accept(self, piece: Piece, start: int, stop: int) -> bool:
        """Whether a reply is whole, and from the same object as the other parts."""
        version = _short(piece.version)
        self.version = self.version or version
        if len(piece.content) < stop - start:
            self.size = min(self.size, piece.size or start + len(piece.content))
        elif version != self.version:
            self.size = 0
        return self.size == self.wanted.size

    def mapped(self) -> Mapped:
        return Mapped(self.content[: self.size], self.wanted.bounds, self.version, None)


class _Request(NamedTuple):
    """`place` says of which object. It covers wanted `parts`, and whole `blocks` for the cache."""

    place: int
    start: int
    stop: int
    parts: list[tuple[int, int]]
    blocks: list[int]


class BucketBackend:
    """The `Backend` of a bucket. After `lock`, each change first makes sure of the lease."""

    is_local = False

    def __init__(self, url: str, options: Mapping[str, Any], cache_dir: str | None) -> None:
        self._lease_seconds, limit = lease_seconds(), bound()
        self._client = Client(url, options)
        self.url = self._client.url
        is_in_memory = url.startswith("memory://") and cache_dir is None
        self.scratch = None if is_in_memory else local_folder(cache_dir)
        self._cache = DiskCache(self.scratch, self.url, limit) if self.scratch and limit else None
        self._lease: Lease | None = None

    def path(self, key: str) -> str:
        raise UsageError(f"{self.url} is not on a local disk")

    def read(self, key: str, limit: int) -> bytes:
        return loop.run(self._client.get(key, 0, limit)).content

    def load(self, keys: Sequence[str]) -> Iterator[Array]:
        """Straight from the bucket, so that checking an object never checks a cached copy."""
        return loop.run_ahead(((self._download(key), 0) for key in keys), _OBJECTS_AT_ONCE, 0)

    def map(self, wanted: Sequence[Ranges]) -> builtins.list[Mapped]:
        """The cache's own file where that has every part, and otherwise a copy."""
        cached = [self._cache and self._cache.map(each) for each in wanted]
        lacking = [each for each, mapped in zip(wanted, cached, strict=True) if not mapped]
        copies = iter(self._copy(lacking))
        return [mapped or next(copies).mapped() for mapped in cached]

    def revocations(self) -> int:
        return self._cache.revocations() if self._cache else 0

    def forget(self, ranges: Ranges) -> None:
        if self._cache:
            self._cache.drop(ranges)

    def list(self, folder: str = "", after: str = "") -> dict[str, int]:
        return loop.run(self._client.list(folder, after))

    def is_empty(self, but: str) -> bool:
        async def look() -> bool:
            async for page in self._client.pages(""):
                if not all(key.startswith(but + "/") for key in page):
                    return False
            return True

        return loop.run(look())

    def create(self, key: str, parts: Sequence[Bytes]) -> None:
        loop.run(self._client.create(key, Body(parts), self._guard))

    def create_all(self, uploads: Iterable[Upload], created: builtins.list[str]) -> None:
        async def create(key: str, tag: str, body: Body) -> None:
            version = await self._client.create(key, body, self._guard)
            created.append(key)
            if tag and self._cache:  # So that we need not download what we wrote.
                await asyncio.to_thread(_remember, self._cache, key, tag, version, body)

        _upload((create(key, tag, body), body.size) for key, tag, body in _bodies(uploads))

    def replace(self, key: str, parts: Sequence[Bytes], durable: bool = True) -> None:
        loop.run(self._client.replace(key, Body(parts), self._guard))

    def replace_all(self, uploads: Iterable[Upload]) -> None:
        replace, guard = self._client.replace, self._guard
        _upload((replace(key, body, guard), body.size) for key, _, body in _bodies(uploads))

    def delete(self, keys: Iterable[str]) -> None:
        if doomed := [*keys]:
            loop.run(self._client.delete(doomed, self._guard))

    def lock(self) -> None:
        if not self._client.creates_atomically:
            raise UsageError(
                f"cannot write to {self.url}: {self.url.partition('://')[0]}:// has no atomic "
                "create, so two writers could destroy each other's commits. Mode 'r' can read it; "
                "paths, s3://, gs:// and memory:// can be written"
            )
        lease = Lease(self._client, self._lease_seconds)
        try:
            loop.run(lease.acquire())
        except KeyboardInterrupt:
            loop.start(lease.release())
            raise
        self._lease = lease

    def unlock(self) -> None:
        if self._lease:
            loop.run(self._lease.release())

    def writer(self) -> str | None:
        return loop.run(Lease(self._client, self._lease_seconds).holder())

    def keep_reserve(self, size: int) -> None:
        """A bucket does not fill up."""

    def abandon(self) -> None:
        self._lease = None

    def _copy(self, wanted: Sequence[Ranges]) -> builtins.list[_Copy]:
        copies, missing = [], []
        for place, each in enumerate(wanted):
            with storage_errors(f"read {self.url}/{each.key}"):
                copies.append(copy := _Copy(each))
            parts = [*_within_blocks(each.bounds)]
            if self._cache:
                copy.version, parts = self._cache.read(each, parts, copy.content)
            missing += [(place, *part) for part in parts]
        if missing:
            room = self._cache.room() if self._cache else None
            self._fetch(copies, _plan(wanted, missing, _admit(missing, room)))
        return copies

    def _fetch(self, copies: Sequence[_Copy], requests: Sequence[_Request]) -> None:
        jobs = (
            (self._client.get(copies[place].wanted.key, start, stop), stop - start)
            for place, start, stop, _, _ in requests
        )
        pieces = loop.run_ahead(jobs, _RANGES_AT_ONCE, _BYTES_AT_ONCE)
        for (place, start, stop, parts, blocks), piece in zip(requests, pieces, strict=True):
            copy, content = copies[place], memoryview(piece.content)
            if copy.accept(piece, start, stop):
                for lo, hi in parts:
                    copy.content.data[lo:hi] = content[lo - start : hi - start]
                for number in blocks:
                    assert self._cache is not None
                    block = content[number * BLOCK_BYTES - start :][:BLOCK_BYTES]
                    self._cache.write(copy.wanted, copy.version, number, block)

    async def _guard(self) -> None:
        if self._lease:
            await self._lease.confirm()

    async def _download(self, key: str) -> Array:
        """A large object comes in pieces, into a map that the system can page out."""
        first = await self._client.get(key, 0, PIECE_BYTES)
        start = np.frombuffer(first.content, np.uint8)
        if len(start) < PIECE_BYTES:
            return start
        size = max(first.size or await self._client.size(key), PIECE_BYTES)
        content = await asyncio.to_thread(maps.scratch_bytes, self.scratch, size)
        content[:PIECE_BYTES] = start

        async def fill(bounds: tuple[int, int]) -> None:
            piece = np.frombuffer((await self._client.get(key, *bounds)).content, np.uint8)
            content[bounds[0] :][: len(piece)] = piece

        await loop.each(fill, ranges(PIECE_BYTES, size, PIECE_BYTES), _PIECES_AT_ONCE)
        return content


def _within_blocks(bounds: Array) -> Iterator[tuple[int, int]]:
    for start, stop in bounds.tolist():
        for base in range(start - start % BLOCK_BYTES, stop, BLOCK_BYTES):
            yield max(start, base), min(stop, base + BLOCK_BYTES)


def _admit(missing: list[tuple[int, int, int]], room: int | None) -> set[tuple[int, int]]:
    """The blocks to fetch whole, for the cache, each as its object's place and its number.

    A request costs as much as a great many bytes, so while there is room, every miss brings its
    block. After that only the most wanted do, and a store far larger than the cache does not churn
    it. Of those wanted equally, first ones win: small fields have no other.
    """
    wishes = Counter((place, start // BLOCK_BYTES) for place, start, _ in missing)
    ranked = sorted(wishes, key=lambda block: (-wishes[block], block[1]))
    return set() if room is None else set(ranked[: max(room // BLOCK_BYTES, _ADMITTED_WHEN_FULL)])


def _plan(
    wanted: Sequence[Ranges], missing: list[tuple[int, int, int]], admitted: set[tuple[int, int]]
) -> list[_Request]:
    """Requests that cover the missing parts, which are in order, with neighbours joined."""
    requests: list[_Request] = []
    for place, lo, hi in missing:
        start, stop, block = lo, hi, lo // BLOCK_BYTES
        if (place, block) in admitted:
            start, stop = block * BLOCK_BYTES, min((block + 1) * BLOCK_BYTES, wanted[place].size)
        last = requests[-1] if requests and requests[-1].place == place else None
        if last and start <= last.stop + _GAP_BYTES and stop - last.start <= PIECE_BYTES:
            requests[-1] = last._replace(stop=stop)
        else:
            requests.append(_Request(place, start, stop, [], []))
        requests[-1].parts.append((lo, hi))
        if (place, block) in admitted and block not in requests[-1].blocks:
            requests[-1].blocks.append(block)
    return requests


def _remember(cache: DiskCache, key: str, tag: str, version: str, body: Body) -> None:
    whole = Ranges(key, tag, body.size, np.array([[0, body.size]]))
    for number, bounds in enumerate(ranges(0, body.size, BLOCK_BYTES)):
        cache.write(whole, _short(version), number, body.cut(*bounds))


def _short(version: str) -> bytes:
    return hashlib.blake2b(version.encode(), digest_size=VERSION_BYTES).digest()


def _bodies(uploads: Iterable[Upload]) -> Iterator[tuple[str, str, Body]]:
    return ((key, tag, Body(parts)) for key, parts, tag in uploads)


def _upload(jobs: Iterable[tuple[loop.Job[None], int]]) -> None:
    for _ in loop.run_ahead(jobs, _OBJECTS_AT_ONCE, _BYTES_AT_ONCE):
        pass
