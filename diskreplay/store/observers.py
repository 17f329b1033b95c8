"""Showing connectors each episode that is about to end.

They see it before its last steps are stored, so one that raises leaves the store as it was.
"""

from typing import Any

import numpy as np

from diskreplay.batch import Array, Episode
from diskreplay.index import records as r
from diskreplay.index.links import BEGINS, CUTS_PREVIOUS, ENDING
from diskreplay.store.arrivals import Arrival
from diskreplay.store.intake import find_events
from diskreplay.store.store import Store, as_batch


def show_open_episode(store: Store, owner: int, metadata: Any = None) -> None:
    """Show a stream's open episode as cut."""
    index = store.state.index
    if store.chain.observers and owner >= 0 and index.streams.data["ended"][owner] == r.OPEN:
        (record,) = index.find_episodes(index.streams.data["episode"][owner : owner + 1])
        if record >= 0:
            episode = store.read_episode(record, hot=True)
            episode.ended = "cut"
            episode.metadata = episode.metadata if metadata is None else metadata
            _show(store, episode)


def show_endings(store: Store, arrival: Arrival, owners: Array) -> None:
    """Show the episodes that these steps end or cut. Each new stream has a negative owner."""
    index = store.state.index
    numbers, local = np.unique(owners, return_inverse=True)
    streams = np.array([r.NEW_STREAM] * len(numbers), r.STREAM)
    streams[numbers >= 0] = index.streams.data[numbers[numbers >= 0]]
    current = streams["episode"].tolist()
    events = find_events(arrival.schema, arrival.columns, local.astype(np.int32), streams)
    if not (events & (ENDING | CUTS_PREVIOUS)).any():
        return
    next_episode = int(index.counters[r.NEXT_EPISODE])
    rows: list[list[int]] = [[] for _ in numbers]
    for row, (stream, event) in enumerate(zip(local.tolist(), events.tolist(), strict=True)):
        if event & CUTS_PREVIOUS:
            show_episode(store, arrival, rows[stream], current[stream], r.CUT)
        if event & BEGINS:
            current[stream], rows[stream], next_episode = next_episode, [], next_episode + 1
        rows[stream].append(row)
        if event & ENDING:
            show_episode(store, arrival, rows[stream], current[stream], event & ENDING)


def show_episode(
    store: Store, arrival: Arrival, rows: Any, episode_id: int, ending: int, metadata: Any = None
) -> None:
    """Show an episode's stored steps, followed by some arriving ones."""
    index, rows = store.state.index, np.asarray(rows, np.int64)
    columns = arrival.take(rows).columns
    # Whether a reservoir will admit a step is not known yet.
    ids = index.next_id + rows if store.state.keeping.rule == r.FIFO else np.full(len(rows), -1)
    records = index.find_episodes(np.array([episode_id]))
    if records[0] >= 0:
        positions = index.episode_positions(records)
        stored = store.read_columns(list(columns), positions, hot=True)
        columns = {name: np.concatenate([stored[name], columns[name]]) for name in columns}
        ids = np.concatenate([index.describe(positions).ids, ids])
    if len(ids):
        episode = as_batch(Episode, arrival.schema, columns)
        episode.ids, episode.episode_ids = ids, np.full(len(ids), episode_id)
        episode.mask = np.ones(len(ids), bool)
        episode.id, episode.ended = episode_id, r.ENDINGS[ending]
        episode.metadata = store.episode_metadata(episode_id) if metadata is None else metadata
        _show(store, episode)


def _show(store: Store, episode: Episode) -> None:
    with store.chain.running():
        for observe in store.chain.observers:
            observe(episode)
