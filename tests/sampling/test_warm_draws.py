"""A uniform draw that has everything at hand takes a short path, which changes no result."""

import sys

import numpy as np
import pytest

import diskreplay as dr


def steps(first, count):
    ids = np.arange(first, first + count, dtype=np.float32)
    return {"obs": ids, "next_obs": ids + 1, "reward": ids, "terminated": ids % 50 == 49}


def is_short(buffer, **options):
    calls = []
    sys.setprofile(lambda frame, event, _: event == "call" and calls.append(frame))
    try:
        buffer.sample(8, **options)
    finally:
        sys.setprofile(None)
    return len(calls) == 1


def warmed(path, mode="a", **options):
    buffer = dr.open(path, mode, **options)
    if not len(buffer):
        buffer.extend(steps(0, 1000))
    assert any(is_short(buffer) for _ in range(20))
    return buffer


@pytest.mark.parametrize("options", [{}, {"n_step": 3, "stack": 2}, {"offsets": {"reward": [2]}}])
def test_it_draws_and_counts_as_the_general_path_does(tmp_path, options):
    def run(name, **general):
        with dr.open(tmp_path / name, capacity=700, seed=0, compression=None) as buffer:
            batches = []
            for turn in range(12):
                buffer.extend(steps(101 * turn, 100))
                buffer.add({key: each[0] for key, each in steps(101 * turn + 100, 1).items()})
                if turn % 3 == 2:
                    buffer.delete(buffer.ids()[::97])
                    buffer.compact()
                batches += [buffer.sample(8, **options, **general) for _ in range(10)]
            stats = buffer.stats()
            assert any(is_short(buffer, **options, **general) for _ in range(20)) != bool(general)
        return batches, stats["sampled"], stats["uses_at_eviction"]

    (short, *counts), (general, *expected) = run("short"), run("general", beta=1.0)
    assert counts == expected
    for ours, theirs in zip(short, general, strict=True):
        np.testing.assert_equal(vars(ours), vars(theirs))


def test_its_draws_are_committed(path):
    with warmed(path) as buffer:
        buffer.flush()
        assert is_short(buffer)
        buffer.flush()
        with dr.open(path, "r") as reader:
            assert reader.stats()["sampled"] == buffer.stats()["sampled"]


def test_it_follows_new_connectors_fields_and_closing(path):
    with warmed(path) as buffer:
        view = buffer.view(last=10)
        buffer.add_field("weight", dr.Field((), np.float32), fill=2)
        assert buffer.sample(8)["weight"].tolist() == [2] * 8
        buffer.use(lambda batch: batch.update(seen=np.ones(8)) or batch)
        assert all("seen" in buffer.sample(8) and view.sample(8).ids.min() >= 990 for _ in range(9))
    with pytest.raises(dr.UsageError, match="closed"):
        buffer.sample(8)


def test_a_reader_follows_a_change_of_sampler(path):
    warmed(path).close()
    with warmed(path, "r") as reader:
        with dr.open(path, sampler=dr.Prioritized(eps=0)) as writer:
            writer.update_priorities(writer.ids(), 1.0 * (writer.ids() == 7))
        reader.refresh()
        assert all(reader.sample(8).ids.tolist() == [7] * 8 for _ in range(5))
