import shutil

import numpy as np
import pytest

import diskreplay as dr
from diskreplay import health
from diskreplay.backends.local import LocalBackend
from tests.cli.contents import episodes_of
from tests.s3 import moto_server  # noqa: F401
from tests.support import episode, fingerprint
from tools.crash_loop import keeping


@pytest.fixture
def backup(run, store):
    assert run("copy", store, store.with_name("backup"), "--update").status == 0
    return store.with_name("backup")


def record(url, start):
    with dr.open(url) as buffer:
        buffer.add_episode(episode(start, 5))


def test_an_update_moves_only_what_is_new(run, store, backup):
    shards = {file: file.stat().st_ino for file in backup.glob("obs/c.*")}
    record(store, 5000)
    assert run("copy", store, backup, "--update").status == 0
    assert episodes_of(backup) == episodes_of(store)
    assert shards and shards == {file: file.stat().st_ino for file in shards}
    assert "moved 0 files" in run("copy", store, backup, "--update").out
    assert health.verify(backup).ok


@pytest.mark.parametrize("codec", ["delta", "blosc"])
def test_an_update_knows_the_shards_of_a_codec_again(run, path, codec):
    backup, frames = path.with_name("backup"), np.arange(512).astype("u1").reshape(8, 8, 8)
    for _ in range(2):
        with dr.open(path, compression=codec) as buffer:
            buffer.add_episode({"frame": frames})
        assert run("copy", path, backup, "--update").status == 0
    with dr.open(backup, "r") as copy:
        assert np.array_equal(copy.get(copy.ids())["frame"], np.concatenate([frames, frames]))


def test_an_update_knows_the_pages_that_only_a_checkpoint_still_needs(run, path):
    backup = path.with_name("backup")
    for name in ("first", "second"):
        with dr.open(path) as buffer:
            for take in range(200):
                buffer.add_episode({"x": [take]}, metadata={"take": take})
            buffer.checkpoint(name)
        assert run("copy", path, backup, "--update").status == 0
    assert any(backup.glob("_log/pages/*")) and health.verify(backup).ok
    for name, rounds in ("first", 1), ("second", 2):
        with dr.open(backup, "r", checkpoint=name) as copy:
            takes = [each["take"] for each in copy.episodes.table()["metadata"]]
            assert takes == [*range(200)] * rounds


@pytest.mark.parametrize("last", [None, "_log/labels", "_log/commits", "_log/copy"])
def test_a_field_that_an_update_brought_outlasts_the_loss_of_every_commit(
    run, path, monkeypatch, last
):
    """A first try is stopped once it has written a file under `last`."""
    backup = path.with_name("backup")

    def then_stop(write):
        def stopped(backend, key, *arguments, **options):
            write(backend, key, *arguments, **options)
            if key.startswith(last):
                raise KeyboardInterrupt

        return stopped

    with dr.open(path) as buffer:
        buffer.add_episode({"x": np.arange(20)})
    assert run("copy", path, backup, "--update").status == 0
    with dr.open(path) as buffer:
        buffer.add_field("twice", dr.Field((), "int64"), fill=lambda steps: 2 * steps["x"])
    if last:
        with monkeypatch.context() as patch:
            for name in ("create", "replace"):
                patch.setattr(LocalBackend, name, then_stop(getattr(LocalBackend, name)))
            assert run("copy", path, backup, "--update").status == 130
        assert health.verify(backup).ok
    assert run("copy", path, backup, "--update").status == 0
    shutil.rmtree(backup / "_log/commits")
    health.repair(backup, confirm=lambda report: True)
    with dr.open(backup, "r") as copy:
        assert copy.get(copy.ids())["twice"].tolist() == list(range(0, 40, 2))


def test_a_sealed_copy_is_whole_at_every_moment_of_an_update(run, path, tiny, monkeypatch):
    backup, seen = path.with_name("backup"), []

    def then_look(change):
        def changed(backend, *arguments, **options):
            arguments = [list(each) if hasattr(each, "__next__") else each for each in arguments]
            change(backend, *arguments, **options)
            if backend.url == str(backup) and "_log/commits" in str(arguments[0]):
                assert health.verify(backup).ok
                seen.append(episodes_of(backup))

        return changed

    with dr.open(path, flush_every=None) as buffer:
        buffer.add_episode(episode(0, 23))
        buffer.checkpoint("first")
        assert run("copy", path, backup).status == 0
    old = episodes_of(backup)
    with dr.open(path, flush_every=None, checkpoint="first") as buffer:
        for start in (100, 200, 300):
            buffer.add_episode(episode(start, 13))
            buffer.flush()
        buffer.delete_episodes([1]), buffer.checkpoint("second"), buffer.compact()
    for name in ("create", "delete"):
        monkeypatch.setattr(LocalBackend, name, then_look(getattr(LocalBackend, name)))
    assert run("copy", path, backup, "--update").status == 0
    assert len(seen) > 3 and all(each in (old, episodes_of(path)) for each in seen)
    assert seen[-1] == episodes_of(path) != old
    assert episodes_of(backup, checkpoint="first") == old and health.verify(backup).ok


@pytest.mark.parametrize("last", ["reward/c", "_log/commits"])
def test_a_first_copy_that_was_stopped_is_finished(run, store, monkeypatch, last):
    backup, create = store.with_name("backup"), LocalBackend.create

    def create_and_stop(backend, key, parts):
        create(backend, key, parts)
        if key.startswith(last):
            raise KeyboardInterrupt

    backup.mkdir()
    with monkeypatch.context() as patch:
        patch.setattr(LocalBackend, "create", create_and_stop)
        assert run("copy", store, backup, "--update").status == 130
    record(store, 5000)
    assert run("copy", store, backup, "--update").status == 0
    assert episodes_of(backup) == episodes_of(store) and health.verify(backup).ok


def test_an_update_destroys_nothing(run, store, backup):
    other, fork = store.with_name("other"), shutil.copytree(store, store.with_name("fork"))
    record(other, 0), record(store, 5000), record(fork, 6000), record(fork, 7000)
    assert run("copy", store, backup, "--update").status == 0
    (notes := store.with_name("notes")).mkdir()
    (notes / "file").write_text("mine")
    files = fingerprint(store.parent)
    assert run("copy", store, other, "--update").refused("another store")
    assert run("copy", store, notes, "--update").refused("not a copy")
    assert run("copy", store, store, "--update").refused("named twice")
    assert run("copy", store, fork, "--update").refused("written to")
    assert run("copy", fork, backup, "--update").refused("did not go through")
    assert fingerprint(store.parent) == files
    assert run("tag", backup, "mine=1", "--episodes", 0).status == 0
    assert run("copy", store, backup, "--update").refused("written to")


def test_a_copy_without_a_note_is_updated_only_while_the_source_can_vouch_for_it(run, store):
    """Release 2.0 left no note, just as `cp -r` does not."""
    early, late = (shutil.copytree(store, store.with_name(name)) for name in ("early", "late"))
    record(store, 5000)
    assert run("copy", store, early, "--update").status == 0
    assert run("fields", store, "--add", "day=1").status == 0  # It folds the old commits away.
    assert run("copy", store, early, "--update").status == 0
    assert episodes_of(early) == episodes_of(store)
    files = fingerprint(late)
    outcome = run("copy", store, late, "--update")
    assert outcome.refused("release 2.0") and outcome.refused("copy to a new place")
    assert fingerprint(late) == files


@pytest.mark.slow
def test_updates_and_appends_work_in_a_bucket(run, store, moto_server, monkeypatch):  # noqa: F811
    monkeypatch.setenv("AWS_ENDPOINT_URL", moto_server.endpoint)
    url, master, back = moto_server.new_url(), moto_server.new_url(), store.with_name("back")
    assert run("merge", store, master).status == 0
    for start in (5000, 6000):
        record(store, start)
        assert run("copy", store, url, "--update").status == 0
        assert run("merge", url, master, "--append").status == 0
        assert run("copy", master, back, "--update").status == 0
    assert episodes_of(url) == episodes_of(store)
    steps = [[each["steps"] for each in episodes_of(at).values()] for at in (back, store)]
    assert steps[0] == steps[1]


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*fork")
def test_killed_appends_and_updates_are_finished_by_a_second_run(tmp_path):
    assert keeping.run(tmp_path, 6).total() == 6
