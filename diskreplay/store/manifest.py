"""Checks on what a commit says. Its checksums show only that it was written so.

Each raises `ValueError`, or whatever JSON of the wrong form leads to.
"""

import math
import re
from collections.abc import Mapping
from typing import Any

import numpy as np

from diskreplay.batch import Array
from diskreplay.index.index import Index
from diskreplay.index.records import LIVE, OPEN, STEP
from diskreplay.schema import nesting
from diskreplay.schema.field import item_bytes, varies
from diskreplay.schema.schema import Schema
from diskreplay.storage.catalog import MAX_SEGMENTS, Catalog, Segment, bounded
from diskreplay.storage.commit import Commit
from diskreplay.storage.log import MAX_CHAIN
from diskreplay.storage.tail import TAIL, longest_half

_LARGEST = 2**63 - 1


def checked_schema(stored: dict[str, Any], earlier: Schema | None) -> Schema:
    """Along a chain, a schema only gains mutable fields."""
    schema = Schema.from_json(stored)
    if sorted(nesting.names_in(schema.outline)) != sorted(schema.fields):
        raise ValueError("its fields and their nesting disagree")
    kept = {name: schema.fields.get(name) for name in earlier.fields} if earlier else {}
    if earlier and (kept, schema.stored, schema.fills) != (
        earlier.fields,
        earlier.stored,
        earlier.fills,
    ):
        raise ValueError("it changes the store's fields")
    return schema


def checked_pace(stored: Any) -> list[float] | None:
    if stored is not None and not (len(stored) == 3 and all(map(math.isfinite, stored))):
        raise ValueError("the state of its rate limit is not three numbers")
    return stored


def checked_tail(commit: Commit, schema: Schema, segment_rows: int) -> int:
    """The slots in half of the tail. No memory is taken for shapes that no bytes bear out."""
    most = longest_half(schema, segment_rows)
    half = bounded("the length of its tail", commit.header["tail_half"], most)
    if commit.has("tail/slots"):
        count = bounded("the steps in its tail", commit.sizes("tail/slots")[1] // 8, 2 * half)
        for name in schema.stored:
            field, size = schema.fields[name], commit.sizes(f"tail/values/{name}")[1]
            if not varies(field) and name not in schema.lossy and size != count * item_bytes(field):
                raise ValueError(f"its tail holds {size} bytes for {count} values of {field}")
    return half


def check_slots(commit: Commit, index: Index, first_id: int) -> None:
    """A commit holds the values of exactly those steps, from an id on, that it adds to the tail."""
    count = commit.sizes("steps/added")[1] // STEP.itemsize if commit.has("steps/added") else 0
    added = (
        index.steps.encoding.records_in(commit, "added")
        if index.steps.is_paged
        else index.steps.all()[index.steps.count - count :]
    )
    in_tail = np.flatnonzero((added["row"] >= TAIL) & (added["id"] >= first_id))
    expected = added["row"][in_tail[added["flags"][in_tail] & LIVE != 0]] - TAIL
    slots = commit.blob("tail/slots").view(np.int64) if commit.has("tail/slots") else expected[:0]
    if not np.array_equal(slots, expected):
        raise ValueError("its index is not consistent with its tail")


def check_receipt(key: str, entry: Any) -> None:
    if not re.fullmatch("[0-9a-f]{64}", entry["name"]):
        raise ValueError(f"the name of receipt {key!r:.40} is not a SHA-256")
    for lowest, highest in (entry["episodes"], *entry["origins"].values()):
        bounded("an episode's id", lowest, bounded("an episode's id", highest, _LARGEST))


def check_birth(key: str, session: Any) -> None:
    bounded("an episode's id", int(key), _LARGEST)
    if not isinstance(session, str):
        raise ValueError(f"the session of episode {key} is not text")


def check_checkpoint(newest: int, name: str, entry: Any) -> None:
    what = f"a number in checkpoint {name!r:.40}"
    base = bounded(what, entry["base"], bounded(what, entry["commit"], newest))
    bounded(f"the chain of checkpoint {name!r:.40}", entry["commit"] - base, MAX_CHAIN)
    bounded(what, entry["steps"], _LARGEST)
    if "metadata" not in entry:
        raise ValueError(f"checkpoint {name!r:.40} has no metadata")
    for start, stop in entry["segments"]:
        bounded(what, start, bounded(what, stop, MAX_SEGMENTS))


def check_retired(number: str, entry: Any) -> None:
    *numbers, digest = entry
    for each in (int(number), *numbers):
        bounded("a number of a retired page file", each, 10**12 - 1)
    if len(numbers) != 4 or len(bytes.fromhex(digest)) != 32:
        raise ValueError("a retired page file is not described in full")


def check_block(key: str, numbers: Any) -> None:
    if len(numbers) != (4 if key == "open" else 2):
        raise ValueError(f"block {key!r:.40} has {len(numbers)} numbers")
    for number in numbers if key == "open" else [int(key), *numbers]:
        bounded(f"a number in block {key!r:.40}", number, _LARGEST)
    if key == "open" and not 0 < numbers[2] <= 2**16:
        raise ValueError(f"a block cannot have {numbers[2]} steps")


def check_client(name: str, call: Any) -> None:
    bounded("the number of a client's call", call, _LARGEST)


def check_uses(number: str, differences: Any) -> None:
    if set(map(type, differences)) != {int} or min(differences) < 0 or sum(differences) > _LARGEST:
        raise ValueError("its unacknowledged uses are not ids in rising order")


def check_stream_name(number: str, name: Any) -> None:
    if type(name) not in (int, str):
        raise ValueError("its streams and their names disagree")


def check_streams(names: Mapping[str, Any], streams: Array) -> None:
    """A stream that has been forgotten has no name, no live step and no open episode."""
    needed = np.flatnonzero((streams["last"] >= 0) | (streams["ended"] == OPEN)).tolist()
    is_whole = len(set(names.values())) == len(names) and all(str(n) in names for n in needed)
    if not is_whole or not set(names) <= set(map(str, range(len(streams)))):
        raise ValueError("its streams and their names disagree")


def holds_fields(segment: Segment, schema: Schema | None) -> bool:
    """Whether it has the shards of every stored field that has no fill."""
    return schema is None or all(
        schema.has_fill(name) or segment.holds(schema.home(name), schema.fields[name])
        for name in schema.stored
    )


def check_segment(catalog: Catalog, segment: Segment, schema: Schema | None = None) -> None:
    fits = segment.number < catalog.next_shard.get("", 0) and segment.rows <= catalog.segment_rows
    if not (
        fits and holds_fields(segment, schema) and segment.shards.keys() <= catalog.specs.keys()
    ):
        raise ValueError(f"segment {segment.number} does not fit the store's layout")


def check_segments(catalog: Catalog, live: Mapping[int, int], schema: Schema | None) -> None:
    for segment in catalog.segments.values():
        check_segment(catalog, segment, schema if segment.number in live else None)
    for number, count in live.items():
        if number not in catalog.segments or count > catalog.segments[number].steps:
            raise ValueError(f"its index points to steps that segment {number} does not have")
