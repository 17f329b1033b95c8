"""The state that makes a source's draws repeat."""

from typing import Any, NamedTuple

from diskreplay.kernels.rng import derive_seed, new_generator
from diskreplay.sampling.schedule import Schedule, Share
from diskreplay.sampling.scope import RANKS
from diskreplay.sampling.turns import Turn

# The first id of the steps that came after some moment: one number, or one for each store.
Ceiling = int | dict[int, int]

_GENERATOR, _CHILDREN, _CONNECTORS = 1, 2, 3


class Pass(NamedTuple):
    """A pass visits the ids below `ceiling` in order of a keyed hash, their *rank*.

    So its whole state is a few numbers, whatever steps come and go.

    Attributes:
        done: every rank below this has had its turn.
        postponed: ids whose turn came while they were in a batch that took no repeats.
        schedule: in a pooled pass, what sets the ranks instead.
    """

    key: int = 0
    ceiling: Ceiling = 0
    done: int = RANKS
    postponed: tuple[int, ...] = ()
    schedule: Schedule | None = None


Mark = tuple[int, int, Pass]


class DrawState:
    """What one sequence of draws depends on, besides the steps.

    Attributes:
        calls: how many prioritized draws were made, which sets beta.
        share: the part of each pooled pass to draw.
        turn: where the next batch lies in a loader's sequence, if it is chosen by its number.
        shuffler, pool: caches of the next stretch of a pass, and of the blocks that it is using.
    """

    share = Share()
    turn: Turn | None = None
    pool: Any = None
    shuffler: Any = None

    def __init__(self, seed: int) -> None:
        self.seed = seed
        self.generator = new_generator(derive_seed(seed, _GENERATOR))
        self.calls = 0
        self.current_pass = Pass()
        self._children = 0
        self._for_connectors: DrawState | None = None

    @classmethod
    def from_json(cls, stored: dict[str, Any]) -> "DrawState":
        draws = cls(stored["seed"])
        schedule = Schedule.from_json(stored["schedule"]) if "schedule" in stored else None
        current_pass = Pass(*stored["pass"])._replace(schedule=schedule)
        draws.rewind((stored["generator"], int(stored["calls"]), current_pass))
        draws._children = int(stored["children"])
        draws._for_connectors = stored["connectors"] and cls.from_json(stored["connectors"])
        return draws

    def to_json(self) -> dict[str, Any]:
        *current_pass, schedule = self.current_pass
        return {
            "seed": self.seed,
            "generator": int(self.generator[0]),
            "calls": self.calls,
            "connectors": self._for_connectors and self._for_connectors.to_json(),
            "children": self._children,
            "pass": current_pass,
        } | ({"schedule": schedule.to_json()} if schedule else {})

    def child(self, seed: int | None = None) -> "DrawState":
        """An independent state, for a view. Taking one changes none of our draws."""
        self._children += seed is None
        labels = (self.seed, _CHILDREN, self._children) if seed is None else (seed,)
        return self.reseeded(derive_seed(*labels))

    def reseeded(self, seed: int) -> "DrawState":
        """A state with another random sequence, whose beta goes on from ours."""
        draws = DrawState(seed)
        draws.calls = self.calls
        return draws

    def for_connectors(self) -> "DrawState":
        """What connectors draw with. It is stored with us, so their draws resume exactly too."""
        if self._for_connectors is None:
            self._for_connectors = DrawState(derive_seed(self.seed, _CONNECTORS))
        return self._for_connectors

    def seek(self, turn: Turn) -> None:
        self.turn = turn
        if turn.is_seeded:
            self.generator[0] = derive_seed(turn.key, _GENERATOR, turn.number)
            self.calls = turn.number

    def mark(self) -> Mark:
        return self.generator.item(), self.calls, self.current_pass

    def rewind(self, mark: Mark) -> None:
        self.generator[0], self.calls, self.current_pass = mark
        self.shuffler = None  # It may have listed a pass that now never began.
