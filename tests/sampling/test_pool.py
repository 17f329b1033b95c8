"""`Epochs(pool=)` on a disk. What it downloads from a bucket is tested with the back ends."""

import pickle
from itertools import pairwise

import numpy as np
import pytest
from scipy import stats

import diskreplay as dr
from tests.backends.steps import check
from tests.support import episode

POOLED = dr.Epochs(pool="20kB")  # About 500 of these steps.


def fill(buffer, count, start=0, streams=1):
    for first in range(start, start + count, 50):
        buffer.extend(episode(first, 50), stream=first // 50 % streams)
    return buffer


def drawn(source, count, size=50, **options):
    batches = [source.sample(min(size, count - at), **options) for at in range(0, count, size)]
    return np.concatenate([batch["action"] for batch in batches]).tolist()


@pytest.mark.parametrize("pool", [1, 300, "20kB", "100kB", "1GB"])
@pytest.mark.parametrize("size", [7, 1000])
def test_each_pass_visits_each_step_once_in_a_new_order(path, pool, size):
    with fill(dr.open(path, sampler=dr.Epochs(pool=pool), seed=0), 1500) as buffer:
        order = drawn(buffer, 4500, size)
    passes = order[:1500], order[1500:3000], order[3000:]
    assert all(sorted(each) == list(range(1500)) for each in passes)
    assert len(set(map(tuple, passes))) == 3


def test_the_steps_in_use_fit_the_pool_and_every_batch_mixes_blocks(path):
    with fill(dr.open(path, sampler=POOLED, seed=0), 10_000) as buffer:
        order = np.array(drawn(buffer, 10_000))
    # A run of 10 steps is in use from its first turn to its last.
    turns = order.argsort().reshape(-1, 10)
    within = np.ptp(turns, axis=1) < 1000  # Others straddle two blocks.
    starts, stops = turns.min(axis=1)[within], turns.max(axis=1)[within]
    in_use = [10 * np.sum((starts <= now) & (now <= stops)) for now in range(0, 10_000, 100)]
    assert within.mean() > 0.8 and 250 < max(in_use) <= 20_000 / 38
    assert min(len(set(batch // 70)) for batch in order.reshape(-1, 50)) >= 5
    assert abs(stats.spearmanr(order, range(10_000)).statistic) < 0.3


def test_a_pool_that_holds_the_store_is_a_full_shuffle(path):
    with fill(dr.open(path, sampler=dr.Epochs(pool="4kB"), seed=0), 50) as buffer:
        places = np.array(drawn(buffer, 50 * 400)).reshape(-1, 50).argsort(axis=1)
    for step in 0, 25, 49:
        assert stats.chisquare(np.bincount(places[:, step] // 5)).pvalue > 1e-4


def test_each_step_with_a_whole_window_comes_once(path):
    with fill(dr.open(path, sampler=POOLED, seed=0), 2000, streams=3) as buffer:
        buffer.delete(buffer.ids()[np.arange(2000) % 50 == 20])
        kept = [step for step in range(2000) if not 19 <= step % 50 <= 22]
        batch = buffer.sample(len(kept), stack=3, offsets={"action": [0, 1]})
        assert sorted(batch["action"][:, 0]) == kept
        assert np.array_equal(batch["obs"][:, -1, 0], batch["action"][:, 0])
        starts = [step for step in range(2000) if 20 < step % 50 <= 25]
        sequences = check(buffer.view().sample_sequences(len(starts), 25))
        assert sorted(sequences["action"][:, 0]) == starts


def test_evicted_steps_are_skipped_and_new_ones_join_the_next_pass(path):
    with fill(dr.open(path, sampler=POOLED, capacity=2000, seed=0), 2000) as buffer:
        first = drawn(buffer, 700)
        fill(buffer, 500, 2000)
        rest = sorted(set(range(500, 2000)) - set(first))
        assert sorted(drawn(buffer, len(rest))) == rest
        assert sorted(drawn(buffer, 2000)) == list(range(500, 2500))


def test_a_batch_without_replacement_has_no_repeat_where_passes_meet(path):
    with fill(dr.open(path, sampler=dr.Epochs(pool=2000), seed=0), 100) as buffer:
        batches = [buffer.sample(70, replace=False)["action"] for _ in range(20)]
    assert all(len(set(batch)) == 70 for batch in batches)
    assert np.ptp(np.bincount(np.concatenate(batches))) <= 2


def test_neither_reopening_nor_rewinding_nor_where_rows_lie_changes_a_draw(tmp_path, monkeypatch):
    with fill(dr.open(tmp_path / "unbroken", sampler=POOLED, seed=3), 1000) as buffer:
        expected = drawn(buffer, 600) + drawn(fill(buffer, 500, 1000), 2500)
    monkeypatch.setattr("diskreplay.storage.array.MAX_SEGMENT_ROWS", 128)
    with fill(dr.open(tmp_path / "broken", sampler=POOLED, seed=3), 1000) as buffer:
        found = drawn(buffer, 300)
    with dr.open(tmp_path / "broken") as buffer:
        found += drawn(buffer, 300)
        buffer.checkpoint("mid-pass")
        drawn(fill(buffer, 100, 5000), 700)
    with dr.open(tmp_path / "broken", checkpoint="mid-pass") as buffer:
        assert buffer.sampler == dr.Epochs(pool=20_000)
        found += drawn(fill(buffer, 500, 1000), 1000)
        assert buffer.ids()[-1] > 2**32
        buffer.compact()
        with pytest.raises(KeyError):
            buffer.get([10**6])
        assert found + drawn(buffer, 1500) == expected


def test_another_pool_starts_a_new_pass(path):
    fill(dr.open(path), 1000).close()
    samplers = dr.Epochs(), POOLED, dr.Epochs(pool="5kB"), dr.Epochs()
    for before, after in pairwise(samplers):
        with dr.open(path, sampler=before) as buffer:
            drawn(buffer, 300)
        with dr.open(path, sampler=after) as buffer:
            assert sorted(drawn(buffer, 1000)) == list(range(1000))


def test_views_sets_and_copies_make_passes_of_their_own(tmp_path):
    for number in range(3):
        fill(dr.open(tmp_path / f"run-{number}"), 1000, 1000 * number).close()
    buffer = dr.open(tmp_path / "run-0", "r", sampler=POOLED)
    odd = buffer.view(episodes=[each.id for each in buffer.episodes][1::2])
    drawn(odd, 100)
    assert sorted(drawn(pickle.loads(pickle.dumps(odd)), 500)) == [
        step for step in range(1000) if step // 50 % 2
    ]
    assert sorted(drawn(buffer.view(last=700), 700)) == list(range(300, 1000))
    many = dr.open_many(str(tmp_path / "run-*"), sampler=POOLED)
    assert sorted(drawn(many, 3000)) == list(range(3000))


def test_the_scattered_steps_of_a_reservoir_fill_a_pool_too(path):
    with dr.open(path, sampler=POOLED, capacity=400, eviction=dr.Reservoir(), seed=0) as buffer:
        buffer.extend(episode(0, 20_000))
        order = drawn(buffer, 400)
        assert sorted(order) == buffer.get(buffer.ids())["action"].tolist()
    assert len({step // 2000 for step in order[:50]}) >= 9


@pytest.mark.parametrize("pool", [0, -1, "much", float("nan"), True])
def test_a_pool_is_a_size(pool):
    with pytest.raises(dr.UsageError, match="pool"):
        dr.Epochs(pool=pool)
