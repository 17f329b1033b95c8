"""Showing connectors each episode that is about to end.

They see it before its last steps are stored, so one that raises leaves the store as it was.
"""

from typing import TYPE_CHECKING, Any

import numpy as np

from diskreplay.batch import Array, Episode
from diskreplay.index import records as r
from diskreplay.index.records import BEGINS, CUTS_PREVIOUS, ENDING
from diskreplay.schema.steps import Arrival
from diskreplay.store.population import StorePopulation, as_batch
from diskreplay.store.state import State
from diskreplay.store.streams import find_events

if TYPE_CHECKING:
    from diskreplay.store.store import Store


class Observers:
    def __init__(self, store: "Store", state: State) -> None:
        self._store, self._state, self._index = store, state, state.index

    def show_open_episode(self, owner: int, metadata: Any = None) -> None:
        """Show a stream's open episode as cut."""
        streams = self._index.streams.data
        if self._store.chain.observers and owner >= 0 and streams["ended"][owner] == r.OPEN:
            (record,) = self._index.find_episodes(streams["episode"][owner : owner + 1])
            if record >= 0:
                steps = StorePopulation(self._store, self._state)
                episode = steps.look_up_episode(record, None, is_scan=False)
                episode.ended = "cut"
                episode.metadata = episode.metadata if metadata is None else metadata
                self._show(episode)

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
        index, arriving = self._index, np.array(rows, np.int64)
        columns = arrival.as_pixels(arriving)
        # Whether a reservoir will admit a step is not known yet.
        is_fifo = self._state.keeping.rule == r.FIFO
        ids = index.next_id + arriving if is_fifo else np.full(len(rows), -1)
        records = index.find_episodes(np.array([episode_id]))
        if records[0] >= 0:
            positions = index.episode_positions(records)
            stored = self._store.read_columns(list(columns), positions, hot=True)
            columns = {name: np.concatenate([stored[name], columns[name]]) for name in columns}
            ids = np.concatenate([index.describe(positions).ids, ids])
        if len(ids):
            episode = as_batch(Episode, arrival.schema, columns)
            episode.ids, episode.episode_ids = ids, np.full(len(ids), episode_id)
            episode.mask = np.ones(len(ids), bool)
            episode.id, episode.ended = episode_id, r.ENDINGS[ending]
            episode.metadata = self._state.metadata_of(episode_id) if metadata is None else metadata
            self._show(episode)

    def _show(self, episode: Episode) -> None:
        with self._store.chain.running():
            for observe in self._store.chain.observers:
                observe(episode)
