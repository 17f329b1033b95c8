"""How the time of each call and command grows when a store has ten times as much of something.

The store changes before every call, so nothing can be served from the last one's results. A call
whose result does not grow may take 2.5 times as long. One that must visit everything may take 13.
"""

import argparse
import contextlib
import statistics
import time
from collections.abc import Callable, Iterator
from itertools import count
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from typer.testing import CliRunner

import diskreplay as dr
from diskreplay import cli, health
from tools.benchmarks import recordings
from tools.benchmarks.timing import duration, print_setting, print_table

FLAT, LINEAR = 2.5, 13
EPISODE = 100

Work = Callable[[], Any]


class Case(NamedTuple):
    """`before` changes the store, and is not timed."""

    work: Work
    before: Work
    limit: float = FLAT


Cases = dict[str, Case]


_opened = contextlib.ExitStack()


def writer(path: Path, **options: Any) -> dr.Buffer:
    """It commits only when told to, and is closed before its folder is removed."""
    return _opened.enter_context(dr.open(path, flush_every=None, **options))


class Play:
    """A writer of one stream, whose steps follow from their count."""

    def __init__(self, path: Path, episode: int = EPISODE, **options: Any) -> None:
        schema = {"value": dr.Field((), "float32", mutable=True)}
        self.buffer = writer(path, schema=schema, seed=0, **options)
        self.path, self.added, self._episode = path, 0, episode

    def steps(self, size: int) -> dict[str, np.ndarray]:
        t = np.arange(self.added, self.added + size)
        self.added += size
        obs = np.stack([np.arange(t[0], t[-1] + 2)] * 4, axis=1).astype(np.float32)
        ends = t % self._episode == self._episode - 1
        own = {"t": t, "group": t // 8, "reward": np.ones(size, np.float32), "terminated": ends}
        return {"obs": obs[:-1], "next_obs": obs[1:], **own}

    def add(self, size: int = 1) -> None:
        self.buffer.extend(self.steps(size))

    def commit(self) -> None:
        self.add()
        self.buffer.flush()

    def reopen(self) -> None:
        self.buffer.close()
        self.buffer = writer(self.path)


def command(*arguments: Any) -> Work:
    """In this process, so that Python's start does not hide the growth."""

    app = cli._make_app()

    def run() -> None:
        result = CliRunner().invoke(app, list(map(str, arguments)))
        assert result.exit_code == 0, result.output

    return run


def first_batch(path: Path, **options: Any) -> Work:
    def work() -> None:
        with dr.open(path, "r") as reader:
            reader.sample(32, **options)

    return work


def store_cases(play: Play) -> Cases:
    """The calls on one full, prioritized store."""
    play.reopen()
    buffer, path, add, commit = play.buffer, play.path, play.add, play.commit
    reader, half = dr.open(path, "r"), buffer.view(episodes=buffer.episodes.ids()[::2])
    few, last = buffer.view(episodes=buffer.episodes.ids()[-1::-100]), buffer.view(last=1000)
    random, names, newest = np.random.default_rng(0), count(), buffer.ids()[-1]

    def some(size: int = 64) -> np.ndarray:
        return random.integers(newest // 2, newest, size)

    def episode() -> int:
        return int(buffer.episodes.get(buffer.sample(1).episode_ids[0], fields=[]).id)

    recent = newest - 1 - np.arange(64)
    return {
        "add": Case(lambda: (add(), len(buffer)), add),
        "extend": Case(lambda: add(1000), add),
        "sample": Case(lambda: buffer.sample(256), add),
        "sample, windows": Case(lambda: buffer.sample(256, stack=4, n_step=3), add),
        "sample_sequences": Case(lambda: buffer.sample_sequences(32, 4), add),
        "sample_groups": Case(lambda: buffer.sample_groups(32, "group"), add),
        "sample_episodes": Case(lambda: buffer.sample_episodes(4), add),
        "get": Case(lambda: buffer.get(recent), add),
        "len(episodes)": Case(lambda: len(buffer.episodes), add),
        "episodes[id]": Case(episode, add),
        "view of half the episodes, sample": Case(lambda: half.sample(256), add),
        "view of 1 episode in 100, sample": Case(lambda: few.sample(256), add),
        "view(last=1000), sample": Case(lambda: last.sample(256), add),
        "update_priorities": Case(lambda: buffer.update_priorities(some(), random.random(64)), add),
        "update": Case(lambda: buffer.update(some(), value=1), add),
        "expire": Case(lambda: buffer.expire("t", below=play.added - buffer.capacity + 2), add),
        "flush": Case(buffer.flush, add),
        "checkpoint": Case(lambda: buffer.checkpoint(f"c{next(names) % 2}"), add),
        "a reader's refresh": Case(reader.refresh, commit),
        "a reader's refresh and sample": Case(
            lambda: (reader.refresh(), reader.sample(32)), commit
        ),
        "a reader's open and sample": Case(first_batch(path), commit),
        "delete": Case(lambda: buffer.delete(some(4)), add),
        "stats": Case(buffer.stats, add),
        "ids": Case(buffer.ids, add, LINEAR),
        "episodes.table": Case(buffer.episodes.table, add, LINEAR),
        "diskreplay info": Case(command("info", path), commit),
        "diskreplay checkpoints": Case(command("checkpoints", path), commit),
        "diskreplay show": Case(command("show", path, "--ids", newest), commit),
        "diskreplay episodes": Case(command("episodes", path), commit, LINEAR),
        "diskreplay stats": Case(command("stats", path), commit, LINEAR),
        "verify": Case(lambda: health.verify(path), commit, LINEAR),
        "close and open": Case(play.reopen, add),
    }


def by_steps(path: Path, size: int) -> Cases:
    play = Play(path, capacity=size, sampler=dr.Prioritized())
    play.add(size)
    return store_cases(play)


def by_episodes(path: Path, size: int) -> Cases:
    """As many steps, in shorter episodes."""
    play = Play(path, 400_000 // size, capacity=400_000, sampler=dr.Prioritized())
    play.add(400_000)
    return store_cases(play)


def by_used_streams(path: Path, size: int) -> Cases:
    """A thousand live steps, and streams that were each used for one episode."""
    names, buffer = count(), writer(path, capacity=1000)

    def add(size: int = 1) -> None:
        steps = {"x": np.zeros(size), "terminated": np.ones(size, bool)}
        buffer.add_batch(steps, streams=[f"run-{next(names)}" for _ in range(size)])

    def commit() -> None:
        add()
        buffer.flush()

    for _ in range(size // 1000):
        add(1000)
    commit()
    return {
        "add": Case(add, add),
        "flush": Case(buffer.flush, add),
        "a reader's refresh": Case(dr.open(path, "r").refresh, commit),
        "a reader's open and sample": Case(first_batch(path), commit),
    }


def by_streams(path: Path, size: int) -> Cases:
    buffer, steps = writer(path, capacity=200_000), {"x": np.zeros((size, 8))}

    def add() -> None:
        buffer.add(x=steps["x"][0])

    for _ in range(200_000 // size):
        buffer.add_batch(steps)
    buffer.flush()
    reader = dr.open(path, "r")
    return {
        "add_batch": Case(lambda: buffer.add_batch(steps), add, LINEAR),
        "add": Case(lambda: (add(), len(buffer)), add),
        "sample": Case(lambda: buffer.sample(256, offsets={"x": [0, 1]}), add),
        "flush": Case(buffer.flush, add),
        "a reader's refresh": Case(reader.refresh, lambda: (add(), buffer.flush())),
    }


def by_fields(path: Path, size: int) -> Cases:
    random = np.random.default_rng(0)
    steps = {f"f{number}": random.random(20_000, np.float32) for number in range(size)}
    few, buffer = {name: each[:100] for name, each in steps.items()}, writer(path)
    buffer.extend(steps)
    buffer.compact()

    def add() -> None:
        buffer.add({name: column[0] for name, column in few.items()})

    return {
        "extend": Case(lambda: buffer.extend(few), add, LINEAR),
        "sample": Case(lambda: buffer.sample(256), add, LINEAR),
        "sample of one field": Case(
            lambda: buffer.sample(256, fields="f0"), lambda: (add(), len(buffer))
        ),
        "flush": Case(buffer.flush, add, LINEAR),
    }


def by_mutable_width(path: Path, size: int) -> Cases:
    with dr.open(path, schema={"wide": dr.Field((size,), "float32", mutable=True)}) as buffer:
        wide = np.random.default_rng(0).random((20_000, size), np.float32)
        buffer.extend({"action": np.arange(20_000), "wide": wide})
    return {
        "a reader's open and sample of another field": Case(first_batch(path, fields="action"), int)
    }


def by_checkpoints(path: Path, size: int) -> Cases:
    play, names = Play(path), count()
    for _ in range(size):
        play.add()
        play.buffer.checkpoint(str(next(names)))
    return {
        "flush": Case(play.buffer.flush, play.add),
        "checkpoint": Case(lambda: play.buffer.checkpoint("latest"), play.add),
        "a reader's refresh": Case(dr.open(path, "r").refresh, play.commit),
        "checkpoints": Case(lambda: play.buffer.checkpoints, play.add, LINEAR),
        "diskreplay info": Case(command("info", path), play.commit, LINEAR),
    }


def by_stores(path: Path, size: int) -> Cases:
    plays = [Play(path / str(number)) for number in range(size)]
    for play in plays:
        play.add(1000)
        play.buffer.flush()
    many, commit = dr.open_many(path, refresh_every=None), plays[0].commit
    return {
        "sample of 8": Case(lambda: many.sample(8), lambda: (commit(), many.refresh())),
        "refresh": Case(many.refresh, commit, LINEAR),
        "open_many": Case(lambda: dr.open_many(path).close(), commit, LINEAR),
        "diskreplay info": Case(command("info", path), commit, LINEAR),
    }


SIZES = {
    "steps": (by_steps, 100_000),
    "episodes": (by_episodes, 4000),
    "used-streams": (by_used_streams, 50_000),
    "streams": (by_streams, 1000),
    "fields": (by_fields, 30),
    "mutable-width": (by_mutable_width, 77),
    "checkpoints": (by_checkpoints, 200),
    "stores": (by_stores, 10),
}


def timed(cases: list[Case], seconds: float) -> list[float]:
    """Each one's median CPU time, which no wait for the disk dilutes. The cases take turns.

    The first third of the calls only warm up, as a reopened store loads its index during them.
    """
    times: list[list[float]] = [[] for _ in cases]
    end = time.perf_counter() + seconds
    while len(times[0]) < (4 if sum(times[0]) > 0.1 else 24) or (
        time.perf_counter() < end and len(times[0]) < 200
    ):
        for case, own in zip(cases, times, strict=True):
            case.before()
            start = time.process_time()
            case.work()
            own.append(time.process_time() - start)
    return [statistics.median(own[len(own) // 3 :]) for own in times]


def rows_of(name: str, folder: Path, seconds: float, calls: str) -> Iterator[list[str]]:
    build, size = SIZES[name]
    small, large = (build(folder / str(each), each) for each in (size, 10 * size))
    for call in filter(lambda call: calls in call, small):
        one, ten = timed([small[call], large[call]], seconds)
        verdict = "" if ten / one <= small[call].limit else "over"
        numbers = [duration(one), duration(ten), f"{ten / one:.1f}", f"{small[call].limit:g}"]
        yield [f"{size:,} {name}", call, *numbers, verdict]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=SIZES, default=list(SIZES))
    parser.add_argument("--calls", default="", help="time only the calls whose names hold this")
    parser.add_argument("--seconds", type=float, default=0.5, help="for each call")
    options = parser.parse_args()
    for name in options.only:
        with recordings.workspace() as folder, _opened:
            rows = list(rows_of(name, Path(folder), options.seconds, options.calls))
        print_table(["Size", "Call", "Time", "At 10 times", "Ratio", "Limit", ""], rows)
    print_setting()


if __name__ == "__main__":
    main()
