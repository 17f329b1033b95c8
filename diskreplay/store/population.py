"""The steps of one store, or of a view of it, as the reading calls see them."""

from collections.abc import Callable
from copy import copy
from typing import TYPE_CHECKING, Any, TypeVar

import numpy as np

from diskreplay.batch import Array, Batch, Episode
from diskreplay.conditions import Conditions
from diskreplay.errors import UsageError
from diskreplay.index import records as r
from diskreplay.index.index import Steps
from diskreplay.index.priorities import Scale
from diskreplay.index.sum_tree import SumTree
from diskreplay.native.rng import fractions, integers
from diskreplay.options import SamplerOption, Uniform
from diskreplay.sampling import population as populations
from diskreplay.sampling import window as windows
from diskreplay.sampling.eligible import Eligible
from diskreplay.sampling.groups import Groups
from diskreplay.sampling.holes import Holes
from diskreplay.sampling.large_groups import LargeGroups
from diskreplay.sampling.members import Members
from diskreplay.sampling.population import Ceiling, Drawn, Masses, Population, Proposer, Take
from diskreplay.sampling.sampler import DrawState
from diskreplay.sampling.scope import Scope, Subset, are_whole, episodes_in, everything, ranked
from diskreplay.sampling.window import Fields, Reach, Window, WindowOptions, picks_of
from diskreplay.schema.field import Field, step_bytes
from diskreplay.schema.schema import Columns, Schema
from diskreplay.storage import ragged
from diskreplay.store import connectors
from diskreplay.store.matcher import Filter, doubt_about, shared_matcher
from diskreplay.store.state import State

if TYPE_CHECKING:
    from diskreplay.store.store import Store

Kind = TypeVar("Kind", bound=Batch)
Value = TypeVar("Value")

_SIMPLE = {int, float, str, type(None)}
_ELIGIBLE_TREES = 2
_FLAGS_AS_MASK = np.arange(256) & r.LIVE != 0


class StorePopulation(Population):
    """It is used inside a block of its store, and remembers what it can until the steps change.

    A connector's reader goes through the hot cache, runs no connectors and counts no uses.
    """

    def __init__(
        self,
        store: "Store",
        state: State,
        subset: Subset | None = None,
        draws: DrawState | None = None,
        for_connector: bool = False,
    ) -> None:
        self.store, self.state, self.index = store, state, state.index
        self.subset = subset = subset and _in_lineage(subset, state)
        self.for_connector = for_connector
        self.draws = draws or (state.draws.for_connectors() if for_connector else state.draws)
        self.quota = None if for_connector else store.quota
        self.links = [] if for_connector else store.chain.on_sample
        self.names_episodes = subset is not None and subset.names_episodes
        self._filter = Filter(store, state, subset) if subset and subset.conditions else None
        self._memos: dict[object, tuple[object, Any]] = {}
        self._members: dict[int, Members] = {}
        self._eligible: dict[object, Eligible] = {}  # The most recently used is last.

    @property
    def sampler(self) -> SamplerOption:
        return self.state.config.sampler or Uniform()

    @property
    def scope(self) -> Scope:
        index, subset = self.index, self.subset
        if subset is None:
            return everything(index)
        return self._memo("scope", self._version(), lambda: self._resolve(subset))

    @property
    def size(self) -> int:
        return len(self.index) if self.subset is None else self.scope.size

    @property
    def is_large(self) -> bool:
        """A view's share of a growing store counts early."""
        return len(self.index) > populations.LARGE and self.size > populations.LARGE // 16

    @property
    def schema(self) -> Schema:
        return self.state.require_schema()

    def narrowed(
        self, last: int | None, episodes: Array | None, where: Conditions = ()
    ) -> "StorePopulation":
        subset = Subset(last, episodes, self.subset, where)
        return StorePopulation(self.store, self.state, subset, self.draws, self.for_connector)

    def for_connectors(self) -> "StorePopulation":
        """The same steps, as a connector reads them."""
        twin = copy(self)
        twin.for_connector, twin.quota, twin.links = True, None, []
        return twin

    def fields(self) -> dict[str, Field]:
        return dict(self.state.known_fields)

    def ids(self) -> Array:
        positions = self.scope.positions(self.index)
        return self.index.steps.data["id"][positions]

    def largest_id(self) -> int:
        return max(self.index.next_id - 1, 0)

    def find(self, ids: Array) -> Array:
        return self._within(self.index.find(ids))

    def proposer(self) -> Proposer:
        (lo, hi, size, members, _), generator = self.scope, self.draws.generator
        if members is None:
            return lambda count: integers(generator, lo, hi, count)
        return lambda count: members[integers(generator, 0, size, count)]

    def at_ranks(self, ranks: Array) -> Array:
        scope = self.scope
        if scope.members is not None:
            return scope.members[ranks]
        if scope.size == scope.hi - scope.lo:
            return ranks + scope.lo
        return self._memo("holes", None, lambda: Holes(self.index)).live_from(scope.lo, ranks)

    def masses(self, alpha: float, eps: float) -> Masses:
        tree, generator = self.index.priorities.tree(alpha, eps), self.draws.generator

        def propose(count: int) -> Array:
            return self._within(tree.find(fractions(generator, count)))

        return Masses(tree.leaves, tree.least, propose if tree.total else None)

    def ceiling(self) -> int:
        return self.index.next_id

    def ranked(self, key: int, ceiling: Ceiling, start: int, stop: int) -> Array:
        assert isinstance(ceiling, int)
        return ranked(self.index, self.scope, key, ceiling, start, stop)

    def id_spans(self) -> list[tuple[int, int]]:
        """A crash or a rewind skips whole epochs of ids, which are left out."""
        lo, hi, size, members, _ = self.scope
        if size and members is not None:
            lo, hi = int(members[0]), int(members[-1]) + 1
        spans: list[tuple[int, int]] = []
        while size and lo < hi:
            start = self._id_at(lo)
            epoch = start - start % r.EPOCH
            lo = min(self.index.position_from(epoch + r.EPOCH), hi)
            resumed = epoch + spans[-1][1] % r.EPOCH if spans else start
            spans.append((min(start, resumed), self._id_at(lo - 1) + 1))
        return spans

    def ids_within(self, spans: Array) -> list[Array]:
        index, scope = self.index, self.scope
        index.find(spans)  # The index's pages come in two rounds, and not in one for each span.
        bounds = [[index.position_from(edge) for edge in span] for span in spans.tolist()]
        if scope.members is not None:  # The steps between a view's own need not be loaded.
            parts = [scope.members[slice(*scope.members.searchsorted(each))] for each in bounds]
            index.steps.load(np.concatenate(parts))
            return [index.describe(positions).ids for positions in parts]
        index.steps.load(np.concatenate([np.arange(lo, hi) for lo, hi in bounds]))
        live = (index.live_positions(lo, hi) for lo, hi in bounds)
        return [index.describe(positions[scope.holds(positions)]).ids for positions in live]

    def allow(self, reach: Reach) -> None:
        if (reach.back or reach.ahead) and self.state.keeping.rule == r.STEP_RESERVOIR:
            raise UsageError(
                "Reservoir(unit='step') keeps scattered steps, so it has no windows, sequences or "
                "episodes to draw; use Reservoir(unit='episode')"
            )

    def is_whole(self, places: Array, reach: Reach) -> Array:
        self.allow(reach)
        return windows.whole(self.index, self._within(places), reach)

    def screen(self, candidates: Array, reach: Reach) -> tuple[Array, Array]:
        self.index.load_around(candidates, reach.back, reach.ahead, reach.across)
        return candidates, self.index.steps.data

    def eligible(self, reach: Reach) -> Array:
        positions = self.scope.positions(self.index)
        return positions[windows.whole(self.index, positions, reach)]

    def eligible_proposer(self, reach: Reach, scale: Scale | None) -> Proposer | None:
        tree, generator = self.eligible_tree(reach, scale), self.draws.generator
        return (lambda count: tree.find(fractions(generator, count))) if tree.total else None

    def least_eligible(self, reach: Reach, scale: Scale) -> float:
        return self.eligible_tree(reach, scale).least

    def eligible_tree(self, reach: Reach, scale: Scale | None) -> SumTree:
        key = reach._replace(members=1), scale, scale and self.index.priorities.table
        known = self._eligible.pop(key) if key in self._eligible else None
        self._eligible[key] = known or Eligible(self.index, reach, scale)
        if len(self._eligible) > _ELIGIBLE_TREES:
            del self._eligible[next(iter(self._eligible))]
        return self._eligible[key].tree(self.scope)

    def groups(self, by: str) -> Groups:
        if self.schema.select([by]) != [by]:
            raise UsageError(f"groups need a single field, and {by!r} has parts")
        index, is_large = self.index, self.subset is None and self.is_large
        validity = index.layout, is_large, self._edits_to(by), self._version()[1], self.schema
        groups = self._memo(
            ("groups", by), validity, lambda: LargeGroups(index) if is_large else Groups()
        )
        groups.update(self.index, self.scope, lambda at: self.store.read_columns([by], at)[by])
        return groups

    def window(self, options: WindowOptions) -> Window:
        """Checking the options costs as much as a small draw, so the usual ones are remembered."""
        schema, kinds = self.schema, tuple(map(type, options))
        if not _SIMPLE.issuperset(kinds):
            return Window(schema, options)
        return self._memo("window", (schema, options, kinds), lambda: Window(schema, options))

    def walk(self, starts: Array, reach: Reach) -> Array:
        return windows.walk(self.index, starts, reach)

    def read_windows(self, places: Array, window: Window) -> Batch:
        steps, picks, discounts, valid = window.locate(self.index, places)
        columns = self.store.read(picks, self._is_hot())
        window.finish(columns)
        batch = self._as_batch(Batch, columns, steps)
        batch.discounts, batch.valid = discounts, valid
        batch.n_step, batch.gamma = window.n_step, window.gamma
        return batch

    def read_steps(self, places: Array, names: list[str], mark_firsts: bool = False) -> Batch:
        steps = self.index.describe(places)
        columns = self.store.read(picks_of(self.schema, names, steps), self._is_hot())
        batch = self._as_batch(Batch, columns, steps)
        if mark_firsts and "is_first" not in batch:
            batch["is_first"] = steps.flags & r.FIRST != 0
        return batch

    def hold(self, ids: Array, names: list[str], reach: Reach | None) -> object:
        positions = self.index.find(ids)
        positions = positions[positions >= 0]
        if self._is_hot() or not len(positions):
            return None
        if reach is None:
            segments = self.index.describe(positions).refs >> (self.index.segment_shift + 1)
            positions = positions[np.unique(segments, return_index=True)[1]]
        elif reach.back or reach.ahead:  # Only the steps at a block's edges lead out of it.
            near = windows.walk(self.index, positions, Reach(1, 1, across=reach.across))
            leads_out = ((near >= 0) & ~np.isin(near, positions)).any(axis=1)
            margins = windows.walk(self.index, positions[leads_out], reach)
            positions = np.append(positions, margins[margins >= 0])
        picks = picks_of(self.schema, names, self.index.describe(positions))
        return self.store.hold(picks, is_lasting=True)

    def stores(self) -> list["Store"]:
        return [self.store]

    def episode_records(self, whole: bool = False) -> Array:
        index = self.index
        return self._memo(whole, self._version(), lambda: episodes_in(index, self.scope, whole))

    def episode_count(self) -> int:
        if self.subset is None:
            return int(self.index.counters[r.LIVE_EPISODES])
        return len(self.episode_records())

    def episode_proposer(self) -> Proposer | None:
        index, scope, generator = self.index, self.scope, self.draws.generator
        if not self.is_large:
            return None
        ids = index.episode_span()

        def propose(count: int) -> Array:
            records = index.find_episodes(integers(generator, ids.start, ids.stop, count))
            return np.where(are_whole(index, scope, records), records, -1)

        return propose

    def find_episodes(self, ids: Array, anywhere: bool = False) -> Array:
        records = self.index.find_episodes(ids)
        if anywhere or self.subset is None:
            return records
        return np.where(np.isin(records, self.episode_records()), records, -1)

    def episode_ids(self) -> Array:
        return self.index.episodes.read(self.episode_records())["id"].copy()

    def match_episodes(self, where: Conditions) -> Array:
        ids = shared_matcher(self.store, self.state, where).ids()
        return ids[self.find_episodes(ids) >= 0]

    def doubt_about(self, where: Conditions) -> str | None:
        return doubt_about([self.state], where)

    def episode_table(self) -> dict[str, Array]:
        records, state = self.index.episodes.read(self.episode_records()), self.state
        streams, metadata = np.empty((2, len(records)), object)
        names = state.stream_names.some(map(str, np.unique(records["stream"])))
        streams[:] = [names[str(number)] for number in records["stream"].tolist()]
        state.episode_metadata.some(map(str, records["id"].tolist()))  # Reads the pages together.
        for row, episode_id in enumerate(records["id"].tolist()):
            metadata[row] = state.metadata_of(episode_id)
        return {
            "id": records["id"].copy(),
            "length": records["live"].astype(np.int64),
            "ended": np.array(r.ENDINGS, object)[records["ended"]],
            "stream": streams,
            "metadata": metadata,
        }

    def episode_places(self, records: Array) -> Array:
        return self.index.episode_positions(records)

    def read_episodes(self, records: Array) -> list[Episode]:
        return [self._read_episode(record, None, self._is_hot()) for record in records]

    def look_up_episode(self, record: int, fields: Fields, is_scan: bool) -> Episode:
        hot = self.for_connector or self.subset is not None or not is_scan
        return self._read_episode(record, fields, hot)

    def draw(self, n: int, take: Take) -> "_StoreDraw":
        if self.for_connector or self.store.limiter is None:
            return _StoreDraw(self, *take(self, n))
        with self.store.limiter.drawing(self.state):
            return _StoreDraw(self, *take(self, n))

    def release(self) -> None:
        if self.quota is not None:
            self.quota.release()

    def _id_at(self, position: int) -> int:
        return int(self.index.describe(np.array([position])).ids[0])

    def _version(self) -> tuple[int, int]:
        """Changes when the steps of the store do, or the episodes that meet a view's conditions."""
        if self._filter:
            self._filter.update()
        return self.index.version, self._filter.version if self._filter else 0

    def _resolve(self, subset: Subset) -> Scope:
        return (self._filter.subset if self._filter else subset).resolve(self.index, self._members)

    def _edits_to(self, name: str) -> object:
        """Differs from its last value if any step's value of a field may have been set since."""
        if (table := self.index.mutable.get(name)) is None:
            return None
        watch, token = self._memo(("edits", name), table, lambda: (table.watch(), [0]))
        changed = table.news(watch)
        token[0] += changed is None or len(changed) > 0
        return table, token[0]

    def _within(self, positions: Array) -> Array:
        if self.subset is None:
            return positions
        return np.where(self.scope.holds(positions), positions, -1)

    def _read_episode(self, record: int, fields: Fields, hot: bool) -> Episode:
        steps = self.index.describe(self.index.episode_positions(np.array([record])))
        columns = self.store.read(picks_of(self.schema, self.schema.select(fields), steps), hot)
        episode, entry = self._as_batch(Episode, columns, steps), self.index.episodes.data[record]
        episode.id, episode.ended = int(entry["id"]), r.ENDINGS[entry["ended"]]
        episode.metadata = self.state.metadata_of(episode.id)
        episode.gaps = np.flatnonzero(steps.flags[1:] & r.GAP_BEFORE) + 1
        return episode

    def _as_batch(self, kind: type[Kind], columns: Columns, steps: Steps) -> Kind:
        batch = as_batch(kind, self.schema, columns)
        batch.ids, batch.episode_ids = steps.ids, steps.episodes
        batch.mask = _FLAGS_AS_MASK.take(steps.flags)
        return batch

    def _is_hot(self) -> bool:
        """A view is worth caching when it fits, and its chunks cost something to get."""
        if self.for_connector or self.subset is None:
            return self.for_connector
        store, schema, specs = self.store, self.schema, list(self.state.catalog.specs.values())
        size = self.scope.size * step_bytes([schema.fields[name] for name in schema.stored])
        is_costly = not store.backend.is_local or any(spec.codec.compresses for spec in specs)
        return is_costly and size <= store.cache.budget * 3 // 4

    def _memo(self, name: object, validity: object, make: Callable[[], Value]) -> Value:
        memo = self._memos.get(name)
        if memo is None or memo[0] != validity:
            memo = self._memos[name] = validity, make()
        return memo[1]


def _in_lineage(subset: Subset, state: State) -> Subset:
    """Without the episodes whose ids have passed to others."""
    episodes = subset.witnesses.same_in(state) if subset.witnesses else subset.episodes
    parent = subset.parent and _in_lineage(subset.parent, state)
    return Subset(subset.last, episodes, parent, subset.where)


class _StoreDraw:
    def __init__(self, population: StorePopulation, drawn: Drawn, positions: Array) -> None:
        self._population, self._drawn, self._positions = population, drawn, positions.ravel()
        self._ids = ids_in(drawn)
        # A connector may change the store, and so may an earlier draw of the same mix.
        self._version = population.index, population.index.version

    def connect(self) -> Drawn:
        if not (links := self._population.links):
            return self._drawn
        self._population.store.chain.rebind()
        return connect(links, self._drawn)

    def count(self) -> None:
        if not self._population.for_connector:
            self._population.store.count_uses(self._ids, self._positions, self._version)


def as_batch(kind: type[Kind], schema: Schema, columns: Columns) -> Kind:
    """Nest flat columns into a batch, padding the ragged ones."""
    lengths = {}
    for name in schema.ragged:
        if name in columns:
            padded, lengths[name] = ragged.pad(schema.fields[name], columns[name])
            columns = {**columns, name: padded}
    batch = kind(schema.nest(columns))
    batch.lengths = lengths
    return batch


def ids_in(drawn: Drawn) -> Array:
    """A flat copy of the ids that count as drawn, which those of a burn-in do not."""
    if type(drawn) is list:
        return np.concatenate([episode.ids for episode in drawn])
    batch: Any = drawn
    return (batch.ids[:, batch.burn_in :] if batch.burn_in else batch.ids).flatten()


def connect(links: list[connectors.Link], drawn: Any) -> Any:
    if isinstance(drawn, list):
        return [connectors.run(links, episode) for episode in drawn]
    return connectors.run(links, drawn)
