"""Decoding the chunks that have no compiled codec, and those that are to be kept."""

from collections.abc import Callable, Iterator
from itertools import pairwise

import numpy as np

from diskreplay.batch import Array
from diskreplay.codecs.codec import IMAGE_BYTES
from diskreplay.codecs.lossy import LossyCodec, Target
from diskreplay.errors import CorruptionError
from diskreplay.kernels.chunks import RAW, Format
from diskreplay.kernels.rows import PIECE_BYTES
from diskreplay.native import maps
from diskreplay.native.threads import run_in_pieces
from diskreplay.storage import shard
from diskreplay.storage.array import ArraySpec
from diskreplay.storage.mapped import ROW, Job

# Fills some stretches from a chunk's stored bytes, and says whether that was intact.
Fill = Callable[[ArraySpec, Array, Array], bool]


class ChunkByChunk:
    """As a kernel's `Decoding`: it keeps the maps of a job and the batch, and needs no lock."""

    def __init__(self, job: Job, fill: Fill, batch: object, is_shared: bool = True) -> None:
        chunks, self._maps = job.array.chunks(job.stretches)
        self._job, self._fill, self._chunks, self._batch = job, fill, chunks.tolist(), batch
        self.size = len(chunks) * job.array.spec.chunk_bytes
        # Small rows cost more in Python, which threads cannot share, than in the codec.
        self._is_shared = is_shared and job.array.spec.row_bytes >= IMAGE_BYTES

    def run(self) -> int:
        """Returns a row of a damaged chunk, or -1."""
        pieces = min(4 * self.size // PIECE_BYTES * self._is_shared, len(self._chunks))
        return max(run_in_pieces(self._run, len(self._chunks), pieces))

    def _run(self, first: int, stop: int) -> int:
        array, stretches = self._job
        for address, size, lo, hi, _ in self._chunks[first:stop]:
            stored = maps.bytes_at(address, (size + shard.CRC_BYTES,))
            if not self._fill(array.spec, stored, stretches[lo:hi]):
                return int(stretches[lo, ROW])
        return -1


def scatter(spec: ArraySpec, chunk: Array, stretches: Array) -> None:
    Format(RAW, spec.chunk_rows, spec.row_bytes).scatter(chunk, stretches)


def copy_rows(spec: ArraySpec, stored: Array, stretches: Array) -> bool:
    if (chunk := shard.decode_chunk(spec, stored, _rows_in_chunk(spec, stretches))) is not None:
        scatter(spec, chunk, stretches)
    return chunk is not None


def keep_chunk(kept: dict[int, Array], spec: ArraySpec, stored: Array, stretches: Array) -> bool:
    """As `copy_rows`, and `kept` gains the whole chunk, by one of its rows."""
    if (chunk := shard.decode_chunk(spec, stored)) is not None:
        scatter(spec, chunk, stretches)
        kept[int(stretches[0, ROW])] = chunk
    return chunk is not None


def paint_rows(spec: ArraySpec, stored: Array, stretches: Array) -> bool:
    """Each picture is decoded straight into its place in the batch."""
    assert isinstance(spec.codec, LossyCodec)
    if (frames := shard.held_chunk(spec, stored)) is None:
        return False
    targets: list[Target] = []
    for start, count, address in stretches.tolist():
        pictures = maps.bytes_at(address, (count, *spec.shape))
        targets += zip(frames[start % spec.chunk_rows :], pictures, strict=False)
    return spec.codec.paint(targets)


def take_frames(column: Array, spec: ArraySpec, stored: Array, stretches: Array) -> bool:
    """For stretches of one row whose targets are places in a column."""
    if (chunk := shard.held_chunk(spec, stored)) is not None:
        column[stretches[:, 2]] = chunk[stretches[:, ROW] % spec.chunk_rows]
    return chunk is not None


def paint_tail(codec: LossyCodec, targets: list[Target]) -> None:
    """Decode frames of the tail, with each group on one thread."""
    by_group: dict[object, list[Target]] = {}
    for frame, out in targets:
        by_group.setdefault(frame and frame.chain()[0], []).append((frame, out))
    groups = list(by_group.values())

    def work(lo: int, hi: int) -> bool:
        return all(map(codec.paint, groups[lo:hi]))

    pieces = 4 * sum(out.nbytes for _, out in targets) // PIECE_BYTES
    if not all(run_in_pieces(work, len(groups), min(pieces, len(groups)))):
        raise CorruptionError(
            f"a commit is damaged: it holds a {codec.name} packet that is not one"
        )


def chunk_spans(job: Job) -> list[tuple[int, int]]:
    """Where each chunk's stretches begin and end."""
    chunks = job.stretches[:, ROW] // job.array.spec.chunk_rows
    inner = (np.flatnonzero(chunks[1:] != chunks[:-1]) + 1).tolist()
    return list(pairwise([0, *inner, len(chunks)])) if len(chunks) else []


def _rows_in_chunk(spec: ArraySpec, stretches: Array) -> Iterator[int]:
    """Each once, in order. Lazy, as most codecs do not ask."""
    rows = {row + i for row, count, _ in stretches.tolist() for i in range(count)}
    yield from sorted(row % spec.chunk_rows for row in rows)
