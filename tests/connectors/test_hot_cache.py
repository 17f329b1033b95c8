import numpy as np
import pytest

import diskreplay as dr
from diskreplay.connectors import EuclideanCuriosity, HindsightGoals
from tests.connectors.data import walk

# Two episodes, with the chunks at their edges, fit in the quarter of the cache that is assured.
CACHE, EPISODES, LENGTH = 4_000_000, 125, 40


def frames(rng):
    """Distinct 64x64 images that compress, so that reading one means decoding a chunk."""
    return rng.integers(0, 4, (LENGTH + 1, 8, 8), np.uint8).repeat(8, axis=1).repeat(8, axis=2)


@pytest.fixture(scope="module")
def url(tmp_path_factory):
    url, rng = tmp_path_factory.mktemp("cache") / "store", np.random.default_rng(0)
    with dr.open(url) as buf:
        buf.use(EuclideanCuriosity(field="obs/achieved_goal"))
        for _ in range(EPISODES):
            buf.add_episode(walk({"achieved_goal": frames(rng), "desired_goal": frames(rng)}))
    assert EPISODES * LENGTH * 2 * 64 * 64 >= 10 * CACHE
    return url


@pytest.mark.parametrize("mode", ["r", "a"])
@pytest.mark.parametrize("fields", [None, "reward"], ids=["drawn", "read by the connectors"])
def test_a_repeated_pass_over_recent_episodes_decodes_nothing_even_after_scans(url, mode, fields):
    with dr.open(url, mode, cache=CACHE, sampler=dr.Epochs(), seed=0) as buf:
        buf.use(HindsightGoals(probability=1))
        buf.use(EuclideanCuriosity(field="obs/achieved_goal"))
        recent = buf.view(last=2 * LENGTH)

        def decoded_by(work):
            before = buf.stats()["chunks_decoded"]
            work()
            return buf.stats()["chunks_decoded"] - before

        def one_pass():
            for _ in range(4):
                batch = recent.sample(LENGTH // 2, fields=fields)
                assert batch["relabeled"].all() and batch["intrinsic_reward"].any()

        def scan():
            assert sum(episode.size for episode in buf.episodes) == len(buf)

        def scan_through_the_cache():
            for episode_id in buf.episodes.ids():
                buf.episodes[episode_id]

        def draw_from_everywhere():
            for _ in range(8):
                buf.sample(32, fields=fields)

        assert decoded_by(one_pass) > 0
        hits = buf.stats()["cache_hits"]
        assert decoded_by(one_pass) == 0 and buf.stats()["cache_hits"] > hits
        for disturbance in (scan, scan_through_the_cache, draw_from_everywhere):
            assert decoded_by(disturbance) > EPISODES
            assert decoded_by(one_pass) == 0, disturbance.__name__
        assert buf.stats()["cache_bytes"] <= CACHE
