"""The `compression=` of `open`: which fields get which codec."""

from collections.abc import Mapping
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import Any

from diskreplay.codecs import settings
from diskreplay.codecs.settings import Compression
from diskreplay.errors import SchemaError, UsageError, concerning
from diskreplay.schema.field import Field, is_image_for
from diskreplay.schema.nesting import is_under


@dataclass(frozen=True)
class Rules:
    """Patterns with their codecs, in order. The pattern None stands for every picture."""

    rules: tuple[tuple[str | None, Compression], ...] = ()

    @classmethod
    def checked(cls, compression: Any) -> "Rules":
        if not isinstance(compression, Mapping):
            return cls(
                () if compression in (None, "auto") else ((None, settings.checked(compression)),)
            )
        for pattern in compression:
            if not isinstance(pattern, str):
                raise UsageError(
                    f"a key of compression is a pattern such as 'obs/*', not {pattern!r}"
                )
        return cls(tuple((key, settings.checked(codec)) for key, codec in compression.items()))

    @classmethod
    def from_json(cls, stored: list[Any]) -> "Rules":
        rules = {pattern: settings.from_json(codec) for pattern, codec in stored}
        return cls.checked(rules.get(None, rules))

    def to_json(self) -> list[Any]:
        return [[pattern, settings.to_json(codec)] for pattern, codec in self.rules]

    def __bool__(self) -> bool:
        return bool(self.rules)

    def __str__(self) -> str:
        return repr(dict(self.rules).get(None, dict(self.rules)))

    def names(self, codec: str) -> bool:
        return codec in dict(self.rules).values()

    def is_like(self, other: "Rules") -> bool:
        ours, theirs = ([(p, settings.in_full(c)) for p, c in each.rules] for each in (self, other))
        return ours == theirs

    def codec_for(self, name: str, is_picture: bool) -> Compression:
        """The first rule's that matches, or "auto". `next_obs` follows `obs`."""
        for pattern, codec in self.rules:
            if is_picture if pattern is None else _matches(name, pattern):
                return codec
        return "auto"

    def applied(self, fields: Mapping[str, Field]) -> dict[str, Field]:
        """The fields with their codecs. One that names its own keeps it."""
        self.require_matches(fields)
        result = dict(fields)
        for name, field in fields.items():
            if field.compression == "auto" and (codec := self.codec_of(name, field)) != "auto":
                with concerning(f"field {name!r}"):
                    result[name] = Field(field.shape, field.dtype, field.mutable, codec)
        return result

    def has_rule_for(self, name: str, field: Field) -> bool:
        return any(
            is_image_for(c, field) if p is None else _matches(name, p) for p, c in self.rules
        )

    def codec_of(self, name: str, field: Field) -> Compression:
        return self.codec_for(name, is_image_for(dict(self.rules).get(None), field))

    def require_matches(self, fields: Mapping[str, Field]) -> None:
        for pattern, codec in self.rules:
            if pattern is None and not any(is_image_for(codec, f) for f in fields.values()):
                dtype = "uint16" if codec == "depth" else "uint8"
                raise SchemaError(
                    f"compression={codec!r} is for pictures, which are {dtype} and grey or RGB, "
                    f"and there is none among {_listing(fields)}"
                    + "; name fields with compression={pattern: codec}"
                    * (codec != "depth" and not settings.is_lossy(codec))
                )
            if pattern is not None and not any(_matches(name, pattern) for name in fields):
                raise SchemaError(
                    f"the compression pattern {pattern!r} matches no field of {_listing(fields)}"
                )


def _matches(name: str, pattern: str) -> bool:
    """`obs` and `next_obs` share an array, so a pattern that names either means both."""
    own = name.removeprefix("next_") if is_under(name, "next_obs") else name
    twins = is_under(own, "obs") and pattern.startswith("next_obs")
    return fnmatchcase(f"next_{own}" if twins else own, pattern)


def _listing(fields: Mapping[str, Field]) -> str:
    return ", ".join(f"{name} ({f.dtype.name}{list(f.shape)})" for name, f in fields.items())[:600]
