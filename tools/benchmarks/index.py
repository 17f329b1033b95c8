"""The index of a long store: opening it, pauses beside commits, and prioritized sequences.

The stores are kept in DISKREPLAY_BENCH_DATA. `--against FOLDER` also times the checkout of another
release, on a store that it wrote. `--only billion` takes about 20 minutes and 15 GB.
"""

import argparse
import json
import os
import shutil
import statistics
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import numpy as np

import diskreplay as dr
from tests.index.support import reads_of_page_files
from tests.support import disk_use
from tools.benchmarks import long_store, recordings
from tools.benchmarks.timing import duration, print_setting, print_table, take_turns

MODES = {"a": "Writer", "r": "Reader"}


def job(*arguments: Any, release: Path = recordings.ROOT) -> dict[str, Any]:
    command = [sys.executable, "-P", long_store.__file__, *map(str, arguments)]
    environment = os.environ | {"PYTHONPATH": str(release)}
    return json.loads(
        subprocess.run(command, env=environment, stdout=subprocess.PIPE, check=True).stdout
    )


def store(steps: int, release: Path = recordings.ROOT) -> Path:
    """A full store. What writing it took is kept beside it."""
    path = recordings.FOLDER / f"long-{steps}{'' if release == recordings.ROOT else '-other'}"
    if not path.with_suffix(".json").exists():
        shutil.rmtree(path, ignore_errors=True)
        path.with_suffix(".json").write_text(
            json.dumps(job("write", path, steps, steps, release=release))
        )
    return path


def touched_share(path: Path, mode: str) -> float:
    """Of the bytes of the commits and the page files, to open and draw a batch."""
    commits = disk_use(path / "_log/commits")
    with reads_of_page_files() as touched, dr.open(path, mode) as buffer:
        buffer.sample(long_store.BATCH)
        return (commits + sum(touched)) / (commits + disk_use(path / "_log/pages"))


def opening(options: argparse.Namespace) -> None:
    def seconds(path: Path, mode: str, runs: int, release: Path = recordings.ROOT) -> float:
        found = [job("read", path, mode, release=release) for _ in range(runs)]
        return statistics.median(
            each["cpu"] if options.cpu else each["open"] + each["first"] for each in found
        )

    short, long, rows = store(options.steps // 10), store(options.steps), []
    for mode, who in MODES.items():
        one, ten = (seconds(path, mode, options.runs) for path in (short, long))
        rows.append(
            [
                who,
                duration(one),
                duration(ten),
                f"{ten / one:.2f}",
                f"{touched_share(short, mode):.1%}",
            ]
        )
        if options.against:
            other = seconds(store(options.steps, options.against), mode, 1, options.against)
            rows[-1] += [duration(other), f"1/{other / ten:.0f}"]
    sizes = [
        f"{options.steps // 10:,} steps",
        f"{options.steps:,}",
        "Ratio",
        "Index read, of the shorter",
    ]
    print_table(
        ["Open and first batch", *sizes, *["Other release", "Ratio"] * bool(options.against)], rows
    )


def later(options: argparse.Namespace) -> None:
    """Nearly every step of these batches needs a page that is not loaded, or a shard."""
    shards = recordings.FOLDER / f"shards-{options.steps // 2}"
    if not shards.exists():
        with recordings.workspace() as folder:
            job("shards", written := Path(folder, "store"), options.steps // 2)
            written.rename(shards)
    rows = []
    for path in store(options.steps), shards:
        for release in filter(None, (recordings.ROOT, options.against)):
            job("read", path, "r", 200, release=release)  # Both find the page cache warm.
            found = job("read", path, "r", 200, release=release)
            rows.append([path.name, release.name, *map(duration, (found["first"], found["later"]))])
    print_table(["Store", "Release", "First batch", "Batches 100 to 200"], rows)


def pauses(options: argparse.Namespace) -> None:
    rows = []
    for adds in (1, 256):
        with recordings.workspace() as folder:
            copy = shutil.copytree(store(options.steps // 10), Path(folder) / "store")
            os.sync()  # Or the first commits would wait for the copy.
            found = job("train", copy, options.seconds, adds)
        slowest = ", ".join(map(duration, found["slowest"]))
        rows.append([str(adds), f"{found['calls']:,}", f"{found['added']:,}", slowest])
    headings = ["Steps added for each batch", "Calls", "Steps evicted"]
    print_table([*headings, "Slowest calls"], rows)


def sequences(options: argparse.Namespace) -> None:
    """The steps that cannot start a sequence keep priority 1, and so come to outweigh the rest."""
    ids, random = np.arange(1_000_000), np.random.default_rng(0)
    with recordings.workspace() as folder, ExitStack() as opened:
        works = {}
        for error in (1, 1e-4):
            buffer = dr.open(f"{folder}/{error}", sampler=dr.Prioritized(), flush_every=None)
            opened.enter_context(buffer).extend(
                long_store.steps_at(ids), priority=np.where(ids % 200 <= 120, error, 1)
            )

            def learn(buffer: dr.Buffer = buffer, error: float = error) -> None:
                batch = buffer.sample_sequences(32, 80)
                buffer.update_priorities(batch.start_ids, error * random.uniform(0.5, 1.5, 32))
                assert (batch.start_ids % 200 <= 120).all()

            works[f"{error:g}"] = learn
        times = take_turns(works)
    rows = [[error, duration(each), f"{each / times['1']:.2f}"] for error, each in times.items()]
    print_table(["Errors", "32 sequences of 80, drawn and updated", "Ratio"], rows)


def billion(options: argparse.Namespace) -> None:
    path = store(10 * options.steps)
    written = json.loads(path.with_suffix(".json").read_text())
    sizes = [f"{disk_use(each) / 1e9:.3g} GB" for each in (path, path / "_log/pages")]
    row = [
        f"{10 * options.steps:,}",
        *sizes,
        f"{written['cpu'] / 60:.0f} minutes",
        f"{written['heap'] / 1e6:.0f} MB",
    ]
    print_table(["Steps", "Disk", "Of that, index", "CPU to write", "Heap, writing"], [row])
    rows = []
    for mode, who in MODES.items():
        found = job("read", path, mode, 200)
        times = [duration(found[name]) for name in ("open", "first", "later")]
        rows.append([who, *times, f"{found['heap'] / 1e6:.0f} MB"])
    print_table(["", "Open", "First batch", "Batches 100 to 200", "Heap"], rows)


PARTS = {part.__name__: part for part in (opening, later, pauses, sequences, billion)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=PARTS, default=list(PARTS)[:-1])
    parser.add_argument("--against", type=Path, metavar="FOLDER")
    parser.add_argument("--steps", type=int, default=100_000_000)
    parser.add_argument(
        "--cpu", action="store_true", help="time openings by CPU, on a busy machine"
    )
    parser.add_argument("--runs", type=int, default=3, help="of each opening")
    parser.add_argument("--seconds", type=float, default=25, help="of each run for pauses")
    options = parser.parse_args()
    for name in options.only:
        PARTS[name](options)
    print_setting()


if __name__ == "__main__":
    main()
