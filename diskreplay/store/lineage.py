"""Telling chosen episodes from those that a rewind has given the same ids."""

from typing import NamedTuple

import numpy as np

from diskreplay.batch import Array
from diskreplay.store.state import State


class Witnesses(NamedTuple):
    """Step ids are never given twice, so a step's id shows which episode is meant.

    Attributes:
        lineage: the store and the rewind after which the episodes were chosen.
        steps: for each episode, the ids of its oldest step and of its stream's newest, back then.
    """

    lineage: tuple[str, int]
    episodes: Array
    steps: Array

    @classmethod
    def of(cls, state: State, episodes: Array) -> "Witnesses":
        """For live episodes."""
        index = state.index
        entries = index.episodes.read(index.find_episodes(episodes))
        newest = index.streams.read(entries["stream"].astype(np.int64))["last"]
        ends = index.describe(np.stack([entries["first"], newest]).astype(np.int64))
        return cls((state.uid, state.lineage), episodes, ends.ids)

    def same_in(self, state: State) -> Array:
        """Those of the episodes that are known to be the same ones in a later state."""
        if self.lineage == (state.uid, state.lineage):
            return self.episodes
        found = state.index.describe(state.index.find(self.steps)).episodes
        return self.episodes[(found == self.episodes).any(axis=0) & (self.lineage[0] == state.uid)]
