"""Shuffled passes over the steps."""

import numpy as np

from diskreplay.batch import Array
from diskreplay.errors import NotEnoughData
from diskreplay.kernels import choosing
from diskreplay.kernels.rng import integers
from diskreplay.sampling.picker import Picker
from diskreplay.sampling.pool import schedule_of
from diskreplay.sampling.population import SHIFT, Population
from diskreplay.sampling.scope import RANKS, Scope
from diskreplay.sampling.state import Pass
from diskreplay.sampling.turns import Turn

# A pass is listed about this many steps at a time, which bounds its memory.
STRETCH = 2**20


class Shuffler:
    """Caches the next stretch of a pass, or the steps that a loader's passes go over."""

    def __init__(self) -> None:
        self._key, self._start, self._stop = -1, 0, 0
        self._ranks = self._ids = np.zeros(0, np.int64)
        self._scopes: dict[int, tuple[int, Scope, int]] = {}  # Each view's layout, scope and first.
        self._lists_all = False  # Steps join the view, so those outside it are listed too.
        self._eligible: tuple[object, Array | None] = None, None

    def draw_turn(self, picker: Picker, turn: Turn) -> bool:
        """Fill the batch from passes that have no state. False if `max_uses` has left gaps."""
        eligible, count = self._list_eligible(picker), len(picker.picked)
        steps = picker.size if eligible is None else len(eligible)
        assert turn.share is not None
        available = len(range(turn.share.number, steps, turn.share.parts))
        if steps and not available:
            raise NotEnoughData(
                f"a pass of {steps} steps cannot be divided among {turn.share.parts} ranks"
            )
        if available < (1 if picker.replace else count):
            raise picker.shortage(count, available)
        ranks = turn.ranks(steps, available, picker.replace)
        picker.offer(picker.population.at_ranks(ranks) if eligible is None else eligible[ranks])
        return not picker.missing

    def _list_eligible(self, picker: Picker) -> Array | None:
        """The places of the eligible steps, or None if all are."""
        population, reach = picker.population, picker.reach
        if not (reach.back or reach.ahead or reach.stride > 1):
            return None
        versions = [(p.state.digest, p.size, p.version()) for p in population.parts.values()]
        if self._eligible[0] != (reach, versions):
            places = population.eligible(reach)
            self._eligible = (reach, versions), None if len(places) == picker.size else places
        return self._eligible[1]

    def draw(self, picker: Picker, pool_bytes: int | None, state: Pass) -> Pass:
        """Fill the batch, and return the state after it. Another `pool_bytes` starts a new pass."""
        if pool_bytes != (state.schedule and state.schedule.size):
            state = Pass()
        waiting = np.array(state.postponed, np.int64)
        seen, postponed = _offer(picker, waiting)
        postponed += waiting[seen:].tolist()
        population, passes, filled = picker.population, 0, -1
        self._follow_views(population)
        while picker.missing:
            if state.done == RANKS:
                passes += 1
                # A whole pass has not filled the batch. Can any number?
                if passes > 1 and not len(picker.available(population.eligible(picker.reach))):
                    break
                if state.schedule and state.schedule.share.parts > 1 and picker.filled == filled:
                    raise NotEnoughData(
                        f"cannot draw {len(picker.picked)} steps from one of "
                        f"{state.schedule.share.parts} shares of a pass; use fewer workers"
                    )
                state, filled = _begin(population, pool_bytes), picker.filled
            ranks, ids = self._upcoming(picker, state)
            seen, repeats = _offer(picker, ids[: 2 * picker.missing + 64])
            postponed += repeats
            # No further than it has looked, as a step may yet join a view at the next rank.
            is_spent = picker.missing and seen == len(ids)
            state = state._replace(done=self._stop if is_spent else int(ranks[seen - 1]) + 1)
        return state._replace(postponed=tuple(dict.fromkeys(postponed)))

    def _follow_views(self, population: Population) -> None:
        """Forget a stretch that may lack older steps which have joined, as a resumed pass would."""
        for number, part in population.parts.items():
            if not part.is_view:
                continue
            scope = part.scope
            layout, _, first = now = part.index.layout, scope, scope.first
            old_layout, old, old_first = self._scopes.get(number, now)
            self._scopes[number] = now
            has_grown = layout != old_layout or scope.lo < old.lo
            has_regrouped = first < old_first or scope.has_regrouped_since(old)
            pool = population.draws.pool  # It lists only the view's own steps.
            if has_grown or (has_regrouped and (pool or not self._lists_all)):
                self._key = -1
                if pool:
                    pool.forget()
            self._lists_all |= has_regrouped and scope.members is not None

    def _upcoming(self, picker: Picker, state: Pass) -> tuple[Array, Array]:
        if self._key != state.key or not self._start <= state.done < self._stop:
            population, pool = picker.population, picker.population.draws.pool
            if state.schedule and pool:
                found, stop = pool.stretch(population, state.key, state.schedule, state.done)
            else:
                parts = population.parts.values()
                size = sum(len(part.index) for part in parts) if self._lists_all else picker.size
                stop = min(state.done + RANKS // (size // STRETCH + 1), RANKS)
                found = _ranked(population, state, stop, self._lists_all)
            self._ranks, self._ids = found[:, found[0].argsort(kind="stable")]
            self._key, self._start, self._stop = state.key, state.done, stop
        first = np.searchsorted(self._ranks, state.done)
        return self._ranks[first:], self._ids[first:]


def _begin(population: Population, pool_bytes: int | None) -> Pass:
    draws = population.draws
    key = int(integers(draws.generator, 0, 2**53, 1)[0])
    if pool_bytes is None:
        ceilings = {number: part.index.next_id for number, part in population.parts.items()}
        return Pass(key, ceilings if population.index is None else ceilings[0], 0)
    return Pass(key, 0, 0, (), schedule_of(population, pool_bytes, draws.share))


def _ranked(population: Population, state: Pass, stop: int, lists_all: bool = False) -> Array:
    """Rows of ranks and ids, for the steps of a pass that come next, up to the rank `stop`."""
    ceilings = state.ceiling if isinstance(state.ceiling, dict) else {0: state.ceiling}
    found = [np.empty((2, 0), np.int64)]
    for number, part in population.parts.items():
        index, scope, tag = part.index, part.scope, number << SHIFT
        hi = min(scope.hi, index.position_from(ceilings.get(number, 0)))
        index.steps.load_range(scope.lo, hi)
        # Stores share their own ids, so each ranks them by a key of its own.
        rows = choosing.ranked(index.steps, scope.lo, hi, state.key ^ tag, state.done, stop)
        is_whole = lists_all or scope.members is None
        found.append(rows if is_whole else rows[:, scope.holds(index.find(rows[1]))])
        found[-1][1] |= tag
    return np.concatenate(found, axis=1)


def _offer(picker: Picker, ids: Array) -> tuple[int, list[int]]:
    """How many ids were looked at, and which of those the batch already had."""
    places, before = picker.population.find(ids), picker.filled
    seen = picker.offer(places)
    if picker.replace or not before:
        return seen, []
    return seen, ids[:seen][np.isin(places[:seen], picker.picked[:before])].tolist()
