import numpy as np
import pytest

import diskreplay as dr
from diskreplay.connectors import ActionQueue


class Planner:
    """Plans `obs`, `obs + 1` and so on, into the same array each time."""

    def __init__(self, envs, horizon):
        self.out, self.calls = np.zeros((envs, horizon), int), 0

    def __call__(self, obs):
        self.calls += 1
        return np.add(obs[:, None], np.arange(self.out.shape[1]), out=self.out)


def test_the_first_actions_of_a_long_plan_are_played():
    planner = Planner(envs=2, horizon=8)
    queue = ActionQueue(planner, n_action_steps=3)
    played = [queue(np.array([100, 200]) + 10 * t).tolist() for t in range(5)]
    assert played == [[100, 200], [101, 201], [102, 202], [130, 230], [131, 231]]
    assert planner.calls == 2


def test_no_plan_is_carried_into_the_next_episode():
    queue = ActionQueue(Planner(envs=1, horizon=4), 4)
    queue(np.array([10]))
    queue.reset()
    assert queue(np.array([50])).tolist() == [50]


@pytest.mark.parametrize("steps", [1, 2, 5])
def test_environments_that_reset_at_random_each_follow_their_own_list(steps):
    rng, planner = np.random.default_rng(0), Planner(envs=4, horizon=5)
    queue, lists, plans = ActionQueue(planner, steps), [[] for _ in range(4)], 0
    for _ in range(200):
        done, obs = rng.random(4) < 0.1, rng.integers(0, 10**6, 4)
        queue.reset(done)
        lists = [[] if ended else left for ended, left in zip(done, lists, strict=True)]
        plans += not all(lists)
        lists = [left or [*range(x, x + steps)] for x, left in zip(obs, lists, strict=True)]
        actions = queue(obs)
        assert actions.tolist() == [left.pop(0) for left in lists]
        actions[:] = -1
    assert planner.calls == plans


def test_observations_and_plans_may_be_nested():
    def policy(obs):
        plan = obs["x"][:, None] + np.arange(3)
        return {"arm": np.stack([plan, -plan], axis=-1), "grip": (plan % 2 == 1,)}

    queue = ActionQueue(policy, 3)
    queue({"task": "lift", "x": np.array([0, 10])})
    queue.reset([False, True])
    action = queue({"task": "lift", "x": np.array([50, 60])})
    np.testing.assert_equal(action, {"arm": [[1, -1], [60, -60]], "grip": ([True, False],)})


def test_a_restored_queue_goes_on_mid_plan():
    queue, restored = (ActionQueue(Planner(1, 3), 3) for _ in range(2))
    queue(np.array([10]))
    restored.load_state_dict(queue.state_dict())
    assert restored(np.array([99])).tolist() == [11]
    with pytest.raises(dr.UsageError, match="plans"):
        ActionQueue(Planner(1, 3), 2).load_state_dict(queue.state_dict())


@pytest.mark.parametrize("shape", [(2, 2, 7), (2,)])
def test_a_plan_that_is_too_short_is_refused(shape):
    with pytest.raises(dr.UsageError, match="n_action_steps=3"):
        ActionQueue(lambda obs: np.zeros(shape), 3)(np.zeros(2))


def test_misuse_is_refused_and_keeps_the_plans():
    queue = ActionQueue(lambda obs: obs[:, None] + np.arange(3), 3)
    queue(np.array([10, 20]))
    for mask in ([True], [0, 1]):
        with pytest.raises(dr.UsageError, match="mask"):
            queue.reset(mask)
    with pytest.raises(dr.UsageError, match="number of environments"):
        queue(np.array([1, 2, 3]))
    assert queue(np.array([0, 0])).tolist() == [11, 21]
    queue.reset()
    assert queue(np.array([1, 2, 3])).tolist() == [1, 2, 3]
