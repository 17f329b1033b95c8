"""RLPD in a long corridor: half of every batch is demonstrations, and half is online data.

    python docs/examples/rlpd.py runs/corridor

However often it is killed, with SIGTERM or SIGKILL, it ends with the same weights, bit for bit.
"""

import argparse
import hashlib
import os
import signal
import sys
from pathlib import Path

import numpy as np

import diskreplay as dr

LENGTH, TIME_LIMIT, DEMONSTRATIONS = 20, 40, 5  # Only the corridor's far end gives a reward.
CRITICS, UPDATES_AN_EPISODE, CHECKPOINT_EVERY = 10, 40, 10

is_stopping = False


def stop_soon(signum, frame):
    global is_stopping
    is_stopping = True


def play(q, rng, exploration):
    """One episode. Action 1 steps forward, and action 0 goes back to the start."""
    places, actions = [0], []
    while places[-1] < LENGTH and len(actions) < TIME_LIMIT:
        greedy = q[:, places[-1]].mean(axis=0).argmax()
        actions.append(int(rng.integers(2) if rng.random() < exploration else greedy))
        places.append((places[-1] + 1) * actions[-1])
    arrived = np.array(places[1:]) == LENGTH
    return {"obs": places, "action": actions, "reward": arrived * 1.0, "terminated": arrived}


def learn(q, batch, rng):
    """All the critics move towards the lower estimate of a random two."""
    future = q[rng.choice(CRITICS, 2, replace=False)].min(axis=0)[batch["next_obs"]].max(axis=1)
    taken = slice(None), batch["obs"], batch["action"]
    q[taken] += 0.1 * (batch["reward"] + batch.discounts * future - q[taken])


def demonstrations(path):
    expert = np.tile([0.0, 1.0], (1, LENGTH + 1, 1))
    with dr.open(path) as demos:
        for number in range(len(demos.episodes), DEMONSTRATIONS):
            demos.add_episode(play(expert, np.random.default_rng(number), exploration=0.05))
    return dr.open(path, "r", seed=0)


def save(q, online, folder, episode):
    """The weights go first, under a new name. The checkpoint then switches to them atomically."""
    weights = folder / f"q-{episode}.npy"
    with weights.open("wb") as file:
        np.save(file, q)
        file.flush()
        os.fsync(file.fileno())
    online.checkpoint("latest", metadata={"episode": episode})
    for older in set(folder.glob("q-*.npy")) - {weights}:
        older.unlink()


def train(folder, episodes):
    options = {"capacity": 5000, "seed": 0, "checkpoint": "latest", "missing_ok": True}
    with demonstrations(folder / "demos") as demos, dr.open(folder / "online", **options) as online:
        if "latest" not in online.checkpoints:
            first = np.random.default_rng(0).normal(0, 0.01, (CRITICS, LENGTH + 1, 2))
            save(first, online, folder, 0)
        start = online.checkpoints["latest"]["episode"]
        q = np.load(folder / f"q-{start}.npy")
        mixed = dr.mix([demos, online], [0.5, 0.5])  # It goes on from the checkpoint too.
        print(f"starting at episode {start}", flush=True)
        for episode in range(start + 1, episodes + 1):
            rng = np.random.default_rng([1, episode])  # So this generator has no state to save.
            online.add_episode(play(q, rng, exploration=0.1))
            for _ in range(UPDATES_AN_EPISODE):
                learn(q, mixed.sample(64, gamma=0.95), rng)
            must_stop = is_stopping  # Read once: the signal may come at any line.
            if must_stop or episode % CHECKPOINT_EVERY == 0 or episode == episodes:
                save(q, online, folder, episode)
                print(f"checkpoint at episode {episode}", flush=True)
            if must_stop:
                sys.exit(128 + signal.SIGTERM)
    return q


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path)
    parser.add_argument("--episodes", type=int, default=200)
    args = parser.parse_args()
    signal.signal(signal.SIGTERM, stop_soon)
    q = train(args.folder, args.episodes)
    print(f"return: {play(q, np.random.default_rng(0), exploration=0)['reward'].sum()}")
    print(f"weights: {hashlib.sha256(q.tobytes()).hexdigest()}")


if __name__ == "__main__":
    main()
