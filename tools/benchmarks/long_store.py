"""One job on a long store of small, prioritized steps, in a process of its own. Prints JSON.

It uses only the public interface and imports no other benchmark, so any release can run it.
"""

import json
import os
import sys
import tempfile
import threading
import time
from pathlib import Path
from typing import Any

import numpy as np

import diskreplay as dr

BATCH, PIECE, EPISODE = 256, 50_000, 200

_never_closed: list[dr.Buffer] = []


def steps_at(ids: np.ndarray) -> dict[str, np.ndarray]:
    """Every value follows from the step's id."""
    mixed = (ids * 2654435761 >> 7).astype(np.uint32)
    return {
        "obs": mixed.view(np.uint8).reshape(-1, 4),
        "action": (mixed >> 9).astype(np.uint8),
        "terminated": ids % EPISODE == EPISODE - 1,
    }


def learn(buffer: Any, random: np.random.Generator) -> Any:
    batch = buffer.sample(BATCH)
    buffer.update_priorities(batch.ids, random.random(BATCH, np.float32))
    return batch


def check(batch: Any) -> None:
    assert np.array_equal(batch["obs"], steps_at(batch.ids)["obs"])


def warm_up() -> None:
    """Load all the code, which older releases compile at first use."""
    random = np.random.default_rng(0)
    with tempfile.TemporaryDirectory() as folder:
        fill(folder, 6 * PIECE, 5 * PIECE)
        for mode in "ra":
            with dr.open(folder, mode) as buffer:
                learn(buffer, random)
        with dr.open(folder) as buffer:
            buffer.add({name: column[0] for name, column in steps_at(np.arange(1)).items()})
            learn(buffer, random)


def fill(path: str, count: int, capacity: int | None = None) -> None:
    random = np.random.default_rng(0)
    with dr.open(path, "x", capacity=capacity, sampler=dr.Prioritized(), seed=0) as buffer:
        for start in range(0, count, PIECE):
            ids = np.arange(start, min(start + PIECE, count))
            buffer.extend(steps_at(ids), priority=random.random(len(ids), np.float32))


def heap_bytes() -> int:
    lines = Path("/proc/self/status").read_text().splitlines()
    return next(int(line.split()[1]) * 1024 for line in lines if line.startswith("RssAnon"))


def write(path: str, count: str, capacity: str = "") -> dict[str, float]:
    start, cpu = time.perf_counter(), time.process_time()
    fill(path, int(count), int(capacity) if capacity else None)
    return {"seconds": time.perf_counter() - start, "cpu": time.process_time() - cpu}


def write_shards(path: str, count: str) -> dict[str, float]:
    """As many files as so many Atari steps take: five fields, in segments of 8,192 rows."""
    with dr.open(path, "x", cache="1MB") as buffer:
        for start in range(0, int(count), PIECE):
            steps = steps_at(np.arange(start, start + PIECE))
            flags = {"reward": np.zeros(PIECE, np.float32)}
            buffer.extend(steps | flags | {"frame": np.zeros((PIECE, 138), np.uint8)})
    return {}


def read(path: str, mode: str, later: str = "0") -> dict[str, float]:
    """Open and draw a batch. Then draw `later` ones, and time the last hundred."""
    warm_up()
    times, cpu = [time.perf_counter()], time.process_time()
    buffer = dr.open(path, mode, flush_every=None)
    times.append(time.perf_counter())
    batch = buffer.sample(BATCH)
    times.append(time.perf_counter())
    cpu = time.process_time() - cpu
    check(batch)
    for _ in range(int(later)):
        batch = buffer.sample(BATCH)
        times.append(time.perf_counter())
    check(batch)
    spans = np.diff(times).tolist()
    _never_closed.append(buffer)
    return {"open": spans[0], "first": spans[1], "later": np.median(spans[-100:]), "cpu": cpu}


def train(path: str, seconds: str, adds: str) -> dict[str, float]:
    """Add, draw and update without rest, while commits run by the clock. Times every call."""
    warm_up()
    random, spans = np.random.default_rng(0), []

    def timed(call: Any, *arguments: Any) -> Any:
        start = time.perf_counter()
        result = call(*arguments)
        spans.append(time.perf_counter() - start)
        return result

    with dr.open(path) as buffer:
        next_id, size = int(buffer.view(last=1).ids()[0]) + 1, len(buffer)
        first_id, end = next_id, time.perf_counter() + float(seconds)
        while time.perf_counter() < end:
            timed(buffer.extend, steps_at(np.arange(next_id, next_id := next_id + int(adds))))
            batch = timed(buffer.sample, BATCH)
            timed(buffer.update_priorities, batch.ids, random.random(BATCH, np.float32))
        check(batch)
        assert len(buffer) == size
    slowest = np.sort(spans[3:])[::-1]  # The first of each call is part of opening.
    return {"calls": len(spans), "added": next_id - first_id, "slowest": slowest[:5].tolist()}


def main() -> None:
    peak = [0]

    def watch() -> None:
        while True:
            peak[0] = max(peak[0], heap_bytes())
            time.sleep(0.05)

    threading.Thread(target=watch, daemon=True).start()
    jobs: dict[str, Any] = {"write": write, "shards": write_shards, "read": read, "train": train}
    result = jobs[sys.argv[1]](*sys.argv[2:])
    print(json.dumps(result | {"heap": max(peak[0], heap_bytes())}), flush=True)
    os._exit(0)  # A writer that has only drawn leaves the store as it was, for the next run.


if __name__ == "__main__":
    main()
