"""The steps that a call draws from. Samplers and the reading calls know nothing else."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any

from diskreplay.batch import Array, Batch, Episode
from diskreplay.conditions import Conditions
from diskreplay.index.index import Index
from diskreplay.index.priorities import Scale
from diskreplay.options import SamplerOption
from diskreplay.sampling.groups import Groups
from diskreplay.sampling.plan import Plan
from diskreplay.sampling.quota import Quota
from diskreplay.sampling.reading import Fields, Reach, Reading
from diskreplay.sampling.state import Ceiling, DrawState
from diskreplay.schema.field import Field
from diskreplay.schema.schema import Schema

# Above this many steps, no draw lists them all. Draws then differ from those of release 1.0.
LARGE = 2**15

# What prioritized draws go by, which is `(priority + eps) ** alpha` for each step: a function that
# gives that at some places, the least positive one, and a proposer, unless they are all 0.
Masses = tuple[Callable[[Array], Array], float, "Proposer | None"]
# Gives this many candidates at random, with -1 for any that it already knows to be unfit.
Proposer = Callable[[int], Array]


class Population(ABC):
    """The live steps of one store or of several, or a view's part of them.

    A *place* stands for a step until the call ends, and a *record* for an episode. In one store
    they are positions in the index's tables. -1 is padding, or something that is not here.

    Attributes:
        draws: the generator, and the progress of beta and of the current pass.
        quota: what `max_uses` leaves, or None where uses are not limited.
        links: the connectors that a draw runs.
        names_episodes: whether a view has chosen some episodes.
        index: where places are positions in one, that index.
        before: the `mark` that the present call began with.
        postponed: while it is a list, `read` may leave long decodings there.
    """

    draws: DrawState
    quota: Quota | None = None
    links: list[Any]
    names_episodes = is_mixed = False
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

    def mark(self) -> Any:
        return self.draws.mark()

    def rewind(self, mark: Any) -> None:
        self.draws.rewind(mark)

    def drawers(self) -> list["Population"]:
        """Those with a sampler and draws of their own: this one or, in a mix, each source's."""
        return [self]
