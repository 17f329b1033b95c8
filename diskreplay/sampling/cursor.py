"""Something that draws move on, and where it stood before those that are yet to be delivered."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple


class _Move(NamedTuple):
    lead: "Lead"
    before: Any
    after: Any = None  # None while the draw is being chosen.


class Cursor(ABC):
    """It changes only under its source's locks. `settled` may be read without them.

    Attributes:
        delivered: how many draws have counted.
        moves: those of the undelivered draws that nothing else has followed, oldest first. The
            tuple is replaced whole.
    """

    delivered = 0
    moves: tuple[_Move, ...] = ()

    @abstractmethod
    def mark(self) -> Any: ...

    @abstractmethod
    def rewind(self, mark: Any) -> None: ...

    def settled(self) -> Any:
        """The mark as of the last delivery, which is the one to save."""
        while True:
            moves, mark = self.moves, self.mark()
            if moves is self.moves:
                return moves[0].before if moves and moves[-1].after in (None, mark) else mark

    def jump(self, mark: Any) -> None:
        """Go to a saved mark. The draws that are waiting belong to the old sequence."""
        for move in self.moves:
            move.lead.is_stale = True
        self.moves = ()
        self.rewind(mark)


class Lead:
    """How far one draw that is made ahead has moved some cursors.

    Attributes:
        is_stale: a saved state has been loaded since.
    """

    def __init__(self, cursors: Iterable[Cursor]) -> None:
        self._cursors, self.is_stale = set(cursors), False

    @contextmanager
    def choosing(self) -> Iterator[None]:
        for cursor in self._cursors:
            moves, mark = cursor.moves, cursor.mark()
            follows = moves and moves[-1].after == mark
            cursor.moves = (*(moves if follows else ()), _Move(self, mark))
        try:
            yield
        except BaseException:
            for cursor in self._cursors:
                cursor.moves = cursor.moves[:-1]
            raise
        for cursor in self._cursors:
            cursor.moves = (*cursor.moves[:-1], cursor.moves[-1]._replace(after=cursor.mark()))

    def end(self) -> None:
        """Unless the draw was taken back, nothing can return to a point before it."""
        for cursor in self._cursors:
            moves = cursor.moves
            for at in (at for at, move in enumerate(moves) if move.lead is self):
                is_taken_back = at == len(moves) - 1 and cursor.mark() == moves[at].before
                cursor.moves = moves[:at] if is_taken_back else moves[at + 1 :]
        self._cursors = set()
