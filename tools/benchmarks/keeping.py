"""Appending 10 episodes to a master copy and updating its backups, at two sizes of the store."""

import argparse
import os
import statistics
import subprocess
import sys
import time
from collections import defaultdict
from pathlib import Path

import numpy as np

import diskreplay as dr
from tests import s3
from tests.support import stay_on_loopback
from tools.benchmarks import recordings
from tools.benchmarks.results import HEADINGS, Race, Remark
from tools.benchmarks.timing import print_setting, print_table

EPISODE_STEPS, NEW_EPISODES = 200, 10


def command(*arguments: object) -> tuple[float, str]:
    """From the start of its process to its exit, as a user waits for it."""
    start = time.perf_counter()
    words = [sys.executable, "-m", "diskreplay", *map(str, arguments)]
    output = subprocess.run(words, stdout=subprocess.PIPE, text=True, check=True).stdout
    return time.perf_counter() - start, output


def record(path: Path, episodes: int, rng: np.random.Generator) -> int:
    """Returns the bytes of the steps, which are noise, and so do not compress."""
    with dr.open(path) as buffer:
        for _ in range(episodes):
            steps = {
                "obs": rng.integers(0, 256, (EPISODE_STEPS, 16, 16, 3), np.uint8),
                "action": rng.random((EPISODE_STEPS, 14), np.float32),
            }
            buffer.add_episode(steps, metadata={"operator": "ada", "success": True})
    return episodes * sum(column.nbytes for column in steps.values())


class Lab:
    """The rig keeps all its takes, so each append must also skip the whole of the master."""

    def __init__(self, folder: Path, bucket: str, proxy: s3.Proxy, episodes: int) -> None:
        self.proxy = proxy  # It counts every byte that goes to the bucket.
        self.rig, self.master = folder / "rig", folder / "master"
        self.backups = {"on a disk": folder / "backup", "in S3": bucket}
        self.rng = np.random.default_rng(0)
        self.times: dict[str, list[float]] = defaultdict(list)
        self.moved, self.new_bytes = 0, 0
        record(self.rig, episodes, self.rng)
        command("merge", self.rig, self.master)
        for backup in self.backups.values():
            command("copy", self.master, backup)

    def day(self) -> None:
        self.new_bytes = record(self.rig, NEW_EPISODES, self.rng)
        seconds, output = command("merge", self.rig, self.master, "--append")
        assert output.startswith(f"Appended {NEW_EPISODES} episodes"), output
        self.times[f"Append {NEW_EPISODES} episodes"].append(seconds)
        for place, backup in self.backups.items():
            received = self.proxy.received
            seconds, _ = command("copy", self.master, backup, "--update")
            self.times[f"Update a copy {place}"].append(seconds)
            self.moved = max(self.moved, self.proxy.received - received)


def rows(small: Lab, large: Lab, episodes: int) -> list[Remark]:
    found = []
    for work in large.times:
        sides = {"diskreplay": large, "a tenth of the size": small}
        times = {name: statistics.median(lab.times[work]) for name, lab in sides.items()}
        race = Race(f"{work}, {episodes:,} episodes", times, "a tenth of the size", 2, lambda: None)
        found.append(race.judged())
    moved, new = max(small.moved, large.moved) / 1e6, large.new_bytes / 1e6
    sizes = f"{moved:.3g} MB", f"the new episodes {new:.3g} MB", f"{moved / new:.2g}"
    return [
        *found,
        Remark("The most that an update sent to S3", *sizes, "2, and 1 MB", moved <= 2 * new + 1),
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--episodes", type=int, default=2000, help="of the larger store")
    parser.add_argument("--days", type=int, default=5)
    arguments = parser.parse_args()
    stay_on_loopback(os.environ)
    with (
        recordings.workspace() as folder,
        s3.seaweed() as server,
        s3.Proxy(server.endpoint) as proxy,
    ):
        os.environ["AWS_ENDPOINT_URL"] = proxy.endpoint
        sizes = arguments.episodes // 10, arguments.episodes
        labs = [Lab(Path(folder) / str(size), server.new_url(), proxy, size) for size in sizes]
        for _ in range(arguments.days):
            for lab in labs:
                lab.day()
    print_table(HEADINGS, [row.cells() for row in rows(labs[0], labs[1], arguments.episodes)])
    print_setting()


if __name__ == "__main__":
    main()
