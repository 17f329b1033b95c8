"""The samplers."""

from functools import cache
from typing import Any, Protocol, cast

import numpy as np

from diskreplay.base import checks
from diskreplay.batch import Array
from diskreplay.errors import NotEnoughData
from diskreplay.kernels.choosing import ones
from diskreplay.kernels.rng import integers
from diskreplay.kernels.trees import relative_weights
from diskreplay.options import Epochs, Prioritized, Uniform
from diskreplay.options import Sampler as OwnSampler
from diskreplay.sampling import custom
from diskreplay.sampling.epochs import Shuffler
from diskreplay.sampling.picker import Picker
from diskreplay.sampling.pool import Pool
from diskreplay.sampling.population import Population
from diskreplay.sampling.reading import Reach
from diskreplay.sampling.scope import are_whole


class Sampler(Protocol):
    def __call__(self, option: Any, picker: Picker, beta: float | None, /) -> Array | None:
        """Fill the picker's batch as `option` says, and return its weights, or None for ones."""


def choose_steps(
    population: Population, n: int, reach: Reach, replace: bool, beta: Any, names: list[str]
) -> tuple[Array, Array]:
    """The places of `n` steps whose windows are whole, and their weights.

    A pooled pass also starts to fetch the named fields of the steps that are to come.
    """
    if reach.back or reach.ahead:
        population.allow(reach)
    beta = None if beta is None else checks.number("beta", beta)
    picker, option = Picker(population, n, reach, replace), population.sampler
    weights = _sampler_for(option.__class__)(option, picker, beta)  # type: ignore[arg-type]
    if pool := population.draws.pool:
        pool.hold(population, names, reach)
    return picker.picked, ones(n) if weights is None else weights


def choose_episodes(population: Population, n: int) -> Array:
    """The records of `n` whole episodes, equally likely and with replacement."""
    population.allow(Reach(ahead=1))
    chosen, quota = _proposed_episodes(population, n), population.quota
    if len(chosen) == n:
        return chosen
    records = population.gather(lambda part: part.episode_records(whole=True))
    if not len(records):
        lost = "; every episode has lost a step" if population.size else ""
        raise NotEnoughData(f"there are no whole episodes to draw{lost}")
    while len(chosen) < n:
        drawn = records[integers(population.draws.generator, 0, len(records), n - len(chosen))]
        if quota is None:
            return np.append(chosen, drawn)
        fits = np.array([quota.claim(quota.index.episode_positions(one)) for one in drawn[:, None]])
        chosen, records = np.append(chosen, drawn[fits]), np.setdiff1d(records, drawn[~fits])
        if not len(records):
            raise NotEnoughData(
                f"cannot draw {n} episodes within max_uses={quota.most}: only {len(chosen)} fit"
            )
    return chosen


def _proposed_episodes(population: Population, n: int) -> Array:
    """As many of the `n` as a few rounds of rejection find, in one large store."""
    chosen: list[int] = []
    index, quota = population.index, population.quota
    if index is None or not population.is_large:
        return np.array(chosen, np.int64)
    span, scope = index.episode_span(), population.parts[0].scope
    for spares in (2, 8, 32):
        count = spares * (n - len(chosen) + 4)
        ids = integers(population.draws.generator, span.start, span.stop, count)
        records = index.find_episodes(ids)
        for record in records[are_whole(index, scope, records), None]:
            if quota is None or quota.claim(index.episode_positions(record)):
                chosen += record.tolist()
            if len(chosen) == n:
                return np.array(chosen)
    return np.array(chosen, np.int64)


def _fill_from_eligible(picker: Picker, option: Prioritized | None) -> None:
    """Rejection has found too few. Propose only eligible steps, or else list them all."""
    population = picker.population
    exact = population.masses(option, picker.reach)[1] if population.is_large else None
    if exact is None or not picker.fill_by_rejection(exact):
        eligible = population.eligible(picker.reach)
        masses = population.masses(option)[0].leaves(eligible) if option else np.ones(len(eligible))
        if len(eligible) and not masses.any():
            raise NotEnoughData("every eligible step has priority 0; raise some, or the eps")
        picker.fill_from(eligible[masses > 0], masses[masses > 0])


def _uniform(option: Uniform, picker: Picker, beta: float | None) -> None:
    if not picker.fill_by_rejection(picker.population.proposer(), False):
        _fill_from_eligible(picker, None)


def _prioritized(option: Prioritized, picker: Picker, beta: float | None) -> Array:
    population, draws = picker.population, picker.population.draws
    masses, propose = population.masses(option)
    if picker.reach.stride > 1:  # The other steps keep their first priority, and must not count.
        masses, propose = population.masses(option, picker.reach)
    if propose is None or not picker.fill_by_rejection(propose, False):
        _fill_from_eligible(picker, option)
    if beta is None:
        progress = min(draws.calls / option.beta_steps, 1.0) if option.beta_steps else 0.0
        beta = option.beta + (1.0 - option.beta) * progress
    draws.calls += 1
    drawn = masses.leaves(picker.picked)
    least = drawn.min() if option.normalize == "batch" else masses.least
    return relative_weights(least, drawn, beta)


def _epochs(option: Epochs, picker: Picker, beta: float | None) -> None:
    draws = picker.population.draws
    draws.pool = None if option.pool is None else draws.pool or Pool()
    draws.shuffler = draws.shuffler or Shuffler()
    if draws.turn is None or draws.turn.share is None or option.pool:
        pool = cast(int | None, option.pool)
        draws.current_pass = draws.shuffler.draw(picker, pool, draws.current_pass)
    elif not draws.shuffler.draw_turn(picker, draws.turn):
        _fill_from_eligible(picker, None)


_SAMPLERS: dict[type, Sampler] = {
    Uniform: _uniform,
    Prioritized: _prioritized,
    Epochs: _epochs,
    OwnSampler: custom.draw,
}


@cache
def _sampler_for(kind: type) -> Sampler:
    return next(_SAMPLERS[base] for base in kind.__mro__ if base in _SAMPLERS)
