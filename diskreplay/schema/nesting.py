"""Between nested steps and flat mappings whose names are paths, such as "obs/state"."""

from collections.abc import Collection, Iterable, Mapping
from dataclasses import fields
from numbers import Integral
from typing import Any

import numpy as np

from diskreplay.errors import SchemaError
from diskreplay.schema.field import Field

MAX_DEPTH = 16

# JSON: None for a field, or ["dict" | "tuple", [[key, outline], ...]].
Outline = Any


def as_step(step: Any) -> Mapping[Any, Any]:
    """A whole step's fields. Only here does a named tuple go by its names."""
    if isinstance(step, dict | Mapping):
        return step
    if isinstance(step, tuple) and hasattr(step, "_fields"):
        return dict(zip(step._fields, step, strict=True))
    if isinstance(step, tuple) or not is_branch(step):
        raise SchemaError(
            "a step must be a mapping of fields, a named tuple or a dataclass, "
            f"not {type(step).__name__}"
        )
    return dict(_children(step))


def is_branch(node: Any) -> bool:
    is_record = hasattr(type(node), "__dataclass_fields__") and not isinstance(node, Field)
    return is_record or isinstance(node, dict | tuple | Mapping)


def flatten(step: Any) -> dict[str, Any]:
    flat: dict[str, Any] = {}
    _collect(step if type(step) is dict else as_step(step), "", flat, 0)
    return flat


def outline_of(node: Any) -> Outline:
    """How a step is nested, so that `nest` can do the same again."""
    if not is_branch(node):
        return None
    children = [[_plain_key(key), outline_of(child)] for key, child in _children(node)]
    return ["tuple" if isinstance(node, tuple) else "dict", children]


def with_field(outline: Outline, name: str) -> Outline:
    """The outline with a field added, in dicts that follow its path."""
    if name in names_in(outline):
        return outline
    first, _, rest = name.partition("/")
    kind, children = outline
    found = next((pair for pair in children if str(pair[0]) == first), None)
    if kind == "tuple" or (found is not None and (not rest or found[1] is None)):
        raise SchemaError(f"field {name!r} clashes with the nesting of another field")
    child = with_field(found[1] if found else ["dict", []], rest) if rest else None
    if found is None:
        return [kind, [*children, [first, child]]]
    return [kind, [[pair[0], child] if pair is found else pair for pair in children]]


def without_fields(outline: Outline, names: Collection[str], prefix: str = "") -> Outline:
    """A branch goes with its last field, and a tuple that loses a part becomes a dict."""
    kind, children = outline
    kept = []
    for key, child in children:
        rest = child and without_fields(child, names, f"{prefix}{key}/")
        if f"{prefix}{key}" not in names and (not child or rest[1] or not child[1]):
            kept.append([key, rest])
    return [kind if len(kept) == len(children) else "dict", kept]


def in_order(outline: Outline, names: list[str], prefix: str = "") -> Outline:
    """With each branch's children in the order of their first fields among `names`."""

    def place(pair: list[Any]) -> int:
        found = (at for at, name in enumerate(names) if is_under(name, f"{prefix}{pair[0]}"))
        return next(found, len(names))

    kind, children = outline
    children = [
        [key, child and in_order(child, names, f"{prefix}{key}/")] for key, child in children
    ]
    return [kind, children if kind == "tuple" else sorted(children, key=place)]


def names_in(outline: Outline, prefix: str = "") -> list[str]:
    names = []
    for key, child in outline[1]:
        names += [f"{prefix}{key}"] if child is None else names_in(child, f"{prefix}{key}/")
    return names


def nest(outline: Outline, flat: Mapping[str, Any], prefix: str = "") -> Any:
    """Nest `flat`, which may hold only some fields. A tuple that lacks a part becomes a dict."""
    kind, children = outline
    result = {}
    for key, child in children:
        name = f"{prefix}{key}"
        if child is None:
            if name in flat:
                result[key] = flat[name]
        elif (branch := nest(child, flat, name + "/")) or not child[1]:
            result[key] = branch
    return tuple(result.values()) if kind == "tuple" and len(result) == len(children) else result


def is_under(name: str, prefix: str) -> bool:
    """Whether `name` is the field `prefix` or a part of it."""
    return name == prefix or name.startswith(prefix + "/")


def _children(node: Any) -> Iterable[tuple[Any, Any]]:
    if isinstance(node, dict | Mapping):
        return node.items()
    if isinstance(node, tuple):
        return enumerate(node)
    return [(field.name, getattr(node, field.name)) for field in fields(node)]


def _plain_key(key: Any) -> str | int:
    if isinstance(key, str):
        return str(key)
    if isinstance(key, Integral) and not isinstance(key, bool):
        return int(key)
    raise SchemaError(f"a field's key must be text or a whole number, not {key!r}")


def _collect(node: Any, prefix: str, flat: dict[str, Any], depth: int) -> None:
    if depth > MAX_DEPTH:
        raise SchemaError(f"field {prefix[:-1]!r} is nested more than {MAX_DEPTH} deep")
    for key, child in _children(node):
        name = f"{prefix}{key if type(key) is str else _plain_key(key)}"
        if type(child) is not np.ndarray and is_branch(child):
            _collect(child, name + "/", flat, depth + 1)
        elif name in flat:
            raise SchemaError(f"field {name!r} is given twice")
        else:
            flat[name] = child
