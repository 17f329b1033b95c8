import numpy as np

from diskreplay.storage.cache import HotCache


def read(cache, *numbers):
    """One read of some chunks of 10 kB. Returns those that were there."""
    cache.begin_read(numbers)
    found = []
    for number in numbers:
        if (chunk := cache.get((number, 1, "x"))) is None:
            cache.put((number, 1, "x"), np.full(1250, number))
        else:
            found.append(int(chunk[0]))
    return found


def test_it_stays_within_its_budget_and_returns_what_was_put():
    cache, hits = HotCache(105_000), 0
    for number in np.random.default_rng(0).integers(0, 30, 500).tolist():
        found = read(cache, number)
        assert found in ([], [number]) and cache.size <= 105_000
        hits += len(found)
    assert (cache.hits, cache.misses) == (hits, 500 - hits) and hits > 100


def test_a_scan_displaces_neither_reused_nor_recent_chunks():
    cache = HotCache(105_000)
    read(cache, 0, 1), read(cache, 0, 1), read(cache, 1000, 1001)
    for number in range(2, 100):
        read(cache, number, number + 1)  # Neighbouring reads share a chunk.
    assert read(cache, 0, 1, 50, 1000, 1001) == [0, 1, 1000, 1001]


def test_a_chunk_of_over_half_the_budget_is_not_kept():
    cache = HotCache(20_000)
    assert read(cache, 0) == read(cache, 0) == [] and cache.size == 0
