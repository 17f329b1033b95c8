"""Episodes that TorchRL tells apart only by a key, with no flag at their ends."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
from tensordict import TensorDictBase

import diskreplay as dr
from diskreplay.batch import Array
from diskreplay.integrations.torchrl import fields

_USUAL_KEYS = ("collector", "traj_ids"), "episode"


class Trajectories:
    """Remembers which trajectory each stream of a store is in."""

    def __init__(self, store: dr.Buffer, key: Any) -> None:
        self.store, self._key = store, key
        self._latest: dict[Any, Array] | None = None

    @contextmanager
    def following(self, data: TensorDictBase) -> Iterator[Array]:
        """Gives a block that adds `[envs, time]` steps which of them begin a trajectory."""
        keys = _USUAL_KEYS if self._key is None else [self._key]
        key = next((key for key in keys if data.get(key, None) is not None), None)
        if key is None and self._key is not None:
            raise dr.UsageError(f"these steps have no key {self._key!r}, which traj_key names")
        if key is None or not data.numel():
            yield np.zeros(data.shape, bool)
            return
        labels = _labels(data, key)
        latest, self._latest = self._stored(key) if self._latest is None else self._latest, None
        before = [latest.get(env, own[0]) for env, own in enumerate(labels)]
        yield (labels != np.concatenate([np.stack(before)[:, None], labels[:, :-1]], 1)).any(-1)
        self._latest = latest | dict(enumerate(labels[:, -1].copy()))

    def _stored(self, key: Any) -> dict[Any, Array]:
        table, latest = self.store.episodes.table(), {}
        for row in np.flatnonzero(table["ended"] == "open"):
            last = self.store.episodes.get(table["id"][row], fields=[]).ids[-1:]
            step = fields.to_tensordict(self.store.get(last))
            if step.get(key, None) is not None:
                latest[table["stream"][row]] = _labels(step, key)[0]
        return latest


def _labels(data: TensorDictBase, key: Any) -> Array:
    return fields.to_array(key, data.get(key)).reshape(*data.shape, -1)
