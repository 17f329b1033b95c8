"""A flipped bit in, the truncation of, or the loss of any one file."""

import shutil
from pathlib import Path

import pytest
import zarr

import diskreplay as dr
from diskreplay import health
from tests.stores import (
    SCHEMA,
    add_rounds,
    assert_windows_are_right,
    crashed_copy,
    flip,
    ticks_in,
    truncate,
)
from tests.support import fingerprint

pytestmark = pytest.mark.usefixtures("tiny")

LIVE = set(range(36)) - {4, 16}
HURTS = flip, truncate, Path.unlink
HARMLESS = {"_log/lock", "_log/reserve"}


def build(path, is_closed):
    with dr.open(path.with_name("writing"), schema=SCHEMA, flush_every=None) as buffer:
        add_rounds(buffer, 0, 6)
        buffer.checkpoint("early", metadata={"updates": 1})
        buffer.delete([4])
        add_rounds(buffer, 6, 5)
        buffer.flush()
        add_rounds(buffer, 11, 1)
        buffer.delete([16])
        buffer.flush()
        if not is_closed:
            return crashed_copy(buffer, path)
    return path.with_name("writing").rename(path)


def ids_in(loss):
    return {i for first, last in loss.ids for i in range(first, last + 1)}


@pytest.mark.slow
@pytest.mark.parametrize("is_closed", [True, False], ids=["closed", "crashed"])
@pytest.mark.parametrize("hurt", HURTS, ids=["flip", "truncate", "remove"])
def test_any_one_damaged_file_is_named_never_read_wrong_and_repaired(hurt, is_closed, tmp_path):
    original, path = build(tmp_path / "original", is_closed), tmp_path / "store"
    assert health.verify(original).ok
    for turn, name in enumerate(sorted(fingerprint(original).keys() - HARMLESS)):
        if not name.startswith(("_log/commits", "_log/head")) and HURTS[turn % 3] != hurt:
            continue  # The many files of one kind share the three fates out among them.
        shutil.rmtree(path, ignore_errors=True)
        shutil.copytree(original, path)
        hurt(path / name)
        try:
            check_reads(path, name)
            if is_closed or name != "_log/head" or hurt is not Path.unlink:
                check_repair(path, name, is_closed)
        except BaseException as error:
            error.add_note(f"after damage to {name}")
            raise


def check_reads(path, name):
    for checkpoint, ids in ((None, LIVE), ("early", range(18))):
        try:
            with dr.open(path, "r", checkpoint=checkpoint) as reader:
                assert ticks_in(reader) == {i: i for i in ids}
        except dr.CorruptionError as error:
            assert name in str(error)


def check_repair(path, name, is_closed):
    report = health.repair(path, confirm=lambda report: True)
    assert [fault.object for fault in report.faults] == [name]
    assert health.verify(path).ok
    with dr.open(path, "r") as reader:
        kept = ticks_in(reader)
        assert_windows_are_right(reader)
        checkpoints = reader.checkpoints
    assert all(step_id == tick for step_id, tick in kept.items())
    assert len(kept) == report.steps
    lost, notes = LIVE - kept.keys(), " ".join(report.notes)
    if "commits" in name and not is_closed:
        assert lost <= ids_in(report.lost) or "only in the newest commits" in notes
        assert kept.keys() <= LIVE or "may be back" in notes
        assert kept.keys() >= LIVE & set(range(28))  # These were in segments.
    else:
        # Like a commit, a page may be the only record of a removal until the store is closed.
        is_record_lost = name.startswith("_log/pages/") and not is_closed
        assert kept.keys() <= LIVE or (is_record_lost and "may be back" in notes)
        assert lost == ids_in(report.lost)
        assert not lost or "/c." in name
    if "early" in checkpoints:
        with dr.open(path, "r", checkpoint="early") as past:
            missing = set(range(18)) - ticks_in(past).keys()
        if "commits" not in name:
            assert missing == ids_in(report.checkpoints.get("early", health.Loss()))
    else:
        assert "commits" in name
        assert "checkpoint" in notes.lower()
    assert zarr.open_array(path / "_index/live", mode="r")[:].sum() == len(kept)


@pytest.mark.parametrize("name", sorted(HARMLESS))
def test_the_lock_and_the_reserve_can_be_lost(name, path):
    (build(path, is_closed=True) / name).unlink()
    assert health.verify(path).ok
    with dr.open(path) as buffer:
        assert ticks_in(buffer).keys() == LIVE


def test_a_writer_whose_lock_file_is_deleted_takes_it_again(path):
    with dr.open(path, schema=SCHEMA) as buffer:
        (path / "_log/lock").unlink()
        add_rounds(buffer, 0, 1)
        with pytest.raises(dr.LockedError):
            dr.open(path)


def test_a_writer_whose_lock_has_passed_to_another_commits_nothing(path):
    first = dr.open(path, schema=SCHEMA, flush_every=None)
    add_rounds(first, 0, 2)
    first.flush()
    add_rounds(first, 2, 1)
    (path / "_log/lock").unlink()
    dr.open(path).close()
    with pytest.raises(dr.LockedError, match="another writer"):
        first.close()
    assert list(ticks_in(path)) == list(range(6))
    assert health.verify(path).ok


def test_a_missing_shard_raises_by_name_and_a_chunk_of_zeros_reads(path):
    with dr.open(path) as buffer:
        buffer.extend({"x": [0] * 14 + [5] * 14})
    with dr.open(path, "r") as reader:
        assert reader.get(reader.ids())["x"].tolist() == [0] * 14 + [5] * 14
    (path / "x/c.0").unlink()
    with (
        dr.open(path, "r") as reader,
        pytest.raises(dr.CorruptionError, match=r"x/c\.0 is missing"),
    ):
        reader.get([3])


def test_a_shard_in_the_place_of_another_is_not_believed(path):
    with dr.open(path) as buffer:
        buffer.extend({"x": range(28)})
    shutil.copy(path / "x/c.1", path / "x/c.0")
    with dr.open(path, "r") as reader, pytest.raises(dr.CorruptionError, match=r"x/c\.0"):
        reader.get([3])
    assert health.repair(path, confirm=bool).lost.ids == [[0, 13]]
