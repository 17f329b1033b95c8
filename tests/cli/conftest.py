import numpy as np
import pytest

import diskreplay as dr
from tests.cli.runner import run
from tests.support import episode

__all__ = ["run"]


@pytest.fixture
def store(path):
    """Episode k of 13 has k + 1 steps, counting from 100 k. Priorities are the counts, plus 1."""
    with dr.open(path, sampler=dr.Prioritized(), seed=0) as buffer:
        for k in range(13):
            steps = episode(100 * k, k + 1, ("terminated", "truncated", "cut")[k % 3])
            buffer.add_episode(
                steps, stream=("left", 1)[k % 2], metadata={"k": k, "odd": k % 2 > 0}
            )
        counts = buffer.get(buffer.ids())["action"]
        buffer.update_priorities(buffer.ids(), counts + np.float64(1))
    return path
