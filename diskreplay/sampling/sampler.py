"""The samplers, and the state that makes their draws repeat."""

from functools import cache
from typing import Any, NamedTuple, Protocol, cast

import numpy as np

from diskreplay import checks
from diskreplay.batch import Array
from diskreplay.errors import NotEnoughData
from diskreplay.index.priorities import Scale
from diskreplay.index.sum_tree import relative_weights
from diskreplay.native.rng import derive_seed, integers, new_generator
from diskreplay.options import Epochs, Prioritized, Uniform
from diskreplay.options import Sampler as OwnSampler
from diskreplay.sampling import custom
from diskreplay.sampling.epochs import Pass, Shuffler
from diskreplay.sampling.picker import Picker
from diskreplay.sampling.pool import Pool, Schedule, Share
from diskreplay.sampling.population import Masses, Population, Proposer
from diskreplay.sampling.window import Fields, Reach

_GENERATOR, _CHILDREN, _CONNECTORS = 1, 2, 3


class Mark(NamedTuple):
    generator: int
    calls: int
    current_pass: Pass


class DrawState:
    """What one sequence of draws depends on, besides the steps.

    Attributes:
        calls: how many prioritized draws were made, which sets beta.
        share: the part of each pooled pass to draw.
        pool: the blocks that such a pass is using.
    """

    share = Share()
    pool: Pool | None = None

    def __init__(self, seed: int) -> None:
        self.seed = seed
        self.generator = new_generator(derive_seed(seed, _GENERATOR))
        self.calls = 0
        self.current_pass, self.shuffler = Pass(), Shuffler()
        self._children = 0
        self._for_connectors: DrawState | None = None

    @classmethod
    def from_json(cls, stored: dict[str, Any]) -> "DrawState":
        draws = cls(stored["seed"])
        schedule = Schedule.from_json(stored["schedule"]) if "schedule" in stored else None
        current_pass = Pass(*stored["pass"])._replace(schedule=schedule)
        draws.rewind(Mark(stored["generator"], int(stored["calls"]), current_pass))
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

    def mark(self) -> Mark:
        return Mark(self.generator[0], self.calls, self.current_pass)

    def rewind(self, mark: Mark) -> None:
        self.generator[0], self.calls, self.current_pass = mark
        self.shuffler = Shuffler()  # It may have listed a pass that now never began.


class Sampler(Protocol):
    def __call__(self, option: Any, picker: Picker, beta: float | None, /) -> Array | None:
        """Fill the picker's batch as `option` says, and return its weights, or None for ones."""


def choose_steps(
    population: Population, n: int, reach: Reach, replace: bool, beta: float | None, fields: Fields
) -> tuple[Array, Array]:
    """The places of `n` steps whose windows are whole, and their weights.

    A pooled pass also starts to fetch the `fields` of the steps that are to come.
    """
    population.allow(reach)
    beta = None if beta is None else checks.number("beta", beta)
    picker, option = Picker(population, n, reach, bool(replace)), population.sampler
    weights = _sampler_for(option.__class__)(option, picker, beta)  # type: ignore[arg-type]
    if pool := population.draws.pool:
        pool.hold(population, fields, reach)
    return picker.picked, np.ones(n, np.float32) if weights is None else weights


def choose_episodes(population: Population, n: int) -> Array:
    """The records of `n` whole episodes, equally likely and with replacement."""
    population.allow(Reach(ahead=1))
    chosen, quota = _proposed_episodes(population, n), population.quota
    if len(chosen) == n:
        return chosen
    records = population.episode_records(whole=True)
    if not len(records):
        lost = "; every episode has lost a step" if population.size else ""
        raise NotEnoughData(f"there are no whole episodes to draw{lost}")
    while len(chosen) < n:
        drawn = records[integers(population.draws.generator, 0, len(records), n - len(chosen))]
        if quota is None:
            return np.append(chosen, drawn)
        fits = np.array([quota.claim(population.episode_places(one)) for one in drawn[:, None]])
        chosen, records = np.append(chosen, drawn[fits]), np.setdiff1d(records, drawn[~fits])
        if not len(records):
            raise NotEnoughData(
                f"cannot draw {n} episodes within max_uses={quota.most}: only {len(chosen)} fit"
            )
    return chosen


def _proposed_episodes(population: Population, n: int) -> Array:
    """As many of the `n` as a few rounds of rejection find."""
    chosen: list[int] = []
    propose, quota = population.episode_proposer(), population.quota
    for spares in (2, 8, 32) if propose else ():
        assert propose is not None
        records = propose(spares * (n - len(chosen) + 4))
        for record in records[records >= 0, None]:
            if quota is None or quota.claim(population.episode_places(record)):
                chosen += record.tolist()
            if len(chosen) == n:
                return np.array(chosen)
    return np.array(chosen, np.int64)


def _fill_by_rejection(picker: Picker, propose: Proposer, scale: Scale | None) -> bool:
    """Where few candidates are eligible, a large population can propose only those that are."""
    if picker.fill_by_rejection(propose, is_patient=False) or not picker.population.is_large:
        return not picker.missing
    exact = picker.population.eligible_proposer(picker.reach, scale)
    return exact is not None and picker.fill_by_rejection(exact)


def _uniform(option: Uniform, picker: Picker, beta: float | None) -> None:
    if not _fill_by_rejection(picker, picker.population.proposer(), None):
        pool = picker.population.eligible(picker.reach)
        picker.fill_from(pool, np.ones(len(pool)))


def _prioritized(option: Prioritized, picker: Picker, beta: float | None) -> Array:
    population, draws = picker.population, picker.population.draws
    masses = population.masses(option.alpha, option.eps)
    scale = Scale(option.alpha, option.eps)
    if picker.reach.stride > 1:  # The other steps keep their first priority, and must not count.
        propose = population.eligible_proposer(picker.reach, scale)
        masses = Masses(masses.of, population.least_eligible(picker.reach, scale), propose)
    if masses.propose is None or not _fill_by_rejection(picker, masses.propose, scale):
        eligible = population.eligible(picker.reach)
        pool = eligible[masses.of(eligible) > 0]
        if len(eligible) and not len(pool):
            raise NotEnoughData("every eligible step has priority 0; raise some, or the eps")
        picker.fill_from(pool, masses.of(pool))
    if beta is None:
        progress = min(draws.calls / option.beta_steps, 1.0) if option.beta_steps else 0.0
        beta = option.beta + (1.0 - option.beta) * progress
    draws.calls += 1
    drawn = masses.of(picker.picked)
    least = drawn.min() if option.normalize == "batch" else masses.least
    return relative_weights(least, drawn, beta)


def _epochs(option: Epochs, picker: Picker, beta: float | None) -> None:
    draws = picker.population.draws
    draws.pool = None if option.pool is None else draws.pool or Pool()
    draws.current_pass = draws.shuffler.draw(
        picker, cast(int | None, option.pool), draws.current_pass
    )


_SAMPLERS: dict[type, Sampler] = {
    Uniform: _uniform,
    Prioritized: _prioritized,
    Epochs: _epochs,
    OwnSampler: custom.draw,
}


@cache
def _sampler_for(kind: type) -> Sampler:
    return next(_SAMPLERS[base] for base in kind.__mro__ if base in _SAMPLERS)
