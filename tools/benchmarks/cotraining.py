"""A mixture's statistics of relative chunks, beside NumPy's on the same vectors in RAM.

The steps are HalfCheetah's, in episodes of 1,000, with a camera that is never decoded.
"""

import argparse
import time
from pathlib import Path

import numpy as np

import diskreplay as dr
from diskreplay.batch import Array
from diskreplay.cotraining import Mixture, Part
from tools.benchmarks import recordings
from tools.benchmarks.timing import duration, print_setting, print_table

CHUNK, EPISODE, MOST_RATIO = 50, 1000, 3
KEYS = "min", "max", "mean", "std", "q01", "q99"


def write(path: Path, state: Array, action: Array) -> None:
    frames = np.random.default_rng(0).integers(0, 8, (EPISODE, 16, 16, 3), np.uint8)
    with dr.open(path, compression={"obs/eye": "jpeg"}) as buffer:
        for own, done in zip(state, action, strict=True):
            buffer.add_episode({"obs": {"state": own, "eye": frames}, "action": done})


def with_numpy(state: Array, action: Array) -> Array:
    """An element at a time, which is NumPy's quickest way."""
    found = []
    for own, done in zip(
        *(np.moveaxis(each, 2, 0).copy() for each in (state, action)), strict=True
    ):
        chunks = [(done[:, k:] - own[:, : EPISODE - k]).ravel() for k in range(CHUNK)]
        x = np.concatenate(chunks)
        moments = x.mean(dtype=float), x.std(dtype=float)
        found.append([x.min(), x.max(), *moments, *np.quantile(x, [0.01, 0.99])])
    return np.transpose(found)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=1_000_000)
    steps = recordings.vectors(parser.parse_args().steps)
    action = steps["action"].astype(np.float32).reshape(-1, EPISODE, 6)
    state = steps["obs"][:, 2:8].astype(np.float32).reshape(action.shape)
    with recordings.workspace() as folder:
        write(path := Path(folder, "store"), state, action)
        start = time.perf_counter()
        part = Part(path, relative={"action": "obs/state"})
        ours = Mixture([part], offsets={"action": range(CHUNK)}, normalize="quantile").statistics
        middle = time.perf_counter()
        theirs = with_numpy(state, action)
        times = middle - start, time.perf_counter() - middle
    np.testing.assert_allclose([ours[0]["action"][key] for key in KEYS], theirs, atol=1e-5)
    row = [*map(duration, times), f"{times[0] / times[1]:.2g}", str(MOST_RATIO)]
    print_table(["diskreplay", "NumPy", "Ratio", "Target"], [row])
    print_setting()


if __name__ == "__main__":
    main()
