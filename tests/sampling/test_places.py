"""`shift` and `describe` agree with the lists of steps that episodes give."""

import numpy as np
import pytest

import diskreplay as dr
from tests.support import episode


def check(source, random):
    episodes = [each.ids for each in source.episodes]
    ids = np.concatenate(episodes)
    by = random.integers(-30, 30, len(ids))
    steps = np.concatenate([np.arange(len(each)) for each in episodes])
    lasts = np.concatenate([np.full(len(each), len(each) - 1) for each in episodes])
    chosen = random.permutation(len(ids))[: len(ids) // 2 + 1]
    expected = ids[np.arange(len(ids)) - steps + np.clip(steps + by, 0, lasts)]
    assert source.shift(ids[chosen], by[chosen]).tolist() == expected[chosen].tolist()
    found = source.describe(ids[chosen])
    assert found["step"].tolist() == steps[chosen].tolist()
    assert found["remaining"].tolist() == (lasts - steps)[chosen].tolist()


@pytest.mark.parametrize("limits", ["tiny", "unpaged", None])
@pytest.mark.parametrize("eviction", ["fifo", dr.Reservoir("episode"), dr.Reservoir("step")])
def test_they_follow_a_changing_store_and_so_does_its_reader(path, request, limits, eviction):
    limits and request.getfixturevalue(limits)
    random = np.random.default_rng(0)
    options = {} if eviction == "fifo" else {"eviction": eviction}
    with dr.open(path, capacity=300, seed=0, **options) as buffer, dr.open(path, "r") as reader:
        for turn in range(60):
            for _ in range(random.integers(1, 12)):
                steps = {"x": np.zeros(3), "terminated": random.random(3) < 0.02}
                buffer.add_batch(steps, mask=random.random(3) < 0.8, autoreset="disabled")
            if turn % 3 == 2:
                buffer.delete([random.choice(buffer.ids()), buffer.ids()[-1]][: turn % 2 + 1])
            if turn % 7 == 6:
                buffer.end_episode(stream=int(random.integers(3)))
            check(buffer, random)
            if turn % 2:
                buffer.flush()
                reader.refresh()
                check(reader, random)


def test_an_open_episode_that_keeps_growing_is_followed(path):
    with dr.open(path, capacity=500) as buffer:
        for count in range(1, 900):
            last = buffer.add(x=0.0)
            assert buffer.describe(last)["step"] == min(count, 500) - 1
            assert buffer.shift(last, -(2**62)) == max(count - 500, 0)
            assert buffer.shift(max(count - 500, 0), 2**63 - 1) == last


def test_sets_mixes_and_views_keep_their_own_ids(tmp_path):
    for number in range(3):
        with dr.open(tmp_path / str(number), sampler=dr.Prioritized()) as buffer:
            for length in (20, 5 + number):
                buffer.extend(episode(0, length), priority=2.0 + number)
    many = dr.open_many(tmp_path)
    view = dr.open(tmp_path / "0", "r").view(episodes=[1])
    for source in many, dr.mix([many, view]), view:
        check(source, np.random.default_rng(0))
    assert many.describe(many.ids())["priority"].tolist() == many.priorities(many.ids()).tolist()
    assert many.describe(many.ids())["age"].tolist() == [
        age for size in (25, 26, 27) for age in reversed(range(size))
    ]


def test_age_is_not_distorted_by_a_rewind(path):
    with dr.open(path) as buffer:
        buffer.extend(episode(0, 10))
        buffer.checkpoint("ten")
        buffer.extend(episode(10, 50))
    with dr.open(path, checkpoint="ten") as buffer:
        assert buffer.extend(episode(10, 5))[0] > 60
        assert buffer.describe(buffer.ids())["age"].tolist() == list(range(14, -1, -1))


def test_shapes_padding_and_bad_input(path):
    with dr.open(path) as buffer:
        assert buffer.shift([], 1).shape == buffer.describe([])["age"].shape == (0,)
        buffer.extend(episode(0, 10))
        ids = [[0, 1], [9, -1]]
        assert buffer.shift(ids, [2, -3]).tolist() == [[2, 3], [6, -1]]
        assert buffer.describe(ids)["remaining"].tolist() == [[9, 8], [0, -1]]
        for call in buffer.describe, lambda ids: buffer.shift(ids, 1):
            for missing in 10, -1:
                with pytest.raises(KeyError, match=f"no step with id {missing}"):
                    call([0, missing])
        for by in 1.5, [1, 2, 3]:
            with pytest.raises(dr.UsageError, match="by"):
                buffer.shift([0, 1], by)


def test_the_largest_unsigned_numbers_do_not_pass_for_negative_ones(path):
    with dr.open(path) as buffer:
        buffer.extend(episode(0, 10))
        assert buffer.shift([4, 4], np.array([2**63, 2**64 - 1], np.uint64)).tolist() == [9, 9]
        assert buffer.shift(4, 2**63) == 9
        with pytest.raises(KeyError, match="no step with id"):
            buffer.get(np.array([[0, 2**64 - 1]], np.uint64))
        with pytest.raises(dr.UsageError, match="the limit is"):
            buffer.get([4], offsets={"obs": [2**64 - 1]})


@pytest.mark.parametrize("acknowledge", ["sample", "checkpoint"])
def test_the_steps_that_a_queue_has_used_up_do_not_count(path, acknowledge):
    with dr.open(path, max_uses=1, acknowledge=acknowledge, seed=0) as buffer:
        episodes = [buffer.extend(episode(first, 20)).tolist() for first in range(0, 80, 20)]
        for _ in range(7):
            used = buffer.sample(10).ids
            episodes = [[each for each in ids if each not in used] for ids in episodes]
            left = [(ids, at) for ids in episodes for at in range(len(ids))][::-1]
            asked = [ids[at] for ids, at in left]
            for by in -2, 1, 99:
                expected = [ids[np.clip(at + by, 0, len(ids) - 1)] for ids, at in left]
                assert buffer.shift(asked, by).tolist() == expected
            found = buffer.describe(asked)
            assert found["step"].tolist() == [at for _, at in left]
            assert found["remaining"].tolist() == [len(ids) - 1 - at for ids, at in left]
        buffer.sample(10)
        assert buffer.shift([], 1).shape == (0,)
