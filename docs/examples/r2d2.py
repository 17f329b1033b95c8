"""R2D2 on CartPole: two actors, a recurrent learner, burn-in and stored state.

python docs/examples/r2d2.py runs/r2d2

Kill any of the three processes: it is started again, and the run goes on.
"""

import argparse
import copy
import multiprocessing
import os
import time
from pathlib import Path

import gymnasium
import numpy as np
import torch
from torch import nn

import diskreplay as dr

HIDDEN, BURN_IN, LENGTH, STRIDE, N_STEP, GAMMA = 32, 4, 8, 4, 3, 0.99
EPSILONS = 0.25, 0.03  # One actor for each.
LIMIT = dr.RateLimit(samples_per_insert=32, min_size=1000, slack=4000)


class Network(nn.Module):
    def __init__(self):
        super().__init__()
        self.torso = nn.Sequential(nn.Linear(4, 64), nn.ReLU())
        self.memory = nn.GRU(64, HIDDEN, batch_first=True)
        self.head = nn.Sequential(nn.Linear(64 + HIDDEN, 128), nn.ReLU(), nn.Linear(128, 3))

    def forward(self, obs, state):
        """Dueling Q-values for `[n, time, 4]` observations, and the state after them."""
        features = self.torso(obs * torch.tensor([1.0, 1.0, 5.0, 1.0]))
        recalled, state = self.memory(features, state[None].contiguous())
        value, advantages = self.head(torch.cat([features, recalled], -1)).split([1, 2], -1)
        return value + advantages - advantages.mean(-1, keepdim=True), state[0]


@torch.no_grad()
def play(network, env, rng, epsilon):
    """One episode's steps, each with the recurrent state that came before it."""
    (obs, _), state, done = env.reset(seed=int(rng.integers(2**31))), torch.zeros(1, HIDDEN), False
    while not done:
        values, next_state = network(torch.from_numpy(obs)[None, None], state)
        action = int(rng.integers(2) if rng.random() < epsilon else values.argmax())
        next_obs, reward, terminated, truncated, _ = env.step(action)
        step = {"obs": obs, "action": action, "reward": reward, "next_obs": next_obs}
        yield step | {"terminated": terminated, "truncated": truncated, "state": state[0].numpy()}
        obs, state, done = next_obs, next_state, terminated or truncated


def act(run, epsilon):
    network, env, rng = Network(), gymnasium.make("CartPole-v1"), np.random.default_rng()
    with dr.connect(run / "replay") as out:
        while True:
            if (run / "learner.pt").exists():
                network.load_state_dict(torch.load(run / "learner.pt")["network"])
            for step in play(network, env, rng, epsilon):
                out.add(step)


def unroll(network, batch):
    """Q-values for each trained step and the one after, from the stored state and a burn-in."""
    with torch.no_grad():
        _, state = network(batch["obs"][:, :BURN_IN], batch["state"][:, 0])
    state = state * batch.mask[:, :1]  # At an episode's start, the whole burn-in is padding.
    obs = torch.cat([batch["obs"][:, BURN_IN, None], batch["next_obs"][:, BURN_IN:]], 1)
    return network(obs, state)[0]


def td_errors(network, target, batch):
    mask = batch.mask[:, BURN_IN:]
    action, reward, ended = (batch[n][:, BURN_IN:] for n in ("action", "reward", "terminated"))
    values = unroll(network, batch)
    with torch.no_grad():
        best = values[:, 1:].argmax(-1, keepdim=True)
        following = future = unroll(target, batch)[:, 1:].gather(-1, best)[..., 0]
        for _ in range(N_STEP):  # Each round looks a step further, where the sequence has one.
            returns = 0.1 * reward + GAMMA * ~ended * future
            further = torch.where(mask[:, 1:], returns[:, 1:], following[:, :-1])
            future = torch.cat([further, following[:, -1:]], 1)
    return (returns - values[:, :-1].gather(-1, action[..., None])[..., 0]) * mask, mask


def learn(run, updates, goal):
    network, done, env = Network(), 0, gymnasium.make("CartPole-v1")
    optimizer = torch.optim.Adam(network.parameters(), lr=1e-3)
    if (run / "learner.pt").exists():
        saved = torch.load(run / "learner.pt")
        network.load_state_dict(saved["network"])
        optimizer.load_state_dict(saved["optimizer"])
        done = saved["updates"]

    def mean_return(episodes):
        rng = np.random.default_rng(done)
        return np.mean([len(list(play(network, env, rng, 0))) for _ in range(episodes)])

    sampler = dr.Prioritized(alpha=0.6, beta=0.6, normalize="batch")
    with (
        dr.open(run / "replay", capacity=100_000, sampler=sampler, limit=LIMIT) as buf,
        buf.serve(),
    ):
        print(f"starting at update {done} with {len(buf)} steps", flush=True)
        while done < updates:
            target = copy.deepcopy(network)
            for _ in range(50):
                batch = buf.sample_sequences(64, LENGTH, burn_in=BURN_IN, stride=STRIDE, pad=True)
                batch = batch.to_torch()
                errors, mask = td_errors(network, target, batch)
                optimizer.zero_grad()
                (batch.weights[:, None] * errors.square()).mean().backward()
                optimizer.step()
                sizes = errors.detach().abs()
                priorities = 0.9 * sizes.amax(1) + 0.1 * sizes.sum(1) / mask.sum(1)
                buf.update_priorities(batch.start_ids, priorities)
            done += 50
            saved = {"network": network.state_dict(), "optimizer": optimizer.state_dict()}
            torch.save(saved | {"updates": done}, run / "partial.pt")
            os.replace(run / "partial.pt", run / "learner.pt")
            if done % 200 == 0:
                score = mean_return(2)
                print(f"update {done}: {len(buf)} steps, return {score}", flush=True)
                if score >= goal and (score := mean_return(20)) >= goal:
                    print(f"solved, with a mean return of {score:.1f} over 20 episodes", flush=True)
                    return


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("run", type=Path)
    parser.add_argument("--updates", type=int, default=20_000)
    parser.add_argument("--goal", type=float, default=475, help="stop at this mean return")
    args = parser.parse_args()
    torch.set_num_threads(1)
    jobs = {"learner": (learn, args.updates, args.goal)}
    jobs |= {f"actor {epsilon}": (act, epsilon) for epsilon in EPSILONS}

    def start(name):
        role, *settings = jobs[name]
        context = multiprocessing.get_context("fork")
        process = context.Process(target=role, args=(args.run, *settings), daemon=True)
        process.start()
        print(f"{name} has process id {process.pid}", flush=True)
        return process

    processes = {name: start(name) for name in jobs}
    while processes["learner"].exitcode != 0:  # The actors end with this process.
        time.sleep(0.1)
        for name, process in processes.items():
            if process.exitcode and process.exitcode > 0:
                raise SystemExit(f"{name} has failed")
            if process.exitcode:
                processes[name] = start(name)


if __name__ == "__main__":
    main()
