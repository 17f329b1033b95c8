"""How long commands take on a large store, from starting the process to its exit."""

import argparse
import json
import platform
import statistics
import subprocess
import sys
import tempfile
import time
from importlib.metadata import version

import numpy as np

import diskreplay as dr

EPISODE_STEPS = 1000


def build(path, episodes):
    """Episode k has a return of k, and every step a priority."""
    rng = np.random.default_rng(0)
    last = np.arange(EPISODE_STEPS) == EPISODE_STEPS - 1
    with dr.open(path, sampler=dr.Prioritized(), seed=0) as buffer:
        for k in range(episodes):
            obs = rng.random((EPISODE_STEPS + 1, 4), np.float32)
            steps = {"obs": obs[:-1], "action": rng.integers(2, size=EPISODE_STEPS)}
            steps |= {"reward": last * k, "next_obs": obs[1:], "terminated": last}
            buffer.extend(steps, priority=rng.random(EPISODE_STEPS))
            buffer.end_episode(metadata={"number": k})


def contestants(path, episodes):
    """Each one's name, Python's arguments, and a check of what it prints."""
    steps = episodes * EPISODE_STEPS
    yield "Python alone", ["-c", "pass"], lambda out: out == ""
    for command, check in {
        "--help": lambda out: "collect" in out,
        "info STORE": lambda out: f"{steps:,}" in out,
        "info STORE --json": lambda out: json.loads(out)["steps"] == steps,
        "episodes STORE --sort return --limit 1 --ids": lambda out: int(out) == episodes - 1,
        "show STORE --top 10 --json": lambda out: json.loads(out)[9]["priority"] > 0.99,
        "stats STORE --json": lambda out: json.loads(out)["fields"]["obs"]["count"] == 4 * steps,
    }.items():
        arguments = [path if word == "STORE" else word for word in command.split()]
        yield f"`diskreplay {command}`", ["-m", "diskreplay", *arguments], check


def timed(arguments, check):
    start = time.perf_counter()
    result = subprocess.run(
        [sys.executable, *arguments], capture_output=True, text=True, check=True
    )
    seconds = time.perf_counter() - start
    assert check(result.stdout), result.stdout
    return seconds


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true", help="100,000 steps and one round")
    episodes, rounds = (100, 1) if parser.parse_args().quick else (10_000, 5)
    with tempfile.TemporaryDirectory(prefix="diskreplay-startup-") as folder:
        build(path := f"{folder}/store", episodes)
        entries = list(contestants(path, episodes))
        # The first round fills the page cache, and does not count.
        times = [[timed(*entry[1:]) for entry in entries] for _ in range(rounds + 1)][1:]
    libraries = ", ".join(f"{name} {version(name)}" for name in ("typer", "numpy"))
    print(f"{episodes * EPISODE_STEPS:,} steps in {episodes:,} episodes. ", end="")
    print(f"Python {platform.python_version()}, {libraries}.\n")
    print(f"| Command | Median of {rounds}, s | Slowest, s |\n|---|---:|---:|")
    for (name, _, _), seconds in zip(entries, zip(*times, strict=True), strict=True):
        print(f"| {name} | {statistics.median(seconds):.2f} | {max(seconds):.2f} |")


if __name__ == "__main__":
    main()
