"""Drawing with a sampler of the user's own, which knows steps only by their rank in age."""

import threading

import numpy as np

from diskreplay.base import checks
from diskreplay.batch import Array
from diskreplay.errors import NotEnoughData, UsageError
from diskreplay.kernels.rng import integers
from diskreplay.options import Sampler
from diskreplay.sampling.picker import Picker

# A sampler may never propose the steps that are left, so the search ends after this many in vain.
_MOST_FRUITLESS = 2**21

_kept = threading.local()  # Making a NumPy generator costs as much as a draw.


def draw(sampler: Sampler, picker: Picker, beta: float | None) -> Array | None:
    population, rng = picker.population, _seeded(picker.population.draws.generator)
    rounds, count, fruitless, is_checked = [], picker.missing, 0, False
    while picker.missing:
        ranks, before = _proposals(sampler, count, picker.size, rng), picker.filled
        places = population.at_ranks(ranks)
        picker.offer(places)
        rounds.append((places, ranks))
        fruitless = fruitless + count if picker.filled == before else 0
        if fruitless > 1024 + 8 * len(picker.picked) and not is_checked:
            pool = population.eligible(picker.reach)
            picker.available(pool)  # Raises if too few are left, or packs them to fit.
            if not picker.missing:
                every = np.arange(picker.size)
                rounds.append((population.at_ranks(every), every))
            is_checked = True
        if picker.missing and fruitless >= _MOST_FRUITLESS:
            raise NotEnoughData(
                f"{type(sampler).__name__} proposed {fruitless} steps in a row that were not "
                "eligible, or that the batch could not take again"
            )
        count = 2 * max(picker.missing, fruitless) + 8
    if type(sampler).weights is Sampler.weights:
        return None
    return _weights(sampler, _ranks_of(picker, rounds), picker.size)


def _seeded(generator: Array) -> np.random.Generator:
    if not hasattr(_kept, "rng"):
        _kept.rng = np.random.Generator(np.random.PCG64(0))
    high, low = integers(generator, 0, 2**53, 2).tolist()
    _kept.rng.bit_generator.state = {
        "bit_generator": "PCG64",
        "state": {"state": high << 75 | low, "inc": 0x5851F42D4C957F2D14057B7EF767814F},
        "has_uint32": 0,
        "uinteger": 0,
    }
    return _kept.rng


def _proposals(sampler: Sampler, count: int, size: int, rng: np.random.Generator) -> Array:
    what = f"what {type(sampler).__name__}.propose returns"
    ranks = checks.id_array(what, sampler.propose(count, size, rng))
    if ranks.shape != (count,):
        raise UsageError(f"{what} must be the {count} ranks asked for, not shape {ranks.shape}")
    if ranks.view(np.uint64).max() >= size:
        bad = ranks[(ranks < 0) | (ranks >= size)][0]
        raise UsageError(f"{what} must be ranks from 0 to {size - 1}, not {bad}")
    return ranks


def _ranks_of(picker: Picker, rounds: list[tuple[Array, Array]]) -> Array:
    picked = picker.picked
    if len(rounds) == 1:
        return rounds[0][1]
    places, ranks = np.concatenate(rounds, axis=1)
    places, firsts = np.unique(places, return_index=True)
    return ranks[firsts[np.searchsorted(places, picked)]]


def _weights(sampler: Sampler, ranks: Array, size: int) -> Array:
    what = f"what {type(sampler).__name__}.weights returns"
    weights = checks.numbers(what, sampler.weights(ranks, size), "fiu", "numbers")
    if weights.shape != ranks.shape or not (weights.min() >= 0 and weights.max() < 3e38):
        raise UsageError(f"{what} must be {len(ranks)} finite numbers, none negative")
    return weights.astype(np.float32)
