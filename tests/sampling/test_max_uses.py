"""No step is drawn more often than `max_uses`, however the draws of one call overlap."""

from collections import Counter

import numpy as np
import pytest

import diskreplay as dr
from tests.support import episode

SAMPLERS = [dr.Uniform(), dr.Prioritized(), dr.Epochs()]
DRAWS = {
    "sequences": lambda source: source.sample_sequences(4, 3),
    "padded sequences": lambda source: source.sample_sequences(4, 5, pad=True),
    "sequences across": lambda source: source.sample_sequences(2, 9, across_episodes=True),
    "groups": lambda source: source.sample_groups(4, "prompt", replace=True),
    "runs of groups": lambda source: source.sample_groups(4, "prompt", size=2, replace=True),
    "distinct groups": lambda source: source.sample_groups(4, "prompt", size=3),
    "episodes": lambda source: source.sample_episodes(4),
    "steps": lambda source: source.sample(8),
}


def filled(path, lengths, **options):
    buf = dr.open(path, flush_every=None, **options)
    for number, length in enumerate(lengths):
        buf.extend(episode(100 * number, length) | {"prompt": np.arange(length) + number // 2})
    return buf


def ids_in(source, drawn):
    ids = np.concatenate(
        [each.ids.ravel() for each in ([drawn] if hasattr(drawn, "ids") else drawn)]
    )
    return [
        source.locate(i)[1] if isinstance(source, dr.Mix) else i for i in ids[ids >= 0].tolist()
    ]


@pytest.mark.parametrize("mixed", [False, True], ids=["alone", "mixed with its own view"])
@pytest.mark.parametrize("most", [1, 2])
@pytest.mark.parametrize("sampler", SAMPLERS, ids=repr)
@pytest.mark.parametrize("draw", DRAWS)
def test_the_limit_holds_until_nothing_is_left_to_draw(path, draw, sampler, most, mixed):
    with filled(path, [6] * 8, max_uses=most, sampler=sampler, seed=most) as buf:
        source, uses = dr.mix([buf, buf.view(last=40)]) if mixed else buf, Counter()
        with pytest.raises(dr.NotEnoughData):
            for _ in range(100):
                uses.update(ids_in(source, DRAWS[draw](source)))
        assert 0 < max(uses.values()) <= most
        assert buf.ids().tolist() == [i for i in range(48) if uses[i] < most]
        assert buf.stats()["sampled"] == uses.total()


@pytest.mark.parametrize("sampler", SAMPLERS, ids=repr)
@pytest.mark.parametrize("seed", range(5))
def test_sequences_that_only_just_fit_are_found(path, sampler, seed):
    with filled(path, [30], max_uses=1, sampler=sampler, seed=seed) as buf:
        with pytest.raises(dr.NotEnoughData, match="4 sequences within max_uses=1"):
            buf.sample_sequences(4, 10)
        assert sorted(buf.sample_sequences(3, 10).ids.ravel().tolist()) == list(range(30))


def test_a_refused_draw_uses_nothing_up(path):
    with filled(path, [4, 4], max_uses=2, seed=0) as buf:
        with pytest.raises(dr.NotEnoughData, match="5 episodes within max_uses=2"):
            buf.sample_episodes(5)
        assert sorted(each.id for each in buf.sample_episodes(4)) == [0, 0, 1, 1]
        assert len(buf) == 0
