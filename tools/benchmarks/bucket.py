"""Reading from a bucket: through the disk cache, at random beside Lance, and in pooled passes.

Needs SeaweedFS: `weed` on PATH, or DISKREPLAY_WEED, or a server at DISKREPLAY_SEAWEED_URL.
"""

import argparse
import hashlib
import os
import subprocess
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

import numpy as np

import diskreplay as dr
from tests.s3 import Proxy, seaweed
from tests.support import disk_use, stay_on_loopback
from tools.benchmarks import bucket_large
from tools.benchmarks.timing import duration, print_setting, print_table, take_turns

GAME = "ALE/MsPacman-v5"
LATENCY = 0.02
BATCH = 256
UPDATES = 5


def draw(buffer):
    return buffer.sample(BATCH, stack=4, n_step=3)


def digest(batch):
    arrays = [batch.ids, batch.weights, *(batch[name] for name in sorted(batch))]
    return hashlib.sha256(b"".join(array.tobytes() for array in arrays)).digest()


def train(buffer, updates):
    for _ in range(updates):
        batch = draw(buffer)
        buffer.update_priorities(batch.ids, abs(batch["reward"]) + batch["action"])
        yield digest(batch)


def collect(server, steps):
    url = server.new_url()
    command = [sys.executable, "-m", "diskreplay", "collect", GAME, url, f"--steps={steps}"]
    environ = os.environ | {"AWS_ENDPOINT_URL": server.endpoint}
    subprocess.run([*command, "--seed=0"], env=environ, check=True, stdout=subprocess.DEVNULL)
    return url


def check_resume(url, proxy, local, folder):
    """A run that stops, and starts again with an empty cache folder, beside an unbroken one."""
    with dr.open(local, sampler=dr.Prioritized()) as buffer:
        expected = list(train(buffer, 2 * UPDATES))
    found = []
    for cache in folder / "before", folder / "after":
        options = {"storage_options": proxy.options, "cache_dir": cache}
        with dr.open(url, sampler=dr.Prioritized(), **options) as buffer:
            found += train(buffer, UPDATES)
    if found != expected:
        sys.exit("the resumed run differs from the unbroken one")
    print(f"Resume from an empty cache folder is exact: {len(found)} batches match bit for bit.\n")


def measure(name, buffer, twin, proxy, batches):
    """A row of the table. `twin` reads a local copy with the same seed, to check every batch."""
    proxy.requests.clear()
    proxy.sent = seconds = 0
    for _ in range(batches):
        start = time.perf_counter()
        batch = draw(buffer)
        seconds += time.perf_counter() - start
        if digest(batch) != digest(draw(twin)):
            sys.exit(f"{name}: a batch differs from the local copy's")
    requests, megabytes = len(proxy.requests) / batches, proxy.sent / batches / 1e6
    speed = BATCH * batches / seconds
    return [
        name,
        f"{requests:.3g}",
        f"{megabytes:.3g}",
        duration(seconds / batches),
        f"{speed:,.0f}",
    ]


def reading_rows(url, proxy, local, folder, batches):
    def readers(where, cache, bound):
        os.environ["DISKREPLAY_DISK_CACHE"] = str(bound)
        options = {"sampler": dr.Uniform(), "seed": 0}
        reach = {"storage_options": proxy.options, "cache_dir": folder / cache}
        return dr.open(where, "r", **options, **reach), dr.open(local, "r", **options), proxy

    size = disk_use(local)
    roomy = readers(url, "roomy", "10GB")
    yield measure("Cold: the first batch", *roomy, 1)
    yield measure("The next 4", *roomy, 4)
    yield measure("Warm", *roomy, 4 * batches)
    yield measure("Warm folder, new reader: the first batch", *readers(url, "roomy", "10GB"), 1)
    for name, bound in ("Cache of a quarter of the store", size // 4), ("No disk cache", 0):
        tight = readers(url, name, bound)
        measure(name, *tight, 3)
        yield measure(name, *tight, batches)
    yield measure("A local copy", *readers(str(local), "unused", 0), 4 * batches)


def compare_warm(url, proxy, local, folder):
    """A bucket whose disk cache holds the whole store, and a disk, taking turns."""
    os.environ["DISKREPLAY_DISK_CACHE"] = "10GB"
    reach = {"storage_options": proxy.options, "cache_dir": folder / "roomy"}
    buffers = {"bucket": dr.open(url, "r", **reach), "disk": dr.open(local, "r")}
    for some in np.array_split(buffers["bucket"].ids(), 100):
        buffers["bucket"].get(some)
    draws = {
        "Stacked frames": draw,
        "Small fields": lambda buffer: buffer.sample(BATCH, fields=["action", "reward"]),
    }
    rows = []
    for name, call in draws.items():
        bucket, disk = take_turns({k: partial(call, each) for k, each in buffers.items()}).values()
        rows.append([name, duration(bucket), duration(disk), f"{bucket / disk:.2f}"])
    print_table(["A batch of", "Warm bucket", "Disk", "Ratio (at most 1.3)"], rows)


def disk_cache(server, folder, quick):
    """Atari frames: exact resume, then reading as the disk cache warms."""
    steps, batches = (3000, 2) if quick else (100_000, 10)
    url, local = collect(server, steps), folder / "local"
    server.download(url, local)
    with Proxy(server.endpoint, LATENCY) as proxy:
        print(f"{steps:,} steps of {GAME}, {disk_use(local) / 1e6:.3g} MB, on SeaweedFS with")
        print(f"{LATENCY * 1000:.0f} ms added to each request.")
        check_resume(url, proxy, local, folder)
        headings = ["Reading", "Requests a batch", "MB a batch", "Time a batch", "Samples a second"]
        print_table(headings, list(reading_rows(url, proxy, local, folder, batches)))
        compare_warm(url, proxy, local, folder)


PARTS = {
    "cache": disk_cache,
    "random": bucket_large.random_batches,
    "prefetch": bucket_large.prefetching,
    "cameras": bucket_large.cameras,
    "passes": bucket_large.passes,
    "index": bucket_large.index_download,
}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=PARTS, default=PARTS, help="run these parts")
    parser.add_argument("--quick", action="store_true", help="small stores, to try the tool")
    arguments = parser.parse_args()
    stay_on_loopback(os.environ)
    print_setting("s3fs", "botocore", "pylance")
    with seaweed() as server:
        for part in arguments.only:
            with tempfile.TemporaryDirectory() as folder:
                os.environ["XDG_CACHE_HOME"] = folder
                os.environ.pop("DISKREPLAY_DISK_CACHE", None)
                PARTS[part](server, Path(folder), arguments.quick)


if __name__ == "__main__":
    main()
