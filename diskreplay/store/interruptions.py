"""Episodes that a crash left open. Each is marked when it is cut, unless it has gone on since."""

from typing import Any

import numpy as np

from diskreplay.batch import Array
from diskreplay.index import records as r
from diskreplay.store.state import State

KEY = "interrupted"


def still_open(state: State) -> dict[int, int]:
    """Their lengths by id, if the writer of this state is gone."""
    index, since = state.index, state.recording_from
    if since is None and not state.left_open:
        return {}
    streams = index.streams.read(index.open_streams())
    streams = streams[streams["last"] >= 0]
    last_ids = index.steps.read(streams["last"].astype(np.int64))["id"].tolist()
    last_of = dict(zip(streams["episode"].tolist(), last_ids, strict=True))
    return {
        episode: length
        for episode, length, _ in _described(state, streams["episode"])
        if state.left_open.get(episode) == length
        or (since is not None and last_of[episode] >= since)
    }


def take_over(state: State, is_rewound: bool) -> None:
    """For a new writer. A checkpoint was made by a live one, so going back to it is no crash."""
    if not is_rewound:
        state.left_open = still_open(state)
    state.recording_from = None


def mark_cut(state: State) -> None:
    """Mark those that have been cut, and forget those that have gone on or been removed."""
    if not state.left_open:
        return
    waiting = {}
    for episode, length, ended in _described(state, np.array(list(state.left_open))):
        if length != state.left_open[episode]:
            continue
        if ended == r.OPEN:
            waiting[episode] = length
        elif ended == r.CUT:
            state.episode_metadata[str(episode)] = marked(state.metadata_of(episode))
            state.is_dirty = True
    state.left_open = waiting


def marked(metadata: Any) -> Any:
    """Metadata that is no dict has no place for the mark."""
    return metadata | {KEY: True} if isinstance(metadata, dict) else metadata


def _described(state: State, ids: Array) -> list[tuple[int, int, int]]:
    """The id, length and ending of each of these episodes that has a live step."""
    records = state.index.find_episodes(np.ascontiguousarray(ids))
    found = state.index.episodes.read(records[records >= 0])
    return found[["id", "length", "ended"]].tolist()
