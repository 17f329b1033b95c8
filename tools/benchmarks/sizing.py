"""Measure what a step, a commit and a draw cost, and scale that to a fleet of collectors.

Requests are counted by a proxy in front of a local S3 server. Times are this process's CPU time.
"""

import argparse
import math
import os
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

import diskreplay as dr
from diskreplay.view import store_of
from tests import s3
from tests.support import stay_on_loopback
from tools.benchmarks import recordings
from tools.benchmarks.recordings import Steps
from tools.benchmarks.timing import duration, print_setting, print_table

BATCH = 256
COMMIT_SECONDS = 5
STEPS_A_SECOND = 1000  # Of one collector.
BUCKET_READS_A_SECOND = 5500  # What S3 is said to allow under one prefix.


class Costs(NamedTuple):
    """Of one kind of step. A *cold* draw is the first from its shards."""

    stored_bytes: float
    files_a_step: float
    commit_writes: float
    commit_reads: float
    commit_bytes: float
    refresh_requests: float
    cold_requests: float
    warm_requests: float
    draw_bytes: float
    request_seconds: float
    local_seconds: float


class IndexCosts(NamedTuple):
    """The bytes are for one step that is loaded, and the seconds for one store."""

    plain_bytes: float
    prioritized_bytes: float
    open_seconds: float
    refresh_seconds: float
    prioritized_refresh_seconds: float


def cpu_seconds(work: Callable[[], Any], calls: int = 1) -> float:
    start = time.process_time()
    for _ in range(calls):
        work()
    return (time.process_time() - start) / calls


def part(steps: Steps, start: int, count: int) -> Steps:
    """The recording, repeated for as long as is asked."""
    rows = np.arange(start, start + count) % len(steps["reward"])
    return {name: column[rows] for name, column in steps.items()}


def index_costs(count: int, folder: Path) -> IndexCosts:
    steps = {"action": np.zeros(count, np.uint8), "truncated": np.arange(count) % 1000 == 999}
    with dr.open(folder / "index", flush_every=None) as writer:
        writer.extend(steps)
        writer.flush()
        tables = store_of(writer).run(lambda state: state.index.step_tables())
        plain = sum(table.data.itemsize for table in tables)
        prioritized = plain + 8 + 8 * 9 / 7  # A leaf, and two numbers for each inner node.

        def following(sampler: Any) -> float:
            many, spent = dr.open_many(folder / "index", sampler=sampler, refresh_every=None), []
            for _ in range(6):
                writer.extend({name: column[:1000] for name, column in steps.items()})
                writer.flush()
                spent.append(cpu_seconds(lambda: (many.refresh(), many.sample(1))))
            return float(np.median(spent[1:]))

        refreshing = following(dr.Uniform()), following(dr.Prioritized())
    opening = cpu_seconds(lambda: dr.open_many(folder / "index").close(), 3)
    return IndexCosts(plain, prioritized, opening, *refreshing)


def write_costs(steps: Steps, commits: int, url: str, proxy: Any) -> tuple[float, ...]:
    """A collector's writes, reads and uploads for a commit, and a learner's requests to follow."""
    size = COMMIT_SECONDS * STEPS_A_SECOND
    writes = reads = follows = uploaded = 0
    seen: dict[str, int] = {}
    with dr.open(url, storage_options=proxy.options, flush_every=None) as writer:
        many = dr.open_many(url, storage_options=proxy.options, refresh_every=None)
        for commit in range(commits):
            proxy.requests.clear()
            writer.extend(part(steps, commit * size, size))
            writer.flush()
            writes += len(proxy.requests) - proxy.count("GET")
            reads += proxy.count("GET")
            listed = store_of(writer).backend.list()
            uploaded += sum(each for key, each in listed.items() if key not in seen)
            seen |= listed
            proxy.requests.clear()
            many.refresh()
            follows += len(proxy.requests) - proxy.count(None, "lease")
    return tuple(total / commits for total in (writes, reads, uploaded, follows))


def read_costs(url: str, window: dict[str, int], server: Any, proxy: Any) -> tuple[float, ...]:
    """Steps are read one at a time, since in a huge store no two of a batch share a request.

    Nor would any field of it fit in `cache`, so there is none.
    """
    with dr.open(url, "r", cache=0, storage_options=proxy.options) as reader:
        chosen = reader.ids()[100:4000:130]
        requests, sent = [], proxy.sent
        for step in chosen:
            proxy.requests.clear()
            reader.get([step], **window)
            requests.append(len(proxy.requests))
            sent = proxy.sent if len(requests) == 1 else sent
        fetched = (proxy.sent - sent) / (len(chosen) - 1)
    with dr.open(url, "r", cache=0, storage_options=server.options) as reader:
        reader.get(chosen[:1], **window)
        spent = cpu_seconds(lambda: [reader.get([step], **window) for step in chosen[1:]])
    return requests[0], float(np.mean(requests[1:])), fetched, spent / sum(requests[1:])


def local_seconds(steps: Steps, window: dict[str, int], stores: int, folder: Path) -> float:
    """A batch from many stores in the page cache."""
    for number in range(stores):
        with dr.open(folder / str(number)) as writer:
            writer.extend(part(steps, 500 * number, 500))
    with dr.open_many(folder, seed=0, refresh_every=None) as many:
        batch = many.sample(BATCH)
        rows = 500 * (batch.ids >> 52) + batch.ids % 2**52
        assert (batch["obs"] == steps["obs"][rows % len(steps["obs"])]).all()
        cpu_seconds(lambda: many.sample(BATCH, **window), 10)
        return cpu_seconds(lambda: many.sample(BATCH, **window), 30)


def measure(steps: Steps, window: dict[str, int], options: Any, server: Any) -> Costs:
    url = server.new_url()
    with s3.Proxy(server.endpoint) as proxy, recordings.workspace() as folder:
        writing = write_costs(steps, 3 if options.quick else 27, url, proxy)
        reading = read_costs(url, window, server, proxy)
        local = local_seconds(steps, window, options.collectors, Path(folder))
    with dr.open(url, "r", storage_options=server.options) as reader:
        listed = store_of(reader).backend.list()
        stored = sum(size for key, size in listed.items() if not key.startswith(("_log", "_index")))
        catalog = store_of(reader).run(lambda state: state.catalog)
        files = len(catalog.specs) / catalog.segment_rows
        return Costs(stored / len(reader), files, *writing, *reading, local)


def amount(value: float, unit: str = "") -> str:
    power = min(max(math.floor(math.log10(value) / 3), 0), 4) if value else 0
    prefix = (
        ["", "k", "M", "G", "T"] if unit else ["", "thousand", "million", "billion", "trillion"]
    )
    return f"{float(f'{value / 1000**power:.3g}'):g} {prefix[power]}{unit}".strip()


def measured_rows(costs: Costs, index: IndexCosts, stores: int) -> dict[str, str]:
    return {
        "Step data, a step": amount(costs.stored_bytes, "B"),
        "Index, a step": amount(index.plain_bytes, "B"),
        "Index with priorities and their tree, a step": amount(index.prioritized_bytes, "B"),
        "A commit: PUT and DELETE requests": amount(costs.commit_writes),
        "A commit: GET and LIST requests": amount(costs.commit_reads),
        "A commit: upload": amount(costs.commit_bytes, "B"),
        "Following a commit: requests": amount(costs.refresh_requests),
        "A drawn step, first from its shards: requests": amount(costs.cold_requests),
        "A drawn step, later: requests": amount(costs.warm_requests),
        "A drawn step, later: download": amount(costs.draw_bytes, "B"),
        "CPU for a request": duration(costs.request_seconds),
        f"CPU for a batch of {BATCH} from {stores} local stores": duration(costs.local_seconds),
        "CPU to open a store": duration(index.open_seconds),
        "CPU to follow a commit": duration(index.refresh_seconds),
        "The same with priorities": duration(index.prioritized_refresh_seconds),
    }


def estimated_rows(costs: Costs, index: IndexCosts, stores: int, total: int) -> dict[str, str]:
    commits = stores / COMMIT_SECONDS
    return {
        "Time to collect": f"{total / stores / STEPS_A_SECOND / 3600:.3g} hours",
        "Step data": amount(total * costs.stored_bytes, "B"),
        "Objects": amount(total * costs.files_a_step),
        "Index once all is loaded, at one collector": amount(
            total / stores * index.plain_bytes, "B"
        ),
        "The same at a learner that opens every store": amount(total * index.plain_bytes, "B"),
        "The same with priorities": amount(total * index.prioritized_bytes, "B"),
        "Collectors' requests a second": amount(
            commits * (costs.commit_writes + costs.commit_reads)
        ),
        "Collectors' upload a second": amount(commits * costs.commit_bytes, "B"),
        "Requests a second to follow every commit": amount(commits * costs.refresh_requests),
        f"Requests for a batch of {BATCH}": amount(BATCH * costs.warm_requests),
        "Steps drawn a second from the bucket, a learner process": amount(
            1 / (costs.warm_requests * costs.request_seconds)
        ),
        f"The same for all learners, at {BUCKET_READS_A_SECOND:,} reads a second": amount(
            BUCKET_READS_A_SECOND / costs.warm_requests
        ),
        "Steps drawn a second from local copies in RAM, a core": amount(
            BATCH / costs.local_seconds
        ),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true", help="measure on less data")
    parser.add_argument("--collectors", type=int, default=100)
    parser.add_argument("--steps", type=float, default=1e10, help="in all the stores")
    options = parser.parse_args()
    stay_on_loopback(os.environ)
    os.environ["DISKREPLAY_DISK_CACHE"] = "0"  # At this size nearly every draw would miss it.
    count = 4096 if options.quick else 16384
    frames = recordings.read_with_zarr(recordings.recording(recordings.PACMAN, count))
    kinds = [(frames, {"stack": 4, "n_step": 3}), (recordings.vectors(count), {})]
    with recordings.workspace() as folder, s3.moto() as server:
        index = index_costs(10**6 if options.quick else 10**7, Path(folder))
        costs = [measure(steps, window, options, server) for steps, window in kinds]
    print_setting("s3fs", "moto")
    stores, total = options.collectors, int(options.steps)
    tables = {
        "Measured": [measured_rows(each, index, stores) for each in costs],
        f"Estimated: {stores} collectors, {amount(total)} steps": [
            estimated_rows(each, index, stores, total) for each in costs
        ],
    }
    for title, columns in tables.items():
        rows = [[name, *(column[name] for column in columns)] for name in columns[0]]
        print_table([title, "Ms. Pac-Man frames", "HalfCheetah vectors"], rows)


if __name__ == "__main__":
    main()
