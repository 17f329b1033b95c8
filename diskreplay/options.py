"""The options of `open`: what a store keeps, what it draws, and what it remembers of them."""

from abc import ABC, abstractmethod
from dataclasses import asdict, dataclass, field, replace
from typing import Any, Literal

import numpy as np

from diskreplay import checks
from diskreplay.batch import Array
from diskreplay.checks import ArrayLike
from diskreplay.codecs.settings import in_full
from diskreplay.errors import SchemaError, UsageError
from diskreplay.schema.compression import Rules
from diskreplay.schema.field import Field
from diskreplay.schema.schema import Schema, checked_declaration, fields_from_json, fields_to_json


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

_KINDS = {kind.__name__: kind for kind in (Fifo, Reservoir, Uniform, Prioritized, Epochs)}


@dataclass(frozen=True)
class Config:
    """The settings that a store remembers. As a request, None means "whatever the store has".

    Attributes:
        own_sampler: the class name of the user's sampler, if one was the last to be chosen.
        fallback: the built-in sampler that is stored while `sampler` is the user's.
    """

    capacity: int | None = None
    eviction: Eviction | None = None
    sampler: SamplerOption | None = None
    max_uses: int | None = None
    declared: dict[str, Field] = field(default_factory=dict)
    compression: Rules = Rules()  # noqa: RUF009
    own_sampler: str | None = None
    fallback: SamplerOption | None = None
    max_bytes: int | None = None
    acknowledge: str | None = None

    @classmethod
    def checked(
        cls,
        capacity: Any,
        eviction: Any,
        sampler: Any,
        schema: Any,
        max_uses: Any,
        compression: Any = None,
        max_bytes: Any = None,
        acknowledge: Any = None,
    ) -> "Config":
        if acknowledge is not None:
            checks.one_of("acknowledge", acknowledge, ("sample", "checkpoint"))
        if not isinstance(eviction, Eviction | None):
            raise UsageError(f"eviction must be dr.Fifo() or dr.Reservoir(), not {eviction!r}")
        return cls(
            None if capacity is None else checks.whole("capacity", capacity),
            eviction,
            checked_sampler(sampler),
            None if max_uses is None else checks.whole("max_uses", max_uses),
            {} if schema is None else checked_declaration(schema),
            Rules.checked(compression),
            max_bytes=None if max_bytes is None else _checked_max_bytes(max_bytes),
            acknowledge=acknowledge,
        )

    @classmethod
    def from_json(cls, stored: dict[str, Any]) -> "Config":
        chosen = _from_json(stored["eviction"]), _from_json(stored["sampler"])
        declared = fields_from_json(stored["declared"])
        optional = None, stored.get("max_bytes"), stored.get("acknowledge", "sample")
        config = cls.checked(stored["capacity"], *chosen, declared, stored["max_uses"], *optional)
        return replace(
            config,
            compression=Rules.from_json(stored.get("compression", [])),
            own_sampler=stored.get("own_sampler") and str(stored["own_sampler"]),
        )

    @property
    def evicts(self) -> bool:
        return bool(self.capacity or self.max_bytes or self.max_uses)

    @property
    def awaits_checkpoints(self) -> bool:
        """Whether a use lasts only once a checkpoint follows it."""
        return self.acknowledge == "checkpoint"

    @property
    def built_in_sampler(self) -> SamplerOption:
        return (self.fallback if isinstance(self.sampler, Sampler) else self.sampler) or Uniform()

    def to_json(self) -> dict[str, Any]:
        optional = {
            "compression": self.compression.to_json(),
            "own_sampler": self.own_sampler,
            "max_bytes": self.max_bytes,
            "acknowledge": self.awaits_checkpoints and self.acknowledge,
        }
        return {
            "capacity": self.capacity,
            "eviction": _to_json(self.eviction or Fifo()),
            "sampler": _to_json(self.built_in_sampler),
            "max_uses": self.max_uses,
            "declared": fields_to_json(self.declared),
        } | {name: value for name, value in optional.items() if value}

    def with_defaults(self) -> "Config":
        return replace(
            self,
            eviction=self.eviction or Fifo(),
            sampler=self.sampler or Uniform(),
            acknowledge=self.acknowledge or "sample",
        )

    def require_compatible(self) -> "Config":
        """Refuse what `acknowledge="checkpoint"` cannot keep its promise with."""
        if not self.awaits_checkpoints:
            return self
        if not self.max_uses:
            raise UsageError("acknowledge='checkpoint' says when a use lasts, so it needs max_uses")
        reservoir = self.eviction if isinstance(self.eviction, Reservoir) else None
        limits = {"eviction": reservoir, "capacity": self.capacity, "max_bytes": self.max_bytes}
        for name, limit in limits.items():
            if limit:
                raise UsageError(
                    f"acknowledge='checkpoint' keeps every step until it is used up, so it cannot "
                    f"have {name}={limit}; a RateLimit or expire() keeps such a queue short"
                )
        return self

    def reopened(self, request: "Config", schema: Schema | None) -> "Config":
        """These stored settings, as a request may change them."""
        for name, hint in (("capacity", "; use resize() to change it"), ("eviction", "")):
            stored, wanted = getattr(self, name), getattr(request, name)
            if wanted is not None and wanted != stored:
                raise UsageError(f"the store has {name}={stored}, not {name}={wanted}{hint}")
        if request.max_bytes and isinstance(self.eviction, Reservoir):
            raise UsageError(
                f"max_bytes evicts the oldest steps, so it cannot have {self.eviction}"
            )
        known = schema.fields if schema else self.declared
        for name, wanted in request.declared.items():
            if (schema or name in known) and not _agree(known.get(name), wanted):
                stored = known.get(name, "no such field")
                raise SchemaError(f"field {name!r} is declared as {wanted}; the store has {stored}")
        if request.compression and not request.compression.is_like(self.compression):
            self._require_same_codecs(request, schema)
        is_own = isinstance(request.sampler, Sampler)
        name_of_own = type(request.sampler).__name__ if is_own else None
        return replace(
            self,
            own_sampler=name_of_own if request.sampler else self.own_sampler,
            fallback=self.built_in_sampler if is_own else None,
            compression=self.compression or (Rules() if schema else request.compression),
            sampler=request.sampler or self.sampler,
            max_uses=request.max_uses or self.max_uses,
            max_bytes=request.max_bytes or self.max_bytes,
            acknowledge=request.acknowledge or self.acknowledge,
            declared={} if schema else request.declared | self.declared,
        ).require_compatible()

    def _require_same_codecs(self, request: "Config", schema: Schema | None) -> None:
        """Other words for the codecs that the store has are welcome."""
        rules = request.compression
        if schema is None:
            if self.compression:
                raise SchemaError(f"the store has compression={self.compression}, not {rules}")
            return
        rules.require_matches(schema.fields)
        for name in [*schema.stored, *schema.mutable]:
            stored, own = schema.fields[name], request.declared.get(name)
            wanted = rules.codec_of(name, stored)
            is_overruled = wanted == "auto" or (own is not None and own.compression != "auto")
            if not is_overruled and in_full(wanted) != in_full(stored.compression):
                raise SchemaError(
                    f"field {name!r} is stored with compression {stored.compression!r}, not "
                    f"{wanted!r}; a codec is chosen when the store is made"
                )


@dataclass(frozen=True)
class Request:
    """The checked arguments of `open`."""

    url: str = field(repr=False)
    mode: str
    config: Config = field(default_factory=Config)
    seed: int | None = None
    cache_bytes: int = 0
    cache_dir: str | None = None
    flush_every: float | None = None
    checkpoint: str | None = None
    storage_options: dict[str, Any] = field(default_factory=dict, repr=False)
    missing_ok: bool = False
    frozen: Any = field(default=None, repr=False)  # See store/frozen.py.
    limit: RateLimit | None = None


def checked_sampler(sampler: Any) -> SamplerOption | None:
    if not isinstance(sampler, SamplerOption | None):
        raise UsageError(
            "sampler must be dr.Uniform(), dr.Prioritized(), dr.Epochs() or an instance of a "
            f"subclass of dr.Sampler, not {sampler!r}"
        )
    return sampler


def _checked_max_bytes(given: Any) -> int:
    return checks.whole("max_bytes", checks.byte_size("max_bytes", given), least=2**16)


def _to_json(policy: Any) -> dict[str, Any]:
    return {"kind": type(policy).__name__} | ({} if policy == Epochs() else asdict(policy))


def _from_json(settings: dict[str, Any]) -> Any:
    settings = dict(settings)
    return _KINDS[settings.pop("kind")](**settings)


def _agree(stored: Field | None, wanted: Field) -> bool:
    if stored is None or in_full(wanted.compression) not in ("auto", in_full(stored.compression)):
        return False
    return all(
        getattr(stored, name) == getattr(wanted, name) for name in ("shape", "dtype", "mutable")
    )
