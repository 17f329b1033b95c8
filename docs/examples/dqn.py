"""Prioritized DQN on CartPole that can be killed at any moment and run again.

    python docs/examples/dqn.py runs/cartpole

However often it is killed, it ends with the same weights, bit for bit.
"""

import argparse
import copy
import hashlib
import os
from pathlib import Path

import gymnasium as gym
import numpy as np
import torch
from torch import nn

import diskreplay as dr

WARM_UP, TRAIN_EVERY, TARGET_EVERY, CHECKPOINT_EVERY = 500, 4, 200, 1000


class QNetwork(nn.Sequential):
    SCALE = torch.tensor([1.0, 1.0, 0.1, 1.0])  # The pole's angle is small, and matters most.

    def __init__(self):
        super().__init__(
            nn.Linear(4, 128), nn.ReLU(), nn.Linear(128, 64), nn.ReLU(), nn.Linear(64, 2)
        )

    def forward(self, obs):
        return 10 * super().forward(obs / self.SCALE)


class Agent:
    def __init__(self, seed):
        torch.manual_seed(seed)
        self.q = QNetwork()
        self.target = copy.deepcopy(self.q)
        self.optimizer = torch.optim.Adam(self.q.parameters(), fused=True)
        self.parts = {"q": self.q, "target": self.target, "optimizer": self.optimizer}

    @torch.no_grad()
    def act(self, obs):
        return int(self.q(torch.from_numpy(obs)).argmax())

    def learn(self, buf, rate):
        batch = buf.sample(128, n_step=5, gamma=0.99).to_torch()
        with torch.no_grad():
            best = self.q(batch["next_obs"]).argmax(1, keepdim=True)
            future = self.target(batch["next_obs"]).gather(1, best)[:, 0]
        value = self.q(batch["obs"]).gather(1, batch["action"][:, None])[:, 0]
        error = batch["reward"] + batch.discounts * future - value
        self.optimizer.param_groups[0]["lr"] = rate
        self.optimizer.zero_grad()
        (batch.weights * error**2).mean().backward()
        self.optimizer.step()
        buf.update_priorities(batch.ids, error.abs())


def save(agent, buf, folder, progress):
    """The weights go first, under a new name. The checkpoint then switches to them atomically."""
    weights = folder / f"agent-{progress['step']}.pt"
    with weights.open("wb") as file:
        torch.save({name: part.state_dict() for name, part in agent.parts.items()}, file)
        file.flush()
        os.fsync(file.fileno())
    buf.checkpoint("latest", metadata=progress)
    for older in set(folder.glob("agent-*.pt")) - {weights}:
        older.unlink()


def resume(agent, folder, seed):
    """Rewind the store to the last checkpoint, and load the weights that go with it."""
    sampler = dr.Prioritized(alpha=0.6, beta_steps=10_000)
    with dr.open(folder / "replay", capacity=100_000, sampler=sampler, seed=seed) as buf:
        if "latest" not in buf.checkpoints:
            save(agent, buf, folder, {"step": 0, "episode": 0})
    buf = dr.open(folder / "replay", checkpoint="latest")
    progress = buf.checkpoints["latest"]
    for name, state in torch.load(folder / f"agent-{progress['step']}.pt").items():
        agent.parts[name].load_state_dict(state)
    return buf, progress["step"], progress["episode"]


def train(agent, folder, steps, seed):
    env = gym.make("CartPole-v1")
    buf, step, episode = resume(agent, folder, seed)
    saved = step
    print(f"starting at step {step}", flush=True)
    with buf:
        while step < steps:
            # Checkpoints fall between episodes, and each episode has a seed of its own. So
            # neither the environment nor this generator has any state to save.
            rng = np.random.default_rng([seed, episode])
            (obs, _), done, start = env.reset(seed=int(rng.integers(2**31))), False, step
            while not done:
                explore = rng.random() < max(0.05, 1 - 5 * step / steps)
                action = int(rng.integers(2)) if explore else agent.act(obs)
                next_obs, reward, terminated, truncated, _ = env.step(action)
                ending = {"terminated": terminated, "truncated": truncated}
                buf.add(obs=obs, action=action, reward=reward, next_obs=next_obs, **ending)
                obs, done, step = next_obs, terminated or truncated, step + 1
                if step >= WARM_UP and step % TRAIN_EVERY == 0:
                    agent.learn(buf, rate=1e-3 * max(0.01, 1 - step / steps))
                if step % TARGET_EVERY == 0:
                    agent.target.load_state_dict(agent.q.state_dict())
            episode += 1
            if step >= min(saved + CHECKPOINT_EVERY, steps):
                save(agent, buf, folder, {"step": (saved := step), "episode": episode})
                print(f"checkpoint at step {step}, last return {step - start}", flush=True)


def play(agent, seed):
    env = gym.make("CartPole-v1")
    (obs, _), total, done = env.reset(seed=seed), 0.0, False
    while not done:
        obs, reward, terminated, truncated, _ = env.step(agent.act(obs))
        total, done = total + reward, terminated or truncated
    return total


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path)
    parser.add_argument("--steps", type=int, default=40_000)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    torch.set_num_threads(1)
    agent = Agent(args.seed)
    train(agent, args.folder, args.steps, args.seed)
    weights = b"".join(weight.numpy().tobytes() for weight in agent.q.state_dict().values())
    print(f"mean return: {np.mean([play(agent, seed) for seed in range(20)]):.1f}")
    print(f"weights: {hashlib.sha256(weights).hexdigest()}")


if __name__ == "__main__":
    main()
