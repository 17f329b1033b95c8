"""The steps of one store, or of a view of it, as the reading calls see them."""

from collections.abc import Callable
from copy import copy
from functools import partial
from typing import Any, TypeVar

import numpy as np

from diskreplay.base.conditions import Conditions
from diskreplay.batch import Array, Batch, Episode
from diskreplay.errors import UsageError
from diskreplay.index import records as r
from diskreplay.index.index import Index
from diskreplay.index.priorities import Scale
from diskreplay.index.sum_tree import SumTree
from diskreplay.kernels import links
from diskreplay.kernels.plans import walk
from diskreplay.kernels.rng import fractions, integers
from diskreplay.options import Prioritized, SamplerOption, Uniform
from diskreplay.sampling import population as populations
from diskreplay.sampling.draw import Draw
from diskreplay.sampling.eligible import Eligible
from diskreplay.sampling.groups import Groups, GroupShape
from diskreplay.sampling.holes import Holes
from diskreplay.sampling.plan import Plan
from diskreplay.sampling.population import Population, Proposer
from diskreplay.sampling.reading import Fields, Reach, Reading, checked_fields
from diskreplay.sampling.scope import Scope, Subset, episodes_in, everything, have_windows
from diskreplay.sampling.state import DrawState
from diskreplay.schema.field import Field, step_bytes
from diskreplay.schema.schema import Schema
from diskreplay.store import connectors
from diskreplay.store.matcher import Matcher
from diskreplay.store.selection import Selection, shared
from diskreplay.store.state import State
from diskreplay.store.store import Store

Value = TypeVar("Value")

_MOST_PLANS = 64
_UNIFORM = Uniform()
_ELIGIBLE_TREES = 2


class StorePopulation(Population):
    """It is used inside a block of its store, and remembers what it can until the steps change.

    A connector's reader goes through the hot cache, runs no connectors and counts no uses.
    """

    index: Index
    shown: Schema | None = None  # The fields as a projection shows them.

    def __init__(
        self,
        store: Store,
        state: State,
        subsets: tuple[Subset, ...] = (),
        draws: DrawState | None = None,
        for_connector: bool = False,
    ) -> None:
        self.store, self.state, self.index = store, state, state.index
        self._subsets, self.is_view = subsets, bool(subsets)
        is_partial = subsets or (store.is_writable and state.config.awaits_checkpoints)
        self._view = Selection(store.values, state, subsets) if is_partial else None
        self.for_connector = for_connector
        self.draws = draws or (state.draws.for_connectors() if for_connector else state.draws)
        self.mark = self.draws.mark  # type: ignore[method-assign]
        self.quota = None if for_connector else store.quota
        self.links = [] if for_connector else store.chain.on_sample
        self.names_episodes = any(subset.names_episodes for subset in subsets)
        self.names_steps = any(subset.steps for subset in subsets)
        is_limited = store.quota is not None or store.limiter is not None
        keeps_steps = getattr(state.config.eviction, "unit", "") == "step"
        if store.backend.is_local and not (subsets or for_connector or is_limited or keeps_steps):
            self.warm_samplers = Uniform, type(None)
        self._memos: dict[object, tuple[object, Any]] = {}
        self.plans: dict[Reading, Plan] = {}
        self._eligible: dict[object, Eligible] = {}  # The most recently used is last.

    @property
    def sampler(self) -> SamplerOption:
        return self.state.config.sampler or _UNIFORM

    @property
    def scope(self) -> Scope:
        return everything(self.index) if self._view is None else self._view.scope()

    @property
    def size(self) -> int:
        return self.index.counters.item(r.LIVE_STEPS) if self._view is None else self.scope.size

    @property
    def is_large(self) -> bool:
        """A view's share of a growing store counts early."""
        return len(self.index) > populations.LARGE and self.size > populations.LARGE // 16

    @property
    def schema(self) -> Schema:
        return self.shown or self.state.require_schema()

    @property
    def parts(self) -> dict[int, "StorePopulation"]:  # type: ignore[override]
        return {0: self}

    def gather(self, own: Callable[[Any], Array]) -> Array:
        return own(self)

    def translate(self, values: Array, own: Callable[[Any, Array], Array]) -> Array:
        return own(self, values)

    def episodes(self, records: Array, own: Callable[[Any, int], Episode]) -> list[Episode]:
        return [own(self, record) for record in records]

    def narrowed(self, subset: Subset) -> "StorePopulation":
        subsets = *self._subsets, subset
        return StorePopulation(self.store, self.state, subsets, self.draws, self.for_connector)

    def projected(self, schema: Schema) -> "StorePopulation":
        """The same steps with only some fields, whose floats may be wider."""
        twin = copy(self)
        twin.shown, twin.plans = schema, self._memo("projected", schema, dict)
        return twin

    def for_connectors(self) -> "StorePopulation":
        """The same steps, as a connector reads them."""
        twin = copy(self)
        twin.for_connector, twin.quota, twin.links = True, None, []
        return twin

    def fields(self) -> dict[str, Field]:
        return dict(self.shown.fields if self.shown else self.state.known_fields)

    def ids(self) -> Array:
        positions = self.scope.positions(self.index)
        return self.index.steps.column("id", positions)

    def find(self, ids: Array) -> Array:
        return self._within(self.index.find(ids))

    def proposer(self) -> Proposer:
        index, generator = self.index, self.draws.generator
        if self._view is None:
            return partial(integers, generator, index.counters.item(r.HEAD), index.steps.count)
        lo, hi, size, members, _ = self.scope
        if members is None:
            return partial(integers, generator, lo, hi)
        return lambda count: members[integers(generator, 0, size, count)]

    def at_ranks(self, ranks: Array) -> Array:
        scope = self.scope
        if scope.members is not None:
            return scope.members[ranks]
        if scope.size == scope.hi - scope.lo:
            return ranks + scope.lo
        return self._memo("holes", None, lambda: Holes(self.index)).live_from(scope.lo, ranks)

    def masses(
        self, option: Prioritized | None, reach: Reach | None = None
    ) -> tuple[SumTree, Proposer | None]:
        if option and reach is None:
            tree = self.index.priorities.tree(option.alpha, option.eps)
        else:
            tree = self._eligible_tree(option, reach or Reach())
        generator = self.draws.generator

        def propose(count: int) -> Array:
            found = tree.find(fractions(generator, count))
            return found if self._view is None else self._within(found)

        return tree, propose if tree.total else None

    def ids_within(self, spans: Array) -> list[Array]:
        index, scope = self.index, self.scope
        index.find(spans)  # The index's pages come in two rounds, and not in one for each span.
        bounds = [[index.position_from(edge) for edge in span] for span in spans.tolist()]
        parts = [scope.between(lo, hi) for lo, hi in bounds]
        index.steps.load(np.concatenate(parts))
        return [steps.ids[steps.flags & r.LIVE != 0] for steps in map(index.describe, parts)]

    def allow(self, reach: Reach) -> None:
        keeps_steps = getattr(self.state.config.eviction, "unit", "") == "step"
        if keeps_steps and (reach.back or reach.ahead):
            raise UsageError(
                "Reservoir(unit='step') keeps scattered steps, so it has no windows, sequences or "
                "episodes to draw; use Reservoir(unit='episode')"
            )

    def is_whole(self, places: Array, reach: Reach) -> Array:
        self.allow(reach)
        return have_windows(self.index, self._within(places), reach)

    def groups(self, by: str) -> Groups:
        if self.schema.select([by]) != [by]:
            raise UsageError(f"groups need a single field, and {by!r} has parts")
        index, store = self.index, self.store
        make = partial(Groups, index, lambda at: store.values.read_columns([by], at)[by])
        groups = self._memo(("groups", by), (index.layout, self._edits_to(by), self.schema), make)
        groups.update(self.scope, self.version())
        return groups

    def draw_groups(self, by: str, n: int, shape: GroupShape) -> Array:
        is_large = not self._subsets and self.is_large
        return self.groups(by).draw(self.draws.generator, n, shape, self.quota, is_large)

    def plan(self, reading: Reading) -> Plan:
        plan, plans = self.plans.get(reading), self.plans
        if plan is None or plan.schema is not (self.shown or self.state.schema):
            if len(plans) >= _MOST_PLANS:
                plans.clear()
            stored_as, texts = self.state.require_schema(), self.state.vocabulary.texts
            plan = plans[reading] = Plan(self.schema, stored_as, reading, texts)
        return plan

    def walk(self, starts: Array, reach: Reach) -> Array:
        return walk(self.index, starts, reach.back, reach.ahead, reach.across)

    def read(self, places: Array, reading: Reading) -> Batch:
        plan, rows = self.plans.get(reading), self.store.values.rows()
        if plan is None or plan.schema is not (self.shown or self.state.schema):
            plan = self.plan(reading)
        if self.for_connector or (self._subsets and self._is_hot()):
            return plan.read(self.index, places, rows.read_hot, Batch)
        # A bucket's cache may take a map away as soon as the lock is let go.
        rows.postponed = self.postponed if self.store.backend.is_local else None
        try:
            return plan.read(self.index, places, rows.read, Batch)
        finally:
            rows.postponed = None

    def fetch(self, places: Array, reading: Reading) -> list[Any]:
        refs = {} if self._is_hot() else self.plan(reading).locate(self.index, places)[0]
        return self.store.values.rows().hold(refs, is_lasting=False) if refs else []

    def hold(self, ids: Array, names: list[str], reach: Reach | None) -> object:
        positions = self.index.find(ids)
        positions = positions[positions >= 0]
        if self._is_hot() or not len(positions):
            return None
        if reach is None:
            segments = self.index.describe(positions).refs >> (self.index.segment_shift + 1)
            positions = positions[np.unique(segments, return_index=True)[1]]
        elif reach.back or reach.ahead:  # Only the steps at a block's edges lead out of it.
            near = self.walk(positions, Reach(1, 1, across=reach.across))
            leads_out = ((near >= 0) & ~np.isin(near, positions)).any(axis=1)
            margins = self.walk(positions[leads_out], reach)
            positions = np.append(positions, margins[margins >= 0])
        refs = self.store.values.refs([n for n in names if n not in self.index.mutable], positions)
        return self.store.values.rows().hold(refs, is_lasting=True) if refs else []

    def episode_records(self, whole: bool = False) -> Array:
        """The episodes with a step here, or with every step that they ever had."""
        find = partial(episodes_in, self.index, self.scope, whole)
        return self._memo(whole, self.version(), find)

    def episode_count(self) -> int:
        if self._view is None:
            return int(self.index.counters[r.LIVE_EPISODES])
        return len(self.episode_records())

    def find_episodes(self, ids: Array) -> Array:
        records = self.index.find_episodes(ids)
        if self._view is None:
            return records
        return np.where(np.isin(records, self.episode_records()), records, -1)

    def episode_ids(self) -> Array:
        return self.index.episodes.read(self.episode_records())["id"].copy()

    def match_episodes(self, where: Conditions) -> Array:
        ids = shared(Matcher, self.store.values, self.state, where).ids()
        return ids[self.find_episodes(ids) >= 0]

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

    def look_up_episode(self, record: int, fields: Fields, is_scan: bool) -> Episode:
        """Read one through the hot cache, unless for a scan of a whole store."""
        hot = self.for_connector or bool(self._subsets) or not is_scan
        return self.read_episode(record, fields, hot)

    def read_episode(self, record: int, fields: Fields = None, hot: bool | None = None) -> Episode:
        """By default it uses the hot cache as drawn steps do."""
        hot = self._is_hot() if hot is None else hot
        index, rows = self.index, self.store.values.rows()
        plan = self.plan(Reading(fields=checked_fields(fields)))
        positions = index.episode_positions(np.array([record]))
        (rows_kept,) = self.scope.holds(positions).nonzero() if self.names_steps else (None,)
        positions = positions if rows_kept is None else positions[rows_kept]
        episode = plan.read(index, positions, rows.read_hot if hot else rows.read, Episode)
        entry = index.episodes.span(record, record + 1)[0]
        flags = index.steps.column("flags", positions)
        episode.id, episode.ended = int(entry["id"]), r.ENDINGS[entry["ended"]]
        episode.metadata = self.state.metadata_of(episode.id)
        episode.gaps = np.flatnonzero(flags[1:] & r.GAP_BEFORE) + 1
        if rows_kept is not None:
            episode.gaps = np.union1d(episode.gaps, np.flatnonzero(np.diff(rows_kept) > 1) + 1)
        return episode

    def choose(self, request: Any, n: int, beta: Any) -> Draw:
        store = self.store
        if self.quota is not None and not len(self.quota):
            for ids in list(store.undelivered.values()):
                self.quota.claim_reserved(ids)
        if self.for_connector or store.limiter is None:
            return Draw(self, request, n, beta)
        with store.limiter.drawing(self.state):
            return Draw(self, request, n, beta)

    def connect(self, drawn: Any) -> Any:
        self.store.chain.rebind()
        return connect(self.links, drawn)

    def count_uses(self, places: Array, ids: Array | None) -> None:
        store, index = self.store, self.index
        if self.for_connector:
            return
        self.draws.delivered += 1
        if ids is not None:
            with store.reading():  # A connector may have added steps.
                places = index.find(ids)
        while not links.count_uses(index, places, store.is_writable):
            index.uses.load_wanted()
        if store.is_writable:
            self.state.is_dirty = True
            if self.links or self.quota is not None:
                store.note_draw(places)

    def reserve(self, draw: object, ids: Array | None) -> None:
        store = self.store
        if ids is None:
            store.undelivered.pop(draw, None)
        elif not self.for_connector and (store.quota is not None or store.limiter):
            store.undelivered[draw] = ids

    def version(self) -> int:
        """Rises when the scope, as it was last asked for, may have changed."""
        return self.index.version if self._view is None else self._view.version

    def _eligible_tree(self, option: Prioritized | None, reach: Reach) -> SumTree:
        index, scale = self.index, Scale(option.alpha, option.eps) if option else None
        key = reach._replace(members=1), scale, scale and index.priorities.table
        known = self._eligible.pop(key) if key in self._eligible else Eligible(index, reach, scale)
        self._eligible[key] = known
        if len(self._eligible) > _ELIGIBLE_TREES:
            del self._eligible[next(iter(self._eligible))]
        if reach.stride > 1:  # The steps whose numbers change are news to the tree.
            index.numbers.catch_up()
        return known.tree(self.scope)

    def _edits_to(self, name: str) -> object:
        """Differs from its last value if any step's value of a field may have been set since."""
        if (table := self.index.mutable.get(name)) is None:
            return None
        watch, token = self._memo(("edits", name), table, lambda: (table.watch(), [0]))
        changed = table.news(watch)
        token[0] += changed is None or len(changed) > 0
        return table, token[0]

    def _within(self, positions: Array) -> Array:
        if self._view is None:
            return positions
        return np.where(self.scope.holds(positions), positions, -1)

    def _is_hot(self) -> bool:
        """A view is worth caching when it fits, and its chunks cost something to get."""
        if self.for_connector or not self._subsets:
            return self.for_connector
        store, schema, specs = self.store, self.schema, list(self.state.catalog.specs.values())
        size = self.scope.size * step_bytes([schema.fields[name] for name in schema.stored])
        is_costly = not store.backend.is_local or any(spec.codec.compresses for spec in specs)
        return is_costly and size <= store.values.cache.budget * 3 // 4

    def _memo(self, name: object, validity: object, make: Callable[[], Value]) -> Value:
        memo = self._memos.get(name)
        if memo is None or memo[0] != validity:
            memo = self._memos[name] = validity, make()
        return memo[1]


def connect(chain: list[connectors.Link], drawn: Any) -> Any:
    if isinstance(drawn, list):
        return [connectors.run(chain, episode) for episode in drawn]
    return connectors.run(chain, drawn)
