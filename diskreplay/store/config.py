"""The settings that a store remembers, and the checked arguments of `open`."""

from dataclasses import asdict, dataclass, field, replace
from typing import Any

from diskreplay.base import checks
from diskreplay.codecs.settings import in_full
from diskreplay.errors import SchemaError, UsageError
from diskreplay.options import (
    Epochs,
    Eviction,
    Fifo,
    Prioritized,
    RateLimit,
    Reservoir,
    Sampler,
    SamplerOption,
    Uniform,
    checked_sampler,
)
from diskreplay.schema.compression import Rules
from diskreplay.schema.field import Field
from diskreplay.schema.schema import Schema, checked_declaration, fields_from_json, fields_to_json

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
