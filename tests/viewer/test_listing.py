import shutil

import numpy as np
import pytest

import diskreplay as dr
from diskreplay.viewer import returns
from diskreplay.viewer.stores import name_of, title_of
from tests.support import episode
from tests.viewer.client import ask, column, settled, until


def add_rewards(buf, *episodes):
    for rewards in episodes:
        buf.add_episode({"reward": np.array(rewards, np.float32)})
    buf.flush()


def await_returns(viewer, expected):
    def look():
        ask(viewer, "summary")
        return column(viewer, "return")

    until(look, lambda seen: seen == expected)


def test_a_hundred_thousand_episodes_are_paged_and_charted_in_small_answers(
    serve, path, monkeypatch
):
    random = np.random.default_rng(0)
    lengths = random.integers(1, 6, 100_000)
    rewards = random.integers(-9, 10, lengths.sum())
    rewards[123_456] = 5000
    ends = lengths.cumsum()
    expected = np.array([part.sum() for part in np.split(rewards, ends[:-1])])
    with dr.open(path) as buf:
        buf.extend({"reward": rewards, "terminated": np.isin(np.arange(len(rewards)), ends - 1)})
        buf.flush()
        viewer = serve(path)
        assert settled(viewer)["mean_return"] == f"{expected.mean():.5g}"
        page = column(viewer, "return", sort="return", descending=1, offset=70_000)
        assert page == [str(value) for value in sorted(expected, reverse=True)[70_000:70_050]]
        chart, runs = ask(viewer, "charts")["return"], expected.reshape(400, 250)
        assert chart["high"] == runs.max(axis=1).tolist()
        assert chart["low"] == runs.min(axis=1).tolist()
        np.testing.assert_allclose(chart["mean"], runs.mean(axis=1))
        assert chart["dots"]["x"][np.argmax(chart["dots"]["y"])] == expected.argmax()

        read, real = [], returns.sum_rewards
        monkeypatch.setattr(returns, "sum_rewards", lambda s, ids: read.extend(ids) or real(s, ids))
        buf.add(reward=77, terminated=True)
    settled(viewer, episodes=100_001)
    assert column(viewer, "return", descending=1, limit=1) == ["77"]
    assert len(read) < 50


def test_odd_returns_show_as_they_are_and_sort_last(serve, path):
    with dr.open(path) as buf:
        add_rewards(buf, [1, 2], [np.nan, 1], [np.inf], [-4.5])
    viewer = serve(path)
    assert settled(viewer)["mean_return"] == "-0.75"
    assert column(viewer, "return", sort="return") == ["-4.5", "3", "inf", "nan"]
    assert column(viewer, "return", sort="return", descending=1) == ["inf", "3", "-4.5", "nan"]
    assert ask(viewer, "charts")["return"]["mean"] == [3, None, None, -4.5]


def test_the_table_sorts_mixed_stream_names_and_filters_by_ending(serve, path):
    with dr.open(path) as buf:
        buf.add_episode(episode(0, 3), stream="left")
        buf.add_episode(episode(0, 2, "truncated"), stream=10)
        buf.extend(episode(0, 4, "open"), stream=9)
    viewer = serve(path)
    assert settled(viewer)["mean_length"] == "2.5"
    assert column(viewer, "stream", sort="stream") == ["9", "10", "left"]
    assert column(viewer, "length", ended="truncated") == [2]
    assert column(viewer, "length", sort="length", offset=99, limit=2) == [4]
    assert ask(viewer, "charts")["length"]["mean"] == [3, 2]


def test_a_vector_reward_is_summed_and_a_text_one_is_not(serve, tmp_path):
    with dr.open(tmp_path / "vector") as buf:
        add_rewards(buf, [[1, 2], [3, 4]])
    with dr.open(tmp_path / "text", schema={"reward": dr.Field((), str)}) as buf:
        buf.add(reward="good")
    await_returns(serve(tmp_path / "vector"), ["10"])
    assert not settled(serve(tmp_path / "text"))["has_returns"]


def test_returns_follow_growth_and_eviction_from_an_empty_store(serve, path):
    with dr.open(path, capacity=4) as buf:
        viewer = serve(path)
        assert settled(viewer)["episodes"] == ask(viewer, "charts")["count"] == 0
        rewards = [1, 2, 4, 8, 16, 32, 64, 128]
        expected = [["1"], ["3"], ["3", "4"], ["3", "12"], ["2", "28"], ["60"], ["120"], ["240"]]
        for reward, after in zip(rewards, expected, strict=True):
            buf.add(reward=reward, terminated=reward in (2, 128))
            buf.flush()
            await_returns(viewer, after)


@pytest.mark.usefixtures("tiny")
def test_the_table_catches_up_when_a_read_has_done_so_first(serve, path):
    with dr.open(path, capacity=64) as buf:
        buf.add_episode(episode(0, 64))
    viewer = serve(path)
    settled(viewer)
    key = ask(viewer, "episode", id=0)["key"]
    with dr.open(path) as buf:
        buf.add_episode(episode(100, 64))
    ask(viewer, "values", 410, key=key, field="action")
    await_returns(viewer, [str(sum(range(100, 164)))])


def test_returns_follow_a_mutable_reward(serve, path):
    with dr.open(path, schema={"reward": dr.Field((), "float32", mutable=True)}) as buf:
        add_rewards(buf, *[[1]] * 40)
        viewer = serve(path)
        await_returns(viewer, ["1"] * 40)
        buf.update(buf.ids()[20:21], reward=[9])
    await_returns(viewer, ["1"] * 20 + ["9"] + ["1"] * 19)


def test_a_store_made_anew_replaces_the_old_ones_returns(serve, path):
    with dr.open(path) as buf:
        add_rewards(buf, *[[1, 1]] * 30)
    viewer = serve(path)
    await_returns(viewer, ["2"] * 30)
    shutil.rmtree(path)
    until(lambda: ask(viewer, "summary"), lambda summary: summary["problem"])
    with dr.open(path.with_name("new")) as buf:
        add_rewards(buf, *[[3, 4]] * 30)
    path.with_name("new").rename(path)
    await_returns(viewer, ["7"] * 30)
    settled(viewer, problem="")


@pytest.mark.usefixtures("tiny")
def test_damage_is_named_and_spares_the_other_returns(serve, path):
    with dr.open(path) as buf:
        add_rewards(buf, *[[1] * 4] * 20)
    min((path / "reward").glob("c.*")).unlink()
    viewer = serve(path)
    assert "reward" in settled(viewer)["problem"]
    assert set(column(viewer, "return")) == {"4", None}


@pytest.mark.parametrize("form", ["list", "glob", "folder"])
def test_several_stores_read_as_one(serve, tmp_path, form):
    for number in (0, 1):
        with dr.open(tmp_path / f"run-{number}") as buf:
            buf.add_episode(episode(10 * number, 3))
    stores = {"list": sorted(tmp_path.iterdir()), "glob": f"{tmp_path}/run-*", "folder": tmp_path}
    viewer = serve(stores[form])
    settled(viewer, steps=6)
    rows = ask(viewer, "episodes", sort="return")["rows"]
    assert [(row["store"], row["return"]) for row in rows] == [("run-0", "3"), ("run-1", "33")]
    key = ask(viewer, "episode", id=rows[1]["ref"])["key"]
    assert ask(viewer, "values", key=key, field="action") == [["10"], ["11"], ["12"]]
    with dr.open(tmp_path / ("run-0" if form == "list" else "run-2")) as buf:
        buf.add_episode(episode(100, 2))
    settled(viewer, steps=8)
    assert column(viewer, "return", sort="return") == ["3", "33", "201"]


@pytest.mark.parametrize("login", ["", "key:secret@", "key:sec/ret@"])
def test_the_names_of_stores_hold_no_credentials(login):
    urls = [f"s3://{login}bucket/run", f"s3://{login}other/run"]
    assert title_of(urls) == "s3://bucket/run and 1 more"
    assert [name_of(url, urls) for url in urls] == ["bucket/run", "other/run"]


def test_each_tag_comes_with_a_condition_that_finds_its_episode(serve, path):
    tags = {"a": "true", "b": " x", "c": "=1", "d": None, "e": 0.1, "f": ["up", [1]], "g<h": 1}
    with dr.open(path) as buf:
        buf.add_episode(episode(0, 1), metadata=tags | {"fps": 30, "nested": {"x": 1}})
        buf.add_episode(episode(0, 1), metadata={"a": True, "b": "x", "f": ["down"]})
    (found, _) = column(viewer := serve(path), "tags")
    assert [tag["key"] for tag in found] == list(tags)
    assert found.pop()["where"] is None
    for tag in found:
        assert column(viewer, "id", where=tag["where"]) == ["0"], tag


def test_the_most_common_fields_are_shown_whatever_the_stores_samplers(serve, tmp_path):
    with dr.open(tmp_path / "a") as buf:
        add_rewards(buf, [1])
    for name, sampler in [("b", dr.Uniform()), ("c", dr.Prioritized())]:
        with dr.open(tmp_path / name, sampler=sampler) as buf:
            buf.add_episode(episode(0, 2))
    (warning,) = settled(viewer := serve(tmp_path))["warnings"]
    assert "'action' is absent in it, and int64 in the stores shown" in warning
    assert column(viewer, "store") == ["b", "c"]
