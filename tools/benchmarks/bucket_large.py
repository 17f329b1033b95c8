"""The parts of `tools/bench bucket` in which a store is far larger than its caches."""

import asyncio
import os
import statistics
import sys
import tempfile
import time
from contextlib import contextmanager
from functools import cache, partial
from itertools import islice, product
from pathlib import Path

import av
import numpy as np

import diskreplay as dr
from tests.proxy import options_for
from tests.s3 import Server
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
    url, sizes = stored(server, f"pictures-{count}-{compression}", write, schema=schema)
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
        with tempfile.TemporaryDirectory() as folder:
            lance.write_dataset(pa.table(steps), folder)
            # With no content type, SeaweedFS gzips it, and unpacks 8 MB for each range.
            for file in filter(Path.is_file, Path(folder).rglob("*")):
                where = f"{url}/{file.relative_to(folder)}"
                server.write(where, file.read_bytes(), ContentType="application/x-lance")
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
            f"The first batch of {size}": (1, size, None),
            f"Later batches of {size}": (5, size, None),
            "One step at a time, so that none share a request": (50, 1, None),
            "The same, with `stack=4`": (50, 1, 4),
        }
        for name, (calls, n, stack) in draws.items():
            draw = partial(buffer.sample, n, stack=stack)
            requests = statistics.mean(int(traffic_of(link, draw)[0]) for _ in range(calls))
            rows.append([name, f"{requests / n / len(views):.2f}"])
    megabytes = sum(sizes.values()) / 1e6
    print(f"{count:,} steps of two H.264 cameras, {megabytes:.3g} MB, with no disk cache.\n")
    print_table(["Reading", "Requests for each camera of a step (at most 1.2)"], rows)


def bandwidth(endpoint, url, sizes):
    """Bytes a second that aiohttp gets, and drops, asking for 16 pieces of 4 MB at a time."""
    import aiohttp

    signer = Server(endpoint)
    links = {key: signer.signed_link(f"{url}/{key}") for key in sizes}
    pieces = ((key, at) for key, size in sizes.items() for at in range(0, size, 2**22))

    async def download(session):
        for key, at in pieces:
            wanted = {"Range": f"bytes={at}-{at + 2**22 - 1}"}
            async with session.get(links[key], headers=wanted, raise_for_status=True) as reply:
                async for _ in reply.content.iter_any():
                    pass

    async def download_all():
        async with aiohttp.ClientSession(read_bufsize=2**20) as session:
            await asyncio.gather(*(download(session) for _ in range(16)))

    began = time.perf_counter()
    asyncio.run(download_all())
    return sum(sizes.values()) / (time.perf_counter() - began)


def pass_rate(open_reader, count):
    """Steps a second over a whole pass of a new reader, which must visit each step once."""
    with open_reader() as buffer:
        began, batches = time.perf_counter(), []
        for start in range(0, count, BATCH):
            batch = buffer.sample(min(BATCH, count - start))
            batches.append(batch["action"])
        seconds = time.perf_counter() - began
    check(batch)
    if not np.array_equal(np.sort(np.concatenate(batches)), np.arange(count)):
        sys.exit("a pass did not visit each step once")
    return count / seconds


def passes(server, folder, quick):
    """`Epochs(pool=)`, beside the same pass over a disk and a plain download of the store."""
    count, rows = 4000 if quick else 200_000, []
    for name, codec in CODECS.items():
        url, size = picture_store(server, count, codec)
        sizes, local = server.objects(url, "Size"), folder / str(codec)
        server.download(url, local)
        # A pool counts uncompressed bytes, so it holds less than this of a compressed store.
        options = {"sampler": dr.Epochs(pool=size // 10), "cache": size // 10}

        def rate(endpoint, url=url, size=size, options=options):
            with tempfile.TemporaryDirectory(dir=folder) as empty:
                opening = partial(reader, url, endpoint, size // 10, cache_dir=empty, **options)
                return pass_rate(opening, count)

        disk = statistics.median(
            pass_rate(partial(dr.open, local, "r", **options), count) for _ in range(3)
        )
        for latency in LATENCIES:
            with reached(server, latency) as (endpoint, link):
                _, downloaded = traffic_of(link, partial(rate, link.endpoint))
                turns = [(rate(endpoint), bandwidth(endpoint, url, sizes)) for _ in range(3)]
            ours, plain = np.median(turns, axis=0) * (1, count / size)
            shown = [f"{each:,.0f}" for each in (ours, disk, plain)]
            ratios = f"{ours / min(disk, plain):.0%}", f"{downloaded / size:.2f}"
            rows.append([name, f"{latency * 1000:.0f} ms", *shown, *ratios])
            print(*rows[-1], sep=", ", file=sys.stderr)
    print(
        "Steps a second in one pass. `pool`, `cache` and the disk cache are a tenth of the store.\n"
    )
    targets = "Of the lesser (at least 70%)", "Downloads of a byte (at most 1.2)"
    print_table(["Pictures", "Added", "Bucket", "Disk", "Plain download", *targets], rows)


def index_download(server, folder, quick):
    """What a reader downloads to open a store of many steps, and to draw one batch."""
    count, rows = 400_000 if quick else 10_000_000, []

    def write(buffer):
        generator = np.random.default_rng(0)
        for numbers in np.array_split(np.arange(count), count // 100_000):
            steps = {"action": numbers, "truncated": generator.random(len(numbers)) < 1 / EPISODE}
            buffer.extend(steps, priority=generator.random(len(numbers)))

    url, sizes = stored(server, f"steps-{count}", write, sampler=dr.Prioritized())
    index = sum(
        size for key, size in sizes.items() if key.startswith(("_log/commits", "_log/pages"))
    )
    with Link(server.endpoint, LATENCIES[-1]) as link:
        for sampler, disk_cache in product([dr.Uniform(), dr.Prioritized()], [0, "10GB"]):
            options = {"sampler": sampler, "cache_dir": folder / f"{len(rows)}"}
            began, before = time.perf_counter(), link.traffic()
            # With no fields, all that is downloaded is the index.
            reader(url, link.endpoint, disk_cache, **options).sample(BATCH, fields=[])
            requests, size = np.subtract(link.traffic(), before)
            costs = str(requests), duration(time.perf_counter() - began), f"{size / 1e6:.2f}"
            rows.append([type(sampler).__name__, str(disk_cache), *costs, f"{size / index:.1%}"])
    print(f"{count:,} steps, whose index is stored in {index / 1e6:.0f} MB, with 20 ms added.\n")
    costs = ["Requests", "Time", "MB", "Of the index (under 10%)"]
    print_table(["Opening, and one batch", "Disk cache", *costs], rows)
