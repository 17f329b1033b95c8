"""What a large index takes in memory, in address space and in writes."""

import sys
from pathlib import Path

import numpy as np
import pytest

import diskreplay as dr
from diskreplay.view import store_of
from tests.support import python

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")

OPENING = """
import resource, sys
import diskreplay as dr

def taken():
    with open("/proc/self/statm") as file:
        return int(file.read().split()[0]) * resource.getpagesize()

kept = [dr.open(sys.argv[1], "r")]
kept[0].sample(1)
for path in sys.argv[1:]:
    before = taken()
    reader = dr.open(path, "r")
    reader.sample(1)
    print(taken() - before)
    kept.append(reader)
"""


def nameless_maps():
    """Their lines in /proc, apart from those of files in RAM."""
    lines = Path("/proc/self/maps").read_text().splitlines()
    return {line for line in lines if line.endswith("(deleted)") and "memfd:" not in line}


def wide_store(path, count, **options):
    with dr.open(path, schema={"state": dr.Field((2048,), "f4", mutable=True)}) as buffer:
        buffer.extend({"state": np.random.default_rng(0).random((count, 2048), np.float32)})
    return dr.open(path, flush_every=None, **options)


def test_the_working_copy_of_an_index_that_fits_in_ram_is_in_no_file(path):
    before = nameless_maps()
    with dr.open(path, sampler=dr.Prioritized(), flush_every=None) as buffer:
        buffer.extend({"x": np.arange(400_000)}, priority=2)
        buffer.sample(256)
        assert nameless_maps() <= before
        assert buffer.stats()["scratch_bytes"] == 0
        assert 45 < buffer.stats()["index_bytes"] / 400_000 < 80


def test_an_index_moves_to_a_file_in_cache_dir_when_ram_runs_short(path, tmp_path, monkeypatch):
    monkeypatch.setattr("diskreplay.native.sparse.ALLOWANCE", 2**20)
    (folder := tmp_path / "cache").mkdir()
    options = {"capacity": 400_000, "flush_every": None, "cache_dir": folder}
    with dr.open(path, **options) as buffer:
        buffer.extend({"x": np.arange(400_000)})
        assert buffer.stats()["scratch_bytes"] == 0
        monkeypatch.setattr("diskreplay.native.memory.free_bytes", lambda: 0)
        for first in range(400_000, 1_200_000, 100_000):
            buffer.extend({"x": first + np.arange(100_000)})
            batch = buffer.sample(500)
            assert np.array_equal(batch["x"], batch.ids)
        stats = buffer.stats()
        assert stats["scratch_bytes"] > 37 * 400_000 > 2 * stats["index_bytes"]
        assert any(str(folder) in line for line in nameless_maps())
        assert np.array_equal(buffer.ids(), np.arange(800_000, 1_200_000))


@pytest.mark.slow
def test_opening_takes_no_more_address_space_after_many_more_steps_have_come_and_gone(tmp_path):
    for name, count in (("young", 5), ("old", 50)):
        with dr.open(tmp_path / name, capacity=100_000, sampler=dr.Prioritized()) as buffer:
            for _ in range(count):
                buffer.extend({"x": np.zeros(2**17, "u1")}, priority=2)
    young, old = map(int, python(OPENING, tmp_path / "young", tmp_path / "old").split())
    assert 37 * 100_000 < old < young + 2**21


def test_a_writer_and_its_follower_give_up_all_room_for_evicted_steps(path, tiny):
    with dr.open(path, capacity=100, sampler=dr.Prioritized(), flush_every=None) as buffer:
        buffer.flush()
        reader = dr.open(path, "r")
        for first in range(0, 4000, 100):
            buffer.extend({"x": first + np.arange(100)}, priority=2)
            buffer.flush(), reader.refresh()
            for batch in (reader.sample(8), buffer.sample(8)):
                assert np.array_equal(batch["x"], batch.ids)
        for source in (buffer, reader):
            with store_of(source).reading() as state:
                assert state.index.steps.count == 4000
                for table in state.index.step_tables():
                    assert len(table.data) == 8 * len(table.pages) < 400
                    assert len(table.dirty.bits) < 200
                assert len(state.index.priorities._tree._sums) < 120


def test_stats_report_the_working_copy_of_a_mutable_field(path):
    size = 2000 * 2048 * 4
    with wide_store(path, 2000, cache="1MB") as buffer, dr.open(path, "r") as reader:
        assert reader.stats()["index_bytes"] < size / 5
        for source in (buffer, reader):
            source.get(source.ids())
            stats = source.stats()
            assert size < stats["index_bytes"] + stats["scratch_bytes"] < 1.5 * size


@pytest.mark.slow
@pytest.mark.parametrize("among", [4096, 1000, 256], ids=["all", "some", "the same"])
def test_commits_write_at_most_four_times_what_changed_in_a_wide_field(path, among):
    random, sizes = np.random.default_rng(0), {}

    def written():
        files = [*path.glob("_log/commits/*"), *path.glob("_log/pages/*")]
        sizes.update({file: file.stat().st_size for file in files})
        return sum(sizes.values())

    with wide_store(path, 4096) as buffer:
        before, chosen = written(), random.permutation(4096)[:among]
        for _ in range(30):
            ids, values = random.permutation(chosen)[:256], random.random((256, 2048), np.float32)
            buffer.update(ids, state=values)
            buffer.flush()
            total = written() - before
        assert total < 4 * 30 * values.nbytes * 7 / 8  # That is how well they compress.
        with dr.open(path, "r") as reader:
            assert np.array_equal(
                reader.get(np.arange(4096))["state"], buffer.get(np.arange(4096))["state"]
            )
