"""Stores that RAM could not hold. Each is written, read in a fresh process, and removed.

The steps are recorded play, repeated. `beyond-memory` needs root, to make a memory cgroup.
"""

import argparse
import multiprocessing
import os
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

import diskreplay as dr
from tests.support import disk_use
from tools.benchmarks import recordings
from tools.benchmarks.recordings import Steps
from tools.benchmarks.timing import (
    drop_page_cache,
    duration,
    heap_bytes,
    print_setting,
    print_table,
    take_turns,
)

MEMORY_LIMIT = 1_000_000_000


class Run(NamedTuple):
    label: str
    load: Callable[[], Steps]
    steps: int
    window: dict[str, int]
    cache: str = "512MB"
    is_prioritized: bool = False
    is_confined: bool = False


def vectors() -> Steps:
    return recordings.vectors(1_000_000)


def atari() -> Steps:
    steps = recordings.read_with_zarr(recordings.recording(recordings.PACMAN, 100_000))
    steps["truncated"][-1] = True
    return steps


def noise() -> Steps:
    frames = np.random.default_rng(0).integers(0, 256, (1001, 84, 84), np.uint8)
    ends = np.arange(1000) == 999
    return {"obs": frames[:-1], "next_obs": frames[1:], "terminated": ends, "truncated": ends}


RUNS = {
    "heap": Run("Incompressible frames, 64 MB cache", noise, 290_000, {"stack": 4}, "64MB"),
    "vectors": Run("Vectors with priorities", vectors, 100_000_000, {}, is_prioritized=True),
    "atari": Run("Ms. Pac-Man", atari, 10_000_000, {"stack": 4}),
    "beyond-memory": Run(
        "Incompressible frames, 1 GB of memory", noise, 600_000, {"stack": 4}, "64MB", False, True
    ),
}


@contextmanager
def watching_heap() -> Iterator[list[int]]:
    """Yields a list whose one entry ends up as the heap's peak growth."""
    start, growth, done = heap_bytes(), [0], threading.Event()

    def watch() -> None:
        while not done.wait(0.002):
            growth[0] = max(growth[0], heap_bytes() - start)

    watcher = threading.Thread(target=watch)
    watcher.start()
    try:
        yield growth
    finally:
        done.set()
        watcher.join()


def write(run: Run, path: Path) -> tuple[float, int]:
    """Seconds to write while sampling, and the heap's growth from after a first draw."""
    steps = run.load()
    pieces = [slice(at, at + 1000) for at in range(0, len(steps["obs"]), 1000)]
    sampler, start = dr.Prioritized() if run.is_prioritized else dr.Uniform(), time.perf_counter()
    buf = dr.open(path, sampler=sampler, cache=run.cache, seed=0)
    buf.extend({name: values[pieces[0]] for name, values in steps.items()})
    buf.sample(256, **run.window)
    with watching_heap() as growth, buf:
        for turn in range(1, run.steps // 1000):
            buf.extend({name: values[pieces[turn % len(pieces)]] for name, values in steps.items()})
            if turn % max(run.steps // 200_000, 1) == 0:
                learn(run, buf)
    return time.perf_counter() - start, growth[0]


def read(run: Run, path: Path) -> list[str]:
    """Resume as the writer, from a cold page cache, with the code already loaded."""
    steps = run.load()
    with dr.open(path.with_name("warm-up"), sampler=dr.Prioritized()) as small:
        small.extend({name: values[:1000] for name, values in steps.items()})
        learn(run, small)
    drop_page_cache(path)
    with watching_heap() as growth:
        start = time.perf_counter()
        with dr.open(path, cache=run.cache) as buf:
            opened, batch = time.perf_counter(), learn(run, buf)
            first = time.perf_counter()
            times = take_turns({"batch": lambda: learn(run, buf)}, seconds=2)
    chosen = batch.ids % len(steps["obs"])
    expected = recordings.stacks(steps, chosen)[1] if run.window else steps["next_obs"][chosen]
    assert np.array_equal(batch["next_obs"], expected)
    timings = opened - start, first - opened, times["batch"]
    return [*map(duration, timings), f"{growth[0] / 1e6:.0f} MB"]


def learn(run: Run, buf: dr.Buffer) -> dr.Batch:
    batch = buf.sample(256, **run.window)
    if run.is_prioritized:
        buf.update_priorities(batch.ids, np.abs(batch["reward"]))
    return batch


@contextmanager
def memory_cgroup() -> Iterator[Path]:
    """A child of our own cgroup. Its limit counts the page cache too."""
    lines = [line.split(":") for line in Path("/proc/self/cgroup").read_text().splitlines()]
    version_one = [own for _, controllers, own in lines if controllers == "memory"]
    top = Path("/sys/fs/cgroup/memory" if version_one else "/sys/fs/cgroup")
    parent = top / (version_one or [lines[0][2]])[0].lstrip("/")
    group = (parent if parent.exists() else top) / f"diskreplay-{os.getpid()}"
    group.mkdir()
    try:
        (group / ("memory.limit_in_bytes" if version_one else "memory.max")).write_text(
            str(MEMORY_LIMIT)
        )
        yield group
    finally:
        group.rmdir()


def join(group: Path | None) -> None:
    if group:
        (group / "cgroup.procs").write_text(str(os.getpid()))


def in_new_process(function: Callable[..., Any], run: Run, path: Path) -> Any:
    def call(group: Path | None) -> Any:
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), join, (group,)) as pool:
            return pool.submit(function, run, path).result()

    if not run.is_confined:
        return call(None)
    with memory_cgroup() as group:
        return call(group)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=RUNS, default=list(RUNS))
    parser.add_argument("--quick", action="store_true", help="use a hundredth of the steps")
    options, rows = parser.parse_args(), []
    for run in map(RUNS.get, options.only):
        run = run._replace(steps=max(run.steps // 100_000, 3) * 1000) if options.quick else run
        with recordings.workspace() as folder:
            path = Path(folder) / "store"
            seconds, growth = in_new_process(write, run, path)
            size = f"{disk_use(path) / 1e9:.3g} GB"
            writing = [f"{run.steps:,}", size, duration(seconds), f"{growth / 1e6:.0f} MB"]
            rows.append([run.label, *writing, *in_new_process(read, run, path)])
    headings = ["Store", "Steps", "Disk", "Write", "Heap, writing"]
    print_table([*headings, "Open", "First batch", "Later batches", "Heap, reading"], rows)
    print_setting()


if __name__ == "__main__":
    main()
