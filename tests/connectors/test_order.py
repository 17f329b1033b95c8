"""The built-in connectors give the right values in any order, or refuse it."""

import numpy as np
import pytest

import diskreplay as dr
from diskreplay.connectors import (
    CountCuriosity,
    EuclideanCuriosity,
    HindsightGoals,
    NormalizeObservations,
)
from tests.connectors.data import goal_walk, walk


def test_curiosity_after_normalizing_scores_the_stored_observations(path):
    with dr.open(path) as buf:
        buf.use(NormalizeObservations())
        buf.use(EuclideanCuriosity())
        buf.add_episode(walk(np.array([[100.0], [130.0], [0.0]])))
        (episode,) = buf.sample_episodes(1)
    np.testing.assert_allclose(episode["obs"].ravel(), [-1, 1])
    assert episode["intrinsic_reward"].tolist() == [0, 30]


def test_hindsight_after_curiosity_keeps_the_bonus(path):
    with dr.open(path) as buf:
        buf.use(CountCuriosity())
        buf.use(HindsightGoals("final"))
        buf.add_episode(goal_walk([0, 1, 2, 3]))
        (episode,) = buf.sample_episodes(1)
    np.testing.assert_allclose(episode["reward"], np.array([-1, -1, 0]) + 0.5**0.5, rtol=1e-6)


@pytest.mark.parametrize("field", ["obs", "obs/desired_goal", "obs/achieved_goal"])
def test_hindsight_is_refused_after_its_goals_are_normalized(path, field):
    with dr.open(path) as buf:
        buf.use(NormalizeObservations(field=field))
        buf.use(HindsightGoals("final"))
        buf.add_episode(goal_walk([0, 1, 2, 3]))
        if field == "obs/achieved_goal":
            assert buf.sample(4)["obs/desired_goal"].ravel().tolist() == [3] * 4
        else:
            with pytest.raises(dr.UsageError, match="before NormalizeObservations"):
                buf.sample(4)


@pytest.mark.parametrize("between", ["a mix", "a copy"])
def test_normalized_goals_are_still_known_after(path, between):
    with dr.open(path) as buf:
        buf.use(NormalizeObservations())
        buf.add_episode(goal_walk([0, 1, 2, 3]))
        source = dr.mix([buf]) if between == "a mix" else buf
        if between == "a copy":
            buf.use(lambda batch: dr.Batch(batch))
        source.use(HindsightGoals("final"))
        with pytest.raises(dr.UsageError, match="before NormalizeObservations"):
            source.sample(4)
