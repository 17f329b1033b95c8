"""The steps that an episode had when it was opened."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from diskreplay.batch import Array
from diskreplay.errors import UsageError
from diskreplay.viewer import sources
from diskreplay.viewer.pictures import repeats_obs


class Timeline:
    """Steps are numbered from 0. A read raises `KeyError` once one of them is gone.

    An observation has one more row than there are steps, which holds the last step's `next_obs`.
    """

    def __init__(self, reader: Any, episode_id: int) -> None:
        self.reader = reader
        try:
            self.episode = reader.episodes.get(episode_id, fields=[])
        except KeyError:
            why = "it may have been evicted or deleted"
            raise KeyError(f"episode {episode_id} is not in the store; {why}") from None
        self.schema = reader.schema
        self.ids: Array = self.episode.ids

    def length(self, name: str) -> int:
        after = f"next_{name}"
        return len(self.ids) + (after in self.schema and repeats_obs(after, self.schema))

    def nearest(self, step_id: int) -> int:
        """The number of the step with this id, or else of the next one that is left."""
        return min(int(np.searchsorted(self.ids, step_id)), len(self.ids) - 1)

    def span(self, name: str, start: int, stop: int) -> range:
        if not (rows := range(self.length(name))[start:stop]):
            raise UsageError(f"the episode has {len(self.ids)} steps, none from {start} to {stop}")
        return rows

    def read(self, name: str, start: int, stop: int) -> Array:
        rows, parts = self.span(name, start, stop), []
        if rows.start < len(self.ids):
            parts.append(sources.read(self.reader, name, self.ids[start:stop]))
        if rows.stop > len(self.ids):
            parts.append(sources.read(self.reader, f"next_{name}", self.ids[-1:]))
        return parts[0] if len(parts) == 1 else np.concatenate(parts)

    def pieces(self, name: str, rows: range) -> Iterator[tuple[int, Array]]:
        """Values of bounded size, each after the number of its first step."""
        for piece in sources.pieces(rows.start, rows.stop, self.schema[name]):
            yield piece.start, self.read(name, piece.start, piece.stop)
