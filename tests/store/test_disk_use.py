"""Space comes back without being asked for."""

import numpy as np
import pytest

import diskreplay as dr
from tests.support import disk_use

MIB = 2**20
CAPACITY = 12_000
WAYS = {
    "fifo": {"capacity": CAPACITY},
    "step reservoir": {"capacity": CAPACITY, "eviction": dr.Reservoir()},
    "episode reservoir": {"capacity": CAPACITY, "eviction": dr.Reservoir("episode")},
    "max uses": {"max_uses": 1},
    "expire": {},
    "delete": {},
}


@pytest.mark.slow
@pytest.mark.parametrize("way", WAYS)
def test_steady_eviction_stays_within_two_and_a_half_times_the_compacted_size(way, path):
    chance, sizes = np.random.default_rng(0), []
    steps = {"x": chance.integers(0, 256, (1000, 1024), np.uint8)}
    steps["terminated"] = np.arange(1000) % 50 == 49
    with dr.open(path, cache="4MB", flush_every=None, seed=0, **WAYS[way]) as buffer:
        for turn in range(72):
            buffer.extend(steps | {"expires": turn + chance.integers(0, 24, 1000)})
            excess = max(len(buffer) - CAPACITY, 0)
            if way == "expire":
                buffer.expire("expires", below=turn)
            elif way == "delete":
                buffer.delete(chance.choice(buffer.ids(), excess, replace=False))
            elif excess:
                buffer.sample(excess, replace=False, fields=["expires"])
            buffer.flush()
            sizes.append(disk_use(path))
        buffer.compact()
        compacted = disk_use(path)
        assert len(buffer) * 1024 < compacted < len(buffer) * 1100 + 2 * MIB
    assert max(sizes) < 2.5 * compacted


def test_priority_updates_alone_do_not_grow_a_store_without_bound(path):
    chance, sizes = np.random.default_rng(0), []
    with dr.open(path, sampler=dr.Prioritized(), flush_every=None) as buffer:
        buffer.extend({"x": chance.random((20_000, 16))})
        buffer.compact()
        compacted = disk_use(path)
        for _ in range(100):
            buffer.update_priorities(buffer.ids(), chance.random(20_000))
            buffer.flush()
            sizes.append(disk_use(path))
    assert max(sizes) < 2.5 * compacted


def test_compacting_does_not_grow_a_store_of_small_steps(path):
    with dr.open(path) as buffer:
        buffer.extend({"x": np.random.default_rng(0).random((5000, 4), np.float32)})
        buffer.delete(range(100, 120))
    before = disk_use(path)
    with dr.open(path) as buffer:
        buffer.compact()
    assert disk_use(path) <= before
