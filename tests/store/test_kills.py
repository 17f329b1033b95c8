"""SIGKILL at any moment."""

import shutil
import signal
from itertools import count
from unittest import mock

import pytest

import diskreplay as dr
from diskreplay import health
from diskreplay.storage.log import Log, Note
from diskreplay.store.writing import committer
from tests.s3 import moto_server  # noqa: F401
from tests.stores import (
    SCHEMA,
    add_episode,
    add_rounds,
    crashed_copy,
    die_at_change,
    flip,
    in_child,
    ticks_in,
)
from tools.crash_loop import loop
from tools.crash_loop.workload import Broken

pytestmark = pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")


def kills(original, copy, prepare, act):
    """Kill `act` before each of its changes in turn, each time in a new copy of the store."""

    held = []

    def work():
        subject = prepare()
        die_at_change(changes)
        held.append((subject, act(subject)))  # A buffer that is dropped would go on to close.

    for changes in count(1):
        shutil.rmtree(copy, ignore_errors=True)
        shutil.copytree(original, copy)
        if (code := in_child(work)) == 0:
            assert changes > 2
            return
        assert code == -signal.SIGKILL
        yield


@pytest.mark.slow
def test_a_kill_at_each_stage_of_a_fourth_episode_leaves_three_and_recording_goes_on(
    path, tmp_path, tiny
):
    with dr.open(path, schema=SCHEMA) as buffer:
        three = [tick for number in range(3) for tick in add_episode(buffer, number)]
    copy, episode_counts = tmp_path / "copy", set()

    def record(buffer):
        add_episode(buffer, 3)
        buffer.close()

    for _ in kills(path, copy, lambda: dr.open(copy, flush_every=None), record):
        assert health.verify(copy).ok
        with dr.open(copy) as buffer:
            episode_counts.add(episodes := len(buffer.episodes))
            assert list(ticks_in(buffer).values())[:21] == three
            assert len(buffer) == 7 * episodes
            add_episode(buffer, 4)
            assert len(ticks_in(buffer)) == 7 * episodes + 7
    assert episode_counts == {3, 4}


def test_a_store_that_was_killed_in_its_first_seal_verifies_once_it_is_closed(path, tmp_path):
    with dr.open(tmp_path / "first", flush_every=None) as buffer:
        buffer.add(note="lost")
        crashed_copy(buffer, path)
    shutil.copytree(tmp_path / "first/note/values", path / "note/values")
    dr.open(path).close()
    assert health.verify(path).ok


def test_a_closed_store_verifies_after_a_kill_anywhere_in_its_rewind(path, tmp_path):
    with dr.open(path) as buffer:
        buffer.add(tick=0)
        buffer.checkpoint("early")
        buffer.add(tick=1)
    copy, sizes = tmp_path / "copy", set()
    for _ in kills(path, copy, lambda: copy, lambda url: dr.open(url, checkpoint="early")):
        assert health.verify(copy).faults == []
        sizes.add(len(dr.open(copy, "r")))
    assert sizes == {1, 2}


def fold(buffer):
    with mock.patch.object(committer, "FOLD_WHILE_OPEN", (0, 0)):
        buffer.flush()


@pytest.mark.slow
@pytest.mark.parametrize("stage", ["commit", "fold", "compaction", "rewind", "recovery"])
def test_a_kill_before_any_change_leaves_the_old_state_or_the_new(stage, path, tmp_path, tiny):
    with dr.open(tmp_path / "first", schema=SCHEMA, flush_every=None) as buffer:
        add_rounds(buffer, 0, 3)
        buffer.checkpoint("early")
        add_rounds(buffer, 3, 7)
        buffer.flush()
        crashed_copy(buffer, path)
    for orphan in ("tick/c.90", "obs/c.90.0", "_log/tmp-unfinished"):
        (path / orphan).write_bytes(b"left by a killed writer")
    copy = tmp_path / "copy"

    def thinned():
        buffer = dr.open(copy, flush_every=None)
        buffer.delete([i for i in range(30) if i % 3 or i < 14])
        return buffer

    prepare, act, new = {
        "commit": (thinned, lambda buffer: buffer.checkpoint("early"), range(15, 30, 3)),
        "fold": (thinned, fold, range(15, 30, 3)),
        "compaction": (thinned, dr.Buffer.compact, range(15, 30, 3)),
        "rewind": (lambda: copy, lambda url: dr.open(url, checkpoint="early"), range(9)),
        "recovery": (lambda: copy, dr.open, range(30)),
    }[stage]
    for _ in kills(path, copy, prepare, act):
        assert health.verify(copy).ok
        with dr.open(copy) as buffer:
            assert list(ticks_in(buffer)) in (list(range(30)), list(new))
        with dr.open(copy, "r", checkpoint="early") as past:
            assert list(ticks_in(past)) in (list(range(9)), list(new))
        assert not (copy / "tick/c.90").exists()


@pytest.mark.slow
def test_a_killed_repair_can_be_run_again(path, tmp_path, tiny):
    with dr.open(path, schema={"obs": SCHEMA["obs"]}, flush_every=None) as buffer:
        buffer.extend({"obs": [[n] * 24 for n in range(12)]})
        buffer.checkpoint("kept")
        buffer.compact()
        buffer.checkpoint("kept")
        buffer.delete([0])
    flip(path / "obs/c.0.0", at=-1)
    copy = tmp_path / "copy"
    for _ in kills(path, copy, lambda: copy, lambda url: health.repair(url, confirm=bool)):
        health.repair(copy, confirm=bool)
        assert health.verify(copy).ok
        for checkpoint, first in ((None, 1), ("kept", 0)):
            with dr.open(copy, "r", checkpoint=checkpoint) as reader:
                assert reader.get(reader.ids())["obs"][:, 0].tolist() == list(range(first, 10))


@pytest.mark.slow
def test_the_crash_loop_loses_nothing(tmp_path):
    stages, commits = loop.run(tmp_path, kills=40, seed=0)
    assert stages.total() == 40
    assert len(stages) >= 4
    assert commits > 20


@pytest.mark.slow
def test_the_crash_loop_loses_nothing_on_s3(moto_server, tmp_path):  # noqa: F811
    options = {"storage_options": moto_server.options, "cache_dir": tmp_path}
    stages, commits = loop.run(moto_server.new_url(), kills=3, seed=0, **options)
    assert stages.total() == 3
    assert commits > 0


@pytest.mark.slow
def test_the_crash_loop_catches_deleting_before_committing(tmp_path, monkeypatch):
    publish = committer.Committer._publish

    def delete_then_publish(self, captured):
        for _ in range(20 if self._doomed else 0):  # Each is another moment for a kill.
            self._backend.delete(self._doomed)
        publish(self, captured)

    monkeypatch.setattr(committer.Committer, "_publish", delete_then_publish)
    with pytest.raises(Broken, match="is missing"):
        loop.run(tmp_path, kills=400, seed=0)


@pytest.mark.slow
def test_the_crash_loop_catches_a_note_that_runs_ahead_of_its_commit(tmp_path, monkeypatch):
    publish = Log.publish

    def note_then_publish(self, number, parts):
        self.leave_note(Note(number, is_closed=False))
        publish(self, number, parts)

    monkeypatch.setattr(Log, "publish", note_then_publish)
    with pytest.raises(Broken, match="the newest commit, is missing"):
        loop.run(tmp_path, kills=400, seed=0)


def test_the_crash_loop_catches_acknowledging_before_committing(tmp_path, monkeypatch):
    monkeypatch.setattr(dr.Buffer, "flush", lambda self: None)
    with pytest.raises(Broken, match="last acknowledged was"):
        loop.run(tmp_path, kills=400, seed=0)
