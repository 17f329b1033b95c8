"""Two actors feeding one buffer, through `serve` and through a `multiprocessing.Queue`.

The actors replay a recording, one `add` for each step, so that only the delivery is timed.

Then a learner in another process, through `connect` and through a `BaseManager`.
"""

import argparse
import multiprocessing
import statistics
import time
from collections.abc import Iterator
from functools import partial
from itertools import cycle, islice
from multiprocessing.managers import BaseManager
from typing import Any

import numpy as np

import diskreplay as dr
from tools.benchmarks import recordings
from tools.benchmarks.recordings import Steps
from tools.benchmarks.timing import duration, print_setting, print_table, take_turns

ACTORS = 2
CONTEXT = multiprocessing.get_context("fork")


def rows(steps: Steps) -> list[dict[str, Any]]:
    """As an environment gives them: arrays, and Python's own numbers."""
    columns = [list(column) if column.ndim > 1 else column.tolist() for column in steps.values()]
    return [dict(zip(steps, row, strict=True)) for row in zip(*columns, strict=True)]


def started(act: Any) -> Iterator[Any]:
    go = CONTEXT.Barrier(ACTORS + 1)
    actors = [CONTEXT.Process(target=act, args=(stream, go)) for stream in range(ACTORS)]
    for actor in actors:
        actor.start()
    go.wait()
    return iter(actors)


def through_server(buf: dr.Buffer, steps: list[dict[str, Any]], count: int) -> float:
    def act(stream: int, go: Any) -> None:
        with dr.connect(server.address) as out:
            go.wait()
            for step in islice(cycle(steps), count):
                out.add(step)

    with buf.serve() as server:
        actors, start = started(act), time.perf_counter()
        for actor in actors:
            actor.join()
        return time.perf_counter() - start


def through_queue(buf: dr.Buffer, steps: list[dict[str, Any]], count: int) -> float:
    def act(stream: int, go: Any) -> None:
        go.wait()
        for step in islice(cycle(steps), count):
            queue.put((stream, step))

    queue: Any = CONTEXT.Queue(4096)
    actors, start = started(act), time.perf_counter()
    for _ in range(ACTORS * count):
        stream, step = queue.get()
        buf.add(step, stream=stream)
    buf.flush()
    for actor in actors:
        actor.join()
    return time.perf_counter() - start


def check(buf: dr.Buffer, steps: Steps, count: int) -> None:
    table = buf.episodes.table()
    for stream in set(table["stream"]):
        ids = buf.view(episodes=table["id"][table["stream"] == stream]).ids()
        assert len(ids) == count
        chosen = np.linspace(0, count - 1, 500).astype(int)
        batch = buf.get(ids[chosen])
        assert all((batch[name] == steps[name][chosen % len(steps[name])]).all() for name in steps)


def rates(steps: Steps, count: int, rounds: int) -> list[float]:
    """Steps a second, until the last is committed: the median over rounds, taken in turns."""
    times: dict[Any, list[float]] = {through_server: [], through_queue: []}
    listed = rows(steps)
    for size in [count // 20] + [count] * rounds:
        for deliver, seconds in times.items():
            with recordings.workspace() as folder, dr.open(folder) as buf:
                seconds.append(deliver(buf, listed, size))
                check(buf, steps, size)
    return [ACTORS * count / statistics.median(seconds[1:]) for seconds in times.values()]


def delays(steps: Steps, seconds: float) -> list[float]:
    """From each `add` until the step is seen by a learner that draws without a pause."""

    def act(stream: int, go: Any) -> None:
        with dr.connect(server.address) as out:
            go.wait()
            end = time.monotonic() + seconds
            for step in cycle(listed):
                out.add(step, time=(now := time.monotonic()))
                if now > end:
                    return
                time.sleep(0.001)

    listed, seen = rows(steps), []
    with recordings.workspace() as folder, dr.open(folder) as buf, buf.serve() as server:
        buf.add(listed[0], time=time.monotonic())
        buf.sample(32)
        actors = list(started(act))
        while any(actor.is_alive() for actor in actors):
            buf.sample(32)
            seen.append((len(buf), time.monotonic()))
        seen.append((len(buf), time.monotonic()))
        added = buf.get(buf.ids(), fields="time")["time"]
    sizes, times = np.array(seen).T
    found = times[np.searchsorted(sizes, np.arange(len(added)), "right")] - added
    is_warm = added > added[1] + 1
    return np.quantile(found[is_warm], [0.5, 0.99, 1]).tolist()


def prioritized(folder: str, steps: Steps) -> dr.Buffer:
    buf = dr.open(folder, sampler=dr.Prioritized(), seed=0)
    for _ in range(20):
        buf.extend(steps)
    buf.flush()
    return buf


def serve_until_told(folder: str, steps: Steps, pipe: Any) -> None:
    with prioritized(folder, steps) as buf, buf.serve() as server:
        pipe.send(server.address)
        pipe.recv()


class Manager(BaseManager):
    pass


def check_learner(remote: Any, steps: Steps) -> None:
    """Batches hold the recording's values, and follow the priorities that were sent."""
    batch, length = remote.sample(256), len(steps["reward"])
    assert all((batch[name] == steps[name][batch.ids % length]).all() for name in steps)
    assert remote.update_priorities([7], [1e15]) == 1
    assert (remote.sample(256).ids == 7).mean() > 0.9


def race_learners(steps: Steps) -> None:
    """Each buffer is in a process that does nothing else, and neither side reads ahead."""

    def learn(source: Any) -> None:
        assert source.update_priorities(source.sample(256).ids, errors) == 256

    errors, (ours, theirs) = np.random.default_rng(0).random(256), CONTEXT.Pipe()
    Manager.register("buffer", prioritized, exposed=["sample", "update_priorities", "close"])
    with recordings.workspace() as folder, Manager(ctx=CONTEXT) as manager:
        owner = CONTEXT.Process(
            target=serve_until_told, args=(f"{folder}/served", steps, theirs), daemon=True
        )
        owner.start()
        proxy = manager.buffer(f"{folder}/managed", steps)  # type: ignore[attr-defined]
        with dr.connect(ours.recv()) as remote:
            turns = {"connect": partial(learn, remote), "manager": partial(learn, proxy)}
            served, managed = take_turns(turns).values()  # type: ignore[arg-type]
            check_learner(remote, steps)
            check_learner(proxy, steps)
        proxy.close()
        ours.send(None)
        owner.join()
    times = duration(served), duration(managed), f"{served / managed:.2f}"
    print_table(
        ["Call", "`connect`", "`BaseManager`", "Ratio"],
        [["A prioritized batch of 256, and its update", *times]],
    )


class Recent(dr.Sampler):
    def propose(self, n: int, size: int, rng: np.random.Generator) -> Any:
        ages = rng.exponential(size / 10, n).astype(int) % size
        return size - 1 - ages


def race_samplers(steps: Steps) -> None:
    """A full store that evicts, with an add before each draw; then the same with steps deleted."""
    step = rows(steps)[0] | {"terminated": True}
    with recordings.workspace() as folder:
        options: dict[str, Any] = {"capacity": 1_000_000, "flush_every": None, "seed": 0}
        own = dr.open(f"{folder}/own", sampler=Recent(), **options)
        uniform = dr.open(f"{folder}/uniform", **options)
        for buf in (own, uniform):
            for _ in range(220):
                buf.extend(steps)
        for case in ("no gaps", "gaps"):
            turns = {b: lambda b=b: (b.add(step), b.sample(256)) for b in (own, uniform)}
            ours, theirs = take_turns(turns, 0.05).values()  # type: ignore[arg-type]
            ages = own.ids()[-1] - own.sample(20_000).ids
            assert 0.95 < ages.mean() / 100_000 < 1.05
            print(f"A sampler of one's own, {case}: {duration(ours)} beside {duration(theirs)}.")
            for buf in (own, uniform):
                buf.delete(buf.ids()[::100])
        own.close(), uniform.close()


def race_actors(rounds: int) -> None:
    table = []
    frames = recordings.read_with_zarr(recordings.recording(recordings.PACMAN, 5000))
    for name, steps, count in (
        ("Vectors", recordings.vectors(5000), 50_000),
        ("Atari", frames, 20_000),
    ):
        ours, theirs = rates(steps, count, rounds)
        speeds = f"{ours:,.0f}", f"{theirs:,.0f}", f"{ours / theirs:.1f}"
        table.append([name, *speeds, ", ".join(map(duration, delays(steps, 6)))])
    headings = ["Steps", "`serve`, steps a second", "`Queue` and `add`", "Ratio"]
    print_table([*headings, "Delay: median, 99th percentile, most"], table)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--only", choices=["actors", "learner", "sampler"])
    given = parser.parse_args()
    if given.only in (None, "actors"):
        race_actors(given.rounds)
    if given.only in (None, "learner"):
        race_learners(recordings.vectors(5000))
    if given.only in (None, "sampler"):
        race_samplers(recordings.vectors(5000))
    print_setting()


if __name__ == "__main__":
    main()
