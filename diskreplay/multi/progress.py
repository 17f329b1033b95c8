"""How far a set and a mix have come in their draws."""

from collections.abc import Sequence
from functools import partial
from typing import Any, cast

import numpy as np

from diskreplay.batch import Array
from diskreplay.multi.members import Members
from diskreplay.multi.numbering import Numbering
from diskreplay.sampling.cursor import Cursor
from diskreplay.sampling.progress import (
    Change,
    Misfit,
    Progress,
    Saved,
    checked_mix,
    checked_stores,
    described,
)
from diskreplay.sampling.scope import Subset
from diskreplay.sampling.state import DrawState


class SetProgress(Progress):
    """The stores' numbers are part of it, as they set the order in which steps are laid out."""

    cursor: DrawState

    def __init__(self, draws: DrawState, members: Members, subsets: tuple[Subset, ...]) -> None:
        self.cursor, self._members, self._subsets = draws, members, subsets

    def definition(self) -> dict[str, Any]:
        return {"kind": "set", "view": described(self._subsets)}

    def save(self) -> Saved:
        stores = [[uid, number] for (_, uid), number in self._members.numbers.items()]
        return {"draws": self.cursor.to_json(), "stores": stores}

    def prepare(self, saved: Saved) -> list[Change]:
        """Stores are known by their identifiers, so they may have moved. Copies come by URL."""
        draws, numbers = DrawState.from_json(saved["draws"]), {}
        here: dict[str, list[tuple[str, str]]] = {}
        for key in self._members.numbers:
            here.setdefault(key[1], []).append(key)
        for uid, number in checked_stores(saved["stores"]):
            if not here.get(uid):
                raise Misfit(f"the saved set had a store, number {number}, that this set lacks")
            numbers[here[uid].pop(0)] = number
        return [partial(self._members.renumber, numbers), partial(self.cursor.load, draws)]


class Owed(Cursor):
    """The fraction of a row that each source is owed, so that shares are exact in the long run."""

    def __init__(self, sources: int) -> None:
        self.rows = np.zeros(sources)

    def mark(self) -> list[float]:
        return self.rows.tolist()

    def rewind(self, mark: list[float]) -> None:
        self.rows[:] = mark


class MixProgress(Progress):
    cursor: Owed

    def __init__(
        self,
        owed: Owed,
        sources: Sequence[Progress],
        numbering: Numbering,
        shares: Array,
        shuffle: bool,
    ) -> None:
        self.cursor, self.sources, self._numbering = owed, sources, numbering
        self._shares, self._shuffle = shares, shuffle

    def definition(self) -> dict[str, Any]:
        return {"kind": "mix", "shares": self._shares.tolist(), "shuffle": self._shuffle}

    def save(self) -> Saved:
        numbers = cast(dict[tuple[int, int], int], self._numbering.numbers.copy())
        rows = [[at, own, number] for (at, own), number in sorted(numbers.items())]
        return {"owed": list(self.cursor.settled()), "numbers": rows}

    def prepare(self, saved: Saved) -> list[Change]:
        owed, numbers = checked_mix(saved)
        if len(owed) != len(self.sources):
            raise ValueError(f"it owes rows to {len(owed)} sources, not {len(self.sources)}")
        return [partial(self.cursor.jump, owed), partial(self._numbering.replace, numbers)]
