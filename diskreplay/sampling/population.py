"""The steps that a call draws from. Samplers and the reading calls know nothing else."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from typing import Any, Protocol

from diskreplay.batch import Array, Batch, Episode
from diskreplay.index.index import Index
from diskreplay.options import Prioritized, SamplerOption
from diskreplay.sampling.cursor import Cursor
from diskreplay.sampling.groups import GroupShape
from diskreplay.sampling.plan import Plan
from diskreplay.sampling.quota import Quota
from diskreplay.sampling.reading import Reach, Reading
from diskreplay.sampling.state import DrawState
from diskreplay.sampling.turns import Turn
from diskreplay.schema.field import Field
from diskreplay.schema.schema import Schema

# Above this many steps, no draw lists them all. Draws then differ from those of release 1.0.
LARGE = 2**15
# An id, a place or a record is *tagged* with its store's number, above this many bits.
SHIFT = 52

# Gives this many candidates at random, with -1 for any that it already knows to be unfit.
Proposer = Callable[[int], Array]


class Masses(Protocol):
    def leaves(self, places: Array, /) -> Array: ...

    @property
    def least(self) -> float:
        """The least positive one."""


class Population(ABC):
    """The live steps of one store or of several, or a view's part of them.

    A *place* stands for a step until the call ends, and a *record* for an episode. They are tagged
    positions in an index's tables. -1 is padding, or something that is not here.

    It has what differs between one store and several. The rest is asked of each of its `parts`.

    Attributes:
        parts: each store's `StorePopulation`, by rising number. A store on its own is number 0.
        draws: the generator, and the progress of beta and of the current pass.
        quota: what `max_uses` leaves, or None where uses are not limited.
        links: the connectors that a draw runs.
        names_episodes: whether a view has chosen some episodes.
        warm_samplers: the kinds under which kernels/warm.py may draw from it.
        index: where places are positions in one, that index.
        before: the `mark` that the present call began with.
        postponed: while it is a list, `read` may leave long decodings there.
    """

    parts: Mapping[int, Any]
    draws: DrawState
    quota: Quota | None = None
    links: list[Any]
    names_episodes = is_mixed = False
    warm_samplers: tuple[type, ...] = ()
    index: Index | None = None
    before: Any = None
    postponed: list[Any] | None = None

    @property
    @abstractmethod
    def sampler(self) -> SamplerOption: ...

    @property
    @abstractmethod
    def size(self) -> int: ...

    @property
    def is_large(self) -> bool:
        return self.size > LARGE

    @property
    @abstractmethod
    def schema(self) -> Schema:
        """`NotEnoughData` before the first step."""

    @abstractmethod
    def fields(self) -> dict[str, Field]:
        """The fields that are known, even before the first step."""

    # Asking each store

    @abstractmethod
    def gather(self, own: Callable[[Any], Array]) -> Array:
        """The ids, places or records that each part gives, tagged and end to end."""

    @abstractmethod
    def translate(self, values: Array, own: Callable[[Any, Array], Array]) -> Array:
        """What each value's part makes of it, tagged, or -1 if it has none."""

    @abstractmethod
    def episodes(self, records: Array, own: Callable[[Any, int], Episode]) -> list[Episode]:
        """Each as its part reads it, with tagged ids."""

    @abstractmethod
    def find(self, ids: Array) -> Array:
        """Each id's place."""

    def id_spans(self) -> list[tuple[int, int]]:
        """The first id and the end of some runs of ids, in order, which hold every step."""
        return [
            (number << SHIFT | start, number << SHIFT | stop)
            for number, part in self.parts.items()
            for start, stop in part.scope.id_spans(part.index)
        ]

    @abstractmethod
    def ids_within(self, spans: Array) -> list[Array]:
        """The ids of the steps in each of some parts of those runs, as `[start, stop]` rows."""

    # Proposing and accepting

    @abstractmethod
    def proposer(self) -> Proposer:
        """Proposes each step with equal probability."""

    @abstractmethod
    def masses(
        self, option: Prioritized | None, reach: Reach | None = None
    ) -> tuple[Masses, Proposer | None]:
        """Each step's `(priority + eps) ** alpha` or, with no `option`, 1, and a proposer by those.

        With a `reach`, only the steps whose windows are whole have any. If all are 0, there is no
        proposer.
        """

    @abstractmethod
    def at_ranks(self, ranks: Array) -> Array:
        """The places of the steps at these indices of a list of all their ids."""

    @abstractmethod
    def allow(self, reach: Reach) -> None:
        """Raise unless the eviction rule keeps windows of this reach."""

    @abstractmethod
    def is_whole(self, places: Array, reach: Reach) -> Array:
        """Whether each place is a step here whose window has lost nothing."""

    def eligible(self, reach: Reach) -> Array:
        """All the places with a whole window, sorted."""
        return self.gather(lambda part: part.scope.eligible(part.index, reach))

    @abstractmethod
    def draw_groups(self, by: str, n: int, shape: GroupShape) -> Array:
        """Places of shape [n, width]."""

    # Reading

    @abstractmethod
    def plan(self, reading: Reading) -> Plan:
        """`UsageError` if the reading does not suit the fields."""

    @abstractmethod
    def walk(self, starts: Array, reach: Reach) -> Array:
        """The places of the sequence that starts at each of these."""

    @abstractmethod
    def read(self, places: Array, reading: Reading) -> Batch:
        """The places may have any shape."""

    @abstractmethod
    def fetch(self, places: Array, reading: Reading) -> list[Any]:
        """Start to download what `read` would need, which stays while the holds do."""

    @abstractmethod
    def hold(self, ids: Array, names: list[str], reach: Reach | None) -> object:
        """Start to fetch some fields for the windows of these sorted ids, which have few gaps.
        They stay at hand until the result is dropped.

        With no `reach`, it is only for one step of each segment, which opens its shards.
        """

    @abstractmethod
    def episode_table(self) -> dict[str, Array]: ...

    # Delivering

    @abstractmethod
    def choose(self, request: Any, n: int, beta: Any) -> Any:
        """A `Draw` from this population or, in a mix, one that joins each source's share."""

    @abstractmethod
    def connect(self, drawn: Any) -> Any:
        """What the connectors make of a batch, or of some episodes."""

    @abstractmethod
    def count_uses(self, places: Array, ids: Array | None) -> None:
        """If there are `ids`, the places may no longer hold."""

    def reserve(self, draw: object, ids: Array | None) -> None:  # noqa: B027
        """Hold some steps' uses for an undelivered draw or, with None, release them."""

    def release(self) -> None:
        """Give up the claims that choosing has made on a quota."""
        if self.quota is not None:
            self.quota.release()

    def seek(self, turn: Turn) -> None:
        """Have the next draw be a certain one of a sequence."""
        self.draws.seek(turn)

    def mark(self) -> Any:
        return self.draws.mark()

    def rewind(self, mark: Any) -> None:
        self.draws.rewind(mark)

    def cursors(self) -> list[Cursor]:
        """All that a draw may move."""
        return [self.draws]

    def drawers(self) -> list["Population"]:
        """Those with a sampler and draws of their own: this one or, in a mix, each source's."""
        return [self]
