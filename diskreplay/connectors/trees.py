"""Values nested in mappings and tuples."""

from collections.abc import Callable, Mapping
from copy import deepcopy
from typing import Any

from diskreplay.errors import UsageError
from diskreplay.schema import nesting


def leaves(name: str, tree: Any) -> dict[str, Any]:
    """The leaves by path, such as "obs/state", in an order that the nesting does not affect."""
    return dict(sorted(nesting.flatten({name: tree}).items()))


def map_leaves(function: Callable[[str, Any], Any], name: str, tree: Any) -> Any:
    """The same nesting, with `function(path, leaf)` in place of each leaf."""
    if isinstance(tree, Mapping):
        return {key: map_leaves(function, f"{name}/{key}", part) for key, part in tree.items()}
    if isinstance(tree, tuple):
        parts = [map_leaves(function, f"{name}/{key}", part) for key, part in enumerate(tree)]
        return type(tree)(*parts) if hasattr(tree, "_fields") else tuple(parts)
    return function(name, tree)


def copied(tree: Any) -> Any:
    """A private copy. Tensors stay on their device, and leave their graph behind."""
    return map_leaves(lambda _, leaf: _copied_leaf(leaf), "", tree)


def unpack(state: Any, *keys: str) -> list[Any]:
    """The entries of a state dict that has exactly these keys."""
    if not isinstance(state, Mapping) or set(state) != set(keys):
        found = list(state) if isinstance(state, Mapping) else type(state).__name__
        raise UsageError(f"the state must have the keys {list(keys)}, not {found}")
    return [state[key] for key in keys]


def _copied_leaf(leaf: Any) -> Any:
    if isinstance(leaf, list):
        return [copied(item) for item in leaf]
    return leaf.detach().clone() if hasattr(leaf, "detach") else deepcopy(leaf)
