"""Objects behind an fsspec URL."""

import asyncio
import builtins
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any

import numpy as np

from diskreplay.backends.backend import Bytes, Hold, Mapped, Ranges, Upload
from diskreplay.backends.remote import loop
from diskreplay.backends.remote.client import BucketClient
from diskreplay.backends.remote.disk_cache import DiskCache, bound, local_folder
from diskreplay.backends.remote.driver import Body, ranges
from diskreplay.backends.remote.fetcher import Fetcher
from diskreplay.backends.remote.lagging import LaggingObject
from diskreplay.backends.remote.lease import Lease, lease_seconds
from diskreplay.batch import Array
from diskreplay.errors import StorageError, UsageError
from diskreplay.native import maps

PIECE_BYTES = 4 * 2**20

_OBJECTS_AT_ONCE = 32
_PIECES_AT_ONCE = 4
_BYTES_AT_ONCE = 64 * 2**20


class BucketBackend:
    """The `Backend` of a bucket. After `lock`, each change first makes sure of the lease."""

    is_local = False

    def __init__(self, url: str, options: Mapping[str, Any], cache_dir: str | None) -> None:
        self._lease_seconds, limit = lease_seconds(), bound()
        self._client = BucketClient(url, options)
        self.url = self._client.url
        is_in_memory = url.startswith("memory://") and cache_dir is None
        self.scratch = None if is_in_memory else local_folder(cache_dir)
        self._cache = DiskCache(self.scratch, self.url, limit) if self.scratch and limit else None
        self.keeps_in_ram = self._cache is None and not is_in_memory
        self._fetcher = Fetcher(self._client, self._cache, keeps_small=not is_in_memory)
        self._lease: Lease | None = None
        self._lagging: dict[str, LaggingObject] = {}

    def read(self, key: str, limit: int) -> bytes:
        return loop.run(self._client.get(key, 0, limit)).content

    def load(self, keys: Sequence[str]) -> Iterator[Array]:
        """Straight from the bucket, so that checking an object never checks a cached copy."""
        return loop.run_ahead(((self._download(key), 0) for key in keys), _OBJECTS_AT_ONCE, 0)

    def map(self, wanted: Sequence[Ranges]) -> builtins.list[Mapped]:
        return self._fetcher.map(wanted)

    def hold(self, wanted: Sequence[Ranges], is_lasting: bool) -> Hold:
        return self._fetcher.hold(wanted, is_lasting)

    def revocations(self) -> int:
        return self._fetcher.revocations()

    def forget(self, ranges: Ranges) -> None:
        self._fetcher.forget(ranges)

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
            if tag and self._cache:
                await asyncio.to_thread(self._fetcher.remember, key, tag, version, body)

        _upload((create(key, tag, body), body.size) for key, tag, body in _bodies(uploads))

    def replace(self, key: str, parts: Sequence[Bytes], durable: bool = True) -> None:
        """What need not be durable may lag, but never as far as what an earlier writer left."""
        lagging = self._lagging.get(key)
        if lagging and not durable:
            loop.run(lagging.replace(Body(parts), self._guard))
            return
        if lagging:
            loop.run(self._lagging.pop(key).drop())
        loop.run(self._client.replace(key, Body(parts), self._guard))
        if not durable:
            self._lagging[key] = LaggingObject(self._client, key)

    def replace_all(self, *batches: Iterable[Upload]) -> None:
        replace, guard = self._client.replace, self._guard
        for uploads in batches:
            _upload((replace(key, body, guard), body.size) for key, _, body in _bodies(uploads))

    def delete(self, keys: Iterable[str]) -> None:
        if doomed := [*keys]:
            loop.run(self._client.delete(doomed, self._guard))

    def lock(self) -> None:
        if not self._client.creates_atomically:
            raise UsageError(
                f"cannot write to {self.url}: {self.url.partition('://')[0]}:// has no atomic "
                "create, so two writers could destroy each other's commits. Mode 'r' can read it; "
                "paths, s3://, gs://, az:// and memory:// can be written"
            )
        lease = Lease(self._client, self._lease_seconds)
        try:
            if loop.run(lease.acquire()):
                with suppress(StorageError):  # It takes permissions that a writer need not have.
                    loop.run(self._client.abort_uploads())
        except KeyboardInterrupt:
            loop.start(lease.release())
            raise
        self._lease = lease

    def unlock(self) -> None:
        while self._lagging:
            loop.run(self._lagging.popitem()[1].drop())
        if self._lease:
            loop.run(self._lease.release())

    def writer(self) -> str | None:
        return loop.run(Lease(self._client, self._lease_seconds).holder())

    def keep_reserve(self, size: int) -> None:
        """A bucket does not fill up."""

    def abandon(self) -> None:
        self._lease, self._lagging = None, {}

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


def _bodies(uploads: Iterable[Upload]) -> Iterator[tuple[str, str, Body]]:
    return ((key, tag, Body(parts)) for key, parts, tag in uploads)


def _upload(jobs: Iterable[tuple[loop.Job[None], int]]) -> None:
    for _ in loop.run_ahead(jobs, _OBJECTS_AT_ONCE, _BYTES_AT_ONCE):
        pass
