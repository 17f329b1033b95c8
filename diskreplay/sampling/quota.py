"""The limit of `max_uses`, which holds even where the draws of one call overlap."""

from diskreplay.batch import Array
from diskreplay.index.index import Index
from diskreplay.kernels import choosing
from diskreplay.sampling.reading import Reach


class Quota:
    """The uses that a store's steps have left.

    A call *claims* uses as it chooses steps, by adding to their counts, so that its later choices
    see them. It releases them all before a connector runs, and counts them once it has succeeded.
    """

    def __init__(self, index: Index, most: int) -> None:
        self.index, self.most = index, most
        self._claims: list[tuple[Array, Reach]] = []

    def load(self) -> None:
        """Load the uses of the steps that are loaded, as those of any candidate's window are."""
        self.index.uses.load_like(self.index.steps)

    def left(self, starts: Array, reach: Reach) -> Array:
        """How many more times each of these steps, or the sequence that it starts, may be drawn."""
        self.load()
        return choosing.turns_left(self.index, starts, reach, self.most)

    def claim_reserved(self, ids: Array) -> None:
        """Claim again what a draw that is yet to be delivered has taken."""
        positions = self.index.find(ids)
        self.index.uses.load(positions := positions[positions >= 0])
        self.note(positions, Reach())
        choosing.charge(self.index, positions, Reach(), 1)

    def claim(self, positions: Array) -> bool:
        """Claim a use of each of these distinct steps, if they all have one left."""
        positions = positions[positions >= 0]
        if (self.index.uses.read(positions) >= self.most).any():
            return False
        self.note(positions, Reach())
        self.index.uses.data[positions - self.index.uses.base] += 1
        return True

    def note(self, starts: Array, reach: Reach) -> None:
        """Remember claims that a kernel has made."""
        self._claims.append((starts.copy(), reach))

    def release(self, keep: int = 0) -> None:
        """Give up all claims but the first `keep`."""
        while len(self._claims) > keep:
            choosing.charge(self.index, *self._claims.pop(), -1)

    def __len__(self) -> int:
        return len(self._claims)
