"""The options of `open`: what a store keeps, how it samples, and at what rate."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from diskreplay.base import checks
from diskreplay.base.checks import ArrayLike
from diskreplay.batch import Array
from diskreplay.errors import UsageError


@dataclass(frozen=True)
class Fifo:
    """Evict the oldest steps first, so that the store keeps exactly the newest `capacity` steps."""


@dataclass(frozen=True)
class Reservoir:
    """Keep a uniform random sample of everything that was ever added, by reservoir sampling.

    Args:
        unit: "step" keeps single steps, so no windows, sequences or episodes can be sampled.
            "episode" keeps whole episodes, within `capacity` steps.
    """

    unit: Literal["step", "episode"] = "step"

    def __post_init__(self) -> None:
        checks.one_of("unit", self.unit, ("step", "episode"))


@dataclass(frozen=True)
class Uniform:
    """Sample every eligible step with equal probability."""


@dataclass(frozen=True)
class Prioritized:
    """Sample steps in proportion to `(priority + eps) ** alpha`, as in prioritized replay.

    A step that is sampled with probability `P` gets the importance weight `(P_min / P) ** beta`.

    Args:
        beta_steps: `beta` rises linearly to 1 over this many sampling calls. None keeps it fixed.
        normalize: whether `P_min` is the least positive probability in the "buffer" or in the
            "batch".

    Raises: `UsageError` if `alpha`, `beta` or `eps` is negative or not finite.
    """

    alpha: float = 0.6
    beta: float = 0.4
    eps: float = 1e-6
    beta_steps: int | None = None
    normalize: Literal["buffer", "batch"] = "buffer"

    def __post_init__(self) -> None:
        for name in ("alpha", "beta", "eps"):
            object.__setattr__(self, name, checks.number(name, getattr(self, name)))
        if self.beta_steps is not None:
            object.__setattr__(self, "beta_steps", checks.whole("beta_steps", self.beta_steps))
        checks.one_of("normalize", self.normalize, ("buffer", "batch"))


@dataclass(frozen=True)
class Epochs:
    """Sample every step once in each pass, in shuffled order. New steps join the next pass.

    Args:
        pool: a size such as "1GB", for a store that is far larger than the cache. Blocks of
            consecutive steps are then read in shuffled order, and steps are shuffled within a
            rolling pool of that size, so a pass reads each byte about once.
    """

    pool: int | str | None = None

    def __post_init__(self) -> None:
        if self.pool is not None:
            object.__setattr__(
                self, "pool", checks.whole("pool", checks.byte_size("pool", self.pool))
            )


class Sampler(ABC):
    """The base class for a sampler of your own, which defines `propose` and perhaps `weights`.

    It chooses steps by *rank*, which is the index in `ids()` of the buffer, view or set, so 0 is
    the oldest step. It is not saved in the store, so pass it to every `open`.
    """

    @abstractmethod
    def propose(self, n: int, size: int, rng: np.random.Generator) -> ArrayLike:
        """Choose `n` candidate ranks among `size` steps.

        It is called again to replace any that are not eligible. Take all randomness from `rng`, and
        keep no other state, so that a run resumes exactly.

        Returns: `n` whole numbers from 0 to `size - 1`. For anything else, the sampling call raises
        `UsageError`.
        """

    def weights(self, ranks: Array, size: int) -> ArrayLike:
        """Give the importance weights of the sampled ranks. By default they are all 1.

        Returns: a finite number for each rank, none of them negative.
        """
        return np.ones(len(ranks))


@dataclass(frozen=True)
class RateLimit:
    """Keep a replay ratio, by making sampling and adding wait for each other.

    It holds the number of steps sampled near `samples_per_insert * (added - min_size)`. Pass it to
    `open` as `limit`.

    Args:
        samples_per_insert: how many steps to sample for each one added. Each step of a sequence
            counts.
        min_size: sampling waits until the store holds this many steps, and enough are eligible.
        slack: a call waits while its side is already this many sampled steps ahead, so it may
            overshoot by its own size.
        timeout: after this many seconds, a sampling call raises `NotEnoughData` and an add raises
            `TimeoutError`. None waits without end.

    Raises: `UsageError` if `samples_per_insert` or `slack` is not positive, or another value is
    negative.
    """

    samples_per_insert: float
    min_size: int
    slack: float
    timeout: float | None = None

    def __post_init__(self) -> None:
        for name in ("samples_per_insert", "slack"):
            object.__setattr__(self, name, checks.number(name, getattr(self, name), 1e-9, 1e18))
        object.__setattr__(self, "min_size", checks.whole("min_size", self.min_size, least=0))
        if self.timeout is not None:
            object.__setattr__(self, "timeout", checks.number("timeout", self.timeout))


Eviction = Fifo | Reservoir
SamplerOption = Uniform | Prioritized | Epochs | Sampler


def checked_sampler(sampler: Any) -> SamplerOption | None:
    if not isinstance(sampler, SamplerOption | None):
        raise UsageError(
            "sampler must be dr.Uniform(), dr.Prioritized(), dr.Epochs() or an instance of a "
            f"subclass of dr.Sampler, not {sampler!r}"
        )
    return sampler
