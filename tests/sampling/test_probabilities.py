"""Samplers and reservoirs against their exact probabilities.

Each test is also shown to reject a slightly biased variant, so that passing means something.
"""

import itertools
import math

import numpy as np
import pytest
from scipy import stats

import diskreplay as dr
from diskreplay.index.sum_tree import SumTree
from diskreplay.view import store_of
from tests.support import episode


def fits(counts, weights):
    expected = np.asarray(weights, float) / np.sum(weights) * np.sum(counts)
    return stats.chisquare(counts, expected).pvalue > 1e-3


def tally(ids, among):
    assert np.isin(ids, among).all()
    return np.bincount(np.searchsorted(among, np.ravel(ids)), minlength=len(among))


def test_uniform_draws_are_even_over_eligible_steps_in_segments_and_tail(path, tiny):
    with dr.open(path, capacity=100, seed=0) as buf:
        buf.extend(episode(0, 130))
        buf.delete([50, 90])
        eligible = np.setdiff1d(np.arange(31, 130), [50, 51, 90, 91])
        counts = tally(buf.sample(200_000, stack=2, fields="action").ids, eligible)
        leaning = np.concatenate(
            [buf.sample(198_000, stack=2).ids, buf.view(last=10).sample(2000).ids]
        )
    assert fits(counts, np.ones(len(eligible)))
    assert not fits(tally(leaning, eligible), np.ones(len(eligible)))


@pytest.mark.parametrize("length", [1, 60])
def test_prioritized_draws_follow_the_formula_even_when_few_steps_are_eligible(tmp_path, length):
    priorities = np.random.default_rng(0).uniform(0, 5, 70)

    def counts(alpha):
        sampler = dr.Prioritized(alpha=alpha, eps=0.1)
        with dr.open(tmp_path / str(alpha), sampler=sampler, seed=0) as buf:
            buf.extend(episode(0, 70), priority=priorities)
            for start in range(100, 400, 30 if length > 1 else 1000):
                buf.extend(episode(start, 20), priority=50 if length > 1 else 0)
            firsts = buf.sample_sequences(60_000, length, fields=[]).ids[:, 0]
        return np.bincount(firsts, minlength=70)[: 71 - length]

    masses = (priorities[: 71 - length] + 0.1) ** 0.6
    assert fits(counts(0.6), masses)
    assert not fits(counts(0.68), masses)


def test_draws_without_replacement_follow_successive_sampling(path):
    masses = np.array([1.0, 2.0, 3.0, 30.0])
    pairs = list(itertools.permutations(range(4), 2))
    with dr.open(path, sampler=dr.Prioritized(alpha=1, eps=0), seed=0) as buf:
        buf.extend({"x": np.arange(4)}, priority=masses)
        drawn = [pairs.index(tuple(buf.sample(2, replace=False).ids)) for _ in range(6000)]
    counts = np.bincount(drawn, minlength=len(pairs))
    assert fits(counts, [masses[a] * masses[b] / (masses.sum() - masses[a]) for a, b in pairs])
    assert not fits(counts, [masses[a] * masses[b] for a, b in pairs])


def test_groups_and_episodes_are_equally_likely_whatever_their_size(path):
    sizes = [1, 2, 3, 10]
    with dr.open(path, sampler=dr.Prioritized(), seed=0) as buf:
        for group, size in enumerate(sizes):
            buf.add_episode({"group": np.full(size, group)})
        groups = buf.sample_groups(4000, "group", replace=True)["group"][:, 0]
        episodes = [each.id for each in buf.sample_episodes(2000)]
    for drawn in (groups, episodes):
        assert fits(np.bincount(drawn), np.ones(4))
        assert not fits(np.bincount(drawn), sizes)


def survivors(buf, trials, offer):
    """How often each offered item was kept. Clearing a reservoir starts it afresh."""
    kept = []
    for _ in range(trials):
        offer(buf)
        kept.append(np.unique(buf.get(buf.ids())["item"]))
        buf.clear()
    return kept


@pytest.mark.slow
@pytest.mark.parametrize("sizes", [[30], [1, 7, 2, 20]])
def test_the_step_reservoir_keeps_each_step_equally_whatever_the_batches(path, sizes):
    def offer(buf):
        for items in np.split(np.arange(30), np.cumsum(sizes)[:-1]):
            buf.extend({"item": items})

    with dr.open(path, capacity=6, eviction=dr.Reservoir(), seed=0) as buf:
        kept = survivors(buf, 1500, offer)
    assert {len(each) for each in kept} == {6}
    assert fits(np.bincount(np.concatenate(kept)), np.ones(30))

    random, biased = np.random.default_rng(0), []
    for _ in range(1500):  # The classic slip: drawing from one too few.
        slots = list(range(6))
        for item in range(6, 30):
            if (slot := random.integers(item - 1)) < 6:
                slots[slot] = item
        biased += slots
    assert not fits(np.bincount(biased), np.ones(30))


@pytest.mark.slow
def test_the_episode_reservoir_keeps_whole_episodes_whatever_their_age(path):
    def offer(buf):
        for start in range(0, 12, 2):
            for t in range(3):  # Two environments, interleaved.
                buf.add_batch({"item": [start, start + 1], "terminated": [t == 2] * 2})
                assert len(buf) <= 10
        assert {each.size for each in buf.episodes} == {3}

    with dr.open(path, capacity=10, eviction=dr.Reservoir("episode"), seed=0) as buf:
        assert fits(np.bincount(np.concatenate(survivors(buf, 500, offer))), np.ones(12))
    leaning = np.random.default_rng(0).random((500, 12)) + np.linspace(0.15, 0, 12)
    assert not fits(np.bincount(leaning.argsort()[:, :3].ravel()), np.ones(12))  # Newer keys win.


def test_a_reservoir_of_many_episodes_stays_full_and_even_in_age(path):
    with dr.open(path, capacity=6000, eviction=dr.Reservoir("episode"), seed=0) as buf:
        for start in range(0, 120_000, 10_000):
            steps = np.arange(start, start + 10_000)
            buf.extend({"step": steps, "terminated": steps % 2})
            buf.flush()
        kept = buf.get(buf.ids())["step"]
    assert len(kept) == 6000
    assert fits(np.bincount(kept[::2] // 10_000), np.ones(12))


def test_epochs_visit_each_step_once_a_pass_and_new_steps_wait(path, tiny):
    with dr.open(path, sampler=dr.Epochs(), seed=0) as buf:
        buf.extend({"x": np.arange(50)})
        drawn = [buf.sample(20)["x"]]
        buf.extend({"x": np.arange(50, 60)})
    with dr.open(path) as buf:
        drawn = np.concatenate(drawn + [buf.sample(15)["x"] for _ in range(10)])
    first, second, third = np.split(drawn, [50, 110])
    assert sorted(first) == list(range(50)) != first.tolist()
    assert sorted(second) == sorted(third) == list(range(60))
    assert second.tolist() != third.tolist()


def test_epochs_without_replacement_postpone_a_repeat_and_skip_nothing(path):
    with dr.open(path, sampler=dr.Epochs(), seed=0) as buf:
        buf.extend({"x": np.arange(10)})
        batches = [buf.sample(7, replace=False)["x"] for _ in range(100)]
    assert {len(set(batch)) for batch in batches} == {7}
    assert np.ptp(np.bincount(np.concatenate(batches))) <= 2


def test_priorities_survive_reopening(path):
    with dr.open(path, sampler=dr.Prioritized(alpha=1, beta=1, eps=0), seed=0) as buf:
        buf.update_priorities(buf.extend({"x": np.arange(4)}), [1, 2, 3, 4])
    with dr.open(path) as buf:
        batch = buf.sample(40_000)
        assert fits(np.bincount(batch["x"]), [0.1, 0.2, 0.3, 0.4])
        np.testing.assert_allclose(batch.weights, 1 / (batch["x"] + 1), rtol=1e-6)
        assert buf.priorities([buf.add(x=4)]).tolist() == [4]


def test_beta_rises_to_one_and_weights_can_be_relative_to_the_batch(path):
    sampler = dr.Prioritized(alpha=1, beta=0.5, eps=0, beta_steps=2, normalize="batch")
    with dr.open(path, sampler=sampler, seed=0) as buf:
        buf.extend({"x": [0, 1, 2]}, priority=[1e-12, 1, 16])
        assert [buf.sample(500).weights.min() for _ in range(4)] == [1 / 4, 1 / 8, 1 / 16, 1 / 16]
        assert buf.sample(500, beta=0).weights.min() == 1


def tree_of(buf):
    """Forcing a draw, and reading the root, are not part of the public interface."""
    with store_of(buf).reading() as state:
        tree = state.index.priorities.tree(buf.sampler.alpha, buf.sampler.eps)
    assert isinstance(tree, SumTree)
    return tree


def test_a_draw_at_either_end_of_the_mass_finds_a_live_positive_step(path):
    priorities = np.random.default_rng(0).uniform(0.1, 1, 100) * (np.arange(100) % 99 % 3 > 0)
    with dr.open(path, capacity=500, sampler=dr.Prioritized(eps=0)) as buf:
        buf.extend({"x": np.arange(100)}, priority=priorities)
        found = tree_of(buf).find(np.array([0, np.nextafter(1, 0), 1, 2]))
    assert found.tolist() == [1, 98, 98, 98]


def test_the_sum_of_priorities_does_not_drift(path):
    random = np.random.default_rng(0)
    with dr.open(path, sampler=dr.Prioritized(alpha=1, eps=0), seed=0) as buf:
        ids, expected = buf.extend({"x": np.arange(1000)}), dict.fromkeys(range(1000), 1.0)
        buf.sample(1)
        for _ in range(400):
            chosen, values = random.choice(ids, 250), 10 ** random.uniform(-6, 6, 250)
            buf.update_priorities(chosen, values)
            expected.update(zip(chosen.tolist(), values.tolist(), strict=True))
        assert buf.priorities(ids).tolist() == list(expected.values())
        assert tree_of(buf).total == pytest.approx(math.fsum(expected.values()), rel=1e-12)


def test_updating_evicted_ids_changes_no_new_step(path):
    with dr.open(path, capacity=4, sampler=dr.Prioritized()) as buf:
        buf.extend({"x": np.arange(4)})
        old = buf.sample(4).ids
        new = buf.extend({"x": np.arange(4)})
        assert buf.update_priorities(old, np.full(4, 9.0)) == 0
        assert buf.priorities([*new, buf.add(x=0)][1:]).tolist() == [1] * 4


def test_one_priority_spreads_over_a_sequence(path):
    with dr.open(path) as buf:
        buf.extend({"x": np.arange(4)})
        assert buf.update_priorities([[0, 1], [3, -1]], [5, 7]) == 3
        assert buf.priorities(buf.ids()).tolist() == [5, 5, 1, 7]
        with pytest.raises(dr.UsageError, match="do not fit"):
            buf.update_priorities([0, 1, 2], [1, 2])


@pytest.mark.parametrize("bad", [np.nan, np.inf, -1])
def test_a_bad_priority_is_refused_by_id_and_all_zeros_do_not_hang(path, bad):
    with dr.open(path, sampler=dr.Prioritized(eps=0)) as buf:
        ids = buf.extend({"x": np.arange(3)})
        with pytest.raises(dr.UsageError, match=f"of id 2 is {float(bad)}"):
            buf.update_priorities(ids, [5, 5, bad])
        assert buf.priorities(ids).tolist() == [1, 1, 1]
        buf.update_priorities(ids, [0, 0, 0])
        with pytest.raises(dr.NotEnoughData, match="priority 0"):
            buf.sample(1)


def test_max_uses_delivers_each_step_exactly_that_often(path):
    with dr.open(path, max_uses=3, seed=0) as buf:
        buf.extend({"x": np.arange(20)})
        drawn = np.concatenate([buf.sample(10)["x"] for _ in range(6)])
        assert np.bincount(drawn).tolist() == [3] * 20
        wanted = {"steps": 0, "evicted": 20, "sampled": 60, "uses_at_eviction": 3}
        assert wanted.items() <= buf.stats().items()


@pytest.mark.parametrize("as_set", [False, True])
def test_a_refused_draw_does_not_shorten_the_next_pass(path, as_set):
    with dr.open(path, sampler=dr.Epochs(), seed=0) as buf:
        buf.extend({"x": np.arange(3)})
        buf.flush()
        source = dr.open_many([path], refresh_every=0) if as_set else buf
        with pytest.raises(dr.NotEnoughData):
            source.sample_sequences(2, 5)
        buf.extend({"x": np.arange(3, 12)})
        buf.flush()
        assert sorted(source.sample(12)["x"]) == list(range(12))
