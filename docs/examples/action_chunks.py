"""Behaviour cloning on CartPole: predict eight actions, play four, and plan again.

python docs/examples/action_chunks.py
"""

import argparse
import tempfile
from pathlib import Path

import gymnasium as gym
import numpy as np
import torch
from torch import nn

import diskreplay as dr
from diskreplay.integrations.torch import Policy

HORIZON, ENVS = 8, 8
SCALE = torch.tensor([1.0, 3.0, 30.0, 5.0])  # Brings each observed value to about 1.


class ChunkPolicy(Policy):
    def __init__(self):
        super().__init__(n_action_steps=4)
        hidden = nn.Linear(4, 128), nn.ReLU(), nn.Linear(128, 128), nn.ReLU()
        self.net = nn.Sequential(*hidden, nn.Linear(128, HORIZON))
        self.optimizer = torch.optim.Adam(self.parameters(), lr=3e-3)

    def select_action(self, obs):
        return (self.net(SCALE * obs) > 0).long()

    def update(self, buffer, step):
        batch = buffer.sample(256, offsets={"action": range(HORIZON)}).to_torch()
        real = batch.valid["action"]  # False where a chunk runs past its episode's end.
        logits, actions = self.net(SCALE * batch["obs"])[real], batch["action"][real].float()
        loss = nn.functional.binary_cross_entropy_with_logits(logits, actions)
        self.optimizer.zero_grad()
        loss.backward()
        self.optimizer.step()
        return loss.item()


def demonstrate(buf, steps):
    """The teacher is a linear controller."""
    envs = gym.make_vec("CartPole-v1", ENVS, "sync", max_episode_steps=200)
    obs, _ = envs.reset(seed=0)
    for _ in range(steps // ENVS):
        action = (obs @ [0.1, 0.3, 3.0, 1.0] > 0).astype(np.int64)
        next_obs, _, terminated, truncated, _ = envs.step(action)
        step = {"obs": obs, "action": action, "terminated": terminated, "truncated": truncated}
        buf.add_batch(step, autoreset="next_step")
        obs = next_obs


def play(policy):
    envs = gym.make_vec("CartPole-v1", ENVS, "sync", vector_kwargs={"autoreset_mode": "SameStep"})
    (obs, _), totals, returns = envs.reset(seed=1), np.zeros(ENVS), []
    for _ in range(500):
        obs, reward, terminated, truncated, _ = envs.step(policy(torch.from_numpy(obs)).numpy())
        totals, done = totals + reward, terminated | truncated
        returns += totals[done].tolist()
        totals[done] = 0
        policy.reset(done)  # A plan must not outlive its episode.
    return np.mean(returns)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--steps", type=int, default=20_000, help="of demonstration")
    parser.add_argument("--updates", type=int, default=2000)
    args = parser.parse_args()
    torch.set_num_threads(1)
    torch.manual_seed(0)
    policy, deployed = ChunkPolicy(), ChunkPolicy()
    print(f"mean return before: {play(deployed):.1f}")
    with tempfile.TemporaryDirectory() as folder:
        with dr.open(Path(folder, "demos"), sampler=dr.Epochs(), seed=0) as buf:
            demonstrate(buf, args.steps)
            for step in range(args.updates):
                policy.update(buf, step)
        policy.save(Path(folder, "policy.pt"))
        deployed.load(Path(folder, "policy.pt"))
    print(f"mean return after: {play(deployed):.1f}")


if __name__ == "__main__":
    main()
