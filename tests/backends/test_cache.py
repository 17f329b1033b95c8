import errno
import fcntl
import multiprocessing
import os
import shutil
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

import diskreplay as dr
from diskreplay.backends.backend import Ranges
from diskreplay.backends.remote.disk_cache import BLOCK_BYTES, DiskCache
from tests.backends.steps import actions, check, fill, noise
from tests.support import episode, python


def requests_for(bucket, call):
    bucket.proxy.requests.clear()
    call()
    return len(bucket.proxy.requests)


def space_in(folder):
    """The disk space that files take, which leaves out their holes."""
    return sum(512 * file.stat().st_blocks for file in folder.rglob("*") if file.is_file())


def fill_with_frames(bucket, count=1000):
    frames = noise(count, 8192)
    with bucket.open_elsewhere() as buffer:
        buffer.extend({"frame": frames, "number": np.arange(count)})
    return frames


@pytest.mark.slow
def test_small_fields_cost_one_request_each_and_then_none(bucket):
    fill(bucket, 5000)
    reader = bucket.open("r")
    assert requests_for(bucket, lambda: check(reader.sample(256))) == 5
    assert requests_for(bucket, lambda: check(reader.sample(256))) == 0
    later = bucket.open("r")
    assert requests_for(bucket, lambda: check(later.sample(256))) == 0


def test_without_a_disk_cache_the_small_fields_that_fit_stay_in_ram(real_bucket, monkeypatch):
    monkeypatch.setenv("DISKREPLAY_DISK_CACHE", "0")
    steps = {"number": np.arange(3000), "state": noise(3000, 400), "frame": noise(3000, 2048)}
    with real_bucket.open_elsewhere() as buffer:
        buffer.extend(steps)
    for cache, fetched in ("4MB", {"frame"}), ("1MB", {"frame", "state"}), (0, set(steps)):
        reader = real_bucket.open("r", cache=cache, seed=0)
        reader.sample(256), real_bucket.proxy.requests.clear()
        batch = reader.sample(8)
        assert all(np.array_equal(batch[name], steps[name][batch["number"]]) for name in steps)
        assert {request.path.split("/")[-2] for request in real_bucket.proxy.requests} == fetched


def test_a_writer_does_not_download_what_it_wrote(bucket, tiny):
    with bucket.open() as buffer:
        buffer.extend(episode(0, 50))
        assert actions(buffer) == list(range(50))
        assert bucket.proxy.count("GET", r"/c\.\d") == 0 < bucket.proxy.count("PUT", r"/c\.\d")


def test_ranges_are_requested_together(bucket, tiny):
    fill(bucket)
    reader = bucket.open("r")
    first = bucket.proxy.inject("hold", "GET", r"/c\.\d", times=9)
    tenth = bucket.proxy.inject("hold", "GET", r"/c\.\d")
    with ThreadPoolExecutor(1) as pool:
        read = pool.submit(actions, reader)
        assert tenth.reached.wait(10) and not first.released.is_set()
        bucket.proxy.heal()
        assert read.result() == list(range(40))
    assert max(request.at_once for request in bucket.proxy.requests) >= 10


def test_without_a_cache_neighbours_share_a_request_and_little_else_is_read(bucket, monkeypatch):
    monkeypatch.setenv("DISKREPLAY_DISK_CACHE", "0")
    frames = fill_with_frames(bucket)
    reader = bucket.open("r")
    reader.sample(1)
    rows, bucket.proxy.sent = [*range(100, 140, 2), 900], 0
    assert requests_for(bucket, lambda: reader.get(reader.ids()[rows], fields=["frame"])) == 2
    assert bucket.proxy.sent < 41 * 8192
    assert np.array_equal(reader.get(reader.ids()[rows])["frame"], frames[rows])
    assert space_in(bucket.cache_dir) == 0


@pytest.mark.slow
def test_a_store_larger_than_the_cache_stays_within_the_bound(real_bucket, monkeypatch):
    monkeypatch.setenv("DISKREPLAY_DISK_CACHE", "4MB")
    frames = fill_with_frames(real_bucket, 3000)
    reader = real_bucket.open("r", seed=0)
    for _ in range(10):
        real_bucket.proxy.sent = 0
        batch = reader.sample(32)
        assert np.array_equal(batch["frame"], frames[batch["number"]])
        assert 0 < space_in(real_bucket.cache_dir) <= 4_000_000
    assert real_bucket.proxy.sent < 3_000_000  # A block for every miss would be 7 MB.


def test_processes_share_one_bound(tmp_path):
    code = """if True:
        import os, sys
        import numpy as np
        from diskreplay.backends.backend import Ranges
        from diskreplay.backends.remote.disk_cache import DiskCache
        cache = DiskCache(sys.argv[1], "s3://bucket/run", 200_000)
        os.fork(), os.fork()
        for number in range(300):
            key = f"{os.getpid() * (number % 2):016}{number:016}"
            wanted = Ranges(key, "tag", 9600, np.array([[64, 96]]))
            cache.write(wanted, bytes(16), 0, key.encode() * 300)
            mapped = cache.map(wanted)
            assert mapped is None or mapped.content[64:96].tobytes() == key.encode()
        try:
            while True:
                assert os.wait()[1] == 0
        except ChildProcessError:
            pass
    """
    python(code, tmp_path)
    assert 100_000 < space_in(tmp_path) <= 200_000


def flip(files, at):
    for file in files:
        content = bytearray(file.read_bytes())
        content[at % len(content)] ^= 1
        file.write_bytes(content)


def rotate(files):
    contents = [file.read_bytes() for file in files]
    for file, content in zip(files, contents[1:] + contents[:1], strict=True):
        file.write_bytes(content)


def hollow(file):
    """Turn all but the first page and the trailer into a hole, in place."""
    content = file.read_bytes()
    with file.open("r+b") as opened:
        opened.truncate(min(4096, len(content)))
        opened.seek(len(content) - 40)
        opened.write(content[-40:])


DAMAGE = {
    "version": lambda files: flip(files, -9),
    "flag": lambda files: flip(files, -1),
    "index": lambda files: flip(files, 3),
    "chunk": lambda files: flip(files, -99),
    "holes": lambda files: [hollow(file) for file in files if file.name != "tally"],
    "cut short": lambda files: [file.write_bytes(file.read_bytes()[:-9]) for file in files],
    "emptied": lambda files: [file.write_bytes(b"") for file in files],
    "swapped": rotate,
    "removed": lambda files: shutil.rmtree(files[0].parent.parent),
}


def test_a_damaged_cache_heals(real_bucket):
    frames = fill_with_frames(real_bucket, 80)

    def read(reader):
        assert np.array_equal(reader.get(reader.ids())["frame"], frames)

    for name, damage in DAMAGE.items():
        for is_open in False, True:
            reader = real_bucket.open("r")
            read(reader)
            damage(sorted((real_bucket.cache_dir / "blocks").iterdir()))
            reader = reader if is_open else real_bucket.open("r")
            read(reader), read(reader)
            assert requests_for(real_bucket, lambda: read(reader)) == 0, name  # noqa: B023


def test_a_cache_that_cannot_be_written_is_done_without(bucket):
    fill(bucket)
    bucket.cache_dir.mkdir()
    (bucket.cache_dir / "blocks").write_text("in the way")
    assert actions(bucket.open("r")) == list(range(40))
    with pytest.raises(dr.UsageError, match="cache_dir"):
        bucket.open("r", cache_dir=bucket.cache_dir / "blocks")


def test_the_default_cache_is_a_private_folder_of_the_user(bucket, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "home"))
    fill(bucket)
    bucket.open("r", cache_dir=None).sample(4)
    assert space_in(tmp_path / "home/diskreplay") > 0
    assert (tmp_path / "home/diskreplay").stat().st_mode & 0o077 == 0


def read_frames(reader, frames):
    assert np.array_equal(reader.get(reader.ids())["frame"], frames)


def open_descriptors():
    return len(os.listdir("/dev/fd"))


def refuse(code):
    def call(*arguments):
        raise OSError(code, os.strerror(code))

    return call


@pytest.mark.parametrize("is_watched", [True, False])
def test_a_warm_cache_is_mapped_only_where_changes_are_heard_of(
    real_bucket, monkeypatch, is_watched
):
    if not is_watched:
        monkeypatch.setattr("diskreplay.backends.remote.watcher._LOCAL_DISKS", set())
    frames = fill_with_frames(real_bucket, 200)
    reader = real_bucket.open("r")
    read_frames(reader, frames)
    before = open_descriptors()
    assert requests_for(real_bucket, lambda: read_frames(reader, frames)) == 0
    assert open_descriptors() <= before
    if sys.platform == "linux":
        assert (str(real_bucket.cache_dir) in Path("/proc/self/maps").read_text()) == is_watched
    DAMAGE["emptied"]((real_bucket.cache_dir / "blocks").iterdir())
    read_frames(reader, frames)


def test_blocks_that_were_never_fetched_are_not_read_as_zeros(real_bucket):
    frames = fill_with_frames(real_bucket, 200)
    reader = real_bucket.open("r")
    for row in 0, 0, 199, 199, 100, 31, 32, 64:
        assert np.array_equal(reader.get(reader.ids()[row])["frame"][0], frames[row])
    assert space_in(real_bucket.cache_dir) < frames.nbytes


def test_a_reader_outlives_eviction_by_another_store(real_bucket, monkeypatch):
    monkeypatch.setenv("DISKREPLAY_DISK_CACHE", "3MB")
    frames = fill_with_frames(real_bucket, 200)
    reader = real_bucket.open("r")
    read_frames(reader, frames), read_frames(reader, frames)
    real_bucket.url += "-other"
    with real_bucket.open() as other:
        other.extend({"frame": noise(300, 8192, seed=1)})
    assert requests_for(real_bucket, lambda: read_frames(reader, frames)) > 0
    assert space_in(real_bucket.cache_dir) <= 3_000_000


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_child_and_its_parent_both_hear_of_damage(real_bucket):
    frames = fill_with_frames(real_bucket, 80)
    reader = real_bucket.open("r")
    read_frames(reader, frames), read_frames(reader, frames)

    def work():
        read_frames(reader, frames)
        DAMAGE["emptied"]((real_bucket.cache_dir / "blocks").iterdir())
        read_frames(reader, frames)

    child = multiprocessing.get_context("fork").Process(target=work)
    child.start(), child.join()
    assert child.exitcode == 0
    read_frames(reader, frames)


@pytest.mark.parametrize("fault", ["no space", "half a write"])
def test_a_full_disk_caches_nothing_wrong(real_bucket, monkeypatch, fault):
    frames, write = fill_with_frames(real_bucket, 80), os.pwrite
    reader = real_bucket.open("r")
    reader.get(reader.ids()[0])

    def write_half(file, content, at):
        return write(file, content[: len(content) // 2] if len(content) > 99 else content, at)

    with monkeypatch.context() as patch:
        patch.setattr(os, "pwrite", refuse(errno.ENOSPC) if fault == "no space" else write_half)
        read_frames(reader, frames), read_frames(reader, frames)
    read_frames(reader, frames)
    assert requests_for(real_bucket, lambda: read_frames(reader, frames)) == 0


def test_damage_that_cannot_be_removed_is_not_blamed_on_the_bucket(real_bucket, monkeypatch):
    frames = fill_with_frames(real_bucket, 80)
    read_frames(real_bucket.open("r"), frames)
    DAMAGE["chunk"]((real_bucket.cache_dir / "blocks").iterdir())
    monkeypatch.setattr(os, "unlink", refuse(errno.EROFS))
    read_frames(real_bucket.open("r"), frames)


def test_a_folder_without_locks_costs_no_descriptors_and_no_blocks(real_bucket, monkeypatch):
    frames = fill_with_frames(real_bucket, 200)
    monkeypatch.setattr(fcntl, "flock", refuse(errno.ENOSYS))
    reader = real_bucket.open("r")
    reader.get(reader.ids()[0])
    before, real_bucket.proxy.sent = open_descriptors(), 0
    for row in range(0, 200, 20):
        assert np.array_equal(
            reader.get(reader.ids()[row], fields=["frame"])["frame"][0], frames[row]
        )
    assert open_descriptors() <= before
    assert real_bucket.proxy.sent < 11 * 8192


def test_workers_that_fetch_the_same_blocks_do_not_use_up_the_room(tmp_path):
    cache = DiskCache(str(tmp_path), "s3://bucket/run", 20 * BLOCK_BYTES)
    whole = Ranges("key", "tag", 4 * BLOCK_BYTES, np.array([[0, 1]]))
    for number in [0, 1, 2, 3] * 8:
        cache.write(whole, bytes(16), number, bytes(BLOCK_BYTES))
    assert cache.room() > 13 * BLOCK_BYTES
    for _ in range(16):  # What leaves by any other way than eviction is found missing too.
        cache.drop(whole)
        cache.write(whole, bytes(16), 0, bytes(BLOCK_BYTES))
    assert cache.room() > 13 * BLOCK_BYTES


def test_the_cache_gives_way_to_a_quota(bucket, monkeypatch):
    frames, quota, write = fill_with_frames(bucket), 4_000_000, os.pwrite

    def write_within_quota(file, content, at):
        if len(content) > 99 and space_in(bucket.cache_dir) + len(content) > quota:
            raise OSError(errno.EDQUOT, os.strerror(errno.EDQUOT))
        return write(file, content, at)

    monkeypatch.setattr(os, "pwrite", write_within_quota)
    for seed in range(4):
        batch = bucket.open("r", seed=seed).sample(256)
        assert np.array_equal(batch["frame"], frames[batch["number"]])
        assert space_in(bucket.cache_dir) < 0.6 * quota
    assert space_in(bucket.cache_dir) > BLOCK_BYTES
