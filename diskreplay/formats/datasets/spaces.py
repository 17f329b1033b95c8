"""Gymnasium spaces in the JSON that Minari keeps. No environment is ever built to learn them."""

import json
from collections.abc import Mapping
from typing import Any

import numpy as np

from diskreplay.formats import limits
from diskreplay.schema.field import Field, is_text

Space = dict[str, Any]


def parts(space: Space | None, name: str) -> dict[str, Space]:
    """The spaces of the single fields, by path."""
    limits.check_depth("a space", name.count("/"))
    if not space:
        return {}
    if "subspaces" not in space:
        return {name: space}
    inner = space["subspaces"]
    children = inner.items() if isinstance(inner, dict) else enumerate(inner)
    return {k: v for key, child in children for k, v in parts(child, f"{name}/{key}").items()}


def shape_of(space: Space) -> tuple[int, ...]:
    if space["type"] == "MultiBinary":
        return tuple(np.ravel(space["n"]).tolist())
    return np.shape(space["nvec"]) if "nvec" in space else tuple(space.get("shape", ()))


def shortened(space: Space) -> str:
    """As text, with one number for a bound that is the same throughout a large Box."""
    copy = json.loads(json.dumps(space))
    for part in parts(copy, "").values():
        for bound in ("low", "high"):
            values = np.ravel(part.get(bound, ()))
            if len(values) > 64 and (values == values[0]).all():
                part[bound] = values[0].item()
    return json.dumps(copy)


def describe(layout: Any, name: str, known: Mapping[str, Space], texts: Mapping[str, Any]) -> Space:
    """The space of nested fields: as `known` has it where that fits, or else as wide as can be.

    `texts` has the longest length and the characters of each text field.
    """
    if isinstance(layout, dict):
        inner = {k: describe(v, f"{name}/{k}", known, texts) for k, v in layout.items()}
        return {"type": "Dict", "subspaces": inner}
    if isinstance(layout, tuple):
        members = [describe(v, f"{name}/{k}", known, texts) for k, v in enumerate(layout)]
        return {"type": "Tuple", "subspaces": members}
    if _fits(space := known.get(name, {}), layout):
        bounds = [bound for bound in ("low", "high") if bound in space]
        return space | {b: np.broadcast_to(space[b], layout.shape).tolist() for b in bounds}
    if is_text(layout):
        longest, characters = texts[name]
        charset = "".join(sorted(characters))
        return {"type": "Text", "max_length": longest, "min_length": 0, "charset": charset}
    low, high = (np.full(layout.shape, bound).tolist() for bound in _widest(layout.dtype))
    shape, dtype = list(layout.shape), layout.dtype.name
    return {"type": "Box", "dtype": dtype, "shape": shape, "low": low, "high": high}


def _fits(space: Space, field: Field) -> bool:
    if "type" not in space or is_text(field) or space["type"] == "Text":
        return is_text(field) and space.get("type") == "Text"
    return shape_of(space) == field.shape


def _widest(dtype: np.dtype[Any]) -> tuple[Any, Any]:
    if dtype.kind in "iu":
        return np.iinfo(dtype).min, np.iinfo(dtype).max
    return (0, 1) if dtype.kind == "b" else (-np.inf, np.inf)
