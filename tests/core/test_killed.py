"""The store that a killed writer of release 1.0 left opens whole, at its last commit."""

import shutil

import numpy as np
import pytest

import diskreplay as dr
from diskreplay import health
from tests.core import frozen, killed
from tests.support import fingerprint


@pytest.fixture
def store(path):
    shutil.unpack_archive(killed.ARCHIVE, path)
    assert list(path.glob("_log/tmp-*")) and (path / "action/c.1").exists()
    return path


def assert_holds(buf, times):
    batch = buf.get(buf.ids())
    assert batch["action"].tolist() == list(times)
    assert buf.priorities(batch.ids).tolist() == [1 + t % 4 for t in times]
    for row, t in enumerate(times):
        added = dr.Batch(frozen.step(t))
        assert np.array_equal(batch["edges"][row, : batch.lengths["edges"][row]], added["edges"])
        for name in buf.schema.keys() - {"edges", "value"}:
            assert np.array_equal(batch[name][row], added[name]), name


def test_a_reader_finds_every_committed_step_and_changes_nothing(store):
    before = fingerprint(store)
    for checkpoint, times in (None, range(50, 200)), ("early", range(120)):
        with dr.open(store, "r", checkpoint=checkpoint) as buf:
            assert_holds(buf, times)
    assert health.verify(store).ok and fingerprint(store) == before


@pytest.mark.parametrize(("checkpoint", "start", "stop"), [(None, 50, 200), ("early", 0, 120)])
def test_a_writer_clears_up_and_goes_on_with_the_open_episodes(store, checkpoint, start, stop):
    with dr.open(store, checkpoint=checkpoint) as buf:
        assert_holds(buf, range(start, stop))
        assert not list(store.glob("_log/tmp-*")) and not (store / "action/c.1").exists()
        latest = buf.get([stop - 2, stop - 1]).episode_ids.tolist()
        ids = frozen.add(buf, range(stop, stop + 4))
        assert min(ids) >= 230, "an id that the killed writer gave out came again"
        assert buf.get(ids[:2]).episode_ids.tolist() == latest
    assert health.verify(store).ok
    with dr.open(store, "r") as buf:
        assert_holds(buf, range(max(stop + 4 - 150, 0), stop + 4))
