"""`verify` and `repair`: what they say, and how much they save."""

import json
import shutil
import threading

import numpy as np
import pytest

import diskreplay as dr
from diskreplay import health
from diskreplay.index.records import STEP
from tests.cli.runner import run  # noqa: F401
from tests.s3 import moto_server  # noqa: F401
from tests.stores import (
    SCHEMA,
    add_episode,
    add_rounds,
    assert_windows_are_right,
    commits,
    crashed_copy,
    flip,
    forge,
    ticks_in,
)
from tests.support import fingerprint

ROWS = (np.arange(4000)[:, None] // [1, 3, 7, 11]).astype(np.int64)  # 256 rows to a chunk


def build(url, compression="zstd", **options):
    schema = {"x": dr.Field((4,), "int64", compression=compression)}
    with dr.open(url, schema=schema, **options) as buffer:
        buffer.extend({"x": ROWS, "terminated": np.arange(4000) % 100 == 99})
    return url


def chunk_start(content, chunk):
    return int.from_bytes(content[16 * chunk : 16 * chunk + 8], "little")


def kept_ids(url, **options):
    with dr.open(url, "r", **options) as reader:
        ids = reader.ids()
        np.testing.assert_array_equal(reader.get(ids)["x"], ROWS[ids])
    return ids.tolist()


@pytest.mark.parametrize("compression", ["zstd", "blosc", None])
@pytest.mark.parametrize("index_too", [False, True])
def test_repair_loses_only_the_damaged_chunk(compression, index_too, path):
    shard = build(path, compression) / "x/c.0.0"
    flip(shard, at=chunk_start(shard.read_bytes(), 2) + 30)
    if index_too:
        flip(shard, at=16 * 9)
    report = health.repair(path, confirm=bool)
    assert report.faults[0].episodes == list(range(40))
    assert report.lost == health.Loss(256, [[512, 767]], {5: 88, 6: 100, 7: 68})
    assert kept_ids(path) == [*range(512), *range(768, 4000)]


@pytest.mark.parametrize("compression", ["zstd", "blosc", None])
def test_a_shard_whose_index_is_wiped_loses_nothing(compression, path):
    with open(build(path, compression) / "x/c.0.0", "r+b") as shard:
        shard.write(bytes(4096))
    assert health.repair(path, confirm=bool).lost.steps == 0
    assert kept_ids(path) == list(range(4000))


def test_a_closed_store_that_has_lost_every_commit_comes_back_exactly(path, tiny):
    with dr.open(path, schema=SCHEMA, capacity=50) as buffer:
        add_rounds(buffer, 0, 21)
        buffer.delete([20, 40])
        buffer.update([30], score=-1)
        ticks, table = ticks_in(buffer), buffer.episodes.table()
        scores = buffer.get(buffer.ids())["score"]
    shutil.rmtree(path / "_log/commits")
    assert health.repair(path, confirm=bool).lost.steps == 0
    with dr.open(path) as buffer:
        assert ticks_in(buffer) == ticks
        assert buffer.capacity == 50
        np.testing.assert_equal(buffer.episodes.table(), table)
        np.testing.assert_equal(buffer.get(buffer.ids())["score"], scores)
        assert_windows_are_right(buffer)
        assert {episode["tick"][0] for episode in buffer.sample_episodes(200)} == {
            21,
            23,
            42,
            43,
            44,
        }


def test_a_lost_commit_in_the_middle_of_a_chain_costs_only_its_own_steps(path, tmp_path):
    with dr.open(tmp_path / "writing", schema=SCHEMA, flush_every=None) as buffer:
        for first in range(0, 12, 3):
            add_rounds(buffer, first, 3)
            buffer.flush()
        buffer.update_priorities([0, 35], 99.0)
        buffer.flush()
        crashed_copy(buffer, path)
    commits(path)[-4].unlink()
    assert health.repair(path, confirm=bool).lost.ids == [[9, 17]]
    with dr.open(path) as buffer:
        assert ticks_in(buffer) == {i: i for i in [*range(9), *range(18, 36)]}
        assert buffer.priorities([0, 1, 20, 35]).tolist() == [99, 2, 21, 99]
        assert buffer.get([1, 20])["score"].tolist() == [2, 40]
        assert_windows_are_right(buffer)
        with pytest.raises(KeyError):
            buffer.get([8], n_step=2)


def test_ids_that_only_a_lost_commit_knew_are_not_given_out_again(path, tmp_path):
    with dr.open(tmp_path / "first", flush_every=None) as buffer:
        buffer.add(x=0)
        buffer.flush()
        crashed_copy(buffer, tmp_path / "second")
    known = len(commits(tmp_path / "second"))
    with dr.open(tmp_path / "second", flush_every=None) as buffer:
        highest = buffer.add(x=1)
        buffer.flush()
        crashed_copy(buffer, path)
    for file in commits(path)[known:]:
        file.unlink()
    health.repair(path, confirm=bool)
    with dr.open(path) as buffer:
        assert buffer.ids().tolist() == [0]
        assert buffer.add(x=2) > highest


def test_both_sides_of_a_rewind_stay_apart_when_the_index_is_lost(path, tmp_path, tiny):
    with dr.open(tmp_path / "writing", schema=SCHEMA) as buffer:
        add_episode(buffer, 0)
        buffer.checkpoint("fork")
        add_episode(buffer, 1)
    with dr.open(tmp_path / "writing", checkpoint="fork", flush_every=None) as buffer:
        add_episode(buffer, 2)
        buffer.compact()
        crashed_copy(buffer, path)
    shutil.rmtree(path / "_log/commits")
    assert "may be back" in " ".join(health.repair(path, confirm=bool).notes)
    with dr.open(path, "r") as reader:
        assert reader.episodes.table()["length"].tolist() == [7, 7, 7]
        assert_windows_are_right(reader)


def test_a_label_is_written_again_for_the_steps_of_checkpoints_too(path):
    with dr.open(build(path)) as buffer:
        buffer.checkpoint("all")
        buffer.delete(range(100))
    (path / "_log/labels/000000000000").unlink()
    assert health.repair(path, confirm=bool).lost.steps == 0
    dr.open(path, checkpoint="all").close()
    assert health.verify(path).ok


def test_steps_that_a_rebuilt_reservoir_has_no_room_for_are_reported(path, tmp_path, tiny):
    options = {"capacity": 20, "eviction": dr.Reservoir(), "seed": 0, "flush_every": None}
    with dr.open(tmp_path / "writing", schema=SCHEMA, **options) as buffer:
        for first in range(0, 20, 2):
            add_rounds(buffer, first, 2)
            buffer.checkpoint(str(first))
        buffer.compact()
        live = set(buffer.ids().tolist())
        crashed_copy(buffer, path)
    shutil.rmtree(path / "_log/commits")
    ranges = health.repair(path, confirm=bool).lost.ids
    assert set() < live - ticks_in(path).keys() <= {i for a, b in ranges for i in range(a, b + 1)}


def test_verify_finds_an_index_that_points_at_the_wrong_rows(path):
    with dr.open(build(path)) as buffer:
        buffer.compact()

    def swap_two_rows(header, blobs):
        rows = blobs["steps/added"].view(STEP)["row"]
        rows[[3, 250]] = rows[[250, 3]]

    forge(commits(path)[-1], swap_two_rows)
    report = health.repair(path, confirm=bool)
    assert "index disagrees with segment 0" in report.faults[0].problem
    assert set(range(4000)) - set(kept_ids(path)) == {3, 250}


@pytest.mark.slow
def test_verify_passes_beside_a_writer_that_evicts_folds_and_checkpoints(path, tiny):
    done = threading.Event()
    with dr.open(path, schema=SCHEMA, capacity=40, flush_every=None) as buffer:

        def write():
            for first in range(0, 10**6, 4):
                add_rounds(buffer, first, 4)
                buffer.checkpoint("latest") if first % 16 == 0 else buffer.flush()
                if done.is_set():
                    return

        (writer := threading.Thread(target=write)).start()
        reports = []
        try:
            while len({report.commit for report in reports}) < 25:
                reports.append(health.verify(path))
        finally:
            done.set()
            writer.join()
        assert [report.faults for report in reports if not report.ok] == []
        with pytest.raises(dr.LockedError):
            health.repair(path, confirm=bool)


def test_verify_reports_its_progress_in_bytes(path):
    calls = []
    health.verify(build(path), progress=lambda *call: calls.append(call))
    size = (path / "x/c.0.0").stat().st_size + (path / "terminated/c.0").stat().st_size
    assert calls == [(0, size), (size, size)]


@pytest.mark.slow
def test_a_store_in_a_bucket_is_verified_and_repaired(moto_server):  # noqa: F811
    options = {"storage_options": moto_server.options}
    url = build(moto_server.new_url(), **options)
    assert health.verify(url, **options).ok
    content = bytearray(moto_server.read(f"{url}/x/c.0.0"))
    content[chunk_start(content, 1) + 30] ^= 1
    moto_server.write(f"{url}/x/c.0.0", bytes(content))
    moto_server.remove(f"{url}/{max(key for key in moto_server.objects(url) if 'commits' in key)}")
    before = moto_server.objects(url)
    assert len(health.verify(url, **options).faults) == 2
    assert moto_server.objects(url) == before
    assert health.repair(url, confirm=bool, **options).lost.ids == [[256, 511]]
    assert kept_ids(url, **options) == [*range(256), *range(512, 4000)]
    assert health.verify(url, **options).ok


def test_the_commands_name_the_damage_and_destroy_nothing_without_yes(run, tmp_path):  # noqa: F811
    build(tmp_path / "good")
    shard = build(tmp_path / "bad") / "x/c.0.0"
    flip(shard, at=chunk_start(shard.read_bytes(), 0) + 30)
    before = fingerprint(tmp_path)
    found = run("verify", tmp_path)
    assert found.status == 1
    assert "good: OK, 4,000 steps" in found.out
    assert "x/c.0.0 is damaged: it fails its checksum\n    holds episodes 0-39" in found.out
    refused = run("repair", tmp_path / "bad")
    assert refused.status == 1
    assert "ids 0-255\n  in episodes 0-2" in refused.out
    assert "--yes" in refused.err
    assert fingerprint(tmp_path) == before
    repaired = run("repair", tmp_path / "bad", "--yes", "--json")
    assert repaired.status == 0
    assert json.loads(repaired.out)["lost"]["episodes"] == {"0": 100, "1": 100, "2": 56}
    checked = run("verify", tmp_path / "bad", "--json")
    assert (checked.status, json.loads(checked.out)["stores"][0]["steps"]) == (0, 3744)


def test_a_folder_that_is_no_store_is_refused_untouched(tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    with pytest.raises(dr.UsageError, match="no diskreplay store"):
        health.repair(tmp_path, confirm=bool)
    assert [file.name for file in tmp_path.iterdir()] == ["notes.txt"]


def test_a_store_without_its_log_is_not_taken_for_no_store(path):
    with dr.open(path) as buffer:
        buffer.extend({"obs": ROWS})
    shutil.rmtree(path / "_log")
    before = fingerprint(path)
    with pytest.raises(dr.UsageError, match="has lost its folder _log"):
        health.repair(path, confirm=bool)
    assert fingerprint(path) == before
