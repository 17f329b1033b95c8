"""Steps whose every value follows from their `action`, so that any read can be checked."""

import numpy as np

from tests.support import episode


def check(batch):
    assert np.array_equal(batch["obs"], np.stack([batch["action"], -batch["action"]], axis=-1))
    assert np.array_equal(batch["next_obs"], batch["obs"] + [1, -1])
    assert np.array_equal(batch["reward"], batch["action"])
    return batch


def actions(buffer):
    """The action of every step, oldest first, after checking all the other fields."""
    return check(buffer.get(buffer.ids()))["action"].tolist() if len(buffer) else []


def fill(bucket, count=40, start=0, **options):
    """Write a closed store, and leave the bucket's own cache folder cold."""
    with bucket.open_elsewhere(**options) as buffer:
        buffer.extend(episode(start, count))


def noise(count, size, seed=0):
    return np.random.default_rng(seed).integers(0, 256, (count, size), np.uint8)
