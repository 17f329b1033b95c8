"""A store opened to be read in bulk, beside any writer."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple, Self

import numpy as np

from diskreplay.batch import Array
from diskreplay.buffer import open as open_store
from diskreplay.errors import UsageError
from diskreplay.index import records as r
from diskreplay.schema.field import varies
from diskreplay.schema.schema import Columns, Schema
from diskreplay.storage.ragged import value_size
from diskreplay.storage.tail import step_bytes
from diskreplay.store.population import Draws

BLOCK_BYTES = 2**24
MAX_BLOCK_STEPS = 2**17

_FIRST_RAGGED_BLOCK = 16


class Listing(NamedTuple):
    """Steps as the index has them."""

    ids: Array
    episodes: Array
    flags: Array
    priorities: Array

    def take(self, rows: Any) -> "Listing":
        return Listing(*(column[rows] for column in self))


class Source:
    """Lists are those of one commit. A read may find that a writer has since removed some steps."""

    def __init__(self, url: str) -> None:
        self.buffer = open_store(url, "r", cache="64MB")
        self.address, self.url = url, self.buffer.url  # Only the second is fit to show.
        self._state = self.buffer._run(lambda draws: draws.store.state)
        self.commit = self._state.digest
        self.schema: Schema | None = self._state.schema
        self.checkpoints = dict(self._state.checkpoints)
        self._metadata = dict(self._state.episode_metadata)
        self._stream_names = dict(self._state.stream_names)
        records = self._state.index.episode_records()
        self.episodes: Array = records[records["live"] > 0]

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.buffer.close()

    def metadata(self, episode_id: int) -> Any:
        return self._metadata.get(str(episode_id), {})

    def stream_name(self, number: int) -> int | str:
        return self._stream_names[str(number)]

    def fields(self, names: Sequence[str] | None = None) -> list[str]:
        """The fields with these names, or nested under them. None is all."""
        return self.schema.select(names) if self.schema else []

    def steps(self, episode_ids: Array | None = None) -> Listing:
        """All steps, oldest first, or those of some episodes, one episode after another."""

        def listing(draws: Draws) -> Listing:
            index = draws.store.state.index
            if episode_ids is None:
                positions = index.live_positions()
            else:
                records = index.find_episodes(episode_ids)
                positions = index.episode_positions(records[records >= 0])
            columns = (index.steps.data[name][positions] for name in ("id", "episode", "flags"))
            return Listing._make([*columns, index.priorities.read(positions)])

        return self.buffer._run(listing)

    def scan(self, ids: Array, names: list[str]) -> Iterator[tuple[Array, Columns]]:
        """Blocks of bounded size: which of `ids` are still there, and their flat columns."""
        if self.schema is None:
            return
        fields = [self.schema.fields[name] for name in names]
        ragged = [name for name, field in zip(names, fields, strict=True) if varies(field)]
        fixed = max(step_bytes(fields), BLOCK_BYTES // MAX_BLOCK_STEPS)
        start, count = 0, max(BLOCK_BYTES // fixed, 1)
        count = min(count, _FIRST_RAGGED_BLOCK) if ragged else count
        while start < len(ids):
            rows, columns = self._read(ids[start : start + count], names)
            extra = sum(value_size(value) for name in ragged for value in columns[name])
            yield start + rows, columns
            start += count
            count = max(min(BLOCK_BYTES // (fixed + extra // count), 4 * count), 1)

    def _read(self, ids: Array, names: list[str]) -> tuple[Array, Columns]:
        def read(draws: Draws) -> tuple[Array, Columns]:
            positions = draws.store.state.index.find(ids)
            rows = np.flatnonzero(positions >= 0)
            return rows, draws.store.read_columns(names, positions[rows])

        return self.buffer._run(read)


def chosen(known: Array, wanted: Sequence[range], noun: str) -> Array:
    """Those of the sorted ids that lie in the ranges, in the order asked. Each must hold one."""
    parts = [known[:0]]
    for span in wanted:
        first = np.searchsorted(known, span.start)
        parts.append(known[first : np.searchsorted(known, span.stop - 1, "right")])
        if not len(parts[-1]):
            name = span.start if span.stop - span.start == 1 else f"in {span.start}-{span.stop - 1}"
            held = f"{len(known):,}, from {known[0]} to {known[-1]}" if len(known) else "none"
            raise UsageError(f"there is no {noun} {name} (the store has {held})")
    ids = np.concatenate(parts)
    return ids[np.sort(np.unique(ids, return_index=True)[1])]


def ending(record: Any) -> str:
    return r.ENDINGS[record["ended"]]
