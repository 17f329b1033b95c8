"""The map-style dataset."""

import warnings
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from torch.utils.data import Dataset

import diskreplay as dr
from diskreplay.base import checks
from diskreplay.batch import Array, Batch
from diskreplay.integrations.torch.samples import (
    Rows,
    Transform,
    checked_transform,
    combined,
    tensors,
)
from diskreplay.integrations.torch.sources import checked_options, read_unchanged, readable
from diskreplay.multi.mix import Mix
from diskreplay.reading.source import run

_BLOCK = 2**14
_MOST_CELLS = 2**21
_BROKEN = "their window needs a step that was deleted or evicted"
_SHORT = "their episode is shorter than a sequence"
_LATE = "a sequence from them would pass their episode's end"
_ADVICE = {
    _BROKEN: "to shorten an episode and keep it whole, use trim",
    _SHORT: "pad=True keeps them",
}
_NOT_BY_ID = ("across_episodes", "beta", "burn_in", "stride")


class BatchedDataset(Dataset[Any]):
    """Reads a loader's batch in one call, unless a subclass has its own `__getitem__`."""

    def __init_subclass__(cls, **options: Any) -> None:
        """A `DataLoader` prefers `__getitems__`, and so would pass over that `__getitem__`."""
        super().__init_subclass__(**options)
        nearest = next(c for c in cls.__mro__ if vars(c).keys() & {"__getitem__", "__getitems__"})
        if "__getitems__" not in vars(nearest):
            cls.__getitems__ = _one_by_one  # type: ignore[method-assign]

    def __getitem__(self, index: int) -> Any:
        return self._items(_checked_indices([index]))[0]

    def __getitems__(self, indices: Any) -> Sequence[Any]:
        return self._items(_checked_indices(indices))

    def _items(self, indices: Array) -> Sequence[Any]:
        raise NotImplementedError


class ReplayDataset(BatchedDataset):
    """A map-style PyTorch dataset of the steps or sequences that a source holds now.

    Items are in order, oldest first. A step is left out, with a warning, if its window needs a step
    that was deleted or evicted. A `DataLoader` reads each batch in one call, and yields a
    `dr.Batch` of tensors.

    Args:
        source: a store's path or URL, a buffer, a view, or the result of `dr.open_many`.
        transform: a function from a batch of tensors to a batch. It runs in the loader's workers.
        options: those of `get`. For sequences, they are `length`, `pad`, `stack` and `fields`.

    Attributes:
        ids: the id of each item's step, or of the first step of its sequence.
        left_out: how many steps are not in `ids`, by reason.

    Raises: `UsageError` for an unknown option or field, and on reading a step that has since been
    removed.
    """

    def __init__(self, source: Any, *, transform: Transform | None = None, **options: Any) -> None:
        self._source, self._transform = readable(source), checked_transform(transform)
        if isinstance(self._source, Mix):
            warnings.warn(
                "a ReplayDataset has each step of a mix once, whatever its shares; "
                "IterableReplayDataset keeps them",
                stacklevel=2,
            )
        call = self._source.sample_sequences if "length" in options else self._source.get
        self._options = checked_options("ReplayDataset", call, options, _NOT_BY_ID)
        self._sequences = None
        if "length" in options:
            length = checks.whole("length", self._options.pop("length"))
            pad, stack = self._options.pop("pad", False), options.get("stack")
            frames = 1 if stack is None else checks.whole("stack", stack)
            self._sequences = _Sequences(self._source, length, pad, frames)
            self.ids: Array = self._sequences.starts
            left_out = self._sequences.left_out
        else:
            ids = self._source.ids()
            self.ids = _joined([b.ids for b in _whole(self._source, ids, self._options, _BLOCK)])
            left_out = {_BROKEN: len(ids) - len(self.ids)}
        self.left_out = {reason: count for reason, count in left_out.items() if count}
        _warn_of(self.left_out, len(self.ids))
        if len(self.ids):
            self._read(self.ids[:1])

    def __len__(self) -> int:
        return len(self.ids)

    def _items(self, indices: Array) -> Rows:
        batch = read_unchanged(lambda: self._read(self.ids[indices]))
        return Rows(tensors(batch, self._transform))

    def _read(self, ids: Array) -> Batch:
        if self._sequences is None:
            return self._source.get(ids, **self._options)
        ids = self._sequences.members(ids)
        mask = ids >= 0
        steps = self._source.get(ids[mask], **self._options)
        batch = combined(Batch, lambda values: _spread(values[0], mask), [steps])
        batch.ids, batch.episode_ids, batch.mask = ids, np.where(mask, batch.episode_ids, -1), mask
        batch.weights, batch.discounts = np.ones(len(ids), np.float32), None
        return batch


class _Sequences:
    """Which steps start a sequence, and which steps follow each."""

    def __init__(self, source: Any, length: int, pad: bool, stack: int) -> None:
        self._length, self._stack = length, stack
        if run(source, lambda population: any(p.names_steps for p in population.parts.values())):
            raise dr.UsageError("for sequences from a view with steps=, use IterableReplayDataset")
        ids = source.ids()
        episodes = _joined([batch.episode_ids for batch in _whole(source, ids, {}, _BLOCK)])
        order = np.argsort(episodes, kind="stable")
        self._by_episode, self._episodes = ids[order], episodes[order]
        self._by_id = np.argsort(self._by_episode)
        self.left_out = dict.fromkeys([_BROKEN, _SHORT, _LATE], 0)
        self.starts = _joined(list(self._find_starts(source, ids, pad))) if len(ids) else ids

    def members(self, starts: Array) -> Array:
        """The ids of each sequence, with -1 past its episode's end."""
        first = self._by_id[np.searchsorted(self._by_episode, starts, sorter=self._by_id)]
        places = first[:, None] + np.arange(self._length)
        inside = np.minimum(places, len(self._episodes) - 1)
        is_real = (places == inside) & (self._episodes[inside] == self._episodes[first, None])
        return np.where(is_real, self._by_episode[inside], -1)

    def _find_starts(self, source: Any, ids: Array, pad: bool) -> Iterator[Array]:
        field = next(iter(source.schema))
        window = {"offsets": {field: [self._length - 1, 1 - self._stack]}}
        block = min(_BLOCK, _MOST_CELLS // self._length + 1)
        episodes, sizes = np.unique(self._episodes, return_counts=True)
        self.left_out[_BROKEN] = len(ids)
        for batch in _whole(source, ids, window, block):
            fits = batch.valid[field][:, 0] | bool(pad)
            is_short = sizes[np.searchsorted(episodes, batch.episode_ids[~fits])] < self._length
            self.left_out[_BROKEN] -= batch.size
            self.left_out[_SHORT] += int(is_short.sum())
            self.left_out[_LATE] += int((~is_short).sum())
            yield batch.ids[fits]


def _one_by_one(self: Any, indices: Any) -> Sequence[Any]:
    return [self[index] for index in indices]


def _checked_indices(indices: Any) -> Array:
    if (indices := checks.id_array("indices", indices)).ndim != 1:
        raise dr.UsageError("an item is one step or sequence; give the DataLoader a batch_size")
    return indices


def _warn_of(left_out: Mapping[str, int], kept: int) -> None:
    """The last steps of an episode start no sequence, but they are in others, so are no loss."""
    total = kept + sum(left_out.values())
    for reason in (reason for reason in _ADVICE if reason in left_out):
        count = f"{left_out[reason]:,} of {total:,} steps"
        warnings.warn(f"the dataset leaves out {count}: {reason}; {_ADVICE[reason]}", stacklevel=3)


def _whole(source: Any, ids: Array, window: dict[str, Any], block: int) -> Iterator[Batch]:
    """Batches with no fields, of those steps whose window is whole. Reads only the index."""
    for start in range(0, len(ids), block):
        part = ids[start : start + block]
        try:
            yield source.get(part, **window | {"fields": []})
        except KeyError:
            if len(part) > 1:
                yield from _whole(source, part, window, (len(part) + 1) // 2)


def _joined(parts: list[Array]) -> Array:
    return np.concatenate([np.zeros(0, np.int64), *parts])


def _spread(values: Array, mask: Array) -> Array:
    shape = *mask.shape, *values.shape[1:]
    if len(values) == mask.size:
        return values.reshape(shape)
    result = np.full(shape, "" if values.dtype == object else 0, values.dtype)
    result[mask] = values
    return result
