"""The settings that a store remembers."""

from dataclasses import dataclass, field, replace
from typing import Any

from diskreplay import checks, options
from diskreplay.errors import SchemaError, UsageError
from diskreplay.options import Eviction, Fifo, Sampler, Uniform
from diskreplay.schema.field import Field
from diskreplay.schema.schema import Schema, checked_declaration, fields_from_json, fields_to_json


@dataclass(frozen=True)
class Config:
    """As a request, None means "whatever the store has"."""

    capacity: int | None = None
    eviction: Eviction | None = None
    sampler: Sampler | None = None
    max_uses: int | None = None
    declared: dict[str, Field] = field(default_factory=dict)

    @classmethod
    def checked(
        cls, capacity: Any, eviction: Any, sampler: Any, schema: Any, max_uses: Any
    ) -> "Config":
        if not isinstance(eviction, Eviction | None):
            raise UsageError(f"eviction must be dr.Fifo() or dr.Reservoir(), not {eviction!r}")
        if not isinstance(sampler, Sampler | None):
            raise UsageError(
                f"sampler must be dr.Uniform(), dr.Prioritized() or dr.Epochs(), not {sampler!r}"
            )
        return cls(
            None if capacity is None else checks.whole("capacity", capacity),
            eviction,
            sampler,
            None if max_uses is None else checks.whole("max_uses", max_uses),
            {} if schema is None else checked_declaration(schema),
        )

    @classmethod
    def from_json(cls, stored: dict[str, Any]) -> "Config":
        chosen = options.from_json(stored["eviction"]), options.from_json(stored["sampler"])
        declared = fields_from_json(stored["declared"])
        return cls.checked(stored["capacity"], *chosen, declared, stored["max_uses"])

    def to_json(self) -> dict[str, Any]:
        return {
            "capacity": self.capacity,
            "eviction": options.to_json(self.eviction or Fifo()),
            "sampler": options.to_json(self.sampler or Uniform()),
            "max_uses": self.max_uses,
            "declared": fields_to_json(self.declared),
        }

    def with_defaults(self) -> "Config":
        return replace(self, eviction=self.eviction or Fifo(), sampler=self.sampler or Uniform())

    def reopened(self, request: "Config", schema: Schema | None) -> "Config":
        """These stored settings, as a request may change them."""
        for name, hint in (("capacity", "; use resize() to change it"), ("eviction", "")):
            stored, wanted = getattr(self, name), getattr(request, name)
            if wanted is not None and wanted != stored:
                raise UsageError(f"the store has {name}={stored}, not {name}={wanted}{hint}")
        known = schema.fields if schema else self.declared
        for name, wanted in request.declared.items():
            if (schema or name in known) and not _agree(known.get(name), wanted):
                stored = known.get(name, "no such field")
                raise SchemaError(f"field {name!r} is declared as {wanted}; the store has {stored}")
        return replace(
            self,
            sampler=request.sampler or self.sampler,
            max_uses=request.max_uses or self.max_uses,
            declared={} if schema else request.declared | self.declared,
        )


def _agree(stored: Field | None, wanted: Field) -> bool:
    if stored is None or wanted.compression not in ("auto", stored.compression):
        return False
    return all(
        getattr(stored, name) == getattr(wanted, name) for name in ("shape", "dtype", "mutable")
    )
