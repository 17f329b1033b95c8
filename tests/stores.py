"""Small stores with known contents, and ways to hurt them."""

import os
import shutil
import signal
import sys
import traceback

import numpy as np

import diskreplay as dr
from diskreplay.storage import commit
from tools.crash_loop.workload import EPISODE_STEPS, STREAMS, values

SCHEMA = {
    "obs": dr.Field((24,), "uint8", compression="zstd"),
    "score": dr.Field((), "int64", mutable=True),
}


def add_rounds(buffer, first, count):
    """One step from each stream a round, so that a step's id is its tick in a fresh store."""
    for start in range(first * STREAMS, (first + count) * STREAMS, STREAMS):
        ticks = np.arange(start, start + STREAMS)
        buffer.add_batch({**values(ticks), "score": ticks * 2}, priority=ticks + 1.0)


def add_episode(buffer, number):
    ticks = (number * EPISODE_STEPS + np.arange(EPISODE_STEPS)) * STREAMS
    buffer.add_episode(values(ticks))
    return ticks.tolist()


def ticks_in(source):
    """Each live step's tick, by id, once all its values are found right."""
    if not isinstance(source, dr.Buffer):
        with dr.open(source, "r") as reader:
            return ticks_in(reader)
    ids = source.ids()
    if not len(ids):
        return {}
    batch = source.get(ids)
    assert_right(batch)
    return dict(zip(ids.tolist(), batch["tick"].tolist(), strict=True))


def assert_right(batch):
    for name, expected in values(batch["tick"]).items():
        np.testing.assert_array_equal(batch[name], expected, err_msg=name)


def assert_windows_are_right(buffer):
    """Whatever window is served holds true neighbours, and a whole episode is whole."""
    for step_id, tick in ticks_in(buffer).items():
        try:
            window = buffer.get([step_id], offsets={"tick": [-1, 1]})
        except KeyError:
            continue
        (before, after), (has_before, has_after) = window["tick"][0], window.valid["tick"][0]
        assert has_before == (tick // STREAMS % EPISODE_STEPS > 0)
        assert not has_before or before == tick - STREAMS
        assert not has_after or after == tick + STREAMS
    for episode in buffer.episodes:
        places = episode["tick"] // STREAMS // EPISODE_STEPS * STREAMS + episode["tick"] % STREAMS
        assert len(set(places.tolist())) == 1


def crashed_copy(buffer, target):
    """The store as a kill would leave it. The buffer has just been flushed."""
    shutil.copytree(buffer.url, target)
    return target


def commits(path):
    return sorted((path / "_log" / "commits").iterdir())


def flip(file, at=None):
    content = bytearray(file.read_bytes())
    content[len(content) // 2 if at is None else at] ^= 0x10
    file.write_bytes(content)


def truncate(file):
    os.truncate(file, file.stat().st_size // 2)


def forge(file, change):
    """Rewrite a commit, with valid checksums, after `change(header, blobs)`."""
    stored = commit.Commit(str(file), np.fromfile(file, np.uint8))
    header, blobs = dict(stored.header), {}
    for name in header.pop("blobs"):
        blobs[name], (size, plain) = stored.blob(name).copy(), stored.sizes(name)
        table, _, part = name.rpartition("/")
        if part == "added" and size < plain:  # Undo the shuffle.
            blobs[name] = blobs[name].reshape(-1, header["index"]["tables"][table]).T.ravel()
    change(header, blobs)
    plain = {name: commit.Blob(content, compress=False) for name, content in blobs.items()}
    file.write_bytes(b"".join(map(bytes, commit.encode(header, plain).parts)))


def in_child(work):
    """Run `work` in a forked child, and return its exit code."""
    if (child := os.fork()) == 0:
        try:
            work()
            os._exit(0)
        except BaseException:
            traceback.print_exc()
        finally:
            os._exit(1)
    return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])


def die_at_change(count):
    """Have this process killed just before its `count`th change to a store from now."""

    def hook(event, arguments):
        nonlocal count
        is_tidying = event == "os.remove" and "/tmp-" in str(arguments[0])
        if event in ("os.link", "os.rename", "os.remove") and not is_tidying:
            count -= 1
            if count == 0:
                os.kill(os.getpid(), signal.SIGKILL)

    sys.addaudithook(hook)
