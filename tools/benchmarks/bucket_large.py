"""The parts of `tools/bench bucket` in which a store is far larger than its caches."""

import os
import statistics
import sys
import time
from contextlib import contextmanager
from functools import cache, partial
from itertools import islice

import av
import numpy as np

import diskreplay as dr
from tests.proxy import options_for
from tests.support import DATA
from tools.benchmarks.link import Link
from tools.benchmarks.timing import duration, print_table

BATCH = 256
LATENCIES = 0, 0.02
SIDE = 64
EPISODE = 200
FIELDS = ["picture", "action", "reward"]
CODECS = {"uncompressed": None, "default (zstd)": "auto"}


@cache
def footage():
    """The frames of a robot's camera, 480x640."""
    videos = sorted((DATA / "lerobot-v21-g1").rglob("*.mp4"))
    if not videos:
        sys.exit(f"this needs the data set lerobot-v21-g1 in {DATA}")
    with av.open(str(videos[0])) as video:
        frames = islice(video.decode(video=0), EPISODE)
        return np.stack([frame.to_ndarray(format="rgb24") for frame in frames])


def steps_at(numbers):
    """A 4 kB picture and two small fields. Each episode watches another patch of the footage."""
    green, episodes = footage()[..., 1], numbers // EPISODE
    patches = np.lib.stride_tricks.sliding_window_view(green, (SIDE, SIDE), (1, 2))
    top, left = episodes * 37 % patches.shape[1], episodes * 101 % patches.shape[2]
    pictures = patches[numbers % EPISODE % len(green), top, left]
    # SeaweedFS gzips 8 MB at a time if it looks like text, and unpacks all that for every range.
    pictures[:, :, 0] = 0
    return {"picture": pictures, "action": numbers, "reward": np.sin(numbers).astype("f4")}


def check(batch):
    expected = steps_at(np.asarray(batch["action"]))
    if not all(np.array_equal(batch[name], values) for name, values in expected.items()):
        sys.exit("a batch differs from the steps that were written")


def stored(server, name, write, **options):
    """A store's URL and its objects' sizes. A server that already has it is not written to."""
    url = f"s3://diskreplay/bench/{name}"
    if "_index/live/zarr.json" not in server.objects(url):
        with dr.open(url, "x", storage_options=server.options, flush_every=None, **options) as new:
            write(new)
    return url, server.objects(url, "Size")


def picture_store(server, count, compression):
    def write(buffer):
        for numbers in np.array_split(np.arange(count), -(-count // 10_000)):
            buffer.extend(steps_at(numbers) | {"truncated": numbers % EPISODE == EPISODE - 1})

    schema = {"picture": dr.Field((SIDE, SIDE), "uint8", compression=compression)}
    url, sizes = stored(server, f"patches-{count}-{compression}", write, schema=schema)
    return url, sum(sizes.values())


def reader(url, endpoint, disk_cache=0, **options):
    os.environ["DISKREPLAY_DISK_CACHE"] = str(disk_cache)
    return dr.open(url, "r", storage_options=options_for(endpoint), seed=0, **options)


@contextmanager
def reached(server, latency):
    """Where to time requests, and a link that counts them. With no latency, nothing is between."""
    with Link(server.endpoint, latency) as link:
        yield link.endpoint if latency else server.endpoint, link


def traffic_of(link, work):
    before = link.traffic()
    work()
    return np.subtract(link.traffic(), before)


def times_in_turns(contestants, calls, rounds):
    """Wall and CPU seconds a call, each the median over rounds. The last batch is checked."""
    times = {name: [] for name in contestants}
    for _ in range(rounds + 1):
        for name, work in contestants.items():
            began = time.perf_counter(), time.process_time()
            for _ in range(calls):
                batch = work()
            times[name].append(
                np.subtract((time.perf_counter(), time.process_time()), began) / calls
            )
            check(batch)
    return {name: np.median(each[1:], axis=0) for name, each in times.items()}


def lance_options(endpoint):
    login = options_for(endpoint)
    keys = {"aws_access_key_id": login["key"], "aws_secret_access_key": login["secret"]}
    return keys | {"aws_endpoint": endpoint, "aws_region": "us-east-1", "allow_http": "true"}


def lance_taker(server, endpoint, count):
    """Draws batches from a Lance data set of the same rows, written with Lance's defaults."""
    import lance
    import pyarrow as pa

    url, generator = f"s3://diskreplay/bench/lance-{count}", np.random.default_rng(0)
    if not server.objects(url):
        steps = steps_at(np.arange(count))
        steps["picture"] = pa.FixedSizeListArray.from_arrays(steps["picture"].ravel(), SIDE**2)
        lance.write_dataset(pa.table(steps), url, storage_options=lance_options(server.endpoint))
    dataset = lance.dataset(url, storage_options=lance_options(endpoint))

    def take():
        table = dataset.take(generator.integers(0, count, BATCH))
        pictures = table["picture"].combine_chunks().flatten().to_numpy().reshape(-1, SIDE, SIDE)
        return {"picture": pictures} | {n: table[n].to_numpy() for n in ("action", "reward")}

    return take


def random_batches(server, folder, quick):
    """Random batches with no disk cache, beside Lance's `take`."""
    count, rows = 4000 if quick else 200_000, []
    stores = {name: picture_store(server, count, codec) for name, codec in CODECS.items()}

    def contestants(endpoint):
        found = {"Lance": lance_taker(server, endpoint, count)}
        for name, (url, size) in stores.items():
            buffer = reader(url, endpoint, cache=size // 10)
            found[f"diskreplay, {name}"] = partial(buffer.sample, BATCH, fields=FIELDS)
        return found

    sizes = ", ".join(f"{size / 1e6:.0f} MB {name}" for name, (_, size) in stores.items())
    print(f"{count:,} steps of a 4 kB picture and two small fields: {sizes}.")
    print("No disk cache, and `cache` is a tenth of the store.\n")
    for latency in LATENCIES:
        with reached(server, latency) as (endpoint, link):
            times = times_in_turns(contestants(endpoint), 3, 2 if quick else 7)
            for name, work in contestants(link.endpoint).items():
                for _ in range(4):
                    requests, size = traffic_of(link, work)
                ratios = [f"{ratio:.2f}" for ratio in times[name] / times["Lance"]]
                costs = [str(requests), f"{size / 1e6:.1f}", *map(duration, times[name])]
                rows.append([f"{latency * 1000:.0f} ms", name, *costs, *ratios])
    costs = ["Requests", "MB", "Wall time", "CPU"]
    print_table(["Added", "A batch from", *costs, "Wall / Lance's", "CPU / Lance's"], rows)


def prefetching(server, folder, quick):
    """Small batches, which wait for the server and not for the cores."""
    url, size = picture_store(server, 4000 if quick else 200_000, None)
    rows = []
    with Link(server.endpoint, LATENCIES[-1]) as link:
        for depth in 0, 2, 4, 8:
            buffer = reader(url, link.endpoint, cache=size // 10)
            buffer.sample(BATCH)
            batches = buffer.batches(16, prefetch=depth)
            seconds, _ = times_in_turns({depth: partial(next, batches)}, 24, 3)[depth]
            batches.close()
            rows.append([str(depth), duration(seconds), f"{16 / seconds:,.0f}"])
    print_table(["`prefetch`, at 20 ms", "A batch of 16", "Samples a second"], rows)


def cameras(server, folder, quick):
    """Requests for steps with two H.264 cameras, a state and an action."""
    count, size, rows = (400, 8, []) if quick else (20_000, 64, [])
    views = {"left": np.s_[:, 100:340:2, :320:2], "right": np.s_[:, 100:340:2, 320::2]}

    def write(buffer):
        for start in range(0, count, EPISODE):
            numbers = np.arange(start, start + EPISODE)
            frames = np.roll(footage()[numbers % len(footage())], start // EPISODE, axis=2)
            obs = {name: frames[view] for name, view in views.items()}
            obs["state"] = np.sin(numbers[:, None] + np.arange(14)).astype("f4")
            buffer.extend({"obs": obs, "action": numbers, "truncated": numbers == numbers[-1]})

    url, sizes = stored(server, f"cameras-{count}", write, compression="h264")
    with Link(server.endpoint, LATENCIES[-1]) as link:
        buffer = reader(url, link.endpoint, cache=max(sum(sizes.values()) // 10, 2**22))
        draws = {
            "The first batch": partial(buffer.sample, size),
            "Later batches": partial(buffer.sample, size),
            "Later, `stack=2`": partial(buffer.sample, size, stack=2),
        }
        for name, draw in draws.items():
            counts = [traffic_of(link, draw)[0] for _ in range(5 if rows else 1)]
            rows.append([name, f"{statistics.mean(counts) / size / len(views):.2f}"])
    megabytes = sum(sizes.values()) / 1e6
    print(f"{count:,} steps of two H.264 cameras, {megabytes:.3g} MB, in batches of {size}.\n")
    print_table(["Reading", "Requests for each camera of a step (at most 1.2)"], rows)
