"""The storage, writer and sampler of a TorchRL replay buffer. Their indices are the store's ids.

The store keeps all the state, so only the storage has anything to save.
"""

import json
import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np
import torch
from tensordict import TensorDictBase
from torchrl.data.replay_buffers import Sampler, Storage, Writer

import diskreplay as dr
from diskreplay.base import checks
from diskreplay.base.urls import absolute_url
from diskreplay.batch import Array
from diskreplay.integrations import saves
from diskreplay.integrations.torchrl import fields
from diskreplay.integrations.torchrl.trajectories import Trajectories
from diskreplay.reading.source import run
from diskreplay.sampling.reading import Reach

_SAVE_FILE = "diskreplay.json"

_turn = threading.local()


class StoreStorage(Storage):
    write_count: int
    _checkpoint: str | None

    def __init__(
        self, path: str | os.PathLike[str], options: dict[str, Any], keep_saves: int | None
    ) -> None:
        self._address, self._options, self._keep_saves = absolute_url(path), options, keep_saves
        self._is_reader = options.get("mode") == "r"
        self.drawn: tuple[Any, dr.Batch] | None = None
        self._open(options.pop("checkpoint", None))
        super().__init__(self.max_size)

    def __len__(self) -> int:
        return len(self.store)

    def __iter__(self) -> Any:
        return (self.get(step_id) for step_id in self.store.ids().tolist())

    def get(self, index: Any) -> Any:
        """Steps by id. A slice counts among the live steps, oldest first."""
        drawn, self.drawn = self.drawn, None
        if drawn is not None and drawn[0] is index:
            return fields.to_tensordict(drawn[1])
        ids = self.store.ids()[index] if isinstance(index, slice) else self._ids(index)
        try:
            batch = self.store.get(ids.ravel())
        except KeyError as error:
            raise IndexError(error.args[0]) from None
        data = fields.to_tensordict(batch).set("index", torch.from_numpy(batch.ids))
        return data.reshape(ids.shape) if ids.ndim else data[0]

    def set(self, cursor: Any, data: Any, *, set_cursor: bool = True) -> None:
        raise dr.UsageError("stored steps cannot be assigned to; use add or extend")

    def contains(self, item: Any) -> Any:
        found = np.isin(checks.id_array("index", item), self.store.ids())
        return torch.from_numpy(found) if found.ndim else bool(found)

    def state_dict(self) -> dict[str, Any]:
        if not self._is_reader:
            self._checkpoint = saves.checkpoint(self.store, "torchrl", self._keep_saves)
        save = saves.naming(self.store.url, self._checkpoint or "")
        return save | {"write_count": self.write_count}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        name = saves.checked(state_dict, "DiskReplayBuffer")["checkpoint"]
        if not name:  # A reader of the newest commit saved it.
            return
        if name not in self.store.checkpoints and name != self._checkpoint:
            raise dr.UsageError(
                f"this replay buffer was saved as checkpoint {name!r} of the store at "
                f"{state_dict['url']}, and the store at {self.store.url} has no such checkpoint. "
                "If the store has moved, give its new path to DiskReplayBuffer before loading"
            )
        self.store.close()
        # The checkpoint has its own settings and generators.
        for option in ("capacity", "seed", *(() if self._is_reader else ("mode",))):
            self._options.pop(option, None)
        self._open(name)
        self.write_count = int(state_dict["write_count"])

    def dumps(self, path: Any) -> None:
        Path(path).mkdir(parents=True, exist_ok=True)
        (Path(path) / _SAVE_FILE).write_text(json.dumps(self.state_dict()))

    def loads(self, path: Any) -> None:
        if not (file := Path(path) / _SAVE_FILE).exists():
            raise dr.UsageError(f"{path} was not saved by a DiskReplayBuffer")
        self.load_state_dict(json.loads(file.read_text()))

    def _empty(self) -> None:
        self.store.clear()

    def _open(self, checkpoint: str | None) -> None:
        self.store = dr.open(self._address, checkpoint=checkpoint, **self._options)
        self.max_size = self.store.capacity or np.iinfo(np.int64).max
        self._checkpoint = checkpoint if self._is_reader else None
        self.write_count = self.store.stats()["added"]

    def _ids(self, index: Any) -> Array:
        ids = checks.id_array("index", index)
        return self.store.ids()[ids] if ids.ndim == 0 and ids < 0 else ids


class _Stateless:
    def state_dict(self) -> dict[str, Any]:
        return {}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """The storage restores everything."""

    def dumps(self, path: Any) -> None:
        """The storage saves everything."""

    def loads(self, path: Any) -> None:
        """The storage restores everything."""


class StoreWriter(_Stateless, Writer):
    def __init__(self, priority_key: Any, traj_key: Any) -> None:
        Writer.__init__(self)
        self._priority_key, self._traj_key = priority_key, traj_key
        self._trajectories: Trajectories | None = None

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "_trajectories": None}

    @property
    def _write_count(self) -> int:
        return self._storage.write_count

    def add(self, data: Any) -> Any:
        """One step, or one step of each environment."""
        if data.ndim:
            return self._write(data.unsqueeze(1))[:, 0]
        return int(self._write(data.unsqueeze(0).unsqueeze(0)))

    def extend(self, data: Any) -> torch.Tensor:
        if data.ndim == 2:
            return self._write(data)
        return self._write(data.unsqueeze(0))[0]

    def _empty(self, empty_write_count: bool = True) -> None:
        if empty_write_count:
            self._storage.write_count = 0

    def _write(self, data: TensorDictBase) -> torch.Tensor:
        """Add `[envs, time]` steps, in as few calls as their shape allows."""
        store, (envs, steps) = self._storage.store, data.shape
        skipped = {("index",), ("priority_weight",), fields.as_key(self._priority_key)}
        columns = fields.to_columns(data, skipped)
        given = data.get(self._priority_key, None)
        priorities = None if given is None else one_each(given, data.shape)
        ids = np.empty((envs, steps), np.int64)
        if self._trajectories is None or self._trajectories.store is not store:
            self._trajectories = Trajectories(store, self._traj_key)
        with self._trajectories.following(data) as begins:
            for rows in _parts(begins):
                part = fields.nest(columns, rows)
                priority = None if priorities is None else priorities[rows]
                firsts = begins[rows][:1] if envs <= steps else begins[rows]
                for stream in np.flatnonzero(firsts).tolist():
                    store.end_episode(rows[0] if envs <= steps else stream)
                if envs <= steps:
                    ids[rows] = store.extend(part, stream=rows[0], priority=priority)
                else:
                    ids[rows] = store.add_batch(part, priority=priority, autoreset="disabled")
        self._storage.write_count += ids.size
        return torch.from_numpy(ids)


def _parts(begins: Array) -> list[Any]:
    """What each call adds: a stream's run within one trajectory or, if there are more streams
    than moments, a moment."""
    envs, steps = begins.shape
    if envs > steps:
        return [(slice(None), turn) for turn in range(steps)]
    edges = [[0, *(np.flatnonzero(row[1:]) + 1).tolist(), steps] for row in begins]
    return [(env, slice(*run)) for env in range(envs) for run in pairwise(edges[env])]


class StoreSampler(_Stateless, Sampler):
    """A draw and its read are one call to the store, so the storage is handed the result."""

    def __init__(self, sequence_length: int | None) -> None:
        self._length = sequence_length

    def count_starts(self, source: Any) -> int:
        """How many different samples there are."""
        if not self._length:
            return len(source)
        reach = Reach(ahead=self._length - 1, full=True)
        return run(source, lambda population: len(population.eligible(reach)))

    @contextmanager
    def drawing_from(self, source: Any, count: int) -> Iterator[None]:
        """Set where this thread's draws come from, and their size."""
        _turn.chosen = source, count
        try:
            yield
        finally:
            _turn.chosen = None

    def sample(self, storage: Any, batch_size: int) -> tuple[torch.Tensor, dict[str, Any]]:
        store, length = storage.store, self._length
        source, count = getattr(_turn, "chosen", None) or (store, batch_size)
        batch = source.sample_sequences(count, length) if length else source.sample(count)
        index = torch.from_numpy(batch.ids)
        storage.drawn = index, batch
        is_weighted = isinstance(store.sampler, dr.Prioritized)
        return index, {"priority_weight": torch.from_numpy(batch.weights)} if is_weighted else {}

    def update_priority(self, index: Any, priority: Any, *, storage: Any = None) -> None:
        ids = checks.id_array("index", index)
        storage.store.update_priorities(ids.ravel(), one_each(priority, ids.shape).ravel())

    def _empty(self) -> None:
        """The storage clears everything."""


def one_each(priority: Any, shape: tuple[int, ...]) -> Array:
    """A priority for each step: the highest of several, or one spread over a sequence or batch."""
    values, shape = checks.priority_array(priority), tuple(shape)
    if values.size == 1:
        return np.full(shape, values.item())
    shared = min(values.ndim, len(shape))
    if values.shape[:shared] != shape[:shared]:
        raise dr.UsageError(f"priorities of shape {values.shape} do not fit steps of shape {shape}")
    values = values.max(axis=tuple(range(shared, values.ndim)), initial=0)
    return np.broadcast_to(values.reshape(values.shape + (1,) * (len(shape) - shared)), shape)
