"""Every rule, applied to the chosen episodes of a store."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any

import numpy as np

from diskreplay.batch import Array
from diskreplay.review import peers
from diskreplay.review.problem import Problem
from diskreplay.review.rules import own_problems
from diskreplay.review.take import Roles, Take
from diskreplay.schema.facts import Facts
from diskreplay.store.scan import Scan

SAMPLED_EPISODES = 200


class Survey:
    """An episode is compared with the whole store, so its problems do not depend on the choice.

    Args:
        reader: the store of `scan`, opened for reading.
    """

    def __init__(self, scan: Scan, reader: Any) -> None:
        self._scan, self._reader, self._roles = scan, reader, Roles(reader)

    def problems(self, records: Array, progress: Callable[[int, int], None]) -> list[Problem]:
        """By episode and step. What a writer removes meanwhile is left out."""
        if not len(records):
            return []
        every = self._scan.episodes
        sample = every["id"][:: -(-len(every) // SAMPLED_EPISODES)].tolist()
        ranges = peers.Ranges(self._takes(sample))
        median = float(np.median(every["live"]))
        originals = self._originals(records)
        found: list[Problem] = []
        done, total = 0, int(records["live"].sum())
        for take in self._takes(records["id"].tolist()):
            with suppress(KeyError):
                found += self._of(take, ranges, median, originals.get(take.episode.id))
            progress(done := done + take.length, total)
        return sorted(found, key=lambda problem: (problem.episode, problem.step))

    def _of(
        self, take: Take, ranges: peers.Ranges, median: float, original: int | None
    ) -> list[Problem]:
        found = [*own_problems(take, self._scan.interrupted), *ranges.outliers(take)]
        found += [each for each in peers.short(take, median) if not self._is_being_evicted(take)]
        if original is not None:
            found.append(take.problem("duplicate", f"repeats episode {original}"))
        return found

    def _is_being_evicted(self, take: Take) -> bool:
        return bool(self._scan.steps(np.array([take.episode.id])).follows_gap[:1].any())

    def _originals(self, records: Array) -> dict[int, int]:
        """The oldest episode that each duplicate repeats. Only those of one length are compared."""
        every = self._scan.episodes
        lengths, counts = np.unique(every["live"], return_counts=True)
        shared = np.intersect1d(lengths[counts > 1], records["live"])
        rivals = every["id"][np.isin(every["live"], shared) & (every["id"] <= records["id"].max())]
        firsts: dict[bytes, int] = {}
        originals = {}
        for take in self._takes(rivals.tolist()):
            with suppress(KeyError):
                key, own = peers.fingerprint(take), take.episode.id
                if key and firsts.setdefault(key, own) != own:
                    originals[own] = firsts[key]
        return originals

    def _takes(self, ids: list[int]) -> Iterator[Take]:
        whole = self._scan.facts
        for episode_id in ids:
            try:
                episode = self._reader.episodes.get(episode_id, fields=[])
            except KeyError:
                continue
            said = [whole.corrected(episode.metadata)]
            facts = Facts(whole.metadata, said.copy, is_corrected=True)
            yield Take(self._reader, episode, self._roles, facts)
