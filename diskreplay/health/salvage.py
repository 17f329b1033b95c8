"""Reading all that is intact in a segment, chunk by chunk."""

import hashlib
from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from diskreplay.backends.backend import Backend
from diskreplay.batch import Array
from diskreplay.errors import CorruptionError
from diskreplay.schema.field import Field, varies
from diskreplay.schema.schema import Schema
from diskreplay.storage import ragged, shard
from diskreplay.storage.array import ArraySpec, field_path
from diskreplay.storage.catalog import Catalog, Segment
from diskreplay.storage.shard import CRC_BYTES, DIGEST_BYTES, Shard

MISSING = "is missing"


class Decoded(NamedTuple):
    """A shard's problem, if any, its intact chunks, and its rows, with zeros for the others."""

    problem: str | None
    intact: Array
    rows: Array | None


class Contents(NamedTuple):
    """A segment as it is on disk.

    Attributes:
        problems: by the key of each damaged shard.
        usable: the rows at which a step has all of its values.
        columns: by home, the fields that were asked for, with a value for each row.
    """

    problems: dict[str, str]
    usable: Array
    columns: dict[str, Array]


def load_each(backend: Backend, keys: Sequence[str]) -> Iterator[Array | None]:
    """Each object's bytes, or None where it is missing."""
    done = 0
    while done < len(keys):
        try:
            for content in backend.load(keys[done:]):
                done += 1
                yield content
        except FileNotFoundError:
            done += 1
            yield None


def problem_in(error: CorruptionError) -> str:
    """An error's message without the object's name."""
    text = str(error)
    _, found, why = text.partition(" is damaged: ")
    return f"is damaged: {why}" if found else MISSING if text.endswith(MISSING) else text


def read_segment(
    backend: Backend,
    catalog: Catalog,
    schema: Schema,
    segment: Segment,
    wanted: Collection[str],
    is_pinned: bool,
) -> Contents:
    """`wanted` are homes. A field that was dropped matters only while a checkpoint may need it."""
    fields = {h: f for h, f in catalog.stored_fields(schema).items() if segment.holds(h, f)}
    listed = list(catalog.shards_of(segment))
    keys = [spec.key(each.number) for spec, each in listed]
    kept = {field_path(home) + part for home in wanted for part in ("", "/values")}
    kept |= {f"{field_path(home)}/offsets" for home in fields}
    shards = {
        key: decode(spec, each, content, keep=spec.path in kept)
        for key, (spec, each), content in zip(keys, listed, load_each(backend, keys), strict=True)
    }
    usable, columns, current = np.ones(segment.rows, bool), {}, schema.by_home()
    paired = set(map(schema.home, schema.successors))
    for home, field in fields.items():
        if home not in current and not is_pinned:
            continue
        if varies(field):
            intact, column = _read_ragged(catalog, home, field, segment, shards, home in wanted)
        else:
            spec = catalog.specs[field_path(home)]
            intact, column = fitted(spec, shards.get(spec.key(segment.number)), segment.rows)
        usable &= intact
        if home in paired or home not in current:
            usable &= np.append(intact[1:], home not in paired)
        if home in wanted and column is not None:
            columns[home] = column
    problems = {key: each.problem for key, each in shards.items() if each.problem}
    return Contents(problems, usable, columns)


def decode(spec: ArraySpec, listed: Shard, content: Array | None, keep: bool) -> Decoded:
    intact = np.zeros(spec.chunks_per_shard, bool)
    content, problem = (np.zeros(0, np.uint8), MISSING) if content is None else (content, None)
    try:
        shard.verify_shard("", spec, listed, content)
        spans = _spans(spec, listed, content)
    except CorruptionError as error:
        problem, spans = problem or problem_in(error), _surviving_spans(spec, listed, content)
    rows = shard.blank_rows(spec, len(spans) * spec.chunk_rows) if keep else None
    for number, (start, size) in enumerate(spans):
        chunk = shard.held_chunk(spec, content[start : start + size])
        intact[number] = chunk is not None
        if chunk is None:
            problem = problem or problem_in(shard.damaged_chunk("", number))
        elif rows is not None:
            rows[number * spec.chunk_rows :][: spec.chunk_rows] = chunk
    return Decoded(problem, intact, rows)


def own_listing(spec: ArraySpec, number: int, content: Array) -> Shard:
    """What a shard says of itself, for one that no commit lists."""
    start = shard.body_start(spec)
    return Shard(number, len(content), bytes(content[start - DIGEST_BYTES : start]).hex())


def _spans(spec: ArraySpec, listed: Shard, content: Array) -> list[list[int]]:
    """Each chunk's start and size."""
    return [[a, b - a] for a, b in pairwise(shard.read_edges("", spec, listed, content).tolist())]


def _surviving_spans(spec: ArraySpec, listed: Shard, content: Array) -> list[list[int]]:
    """Where a damaged shard's chunks should be. Each still has to pass its own checksum."""
    with suppress(CorruptionError):
        return _spans(spec, listed, content)
    start, own = shard.body_start(spec), own_listing(spec, listed.number, content)
    if hashlib.sha256(content[start:].data).hexdigest() != listed.digest:
        with suppress(CorruptionError):
            _spans(spec, own, content)
            return []  # Another shard has taken its place: good chunks, but not ours.
    spans: list[list[int]] = []
    while start < len(content) and len(spans) < spec.chunks_per_shard:
        size = _chunk_size(spec, content[start:]) or _indexed_size(content, len(spans), start)
        if not size:
            break
        spans.append([start, size])
        start += size
    return spans


def _chunk_size(spec: ArraySpec, rest: Array) -> int:
    """The size of the chunk that `rest` starts with, from the chunk alone. 0 if it is damaged."""
    size = spec.codec.stored_size(rest, spec.chunk_bytes) + CRC_BYTES
    is_sure = not spec.codec.compresses or shard.held_chunk(spec, rest[:size]) is not None
    return size if is_sure else 0


def _indexed_size(content: Array, number: int, start: int) -> int:
    """A chunk's size by a damaged index, if that agrees on where the chunk and the next begin."""
    entries = content[16 * number :][:24].tobytes().ljust(24, b"\0")
    offset, size, following = np.frombuffer(entries, "<i8").tolist()
    return size if offset == start and size > 0 and following == start + size else 0


def fitted(spec: ArraySpec, decoded: Decoded | None, rows: int) -> tuple[Array, Array | None]:
    """Which of the first `rows` rows are intact, and those rows. Empty values have no shard."""
    if decoded is None:
        return np.full(rows, not spec.row_bytes), shard.blank_rows(spec, rows)
    intact, values = decoded.intact.repeat(spec.chunk_rows)[:rows], decoded.rows
    if values is not None and len(values) < rows:
        values = np.concatenate([values, shard.blank_rows(spec, rows - len(values))])
    return intact, None if values is None else values[:rows]


def _read_ragged(
    catalog: Catalog,
    home: str,
    field: Field,
    segment: Segment,
    shards: dict[str, Decoded],
    keep: bool,
) -> tuple[Array, Array | None]:
    offsets, spec = (catalog.specs[f"{field_path(home)}/{part}"] for part in ("offsets", "values"))
    intact, bounds = fitted(offsets, shards.get(offsets.key(segment.number)), segment.rows)
    assert bounds is not None
    numbers = [each.number for each in segment.shards[spec.path]]
    pieces = [shards[spec.key(number)] for number in numbers]
    starts, stops = (bounds - (numbers[0] * spec.shard_rows if numbers else 0)).T
    intact &= stops >= starts
    if spec.row_bytes:
        is_lost = ~np.concatenate([*(piece.intact for piece in pieces), [False]])
        lost_before = np.concatenate([[0], np.cumsum(is_lost)])
        edges = np.clip([starts // spec.chunk_rows, -(-stops // spec.chunk_rows)], 0, len(is_lost))
        is_whole = (starts >= 0) & (starts < (len(is_lost) - 1) * spec.chunk_rows)
        intact &= (stops == starts) | (is_whole & (lost_before[edges[0]] == lost_before[edges[1]]))
    if not keep:
        return intact, None
    lengths = np.where(intact, stops - starts, 0)
    filled = [fitted(spec, piece, spec.shard_rows)[1] for piece in pieces]
    flat = b"".join(rows.tobytes() for rows in filled if rows is not None)
    spans = (np.stack([starts, starts + lengths], axis=1) * spec.row_bytes).tolist()
    packed = np.frombuffer(b"".join(flat[start:stop] for start, stop in spans), np.uint8)
    return intact, ragged.unpack(field, packed, lengths)
