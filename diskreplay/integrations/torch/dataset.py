"""The map-style dataset, and the checks on what either dataset reads."""

import inspect
import os
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np
from torch.utils.data import Dataset

import diskreplay as dr
from diskreplay import checks
from diskreplay.batch import Array, Batch
from diskreplay.integrations.torch.samples import Rows, combined

_BLOCK = 2**14
_MOST_CELLS = 2**21
_NOT_BY_ID = ("across_episodes", "beta", "burn_in", "stride")


class ReplayDataset(Dataset[Any]):
    """The steps that a source holds now, oldest first, leaving out those whose window is not whole.

    A `DataLoader` reads each batch in one call, and yields it as a `dr.Batch` of tensors.

    Args:
        source: a store's address, a buffer, a view, or the result of `dr.open_many`.
        options: those of `get`; or `length`, `pad` and `fields`, for sequences.

    Attributes:
        ids: the id of each item's step, or of its first step.
    """

    def __init__(self, source: Any, **options: Any) -> None:
        self._source = readable(source)
        call = self._source.sample_sequences if "length" in options else self._source.get
        self._options = checked_options("ReplayDataset", call, options, _NOT_BY_ID)
        self._sequences = None
        if "length" in options:
            length = checks.whole("length", self._options.pop("length"))
            self._sequences = _Sequences(self._source, length, self._options.pop("pad", False))
            self.ids: Array = self._sequences.starts
        else:
            found = _whole(self._source, self._source.ids(), self._options, _BLOCK)
            self.ids = _joined([batch.ids for batch in found])
        if len(self.ids):
            self._read(self.ids[:1])

    def __len__(self) -> int:
        return len(self.ids)

    def __getitem__(self, index: int) -> Batch:
        return self.__getitems__([index])[0]

    def __getitems__(self, indices: Any) -> Rows:
        if (indices := checks.id_array("indices", indices)).ndim != 1:
            raise dr.UsageError("an item is one step or sequence; give the DataLoader a batch_size")
        ids = self.ids[indices]
        try:
            return Rows(self._read(ids).to_torch())
        except KeyError as error:
            raise dr.UsageError(
                f"{error.args[0]}, as the store has changed since this dataset was made; read a "
                "checkpoint, or use IterableReplayDataset, which follows changes"
            ) from None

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

    def __init__(self, source: Any, length: int, pad: bool) -> None:
        self._length = length
        ids = source.ids()
        episodes = _joined([batch.episode_ids for batch in _whole(source, ids, {}, _BLOCK)])
        order = np.argsort(episodes, kind="stable")
        self._by_episode, self._episodes = ids[order], episodes[order]
        self._by_id = np.argsort(self._by_episode)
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
        window = {"offsets": {field: [self._length - 1]}}
        block = min(_BLOCK, _MOST_CELLS // self._length + 1)
        for batch in _whole(source, ids, window, block):
            yield batch.ids if pad else batch.ids[batch.valid[field][:, 0]]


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


def readable(source: Any) -> Any:
    """Open an address, or commit a writer's steps: a forked worker sees only what is committed."""
    if isinstance(source, str | os.PathLike):
        return dr.open(source, "r")
    if not hasattr(source, "sample_sequences"):
        raise dr.UsageError(
            "a dataset reads a path, a buffer, a view, or the result of open_many or mix, "
            f"not {type(source).__name__}"
        )
    source.flush()
    return source


def checked_options(
    owner: str, call: Callable[..., Any], options: Mapping[str, Any], without: tuple[str, ...] = ()
) -> dict[str, Any]:
    """Refuse now what would otherwise fail inside a worker."""
    known = [name for name in list(inspect.signature(call).parameters)[1:] if name not in without]
    for name in options:
        if name not in known:
            raise dr.UsageError(f"{owner} does not take {name!r} here, only {', '.join(known)}")
    return dict(options)
