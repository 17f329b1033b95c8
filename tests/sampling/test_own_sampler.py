"""Samplers that the user writes."""

import pickle

import numpy as np
import pytest

import diskreplay as dr
from tests.support import episode


class Recent(dr.Sampler):
    def propose(self, n, size, rng):
        return (size * np.sqrt(rng.random(n))).astype(int)

    def weights(self, ranks, size):
        return 1 / (2 * ranks + 1)


class Fixed(dr.Sampler):
    def __init__(self, ranks):
        self.ranks = ranks

    def propose(self, n, size, rng):
        return self.ranks(n, size)


@pytest.mark.parametrize("kind", ["store", "view", "episodes", "set"])
def test_ranks_count_the_live_steps_and_the_ineligible_are_asked_for_again(tmp_path, kind):
    for name, start in (("a", 0), ("b", 100)):
        with dr.open(tmp_path / name, capacity=28) as buf:
            for first in (0, 10, 20):
                buf.extend(episode(start + first, 10))
            buf.delete([12, 25])
    buf = dr.open(tmp_path / "a", sampler=Recent(), seed=0)
    source = {
        "store": lambda: buf,
        "view": lambda: buf.view(last=12, seed=0),
        "episodes": lambda: buf.view(episodes=[0, 2], seed=0),
        "set": lambda: dr.open_many(tmp_path, sampler=Recent(), seed=0),
    }[kind]()
    counts = source.get(source.ids())["action"]
    chances = (2 * np.arange(len(counts)) + 1) * ~np.isin(counts % 100, [2, 13, 26])
    batch = source.sample(60_000, stack=2)
    ranks = np.searchsorted(counts, batch["action"])
    shares = np.bincount(ranks, minlength=len(counts)) / 60_000
    assert np.abs(shares - chances / chances.sum()).max() < 0.006 and not shares[chances == 0].any()
    assert np.allclose(batch.weights, 1 / (2 * ranks + 1)) and batch.weights.dtype == np.float32
    assert len(set(source.sample(10, replace=False).ids)) == 10
    buf.close()


def test_ranks_follow_adds_deletions_and_eviction_in_a_writer_and_a_reader(path, tiny):
    rng, sampler = np.random.default_rng(0), Fixed(lambda n, size: np.arange(n))
    with dr.open(path, capacity=70, sampler=sampler) as buf:
        reader = dr.open(path, "r", sampler=sampler)
        sources = buf, buf.view(last=20), reader
        for turn in range(60):
            buf.extend(episode(10 * turn, 9))
            buf.delete(rng.choice(buf.ids(), turn % 4))
            buf.flush(), reader.refresh()
            for source in sources:
                assert source.sample(len(source)).ids.tolist() == source.ids().tolist()


def test_it_resumes_exactly_and_without_it_the_built_in_one_draws(path):
    with dr.open(path, sampler=dr.Prioritized(alpha=1), seed=0) as buf:
        buf.extend(episode(0, 500))
    with dr.open(path, sampler=Recent()) as buf:
        first = buf.sample(20).ids
        buf.checkpoint("here")
        expected = buf.sample_sequences(20, 3).ids
        assert isinstance(pickle.loads(pickle.dumps(buf)).sampler, Recent)
    with dr.open(path, sampler=Recent(), checkpoint="here") as buf:
        assert buf.sample_sequences(20, 3).ids.tolist() == expected.tolist()
        assert first.tolist() != expected[:, 0].tolist()
    with pytest.warns(UserWarning, match="last drew with Recent"), dr.open(path) as buf:
        assert buf.sampler == dr.Prioritized(alpha=1)
    dr.open(path, sampler=dr.Uniform()).close()
    dr.open(path).close()  # It warns no more.


@pytest.mark.parametrize(
    ("ranks", "error", "cause"),
    [
        (lambda n, size: [size] * n, dr.UsageError, "from 0 to 9, not 10"),
        (lambda n, size: [-1] * n, dr.UsageError, "not -1"),
        (lambda n, size: [0.5] * n, dr.UsageError, "whole numbers"),
        (lambda n, size: [0], dr.UsageError, "the 4 ranks"),
        (lambda n, size: np.full(n, size - 1), dr.NotEnoughData, "Fixed proposed"),
    ],
)
def test_bad_proposals_are_named(path, ranks, error, cause):
    with dr.open(path, sampler=Fixed(ranks)) as buf:
        buf.extend(episode(0, 10))
        with pytest.raises(error, match=cause):
            buf.sample_sequences(4, 2)


def test_with_nothing_eligible_it_says_why(path):
    with dr.open(path, sampler=Recent(), max_uses=1) as buf:
        buf.extend(episode(0, 12))
        with pytest.raises(dr.NotEnoughData, match="13 consecutive steps"):
            buf.sample_sequences(1, 13)
        assert sorted(buf.sample_sequences(3, 4)["action"].ravel()) == list(range(12))
