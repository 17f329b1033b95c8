"""The class that TorchRL's trainers and collectors take as `replay_buffer`."""

import inspect
import os
from collections.abc import Iterator
from typing import Any, Self

from tensordict import TensorDictBase
from torchrl.data import TensorDictReplayBuffer

import diskreplay as dr
from diskreplay.base import checks
from diskreplay.integrations.saves import checked_keep_saves
from diskreplay.integrations.torchrl.parts import StoreSampler, StoreStorage, StoreWriter
from diskreplay.reading.source import narrow
from diskreplay.sampling.scope import Subset

_TORCHRL_OPTIONS = ("batch_size", "transform", "pin_memory", "prefetch")


class DiskReplayBuffer(TensorDictReplayBuffer):
    """A TorchRL `TensorDictReplayBuffer` that keeps its steps in the store at `path`.

    Its indices are the store's step ids. `state_dict` and `dumps` make a checkpoint in the store
    and save only its name. Loading them rewinds the store to that checkpoint.

    Args:
        priority_key: the key from which `extend` and `update_tensordict_priority` read priorities.
        sequence_length: samples `[batch_size, sequence_length]` sequences, each within one episode.
        traj_key: a key whose value changes between episodes. By default it is `("collector",
            "traj_ids")` or `"episode"`, if the steps have one, as in `SliceSampler`.
        keep_saves: how many of the newest saves can be loaded. By default all can.
        options: TorchRL's `batch_size`, `transform`, `pin_memory` and `prefetch`, and any argument
            of `dr.open`, such as `capacity` or `sampler=dr.Prioritized()`.

    Raises: `UsageError` for any other option; the errors of `dr.open`.
    """

    _prefetch: bool

    def __init__(
        self,
        path: str | os.PathLike[str],
        *,
        priority_key: Any = "td_error",
        sequence_length: int | None = None,
        traj_key: Any = None,
        keep_saves: int | None = None,
        **options: Any,
    ) -> None:
        theirs = {name: options.pop(name) for name in _TORCHRL_OPTIONS if name in options}
        if unknown := sorted(options.keys() - list(inspect.signature(dr.open).parameters)[1:]):
            raise dr.UsageError(
                f"DiskReplayBuffer does not support {', '.join(unknown)}; it takes "
                f"{', '.join(_TORCHRL_OPTIONS)} and the arguments of dr.open"
            )
        if sequence_length is not None:
            sequence_length = checks.whole("sequence_length", sequence_length)
        storage = StoreStorage(path, options, checked_keep_saves(keep_saves))
        try:
            super().__init__(
                storage=storage,
                sampler=StoreSampler(sequence_length),
                writer=StoreWriter(priority_key, traj_key),
                collate_fn=_as_it_is,
                priority_key=priority_key,
                **theirs,
            )
        except BaseException:
            storage.store.close()
            raise

    @property
    def store(self) -> dr.Buffer:
        """The open `dr.Buffer`. Loading a saved state replaces it."""
        return self._storage.store

    def add(self, data: TensorDictBase) -> Any:
        """Adds one step, or one step from each environment if `data` has the shape `[envs]`.

        Returns: the id of the step, or a tensor of ids.

        Raises: `UsageError` for another shape; `SchemaError` if the keys do not fit the store.
        """
        data = self._transform.inv(_checked(data, "add", "[] or [envs]", (0, 1)))
        index = self._add(data)
        self._set_index_in_td(data, index)
        return index

    def extend(self, tensordicts: TensorDictBase, *, update_priority: bool | None = None) -> Any:
        """Adds `[time]` steps from one environment, or `[envs, time]` steps from several.

        Returns: a tensor of ids, of the same shape.

        Raises: `UsageError` for another shape; `SchemaError` if the keys do not fit the store.
        """
        data = self._transform.inv(
            _checked(tensordicts, "extend", "[time] or [envs, time]", (1, 2))
        )
        index = self._extend(data.exclude(self.priority_key) if update_priority is False else data)
        self._set_index_in_td(data, index)
        return index

    def __iter__(self) -> Iterator[Any]:
        """Under `dr.Epochs()`, a loop makes one pass of its own. Its last batch may be short."""
        if self._batch_size is None or not isinstance(self.store.sampler, dr.Epochs):
            yield from super().__iter__()
            return
        view = narrow(self.store, Subset(), None)
        for left in range(self._sampler.count_starts(view), 0, -self._batch_size):
            prefetch, self._prefetch = self._prefetch, False
            try:
                with self._sampler.drawing_from(view, min(left, self._batch_size)):
                    batch = self.sample()
            finally:
                self._prefetch = prefetch
            yield batch

    def update_priority(self, index: Any, priority: Any) -> None:
        """Sets the priorities of steps by id. Steps that have been evicted are skipped.

        Raises: `UsageError` if a priority is not valid, or the two shapes do not match.
        """
        with self._replay_lock:
            self._sampler.update_priority(index, priority, storage=self._storage)

    def update_tensordict_priority(self, data: TensorDictBase) -> None:
        """Sets a sample's priorities from its `priority_key`, if the store is prioritized."""
        priority = data.get(self.priority_key, None)
        if priority is not None and isinstance(self.store.sampler, dr.Prioritized):
            self.update_priority(data["index"], priority)

    def share(self, shared: bool = True) -> Self:
        """Refuses to share the buffer between processes, since a store has one writer.

        Raises: `UsageError`, unless `shared` is false.
        """
        if shared:
            raise dr.UsageError(
                "shared=True is not supported, as a store has one writer; leave replay_buffer "
                "out of a multi-process collector, and extend the buffer with what it yields"
            )
        return super().share(False)

    def close(self) -> None:
        """Stops any prefetching, and commits and closes the store."""
        self.shutdown()
        self.store.close()


def _checked(data: Any, call: str, shapes: str, dims: tuple[int, ...]) -> TensorDictBase:
    if not isinstance(data, TensorDictBase):
        raise dr.UsageError(f"{call} takes a TensorDict, not {type(data).__name__}")
    if data.ndim not in dims:
        raise dr.UsageError(f"{call} takes a batch size of {shapes}, not {list(data.shape)}")
    return data


def _as_it_is(data: Any) -> Any:
    return data
