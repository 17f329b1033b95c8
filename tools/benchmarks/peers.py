"""Other libraries' buffers, set up for the same steps. In each, the reward is the step's number,
which is how a batch from any of them is checked against the recording."""

from pathlib import Path
from typing import Any

import cpprb
import numpy as np
import torch
from gymnasium import spaces
from stable_baselines3.common.buffers import ReplayBuffer
from tensordict import TensorDict
from torchrl import data as torchrl

from tools.benchmarks.recordings import Steps

BATCH = 256
PACKAGES = "stable-baselines3", "cpprb", "torchrl", "torch"


def numbered(steps: Steps) -> Steps:
    return steps | {"reward": np.arange(len(steps["reward"]), dtype=np.float32)}


def sb3_buffer(example: Steps, capacity: int) -> ReplayBuffer:
    obs, action = example["obs"], example["action"]
    limits = (0, 255) if obs.dtype == np.uint8 else (-np.inf, np.inf)
    observations = spaces.Box(*limits, obs.shape[1:], obs.dtype)
    actions = spaces.Box(-1, 1, action.shape[1:]) if action.ndim > 1 else spaces.Discrete(18)
    return ReplayBuffer(capacity, observations, actions, device="cpu")


def sb3_extend(buffer: ReplayBuffer, steps: Steps) -> None:
    """It has no call that adds many steps."""
    rows = slice(buffer.pos, buffer.pos + len(steps["obs"]))
    buffer.observations[rows, 0] = steps["obs"]
    buffer.next_observations[rows, 0] = steps["next_obs"]
    buffer.actions[rows, 0] = steps["action"].reshape(len(steps["obs"]), -1)
    buffer.rewards[rows, 0], buffer.dones[rows, 0] = steps["reward"], steps["terminated"]
    buffer.pos = rows.stop


def cpprb_buffer(example: Steps, capacity: int, prioritized: bool = False, **options: Any) -> Any:
    fields = {
        name: {"shape": values.shape[1:] or 1, "dtype": values.dtype}
        for name, values in example.items()
        if not (name == "next_obs" and "next_of" in options)
    }
    kind = cpprb.PrioritizedReplayBuffer if prioritized else cpprb.ReplayBuffer
    return kind(capacity, fields, **options)


def torchrl_buffer(folder: Path, capacity: int, **options: Any) -> Any:
    storage = torchrl.LazyMemmapStorage(capacity, scratch_dir=folder)
    return torchrl.TensorDictReplayBuffer(storage=storage, **{"batch_size": BATCH, **options})


def tensordict(steps: Steps) -> TensorDict:
    return TensorDict({k: torch.from_numpy(v) for k, v in steps.items()}, [len(steps["obs"])])


def numbers_in(rewards: Any) -> Any:
    return np.asarray(rewards).ravel().astype(np.int64)
