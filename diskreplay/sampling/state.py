"""The state that makes a source's draws repeat."""

from typing import Any, NamedTuple

from diskreplay.kernels.rng import derive_seed, new_generator
from diskreplay.sampling.cursor import Cursor
from diskreplay.sampling.schedule import Schedule, Share
from diskreplay.sampling.scope import RANKS
from diskreplay.sampling.turns import Turn
from diskreplay.storage.catalog import bounded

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


class DrawState(Cursor):
    """What one sequence of draws depends on, besides the steps.

    Attributes:
        calls: how many prioritized draws were made, which sets beta.
        loads: how often it has taken up a saved state.
        share: the part of each pooled pass to draw.
        turn: where the next batch lies in a loader's sequence, if it is chosen by its number.
        shuffler, pool: caches of the next stretch of a pass, and of the blocks that it is using.
    """

    share = Share()
    turn: Turn | None = None
    loads = 0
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
        """Raises `ValueError`, or whatever JSON of the wrong form leads to."""
        draws = cls(_checked(stored["seed"], 128))
        key, ceiling, done, postponed = stored["pass"]
        is_of_a_set = isinstance(ceiling, list | dict)  # A loader's state from 2.0 has a dict.
        current_pass = Pass(
            _checked(key),
            {_checked(n): _checked(first) for n, first in dict(ceiling).items()}
            if is_of_a_set
            else _checked(ceiling),
            _checked(done),
            tuple(map(_checked, postponed)),
            Schedule.from_json(stored["schedule"]) if "schedule" in stored else None,
        )
        draws.rewind((_checked(stored["generator"], 64), _checked(stored["calls"]), current_pass))
        draws._children = _checked(stored["children"])
        if stored["connectors"] is not None:
            draws._for_connectors = cls.from_json(stored["connectors"])
        return draws

    def to_json(self) -> dict[str, Any]:
        """As of the last delivery."""
        generator, calls, (key, ceiling, done, postponed, schedule) = self.settled()
        ceiling = list(map(list, ceiling.items())) if isinstance(ceiling, dict) else ceiling
        connectors = self._for_connectors
        return {
            "seed": self.seed,
            "generator": generator,
            "calls": calls,
            "connectors": connectors and connectors.to_json(),
            "children": self._children,
            "pass": [key, ceiling, done, list(postponed)],
        } | ({"schedule": schedule.to_json()} if schedule else {})

    def load(self, other: "DrawState") -> None:
        """Become like another state, in place, as populations hold on to this one."""
        self.seed, self._children, self.pool = other.seed, other._children, None  # noqa: SLF001
        self.jump(other.mark())
        self.loads += 1
        self.load_connectors(other)

    def load_connectors(self, other: "DrawState") -> None:
        if self._for_connectors or other._for_connectors:  # noqa: SLF001
            self.for_connectors().load(other.for_connectors())

    def child(self, seed: int | None = None) -> "DrawState":
        """An independent state, for a view. Taking one changes none of our draws."""
        self._children += seed is None
        labels = (self.seed, _CHILDREN, self._children) if seed is None else (seed,)
        return self.reseeded(derive_seed(*labels))

    def take_back_child(self) -> None:
        """The last view has resumed a saved state, which was counted in its time."""
        self._children = max(self._children - 1, 0)

    def reseeded(self, seed: int) -> "DrawState":
        """A state with another random sequence, whose beta goes on from ours."""
        draws = DrawState(seed)
        draws.calls = self.settled()[1]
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


def _checked(number: Any, bits: int = 63) -> int:
    return bounded("the state of the sampler", number, 2**bits - 1)
