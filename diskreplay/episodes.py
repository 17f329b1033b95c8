"""The `episodes` of a buffer or a view."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np

from diskreplay import checks
from diskreplay.batch import Array, Episode
from diskreplay.index.records import ENDINGS
from diskreplay.store.population import Draws

Run = Callable[[Callable[[Draws], Any]], Any]


class Episodes:
    """The episodes that have a live step. Iteration gives them oldest first; indexing is by id."""

    def __init__(self, run: Run) -> None:
        self._run = run

    def __len__(self) -> int:
        return self._run(lambda draws: len(draws.episode_records()))

    def __iter__(self) -> Iterator[Episode]:
        for episode_id in self.ids().tolist():
            read = partial(read_by_id, episode_id=episode_id, fields=None, is_scan=True)
            if (episode := self._run(read)) is not None:  # It may have been evicted meanwhile.
                yield episode

    def __contains__(self, episode_id: object) -> bool:
        return self._run(lambda draws: record_of(draws, episode_id) >= 0)

    def __getitem__(self, episode_id: int) -> Episode:
        return self.get(episode_id)

    def get(self, episode_id: int, *, fields: Any = None) -> Episode:
        """An episode, with all of its fields or only some. `KeyError` if it is gone."""
        episode = self._run(lambda draws: read_by_id(draws, episode_id, fields, is_scan=False))
        if episode is None:
            raise KeyError(f"there is no episode {episode_id!r}")
        return episode

    def ids(self) -> Array:
        """The episodes' ids, oldest first."""
        return self._run(lambda draws: _records(draws)["id"].copy())

    def table(self) -> dict[str, Array]:
        """The `id`, `length`, `ended`, `stream` and `metadata` of each. Reads no step data."""
        return self._run(_table)


def _records(draws: Draws) -> Array:
    return draws.store.state.index.episodes.data[draws.episode_records()]


def record_of(draws: Draws, episode_id: object) -> int:
    wanted = checks.integer(episode_id)
    if wanted is None or not 0 <= wanted < 2**63:
        return -1
    (record,) = draws.store.state.index.find_episodes(np.array([wanted]))
    return record if draws.subset is None or record in draws.episode_records() else -1


def read_by_id(draws: Draws, episode_id: object, fields: Any, is_scan: bool) -> Episode | None:
    """Looking an episode up goes through the hot cache. A scan of the whole store does not."""
    record = record_of(draws, episode_id)
    hot = draws.for_connector or draws.subset is not None or not is_scan
    return None if record < 0 else draws.store.read_episode(record, hot, fields)


def _table(draws: Draws) -> dict[str, Array]:
    records, store = _records(draws), draws.store
    names, known = store.state.stream_names, store.state.episode_metadata
    streams, metadata = np.empty((2, len(records)), object)
    streams[:] = [names[str(number)] for number in records["stream"].tolist()]
    for row, episode_id in enumerate(records["id"].tolist()):
        metadata[row] = store.episode_metadata(episode_id) if str(episode_id) in known else {}
    return {
        "id": records["id"].copy(),
        "length": records["live"].astype(np.int64),
        "ended": np.array(ENDINGS, object)[records["ended"]],
        "stream": streams,
        "metadata": metadata,
    }
