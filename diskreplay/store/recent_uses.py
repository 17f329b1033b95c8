"""The uses since the last checkpoint, which `acknowledge="checkpoint"` does not yet let last.

A step that they use up is *spent*. It stays live in the index, so it is sealed, compacted, copied
and repaired as any other, and only the writer's scope leaves it out. A checkpoint removes the spent
steps. Opening the store to write takes the uses back, and has no step to restore.
"""

from functools import cached_property

import numpy as np

from diskreplay.batch import Array
from diskreplay.index.index import Index
from diskreplay.index.records import LIVE_EPISODES, SAMPLED
from diskreplay.sampling.members import Unspent
from diskreplay.sampling.scope import Scope, episodes_in, everything
from diskreplay.storage.ledger import Ledger
from diskreplay.store import manifest


class RecentUses:
    """Attributes:
    ledger: an entry for each commit, with the id of each use, as differences in rising order.
    """

    def __init__(self, index: Index) -> None:
        self.ledger = Ledger("unacknowledged", check=manifest.check_uses)
        self._index = index
        self._unsaved: list[Array] = []
        self._has_spent = False

    @property
    def unspent(self) -> int:
        return len(self._unspent.positions() if self._has_spent else self._index)

    @property
    def unspent_episodes(self) -> int:
        if self._has_spent:
            return len(episodes_in(self._index, self.scope()))
        return int(self._index.counters[LIVE_EPISODES])

    def unspent_positions(self) -> Array | None:
        """Sorted, or None if no step is spent."""
        return self._unspent.positions() if self._has_spent else None

    def scope(self) -> Scope:
        """The steps that are not spent."""
        scope = everything(self._index)
        return scope.among(self._unspent.positions(), 0) if self._has_spent else scope

    def note(self, positions: Array, used_up: Array) -> None:
        """The index has counted a use at each of the positions."""
        self._unsaved.append(self._index.steps.column("id", positions))
        if len(used_up):
            self._has_spent = True
            self._unspent.spend(used_up)

    def save(self) -> None:
        """Enter the uses since the last commit, for the one that holds their counts."""
        if self._unsaved:
            ids = np.sort(np.concatenate(self._unsaved))
            self.ledger[str(len(self.ledger))] = np.diff(ids, prepend=0).tolist()
            self._unsaved = []

    def acknowledge(self) -> bool:
        """Remove the spent steps, and let the uses last. False if there were none."""
        has_uses = bool(self._unsaved or self.ledger)
        if self._has_spent:
            self._unspent.remove_spent()
            self._index.version += 1  # The scope takes another form, even if they had all gone.
        self._forget()
        return has_uses

    def take_back(self) -> bool:
        """Undo the uses that a state was loaded with. False if there were none."""
        if not self.ledger:
            return False
        index = self._index
        found = index.find(np.concatenate([np.cumsum(each) for each in self.ledger.values()]))
        positions, counts = np.unique(found[found >= 0], return_counts=True)
        if len(positions):
            index.uses.write(positions, np.maximum(index.uses.read(positions) - counts, 0))
        # A rate limit owes these draws again.
        index.counters[SAMPLED] = max(index.counters[SAMPLED] - counts.sum(), 0)
        self._forget()
        return True

    @cached_property
    def _unspent(self) -> Unspent:
        """It watches the index, which other stores need not pay for."""
        return Unspent(self._index)

    def _forget(self) -> None:
        for key in list(self.ledger):
            del self.ledger[key]
        self._unsaved, self._has_spent = [], False
