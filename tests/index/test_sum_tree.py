"""The sum tree against cumulative sums."""

import math

import numpy as np
import pytest

from diskreplay.index import records as r
from diskreplay.index.index import Keeping
from diskreplay.index.sum_tree import SumTree
from tests.index.support import Twins


@pytest.mark.parametrize("shift", [3, 6, 9])
@pytest.mark.parametrize("size", [1, 8, 9, 64, 65, 600, 5000])
def test_each_share_finds_the_step_whose_interval_holds_it(size, shift):
    random = np.random.default_rng(size)
    masses = np.zeros(size + 512)
    tree = SumTree(shift, None, masses.take)
    tree.cover(0, size)
    for keep in (False, True):  # First the pages are summed, and then their leaves changed.
        masses[:size] = random.integers(0, 4, size) ** 2
        masses[0] = 4
        tree.refresh(random.permutation(size))
        tree.settle(None, keep)
        assert (tree.total, tree.least) == (masses.sum(), masses[masses > 0].min())
        owners = np.arange(len(masses)).repeat(masses.astype(int)).tolist()
        for offset in (0.001, 0.999):
            assert tree.find((np.arange(tree.total) + offset) / tree.total).tolist() == owners
        assert tree.find(np.array([1.0, 2.0])).tolist() == owners[-1:] * 2


@pytest.mark.parametrize("rule", [r.FIFO, r.STEP_RESERVOIR, r.EPISODE_RESERVOIR])
def test_the_tree_follows_the_index_and_equals_one_built_afresh(rule):
    kept, rebuilt = Twins(Keeping(rule, 40)), Twins(Keeping(rule, 40))
    for _ in range(200):
        kept.act(), rebuilt.act()
        rebuilt.index.priorities.drop_tree()
        tree, fresh = (twins.index.priorities.tree(0.6, 0.01) for twins in (kept, rebuilt))
        masses = [(step.priority + 0.01) ** 0.6 for step in kept.live.values()]
        np.testing.assert_allclose(tree.leaves(kept.index.live_positions()), masses, rtol=1e-14)
        assert tree.total == fresh.total == pytest.approx(math.fsum(masses), rel=1e-14)
        assert tree.least == fresh.least == pytest.approx(min(masses, default=math.inf))


def test_with_alpha_zero_every_live_step_weighs_one():
    twins = Twins()
    twins.offer([0] * 4, [r.OPEN] * 4, np.array([0, 1e-320, 1e308, 5]))
    twins.remove([3])
    assert twins.index.priorities.tree(0.0, 0.0).leaves(np.arange(4)).tolist() == [1, 1, 1, 0]


def test_a_new_step_without_a_priority_gets_the_highest_before_it():
    twins = Twins()
    twins.offer([0] * 5, [r.OPEN] * 5, np.array([np.nan, 3, np.nan, 2, np.nan]))
    assert twins.index.priorities.read(np.arange(5)).tolist() == [1, 3, 3, 2, 3]
