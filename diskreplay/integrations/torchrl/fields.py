"""Between TorchRL's keys and a store's fields.

| Key | Field |
|---|---|
| `k` and `("next", k)`, alike in shape and dtype | `obs/k` and `next_obs/k`, stored once |
| `"action"` | `action` |
| `("next", "reward" or "terminated" or "truncated")`, one value a step | the same name |
| any other | under `tensordict/` |
"""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from tensordict import NonTensorStack, TensorDict, TensorDictBase, is_leaf_nontensor

import diskreplay as dr
from diskreplay.batch import Array, leaves

Key = tuple[str, ...]

_OTHERS = "tensordict"
_SIGNALS = {"reward": np.float32, "terminated": np.bool_, "truncated": np.bool_}
# A step's root has these too, but they do not carry on from the step before.
_NOT_OBSERVED = {"action", "done", *_SIGNALS}


def to_columns(data: TensorDictBase, without: set[Key]) -> dict[Key, Array]:
    """Arrays by the paths of their fields."""
    items = data.items(include_nested=True, leaves_only=True, is_leaf=is_leaf_nontensor)
    arrays = {
        as_key(key): to_array(key, value) for key, value in items if as_key(key) not in without
    }
    columns = {}
    for key, values in arrays.items():
        is_next = key[0] == "next"
        own = key[1:] if is_next else key
        if _is_observed(arrays, own):
            columns["next_obs" if is_next else "obs", *own] = values
        elif is_next and _is_signal(own, values, data.ndim):
            columns[own] = values[..., 0]
        else:
            columns[key if key == ("action",) else (_OTHERS, *key)] = values
    return columns


def nest(columns: Mapping[Key, Array], rows: Any) -> dict[str, Any]:
    """Some rows of the columns, as steps for the store."""
    steps: dict[str, Any] = {}
    for path, values in columns.items():
        node = steps
        for part in path[:-1]:
            node = node.setdefault(part, {})
        node[path[-1]] = values[rows]
    return steps


def to_tensordict(batch: dr.Batch) -> TensorDict:
    """Any store's steps in TorchRL's layout, including a store that TorchRL did not write."""
    data = TensorDict({}, batch_size=batch.ids.shape)
    for path, values in leaves(batch):
        key = _key_of(path)
        if values.dtype == object:
            data.set(key, NonTensorStack.from_list(values.tolist()))
        else:
            is_signal = path[0] != _OTHERS and len(path) == 1 and values.ndim == data.ndim
            is_signal &= path[0] in ("done", *_SIGNALS)
            data.set(key, torch.from_numpy(values[..., None] if is_signal else values))
    if _OTHERS not in batch and "terminated" in batch and "done" not in batch:
        done = batch["terminated"] | batch.get("truncated", False)
        data.set(("next", "done"), torch.from_numpy(done[..., None]))
    return data


def as_key(key: Any) -> Key:
    return (key,) if isinstance(key, str) else tuple(key)


def _key_of(path: Key) -> Key:
    first, rest = path[0], path[1:]
    if first in ("obs", "next_obs"):
        return ("next",) * (first == "next_obs") + (rest or ("observation",))
    if first == _OTHERS:
        return rest
    return ("next", *path) if first in ("done", *_SIGNALS) else path


def _is_observed(arrays: Mapping[Key, Array], key: Key) -> bool:
    now, after = arrays.get(key), arrays.get(("next", *key))
    if now is None or after is None or key[-1] in _NOT_OBSERVED or now.dtype == object:
        return False
    return bool(now.shape == after.shape and now.dtype == after.dtype)


def _is_signal(key: Key, values: Array, batch_dims: int) -> bool:
    is_named = len(key) == 1 and key[0] in _SIGNALS
    return is_named and values.dtype == _SIGNALS[key[0]] and values.shape[batch_dims:] == (1,)


def to_array(key: Any, value: Any) -> Array:
    if not torch.is_tensor(value):
        values = np.array(value.tolist(), object)
        if values.shape == value.shape and all(isinstance(each, str) for each in values.flat):
            return values
        raise dr.SchemaError(f"key {key!r} holds objects; only tensors and text can be stored")
    try:
        return value.numpy(force=True)
    except (TypeError, RuntimeError) as error:
        raise dr.SchemaError(f"key {key!r} ({value.dtype}) cannot be stored: {error}") from None
