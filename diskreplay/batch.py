"""What the reading calls return."""

import sys
from collections.abc import Callable, Iterator, Mapping, MutableMapping
from copy import copy
from functools import cache
from typing import Any, Self

import numpy as np

from diskreplay import pytree
from diskreplay.errors import UsageError, import_extra

Array = np.ndarray[Any, Any]

ATTRIBUTES = ("ids", "episode_ids", "weights", "discounts", "mask", "lengths", "valid")
_SETTINGS = ("n_step", "gamma", "burn_in", "arriving")


class Batch(MutableMapping[str, Any]):
    """A mapping from field names to arrays, nested as the fields were when they were added.

    A nested field can also be read by its path, as in `batch["obs/state"]`. The arrays are yours to
    change. Ragged fields are padded with zeros, and text comes in arrays of objects.

    Attributes:
        ids: each step's id, or -1 on padding.
        episode_ids: the id of each step's episode, or -1 on padding.
        weights: the importance weight of each sample.
        discounts: what multiplies the value of `next_obs` in a target, or None if the call gives
            none.
        mask: true for real steps and false for padding, or None if the call gives none.
        lengths: for each ragged field, the length of each value.
        valid: for each field in `offsets`, which entries lie inside the episode.
        n_step, gamma: how `reward` was summed, for connectors that recompute it.
        burn_in: how many of each sequence's steps come before the sampled one.
        arriving: true if these steps are being added, for connectors that also run on samples.
    """

    ids: Any = None
    episode_ids: Any = None
    weights: Any = None
    discounts: Any = None
    mask: Any = None
    n_step: int = 1
    gamma: float = 1.0
    burn_in: int = 0
    arriving: bool = False

    def __init__(self, mapping: Mapping[str, Any] | None = None, /) -> None:
        self._fields: dict[str, Any] = {} if mapping is None else dict(mapping)
        self.lengths: dict[str, Any] = {}
        self.valid: dict[str, Any] = {}
        if type(mapping) is not dict and isinstance(mapping, Batch):
            for name in (*ATTRIBUTES, *_SETTINGS):
                setattr(self, name, copy(getattr(mapping, name)))

    @property
    def size(self) -> int:
        """The length of the first dimension: a batch's samples, or an episode's steps."""
        if self.ids is not None:
            return len(self.ids)
        columns: list[Any] = [leaf for _, leaf in leaves(self._fields) if np.iterable(leaf)]
        return len(columns[0]) if columns else 0

    @property
    def start_ids(self) -> Any:
        """The id of each sampled step. For a sequence, it is the step whose priority counts."""
        ids = self.ids
        return ids if ids is None or ids.ndim < 2 else ids[:, self.burn_in]

    def packed(self, name: str) -> tuple[Any, Any]:
        """Lay the values of a ragged field end to end, without their padding.

        Returns: the values, and int32 offsets from 0, so that row `i` of the flattened batch is
        `values[offsets[i] : offsets[i + 1]]`. A row that is padding has length 0. They are tensors
        on the batch's device after `to_torch`, and NumPy arrays otherwise.

        Raises: `UsageError` if the batch has no such ragged field.
        """
        if not isinstance(name, str) or name not in self.lengths:
            known = ", ".join(map(repr, self.lengths)) or "none"
            raise UsageError(f"packed needs a ragged field, not {name!r} (the batch has {known})")
        padded, lengths = self[name], self.lengths[name]
        torch = sys.modules.get("torch")
        is_tensor = torch is not None and torch.is_tensor(lengths)
        lengths = np.asarray(lengths.cpu() if is_tensor else lengths)
        if lengths.sum() >= 2**31:
            raise UsageError(f"field {name!r} has too many values in this batch for int32 offsets")
        is_real = np.arange(padded.shape[lengths.ndim]) < lengths[..., None]
        offsets = np.append(0, lengths.cumsum()).astype(np.int32)
        if torch is None or not is_tensor:
            return np.asarray(padded)[is_real], offsets
        is_real, offsets = (torch.from_numpy(a).to(padded.device) for a in (is_real, offsets))
        return padded[is_real], offsets

    def to_jax(self, device: Any = None) -> Self:
        """Convert the batch to JAX arrays on `device`. Text fields are left out.

        Returns: a new batch, which is a pytree and so passes through `jit`. Its ids travel as two
        32-bit halves, so that they keep all 64 bits. You can index them, and pass them to the
        buffer or to `np.asarray`.

        Raises: `UsageError` if JAX is not installed, or its integer type cannot hold a field's
        values.
        """
        _register_pytree(type(self))
        result = copy(self)
        for name in ("_fields", *ATTRIBUTES):
            value = getattr(self, name)
            is_ids = name.endswith("ids") and value is not None
            setattr(result, name, pytree.Ids.of(value) if is_ids else pytree.prepared(value))
        vars(result).update(vars(pytree.load_jax().device_put(result, device)))
        return result

    def to_torch(self, device: Any = None) -> Self:
        """Convert the batch's fields and attributes to PyTorch tensors on `device`.

        Returns: a new batch. On the CPU, its tensors share memory with the arrays. Text stays as it
        is.

        Raises: `UsageError` if PyTorch is not installed.
        """
        torch = import_extra("torch", "torch")

        def convert(value: Any) -> Any:
            if isinstance(value, np.ndarray) and value.dtype.kind in "biufc":
                value = torch.from_numpy(np.require(value, requirements=["C", "W"]))
            return value.to(device) if torch.is_tensor(value) and device is not None else value

        result = copy(self)
        for name in ("_fields", *ATTRIBUTES):
            setattr(result, name, map_leaves(convert, getattr(self, name)))
        return result

    def __getitem__(self, name: str) -> Any:
        holder, key = self._locate(name)
        return holder[key]

    def __setitem__(self, name: str, value: Any) -> None:
        holder, key = self._locate(name) if name in self else (self._fields, name)
        if isinstance(holder, tuple):
            self[name.rpartition("/")[0]] = tuple(
                value if at == key else part for at, part in enumerate(holder)
            )
        else:
            holder[key] = value

    def __delitem__(self, name: str) -> None:
        holder, key = self._locate(name)
        del holder[key]

    def __iter__(self) -> Iterator[str]:
        return iter(self._fields)

    def __len__(self) -> int:
        return len(self._fields)

    def __copy__(self) -> Self:
        result = object.__new__(type(self))
        result.__dict__.update(self.__dict__, _fields=dict(self._fields))
        return result

    def __repr__(self) -> str:
        return f"{type(self).__name__}(size={self.size}, {map_leaves(_outline, self._fields)})"

    def _locate(self, name: str) -> tuple[Any, Any]:
        """The container that holds a field, and the field's key in it."""
        if name in self._fields:
            return self._fields, name
        holder, key, node = None, None, self._fields
        for part in str(name).split("/"):
            keys = range(len(node)) if isinstance(node, tuple) else node
            matches = (
                [k for k in keys if str(k) == part] if isinstance(node, Mapping | tuple) else []
            )
            if not matches:
                raise KeyError(name)
            holder, key, node = node, matches[0], node[matches[0]]
        return holder, key


class Episode(Batch):
    """A `Batch` of the stored steps of one episode, with time as the first dimension.

    Attributes:
        id: the episode's id.
        metadata: the episode's JSON, or an empty dict if it has none.
        ended: "terminated", "truncated", "cut" if it ended without either flag, or "open".
        gaps: the rows that come right after removed steps, in the middle of the episode.
    """

    id: int = -1
    metadata: Any = None
    ended: str = "open"
    gaps: Any = None


def unflattened(batch: Batch, shape: tuple[int, ...]) -> Batch:
    """Put `shape` in place of the first dimension of a flat batch."""

    def reshape(array: Any) -> Any:
        return None if array is None else array.reshape(*shape, *array.shape[1:])

    for name in ("_fields", *ATTRIBUTES):
        setattr(batch, name, map_leaves(reshape, getattr(batch, name)))
    return batch


def map_leaves(function: Callable[..., Any], *trees: Any) -> Any:
    """Apply a function to the matching leaves of nested dicts and tuples."""
    if isinstance(trees[0], Mapping):
        return {key: map_leaves(function, *(tree[key] for tree in trees)) for key in trees[0]}
    if isinstance(trees[0], tuple):
        return tuple(map_leaves(function, *parts) for parts in zip(*trees, strict=True))
    return function(*trees)


def leaves(node: Any, path: tuple[str, ...] = ()) -> Iterator[tuple[tuple[str, ...], Any]]:
    """The leaves of nested dicts and tuples, each after the keys that lead to it."""
    if isinstance(node, Mapping | tuple):
        for key, child in node.items() if isinstance(node, Mapping) else enumerate(node):
            yield from leaves(child, (*path, str(key)))
    else:
        yield path, node


@cache
def _register_pytree(kind: type[Batch]) -> None:
    """An episode's id and metadata stay out, as `jit` would compile again for each."""
    names = "_fields", *ATTRIBUTES

    def flatten(batch: Batch) -> tuple[Any, Any]:
        return [getattr(batch, n) for n in names], tuple(getattr(batch, n) for n in _SETTINGS)

    def rebuild(settings: Any, children: Any) -> Batch:
        batch = kind()
        vars(batch).update(zip((*names, *_SETTINGS), (*children, *settings), strict=True))
        return batch

    pytree.load_jax().tree_util.register_pytree_node(kind, flatten, rebuild)


def _outline(value: Any) -> str:
    return f"{value.dtype}{list(value.shape)}" if hasattr(value, "dtype") else type(value).__name__
