import pickle
import sys
import zipfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import zarr

import diskreplay as dr
from tests.backends.steps import actions, check, fill, noise
from tests.support import episode, python

SCHEMA = {"points": dr.Field((None, 2), "int16"), "value": dr.Field((), "float32", mutable=True)}


def rich_episode(start, length):
    numbers = range(start, start + length)
    return episode(start, length) | {
        "task": [f"task é {number % 3}" for number in numbers],
        "points": [np.full((number % 4, 2), number, np.int16) for number in numbers],
        "odd name?": {"a+b": np.arange(start, start + length) % 5},
    }


def workout(open_store):
    """Make every kind of call, and yield what comes back."""
    with open_store("x", capacity=50, schema=SCHEMA, sampler=dr.Prioritized(), seed=1) as buffer:
        for start in range(0, 60, 12):
            buffer.extend(rich_episode(start, 12), stream=start % 24)
        buffer.update(buffer.ids()[:5], value=np.arange(5.0))
        buffer.update_priorities(buffer.ids(), np.arange(50.0))
        buffer.checkpoint("early", metadata={"updates": 3})
        yield buffer.sample(16, stack=3, n_step=2)
        buffer.delete(buffer.ids()[-3:])
        buffer.delete_episodes([next(iter(buffer.episodes)).id])
        buffer.compact()
        yield check(buffer.sample_sequences(4, 5))
        yield buffer.sample_groups(2, "task", size=3)
    with open_store() as buffer:
        assert actions(buffer) == list(range(12, 57))
        yield check(buffer.sample_episodes(1)[0])
        buffer.annotate("value", lambda steps: steps["reward"] * 2)
        assert buffer.expire("action", below=30) == 18
        yield check(next(buffer.view(last=10).batches(8, prefetch=0)))
        buffer.clear()
    with open_store(checkpoint="early") as buffer:
        assert actions(buffer) == list(range(10, 60))
        assert buffer.checkpoints["early"] == {"updates": 3}
        yield buffer.sample(16, stack=3, n_step=2)
        buffer.delete_checkpoint("before-rewind")
        buffer.resize(20)
    with open_store("r", seed=2) as buffer:
        assert actions(buffer) == list(range(40, 60))
        yield buffer.sample(8, offsets={"action": range(3)})


def plain(batch):
    values = {name: batch[name].tolist() for name in batch if name != "odd name?"}
    return values, batch["odd name?"]["a+b"].tolist(), batch.ids.tolist()


def check_workout(open_store, path):
    def open_local(mode="a", **options):
        return dr.open(path, mode, flush_every=None, **options)

    results = [plain(batch) for batch in workout(open_store)]
    assert results == [plain(batch) for batch in workout(open_local)]
    assert results[0] == results[5]


@pytest.mark.slow
def test_a_bucket_gives_the_results_of_a_disk(each_bucket, path, tiny):
    check_workout(each_bucket.open, path)


def test_memory_gives_the_results_of_a_disk(path, tiny):
    url = f"memory://{path}"
    check_workout(lambda mode="a", **more: dr.open(url, mode, flush_every=None, **more), path)


def test_plain_zarr_reads_a_closed_store(each_bucket, tiny):
    fill(each_bucket, 50, capacity=30)
    group = zarr.open_group(each_bucket.url, mode="r", storage_options=each_bucket.server.options)
    rows = np.flatnonzero(group["_index/live"][:])
    rows = rows[np.argsort(group["_index/id"][:][rows])]
    assert group["action"][:][rows].tolist() == list(range(20, 50))
    assert group["obs"][:][rows + 1, 0].tolist() == list(range(21, 51))


def test_a_run_resumes_exactly_from_an_empty_cache_folder(real_bucket, path, tiny):
    def train(buffer, start):
        buffer.extend(episode(start, 25))
        batch = check(buffer.sample(16))
        buffer.update_priorities(batch.ids, batch["reward"])
        return batch.ids.tolist(), batch.weights.tolist()

    options = {"capacity": 60, "sampler": dr.Prioritized(), "seed": 3}
    with dr.open(path, **options) as unbroken:
        expected = [train(unbroken, start) for start in range(0, 100, 25)]
    with real_bucket.open_elsewhere(**options) as buffer:
        results = [train(buffer, start) for start in (0, 25)]
    assert not real_bucket.cache_dir.exists()
    with real_bucket.open() as buffer:
        results += [train(buffer, start) for start in (50, 75)]
    assert results == expected


def test_a_reader_follows_a_writer_and_writes_nothing(real_bucket, tiny):
    with real_bucket.open_elsewhere(capacity=30) as writer:
        writer.extend(episode(0, 30))
        writer.flush()
        reader = real_bucket.open("r")
        writer.extend(episode(30, 5))
        assert len(reader) == 30
        writer.flush()
        reader.refresh()
        assert reader.get(reader.ids()[-1:])["action"] == [34]
        writer.extend(episode(35, 60))
        writer.compact()
        assert check(reader.sample(64))["action"].min() >= 65  # What it knew of is deleted.
    assert {request.method for request in real_bucket.proxy.requests} == {"GET"}


def test_threads_share_a_buffer_and_a_pickle_reads_it(real_bucket, tiny):
    fill(real_bucket)
    with real_bucket.open() as buffer, ThreadPoolExecutor(4) as pool:
        assert len(list(pool.map(lambda _: check(buffer.sample(8)), range(12)))) == 12
        buffer.extend(episode(40, 2))
        assert actions(pickle.loads(pickle.dumps(buffer))) == list(range(42))


def test_large_objects_travel_in_parts(each_bucket, monkeypatch):
    monkeypatch.setattr("diskreplay.backends.remote.s3.PART_BYTES", 5 * 2**20)
    frames, proxy = noise(11, 2**20), each_bucket.proxy
    with each_bucket.open() as buffer:
        buffer.extend({"frame": frames})
        proxy.inject(503, "PUT", "partNumber=2")
        proxy.inject("drop", "POST", "uploadId", after=True)
        buffer.flush()
        assert proxy.count("PUT", "partNumber=2") > proxy.count("PUT", "partNumber=1") > 0
        with each_bucket.open("r") as reader:
            assert np.array_equal(reader.get(reader.ids())["frame"], frames)
        buffer.clear()


@pytest.mark.slow
def test_a_buffer_left_open_closes_at_exit(bucket):
    code = """if True:
        import socket, sys, diskreplay as dr
        sys.stderr = sys.stdout
        loopback = socket.getaddrinfo
        socket.getaddrinfo = lambda host, *more, **rest: loopback("127.0.0.1", *more, **rest)
        fresh = {"connector_args": {"use_dns_cache": False, "force_close": True,
                                    "keepalive_timeout": None}}
        options = {"endpoint_url": sys.argv[2], "config_kwargs": fresh}
        buffer = dr.open(sys.argv[1], storage_options=options, flush_every=None)
        buffer.add(x=7)
    """
    assert python(code, bucket.url, bucket.server.endpoint.replace("127.0.0.1", "localhost")) == ""
    with bucket.open() as buffer:
        assert buffer.get(buffer.ids())["x"].tolist() == [7]


def test_what_is_not_a_store_is_refused_and_left_alone(each_bucket):
    with pytest.raises(dr.UsageError, match="there is no diskreplay store"):
        each_bucket.open("r")
    each_bucket.server.write(f"{each_bucket.url}/notes/a.txt", b"mine")
    with pytest.raises(dr.UsageError, match="is not empty"):
        each_bucket.open()
    assert list(each_bucket.server.objects(each_bucket.url)) == ["notes/a.txt"]
    dr.open(each_bucket.url[:-1], storage_options=each_bucket.server.options).close()


def test_a_missing_bucket_is_named(each_bucket):
    with pytest.raises(dr.UsageError, match="no bucket 'absent'"):
        dr.open("s3://absent/run", storage_options=each_bucket.server.options)


@pytest.mark.parametrize(
    "url", ["s3://", Path("s3://b/run"), "s3://b//run", "s3://b/../run", "s3://b/run?versionId=1"]
)
def test_a_malformed_address_is_refused(url, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(dr.UsageError):
        dr.open(url)
    assert not any(tmp_path.iterdir())


def test_a_missing_s3fs_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "s3fs", None)
    with pytest.raises(dr.UsageError, match=r"diskreplay\[s3\]"):
        dr.open("s3://bucket/run")


def test_an_unknown_scheme_is_refused_by_name():
    with pytest.raises(dr.UsageError, match="nosuch"):
        dr.open("nosuch://bucket/run")


def test_a_back_end_without_atomic_creates_only_reads(path, tmp_path, tiny):
    with dr.open(path) as buffer:
        buffer.extend(episode(0, 40))
    with zipfile.ZipFile(tmp_path / "run.zip", "w") as archive:
        for file in path.rglob("*"):
            archive.write(file, file.relative_to(tmp_path))
    url = f"zip://store::{tmp_path}/run.zip"
    assert actions(dr.open(url, "r")) == list(range(40))
    with pytest.raises(dr.UsageError, match="zip:// has no atomic create"):
        dr.open(url)
