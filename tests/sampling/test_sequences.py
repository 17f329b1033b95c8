"""Sequences for recurrent agents: burn-in, stacked frames and strides."""

import numpy as np
import pytest

import diskreplay as dr
from diskreplay.connectors import CountCuriosity, HindsightGoals, NormalizeObservations
from tests.support import episode

LENGTHS = {100: 9, 200: 2, 300: 14}


@pytest.fixture(params=["store", "set", "mix"])
def source(request, tmp_path):
    """Episodes that count from 100, 200 and 300. The last has lost 300 to 302, and 307."""
    writers = [dr.open(tmp_path / name, sampler=dr.Prioritized(), seed=0) for name in "ab"]
    for start, length in LENGTHS.items():
        buf = writers[start == 300 and request.param != "store"]
        ids = buf.extend(episode(start, length), stream=start)
    buf.delete(ids[[0, 1, 2, 7]])
    for each in writers:
        each.flush()
    yield {
        "store": lambda: writers[0],
        "set": lambda: dr.open_many(tmp_path, seed=0),
        "mix": lambda: dr.mix(writers, shuffle=True),
    }[request.param]()
    for each in writers:
        each.close()


def expected_rows(length, burn_in, frames, pad, stride=1):
    """Each sequence's counts, with 0 for padding."""
    rows = set()
    for first, size in LENGTHS.items():
        own = range(first, first + size)
        for start in own[::stride]:
            needed = range(start - burn_in - frames + 1, start + length)
            if not {300, 301, 302, 307} & set(needed) & set(own) and (pad or needed[-1] in own):
                rows.add(tuple(count * (count in own) for count in needed[frames - 1 :]))
    return rows


@pytest.mark.parametrize("pad", [False, True])
@pytest.mark.parametrize(("burn_in", "stack"), [(2, None), (0, 3), (1, 2)])
def test_burn_in_and_stacks_stay_inside_the_episode(source, burn_in, stack, pad):
    batch = source.sample_sequences(600, 3, burn_in=burn_in, stack=stack, pad=pad)
    counts = batch["action"]
    assert set(map(tuple, counts.tolist())) == expected_rows(3, burn_in, stack or 1, pad)
    assert (batch.mask == (counts > 0)).all() and (batch.mask == (batch.ids != -1)).all()
    assert (source.get(batch.start_ids)["action"] == counts[:, burn_in]).all()
    assert batch.weights.shape == (600,) and batch.discounts is None
    for name, ahead in (("obs", 0), ("next_obs", 1)):
        frames = counts[..., None] + np.arange(1 - (stack or 1), 1) + ahead
        frames = np.maximum(frames, counts[..., None] // 100 * 100) * batch.mask[..., None]
        assert (batch[name][..., 0] == (frames if stack else frames[..., 0])).all()
    again = source.get(batch.ids, stack=stack)
    assert all((again[name] == batch[name]).all() for name in batch)
    assert (again.mask == batch.mask).all() and (again.ids == batch.ids).all()
    assert not again.discounts[~batch.mask].any()
    assert source.update_priorities(batch.ids, np.ones(600)) == batch.mask.sum()


def test_get_masks_padding_in_every_window(source):
    batch = source.get([[-1, source.ids()[0]]], n_step=2, offsets={"action": [0, 1]})
    assert batch["action"].tolist() == [[[0, 0], [100, 101]]] and batch["reward"][0, 0] == 0
    assert batch.valid["action"].tolist() == [[[False, False], [True, True]]]
    assert source.get([[-1, -1]]).mask.tolist() == [[False, False]]
    with pytest.raises(KeyError, match="-2"):
        source.get([[-1, -2]])


def test_a_burn_in_is_not_counted_as_drawn_and_stops_at_its_episode(path):
    with dr.open(path, max_uses=1) as buf:
        buf.extend(episode(100, 3))
        buf.extend(episode(200, 2))
        view = buf.view(last=4)
        batch = view.sample_sequences(1, 4, burn_in=2, stack=2, across_episodes=True)
        assert batch["obs"][0, :, :, 0].tolist() == [
            *([0, 0], [100, 100], [100, 101], [101, 102], [200, 200], [200, 201])
        ]
        assert batch["is_first"].tolist() == [[False, True, False, False, True, False]]
        assert buf.ids().tolist() == [0] and buf.stats()["sampled"] == 4


@pytest.mark.parametrize("pad", [False, True])
def test_only_every_so_many_steps_start_a_sequence(source, pad):
    batch = source.sample_sequences(300, 2, burn_in=1, stride=3, pad=pad)
    # 303 to 306 are cut off from both ends of their episode, and counted from 303.
    assert set(map(tuple, batch["action"].tolist())) == expected_rows(2, 1, 1, pad, stride=3)


@pytest.mark.parametrize("sampler", [dr.Uniform(), dr.Prioritized(), dr.Epochs()])
def test_a_stride_keeps_its_place_through_adds_eviction_deletion_and_reopening(path, sampler):
    def starts(source):
        return set(source.sample_sequences(400, 1, stride=5)["action"].ravel().tolist())

    with dr.open(path, capacity=60, sampler=sampler) as buf:
        for start in range(0, 91, 7):
            for first in (1000, 2000):
                buf.extend(episode(first + start, 7, "open"), stream=first)
            counts = buf.get(buf.ids())["action"]
            assert starts(buf) == set(counts[counts % 5 == 0].tolist())
    with dr.open(path) as buf:
        assert starts(buf) == set(counts[counts % 5 == 0].tolist())
        buf.delete(buf.ids()[np.isin(counts, [1078, 2086])])
        # The oldest stretches have lost both ends, so they are counted from their first steps.
        oldest = [range(counts[counts > n].min(), end, 5) for n, end in ((0, 1078), (2000, 2086))]
        assert starts(buf) == {*oldest[0], 1080, 1085, 1090, *oldest[1], 2090}


@pytest.mark.parametrize("as_set", [False, True])
def test_weights_count_only_the_steps_that_can_start_a_sequence(path, as_set):
    sampler = dr.Prioritized(alpha=1, beta=1, eps=0)
    priorities = np.where(np.arange(13) % 2, 1e9, 1e-9)
    priorities[[0, 4, 8]] = 1, 2, 5  # From step 12, a sequence would pass the end.
    with dr.open(path, sampler=sampler, seed=0) as buf:
        buf.extend(episode(0, 13), priority=priorities)
        buf.flush()
        batch = (dr.open_many(path, seed=0) if as_set else buf).sample_sequences(8000, 3, stride=4)
    starts = batch["action"][:, 0]
    assert np.allclose(batch.weights, 1 / priorities[starts])
    assert np.allclose(np.bincount(starts)[::4] / 8000, [1 / 8, 2 / 8, 5 / 8], atol=0.02)


def test_chunks_can_be_consumed_once_each(path):
    with dr.open(path, max_uses=1, sampler=dr.Prioritized()) as buf:
        buf.extend(episode(0, 40))
        drawn = [buf.sample_sequences(2, 4, stride=4)["action"][:, 0] for _ in range(5)]
        assert sorted(np.ravel(drawn)) == list(range(0, 40, 4)) and len(buf) == 0
        with pytest.raises(dr.UsageError, match="stride"):
            buf.sample_sequences(1, 1, stride=0)


def test_connectors_take_sequences_with_a_burn_in_and_stacks(path):
    goals = np.arange(7.0)[:, None]
    obs = {"achieved_goal": goals, "desired_goal": goals * 0 - 1}
    with dr.open(path, seed=0) as buf:
        hindsight = HindsightGoals("final", 1.0)
        connectors = hindsight, CountCuriosity(), NormalizeObservations(field="obs/achieved_goal")
        for connector in connectors:
            buf.use(connector)
        buf.add_episode({"obs": obs, "reward": np.zeros(6), "action": np.arange(6)})
        batch = buf.sample_sequences(50, 2, burn_in=2, stack=3, pad=True)
    assert batch.burn_in == 2 and (batch.start_ids == batch["action"][:, 2]).all()
    assert (batch["obs/desired_goal"][batch.mask] == 6).all()
    newest = (batch["action"] - 2.5) / np.arange(6).std()
    assert np.allclose(batch["obs/achieved_goal"][:, :, -1, 0], newest * batch.mask)
    assert np.allclose(batch["intrinsic_reward"], batch.mask)  # No relabelled step was ever seen.


def test_a_strided_draw_does_not_depend_on_what_was_drawn_before(path):
    """The writer follows each change. A new reader has only the stored records to go by."""
    rng, counts = np.random.default_rng(0), [0, 1000, 2000]
    with dr.open(path, capacity=120, sampler=dr.Prioritized()) as buf:
        for turn in range(60):
            stream, size = int(rng.integers(3)), int(rng.integers(4, 15))
            ending = "terminated" if rng.random() < 0.3 else "open"
            buf.extend(episode(counts[stream], size, ending), stream=stream)
            counts[stream] += size
            if turn % 4 == 3:
                buf.delete(rng.choice(buf.ids(), 2))
            if turn % 10 == 9 and (table := buf.episodes.table())["length"].max() > 6:
                buf.trim(table["id"][table["length"].argmax()], 1, -1)
            drawn = buf.sample_sequences(1500, 1, stride=3)
            buf.flush()
            with dr.open(path, "r") as reader:
                assert set(reader.sample_sequences(1500, 1, stride=3).start_ids) == set(
                    drawn.start_ids
                )
