"""Bringing ranges of remote objects into memory, from RAM, the disk cache or the bucket."""

import asyncio
import hashlib
import threading
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, wait
from typing import NamedTuple
from weakref import WeakValueDictionary

import numpy as np

from diskreplay.backends.backend import Hold, Mapped, Ranges, Reuse
from diskreplay.backends.remote import loop
from diskreplay.backends.remote.client import BucketClient
from diskreplay.backends.remote.disk_cache import BLOCK_BYTES, VERSION_BYTES, DiskCache
from diskreplay.backends.remote.driver import Body, ranges
from diskreplay.backends.remote.range_client import MOST_CONNECTIONS
from diskreplay.backends.remote.replica import Claim, Replica, Spans, joined, touches, without
from diskreplay.errors import storage_errors
from diskreplay.kernels import signals

_REQUEST_BYTES = 4 * 2**20
_BYTES_AT_ONCE = 64 * 2**20
_GAP_BYTES = 2**16
_ADMITTED_WHEN_FULL = 8


class _Need(NamedTuple):
    """What a claim lacks, each span within a block, and what its replica already has."""

    claim: Claim
    missing: Spans
    present: Spans


class _Request(NamedTuple):
    """`blocks` are those that it covers whole, for the disk cache."""

    claim: Claim
    start: int
    stop: int
    blocks: list[int]


class _Hold(Hold):
    def __init__(self, claims: list[Claim], on_release: Callable[[], None]) -> None:
        self._claims, self._on_release = claims, on_release

    def wait(self) -> None:
        _wait(self._claims)

    def __del__(self) -> None:
        for claim in self._claims:
            if claim.is_lasting and not all(part.is_kept for part in claim.parts):
                claim.is_lasting = False
                claim.replica.revoke()
                self._on_release()


class Fetcher:
    """Bytes that are in RAM, or on their way there, are never asked for again.

    Args:
        keeps_small: whether RAM stands in for a disk cache that is absent, for what is often read.
    """

    def __init__(self, client: BucketClient, cache: DiskCache | None, keeps_small: bool) -> None:
        self._client, self._cache, self._keeps_small = client, cache, keeps_small
        self._replicas: WeakValueDictionary[tuple[str, str, int], Replica] = WeakValueDictionary()
        self._turn = threading.Lock()
        self._revoked = 0

    def map(self, wanted: Sequence[Ranges]) -> list[Mapped]:
        cached = [self._cached(each) for each in wanted]
        lacking = [each for each, mapped in zip(wanted, cached, strict=True) if not mapped]
        while True:
            claims, arrival = self._claim(lacking, is_lasting=False)
            if arrival:
                loop.finish(arrival)
            if _wait(claims):  # Otherwise a hold's request has failed, and we make our own.
                break
        with self._turn:
            copies = iter([claim.replica.mapped(claim) for claim in claims])
        return [mapped or next(copies) for mapped in cached]

    def hold(self, wanted: Sequence[Ranges], is_lasting: bool) -> Hold:
        lacking = [each for each in wanted if not (self._cache and self._cache.has(each))]
        return _Hold(self._claim(lacking, is_lasting)[0], self._count_revocation)

    def revocations(self) -> int:
        return self._revoked + (self._cache.revocations() if self._cache else 0)

    def forget(self, whole: Ranges) -> None:
        with self._turn:
            self._replicas.pop(whole[:3], None)
        if self._cache:
            self._cache.drop(whole)

    def remember(self, key: str, tag: str, version: str, body: Body) -> None:
        """Cache an upload, so that we need not download what we wrote."""
        whole = Ranges(key, tag, body.size, np.array([[0, body.size]]))
        if self._cache:
            for number, bounds in enumerate(ranges(0, body.size, BLOCK_BYTES)):
                self._cache.write(whole, _short(version), number, body.cut(*bounds))

    def _count_revocation(self) -> None:
        self._revoked += 1

    def _cached(self, wanted: Ranges) -> Mapped | None:
        """The disk cache's own file, if it has every part and RAM holds no lasting ones."""
        replica = self._replicas.get(wanted[:3])
        is_held = replica is not None and len(replica.lasting_claims) > 0
        return self._cache.map(wanted) if self._cache and not is_held else None

    def _claim(
        self, wanted: Sequence[Ranges], is_lasting: bool
    ) -> tuple[list[Claim], Future[None] | None]:
        """Claims on parts that cover the ranges, and the arrival of those newly asked for."""
        with self._turn:
            needs = [self._need(each, is_lasting) for each in wanted]
            claims = [need.claim for need in needs]
            if not any(need.missing for need in needs):
                return claims, None
            room = self._cache.room() if self._cache else None
            # A pool is read once a pass, so it takes free room and evicts nothing.
            least = 0 if is_lasting else _ADMITTED_WHEN_FULL
            admitted = _admit(needs, 0 if room is None else max(room // BLOCK_BYTES, least))
            requests, parts = [], []
            for (claim, missing, present), blocks in zip(needs, admitted, strict=True):
                is_often = claim.wanted.reuse is Reuse.OFTEN
                is_kept = is_often and room is None and self._keeps_small
                if is_kept or (is_often and room is not None):
                    blocks.update(start // BLOCK_BYTES for start, _ in missing)
                if plan := _plan(claim, missing, present, blocks):
                    parts.append(claim.replica.add([(each.start, each.stop) for each in plan]))
                    claim.parts.append(parts[-1])
                    requests += plan
                for part in claim.parts:
                    part.is_kept |= is_kept
            arrival = loop.start(self._fetch(requests, room is not None))
            for part in parts:
                part.arrival = arrival
        return claims, arrival

    def _need(self, wanted: Ranges, is_lasting: bool) -> _Need:
        """Claim what RAM and the disk cache have."""
        replica = self._replicas.get(wanted[:3])
        if replica is None or not replica.is_sound():
            with storage_errors(f"read {self._client.url}/{wanted.key}"):
                replica = self._replicas[wanted[:3]] = Replica(wanted.size)
        spans, parts = joined([map(tuple, wanted.bounds.tolist())]), replica.parts()
        used = [part for part in parts if any(touches(spans, *span) for span in part.spans)]
        claim = Claim(replica, wanted, used, is_lasting)
        if is_lasting:
            replica.lasting_claims.add(claim)
        present = joined(part.spans for part in parts)
        missing = [*_within_blocks(without(spans, present))]
        if self._cache and missing:
            version, rest = self._cache.read(wanted, missing, replica.content)
            if len(rest) < len(missing):
                replica.note(version)
                claim.parts.append(replica.add(joined([set(missing) - set(rest)])))
                missing, present = rest, joined([present, claim.parts[-1].spans])
        return _Need(claim, missing, present)

    async def _fetch(self, requests: list[_Request], caches: bool) -> None:
        async def get(request: _Request) -> None:
            claim, start, stop, _ = request
            claim.replica.make_room(start, stop)
            target = claim.replica.content.data[start:stop]
            piece = await self._client.get_into(claim.wanted.key, start, target)
            end = start + len(piece.content)
            claim.replica.note(
                _short(piece.version), min(piece.size or end, end) if end < stop else None
            )

        mean = sum(request.stop - request.start for request in requests) // len(requests)
        at_once = min(len(requests), MOST_CONNECTIONS, _BYTES_AT_ONCE // mean)
        await loop.each(get, requests, at_once)
        if caches and any(request.blocks for request in requests):
            await asyncio.to_thread(self._write_blocks, requests)

    def _write_blocks(self, requests: list[_Request]) -> None:
        """Empties the list, which this thread may go on holding after the parts are dropped."""
        assert self._cache is not None
        while requests:
            claim, _, _, blocks = requests.pop()
            for number in blocks if claim.replica.is_sound() else ():
                block = claim.replica.content.data[number * BLOCK_BYTES :][:BLOCK_BYTES]
                self._cache.write(claim.wanted, claim.replica.version, number, block)


def _wait(claims: list[Claim]) -> bool:
    """Wait for every part, and say whether all have arrived."""
    parts = [part for claim in claims for part in claim.parts]
    arrivals = {part.arrival for part in parts if part.arrival}
    with signals.Waiting():
        wait([arrival for arrival in arrivals if not arrival.done()])
    return not any(part.has_failed() for part in parts)


def _within_blocks(spans: Iterator[tuple[int, int]]) -> Iterator[tuple[int, int]]:
    for start, stop in spans:
        while (edge := start - start % BLOCK_BYTES + BLOCK_BYTES) < stop:
            yield start, edge
            start = edge
        yield start, stop


def _admit(needs: list[_Need], count: int) -> list[set[int]]:
    """For each need, the blocks to fetch whole for the disk cache: `count` in all.

    A request costs as much as a great many bytes, so while there is room, every miss brings its
    block. After that only the most wanted do, and a store far larger than the cache does not churn
    it. Of those wanted equally, first ones win, as they hold a shard's chunk table.
    """
    admitted: list[set[int]] = [set() for _ in needs]
    wishes = Counter(
        (place, start // BLOCK_BYTES)
        for place, need in enumerate(needs if count else [])
        for start, _ in need.missing
        if need.claim.wanted.reuse is Reuse.USUAL
    )
    for place, block in sorted(wishes, key=lambda block: (-wishes[block], block[1]))[:count]:
        admitted[place].add(block)
    return admitted


def _plan(claim: Claim, missing: Spans, present: Spans, admitted: set[int]) -> list[_Request]:
    """Requests for the missing spans, with neighbours joined, that overlap nothing present."""
    requests: list[_Request] = []
    gap = 0 if claim.wanted.reuse is Reuse.RARE else _GAP_BYTES
    for start, stop in missing:
        if requests and stop <= requests[-1].stop:
            continue
        block, blocks = start // BLOCK_BYTES, []
        if block in admitted:
            whole = block * BLOCK_BYTES, min((block + 1) * BLOCK_BYTES, claim.wanted.size)
            if not touches(present, *whole):
                (start, stop), blocks = whole, [block]
        last = requests[-1] if requests else None
        is_near = last and start <= last.stop + gap and stop - last.start <= _REQUEST_BYTES
        if last and is_near and not touches(present, last.stop, start):
            requests[-1] = _Request(claim, last.start, stop, last.blocks + blocks)
        else:
            requests.append(_Request(claim, start, stop, blocks))
    return requests


def _short(version: str) -> bytes:
    return hashlib.blake2b(version.encode(), digest_size=VERSION_BYTES).digest()
