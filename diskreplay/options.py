"""The choices of what a store keeps and what it draws. They hold settings, never state."""

from dataclasses import asdict, dataclass
from typing import Any, Literal

from diskreplay import checks


@dataclass(frozen=True)
class Fifo:
    """Keep exactly the newest `capacity` steps."""


@dataclass(frozen=True)
class Reservoir:
    """Keep a fair sample of all that was ever offered: single steps, or whole episodes."""

    unit: Literal["step", "episode"] = "step"

    def __post_init__(self) -> None:
        checks.one_of("unit", self.unit, ("step", "episode"))


@dataclass(frozen=True)
class Uniform:
    """Draw every eligible step with equal probability."""


@dataclass(frozen=True)
class Prioritized:
    """Draw in proportion to `(priority + eps) ** alpha`.

    A draw of probability `P` gets the weight `(P_min / P) ** beta`, where `P_min` is the least
    positive probability in the buffer or in the batch, as `normalize` says. With `beta_steps`,
    beta rises evenly to 1 over that many calls.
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
    """Draw every step once a pass, in shuffled order. New steps join the next pass."""


Eviction = Fifo | Reservoir
Sampler = Uniform | Prioritized | Epochs

_KINDS = {kind.__name__: kind for kind in (Fifo, Reservoir, Uniform, Prioritized, Epochs)}


def to_json(policy: Eviction | Sampler) -> dict[str, Any]:
    return {"kind": type(policy).__name__, **asdict(policy)}


def from_json(settings: dict[str, Any]) -> Any:
    settings = dict(settings)
    return _KINDS[settings.pop("kind")](**settings)
