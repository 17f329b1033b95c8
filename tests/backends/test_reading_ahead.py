"""Requests that are made before their batch: by `batches(prefetch=)`, and by `Epochs(pool=)`."""

import math
import sys
import time
from itertools import islice

import numpy as np
import pytest

import diskreplay as dr
from tests.backends.steps import check, fill, noise
from tests.support import episode

COUNT = 3000
FRAMES = noise(COUNT, 4096)


@pytest.fixture(autouse=True)
def no_disk_cache(monkeypatch):
    monkeypatch.setenv("DISKREPLAY_DISK_CACHE", "0")


@pytest.fixture
def frames(real_bucket, monkeypatch):
    """Three segments of steps with a large field, a ragged one and small ones."""
    monkeypatch.setattr("diskreplay.storage.array.MAX_SEGMENT_ROWS", 1024)
    with real_bucket.open_elsewhere(schema={"list": dr.Field((None,), "uint8")}) as buffer:
        for start in range(0, COUNT, 100):
            lists = [FRAMES[at, : at % 700] for at in range(start, start + 100)]
            buffer.extend(episode(start, 100) | {"frame": FRAMES[start:][:100], "list": lists})
    return real_bucket


def verify(batch):
    assert np.array_equal(batch["frame"], FRAMES[batch["action"]])
    assert np.array_equal(batch.lengths["list"], batch["action"] % 700)
    assert np.array_equal(batch["list"].max(axis=-1), (batch["frame"] * is_listed(batch)).max(-1))
    return check(batch)


def is_listed(batch):
    return np.arange(4096) < batch["action"][..., None] % 700


def eventually(condition):
    deadline = time.monotonic() + 20
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def test_several_batches_are_in_flight_and_hold_no_lock(frames):
    reader, proxy = frames.open("r", seed=0), frames.proxy
    reader.sample(256)
    batches = reader.batches(1, prefetch=6)
    verify(next(batches))
    eventually(lambda: not proxy.under_way)
    stuck = proxy.inject("hold", "GET", "/frame/c", times=math.inf)
    for _ in range(5):
        verify(next(batches))
    eventually(lambda: stuck.hits >= 5)
    assert reader.get(reader.ids()[:3], fields=["action"])["action"].tolist() == [0, 1, 2]
    proxy.heal()
    assert len([verify(batch) for batch in islice(batches, 8)]) == 8


@pytest.mark.parametrize("sampler", [dr.Prioritized(beta_steps=9), dr.Epochs(), dr.Epochs("1MB")])
@pytest.mark.parametrize("options", [{"replace": False}, {"length": 3, "burn_in": 0}], ids=str)
def test_prefetching_changes_no_draw_and_repeats_no_request(frames, sampler, options):
    found = []
    for depth in 0, 3:
        reader = frames.open("r", sampler=sampler, seed=0)
        frames.proxy.requests.clear()
        batches = [verify(b) for b in islice(reader.batches(8, prefetch=depth, **options), 10)]
        found.append([(batch.ids.tolist(), batch.weights.tolist()) for batch in batches])
        assert frames.proxy.count("GET", "/frame/c") <= 3 + 8 * (10 + depth)
    assert found[0] == found[1]


def test_a_mix_of_a_bucket_and_a_set_keeps_its_shares_and_its_draws(frames, tmp_path):
    frames.server.download(frames.url, tmp_path / "copy")
    found = []
    for depth in 0, 3:
        places = [frames.url, str(tmp_path / "copy")]
        many = dr.open_many(places, storage_options=frames.server.options, seed=1)
        both = dr.mix([frames.open("r", seed=0), many], [0.3, 0.7])
        found.append([verify(b).ids.tolist() for b in islice(both.batches(5, prefetch=depth), 8)])
    assert found[0] == found[1]


def test_steps_that_go_while_their_batch_is_in_flight_are_replaced(real_bucket, tiny):
    with real_bucket.open(capacity=60, seed=0) as buffer:
        buffer.extend(episode(0, 60))
        batches = buffer.batches(16, prefetch=4, replace=False)
        for start in range(60, 200, 20):
            buffer.extend(episode(start, 20))
            batch = check(next(batches))
            # Only the batch that was ready has been read before the latest add.
            assert len(set(batch.ids)) == 16 and batch["action"].min() >= start - 60
        batches.close()


def test_a_failed_request_is_made_again_and_then_raised_in_its_turn(frames):
    reader = frames.open("r", config={"retries": {"total_max_attempts": 1}})
    reader.sample(256)
    frames.proxy.inject(500, "GET", "/frame/c")
    batches = reader.batches(1, prefetch=3)
    assert len([verify(batch) for batch in islice(batches, 6)]) == 6
    frames.proxy.inject(500, "GET", "/frame/c", times=math.inf)
    with pytest.raises(dr.StorageError, match="frame/c"):
        list(islice(batches, 20))


def test_max_uses_holds_under_prefetching(real_bucket):
    fill(real_bucket)
    with real_bucket.open(max_uses=1) as buffer:
        batches = list(islice(buffer.batches(8, prefetch=3), 5))
    assert sorted(np.concatenate([batch["action"] for batch in batches])) == list(range(40))


@pytest.mark.parametrize(
    ("disk_cache", "depth", "options"),
    [("0", 0, {}), ("1300kB", 3, {}), ("0", 0, {"offsets": {"frame": [-2, 0, 3]}})],
    ids=["no cache", "a tenth, prefetched", "windows"],
)
def test_a_pooled_pass_downloads_each_byte_about_once(
    frames, monkeypatch, disk_cache, depth, options
):
    monkeypatch.setenv("DISKREPLAY_DISK_CACHE", disk_cache)
    size = sum(frames.server.objects(frames.url, "Size").values())
    reader = frames.open("r", sampler=dr.Epochs(pool=size // 5), cache=size // 5, seed=0)
    fields = ["action", "frame", "list"]
    batches = reader.batches(30, prefetch=depth, fields=fields, **options)
    frames.proxy.sent, seen = 0, []
    for batch in islice(batches, 90):
        own = batch["frame"][:, 1] if options else batch["frame"]
        assert np.array_equal(own, FRAMES[batch["action"]])
        seen += batch["action"].tolist()
    assert frames.proxy.sent < 1.2 * size and len(frames.proxy.requests) < 200
    seen += [step for batch in islice(batches, 10) for step in batch["action"].tolist()]
    assert sorted(seen) == list(range(COUNT))


def resident_bytes():
    with open("/proc/self/statm") as file:
        return int(file.read().split()[1]) * 4096


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
def test_a_pool_gives_its_memory_back_as_blocks_leave(real_bucket):
    with real_bucket.open_elsewhere() as buffer:
        buffer.extend({"frame": np.tile(FRAMES, (8, 1))})
    reader = real_bucket.open_elsewhere("r", sampler=dr.Epochs(pool="10MB"))
    reader.sample(100)
    before = resident_bytes()
    for _ in range(200):
        reader.sample(100)
        assert resident_bytes() < before + 20_000_000


def test_a_pool_fills_a_disk_cache_that_has_room(frames, monkeypatch):
    monkeypatch.setenv("DISKREPLAY_DISK_CACHE", "1GB")
    for _ in range(3):
        reader = frames.open("r", sampler=dr.Epochs(pool="2MB"))
        frames.proxy.requests.clear()
        for _ in range(COUNT // 100):
            verify(reader.sample(100))
    assert frames.proxy.count("GET", r"/c\.\d") == 0
