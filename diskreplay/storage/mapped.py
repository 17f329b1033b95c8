"""The shards that a reader has mapped, as the tables that its kernels read."""

import weakref
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import filterfalse, islice
from typing import NamedTuple

import numpy as np

from diskreplay.backends.backend import Backend, Hold, Mapped, MissingObject, Ranges, Reuse
from diskreplay.batch import Array
from diskreplay.errors import CorruptionError
from diskreplay.kernels.rows import Column
from diskreplay.storage import shard
from diskreplay.storage.array import ArraySpec
from diskreplay.storage.cache import HotCache
from diskreplay.storage.catalog import Catalog

# For the whole process: Linux allows 65,530 maps.
MAX_MAPS = 24_000
# A field is small if a row has at most this, which is less than a request's headers.
SMALL_ROW_BYTES = 512
# A stretch is some consecutive rows of one chunk: the first, their count, and where they go.
ROW = 0


@dataclass
class _Held:
    """A shard's verified index, which outlasts its map."""

    edges: Array
    version: bytes
    mapped: Mapped | None = None


class MappedArray(Column):
    """One array's shards. `tail` is its columns there: its own, and its `next_obs`'s."""

    def __init__(self, spec: ArraySpec, tail: Sequence[Array], budget: Array | None) -> None:
        super().__init__(spec, tail, budget if spec.format and spec.format.has_listings else None)
        self.spec = spec
        self.held: dict[int, _Held] = {}
        self.head = np.array([[0, shard.body_start(spec)]])
        _arrays[id(self)] = self

    def shards_of(self, stretches: Array) -> list[int]:
        return _distinct(stretches[:, ROW] // self.spec.shard_rows).tolist()

    def enter(self, number: int, mapped: Mapped) -> None:
        held = self.held[number]
        self.point_at(number, mapped.content, held.edges, mapped.bounds)
        held.mapped = mapped

    def unmap(self, number: int) -> None:
        self.forget(number)
        self.held[number].mapped = None

    def drop(self, number: int) -> None:
        self.forget(number)
        self.held.pop(number, None)


_arrays: weakref.WeakValueDictionary[int, MappedArray] = weakref.WeakValueDictionary()


class Job(NamedTuple):
    """Stretches to read from an array, sorted by row."""

    array: MappedArray
    stretches: Array


class Mapper:
    """Maps shards as reads need them. Call `finish` after each read that used `map`.

    In a bucket, the smallest fields are fetched whole, as many as fit in half of `cache`.
    """

    def __init__(self, backend: Backend, catalog: Catalog, cache: HotCache) -> None:
        self.arrays: dict[str, MappedArray] = {}
        self._backend = backend
        self._catalog = catalog
        self._cache = cache
        self._small: set[str] = set()
        self._revocations = 0
        self._copied: list[tuple[MappedArray, int]] = []
        self._doubted: set[str] = set()

    def map(self, jobs: Sequence[Job]) -> None:
        """Map every chunk that the jobs need. A bucket serves all arrays in each round.

        A shard's index takes one round and its chunks another, unless they came with it.
        """
        self._choose_small()
        while True:
            self.release_revoked()
            lacking = [(job, n) for job in jobs for n in job.array.lacking(job.stretches)]
            if not lacking:
                return
            self._make_room(jobs, len(lacking))
            self._map_round(lacking)

    def hold(self, jobs: Sequence[Job], is_lasting: bool) -> Hold:
        """Start to fetch the jobs' chunks. This waits only for the indexes of new shards."""
        self._choose_small()
        self.release_revoked()
        # What is mapped now may be so only for another hold, which a lasting one must outlive.
        choose = MappedArray.shards_of if is_lasting else MappedArray.lacking
        shards = [(job, n) for job in jobs for n in choose(job.array, job.stretches)]
        try:
            while new := [(job, n) for job, n in shards if n not in job.array.held]:
                self._make_room(jobs, len(new))
                heads = self._backend.hold([self._wanted(job, n) for job, n in new], is_lasting)
                self._map_round(new)
                del heads
            return self._backend.hold([self._wanted(job, n) for job, n in shards], is_lasting)
        finally:
            self.finish()

    def doubt_chunk(self, array: MappedArray, row: int) -> None:
        number, offset = divmod(row, array.spec.shard_rows)
        error = shard.damaged_chunk(self._name(array, number), offset // array.spec.chunk_rows)
        self._doubt(array, number, error)

    def finish(self) -> None:
        self._doubted.clear()
        while self._copied:
            array, number = self._copied.pop()
            held = array.held.get(number)
            if held and held.mapped and held.mapped.permit is None:
                array.unmap(number)

    def release_revoked(self) -> None:
        if (revocations := self._backend.revocations()) != self._revocations:
            for array in self.arrays.values():
                for number, held in array.held.items():
                    if held.mapped and held.mapped.permit and held.mapped.permit.is_revoked:
                        array.unmap(number)
            self._revocations = revocations

    def release_unlisted(self) -> None:
        """Unmap the shards that have left the catalog, so that their space comes back."""
        for array in self.arrays.values():
            for number in list(array.held):
                if not self._catalog.has_shard(array.spec.path, number):
                    array.drop(number)

    def _map_round(self, shards: list[tuple[Job, int]]) -> None:
        try:
            found = self._backend.map([self._wanted(job, number) for job, number in shards])
        except FileNotFoundError as error:
            raise MissingObject(f"{self._backend.url}/{error.filename} is missing") from None
        for (job, number), mapped in zip(shards, found, strict=True):
            try:
                self._enter(job.array, number, mapped)
            except CorruptionError as error:
                self._doubt(job.array, number, error)

    def _choose_small(self) -> None:
        if self._backend.is_local:
            return
        sizes, small, total = self._catalog.stored_bytes, set(), 0
        paths = [path for path, a in self.arrays.items() if a.spec.row_bytes <= SMALL_ROW_BYTES]
        for size, path in sorted((sizes.get(path, 0), path) for path in paths):
            if total + size <= self._cache.budget // 2:
                small.add(path)
                total += size
        for array in (self.arrays[path] for path in self._small - small if path in self.arrays):
            for number in array.held:  # The field has outgrown its place.
                array.unmap(number)
        self._small, self._cache.lent = small, total * self._backend.keeps_in_ram

    def _wanted(self, job: Job, number: int) -> Ranges:
        spec, held = job.array.spec, job.array.held.get(number)
        head = self._head(job.array, number)
        if held is None:
            return head
        rows, first = job.stretches[:, ROW], number * spec.shard_rows
        lo, hi = rows.searchsorted([first, first + spec.shard_rows])
        chunks = _distinct((rows[lo:hi] - first) // spec.chunk_rows)
        if chunks[-1] >= len(held.edges) - 1:
            name = self._name(job.array, number)
            raise CorruptionError(f"the index points to a row that {name} does not have")
        runs: Array = chunks[:, None] + (0, 1)
        if len(chunks) > 1:  # Neighbours make one range.
            is_edge = np.ones(runs.shape, bool)
            is_edge[1:, 0] = is_edge[:-1, 1] = runs[1:, 0] != runs[:-1, 1]
            runs = runs[is_edge].reshape(-1, 2)
        return head._replace(bounds=held.edges[runs])

    def _head(self, array: MappedArray, number: int) -> Ranges:
        spec, listed = array.spec, self._catalog.shard(array.spec.path, number)
        if listed.size <= shard.body_start(spec):
            name = self._name(array, number)
            raise CorruptionError(f"{name} is damaged: it is listed with no room for a chunk")
        reuse = Reuse.OFTEN if spec.path in self._small else Reuse.USUAL
        return Ranges(spec.key(number), listed.digest, listed.size, array.head, reuse)

    def _enter(self, array: MappedArray, number: int, mapped: Mapped) -> None:
        """Only a shard's head ties it to its commit, so the rest must be of the same version."""
        name, listed = self._name(array, number), self._catalog.shard(array.spec.path, number)
        shard.check_size(name, listed, len(mapped.content))
        if number not in array.held:
            edges = shard.read_edges(name, array.spec, listed, mapped.content)
            array.held[number] = _Held(edges, mapped.version)
        elif mapped.version != array.held[number].version:
            raise CorruptionError(f"{name} is damaged: it was replaced while it was being read")
        array.enter(number, mapped)
        if mapped.permit is None:
            self._copied.append((array, number))

    def _doubt(self, array: MappedArray, number: int, error: CorruptionError) -> None:
        """The damage may be in a cached copy alone, so each read starts a shard afresh once."""
        head = self._head(array, number)
        array.drop(number)
        self._backend.forget(head)
        if head.key in self._doubted:
            raise error
        self._doubted.add(head.key)

    def _make_room(self, jobs: Sequence[Job], count: int) -> None:
        # Unlike a pass over the values, this is safe while another thread reads another store.
        held = sum(len(array.held) for ref in _arrays.valuerefs() if (array := ref()))
        excess = held + count - MAX_MAPS
        if excess <= 0:
            return
        needed = {array: set(array.shards_of(stretches)) for array, stretches in jobs}
        by_count = sorted(self.arrays.values(), key=lambda array: len(array.held))
        for others, array in enumerate(by_count):
            spare = filterfalse(needed.get(array, set()).__contains__, array.held)
            for number in list(islice(spare, -(-excess // (len(by_count) - others)))):
                array.drop(number)
                excess -= 1

    def _name(self, array: MappedArray, number: int) -> str:
        return f"{self._backend.url}/{array.spec.key(number)}"


def _distinct(values: Array) -> Array:
    """Of sorted values, for a fraction of what `np.unique` costs."""
    is_new = np.ones(len(values), bool)
    is_new[1:] = values[1:] != values[:-1]
    return values[is_new]
