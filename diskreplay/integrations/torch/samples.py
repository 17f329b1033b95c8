"""Batches that pass through a `DataLoader`, whose collation expects a list of samples."""

from collections.abc import Callable, Mapping, Sequence
from operator import itemgetter
from typing import Any, TypeVar

import numpy as np
import torch
from torch.utils.data._utils.collate import default_collate_fn_map

from diskreplay.batch import ATTRIBUTES, Batch, map_leaves
from diskreplay.errors import UsageError

Transform = Callable[[Batch], Mapping[str, Any]]
Kind = TypeVar("Kind", bound=Batch)


class Sample(Batch):
    """One row of a batch. The default collation turns a list of them into a `Batch`."""

    @property
    def size(self) -> int:
        return 1


class Rows(Sequence[Any]):
    """A batch that was read at once. It is taken apart only for a custom `collate_fn`."""

    def __init__(self, batch: Batch) -> None:
        self.batch = batch

    def __len__(self) -> int:
        return self.batch.size

    def __getitem__(self, row: Any) -> Any:
        rows = range(len(self))[row]
        if isinstance(rows, range):
            return [self[each] for each in rows]
        return combined(Sample, lambda values: values[0][rows], [self.batch])


def checked_transform(transform: Any) -> Transform | None:
    if transform is not None and not callable(transform):
        raise UsageError(f"transform must be a function from batch to batch, not {transform!r:.80}")
    return transform


def tensors(batch: Batch, transform: Transform | None) -> Batch:
    """A transform may return a plain dict, which then takes the batch's attributes."""
    batch = batch.to_torch()
    result = batch if transform is None else transform(batch)
    if not isinstance(result, Mapping):
        raise UsageError(f"transform must return a batch or a dict, not {result!r:.80}")
    if isinstance(result, Batch) and result.ids is not None:
        return result.to_torch() if transform else result
    fields = dict(result)
    batch.clear()
    batch.update(fields)
    return batch.to_torch()


def combined(kind: type[Kind], combine: Callable[[Any], Any], batches: Sequence[Batch]) -> Kind:
    """A batch of `combine` applied to each field's and attribute's values in all of `batches`."""

    def leaf(*values: Any) -> Any:
        return None if values[0] is None else combine(list(values))

    result = kind(map_leaves(leaf, *batches))
    for name in ATTRIBUTES:
        setattr(result, name, map_leaves(leaf, *(getattr(batch, name) for batch in batches)))
    return result


def _collate(samples: Sequence[Sample], **_: Any) -> Batch:
    if isinstance(samples, Rows):
        return samples.batch
    if ragged := samples[0].lengths:
        samples = [combined(Sample, itemgetter(0), [each]) for each in samples]  # Ours to change.
    for name in ragged:
        shape = np.max([each[name].shape for each in samples], axis=0).tolist()
        for sample in samples:
            value, sample[name] = sample[name], sample[name].new_zeros(shape)
            sample[name][tuple(map(slice, value.shape))] = value
    return combined(Batch, _stack, samples)


def _stack(values: list[Any]) -> Any:
    return torch.stack(values) if torch.is_tensor(values[0]) else np.array(values, object)


default_collate_fn_map[Sample] = _collate
