"""A disk that is full, or fails."""

import errno
import os
import shutil
import subprocess
import sys

import numpy as np
import pytest

import diskreplay as dr
from diskreplay import health
from diskreplay.backends import local
from tests.stores import SCHEMA, add_rounds, ticks_in
from tests.support import ROOT, disk_use, episode, fingerprint


class Quota:
    """Once `fill` is called, the store cannot grow past its size then."""

    def __init__(self, path, monkeypatch):
        self.limit, self._path = None, path
        stage = local.LocalBackend._stage

        def staged(objects, file, key, parts, durable):
            size = sum(memoryview(part).nbytes for part in parts)
            if self.limit is not None and disk_use(path) + size > self.limit:
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
            return stage(objects, file, key, parts, durable)

        monkeypatch.setattr(local.LocalBackend, "_stage", staged)

    def fill(self):
        self.limit = disk_use(self._path)


def noise(count, seed=0):
    return {"x": np.random.default_rng(seed).random((count, 4))}


@pytest.mark.parametrize("reopen", [False, True])
def test_a_full_disk_can_be_read_and_freed(reopen, path, monkeypatch):
    quota, steps = Quota(path, monkeypatch), noise(150_000)
    buffer = dr.open(path, flush_every=None)
    buffer.extend(steps)
    buffer.compact()
    if reopen:
        buffer.close()
    quota.fill()
    buffer = dr.open(path, flush_every=None) if reopen else buffer
    np.testing.assert_array_equal(buffer.get(buffer.ids())["x"], steps["x"])
    buffer.delete(range(60_000))  # A whole segment, and too few for the index to shrink.
    buffer.flush()
    assert disk_use(path) < quota.limit - 500_000
    buffer.extend(noise(1000, seed=1))
    buffer.flush()
    quota.limit = None
    buffer.close()
    with dr.open(path, "r") as reader:
        assert len(reader) == 91_000
    assert health.verify(path).ok


def test_steps_that_do_not_fit_wait_in_memory_until_there_is_room(path, monkeypatch, tiny):
    quota = Quota(path, monkeypatch)
    with dr.open(path, schema=SCHEMA, flush_every=None) as buffer:
        add_rounds(buffer, 0, 4)
        buffer.flush()
        quota.fill()
        with pytest.raises(OSError, match="No space left") as caught:
            add_rounds(buffer, 4, 20)
        assert isinstance(caught.value, dr.Error)
        held = ticks_in(buffer)
        assert list(held) == list(range(len(held)))
        assert list(ticks_in(path)) == list(range(12))
        quota.limit = None
        buffer.flush()
        assert ticks_in(path) == held
        add_rounds(buffer, 30, 10)
    assert len(ticks_in(path)) == len(held) + 30
    assert health.verify(path).ok


def test_a_checkpoint_that_does_not_fit_leaves_the_one_that_it_would_replace(path, monkeypatch):
    quota = Quota(path, monkeypatch)
    with dr.open(path, flush_every=None) as buffer:
        buffer.extend(noise(10))
        buffer.checkpoint("latest", metadata={"at": 1})
        quota.fill()
        buffer.extend(noise(50_000))
        with pytest.raises(OSError, match="No space left"):
            buffer.checkpoint("latest", metadata={"at": 2})
        assert buffer.checkpoints == {"latest": {"at": 1}}
        quota.limit = None
    with dr.open(path, "r", checkpoint="latest") as reader:
        assert len(reader) == 10


@pytest.mark.parametrize("failing", [0, 1], ids=["file", "folder"])
def test_after_a_failed_sync_the_buffer_reads_but_writes_nothing_until_reopened(
    failing, path, monkeypatch
):
    buffer = dr.open(path, schema=SCHEMA, flush_every=None)
    add_rounds(buffer, 0, 2)
    buffer.flush()
    add_rounds(buffer, 2, 1)
    syncs = iter(range(10**6))

    def sync(descriptor):
        if next(syncs) == failing:
            raise OSError(errno.EIO, os.strerror(errno.EIO))

    monkeypatch.setattr(os, "fsync", sync)
    with pytest.raises(dr.Error, match="could not sync"):
        buffer.flush()
    before = fingerprint(path / "_log/commits")
    assert len(ticks_in(buffer)) == 9
    for write in (buffer.flush, buffer.clear, lambda: add_rounds(buffer, 3, 1), buffer.close):
        with pytest.raises(dr.Error, match="reopen the store"):
            write()
    assert fingerprint(path / "_log/commits") == before
    with dr.open(path) as buffer:
        assert len(ticks_in(buffer)) == (6, 9)[failing]
        buffer.clear()
    assert health.verify(path).ok


def test_a_commit_that_lands_but_reports_failure_is_not_taken_for_another_writers(
    path, monkeypatch, tiny
):
    def no_descriptors(folder):
        raise OSError(errno.EMFILE, os.strerror(errno.EMFILE))

    with dr.open(path, schema=SCHEMA, flush_every=None) as buffer:
        add_rounds(buffer, 0, 3)
        with monkeypatch.context() as patch, pytest.raises(dr.Error, match="open files"):
            patch.setattr(local, "_sync_folder", no_descriptors)
            buffer.checkpoint("unsure")
        add_rounds(buffer, 3, 9)
        buffer.delete([2])
        buffer.flush()
        assert ticks_in(path).keys() == set(range(36)) - {2}
    assert health.verify(path).ok


def test_a_file_system_without_hard_links_works(path, monkeypatch):
    def link(source, target):
        raise OSError(errno.EPERM, os.strerror(errno.EPERM))

    monkeypatch.setattr(os, "link", link)
    with dr.open(path, schema=SCHEMA) as buffer:
        add_rounds(buffer, 0, 3)
    assert len(ticks_in(path)) == 9


ON_A_SMALL_DISK = """
import contextlib, subprocess, sys
import numpy as np
import diskreplay as dr
from diskreplay import health

disk = sys.argv[1]
path, steps = disk + "/store", np.random.default_rng(0).random((30_000, 64))
with dr.open(path, cache="8MB") as buffer:
    buffer.extend({"x": steps})
with contextlib.suppress(OSError), open(disk + "/filler", "wb", 0) as filler:
    while True:
        filler.write(bytes(4096))
with dr.open(path) as buffer:
    assert (buffer.get(buffer.ids())["x"] == steps).all()
    buffer.delete(range(15_000))
    buffer.flush()
    buffer.extend({"x": steps[:1000]})
del buffer
subprocess.run(["mount", "-o", "remount,ro", disk], check=True)
with dr.open(path, "r", sampler=dr.Prioritized()) as reader:
    reader.update_priorities([20_000], 1e30)
    assert (reader.sample(4)["x"] == steps[20_000]).all() and len(reader) == 16_000
assert health.verify(path).ok
try:
    dr.open(path)
except dr.Error as error:
    print(error)
"""


@pytest.mark.slow
def test_a_real_disk_that_is_full_and_then_read_only(tmp_path):
    private = ["unshare", "--map-root-user", "--mount", "sh", "-c"]
    mount = 'mount -t tmpfs -o size=24m tmpfs "$0"'
    if not shutil.which("unshare") or subprocess.run([*private, mount, tmp_path]).returncode:
        pytest.skip("this system lets no user mount a small disk")
    command = [*private, mount + ' && "$1" -c "$2" "$0"', tmp_path, sys.executable, ON_A_SMALL_DISK]
    result = subprocess.run(command, capture_output=True, text=True, cwd=ROOT)
    assert result.returncode == 0, result.stderr
    assert "Read-only file system" in result.stdout


def counted(start, count):
    steps = episode(start, count)
    return steps | {"note": [str(t) for t in steps["action"]]}


ADDS = {
    "add": lambda buf, steps: buf.add({name: column[0] for name, column in steps.items()}),
    "extend": lambda buf, steps: buf.extend(steps, priority=2),
    "add_batch": lambda buf, steps: buf.add_batch(steps, autoreset="disabled"),
    "add_episode": lambda buf, steps: buf.add_episode(steps, metadata={"size": len(steps["obs"])}),
}


def everything_in(buf):
    batch, table = buf.get(buf.ids()), buf.episodes.table()
    columns = batch.ids, batch["obs"], batch["next_obs"], batch["note"], *table.values()
    return [column.tolist() for column in (*columns, buf.priorities(batch.ids))]


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:most steps do not continue")
@pytest.mark.parametrize("capacity", [None, 30])
@pytest.mark.parametrize(
    ("call", "size"), [("add", 1), *((call, n) for call in list(ADDS)[1:] for n in (5, 17, 100))]
)
def test_an_add_that_raises_has_added_nothing_and_any_other_all(
    call, size, capacity, tmp_path, monkeypatch, tiny
):
    """The tail has two halves of 14 steps, so the longest calls meet the failure halfway."""
    twin = dr.open(tmp_path / "twin", capacity=capacity, flush_every=None)
    buffer = dr.open(tmp_path / "store", capacity=capacity, flush_every=None)
    create, is_full = local.LocalBackend.create_all, False

    def create_unless_full(backend, uploads, created):
        if is_full and backend.url == buffer.url:
            raise dr.StorageError(errno.ENOSPC, "No space left")
        create(backend, uploads, created)

    monkeypatch.setattr(local.LocalBackend, "create_all", create_unless_full)
    refused = 0
    for turn in range(50 if size < 10 else 8):
        is_full, steps = turn > 0 and refused < 3, counted(1000 * turn, size)
        try:
            ADDS[call](buffer, steps)
        except dr.StorageError:
            refused += 1
        else:
            ADDS[call](twin, steps)
        assert everything_in(buffer) == everything_in(twin)
    assert refused >= 3 and not is_full
    buffer.close(), twin.close()
    with dr.open(tmp_path / "store", "r") as buffer, dr.open(tmp_path / "twin", "r") as twin:
        assert everything_in(buffer) == everything_in(twin)
    assert health.verify(tmp_path / "store").ok


@pytest.mark.parametrize("ending", ["flush", "close", "clear"])
def test_a_call_that_outgrew_the_tail_is_committed_once_there_is_room(
    ending, path, monkeypatch, tiny
):
    monkeypatch.setattr(
        "diskreplay.store.writing.writer.OPEN_RESERVE", 2**15
    )  # Too little for the steps.
    quota, buffer = Quota(path, monkeypatch), dr.open(path, flush_every=None)
    buffer.extend(counted(0, 3))
    quota.fill()
    buffer.extend(counted(3, 400))
    with pytest.raises(dr.StorageError, match="No space left"):
        buffer.flush()
    quota.limit = None
    getattr(buffer, ending)()
    if ending == "clear":
        buffer.flush()
    with dr.open(path, "r") as reader:
        found = reader.get(reader.ids())["action"].tolist()
    assert found == ([] if ending == "clear" else list(range(403)))
    buffer.close()
    assert health.verify(path).ok
