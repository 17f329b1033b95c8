"""Episodes and reference results for the connector tests."""

import math

import numpy as np


def walk(obs, reward=1.0):
    """An episode through T + 1 observations, for `add_episode`."""
    first = obs
    while isinstance(first, dict | tuple):
        first = next(iter(first.values())) if isinstance(first, dict) else first[0]
    steps = len(first) - 1
    ending = np.arange(steps) == steps - 1
    return {"obs": obs, "reward": np.full(steps, reward, np.float32), "terminated": ending}


def goal_walk(achieved, desired=99.0):
    """An episode whose observations have achieved these goals, in order."""
    achieved = np.asarray(achieved, np.float32)[:, None]
    return walk({"achieved_goal": achieved, "desired_goal": np.full_like(achieved, desired)}, -1.0)


def nearest(obs, memory):
    """The distance from one observation to a list of them, in Python floats."""
    point = np.ravel(obs).astype(np.float64).tolist()
    known = (np.ravel(each).astype(np.float64).tolist() for each in memory)
    return min((math.dist(point, each) for each in known), default=0.0)


def remembered(episodes, size=100):
    """The memory after some episodes: each one's most distant observation, the first of equals."""
    memory = []
    for episode in episodes:
        memory = [*memory, max(episode, key=lambda obs: nearest(obs, memory))][-size:]
    return memory
