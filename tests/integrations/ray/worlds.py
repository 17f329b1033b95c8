"""An environment and policies for collectors to import."""

import os
import signal
import time

import gymnasium
import numpy as np

ENV = "tests.integrations.ray.worlds:Counter-v0"


class Counter(gymnasium.Env):
    """An observation is its process's id and how many steps it has taken, so none ever repeats."""

    observation_space = gymnasium.spaces.Box(0, 2**40, (2,), np.int64)
    action_space = gymnasium.spaces.Discrete(2)
    count = 0

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return np.array([os.getpid(), self.count]), {}

    def step(self, action):
        self.count += 1
        return np.array([os.getpid(), self.count]), 1.0, self.count % 50 == 0, False, {}


def held(obs):
    """Slow until the file that RELEASE names exists, so that a test can act in the meantime."""
    if not os.path.exists(os.environ["RELEASE"]):
        time.sleep(0.005 if obs[1] < 400 else 0.2)
    return 0


def raising(obs):
    if obs[1] == 70:
        raise RuntimeError("the policy broke")
    return 0


def crashing(obs):
    os.kill(os.getpid(), signal.SIGKILL)


gymnasium.register("Counter-v0", Counter)
