"""Steps are laid out in runs, however their streams were interleaved."""

from itertools import pairwise

import numpy as np
import pytest

from diskreplay.index import records as r
from diskreplay.index.runs import label_lines, plan_segments
from diskreplay.kernels.runs import successors_among
from diskreplay.storage.labels import Label
from tests.index.support import Twins


def planned(index, positions, *others):
    label = Label(label_lines(index, positions), {"streams": {}})
    return plan_segments(label, successors_among(index.steps, positions), *others)


def some_steps(seed):
    """An index, most of its positions, and which id follows which in an episode among those."""
    twins = Twins(seed=seed)
    for _ in range(40):
        twins.act()
    positions = twins.index.live_positions()
    positions = positions[twins.random.random(len(positions)) < 0.9]
    ids = twins.index.describe(positions).ids.tolist()
    pairs = [pair for stream in twins.streams.values() for pair in pairwise(stream)]
    following = {a.id: b.id for a, b in pairs if a.episode == b.episode and {a.id, b.id} <= {*ids}}
    assert following
    return twins.index, positions, ids, following


@pytest.mark.parametrize("seed", range(5))
def test_a_successor_is_the_very_next_step_of_the_episode(seed):
    index, positions, ids, following = some_steps(seed)
    expected = [ids.index(following[each]) if each in following else -1 for each in ids]
    assert successors_among(index.steps, positions).tolist() == expected


@pytest.mark.parametrize("seed", range(5))
@pytest.mark.parametrize("extra_rows", [False, True])
def test_each_step_gets_one_row_and_its_successor_the_next(seed, extra_rows):
    index, positions, ids, following = some_steps(seed)
    plans = planned(index, positions, np.array(ids) + 1000, 8, extra_rows)
    assert sorted(np.concatenate([plan[0] for plan in plans])) == ids
    for placed, sources, rows, ends in (plan[:4] for plan in plans):
        assert sources.tolist() == (placed + 1000).tolist()
        goes_on = [following.get(a) == b for a, b in pairwise([*placed.tolist(), -1])]
        assert ends.tolist() == [extra_rows and not each for each in goes_on]
        assert [0, *np.cumsum(1 + ends)[:-1]] == rows.tolist() and rows[-1] + ends[-1] < 8
        breaks = [a for a, each in zip(placed[:-1], goes_on, strict=False) if not each]
        assert not following.keys() & breaks


def test_a_run_that_fills_a_segment_goes_on_in_the_next():
    twins = Twins()
    twins.offer([0, 1] * 4, [r.OPEN] * 8)
    plans = planned(twins.index, np.arange(8), np.arange(8), 4, True)
    assert [ids.tolist() for ids, *_ in plans] == [[0, 2, 4], [6, 1], [3, 5, 7]]
