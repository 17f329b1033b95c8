"""A rate limit as steps leave, as the store fills, and as the limit itself changes."""

import numpy as np
import pytest

import diskreplay as dr
from tests.support import episode


def until_held(call):
    """How many times a call can be made before it would wait."""
    for count in range(10_000):
        try:
            call()
        except (TimeoutError, dr.NotEnoughData):
            return count
    raise AssertionError("it never waits")


def adds(buffer):
    return until_held(lambda: buffer.add(version=0))


REMOVALS = {
    "expire": lambda buffer: buffer.expire("version", below=1),
    "delete": lambda buffer: buffer.delete(buffer.ids()),
    "clear": lambda buffer: buffer.clear(),
}


@pytest.mark.parametrize("removal", REMOVALS)
@pytest.mark.parametrize("max_uses", [1, None])
@pytest.mark.parametrize("reopens", [False, True])
def test_steps_that_leave_unsampled_give_their_room_back(path, removal, max_uses, reopens):
    limit = dr.RateLimit(1, 0, 32, timeout=0)
    buffer = dr.open(path, max_uses=max_uses, limit=limit)
    assert adds(buffer) == 32
    buffer.delete(buffer.ids()[:10])
    assert adds(buffer) == 10
    REMOVALS[removal](buffer)
    if reopens:
        buffer.close()
        buffer = dr.open(path, limit=limit)
    assert adds(buffer) == 32


def test_so_do_steps_that_left_while_there_was_no_limit(path):
    with dr.open(path) as buffer:
        buffer.extend({"version": np.zeros(100, int)})
        buffer.clear()
    assert adds(dr.open(path, limit=dr.RateLimit(1, 0, 32, timeout=0))) == 32


def test_a_new_ratio_applies_from_now_on_and_the_same_one_goes_on(path):
    with dr.open(path, limit=dr.RateLimit(4, 0, 16, timeout=0)) as buffer:
        for _ in range(200):
            buffer.extend({"version": np.zeros(10, int)})
            buffer.sample(40)
    limit = dr.RateLimit(2, 0, 16, timeout=0)
    with dr.open(path, limit=limit) as buffer:
        assert until_held(lambda: buffer.sample(1)) == 16
    with dr.open(path, limit=limit) as buffer:
        assert until_held(lambda: buffer.sample(1)) == 0
        assert adds(buffer) == 16


@pytest.mark.parametrize(
    ("options", "min_size"),
    [({"capacity": 100, "eviction": dr.Reservoir("episode")}, 100), ({"max_bytes": 2**16}, 10**6)],
)
def test_a_full_store_is_large_enough(path, options, min_size):
    buffer = dr.open(path, limit=dr.RateLimit(1, min_size, 64, timeout=0), seed=0, **options)
    assert until_held(lambda: buffer.add_episode(episode(0, 30))) > 3
    assert len(buffer) < min_size
    assert until_held(lambda: buffer.sample(1)) >= 64
