"""Small environments, and a wrapper that logs what really happened inside one."""

from copy import deepcopy

import numpy as np

from tests.support import need

gym = need("gymnasium")
spaces = gym.spaces


class Counting(gym.Env):
    """Episode k shows `start + 100 k + 1`, `+ 2` and so on, in one array that it reuses."""

    observation_space = spaces.Box(0, 1e6, (1,), np.float32)
    action_space = spaces.Discrete(5)

    def __init__(self, start=0, lengths=(2, 3, 1)):
        self.start, self.lengths, self.episode = start, lengths, -1
        self.obs = np.zeros(1, np.float32)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.episode, self.t = self.episode + 1, 0
        self.obs[:] = self.start + 100 * self.episode + 1
        return self.obs, {}

    def step(self, action):
        self.t += 1
        self.obs += 1
        ends, is_odd = self.t == self.lengths[self.episode % len(self.lengths)], self.episode % 2
        final = self.obs.copy() if ends else self.obs
        return final, int(action) + 0.5, bool(ends and is_odd), bool(ends and not is_odd), {}


class Sampling(gym.Env):
    """Shows random members of any space, in episodes of 3 steps."""

    def __init__(self, observation_space, action_space):
        self.observation_space, self.action_space = deepcopy((observation_space, action_space))
        self.observation_space.seed(0)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        if seed is not None:
            self.observation_space.seed(seed)
        self.t = 0
        return self.observation_space.sample(), {}

    def step(self, action):
        self.t += 1
        return self.observation_space.sample(), 1.0, self.t == 3, False, {}


class Logged(gym.Wrapper):
    """`episodes` has a list of (obs, action, reward, next_obs, terminated, truncated) for each."""

    def __init__(self, env):
        super().__init__(env)
        self.log = []

    @property
    def episodes(self):
        return [steps for steps in self.log if steps]

    def reset(self, **options):
        obs, info = self.env.reset(**options)
        self.obs = deepcopy(obs)
        self.log.append([])
        return obs, info

    def step(self, action):
        obs, reward, terminated, truncated, _ = result = self.env.step(action)
        self.log[-1].append(deepcopy((self.obs, action, reward, obs, terminated, truncated)))
        self.obs = deepcopy(obs)
        return result


FIELDS = "obs", "action", "reward", "next_obs", "terminated", "truncated"


def assert_stored(buffer, stream, logged):
    """The stream's episodes are exactly those logged."""
    table = buffer.episodes.table()
    stored = [buffer.episodes[i] for i in table["id"][table["stream"] == stream]]
    assert [episode.size for episode in stored] == list(map(len, logged))
    for episode, steps in zip(stored, logged, strict=True):
        for t, step in enumerate(steps):
            for name, value in zip(FIELDS, step, strict=True):
                assert_value(episode, name, t, value)
        *_, terminated, truncated = steps[-1]
        assert episode.ended == (
            "terminated" if terminated else "truncated" if truncated else "cut"
        )


def assert_value(episode, name, t, value):
    if isinstance(value, spaces.GraphInstance):
        value = {key: [] if part is None else part for key, part in value._asdict().items()}
    if name in episode.lengths:
        stored = episode[name][t][: episode.lengths[name][t]]
        assert stored.tolist() == np.asarray(value).tolist()
    elif isinstance(value, dict | tuple):
        for key, part in value.items() if isinstance(value, dict) else enumerate(value):
            assert_value(episode, f"{name}/{key}", t, part)
    else:
        np.testing.assert_array_equal(episode[name][t], value)
