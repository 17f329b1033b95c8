"""Modes, stored settings, the lock, exact resumption, and bounds on memory and files."""

import pickle

import numpy as np
import pytest
import zarr

import diskreplay as dr
from tests.support import disk_use, episode, fingerprint, python


def test_reopening_neither_loses_nor_repeats_a_step(path):
    with dr.open(path) as buf:
        ids = buf.extend(episode(0, 500))
    before = fingerprint(path)
    for _ in range(3):
        with dr.open(path) as buf:
            assert buf.ids().tolist() == ids.tolist() == sorted(set(ids))
    assert fingerprint(path) == before


@pytest.mark.slow
@pytest.mark.parametrize("sampler", [dr.Uniform(), dr.Prioritized(beta_steps=50), dr.Epochs()])
@pytest.mark.parametrize("eviction", [dr.Fifo(), dr.Reservoir(), dr.Reservoir("episode")])
def test_closing_and_reopening_changes_no_later_result(tmp_path, tiny, sampler, eviction):
    window = {} if eviction == dr.Reservoir() else {"n_step": 3, "stack": 2}

    def run(path, reopen_at):
        buf = dr.open(
            path, capacity=90, eviction=eviction, sampler=sampler, seed=7, flush_every=0.01
        )
        results = []
        for t in range(400):
            if t in reopen_at:
                buf.compact() if t % 2 else None
                buf.close()
                buf = dr.open(path, seed=t)
            obs, stream = np.array([t, t % 3]), t % 3
            step = {"obs": obs, "reward": t / 7, "next_obs": obs + np.array([3, 0])}
            results.append(buf.add(step, terminated=t % 17 == 0, stream=stream))
            if t > 20 and t % 3 == 0:
                batch = buf.sample(8, **window)
                buf.update_priorities(batch.ids, batch["reward"] % 3)
                arrays = (
                    *batch.values(),
                    batch.ids,
                    batch.weights,
                    batch.discounts,
                    batch.episode_ids,
                )
                results.append([array.tobytes() for array in arrays])
        buf.close()
        return results

    assert run(tmp_path / "whole", ()) == run(tmp_path / "broken", (1, 100, 101, 233))


def test_no_mode_wipes_anything(path, tmp_path):
    with pytest.raises(dr.UsageError, match="no diskreplay store"):
        dr.open(path, "r")
    assert not path.exists()
    dr.open(path, "x").close()
    with pytest.raises(dr.UsageError, match="already a store"):
        dr.open(path, "x")
    with pytest.raises(dr.UsageError, match="not 'w'"):
        dr.open(path, "w")
    (tmp_path / "notes.txt").write_text("mine")
    with pytest.raises(dr.UsageError, match="not empty"):
        dr.open(tmp_path)
    with pytest.raises(dr.UsageError, match="not a folder"):
        dr.open(tmp_path / "notes.txt")
    assert sorted(entry.name for entry in tmp_path.iterdir()) == ["notes.txt", "store"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"capacity": 20}, "capacity=10, not capacity=20"),
        ({"eviction": dr.Reservoir()}, r"Fifo\(\), not eviction=Reservoir"),
        ({"schema": {"x": dr.Field((), "int8")}}, "'x'.*int8.*int64"),
        ({"schema": {"y": dr.Field((), "int8")}}, "'y'.*no such field"),
        ({"schema": {"x": "int64"}}, "must be a dr.Field"),
        ({"capacity": -1}, "not -1"),
        ({"sampler": dr.Prioritized}, "sampler must be"),
        ({"cache": "lots"}, "'lots'"),
        ({"flush_every": -1}, "flush_every"),
        ({"checkpoint": "nope"}, "no checkpoint 'nope'"),
    ],
)
def test_a_conflicting_or_bad_setting_is_refused_with_both_values(path, options, message):
    with dr.open(path, capacity=10) as buf:
        buf.add(x=1)
    before = fingerprint(path)
    with pytest.raises(dr.UsageError, match=message):
        dr.open(path, **options)
    assert fingerprint(path) == before
    dr.open(path).close()


def test_settings_are_remembered_and_the_sampler_may_change(path):
    with dr.open(path, capacity=10, max_uses=9, sampler=dr.Prioritized(alpha=1)) as buf:
        buf.extend({"x": np.arange(10)}, priority=np.arange(10))
        buf.resize(3)
    dr.open(path, sampler=dr.Uniform()).close()
    with dr.open(path) as buf:
        assert (buf.capacity, buf.max_uses, buf.sampler) == (3, 9, dr.Uniform())
        assert buf.priorities(buf.ids()).tolist() == [7, 8, 9]


def test_there_is_one_writer_and_a_dropped_one_commits_and_lets_go(path):
    buf = dr.open(path, flush_every=None)
    buf.add(x=1)
    with pytest.raises(dr.LockedError, match="already has a writer"):
        dr.open(path)
    cycle = [buf]
    cycle.append(cycle)
    del buf, cycle
    with dr.open(path) as buf:
        assert len(buf) == 1
    for call in (len, pickle.dumps, lambda buf: buf.add(x=2), lambda buf: buf.flush()):
        with pytest.raises(dr.UsageError, match="closed"):
            call(buf)


def test_a_buffer_left_open_is_committed_at_exit(path):
    python("import sys, diskreplay as dr; buf = dr.open(sys.argv[1]); buf.add(x=5)", path)
    assert zarr.open_group(path, mode="r")["x"][:].tolist() == [5]


def test_a_reader_refuses_writes_and_keeps_its_own_priorities(path):
    with dr.open(path, flush_every=None) as writer:
        writer.extend({"x": [0, 1]})
        writer.flush()
        reader = dr.open(path, "r")
        for call in (lambda: reader.add(x=1), lambda: reader.delete([0]), reader.compact):
            with pytest.raises(dr.UsageError, match="mode='r'"):
                call()
        reader.update_priorities([0], [5])
        writer.add(x=2, priority=3.0)
        assert (reader.refresh(), len(reader)) == (False, 2)
        for commit in (writer.flush, writer.compact):
            commit()
            assert reader.refresh()
            assert reader.priorities([0, 1, 2]).tolist() == [5, 1, 3]
        assert writer.priorities([0]).tolist() == [1]


def test_disk_use_levels_off_and_capacity_holds_whatever_the_episodes(path):
    random, sizes = np.random.default_rng(0), []
    with dr.open(path, capacity=100, cache="4MB") as buf:
        for length in [5] * 200 + [50] * 200:
            buf.add_episode(
                {"obs": random.integers(0, 256, (length + 1, 4000), "u1"), "a": [0] * length}
            )
            assert len(buf) <= 100
            if random.random() < 0.1:
                buf.flush()
                sizes.append(disk_use(path))
    assert max(sizes) < 5_000_000  # Of 45 MB written.


MANY_EPISODES = """
import resource, sys, numpy as np, diskreplay as dr
resource.setrlimit(resource.RLIMIT_NOFILE, (128, 128))
dr.open(sys.argv[1]).close()
from diskreplay.storage import array
from diskreplay.storage import mapped
array.MAX_SEGMENT_ROWS, mapped.MAX_MAPS = int(sys.argv[2]), 100
with dr.open(sys.argv[1]) as buf:
    for start in range(0, 40_000, 4):
        buf.add_episode({"obs": np.arange(start, start + 4), "terminated": [0, 0, 1]})
reader = dr.open(sys.argv[1], "r")
for _ in range(20):
    batch = reader.sample(30)
    assert (batch["next_obs"] == batch["obs"] + 1).all()
    assert (batch["obs"] // 4 == batch.episode_ids).all()
print(len(reader.episodes), open("/proc/self/maps").read().count(sys.argv[1]))
"""


@pytest.mark.slow
@pytest.mark.parametrize(("segment_rows", "most_files"), [(2**16, 25), (256, 1500)])
def test_descriptors_maps_and_files_do_not_follow_episodes(path, segment_rows, most_files):
    episodes, maps = map(int, python(MANY_EPISODES, path, segment_rows).split())
    assert episodes == 10_000
    assert maps <= 110
    assert len(fingerprint(path)) <= most_files


HEAP = """
import re, sys, numpy as np, diskreplay as dr
heap = lambda: int(re.search(r"RssAnon:\\s*(\\d+)", open("/proc/self/status").read())[1]) * 1024
frames = np.random.default_rng(0).integers(0, 256, (101, 84, 84), "u1")
with dr.open(sys.argv[1], cache="8MB") as buf:
    sizes = []
    for _ in range(230):
        buf.add_episode({"obs": frames, "action": np.arange(100)})
        buf.sample(32, stack=4), buf.episodes[len(sizes) // 2]
        sizes.append(heap())
print(max(sizes[115:]) - max(sizes[:40]))
"""


@pytest.mark.slow
def test_the_heap_levels_off_at_twenty_times_the_cache(path):
    assert int(python(HEAP, path)) < 16_000_000


def test_plain_zarr_reads_a_closed_store_with_no_code_of_ours(path):
    with dr.open(path, capacity=7) as buf:
        for t in range(5):
            buf.add_batch({"obs": [t, 100 + t], "next_obs": [t + 1, 101 + t], "reward": [1, 2]})
    code = """
import sys, warnings, numpy as np, zarr
warnings.simplefilter("error")
group = zarr.open_group(sys.argv[1], mode="r")
rows = np.flatnonzero(group["_index/live"][:])
rows = rows[group["_index/id"][:][rows].argsort()]
obs = group["obs"][:]
print(sorted(group), obs[rows], obs[rows + 1] - obs[rows], group["_index/episode"][:][rows])
assert "diskreplay" not in sys.modules
"""
    assert python(code, path).strip() == (
        "['_index', '_log', 'obs', 'reward'] [101   2 102   3 103   4 104] [1 1 1 1 1 1 1] "
        "[1 0 1 0 1 0 1]"
    )


def test_a_scan_does_not_churn_the_hot_cache(path):
    frames = np.random.default_rng(0).integers(0, 4, (51, 64, 64), "u1")
    with dr.open(path, cache="4MB") as buf:
        for _ in range(100):
            buf.add_episode({"obs": frames, "action": np.arange(50)})
    buf = dr.open(path, "r", cache="2MB")

    def chunks_decoded_by(episode_ids):
        before = buf.stats()["chunks_decoded"]
        for episode_id in episode_ids:
            assert (buf.episodes[episode_id]["obs"] == frames[:-1]).all()
        return buf.stats()["chunks_decoded"] - before

    assert chunks_decoded_by([97, 98, 99]) > 0
    for _ in range(5):
        chunks_decoded_by([10, 20])
    assert chunks_decoded_by(range(100)) > 300
    buf.sample(500), list(buf.episodes)
    assert chunks_decoded_by([97, 98, 99, 10, 20]) == 0
    assert buf.stats()["cache_hits"] > 0
    assert buf.stats()["cache_bytes"] <= 2_000_000


@pytest.mark.parametrize("sampler", [dr.Uniform(), dr.Prioritized(), dr.Epochs()])
def test_after_a_rewind_draws_repeat_over_new_steps_too(path, sampler):
    def go_on(buf):
        ids = [buf.extend(episode(start, 7)) for start in range(10, 70, 10)]
        return np.concatenate(ids), [buf.sample(20)["action"].tolist() for _ in range(5)]

    with dr.open(path, capacity=30, sampler=sampler, seed=0) as buf:
        buf.extend(episode(0, 7)), buf.sample(2), buf.checkpoint("start")
        first_ids, expected = go_on(buf)
    with dr.open(path, checkpoint="start") as buf:
        ids, drawn = go_on(buf)
    assert drawn == expected
    assert ids.min() > first_ids.max()


def test_a_writers_draw_does_not_stop_a_reader_prioritizing_new_steps(path):
    with dr.open(path, sampler=dr.Prioritized()) as writer:
        writer.extend({"x": [0, 1]}), writer.sample(1), writer.flush()
        reader = dr.open(path, "r")
        reader.update_priorities([0], [9])
        writer.add(x=2), writer.flush(), reader.refresh()
        assert reader.priorities([2]).tolist() == [9]
