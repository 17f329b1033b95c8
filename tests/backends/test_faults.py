import math
from contextlib import suppress

import fsspec
import numpy as np
import pytest

import diskreplay as dr
from tests.backends.steps import actions, fill
from tests.support import episode

IMPATIENT = {"read_timeout": 1, "retries": {"total_max_attempts": 2}}


@pytest.mark.slow
@pytest.mark.parametrize("after", [False, True], ids=["refused", "carried out"])
def test_every_request_may_fail_once(real_bucket, tiny, after):
    proxy = real_bucket.proxy
    fault = proxy.inject(
        [503, 500, 409, "drop", 500, "cut", 409], times=math.inf, after=after, once_each=True
    )
    with real_bucket.open(capacity=20) as buffer:
        for start in 0, 20:
            buffer.extend(episode(start, 20))
            buffer.flush()
    with real_bucket.open(cache_dir=real_bucket.cache_dir / "cold") as buffer:
        assert actions(buffer) == list(range(20, 40))
    assert fault.hits >= len(proxy.requests) / 2


def test_a_commit_whose_answer_is_lost_is_acknowledged_once(each_bucket):
    with each_bucket.open() as buffer:
        buffer.extend(episode(0, 5))
        fault = each_bucket.proxy.inject("drop", "PUT", "_log/commits/", after=True)
        buffer.flush()
        assert fault.hits == 1
        assert actions(each_bucket.open_elsewhere("r")) == list(range(5))


@pytest.mark.slow
@pytest.mark.parametrize("lost", ["the request", "the answer", "the check"])
def test_a_writer_goes_on_after_an_outage_in_a_commit(each_bucket, lost):
    proxy = each_bucket.proxy
    with each_bucket.open() as buffer:
        buffer.extend(episode(0, 5))
        if lost != "the check":
            proxy.inject("drop", "PUT", "_log/commits/", after=lost == "the answer")
        proxy.inject(500, None, "_log/commits", times=math.inf, skip=lost == "the check")
        with pytest.raises(dr.StorageError, match=r"_log/commits.*500"):
            buffer.checkpoint("refused")
        buffer.extend(episode(5, 5))
        with pytest.raises(dr.StorageError):
            buffer.flush()
        assert actions(buffer) == list(range(10))
        proxy.heal()
        buffer.flush()
        reader = each_bucket.open_elsewhere("r")
        assert (actions(reader), reader.checkpoints) == (list(range(10)), {})


def test_a_writer_goes_on_after_an_outage_in_an_upload(bucket, tiny):
    with bucket.open() as buffer:
        bucket.proxy.inject(500, "PUT", "/reward/c", times=math.inf, after=True)
        with pytest.raises(dr.StorageError, match="reward/c"):
            for start in range(100):
                buffer.extend(episode(start, 1))
        kept = actions(buffer)
        bucket.proxy.heal()
        with suppress(dr.StorageError):  # A failure in the background is reported once.
            buffer.flush()
    assert kept == list(range(start)) == actions(bucket.open_elsewhere("r"))


def test_a_request_that_times_out_is_made_again(bucket):
    fill(bucket)
    reader = bucket.open("r", config={"read_timeout": 0.5})
    fault = bucket.proxy.inject("hang", "GET", "/obs/c")
    assert actions(reader) == list(range(40))
    assert fault.hits == 1


def test_a_lasting_time_out_names_the_object_and_changes_no_draw(bucket):
    fill(bucket)
    reader = bucket.open("r", config=IMPATIENT, seed=0)
    bucket.proxy.inject("hang", "GET", "/obs/c", times=math.inf)
    with pytest.raises(dr.StorageError, match=r"obs/c\.0\.0: the request timed out \(tried 2"):
        reader.sample(8)
    bucket.proxy.heal()
    assert np.array_equal(reader.sample(8).ids, bucket.open("r", seed=0).sample(8).ids)


def test_a_denied_request_is_not_repeated_nor_taken_for_an_empty_store(bucket):
    bucket.proxy.inject(403, times=math.inf)
    with pytest.raises(dr.StorageError, match="403 AccessDenied"):
        bucket.open()
    assert len(bucket.proxy.requests) == 1


def test_a_missing_shard_is_named_and_zeros_still_read(each_bucket):
    with each_bucket.open_elsewhere() as buffer:
        buffer.extend({"zeros": np.zeros((40, 8)), "lost": np.arange(40)})
    each_bucket.server.remove(f"{each_bucket.url}/lost/c.0")
    reader = each_bucket.open("r")
    assert not reader.get(reader.ids(), fields=["zeros"])["zeros"].any()
    with pytest.raises(dr.CorruptionError, match=r"lost/c\.0 is missing"):
        reader.sample(4)


@pytest.mark.slow
@pytest.mark.parametrize(
    "damage",
    [
        lambda data: data[:-9] + bytes([data[-9] ^ 1]) + data[-8:],
        lambda data: data[:-9],
        lambda _: b"",
    ],
    ids=["flipped", "cut short", "emptied"],
)
def test_a_damaged_shard_is_named_until_it_is_restored(each_bucket, damage):
    fill(each_bucket)
    server, url = each_bucket.server, f"{each_bucket.url}/action/c.0"
    intact = server.read(url)
    server.write(url, damage(intact))
    reader = each_bucket.open("r")
    with pytest.raises(dr.CorruptionError, match=r"action/c\.0 is damaged"):
        reader.sample(4)
    server.write(url, intact)
    assert actions(reader) == list(range(40))


def test_a_reader_never_gets_the_rows_of_a_store_made_in_place_of_its_own(each_bucket, monkeypatch):
    monkeypatch.setenv("DISKREPLAY_DISK_CACHE", "0")
    fill(each_bucket)
    reader, keeper = each_bucket.open("r", cache=0), each_bucket.open("r")
    first = reader.get(reader.ids(), fields=["action"])
    keeper.get(first.ids, fields=["action"])
    for key in each_bucket.server.objects(each_bucket.url):
        each_bucket.server.remove(f"{each_bucket.url}/{key}")
    fill(each_bucket, start=1000)
    with pytest.raises(dr.CorruptionError, match="not the shard that was committed"):
        reader.get(first.ids, fields=["action"])
    assert keeper.get(first.ids, fields=["action"])["action"].tolist() == list(range(40))


def test_a_reader_in_memory_notices_a_store_made_in_place_of_its_own(path):
    def make(start):
        with dr.open(f"memory://{path}") as buffer:
            buffer.extend(episode(start, 40))

    make(0)
    reader = dr.open(f"memory://{path}", "r")
    assert actions(reader) == list(range(40))
    fsspec.filesystem("memory").rm(str(path), recursive=True)
    make(1000)
    with pytest.raises(dr.CorruptionError, match="not the shard that was committed"):
        reader.get(reader.ids(), fields=["action"])


@pytest.mark.parametrize("action", ["unconditional", 501])
def test_a_server_that_lets_a_key_be_created_twice_is_only_read(bucket, action):
    fill(bucket)
    before = bucket.objects()
    bucket.proxy.inject(action, "PUT", times=math.inf)
    with pytest.raises(dr.UsageError, match="conditional creates"):
        bucket.open()
    assert actions(bucket.open("r")) == list(range(40))
    assert bucket.objects() == before
    bucket.open_elsewhere().close()
