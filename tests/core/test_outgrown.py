"""A prioritized index that grows many times over between two commits, at the real limits."""

import json
import shutil

import numpy as np
import pytest

import diskreplay as dr
from diskreplay import health
from tests.core import outgrown


def assert_whole(buf):
    ids, ticks = buf.ids(), np.arange(outgrown.STEPS)
    assert np.array_equal(buf.get(ids)["tick"], ticks % 251)
    assert np.array_equal(buf.priorities(ids), ticks % 3 + 1)


@pytest.mark.parametrize(
    ("mode", "checkpoint"), [("a", None), ("a", "here"), ("r", "here")], ids=str
)
def test_what_a_killed_writer_of_2_0_left_opens_whole_and_resumes(tmp_path, mode, checkpoint):
    shutil.unpack_archive(outgrown.ARCHIVE, tmp_path)
    assert health.verify(tmp_path / "store").ok
    with dr.open(tmp_path / "store", mode, checkpoint=checkpoint) as buf:
        batch, (ids, weights) = buf.sample(32), json.loads((tmp_path / "next.json").read_text())
        assert batch.ids.tolist() == ids
        np.testing.assert_allclose(batch.weights, weights, rtol=1e-6)
        assert_whole(buf)


def test_a_live_reader_follows_such_growth(path):
    with dr.open(path, sampler=dr.Prioritized(), flush_every=None) as buf:
        outgrown.add(buf, 0, 70_000)
        buf.flush()
        reader = dr.open(path, "r")
        reader.sample(8)
        outgrown.add(buf, 70_000, outgrown.STEPS)
        buf.flush()
        assert reader.refresh()
        assert_whole(reader)
        assert reader.sample(256).ids.max() > 70_000


def test_a_bug_while_loading_is_not_reported_as_damage(tmp_path, monkeypatch):
    shutil.unpack_archive(outgrown.ARCHIVE, tmp_path)
    monkeypatch.setattr("diskreplay.index.table.Table.drop_below", lambda *arguments: [][0])
    with pytest.raises(IndexError):
        dr.open(tmp_path / "store", "r")
