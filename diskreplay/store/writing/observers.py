"""Showing connectors each episode that is about to end.

They see it before its last steps are stored, so one that raises leaves the store as it was.
"""

from typing import Any

import numpy as np

from diskreplay.batch import Array, Episode
from diskreplay.index import records as r
from diskreplay.index.records import BEGINS, CUTS_PREVIOUS, ENDING
from diskreplay.schema.schema import Columns, Schema
from diskreplay.schema.steps import Arrival
from diskreplay.store.connectors import Chain
from diskreplay.store.state import State
from diskreplay.store.values import Values, as_batch
from diskreplay.store.writing.streams import find_events


class Observers:
    def __init__(self, values: Values, state: State, chain: Chain) -> None:
        self._values, self._state, self._index, self._chain = values, state, state.index, chain

    def show_open_episode(self, owner: int, metadata: Any = None) -> None:
        """Show a stream's open episode as cut."""
        streams = self._index.streams.data
        if self._chain.observers and owner >= 0 and streams["ended"][owner] == r.OPEN:
            schema, episode_id = self._state.require_schema(), int(streams["episode"][owner])
            self._show(schema, {}, np.zeros(0, np.int64), episode_id, r.CUT, metadata)

    def show_endings(self, arrival: Arrival, owners: Array) -> None:
        """Show the episodes that these steps end or cut. Each new stream has a negative owner."""
        numbers, local = np.unique(owners, return_inverse=True)
        streams = np.array([r.NEW_STREAM] * len(numbers), r.STREAM)
        streams[numbers >= 0] = self._index.streams.data[numbers[numbers >= 0]]
        current = streams["episode"].tolist()
        events = find_events(arrival.schema, arrival.columns, local.astype(np.int32), streams)
        if not (events & (ENDING | CUTS_PREVIOUS)).any():
            return
        next_episode = int(self._index.counters[r.NEXT_EPISODE])
        rows: list[list[int]] = [[] for _ in numbers]
        for row, (stream, event) in enumerate(zip(local.tolist(), events.tolist(), strict=True)):
            if event & CUTS_PREVIOUS:
                self.show_episode(arrival, rows[stream], current[stream], r.CUT)
            if event & BEGINS:
                current[stream], rows[stream], next_episode = next_episode, [], next_episode + 1
            rows[stream].append(row)
            if event & ENDING:
                self.show_episode(arrival, rows[stream], current[stream], event & ENDING)

    def show_episode(
        self, arrival: Arrival, rows: list[int], episode_id: int, ending: int, metadata: Any = None
    ) -> None:
        """Show an episode's stored steps, followed by some arriving ones."""
        arriving = np.array(rows, np.int64)
        # Whether a reservoir will admit a step is not known yet.
        is_fifo = self._state.keeping.rule == r.FIFO
        ids = self._index.next_id + arriving if is_fifo else np.full(len(rows), -1)
        self._show(arrival.schema, arrival.as_pixels(arriving), ids, episode_id, ending, metadata)

    def _show(
        self,
        schema: Schema,
        columns: Columns,
        ids: Array,
        episode_id: int,
        ending: int,
        metadata: Any,
    ) -> None:
        """`columns` and `ids` are those of the arriving steps, if any."""
        records = self._index.find_episodes(np.array([episode_id]))
        positions = self._index.episode_positions(records[records >= 0])
        if len(positions):
            stored = self._values.read_columns(list(columns or schema.fields), positions, hot=True)
            columns = stored | {n: np.concatenate([stored[n], columns[n]]) for n in columns}
            ids = np.concatenate([self._index.describe(positions).ids, ids])
        if not len(ids):
            return
        episode = as_batch(Episode, schema, columns)
        episode.ids, episode.episode_ids = ids, np.full(len(ids), episode_id)
        episode.mask = np.ones(len(ids), bool)
        episode.id, episode.ended = episode_id, r.ENDINGS[ending]
        episode.metadata = self._state.metadata_of(episode_id) if metadata is None else metadata
        flags = self._index.steps.column("flags", positions)
        episode.gaps = np.flatnonzero(flags[1:] & r.GAP_BEFORE) + 1
        with self._chain.running():
            for observe in self._chain.observers:
                observe(episode)
