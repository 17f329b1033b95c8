import numpy as np
import pytest

import diskreplay as dr

LENGTHS = [9, 23, 5, 31, 12]


def take(number, length):
    """Every value follows from a step's `tick`, which is 100 times its episode plus its place."""
    ticks = 100 * number + np.arange(length + 1)
    return {
        "obs": {"state": np.stack([ticks, -ticks], 1).astype(np.float32), "count": ticks},
        "tick": ticks[:-1],
        "reward": np.full(length, number, np.float32),
        "task": [["pick the bottle", "open the door"][number % 2]] * length,
        "terminated": np.arange(length) == length - 1,
    }


@pytest.fixture
def buffer(path, tiny):
    """Five episodes in several segments, of which the last steps are still in the tail."""
    with dr.open(path, flush_every=None, seed=0) as buffer:
        for number, length in enumerate(LENGTHS):
            buffer.add_episode(take(number, length), metadata={"take": number})
        yield buffer


def everything(source):
    return source.get(source.ids())
