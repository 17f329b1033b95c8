"""What a checkpoint after 1,000 new steps costs, in a small store and in one ten times as large."""

import argparse
import os
import tempfile
import time
from contextlib import ExitStack
from statistics import fmean, median
from typing import NamedTuple
from unittest import mock

import numpy as np

import diskreplay as dr

NEW_STEPS = 1000


class Cost(NamedTuple):
    seconds: float
    bytes: int


class Run:
    """A full prioritized buffer of MuJoCo-sized steps, with a learner that updates priorities."""

    def __init__(self, path, steps):
        self._path, self._added, self._chance = path, 0, np.random.default_rng(0)
        options = {"capacity": steps, "sampler": dr.Prioritized(), "flush_every": None, "seed": 0}
        self._buffer = dr.open(path, **options)
        while self._added < steps:
            self._add()
        self._buffer.compact()

    def __enter__(self):
        return self

    def __exit__(self, *error):
        self._buffer.close()

    def checkpoint(self):
        """Bytes count every file written since the last checkpoint, by any thread."""
        written = []

        def counting(rename):
            def name(staged, path):
                written.append(os.path.getsize(staged))
                rename(staged, path)

            return name

        with mock.patch.multiple(os, link=counting(os.link), replace=counting(os.replace)):
            self._add()
            batch = self._buffer.sample(256)
            self._buffer.update_priorities(batch.ids, self._chance.random(256))
            start = time.perf_counter()
            self._buffer.checkpoint("latest")
            return Cost(time.perf_counter() - start, sum(written))

    def check(self):
        with dr.open(self._path, "r", checkpoint="latest") as saved:
            ours, theirs = (each.get(self._buffer.ids()[::97]) for each in (self._buffer, saved))
            assert np.array_equal(theirs["step"], theirs.ids)
            assert np.array_equal(theirs["obs"], ours["obs"])
            assert np.array_equal(saved.priorities(ours.ids), self._buffer.priorities(ours.ids))

    def _add(self):
        obs = self._chance.random((NEW_STEPS + 1, 17), np.float32)
        steps = {
            "obs": obs,
            "action": self._chance.random((NEW_STEPS, 6), np.float32),
            "reward": self._chance.random(NEW_STEPS, np.float32),
            "truncated": np.arange(NEW_STEPS) == NEW_STEPS - 1,
            "step": self._added + np.arange(NEW_STEPS),
        }
        self._buffer.add_episode(steps)
        self._added += NEW_STEPS


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true")
    parser.add_argument("--folder", help="where to put the stores (default: a temporary folder)")
    arguments = parser.parse_args()
    sizes, rounds = ((10_000, 100_000), 10) if arguments.quick else ((100_000, 1_000_000), 1000)
    with ExitStack() as stack:
        folder = stack.enter_context(tempfile.TemporaryDirectory(dir=arguments.folder))
        runs = [stack.enter_context(Run(f"{folder}/{size}", size)) for size in sizes]
        costs = list(zip(*([run.checkpoint() for run in runs] for _ in range(rounds)), strict=True))
        for run in runs:
            run.check()
    rows = [_figures(each) for each in costs]
    print(f"diskreplay {dr.__version__}, NumPy {np.__version__}, {rounds} checkpoints each\n")
    print("| Steps in the store | Median ms | Mean ms | Median kB written | Mean kB written |")
    print("|---:|---:|---:|---:|---:|")
    for size, row in zip(sizes, rows, strict=True):
        print(f"| {size:,} | " + " | ".join(f"{figure:,.1f}" for figure in row) + " |")
    ratios = (large / small for small, large in zip(*rows, strict=True))
    print("| ratio | " + " | ".join(f"{ratio:.2f}" for ratio in ratios) + " |")


def _figures(costs):
    ms, kb = [cost.seconds * 1000 for cost in costs], [cost.bytes / 1000 for cost in costs]
    return median(ms), fmean(ms), median(kb), fmean(kb)


if __name__ == "__main__":
    main()
