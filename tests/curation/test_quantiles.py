"""Quantiles of more values than are kept, judged by their rank among all the values."""

import json
import tracemalloc

import numpy as np
import pytest

import diskreplay as dr
from diskreplay.formats import export_dataset
from tests.curation.test_statistics import SHARES
from tests.support import cli, need


def awkward(count, width):
    """Columns that no even bins can hold, in turn."""
    rng, time = np.random.default_rng(0), np.arange(count)
    kinds = [
        lambda: np.where(time == count // 3, 65535, rng.normal(0, 0.3, count)),
        lambda: rng.standard_cauchy(count),
        lambda: rng.lognormal(0, 6, count),
        lambda: np.geomspace(1e-20, 1e20, count),
        lambda: rng.normal(size=count) - time**2.0,
        lambda: (time % 1024) ** 8.0,
        lambda: np.where(time % 97, np.nan, rng.standard_cauchy(count)),
        lambda: np.where(time % 300, rng.standard_cauchy(count), -np.inf),
        lambda: np.where(time % 3, 0, rng.pareto(0.5, count)),
    ]
    return np.stack([kinds[at % len(kinds)]() for at in range(width)], 1).astype(np.float32)


def assert_ranks(found, values):
    count = (~np.isnan(values)).sum(axis=0)
    for name, share in SHARES.items():
        quantile = np.asarray(found[name], np.float64)
        assert ((values < quantile).sum(axis=0) / count).max() <= share + 0.001, name
        assert ((values <= quantile).sum(axis=0) / count).min() >= share - 0.001, name


@pytest.mark.parametrize(("count", "width"), [(300_000, 14), (100_000, 130)])
def test_quantiles_are_right_in_rank_and_repeat(path, count, width):
    actions = awkward(count, width)
    with dr.open(path) as buffer:
        buffer.extend({"action": actions})
        found = buffer.statistics()
    assert_ranks(found["action"], actions)
    with dr.open(path, "r") as buffer:
        np.testing.assert_equal(buffer.statistics(), found)


def test_the_command_and_an_export_have_the_right_quantiles(path, tmp_path):
    need("pyarrow")
    actions = awkward(160_000, 14)
    with dr.open(path) as buffer:
        buffer.update_metadata({"fps": 30})
        for part in np.split(actions, 4):
            buffer.add_episode({"obs": part[:, 0], "action": part})
    printed = json.loads(cli("stats", path, "--json", "--elements").stdout)
    assert_ranks(printed["elements"]["action"], actions)
    export_dataset(path, tmp_path / "out", "lerobot")
    assert_ranks(json.loads((tmp_path / "out/meta/stats.json").read_text())["action"], actions)


def test_a_depth_camera_with_a_far_pixel_has_the_right_quantiles(path):
    depth = np.random.default_rng(0).gamma(2, size=(150, 120, 160)).astype(np.float32)
    depth[70, 0, 0] = 1e9
    with dr.open(path) as buffer:
        buffer.extend({"depth": depth})
        assert_ranks(buffer.statistics()["depth"], depth.reshape(-1, 1))


@pytest.mark.slow
def test_memory_does_not_follow_the_steps(tmp_path):
    peaks = []
    for count in 600_000, 2_400_000:
        with dr.open(tmp_path / str(count)) as buffer:
            for _ in range(count // 60_000):
                buffer.extend({"action": awkward(60_000, 4)})
        with dr.open(tmp_path / str(count), "r") as buffer:
            buffer.statistics()  # So that the store's own index is loaded.
            tracemalloc.start()
            try:
                assert buffer.statistics()["action"]["count"].tolist() == [count] * 4
                peaks.append(tracemalloc.get_traced_memory()[1])
            finally:
                tracemalloc.stop()
    assert peaks[1] < peaks[0] + 1_800_000  # A byte for each further step.


def test_every_step_counts_once_in_views_and_sets_and_after_a_rewind(tmp_path):
    with dr.open(tmp_path / "a") as buffer:
        buffer.extend({"x": np.arange(200_000), "done": np.arange(200_000) % 1000 == 999})
        buffer.checkpoint("early")
        buffer.extend({"x": [-1], "done": [True]})
    with dr.open(tmp_path / "a", checkpoint="early") as buffer:
        buffer.extend({"x": np.arange(50), "done": np.zeros(50, bool)})
        buffer.delete(np.arange(0, 200_000, 7))
    with dr.open(tmp_path / "b") as buffer:
        buffer.extend({"x": [5, 6], "done": [False, True]})
    with dr.open(tmp_path / "a", "r") as buffer, dr.open_many(tmp_path) as both:
        views = buffer.view(last=140_000), buffer.view(episodes=[3, 190])
        for source in buffer, *views, both, dr.mix(views, [0.5, 0.5]):
            values, found = source.get(source.ids())["x"], source.statistics("x")["x"]
            assert (found["count"], found["q50"]) == (len(values), np.median(values))
            assert found["mean"] == pytest.approx(values.mean())
