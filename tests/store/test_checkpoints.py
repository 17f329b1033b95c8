"""Checkpoints are exact and copy nothing."""

import json
import tracemalloc

import numpy as np
import pytest

import diskreplay as dr
from diskreplay import health
from tests.stores import SCHEMA, add_rounds, crashed_copy, ticks_in
from tests.support import disk_use, episode, python
from tools.benchmarks.checkpoint import Run

DRAW_FIVE = """
import json, sys
import diskreplay as dr
for path in sys.argv[1:]:
    with dr.open(path, checkpoint="here") as buffer:
        batches = [buffer.sample(32) for _ in range(5)]
        print(json.dumps([[b["action"].tolist(), b.weights.tolist()] for b in batches]))
"""


@pytest.mark.slow
def test_a_new_process_draws_the_same_batches_from_a_checkpoint(tmp_path):
    expected = {}
    for sampler in (dr.Uniform(), dr.Prioritized(beta_steps=8), dr.Epochs()):
        with dr.open(path := tmp_path / type(sampler).__name__, sampler=sampler) as buffer:
            buffer.extend(episode(0, 1000), priority=np.arange(1000.0))
            buffer.sample(7)
            buffer.checkpoint("here")
            batches = [buffer.sample(32) for _ in range(5)]
            expected[path] = [[b["action"].tolist(), b.weights.tolist()] for b in batches]
            buffer.update_priorities(buffer.ids(), 1.0)
            buffer.extend(episode(1000, 10))
    drawn = python(DRAW_FIVE, *expected).splitlines()
    assert list(map(json.loads, drawn)) == list(expected.values())


def test_a_second_checkpoint_of_a_large_store_rewrites_nothing_and_takes_little_memory(path):
    def files():
        found = (file for file in path.rglob("*") if file.is_file() and "_log" not in file.parts)
        return {file: (file.stat().st_ino, file.stat().st_mtime_ns) for file in found}

    frames = np.random.default_rng(0).integers(0, 256, (1024, 2**15), np.uint8)
    with dr.open(path, cache="32MB", flush_every=None) as buffer:
        for _ in range(8):
            buffer.extend({"frame": frames})
        buffer.compact()
        buffer.checkpoint("first")
        shards, size = files(), disk_use(path)
        assert size > 256 * 2**20
        tracemalloc.start()
        buffer.extend({"frame": frames[:10]})
        buffer.checkpoint("second")
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        assert files() == shards
        assert disk_use(path) - size < 11 * 2**15
        assert peak < 4 * 2**20
        buffer.clear()
        for name in ("first", "second"):
            buffer.delete_checkpoint(name)
        assert disk_use(path) < 2 * 2**20


def test_a_checkpoint_writes_no_more_in_a_store_ten_times_as_large(tmp_path):
    written = []
    for steps in (20_000, 200_000):
        with Run(tmp_path / str(steps), steps) as run:
            written.append(np.median([run.checkpoint().bytes for _ in range(5)]))
    assert 0 < written[1] < 1.2 * written[0]


def test_a_checkpoint_outlives_eviction_and_compaction_and_a_rewind_can_be_undone(path, tiny):
    with dr.open(path, schema=SCHEMA, capacity=30) as buffer:
        add_rounds(buffer, 0, 10)
        buffer.checkpoint("early")
        add_rounds(buffer, 10, 30)
        buffer.compact()
    with dr.open(path, checkpoint="early") as buffer:
        assert list(ticks_in(buffer)) == list(range(30))
        add_rounds(buffer, 10, 1)
        assert buffer.ids()[-3:].min() >= 120
    with dr.open(path, checkpoint="before-rewind") as buffer:
        assert list(ticks_in(buffer)) == list(range(90, 120))
    assert health.verify(path).ok


def test_ids_given_out_before_a_crash_are_not_given_out_again(path, tmp_path):
    with dr.open(tmp_path / "writing", flush_every=None) as buffer:
        buffer.add(x=0)
        buffer.checkpoint("start")
        crashed_copy(buffer, path)
        never_committed = buffer.extend({"x": range(100)})
    with dr.open(path, checkpoint="start") as buffer:
        assert buffer.add(x=1) > never_committed.max()


def test_a_rewind_to_an_unknown_name_changes_nothing(path):
    with dr.open(path) as buffer:
        buffer.add(x=0)
        buffer.checkpoint("known")
    with pytest.raises(dr.UsageError, match="'known'"):
        dr.open(path, checkpoint="unknown")
    with dr.open(path) as buffer:
        assert (len(buffer), list(buffer.checkpoints)) == (1, ["known"])
