"""Reading a store in bulk, beside any writer. Other packages need nothing of the index but this."""

import hashlib
import json
import warnings
from collections.abc import Callable, Collection, Iterator, Sequence
from functools import cache, cached_property
from typing import Any, NamedTuple, Self

import numpy as np

from diskreplay.base.conditions import Conditions
from diskreplay.base.urls import absolute_url
from diskreplay.batch import Array
from diskreplay.errors import UsageError
from diskreplay.index import records as r
from diskreplay.index.index import Index
from diskreplay.schema.facts import Facts
from diskreplay.schema.field import step_bytes, varies
from diskreplay.schema.schema import Columns, Schema
from diskreplay.storage.ragged import value_size
from diskreplay.store.config import Request
from diskreplay.store.matcher import Matcher, doubt_about
from diskreplay.store.receipts import History
from diskreplay.store.recovery import open_store
from diskreplay.store.state import State
from diskreplay.store.tags import dataset_metadata

BLOCK_BYTES = 2**24
MAX_BLOCK_STEPS = 2**17

ENDINGS = r.ENDINGS

_CACHE_BYTES = 64 * 10**6
_FIRST_RAGGED_BLOCK = 16


class StepList(NamedTuple):
    """Steps as the index has them."""

    ids: Array
    episodes: Array
    flags: Array
    priorities: Array

    @property
    def follows_gap(self) -> Array:
        """Which steps have lost the one before them in their episode."""
        return self.flags & (r.GAP_BEFORE | r.FIRST) == r.GAP_BEFORE

    @property
    def precedes_gap(self) -> Array:
        return self.flags & (r.GAP_AFTER | r.LAST) == r.GAP_AFTER

    def take(self, rows: Any) -> "StepList":
        return StepList(*(column[rows] for column in self))


class Scan:
    """Each list is that of one commit. A read may find that a writer has since removed steps.

    Opening reads no list, so a command that names a few steps or episodes costs only those.
    """

    def __init__(self, url: str, checkpoint: str | None = None) -> None:
        request = Request(absolute_url(url), "r", cache_bytes=_CACHE_BYTES, checkpoint=checkpoint)
        self._store = open_store(request)
        self.address, self.url = url, self._store.backend.url  # Only the second is fit to show.
        self._metadata: dict[str, Any] = {}  # These two are of the episodes that were listed.
        self._stream_names: dict[str, int | str] = {}
        self._store.run(self._describe)

    def _describe(self, state: State) -> None:
        self.evicts, self.max_bytes = state.config.evicts, state.config.max_bytes
        self.uid, self.added = state.uid, int(state.index.counters[r.ADDED])
        self.commit, self.size, self.sampler = state.digest, len(state.index), state.config.sampler
        self.schema: Schema | None = state.schema
        self.known_fields, self.checkpoints = dict(state.known_fields), dict(state.checkpoints)
        self._dataset_metadata = dataset_metadata(state)

    @cached_property
    def episodes(self) -> Array:
        """A record for each, oldest first, with its `id`, `live` steps, `stream` and how it
        `ended`, as an index into `ENDINGS`."""
        return self.episodes_in(range(2**63))

    @cached_property
    def interrupted(self) -> set[int]:
        """The ids of the episodes that a crash left open, if the store has no writer."""
        return set(self._store.interrupted_episodes())

    def episodes_in(self, ids: range) -> Array:
        """As `episodes`, for a range of ids."""

        def listing(state: State) -> Array:
            records = state.index.episode_records(ids)
            if state.episode_metadata.is_paged or state.episode_metadata:
                self._metadata |= state.episode_metadata.some(map(str, records["id"].tolist()))
            self._stream_names |= state.stream_names.some(map(str, np.unique(records["stream"])))
            return records

        return self._store.run(listing)

    @cached_property
    def facts(self) -> Facts:
        return Facts(
            self._dataset_metadata,
            lambda: map(self.metadata, self.episodes["id"].tolist()),
            self.url,
        )

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self._store.close()

    def metadata(self, episode_id: int) -> Any:
        return self._metadata.get(str(episode_id), {})

    def find(self, where: Conditions) -> Array:
        """The ids of the episodes that meet some conditions."""
        ids, doubt = self._store.run(
            lambda state: (
                Matcher(self._store.values, state, where).ids(),
                doubt_about([state], where),
            )
        )
        if doubt:
            warnings.warn(doubt, stacklevel=2)
        return ids

    def births(self, episode_ids: Array) -> list[str]:
        """The session of the writer that began each episode, or "" if that is not remembered."""
        known = self._store.run(lambda state: sorted((int(k), v) for k, v in state.births.items()))
        sessions = ["", *(session for _, session in known)]
        places = np.searchsorted([first for first, _ in known], episode_ids, "right")
        return [sessions[at] for at in places.tolist()]

    def history(self) -> History:
        return self._store.run(lambda state: History(self._store.backend, state))

    def files(self, ids: Array, ends: Array) -> list[str]:
        """For stretches of steps, a digest of the segments that hold each, or "" if not all do."""

        def listing(state: State) -> list[str]:
            index, segments = state.index, state.catalog.segments
            if ((positions := index.find(ids)) < 0).any():
                raise self.overtaken()
            numbers = index.describe(positions).refs >> 1 >> index.segment_shift

            @cache
            def digest(held: tuple[int, ...]) -> str:
                if not all(number in segments for number in held):
                    return ""
                text = json.dumps([segments[number] for number in held], sort_keys=True)
                return hashlib.sha256(text.encode()).hexdigest()[:16]

            return [
                digest(tuple(sorted({*each.tolist()}))) for each in np.split(numbers, ends[:-1])
            ]

        return self._store.run(listing)

    def overtaken(self) -> UsageError:
        return UsageError(
            f"the writer of {self.url} removed steps while they were being read; "
            "`diskreplay copy` takes a snapshot to work from"
        )

    def stream_name(self, number: int) -> int | str:
        return self._stream_names[str(number)]

    def fields(self, names: Sequence[str] | None = None) -> list[str]:
        """The fields with these names, or nested under them. None is all."""
        return self.schema.select(names) if self.schema else []

    def steps(self, episode_ids: Array | None = None) -> StepList:
        """All steps, oldest first, or those of some episodes, one episode after another."""

        def positions(index: Index) -> Array:
            if episode_ids is None:
                return index.live_positions()
            records = index.find_episodes(episode_ids)
            return index.episode_positions(records[records >= 0])

        return self._list(positions)

    def steps_in(self, ids: range) -> StepList:
        """The steps in a range of ids, oldest first."""

        def positions(index: Index) -> Array:
            edges = (min(edge, index.next_id) for edge in (ids.start, ids.stop))
            return index.live_positions(*map(index.position_from, edges))

        return self._list(positions)

    def newest_steps(self, count: int) -> StepList:
        return self._list(
            lambda index: index.live_positions(
                index.start_of_newest(index.head, index.steps.count, min(count, len(index)))
            )
        )

    def oldest_step(self) -> StepList:
        return self._list(lambda index: np.arange(index.head, index.head + min(len(index), 1)))

    def _list(self, choose: Callable[[Index], Array]) -> StepList:
        def listing(state: State) -> StepList:
            index = state.index
            index.steps.load(positions := choose(index))
            columns = (index.steps.column(name, positions) for name in ("id", "episode", "flags"))
            return StepList._make([*columns, index.priorities.read(positions)])

        return self._store.run(listing)

    def blocks(
        self, ids: Array, names: list[str], encoded: Collection[str] = ()
    ) -> Iterator[tuple[Array, Columns]]:
        """Blocks of bounded size: which of `ids` are still there, and their flat columns.

        Lossy fields that are named in `encoded` come as frames, which a store takes unchanged.
        """
        if self.schema is None:
            return
        fields = [self.schema.fields[name] for name in names]
        ragged = [name for name, field in zip(names, fields, strict=True) if varies(field)]
        fixed = max(step_bytes(fields), BLOCK_BYTES // MAX_BLOCK_STEPS)
        start, count = 0, max(BLOCK_BYTES // fixed, 1)
        count = min(count, _FIRST_RAGGED_BLOCK) if ragged else count
        while start < len(ids):
            rows, columns = self._read(ids[start : start + count], names, encoded)
            extra = sum(value_size(value) for name in ragged for value in columns[name])
            yield start + rows, columns
            start += count
            count = max(min(BLOCK_BYTES // (fixed + extra // count), 4 * count), 1)

    def _read(
        self, ids: Array, names: list[str], encoded: Collection[str]
    ) -> tuple[Array, Columns]:
        def read(state: State) -> tuple[Array, Columns]:
            positions = state.index.find(ids)
            rows = np.flatnonzero(positions >= 0)
            return rows, self._store.values.read_encoded(names, positions[rows], encoded)

        return self._store.run(read)


def ending(record: Any) -> str:
    return ENDINGS[record["ended"]]
