"""An import adds all of its episodes or none, wherever the store is."""

import signal
import subprocess
import sys

import numpy as np
import pytest
import zarr

import diskreplay as dr
from diskreplay.formats import export_dataset, import_dataset
from tests.formats.support import episodes_of, flat_columns, joined, same, sizes, write_hdf5
from tests.s3 import moto_server
from tests.support import episode

__all__ = ["moto_server"]

KILLED = """
import os, sys
from diskreplay.formats import import_dataset
def stop(done, total):
    if done == 15:
        os.kill(os.getpid(), 9)
import_dataset(*sys.argv[1:], progress=stop)
"""


@pytest.fixture
def source(tmp_path):
    """20 episodes of 5 steps, with the fields of `episode`."""
    columns = flat_columns(100, terminals=range(4, 100, 5), timeouts=())
    columns["next_observations"] = columns["observations"] + np.float32([1, -1])
    return write_hdf5(tmp_path / "source.hdf5", columns)


def interrupt(done, total):
    if done == 15:
        raise KeyboardInterrupt


def fill(url, **options):
    with dr.open(url, **options) as buffer:
        buffer.add_episode(episode(500, 3), metadata={"mine": True})
        return buffer.ids()


def assert_as_filled(url, ids, **options):
    with dr.open(url, **options) as buffer:
        same(buffer.ids(), ids)
        (only,) = buffer.episodes
        assert (only["action"].tolist(), only.metadata) == ([500, 501, 502], {"mine": True})
        assert buffer.checkpoints == {}


def test_an_import_follows_what_the_store_has(source, path):
    fill(path)
    seen = []
    import_dataset(source, path, progress=lambda *pair: seen.append(pair))
    assert sizes(episodes_of(path)) == [3] + [5] * 20
    assert seen == [(done, 20) for done in range(1, 21)]


@pytest.mark.parametrize("is_folder", [False, True])
def test_an_interrupted_import_makes_no_store(tiny, source, tmp_path, path, is_folder):
    if is_folder:
        path.mkdir()
    before = sorted(tmp_path.rglob("*"))
    with pytest.raises(KeyboardInterrupt):
        import_dataset(source, path, progress=interrupt)
    assert sorted(tmp_path.rglob("*")) == before
    assert import_dataset(source, path).steps == 100


def test_an_interrupted_import_neither_adds_nor_evicts(tiny, source, path):
    ids = fill(path, capacity=10)
    with pytest.raises(KeyboardInterrupt):
        import_dataset(source, path, progress=interrupt, evict=True)
    root = zarr.open_group(path, mode="r")
    assert root["action"][:][root["_index/live"][:]].tolist() == [500, 501, 502]
    assert_as_filled(path, ids)


@pytest.mark.slow
@pytest.mark.parametrize("exists", [False, True])
def test_a_killed_import_adds_nothing(source, path, exists):
    ids = fill(path) if exists else None
    assert (
        subprocess.run([sys.executable, "-c", KILLED, source, path]).returncode == -signal.SIGKILL
    )
    if exists:
        assert_as_filled(path, ids)
    else:
        assert not path.exists()


def test_eviction_must_be_allowed(source, path):
    ids = fill(path, capacity=50)
    with pytest.raises(dr.UsageError, match=r"room for only 47 .*--evict"):
        import_dataset(source, path)
    assert_as_filled(path, ids)
    import_dataset(source, path, evict=True)
    same(joined(episodes_of(path), "action"), np.arange(50, 100) * 10)


def test_a_source_that_does_not_fit_changes_nothing(source, path):
    ids = fill(path)
    with pytest.raises(dr.SchemaError, match="'next_obs' is missing"):
        import_dataset(source, path, exclude="next_obs")
    assert_as_filled(path, ids)


def test_a_folder_of_other_things_and_a_busy_store_are_left_alone(source, tmp_path, path):
    with pytest.raises(dr.UsageError, match="not a diskreplay store"):
        import_dataset(source, tmp_path)
    assert list(tmp_path.iterdir()) == [source]
    ids = fill(path)
    with dr.open(path), pytest.raises(dr.LockedError):
        import_dataset(source, path)
    assert_as_filled(path, ids)


@pytest.mark.slow
def test_a_bucket_gets_all_or_nothing(tiny, source, tmp_path, moto_server, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    url, reach = moto_server.new_url(), {"storage_options": moto_server.options}
    with pytest.raises(KeyboardInterrupt):
        import_dataset(source, url, progress=interrupt, **reach)
    assert moto_server.objects(url) == {}
    ids = fill(url, **reach)
    with pytest.raises(KeyboardInterrupt):
        import_dataset(source, url, progress=interrupt, **reach)
    assert_as_filled(url, ids, **reach)
    import_dataset(source, url, **reach)
    export_dataset(url, tmp_path / "back.npz", "npz", **reach)
    with np.load(tmp_path / "back.npz") as file:
        assert file["action"].tolist() == [500, 501, 502, *range(0, 1000, 10)]


def test_the_next_import_removes_what_a_killed_one_left(source, tmp_path, path, monkeypatch):
    (temporary := tmp_path / "tmp").mkdir()
    monkeypatch.setenv("TMPDIR", str(temporary))
    monkeypatch.setattr("tempfile.tempdir", str(temporary))
    for options in "", ", dry_run=True":
        program = KILLED.replace("progress=stop", "progress=stop" + options)
        assert subprocess.run([sys.executable, "-c", program, source, path]).returncode == -9
    assert len([*tmp_path.glob(".*.partial-*"), *temporary.iterdir()]) == 2
    import_dataset(source, path, dry_run=True)
    import_dataset(source, path)
    assert {*tmp_path.iterdir(), *temporary.iterdir()} == {source, temporary, path}
