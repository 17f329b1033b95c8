"""Collectors as Ray actors, and Ray Data."""

# ruff: noqa: E402

import os
import signal
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import diskreplay as dr
from diskreplay.multi import find_stores
from tests import s3
from tests.integrations.ray.isolation import cluster, isolated
from tests.support import cli, episode, need, python

need("ray")

from diskreplay.integrations.ray import collect, read_stores
from diskreplay.integrations.ray.collector import Collector, Recipe
from tests.integrations.ray.worlds import ENV

pytestmark = pytest.mark.timeout(900)


def steps_of(many):
    """Each step's process and count, by its id."""
    if not len(many):
        return {}
    batch = many.get(many.ids(), fields="obs")
    return dict(zip(batch.ids.tolist(), map(tuple, batch["obs"].tolist()), strict=True))


def learn_until(many, running, condition):
    while not condition():
        assert not running.done(), running.result()
        if len(many):
            batch = many.sample(32, n_step=3, gamma=1.0)
            assert (batch["next_obs"] - batch["obs"] == batch["reward"][:, None] * [0, 1]).all()
        time.sleep(0.05)


def counts_by_process(steps):
    counts = {}
    for process, count in steps.values():
        counts.setdefault(process, []).append(count)
    return counts


@isolated
def test_a_collector_is_killed_under_a_learner_and_no_step_is_lost_or_doubled(
    tmp_path, monkeypatch
):
    monkeypatch.setenv("RELEASE", str(tmp_path / "release"))
    acknowledged, over = [0], []
    with s3.seaweed() as server, ThreadPoolExecutor(1) as pool:
        prefix, options = server.new_url(), {"storage_options": server.options}
        running = pool.submit(
            collect,
            ENV,
            prefix,
            20_002,
            workers=4,
            policy="tests.integrations.ray.worlds:held",
            flush_every=1,
            progress=lambda done, total: acknowledged.append(done),
            stop=lambda: bool(over),
            **options,
        )
        try:
            many = dr.open_many(prefix, allow_empty=True, seed=0, **options)
            learn_until(many, running, lambda: len(counts_by_process(steps_of(many))) == 4)
            learn_until(many, running, lambda: acknowledged[-1] > 0)
            promised = acknowledged[-1]
            many.refresh()
            before = steps_of(many)
            victim = next(iter(before.values()))[0]
            os.kill(victim, signal.SIGKILL)
            learn_until(many, running, lambda: len(counts_by_process(steps_of(many))) == 5)
            (tmp_path / "release").touch()
            assert running.result() == 20_002
        finally:
            over.append(True)
        many.refresh()
        after = steps_of(many)
        sizes = [len(dr.open(url, "r", **options)) for url in many.urls]
    assert len(before) >= promised and before.items() <= after.items()
    assert acknowledged == sorted(acknowledged) and acknowledged[-1] == len(after) == 20_002
    assert sizes == [5001, 5001, 5000, 5000]
    counts = counts_by_process(after)
    assert len(counts) == 5 and len(counts[victim]) < 5000
    assert all(each == list(range(len(each))) for each in counts.values())


@isolated
def test_the_command_collects_on_a_cluster_and_ray_data_reads_it(tmp_path):
    with cluster() as address:
        run = tmp_path / "run"
        flags = "--workers", 2, "--envs", 2, "--seed", 0, "--address", address
        result = cli("collect", "CartPole-v1", run, "--steps", 301, *flags)
        assert result.returncode == 0 and "Added 301 steps" in result.stdout, result.stderr
        assert collect("CartPole-v1", run, 100, workers=2, seed=0) == 100
        many = dr.open_many(run)
        assert [len(dr.open(url, "r")) for url in many.urls] == [201, 200]
        assert len(np.unique(many.get(many.ids())["obs"], axis=0)) == 401
        check_rows(run, many)
        check_ragged_and_evicted_rows(tmp_path / "ragged")
        check_failures(tmp_path)


def check_rows(run, many):
    dataset = read_stores(run, override_num_blocks=6).materialize()
    rows = sorted(dataset.take_all(), key=lambda row: (row["_store"], row["_id"]))
    expected = many.get(many.ids())
    assert dataset.num_blocks() >= 6
    assert [(row["_store"], row["_id"]) for row in rows] == list(map(many.locate, expected.ids))
    for name in expected:
        np.testing.assert_array_equal(np.stack([row[name] for row in rows]), expected[name])


def check_ragged_and_evicted_rows(path):
    with dr.open(path, capacity=4, schema={"obs/tokens": dr.Field((None,), "int32")}) as buffer:
        for size in range(4):
            buffer.add(obs={"tokens": list(range(size)), "text": "x" * size}, reward=1.0)
        buffer.flush()
        dataset = read_stores(path, fields="obs", override_num_blocks=1)
        buffer.add(obs={"tokens": [9], "text": "later"}, reward=1.0)
    rows = dataset.take_all()
    assert set(rows[0]) == {"obs/tokens", "obs/text", "_store", "_id", "_episode"}
    assert [list(row["obs/tokens"]) for row in rows] == [[0], [0, 1], [0, 1, 2]]
    assert [row["obs/text"] for row in rows] == ["x", "xx", "xxx"]


def check_failures(folder):
    with pytest.raises(dr.UsageError, match="could not make 'Absent-v0'"):
        collect("Absent-v0", folder / "absent", 10, workers=1)
    assert not (folder / "absent").exists()
    with pytest.raises(dr.UsageError, match=r"worlds\.py, line \d+, .* the policy broke"):
        collect(
            ENV, folder / "raising", 500, workers=1, policy="tests.integrations.ray.worlds:raising"
        )
    assert [len(dr.open(url, "r")) for url in find_stores(folder / "raising")] == [70]
    with pytest.raises(dr.Error, match="died 4 times"):
        collect(
            ENV,
            folder / "crashing",
            500,
            workers=1,
            policy="tests.integrations.ray.worlds:crashing",
        )


@pytest.fixture
def no_cluster(monkeypatch):
    monkeypatch.setattr("ray.init", lambda **_: pytest.fail("a refused call started Ray"))


@pytest.mark.parametrize(
    "option", [{"workers": 0}, {"workers": 5000}, {"envs": 0}, {"seed": -1}, {"capacity": 0.5}]
)
def test_a_bad_option_is_refused_before_ray_starts(tmp_path, no_cluster, option):
    with pytest.raises(dr.UsageError, match=next(iter(option))):
        collect(ENV, tmp_path, 10, **{"workers": 2, **option})


def test_a_prefix_that_cannot_hold_the_stores_is_refused(path, no_cluster):
    dr.open(path).close()
    for prefix, why in ((path, "is a store"), ("memory://run", "dies with its actor")):
        with pytest.raises(dr.UsageError, match=why):
            collect(ENV, prefix, 10, workers=2)


def test_a_restarted_collector_waits_for_the_last_writer_to_let_go(path):
    recipe = Recipe("CartPole-v1", str(path), 1, 0, None, {}, ())
    first, second = Collector(recipe), Collector(recipe)
    assert first.open(is_restart=False) == 0
    with pytest.raises(dr.LockedError):
        second.open(is_restart=False)
    with ThreadPoolExecutor(1) as pool:
        opening = pool.submit(second.open, is_restart=True)
        assert first.run(goal=30) == opening.result() == 30
    assert second.run(goal=50) == len(dr.open(path, "r")) == 50


@pytest.mark.parametrize("extra", ["ray", "rllib"])
def test_a_missing_extra_names_its_install_command(extra):
    code = f"""
import sys, diskreplay as dr
sys.modules["ray"] = None
try:
    import diskreplay.integrations.{extra}
except dr.UsageError as error:
    print(error)
"""
    assert f"pip install 'diskreplay[{extra}]'" in python(code)


def test_ray_data_refuses_stores_whose_schemas_differ(tmp_path, no_cluster):
    for name, extra in (("a", {}), ("b", {"bonus": [1.0]})):
        with dr.open(tmp_path / name) as buffer:
            buffer.extend(episode(0, 1) | extra)
    with pytest.raises(dr.SchemaError, match="'bonus'"):
        read_stores(tmp_path)
