"""Serving many small ranges with few requests.

A request costs as much as a great many bytes. So while the disk cache has room, a miss fetches
the whole block around it, and the small fields of a segment arrive in one request each. Once the
cache is full, only the few most wanted blocks of a read are let in, and the other misses are
fetched exactly: a store far larger than the cache does not churn it.
"""

import hashlib
from collections import OrderedDict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from diskreplay.backends.backend import Span
from diskreplay.backends.remote import loop
from diskreplay.backends.remote.client import Client
from diskreplay.backends.remote.disk_cache import VERSION_BYTES, DiskCache, block_name
from diskreplay.backends.remote.driver import Body, ranges

BLOCK_BYTES = 2**18 - 32  # With its header, a block fills whole pages.
GAP_BYTES = 2**16
REQUESTS_AT_ONCE = 64

_REQUEST_BYTES = 4 * 2**20
_BYTES_AT_ONCE = 64 * 2**20
_ADMITTED_WHEN_FULL = 8
_MOST_VERSIONS = 2**18

# A span's bytes by where they start. None stands for bytes of the wrong version.
_Parts = dict[int, bytes | None]


class _Block(NamedTuple):
    key: str
    tag: str
    number: int


class _Need(NamedTuple):
    """The part of a span that lies in one block. `place` is the span's, among those asked for."""

    place: int
    start: int
    stop: int


class _Request(NamedTuple):
    key: str
    tag: str
    start: int
    stop: int
    needs: list[_Need]
    admitted: list[_Block]


class SpanReader:
    """Only an object's start ties it to its tag, and the caller checks that before it reads on.

    So we note the server's version of each start that we serve. Bytes from any other version,
    as after someone has wiped the store and made another, come back as an empty span.
    """

    def __init__(self, client: Client, cache: DiskCache | None) -> None:
        self._client = client
        self._cache = cache
        self._versions: OrderedDict[tuple[str, str], bytes] = OrderedDict()

    def read(self, spans: Sequence[Span]) -> list[bytes]:
        for span in spans:
            if span.start == 0:
                self._versions.pop((span.key, span.tag), None)
        parts: list[_Parts] = [{} for _ in spans]
        missing = {
            block: needs
            for block, needs in _needs_by_block(spans).items()
            if not self._read_cached(block, needs, parts)
        }
        if missing:
            self._fetch(list(self._plan(missing)), parts)
        return [_joined(found) for found in parts]

    def forget(self, spans: Sequence[Span]) -> None:
        if self._cache:
            for block in _needs_by_block(spans):
                self._cache.drop(self._name(block))

    def remember(self, key: str, tag: str, version: str, body: Body) -> None:
        """Cache an object that we have just written, so that we need not download it."""
        if self._cache:
            for number, bounds in enumerate(ranges(0, body.size, BLOCK_BYTES)):
                name = self._name(_Block(key, tag, number))
                self._cache.write(name, _short(version), body.cut(*bounds))

    def _read_cached(self, block: _Block, needs: list[_Need], parts: list[_Parts]) -> bool:
        if not (self._cache and block.tag):
            return False
        base = block.number * BLOCK_BYTES
        found = self._cache.read(
            self._name(block), [(n.start - base, n.stop - base) for n in needs]
        )
        if found is None or not self._is_expected(block.key, block.tag, found[0]):
            return False
        for need, content in zip(needs, found[1], strict=True):
            parts[need.place][need.start] = content
        return True

    def _plan(self, missing: dict[_Block, list[_Need]]) -> Iterator[_Request]:
        """Requests that cover the needs, with neighbours joined."""
        admitted, wanted = self._admit(missing), []
        for block, needs in missing.items():
            key, tag, base = block.key, block.tag, block.number * BLOCK_BYTES
            if block in admitted:
                wanted.append(_Request(key, tag, base, base + BLOCK_BYTES, [*needs], [block]))
            else:
                wanted += [_Request(key, tag, n.start, n.stop, [n], []) for n in needs]
        last, *others = sorted(wanted, key=lambda request: request[:4])
        for request in others:
            is_near = request[:2] == last[:2] and request.start <= last.stop + GAP_BYTES
            if is_near and request.stop - last.start <= _REQUEST_BYTES:
                last.needs.extend(request.needs)
                last.admitted.extend(request.admitted)
                last = last._replace(stop=max(last.stop, request.stop))
            else:
                yield last
                last = request
        yield last

    def _admit(self, missing: dict[_Block, list[_Need]]) -> set[_Block]:
        """Of blocks that are wanted equally, first ones win: small fields have no other."""
        room = self._cache.room() if self._cache else None
        if room is None:
            return set()
        tagged = (block for block in missing if block.tag)
        ranked = sorted(tagged, key=lambda block: (-len(missing[block]), block.number))
        return set(ranked[: max(room // BLOCK_BYTES, _ADMITTED_WHEN_FULL)])

    def _fetch(self, requests: list[_Request], parts: list[_Parts]) -> None:
        jobs = ((self._client.get(r.key, r.start, r.stop), r.stop - r.start) for r in requests)
        pieces = loop.run_ahead(jobs, REQUESTS_AT_ONCE, _BYTES_AT_ONCE)
        for request, piece in zip(requests, pieces, strict=True):
            version, content = _short(piece.version), piece.content
            is_good = not content or self._is_expected(request.key, request.tag, version)
            for place, start, stop in request.needs:
                part = content[start - request.start : stop - request.start]
                parts[place][start] = part if is_good else None
            for block in request.admitted if is_good else ():
                at = block.number * BLOCK_BYTES - request.start
                if self._cache and at < len(content):
                    self._cache.write(self._name(block), version, content[at : at + BLOCK_BYTES])

    def _is_expected(self, key: str, tag: str, version: bytes) -> bool:
        if len(self._versions) > _MOST_VERSIONS:
            self._versions.popitem(last=False)
        return not tag or self._versions.setdefault((key, tag), version) == version

    def _name(self, block: _Block) -> str:
        return block_name(self._client.url, BLOCK_BYTES, *block)


def _needs_by_block(spans: Sequence[Span]) -> dict[_Block, list[_Need]]:
    needs: dict[_Block, list[_Need]] = {}
    for place, (key, start, stop, tag) in enumerate(spans):
        while start < stop:
            number = start // BLOCK_BYTES
            end = min(stop, (number + 1) * BLOCK_BYTES)
            needs.setdefault(_Block(key, tag, number), []).append(_Need(place, start, end))
            start = end
    return needs


def _joined(parts: _Parts) -> bytes:
    good = [part for _, part in sorted(parts.items()) if part is not None]
    return b"".join(good) if len(good) == len(parts) else b""


def _short(version: str) -> bytes:
    return hashlib.blake2b(version.encode(), digest_size=VERSION_BYTES).digest()
