"""Delta chunks that are sampled again are kept in RAM, within `cache`."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import diskreplay as dr


def frames(ids):
    """A noisy strip moves over a blank picture."""
    result = np.zeros((len(ids), 84, 84), np.uint8)
    result[np.arange(len(ids)), ids % 84] = (ids[:, None] * np.arange(84) * 2654435761) >> 9
    return result


def filled(path, **options):
    with dr.open(path, compression="delta", **options) as buffer:
        buffer.extend({"obs": frames(np.arange(4000))})
    return path


def check_draws(buffer, count=30):
    for _ in range(count):
        batch = buffer.sample(256)
        assert np.array_equal(batch["obs"], frames(batch.ids))


@pytest.mark.parametrize(
    ("cache", "least", "most"), [("64MB", 800_000, 1_200_000), ("400kB", 150_000, 210_000)]
)
def test_kept_chunks_give_the_same_frames_within_half_of_the_cache(path, cache, least, most):
    with dr.open(filled(path), "r", cache=cache) as buffer, ThreadPoolExecutor(3) as threads:
        list(threads.map(check_draws, [buffer] * 3))
        assert least < buffer.stats()["cache_bytes"] < most


def test_a_scan_keeps_no_chunk(path):
    with dr.open(filled(path), "r") as buffer:
        for ids in np.array_split(buffer.ids(), 7):
            assert np.array_equal(buffer.get(ids)["obs"], frames(ids))
        assert buffer.stats()["cache_bytes"] < 20_000


def test_the_chunks_of_evicted_steps_give_their_memory_back(path):
    with dr.open(filled(path, capacity=4000)) as buffer:
        check_draws(buffer)
        assert buffer.stats()["cache_bytes"] > 700_000
        buffer.extend({"obs": frames(np.arange(4000, 8000))})
        buffer.flush()
        assert buffer.stats()["cache_bytes"] == 0
        check_draws(buffer, 1)
