"""How much of MountainCar a Q-learner sees, with and without curiosity.

python docs/examples/curiosity.py
"""

import argparse
import tempfile

import gymnasium as gym
import numpy as np

import diskreplay as dr
from diskreplay.connectors import CountCuriosity, EuclideanCuriosity

GAMMA, TABLE, GRID = 0.95, 16, 32
KINDS = {
    "none": lambda: lambda batch: batch,
    "Euclidean": lambda: EuclideanCuriosity(coeff=1.0, memory=100),
    "count": lambda: CountCuriosity(coeff=1.0, bin_size=1 / TABLE),
}


def cell(obs, side):
    """The square of a grid that each observation lies in."""
    return np.minimum((obs * side).astype(int), side - 1) @ [side, 1]


def learn(q, batch):
    targets = batch["reward"] + batch.discounts * q[cell(batch["next_obs"], TABLE)].max(axis=1)
    entries = cell(batch["obs"], TABLE), batch["action"]
    q[entries] += 0.2 * (targets - q[entries])


def explore(buf, steps, seed):
    """Returns the share of the grid that was visited, and how often the flag was reached."""
    # Distances only mean something if position and velocity have the same range.
    env = gym.wrappers.RescaleObservation(gym.make("MountainCar-v0"), np.float32(0), np.float32(1))
    rng, (obs, _) = np.random.default_rng(seed), env.reset(seed=seed)
    # Starting at the value of never arriving, the table has no optimism to explore with.
    q = np.full((TABLE**2, 3), -1 / (1 - GAMMA))
    for step in range(steps):
        values = q[cell(obs, TABLE)]
        options = range(3) if rng.random() < 0.1 else np.flatnonzero(values > values.max() - 1e-4)
        action = options[rng.integers(len(options))]
        next_obs, reward, terminated, truncated, _ = env.step(action)
        ending = {"terminated": terminated, "truncated": truncated}
        buf.add(obs=obs, action=action, reward=reward, next_obs=next_obs, **ending)
        obs = env.reset()[0] if terminated or truncated else next_obs
        if step % 10 == 9:
            learn(q, buf.sample(256, n_step=3, gamma=GAMMA))
    seen = buf.get(buf.ids())
    return len(np.unique(cell(seen["obs"], GRID))) / GRID**2, seen["terminated"].sum()


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--steps", type=int, default=20_000)
    parser.add_argument("--seeds", type=int, default=5)
    args = parser.parse_args()
    print("| Curiosity | Mean coverage | Coverage by seed | Flags reached by seed |")
    print("|---|--:|---|---|")
    for name, make in KINDS.items():
        results = []
        for seed in range(args.seeds):
            with tempfile.TemporaryDirectory() as folder, dr.open(folder, seed=seed) as buf:
                buf.use(make())
                results.append(explore(buf, args.steps, seed))
        shares, flags = zip(*results, strict=True)
        by_seed = ", ".join(f"{share:.0%}" for share in shares)
        print(f"| {name} | {np.mean(shares):.1%} | {by_seed} | {', '.join(map(str, flags))} |")


if __name__ == "__main__":
    main()
