"""Links, eviction and look-up, against plain lists."""

import bisect

import numpy as np
import pytest

from diskreplay.index import records as r
from diskreplay.index.index import Keeping
from tests.index.support import Twins

RULES = {"fifo": r.FIFO, "steps": r.STEP_RESERVOIR, "episodes": r.EPISODE_RESERVOIR}


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("rule", RULES)
def test_random_calls_leave_the_links_flags_and_episodes_of_the_model(rule, seed):
    twins = Twins(Keeping(RULES[rule], 40), seed=seed)
    for _ in range(200):
        twins.act()
        twins.check()
    assert twins.index.layout > 1, "dead records were never dropped"


def test_removing_a_step_links_its_neighbours_across_a_gap():
    twins = Twins()
    twins.offer([0, 1, 0, 1, 0], [r.OPEN] * 4 + [r.TERMINATED])
    twins.remove([2])
    first, last = twins.index.steps.data[[0, 4]]
    assert (first["after"], first["flags"]) == (4, r.LIVE | r.FIRST | r.GAP_AFTER)
    assert (last["before"], last["flags"]) == (0, r.LIVE | r.LAST | r.TERMINAL | r.GAP_BEFORE)


def test_fifo_counts_what_it_evicts_and_keeps_its_table_short():
    twins = Twins(Keeping(r.FIFO, 20))
    assert twins.offer([0] * 500, [r.OPEN] * 500) == list(range(500))
    twins.remove([0, 490, 490, 491])
    counters = twins.index.counters
    assert counters[[r.ADDED, r.EVICTED, r.DELETED]].tolist() == [500, 480, 2]
    assert twins.index.steps.count <= 30


def test_the_step_reservoir_keeps_each_step_equally_often():
    kept = []
    for seed in range(600):
        twins = Twins(Keeping(r.STEP_RESERVOIR, 4), streams=1, seed=seed)
        ids = twins.offer([0] * 12, [r.OPEN] * 12)
        kept.append([step_id in twins.live for step_id in ids])
    assert set(np.sum(kept, axis=1)) == {4}
    np.testing.assert_allclose(np.mean(kept, axis=0), 1 / 3, atol=0.065)


def test_the_episode_reservoir_keeps_whole_episodes_with_the_smallest_keys():
    twins = Twins(Keeping(r.EPISODE_RESERVOIR, 31), streams=1)
    twins.offer([0] * 1800, [r.OPEN, r.OPEN, r.TERMINATED] * 600)
    records = twins.index.episodes.all()
    smallest = records["id"][records["key"].argsort()[:10]]
    assert [step.episode for step in twins.live.values()] == sorted(smallest.repeat(3))


@pytest.mark.parametrize("seed", range(5))
def test_ids_are_found_among_gaps_and_jumps(seed):
    twins = Twins(seed=seed)
    for epoch in range(3):
        twins.index.counters[r.NEXT_ID] += epoch * r.EPOCH
        ids = twins.offer([0] * 40, [r.OPEN] * 40)
        twins.remove(twins.random.choice(ids, 12 * seed).tolist())
    index = twins.index
    listed = index.steps.data["id"][: index.steps.count].tolist()
    wanted = [-1, 2**62, *(each + shift for each in listed for shift in (-2, -1, 0, 1, 2))]
    expected = [listed.index(each) if each in twins.live else -1 for each in wanted]
    assert index.find(np.array(wanted)).tolist() == expected
    assert list(map(index.position_from, wanted)) == [bisect.bisect_left(listed, w) for w in wanted]


def test_an_empty_index_finds_nothing_and_padding_is_described_as_such():
    twins = Twins()
    assert twins.index.find(np.array([[0], [-1]])).tolist() == [[-1], [-1]]
    twins.offer([0, 1], [r.OPEN] * 2)
    steps = twins.index.describe(np.array([[1, -1]]))
    assert (steps.ids.tolist(), steps.episodes.tolist()) == ([[1, -1]], [[1, -1]])
    assert steps.flags.tolist() == [[r.LIVE | r.FIRST, 0]]


def test_each_segment_counts_its_live_steps():
    twins = Twins()
    index, index.segment_shift = twins.index, 4
    twins.offer([0] * 6, [r.OPEN] * 6)
    index.relocate(0, np.arange(5), np.arange(5))
    twins.remove([1, 5])
    index.relocate(2, np.array([1, 3, 4]), np.array([0, 1, 2]))
    assert index.segments.data[: index.segments.count].tolist() == [2, 0, 2]
    assert index.steps.data["row"][index.live_positions()].tolist() == [0, 2, 33, 34]


def test_only_episodes_that_have_ended_and_have_no_step_are_forgotten():
    twins = Twins()
    twins.offer([0, 1, 2], [r.TERMINATED, r.OPEN, r.TERMINATED])
    twins.remove([0, 1])
    assert twins.index.drop_dead_episodes(lazily=False).tolist() == [0]
    assert twins.index.episodes.all()["id"].tolist() == [1, 2]
