"""The rows of the speed table that use vectors."""

import itertools
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
from torchrl.data import SliceSampler

import diskreplay as dr
from tools.benchmarks import peers, recordings
from tools.benchmarks.peers import BATCH
from tools.benchmarks.recordings import Steps
from tools.benchmarks.results import Race, Remark, Result
from tools.benchmarks.timing import Work, duration, take_turns

ENVIRONMENTS = 4096
# Adds are timed in runs, long enough to hold their share of sealing and indexing.
ADDS_A_CALL = 10_000

FIRST_RUN = """
import sys, tempfile, numpy as np, diskreplay as dr
with dr.open(tempfile.mkdtemp(dir=sys.argv[1]), sampler=dr.Prioritized()) as buf:
    for step in range(300):
        buf.add(obs=np.full(4, step), action=0, reward=1.0, next_obs=np.full(4, step + 1))
    batch = buf.sample(32)
    assert (batch["obs"][:, 0] == batch.ids).all()
"""


def start(folder: Path, count: int) -> Iterator[Result]:
    """Each in a new process, with a new cache folder."""

    def run(code: str) -> None:
        settings = os.environ | {"XDG_CACHE_HOME": tempfile.mkdtemp(dir=folder)}
        subprocess.run([sys.executable, "-c", code, folder], env=settings, check=True)

    calls = {"diskreplay": lambda: run(FIRST_RUN), "`import zarr`": lambda: run("import zarr")}
    work = "Import, 300 adds, a prioritized batch and a close"
    yield Race(work, take_turns(calls), "`import zarr`", 2, calls["diskreplay"])


def draws(folder: Path, count: int) -> Iterator[Result]:
    steps = peers.numbered(recordings.vectors(count))
    errors = np.random.default_rng(0).uniform(0.1, 2, BATCH)
    for is_prioritized in (False, True):
        sampler = dr.Prioritized() if is_prioritized else dr.Uniform()
        cpprb = peers.cpprb_buffer(steps, count, is_prioritized)
        cpprb.add(**steps)
        with _filled(folder / type(sampler).__name__, steps, sampler=sampler) as buf:
            for n in [BATCH] if is_prioritized else [32, BATCH]:
                calls = _drawing(buf, cpprb, errors if is_prioritized else None, n)
                for call in calls.values():
                    _check(steps, call())
                work = "prioritized draw and update" if is_prioritized else f"uniform draw of {n}"
                most, ours = 0.4 if is_prioritized else 0.6, calls["diskreplay"]
                yield Race(f"Vectors, {work}", take_turns(calls), "cpprb", most, ours)


def sequences(folder: Path, count: int) -> Iterator[Result]:
    steps = peers.numbered(recordings.vectors(count))
    sampler = SliceSampler(slice_len=64, end_key="truncated", truncated_key=None, cache_values=True)
    torchrl = peers.torchrl_buffer(folder / "torchrl", count, sampler=sampler, batch_size=16 * 64)
    torchrl.extend(peers.tensordict(steps))
    with _filled(folder / "store", steps) as buf:
        calls = {
            "diskreplay": lambda: buf.sample_sequences(16, 64),
            "TorchRL": lambda: torchrl.sample().reshape(16, 64),
        }
        for batch in (call() for call in calls.values()):
            _check(steps, batch)
            assert (np.diff(batch["reward"]) == 1).all()
        work = "Vectors, 16 sequences of 64"
        yield Race(work, take_turns(calls), "TorchRL", 0.2, calls["diskreplay"])


def goals(folder: Path, count: int) -> Iterator[Result]:
    """The episodes have 1,000 steps. Eight environments take turns, so their steps lie apart."""
    steps, random = peers.numbered(recordings.vectors(count)), np.random.default_rng(0)
    with dr.open(folder / "store") as buf:
        by_time = {k: v.reshape(8, -1, *v.shape[1:]).swapaxes(0, 1) for k, v in steps.items()}
        buf.add_rollout(by_time, autoreset="disabled")
    with dr.open(folder / "store") as buf:

        def with_goals() -> Any:
            batch, by = buf.sample(1024), random.geometric(0.01, 1024)
            return batch, by, buf.get(buf.shift(batch.ids, by), fields=["obs"])

        _warm(buf)
        batch, by, found = with_goals()
        numbers = peers.numbers_in(batch["reward"])
        assert np.array_equal(
            found["obs"], steps["obs"][np.minimum(numbers + by, numbers // 1000 * 1000 + 999)]
        )
        times = take_turns({"diskreplay": with_goals, "a plain batch": lambda: buf.sample(1024)})
        yield Race("1,024 vectors with future goals", times, "a plain batch", 3, with_goals)


def single_adds(folder: Path, count: int) -> Iterator[Result]:
    steps = recordings.vectors(count)
    rows = _rows(steps, ADDS_A_CALL)
    sb3, cpprb = peers.sb3_buffer(steps, count), peers.cpprb_buffer(steps, count)
    names = "obs", "next_obs", "action", "reward", "terminated"
    vector_rows = [[*(np.asarray(row[name])[None] for name in names), [{}]] for row in rows]
    with dr.open(folder / "store", capacity=count) as buf:
        calls = {
            "diskreplay": lambda: [buf.add(**row) for row in rows],
            "Stable-Baselines3": lambda: [sb3.add(*row) for row in vector_rows],
            "cpprb": lambda: [cpprb.add(**row) for row in rows],
        }
        times = {name: each / len(rows) for name, each in take_turns(calls, 0.5).items()}
        assert np.array_equal(buf.get(buf.ids()[-len(rows) :])["obs"], steps["obs"][: len(rows)])
        again = itertools.cycle(rows)
        for peer, most in (("cpprb", 0.25), ("Stable-Baselines3", 1.5)):
            yield Race("One `add`", times, peer, most, lambda: buf.add(**next(again)))


def batch_adds(folder: Path, count: int) -> Iterator[Result]:
    """Each environment plays its own stretch of the recording."""
    steps, length = recordings.vectors(count), count // ENVIRONMENTS
    firsts = np.arange(ENVIRONMENTS) * length
    batches = [{name: v[firsts + t] for name, v in steps.items()} for t in range(length)]
    ours, theirs = itertools.cycle(batches), itertools.cycle(map(peers.tensordict, batches))
    torchrl = peers.torchrl_buffer(folder / "torchrl", count)
    with dr.open(folder / "store", capacity=count) as buf:
        calls = {
            "diskreplay": lambda: buf.add_batch(next(ours), autoreset="disabled"),
            "TorchRL": lambda: torchrl.extend(next(theirs)),
        }
        times = take_turns(calls, seconds=0.5)
        assert np.array_equal(buf.get(buf.add_batch(last := next(ours)))["obs"], last["obs"])
        yield Race("`add_batch` of 4,096", times, "TorchRL", 2.5, calls["diskreplay"])


def growth(folder: Path, count: int) -> Iterator[Result]:
    """The larger store repeats the recording."""
    steps = peers.numbered(recordings.vectors(count))
    rows, thousand = _rows(steps, ADDS_A_CALL), {name: v[:1000] for name, v in steps.items()}
    small = _filled(folder / "small", steps, flush_every=None)
    large = _filled(folder / "large", steps, repeats=10, flush_every=None)
    works: dict[str, Callable[[dr.Buffer], Any]] = {
        "draw": lambda buf: buf.sample(BATCH),
        "commit of 1,000 steps": lambda buf: (buf.extend(thousand), buf.flush()),
        "add": lambda buf: [buf.add(**row) for row in rows],
    }
    with small, large:
        _warm(small)  # The system may have dropped its pages while the other was filled.
        _check(steps, large.sample(BATCH))
        for name, work in works.items():
            sizes = {"diskreplay": large, "a tenth of the steps": small}
            calls = {label: lambda b=buf, w=work: w(b) for label, buf in sizes.items()}
            times = {
                k: v / (len(rows) if name == "add" else 1) for k, v in take_turns(calls).items()
            }
            label = f"{10 * count:,} steps: {name}"
            yield Race(label, times, "a tenth of the steps", 2, calls["diskreplay"])


def training(folder: Path, count: int) -> Iterator[Result]:
    """Full and evicting, with a commit each second: four adds, a draw and an update a turn."""
    steps = recordings.vectors(count)
    rows, errors = _rows(steps, ADDS_A_CALL), np.random.default_rng(0).uniform(0.1, 2, BATCH)
    cpprb = peers.cpprb_buffer(steps, count, prioritized=True)
    cpprb.add(**steps)
    with _filled(folder / "store", steps, sampler=dr.Prioritized(), flush_every=1.0) as buf:
        learn, turns = _drawing(buf, cpprb, errors), {"diskreplay": [], "cpprb": []}
        for _ in range(max(count // 100_000, 1)):
            for name, target in (("diskreplay", buf), ("cpprb", cpprb)):
                for first in range(0, len(rows), 4):
                    start = time.perf_counter()
                    for row in rows[first : first + 4]:
                        target.add(**row)
                    learn[name]()
                    turns[name].append(time.perf_counter() - start)
    for label, summary in (("mean", np.mean), ("99th percentile", lambda t: np.percentile(t, 99))):
        ours, theirs = (summary(each[100:]) for each in turns.values())
        cells = duration(ours), f"cpprb {duration(theirs)}", f"{ours / theirs:.2g}"
        yield Remark(f"Training turn, {label}", *cells)


def _filled(path: Path, steps: Steps, repeats: int = 1, **options: Any) -> dr.Buffer:
    """A writer whose steps are all in segments on disk, and whose capacity they fill."""
    with dr.open(path, capacity=repeats * len(steps["obs"]), seed=0) as buf:
        for _ in range(repeats):
            buf.extend(steps)
    buf = dr.open(path, **options)
    _warm(buf, repeats)
    return buf


def _warm(buf: dr.Buffer, repeats: int = 1) -> None:
    for ids in np.array_split(buf.ids(), 10 * repeats):  # Warm the page cache, as a peer's is.
        buf.get(ids)
    for _ in range(100 * repeats):  # These load the pages of the index that count uses.
        buf.sample(BATCH)


def _rows(steps: Steps, count: int) -> list[dict[str, Any]]:
    """Steps as an environment gives them: arrays, and Python scalars."""
    columns = {
        name: list(v[:count]) if v.ndim > 1 else v[:count].tolist() for name, v in steps.items()
    }
    return [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]


def _drawing(buf: dr.Buffer, cpprb: Any, errors: Any, n: int = BATCH) -> dict[str, Work]:
    if errors is None:
        return {"diskreplay": lambda: buf.sample(n), "cpprb": lambda: cpprb.sample(n)}

    def ours() -> Any:
        buf.update_priorities((batch := buf.sample(n)).ids, errors)
        return batch

    def theirs() -> Any:
        cpprb.update_priorities((batch := cpprb.sample(n, beta=0.4))["indexes"], errors)
        return batch

    return {"diskreplay": ours, "cpprb": theirs}


def _check(steps: Steps, batch: Any) -> None:
    chosen = peers.numbers_in(batch["reward"])
    for name in ("obs", "action", "next_obs"):
        assert np.array_equal(np.reshape(batch[name], (len(chosen), -1)), steps[name][chosen])
