"""Sequences for recurrent agents: burn-in, stacked frames and strides."""

import numpy as np
import pytest

import diskreplay as dr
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
