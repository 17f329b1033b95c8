"""Each kind of draw, from choosing steps to the finished batch."""

from collections.abc import Callable
from copy import copy
from functools import partial
from typing import Any, Self

import numpy as np

from diskreplay import checks
from diskreplay.batch import Array, Batch, Episode
from diskreplay.errors import NotEnoughData, UsageError
from diskreplay.index import records as r
from diskreplay.options import Uniform
from diskreplay.sampling import reach as links
from diskreplay.sampling.groups import Groups
from diskreplay.sampling.picker import Picker, count_uses
from diskreplay.sampling.reach import Reach
from diskreplay.sampling.sampler import Drawer
from diskreplay.sampling.samplers import choose
from diskreplay.sampling.scope import Scope, Subset, episodes_in, everything
from diskreplay.sampling.window import Window, checked_length, picks_of
from diskreplay.storage.tail import step_bytes
from diskreplay.store import connectors, edits
from diskreplay.store.store import Store, as_batch, with_steps

Delivery = Callable[[], Any]

_SIMPLE = {int, float, str, type(None)}


class Draws:
    """The `Source` for a subset of one store. The caller holds the store's lock.

    A *connector's* reader goes through the hot cache, runs no connectors and counts no uses.
    """

    def __init__(
        self, store: Store, subset: Subset | None, drawer: Drawer | None, for_connector: bool
    ) -> None:
        self.store = store
        self.subset = subset
        self.for_connector = for_connector
        self._drawer = drawer
        self._memos: dict[Any, tuple[Any, Any]] = {}

    @property
    def drawer(self) -> Drawer:
        stored = self.store.state.drawer
        return self._drawer or (stored.for_connectors() if self.for_connector else stored)

    @property
    def scope(self) -> Scope:
        index, subset = self.store.state.index, self.subset
        if subset is None:
            return everything(index)
        return self.memo("scope", (index, index.version), lambda: subset.resolve(index))

    @property
    def size(self) -> int:
        return self.scope.size

    def as_connectors_reader(self) -> Self:
        twin = copy(self)
        twin.for_connector = True
        return twin

    def episode_records(self, whole: bool = False) -> Array:
        index = self.store.state.index
        validity = index, index.version
        return self.memo(
            ("episodes", whole), validity, lambda: episodes_in(index, self.scope, whole)
        )

    def ids(self) -> Array:
        index = self.store.state.index
        return index.steps.data["id"][self.scope.positions(index)]

    def sample(self, n: Any, options: tuple[Any, ...], replace: bool, beta: Any) -> Delivery:
        window = self.window(options)
        positions, weights = self._draw(n, window.reach, replace, beta)
        return self._delivery(self.cut(window, positions, weights), positions)

    def get(self, ids: Any, options: tuple[Any, ...]) -> Batch:
        ids, index = checked_id_list(ids), self.store.state.index
        positions = index.find(ids)
        if not (found := self.scope.holds(positions)).all():
            raise KeyError(f"there is no step with id {ids[~found][0]}")
        window = self.window(options)
        if not (whole := links.whole(index, positions, window.reach)).all():
            raise KeyError(f"the window of step {ids[~whole][0]} has lost a step")
        return self.cut(window, positions, np.ones(len(ids), np.float32))

    def sample_sequences(
        self, n: Any, length: Any, pad: bool, across: bool, beta: Any, fields: Any
    ) -> Delivery:
        reach = sequence_reach(length, pad, across, self.subset)
        self.allow(reach)
        names = self.store.schema.select(fields)
        starts, weights = self._draw(n, reach, True, beta)
        return self._delivery(*self.read_sequences(names, starts, reach, weights))

    def sample_groups(
        self, n: Any, by: Any, size: Any, pad: bool, replace: bool, fields: Any
    ) -> Delivery:
        n, size = checks.whole("n", n), None if size is None else checked_length("size", size)
        names = self.store.schema.select(fields)
        positions = self.groups(by).draw(self.drawer.generator, n, size, pad, replace)
        return self._delivery(self.read(names, positions, np.ones(n, np.float32)), positions)

    def sample_episodes(self, n: Any) -> Delivery:
        n, index = checks.whole("n", n), self.store.state.index
        self.allow(Reach(ahead=1))
        records = self.episode_records(whole=True)
        records = records[choose_episodes(self.drawer, n, len(records), self.size)]
        return self._delivery(self.read_episodes(records), index.episode_positions(records))

    def groups(self, by: Any) -> Groups:
        state, schema = self.store.state, self.store.schema
        if schema.select([by]) != [by]:
            raise UsageError(f"groups need a single field, and {by!r} has parts")
        validity = state.index, state.index.layout, state.edits if by in schema.mutable else 0
        groups: Groups = self.memo(("groups", by), validity, Groups)
        groups.update(state.index, self.scope, lambda at: self.store.read_columns([by], at)[by])
        return groups

    def window(self, options: tuple[Any, ...]) -> Window:
        """Checking the options costs as much as a small draw, so the usual ones are remembered."""
        schema = self.store.schema
        if _SIMPLE.issuperset(map(type, options)):
            key = schema, options, tuple(map(type, options))
            window = self.memo("window", key, lambda: Window(schema, *options))
        else:
            window = Window(schema, *options)
        self.allow(window.reach)
        return window

    def allow(self, reach: Reach) -> None:
        if (reach.back or reach.ahead) and self.store.state.keeping.rule == r.STEP_RESERVOIR:
            raise UsageError(
                "Reservoir(unit='step') keeps scattered steps, so it has no windows, sequences or "
                "episodes to draw; use Reservoir(unit='episode')"
            )

    def _draw(self, n: Any, reach: Reach, replace: bool, beta: Any) -> tuple[Array, Array]:
        state = self.store.state
        beta = None if beta is None else checks.number("beta", beta)
        max_uses = state.config.max_uses or 0 if self._counts_uses() else 0
        picker = Picker(
            state.index, self.scope, checks.whole("n", n), reach, bool(replace), max_uses
        )
        return picker.picked, self.drawer.draw(picker, state.config.sampler or Uniform(), beta)

    def cut(self, window: Window, positions: Array, weights: Array) -> Batch:
        steps, picks, discounts, valid = window.cut(self.store.state.index, positions)
        columns = self.store.read(picks, self.is_hot())
        window.finish(columns)
        batch = with_steps(as_batch(Batch, self.store.schema, columns), steps)
        batch.weights, batch.discounts, batch.valid = weights, discounts, valid
        batch.n_step, batch.gamma = window.n_step, window.gamma
        return batch

    def read(self, names: list[str], positions: Array, weights: Array) -> Batch:
        schema, steps = self.store.schema, self.store.state.index.describe(positions)
        columns = self.store.read(picks_of(schema, names, steps), self.is_hot())
        batch = with_steps(as_batch(Batch, schema, columns), steps)
        batch.weights = weights
        return batch

    def read_sequences(
        self, names: list[str], starts: Array, reach: Reach, weights: Array
    ) -> tuple[Batch, Array]:
        """The batch, and its steps' positions."""
        index = self.store.state.index
        positions = links.walk(index, starts, reach)
        batch = self.read(names, positions, weights)
        if reach.across and "is_first" not in batch:
            batch["is_first"] = index.describe(positions).flags & r.FIRST != 0
        return batch, positions

    def read_episodes(self, records: Array) -> list[Episode]:
        episodes = [self.store.read_episode(record, self.is_hot()) for record in records]
        for episode in episodes:
            episode.weights = np.ones(episode.size, np.float32)
        return episodes

    def _delivery(self, drawn: Any, positions: Array) -> Delivery:
        index = self.store.state.index
        return partial(self._deliver, drawn, positions, (index, index.version))

    def _deliver(self, drawn: Any, positions: Array, chosen_at: tuple[Any, int]) -> Any:
        """Run the connectors. Only when they succeed does the draw count."""
        store, index = self.store, self.store.state.index
        if self.for_connector:
            return drawn
        connectors = store.chain.on_sample
        # A connector may change the store, and so may an earlier delivery to the same mix.
        if connectors or chosen_at != (index, index.version):
            ids = ids_in(drawn)
            store.chain.rebind()
            drawn = connected(connectors, drawn)
            store.settle()
            index = store.state.index
            positions = index.find(ids)
        if not store.writable:
            index.counters[r.SAMPLED] += np.count_nonzero(positions >= 0)
            return drawn
        index.counters[r.SAMPLED] += count_uses(
            index.uses.data, index.uses.dirty, positions.ravel()
        )
        edits.remove_used_up(store, positions)
        store.changed = True
        return drawn

    def _counts_uses(self) -> bool:
        return self.store.writable and not self.for_connector

    def is_hot(self) -> bool:
        """A view is worth caching when it fits, and its chunks cost something to get."""
        if self.for_connector or self.subset is None:
            return self.for_connector
        store, specs = self.store, self.store.state.catalog.specs.values()
        size = self.scope.size * step_bytes([store.schema.fields[n] for n in store.schema.stored])
        is_costly = not store.backend.is_local or any(spec.codec for spec in list(specs))
        return is_costly and size <= store.cache.budget * 3 // 4

    def memo(self, name: Any, validity: Any, make: Any) -> Any:
        if name not in self._memos or self._memos[name][0] != validity:
            self._memos[name] = validity, make()
        return self._memos[name][1]


def checked_id_list(ids: Any) -> Array:
    ids = np.atleast_1d(checks.id_array("ids", ids))
    if ids.ndim != 1:
        raise UsageError(f"get takes a list of ids, not an array of shape {ids.shape}")
    return ids


def sequence_reach(length: Any, pad: bool, across: bool, subset: Subset | None) -> Reach:
    if across and subset and subset.names_episodes:
        raise UsageError("across_episodes would leave a view of chosen episodes")
    return Reach(0, checked_length("length", length) - 1, not pad, bool(across))


def choose_episodes(drawer: Drawer, n: int, whole: int, steps: int) -> Array:
    """`n` ranks among the `whole` episodes of a source that has this many steps."""
    if not whole:
        lost = "; every episode has lost a step" if steps else ""
        raise NotEnoughData(f"there are no whole episodes to draw{lost}")
    return choose(drawer.generator, whole, n, replace=True)


def ids_in(drawn: Batch | list[Episode]) -> Array:
    """A flat copy of a draw's ids."""
    batches = drawn if isinstance(drawn, list) else [drawn]
    return np.concatenate([batch.ids.ravel() for batch in batches])


def connected(links: list[connectors.Link], drawn: Any) -> Any:
    if isinstance(drawn, list):
        return [connectors.run(links, episode) for episode in drawn]
    return connectors.run(links, drawn)
