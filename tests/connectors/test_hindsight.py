import pickle

import numpy as np
import pytest
from scipy.stats import chisquare

import diskreplay as dr
from diskreplay.connectors import CountCuriosity, HindsightGoals
from tests.connectors.data import goal_walk


def goals_of(batch):
    """What each step had achieved before it, and its goal."""
    assert np.array_equal(batch["obs/desired_goal"], batch["next_obs/desired_goal"])
    return batch["obs/achieved_goal"][..., 0], batch["obs/desired_goal"][..., 0]


@pytest.fixture
def buf(path):
    with dr.open(path, seed=0) as buf:
        buf.add_episode(goal_walk([0, 1, 2, 3]))
        yield buf


def test_the_final_goal_is_what_the_last_step_achieved(buf):
    buf.use(HindsightGoals("final"))
    batch = buf.sample(50)
    achieved, goals = goals_of(batch)
    assert (goals == 3).all() and batch["relabeled"].all()
    assert batch["reward"].tolist() == [0 if before == 2 else -1 for before in achieved]


def test_future_goals_are_equally_likely_among_those_still_to_come(buf):
    buf.use(HindsightGoals("future", probability=1))
    batch = buf.sample(3000)
    achieved, goals = goals_of(batch)
    assert [set(goals[achieved == step]) for step in range(3)] == [{1, 2, 3}, {2, 3}, {3}]
    assert chisquare(np.unique(goals[achieved == 0], return_counts=True)[1]).pvalue > 1e-3
    assert np.array_equal(batch["reward"], np.where(goals == achieved + 1, 0, -1))


def test_stored_goals_and_rewards_never_change(buf):
    buf.use(HindsightGoals(probability=1))
    buf.sample(100)
    stored = buf.get(buf.ids())
    assert stored["reward"].tolist() == [-1] * 3
    assert goals_of(stored)[1].tolist() == [99] * 3


def test_only_the_asked_share_is_relabeled(buf):
    buf.use(HindsightGoals(reward_fn=lambda achieved, desired: (10 + desired - achieved)[:, 0]))
    batch = buf.sample(4000)
    (achieved, goals), relabeled = goals_of(batch), batch["relabeled"]
    assert relabeled.mean() == pytest.approx(0.8, abs=0.03)
    assert np.array_equal(goals == 99, ~relabeled)
    assert np.array_equal(batch["reward"], np.where(relabeled, 9 + goals - achieved, -1))


def test_goals_come_from_the_same_episode_among_streams_and_after_eviction(path, tiny):
    with dr.open(path, capacity=50, seed=0) as buf:
        buf.use(HindsightGoals("final"))
        for t in range(25):  # Episodes of 10 steps: the first is partly evicted, the last open.
            now = np.arange(3.0)[:, None] * 1000 + t // 10 * 100 + t % 10
            obs, next_obs = ({"achieved_goal": x, "desired_goal": -now * 0} for x in (now, now + 1))
            buf.add_batch({"obs": obs, "next_obs": next_obs, "truncated": [t % 10 == 9] * 3})
        achieved, goals = goals_of(buf.sample(500))
    start = achieved // 100 * 100
    assert np.array_equal(goals, start + np.where(start % 1000 == 200, 5, 10))


def test_an_n_step_reward_is_summed_again_for_the_new_goal(path):
    achieved = [0, 1, 5, 1, 1, 7]
    with dr.open(path, seed=0) as buf:
        buf.use(HindsightGoals(probability=1))
        buf.add_episode(goal_walk(achieved))
        batch, first = buf.sample(200, n_step=3, gamma=0.5, stack=2), buf.ids()[0]
    goals = goals_of(batch)[1]
    assert (goals[:, 0] == goals[:, 1]).all()
    for t, goal, reward in zip(batch.ids - first, goals[:, 0], batch["reward"], strict=True):
        assert goal in achieved[t + 1 :]
        assert reward == -sum(0.5**k * (x != goal) for k, x in enumerate(achieved[t + 1 : t + 4]))


def test_an_episode_has_one_goal_within_a_sequence(path):
    with dr.open(path, seed=0) as buf:
        buf.use(HindsightGoals(probability=1))
        for start in (0, 100, 200):
            buf.add_episode(goal_walk(start + np.arange(7)))
        batch = buf.sample_sequences(200, 4, pad=True, across_episodes=True)
        whole = buf.sample_episodes(1)[0]
    (achieved, goals), real = goals_of(batch), batch.mask
    assert ((achieved < goals) & (goals <= achieved // 100 * 100 + 6))[real].all()
    same = batch.episode_ids[:, 1:] == batch.episode_ids[:, :-1]
    assert (goals[:, 1:] == goals[:, :-1])[same].all()
    assert np.array_equal(batch["reward"], np.where(real & (goals != achieved + 1), -1, 0))
    assert not goals[~real].any() and np.array_equal(batch["relabeled"], real)
    assert whole["reward"].tolist() == [-1] * 5 + [0]


def test_goals_repeat_after_a_rewind_though_new_ids_differ(buf, path):
    def go_on(buf):
        buf.add_episode(goal_walk(np.arange(10, 40)))
        return [goals_of(buf.sample(20))[1].tolist() for _ in range(3)]

    buf.use(HindsightGoals(seed=5))
    buf.sample(4)
    buf.checkpoint("start")
    first = go_on(buf)
    buf.close()
    with dr.open(path, checkpoint="start") as again:
        again.use(HindsightGoals())
        assert go_on(again) == first


def test_copies_relabel_independently(buf):
    buf.add_episode(goal_walk(np.arange(50)))
    buf.use(HindsightGoals(probability=0.5))
    copies = [pickle.loads(pickle.dumps(buf)) for _ in range(2)]
    first, second = (copy.sample(64)["relabeled"] for copy in copies)
    assert first.any() and (first != second).any()


def test_goals_can_have_other_names_and_be_images(path):
    frames = np.arange(4, dtype=np.uint8)[:, None, None] * np.ones((2, 2), np.uint8)
    with dr.open(path) as buf:
        buf.use(HindsightGoals("final", achieved="view", desired="target", tolerance=2))
        buf.add_episode({"obs": {"view": frames, "target": frames * 0}, "reward": np.zeros(3)})
        episode = buf.sample_episodes(1)[0]
    assert (episode["obs/target"] == 3).all()
    assert episode["reward"].tolist() == [-1, 0, 0]


@pytest.mark.parametrize(
    ("settings", "options", "message"),
    [
        ({"achieved": "position"}, {}, "next_obs/position"),
        ({}, {"offsets": {"reward": [0, 1]}}, "'reward' with offsets"),
        ({"reward_fn": lambda achieved, desired: 0.0}, {}, "reward_fn gave shape"),
        ({"strategy": "episode"}, {}, "strategy"),
        ({"probability": 4}, {}, "probability"),
    ],
)
def test_what_cannot_be_relabeled_is_refused_by_name(buf, settings, options, message):
    with pytest.raises(dr.UsageError, match=message):
        buf.use(HindsightGoals(**settings))
        buf.sample(20, **options)


def test_it_is_refused_on_add(buf):
    buf.use(HindsightGoals(), on="add")
    with pytest.raises(dr.UsageError, match="on='sample'"):
        buf.add_episode(goal_walk([4, 5]))
    assert len(buf) == 3


def test_a_mix_of_chosen_steps_finds_goals_and_observations_beyond_them(path):
    with dr.open(path) as buf:
        buf.add_episode(goal_walk(range(11)) | {"t": np.arange(10)})
        mixed = dr.mix([buf.view(steps="t<3")])
        mixed.use(HindsightGoals("final"))
        mixed.use(CountCuriosity(field="t"))
        assert (mixed.sample(4)["obs/desired_goal"] == 10).all()
        batch = mixed.sample_sequences(4, 5, fields=["obs", "reward"])
    assert (batch["obs/desired_goal"] == 10).all() and (batch["intrinsic_reward"] == 1).all()
