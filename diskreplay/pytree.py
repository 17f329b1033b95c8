"""What a batch needs to pass through JAX's transformations. JAX is imported on first use."""

from collections.abc import Mapping
from functools import cache
from typing import Any

import numpy as np

from diskreplay.errors import UsageError, import_extra


class Ids:
    """Ids as two 32-bit halves, as JAX narrows an int64. `np.asarray` puts them together again."""

    def __init__(self, high: Any, low: Any) -> None:
        self.high, self.low = high, low

    @classmethod
    def of(cls, ids: Any) -> "Ids":
        ids = np.asarray(ids, np.int64)
        return cls((ids >> 32).astype(np.int32), ids.astype(np.uint32))

    @property
    def shape(self) -> tuple[int, ...]:
        return self.low.shape

    @property
    def ndim(self) -> int:
        return len(self.shape)

    def reshape(self, *shape: Any) -> "Ids":
        return Ids(self.high.reshape(*shape), self.low.reshape(*shape))

    def tolist(self) -> Any:
        return np.asarray(self).tolist()

    def __len__(self) -> int:
        return len(self.low)

    def __getitem__(self, index: Any) -> "Ids":
        return Ids(self.high[index], self.low[index])

    def __iter__(self) -> Any:
        return map(Ids, self.high, self.low)

    def __array__(self, dtype: Any = None, copy: Any = None) -> Any:
        high, low = np.asarray(self.high), np.asarray(self.low)
        if high.dtype != np.int32 or low.dtype != np.uint32:
            raise UsageError(f"these ids were converted to {low.dtype}, which has spoiled them")
        return np.asarray(high.astype(np.int64) << 32 | low, dtype)

    def __repr__(self) -> str:
        return f"Ids(high={self.high!r}, low={self.low!r})"


@cache
def load_jax() -> Any:
    jax = import_extra("jax", "jax")
    jax.tree_util.register_pytree_node(Ids, lambda ids: ((ids.high, ids.low), None), _ids_from)
    return jax


def prepared(node: Any, name: str = "") -> Any:
    """Nested arrays without their text, which JAX cannot hold. Refuses integers too wide for it."""
    if isinstance(node, Mapping):
        kept = {key: prepared(child, f"{name}/{key}") for key, child in node.items()}
        return {key: child for key, child in kept.items() if child is not None}
    if isinstance(node, tuple):
        return tuple(prepared(child, f"{name}/{key}") for key, child in enumerate(node))
    if not isinstance(node, np.ndarray) or node.dtype.kind not in "OUTiu":
        return node
    if node.dtype.kind in "OUT":
        return None
    narrowed = node.astype(load_jax().dtypes.canonicalize_dtype(node.dtype), copy=False)
    if narrowed is not node and (lost := narrowed != node).any():
        raise UsageError(
            f"field {name[1:]!r} holds {node[lost][0]}, which JAX's {narrowed.dtype} cannot; "
            "leave it out with fields=, or turn on jax_enable_x64"
        )
    return narrowed


def _ids_from(settings: None, halves: Any) -> Ids:
    return Ids(*halves)
