"""The fast way to read: compiled gathers from the mapped shards of a local store."""

import ctypes
import resource
import threading
import weakref
from collections.abc import Callable, Sequence
from functools import partial

import numpy as np

from diskreplay.backends.backend import Backend, MissingObject
from diskreplay.batch import Array
from diskreplay.errors import CorruptionError
from diskreplay.native import maps
from diskreplay.native.intrinsics import address_of, libzstd
from diskreplay.native.threads import run_in_pieces
from diskreplay.storage import gather, shard
from diskreplay.storage.array import ArraySpec
from diskreplay.storage.catalog import Catalog

# For the whole process: Linux allows 65,530 maps.
MAX_MAPS = 24_000

_PIECE_BYTES = 2**20
_PIECE_CHUNKS = 48
# Waiting for a page, 8 blocks, takes about as long as advice on 64 rows.
_REFS_A_BLOCK = 8
_MADVISE = address_of(maps.libc.madvise)
_NOTHING = np.zeros(0, np.uint8)

# Refs, and the bytes to fill with their values.
Want = tuple[Array, Array]


class _Decoder(threading.local):
    """Each thread's own zstd context and chunk buffer."""

    def __init__(self) -> None:
        zstd = libzstd()
        self.buffer = np.empty(0, np.uint8)
        self.alive = np.zeros(1)  # Dies with the thread.
        if zstd:
            self.decompress = zstd.decompress
            self.context = ctypes.CFUNCTYPE(ctypes.c_ssize_t)(zstd.create_decompressor)()
            free = ctypes.CFUNCTYPE(ctypes.c_size_t, ctypes.c_ssize_t)(zstd.free_decompressor)
            weakref.finalize(self.alive, free, self.context).atexit = False


_decoder = _Decoder()


class MappedArray:
    """One array's tables, as the kernels want them."""

    def __init__(self, spec: ArraySpec, tail: Sequence[Array]) -> None:
        self.spec = spec
        self.shards = np.zeros((0, 4), np.int64)
        self.held: dict[int, tuple[Array, Array]] = {}
        shifts = spec.chunk_rows.bit_length() - 1, spec.shard_rows.bit_length() - 1
        in_tail = (len(tail[0]), tail[0].ctypes.data, tail[-1].ctypes.data) if tail else (0, 0, 0)
        self.layout = np.array([spec.row_bytes, *shifts, shard.body_start(spec), *in_tail])
        self._tail = tail

    def enter(self, number: int, content: Array, chunks: int) -> None:
        if number >= len(self.shards):
            self.shards = np.pad(self.shards, ((0, number + 64), (0, 0)))
        checked = np.zeros(chunks, np.uint8)
        self.held[number] = content, checked
        start = content.ctypes.data
        self.shards[number] = start, start + len(content), chunks, checked.ctypes.data

    def drop(self, number: int) -> None:
        self.shards[number] = 0
        del self.held[number]


_arrays: "weakref.WeakSet[MappedArray]" = weakref.WeakSet()


class MappedReader:
    """Maps shards as they are needed. The caller makes sure that reads do not overlap."""

    def __init__(self, backend: Backend, catalog: Catalog) -> None:
        self._backend = backend
        self._catalog = catalog
        self._arrays: list[MappedArray] = []
        self._cold = True
        self._blocks_read = 0
        self.chunks_decoded = 0

    @staticmethod
    def supports(spec: ArraySpec) -> bool:
        return spec.codec is None or (spec.codec == "zstd" and libzstd() is not None)

    def open(self, spec: ArraySpec, tail: Sequence[Array]) -> MappedArray:
        self._arrays.append(MappedArray(spec, tail))
        _arrays.add(self._arrays[-1])
        return self._arrays[-1]

    def release_unlisted(self) -> None:
        """Unmap the shards that have left the catalog, so that their space comes back."""
        for array in self._arrays:
            for number in list(array.held):
                if not self._catalog.has_shard(array.spec.path, number):
                    array.drop(number)

    def read(self, requests: Sequence[tuple[MappedArray, list[Want]]]) -> None:
        if self._cold:
            for array, wants in requests:
                for refs, _ in wants:
                    self._advise(array, refs)
        for array, wants in requests:
            if array.spec.codec:
                self._decode(array, wants)
                continue
            for refs, out in wants:
                self._copy(array, refs, out)
        # Advice costs a system call a chunk, so it is given only while many reads reach the disk.
        blocks = resource.getrusage(resource.RUSAGE_SELF).ru_inblock
        since, self._blocks_read = blocks - self._blocks_read, blocks
        self._cold = since > 0 and since * _REFS_A_BLOCK > sum(len(w[0][0]) for _, w in requests)

    def _advise(self, array: MappedArray, refs: Array) -> None:
        def work(lo: int, hi: int) -> int:
            return gather.advise(array.layout, array.shards, refs, _MADVISE)

        self._run(array, refs, work, 1)

    def _copy(self, array: MappedArray, refs: Array, out: Array) -> None:
        args, pieces = (array.layout, array.shards, refs, out), len(out) // _PIECE_BYTES
        if pieces > 1 or gather.copy_raw(*args, 0, len(refs)) != gather.DONE:
            self._run(array, refs, partial(_copy_piece, array, refs, out), pieces)

    def _decode(self, array: MappedArray, wants: list[Want]) -> None:
        refs = np.concatenate([refs for refs, _ in wants])
        outs = [out for _, out in wants] + [_NOTHING]
        order = refs.argsort()
        counts = []

        def work(lo: int, hi: int) -> int:
            if len(_decoder.buffer) < array.spec.chunk_bytes:
                _decoder.buffer = np.empty(array.spec.chunk_bytes, np.uint8)
            zstd = _decoder.decompress, _decoder.context, _decoder.buffer
            counts.append(count := np.zeros(1, np.int64))
            tables = array.layout, array.shards
            return gather.decode(*tables, refs, order[lo:hi], *outs[:2], *zstd, count)

        by_bytes = (len(outs[0]) + len(outs[1])) // _PIECE_BYTES
        self._run(array, refs, work, max(by_bytes, len(wants[0][0]) // (2 * _PIECE_CHUNKS)))
        self.chunks_decoded += sum(int(count[0]) for count in counts)

    def _run(
        self, array: MappedArray, refs: Array, work: Callable[[int, int], int], pieces: int
    ) -> None:
        results = set(run_in_pieces(work, len(refs), pieces))
        if gather.UNMAPPED in results:
            self._map(array, refs)
            results = set(run_in_pieces(work, len(refs), pieces))
        if gather.UNMAPPED in results:
            name = f"{self._backend.url}/{array.spec.path}"
            raise CorruptionError(f"the index points to a row that {name} does not have")
        if (row := max(results)) != gather.DONE:
            number, offset = divmod(row, array.spec.shard_rows)
            name = self._backend.path(array.spec.key(number))
            raise shard.damaged_chunk(name, offset // array.spec.chunk_rows)

    def _map(self, array: MappedArray, refs: Array) -> None:
        rows = (refs[(refs >= 0) & (refs < gather.TAIL_REFS)] + 1) >> 1
        needed = set(np.unique(rows // array.spec.shard_rows).tolist())
        excess = sum(len(other.held) for other in list(_arrays)) + len(needed) - MAX_MAPS
        for other in sorted(self._arrays, key=lambda other: -len(other.held)):
            spare = [number for number in other.held if other is not array or number not in needed]
            for number in spare[: max(excess, 0)]:
                other.drop(number)
                excess -= 1
        for number in needed - array.held.keys():
            listed = self._catalog.shard(array.spec.path, number)
            name = self._backend.path(array.spec.key(number))
            try:
                content = maps.map_file(name, random_access=True)
            except FileNotFoundError:
                raise MissingObject(f"{name} is missing") from None
            shard.check_size(name, listed, len(content))
            array.enter(number, content, len(shard.read_index(name, array.spec, listed, content)))


def _copy_piece(array: MappedArray, refs: Array, out: Array, lo: int, hi: int) -> int:
    return gather.copy_raw(array.layout, array.shards, refs, out, lo, hi)
