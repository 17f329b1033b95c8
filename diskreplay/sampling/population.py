"""The steps that a call draws from. Samplers and the reading calls know nothing else."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

from diskreplay.batch import Array, Batch, Episode
from diskreplay.conditions import Conditions
from diskreplay.index.priorities import Scale
from diskreplay.options import SamplerOption
from diskreplay.sampling.groups import Groups
from diskreplay.sampling.quota import Quota
from diskreplay.sampling.window import Fields, Reach, Window, WindowOptions
from diskreplay.schema.field import Field
from diskreplay.schema.schema import Schema

if TYPE_CHECKING:
    from diskreplay.sampling.sampler import DrawState

# Above this many steps, no draw lists them all. Draws then differ from those of release 1.0.
LARGE = 2**15

Drawn = Batch | list[Episode]
# Gives this many candidates at random, with -1 for any that it already knows to be unfit.
Proposer = Callable[[int], Array]
# The first id of the steps that came after some moment: one number, or one for each store.
Ceiling = int | dict[int, int]


class Masses(NamedTuple):
    """What prioritized draws go by: `(priority + eps) ** alpha` for each step.

    Attributes:
        of: gives the masses at some places.
        least: the least positive one.
        propose: draws in proportion to them. It is None if they are all 0.
    """

    of: Callable[[Array], Array]
    least: float
    propose: Proposer | None


class Draw(Protocol):
    """Steps that have been chosen and read. So far only a generator has moved."""

    def connect(self) -> Drawn:
        """What the connectors make of them."""

    def count(self) -> None:
        """Count their uses, and remove the steps that have none left."""


# Chooses this many steps, sequences, groups or episodes, and gives them with their steps' places.
Take = Callable[["Population", int], tuple[Drawn, Array]]


class Population(ABC):
    """The live steps of one store or of several, or a view's part of them.

    A *place* stands for a step until the call ends, and a *record* for an episode. In one store
    they are positions in the index's tables. -1 is padding, or something that is not here.

    Attributes:
        draws: the generator, and the progress of beta and of the current pass.
        quota: what `max_uses` leaves, or None where uses are not limited.
        links: the connectors that a draw runs.
        names_episodes: whether a view has chosen some episodes.
    """

    draws: "DrawState"
    quota: Quota | None = None
    links: list[Any]
    names_episodes = False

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

    @abstractmethod
    def ids(self) -> Array: ...

    @abstractmethod
    def largest_id(self) -> int:
        """No id that was ever given is larger."""

    @abstractmethod
    def find(self, ids: Array) -> Array:
        """Each id's place."""

    # Proposing and accepting

    @abstractmethod
    def proposer(self) -> Proposer:
        """Proposes each step with equal probability."""

    @abstractmethod
    def at_ranks(self, ranks: Array) -> Array:
        """The places of the steps at these indices of `ids()`."""

    @abstractmethod
    def masses(self, alpha: float, eps: float) -> Masses: ...

    @abstractmethod
    def ceiling(self) -> Ceiling: ...

    @abstractmethod
    def ranked(self, key: int, ceiling: Ceiling, start: int, stop: int) -> Array:
        """Rows of ranks and ids, for the steps below `ceiling` ranked from `start` to `stop`."""

    @abstractmethod
    def id_spans(self) -> list[tuple[int, int]]:
        """The first id and the end of some runs of ids, in order, which hold every step."""

    @abstractmethod
    def ids_within(self, spans: Array) -> list[Array]:
        """The ids of the steps in each of some parts of those runs, as `[start, stop]` rows."""

    @abstractmethod
    def allow(self, reach: Reach) -> None:
        """Raise unless the eviction rule keeps windows of this reach."""

    @abstractmethod
    def is_whole(self, places: Array, reach: Reach) -> Array:
        """Whether each place is a step here whose window has lost nothing."""

    @abstractmethod
    def screen(self, candidates: Array, reach: Reach) -> tuple[Array, Array]:
        """The candidates, and the step table in which a picker is to test them. Without one table
        for all, they are tested here: the unfit become -1, and the table is empty."""

    @abstractmethod
    def eligible(self, reach: Reach) -> Array:
        """All the places with a whole window, sorted."""

    @abstractmethod
    def eligible_proposer(self, reach: Reach, scale: Scale | None) -> Proposer | None:
        """Proposes only those places, by their masses or evenly. None if they have no mass."""

    @abstractmethod
    def least_eligible(self, reach: Reach, scale: Scale) -> float:
        """The least positive mass among those places."""

    @abstractmethod
    def groups(self, by: str) -> Groups: ...

    # Reading

    @abstractmethod
    def window(self, options: WindowOptions) -> Window: ...

    @abstractmethod
    def walk(self, starts: Array, reach: Reach) -> Array:
        """The places of the sequence that starts at each of these."""

    @abstractmethod
    def read_windows(self, places: Array, window: Window) -> Batch: ...

    @abstractmethod
    def read_steps(self, places: Array, names: list[str], mark_firsts: bool = False) -> Batch:
        """Some fields at places of any shape. `mark_firsts` adds the field `is_first`."""

    @abstractmethod
    def hold(self, ids: Array, names: list[str], reach: Reach | None) -> object:
        """Start to fetch some fields for the windows of these sorted ids, which have few gaps.
        They stay at hand until the result is dropped.

        With no `reach`, it is only for one step of each segment, which opens its shards.
        """

    @abstractmethod
    def stores(self) -> list[Any]: ...

    # Episodes

    @abstractmethod
    def episode_records(self, whole: bool = False) -> Array:
        """The episodes with a step here, or with every step that they ever had."""

    def episode_count(self) -> int:
        return len(self.episode_records())

    def episode_proposer(self) -> Proposer | None:
        """Proposes the records of whole episodes evenly, if that is quicker than listing them."""
        return None

    @abstractmethod
    def find_episodes(self, ids: Array, anywhere: bool = False) -> Array:
        """Each id's record. `anywhere` looks outside a view as well."""

    @abstractmethod
    def episode_ids(self) -> Array: ...

    @abstractmethod
    def match_episodes(self, where: Conditions) -> Array:
        """The ids of the episodes here that meet some conditions."""

    @abstractmethod
    def doubt_about(self, where: Conditions) -> str | None:
        """A warning, if no episode has one of their keys."""

    @abstractmethod
    def episode_table(self) -> dict[str, Array]: ...

    @abstractmethod
    def episode_places(self, records: Array) -> Array:
        """The steps of some episodes, one episode after another."""

    @abstractmethod
    def read_episodes(self, records: Array) -> list[Episode]:
        """Read drawn episodes, which use the hot cache as drawn steps do."""

    @abstractmethod
    def look_up_episode(self, record: int, fields: Fields, is_scan: bool) -> Episode:
        """Read one episode through the hot cache, unless for a scan of a whole store."""

    # Delivering

    @abstractmethod
    def draw(self, n: int, take: Take) -> Draw:
        """Call `take` with this population or, in a mix, with each source and its share."""

    def plan(self, n: int, take: Take) -> Any:
        """Call `take` as `draw` would, for a draw to be made later. Returns the sources' counts."""
        take(self, n)
        return n

    def draw_planned(self, counts: Any, take: Take) -> Draw:
        return self.draw(counts, take)

    def drawers(self) -> list["Population"]:
        """Those with a sampler and draws of their own: this one or, in a mix, each source's."""
        return [self]

    @abstractmethod
    def release(self) -> None:
        """Give up the call's claims on any quota."""
