"""Stable-Baselines3's own buffer and ours, fed the same transitions."""

import gymnasium as gym
import numpy as np
from stable_baselines3.common import buffers
from stable_baselines3.common.vec_env import DummyVecEnv

from diskreplay.integrations.sb3 import DiskReplayBuffer


class Noise(gym.Env):
    """Random observations and rewards, in short episodes that end in both ways."""

    def __init__(self, observation_space, action_space=None):
        self.observation_space = observation_space
        self.action_space = action_space or gym.spaces.Box(-1, 1, (2,))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.observation_space.seed(int(self.np_random.integers(2**31)))
        return self.observe(), {}

    def step(self, action):
        luck = self.np_random.random()
        return self.observe(), 10 * self.np_random.normal(), luck < 0.08, luck > 0.92, {}

    def observe(self):
        return self.observation_space.sample()


def vector(make, count=1):
    env = DummyVecEnv([make] * count)
    env.seed(0)
    return env


class Twins:
    def __init__(self, env, path, size=10_000, *, ours=None, **options):
        stock = buffers.NStepReplayBuffer if "n_steps" in options else buffers.ReplayBuffer
        if isinstance(env.observation_space, gym.spaces.Dict):
            stock = buffers.DictReplayBuffer
        arguments = size, env.observation_space, env.action_space, "cpu", env.num_envs
        self.env, self.obs = env, env.reset()
        self.stock = stock(*arguments, **options)
        self.ours = DiskReplayBuffer(*arguments, path=path, seed=0, **options, **(ours or {}))
        env.action_space.seed(0)

    def play(self, steps):
        for _ in range(steps):
            action = np.stack([self.env.action_space.sample() for _ in range(self.env.num_envs)])
            before = copied(self.obs)
            self.obs, reward, done, infos = self.env.step(action)
            after = copied(self.obs)
            for i in np.flatnonzero(done):
                final = infos[i]["terminal_observation"]
                for key, part in parts(after).items():
                    part[i] = parts(final)[key]
            self.add(before, after, action, reward, done, infos)
        return self

    def add(self, *transition):
        self.stock.add(*transition)
        self.ours.add(*transition)

    def check(self, env=None, may_miss=0):
        """Each returns the very transitions that the other does."""
        count = 20 * self.stock.size() * self.stock.n_envs
        np.random.seed(0)
        expected, got = self.stock.sample(count, env), self.ours.sample(count, env)
        assert type(got) is type(expected)
        assert outline(got) == outline(expected)
        assert rows(got) <= rows(expected)
        assert len(rows(expected) - rows(got)) <= may_miss
        for name in ("pos", "full", "buffer_size"):
            assert getattr(self.ours, name) == getattr(self.stock, name)
        assert self.ours.size() == self.stock.size()


def parts(value):
    return value if isinstance(value, dict) else {"": value}


def copied(obs):
    return {k: v.copy() for k, v in obs.items()} if isinstance(obs, dict) else obs.copy()


def columns(samples):
    return {
        f"{name}/{key}": part.numpy()
        for name, value in samples._asdict().items()
        if value is not None
        for key, part in sorted(parts(value).items())
    }


def outline(samples):
    return {name: (column.dtype, column.shape) for name, column in columns(samples).items()}


def rows(samples):
    """The distinct transitions, as bytes."""
    flat = [column.reshape(len(column), -1) for column in columns(samples).values()]
    return {b"".join(column[i].tobytes() for column in flat) for i in range(len(flat[0]))}
