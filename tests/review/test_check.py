"""`diskreplay check` on made-up stores."""

import json
import shlex

import numpy as np
import pytest

import diskreplay as dr
from diskreplay.review import Problem, problems_of
from tests.review.planting import changed, found, frozen, taken, waiting, write
from tests.stores import crashed_copy
from tests.support import need

FPS = 10


def take(seed, length=60):
    """A bright square follows two of the joints over a textured table."""
    rng, times = np.random.default_rng(seed), np.arange(length) / FPS
    state = np.sin(3 * times[:, None] + rng.uniform(0, 6) + [0, 1.6, 3]).astype(np.float32)
    frames = np.tile(
        rng.integers(0, 120, (8, 8, 3), np.uint8).repeat(4, 0).repeat(4, 1), (length, 1, 1, 1)
    )
    for frame, (x, y) in zip(frames, (12 + 11 * state[:, :2]).astype(int), strict=True):
        frame[y : y + 8, x : x + 8] = 255
    return {"obs/state": state, "obs/cam": frames, "action": state * 2, "timestamp": times}


def faulty():
    return [
        take(0),
        changed(take(1), "action", np.s_[7:9, 1], np.inf),
        frozen(take(2), "obs/cam", 21, 40),
        taken(take(3), np.r_[:30, 31:60]),
        waiting(take(4), 25, FPS),
        changed(take(5), "obs/state", (44, 2), 90),
        take(0),
        take(7, 6),
    ]


PLANTED = [
    (1, "nan", "action", 7),
    (2, "frozen", "obs/cam", 21),
    (3, "gap", "timestamp", 30),
    (4, "idle", "obs/state", 0),
    (5, "outlier", "obs/state", 44),
    (6, "duplicate", None, 0),
    (7, "short", None, 0),
]


@pytest.fixture
def store(path):
    return write(path, faulty(), FPS)


def lists(path):
    with dr.open(path, "r") as buffer:
        return [each.get("problems") for each in buffer.episodes.table()["metadata"]]


@pytest.mark.parametrize("codec", ["auto", "jpeg", "h264"])
def test_each_kind_is_found_at_its_step(run, path, codec):
    need("av"), need("PIL")
    schema = {"obs/cam": dr.Field((32, 32, 3), "uint8", compression=codec)}
    assert found(run, write(path, faulty(), FPS, schema=schema)) == PLANTED


def test_the_size_of_a_piece_changes_nothing(run, store, monkeypatch):
    monkeypatch.setattr("diskreplay.review.take.PIECE_BYTES", 64 * 23)
    assert found(run, store) == PLANTED


def test_a_chosen_episode_is_compared_with_all(run, store):
    assert found(run, store, "--episodes", "5-7") == PLANTED[4:]
    assert found(run, store, "--where", "length<10") == PLANTED[6:]
    assert run("check", store, "--episodes", "0").lines[0].startswith("Found no problems in 1 ")
    assert run("check", store, "--where", "length>999").refused("no episode")


def test_one_episode_of_a_buffer_or_a_view(store):
    with dr.open(store, "r") as buffer:
        detail = "shows one picture for 19 steps (1.9 s) while obs/state moves"
        assert problems_of(buffer, 2) == [Problem(2, "frozen", "obs/cam", 21, 40, detail)]
        assert [each[1:5] for each in problems_of(buffer.view(episodes=[1]), 1)] == [
            ("nan", "action", 7, 9)
        ]
        assert problems_of(buffer, 6) == []
        with pytest.raises(KeyError):
            problems_of(buffer, 8)


def test_tags_follow_the_mending(run, store):
    with dr.open(store) as buffer:
        buffer.update_episodes([0], {"problems": ["nan", "blurry"]})
        buffer.checkpoint("before")
    run("check", store, "--tag")
    assert lists(store) == [["blurry"], *([kind] for _, kind, _, _ in PLANTED)]
    assert found(run, store, "--where", "problems~frozen") == PLANTED[1:2]
    assert run("trim", store, "--episodes", "4", "--head", "25", "--yes").status == 0
    assert found(run, store, "--tag", "--episodes", "4") == []
    assert lists(store)[3:6] == [["gap"], None, ["outlier"]]
    assert found(run, store, "--checkpoint", "before") == PLANTED
    assert run("check", store, "--checkpoint", "before", "--tag").status == 2


def test_no_episode_is_tagged_if_one_cannot_be(run, store):
    with dr.open(store) as buffer:
        buffer.add_episode(take(9, 3), metadata="a note")
    assert run("check", store, "--tag").refused("episode 8")
    with dr.open(store, "r") as buffer:
        assert buffer.episodes[1].metadata == {}


def test_the_commands_that_it_names_mend_the_store(run, store):
    lines = [" ".join(line.split()) for line in run("check", store).out.splitlines()]
    assert "4 0-25 idle obs/state stays within 0.02 for 26 steps (2.6 s) at the start" in lines
    assert "Found 7 problems in 7 of 8 episodes." in lines
    for line in lines[-7:]:
        command = shlex.split(line.split("`")[-2].replace("tolerance T", "tolerance 0.02"))
        assert run(*command[1:], "--yes").status == 0
    assert found(run, store) == [] and len(lists(store)) == 2


def test_a_crash_is_reported_before_and_after_the_cut(run, path, tmp_path):
    obs, crashed = np.arange(31.0), tmp_path / "crashed"
    with dr.open(path) as buffer:
        buffer.extend({"obs": obs[:-1], "next_obs": obs[1:]})
        buffer.flush()
        assert found(run, path) == []
        assert run("check", path, "--tag").status == 1
        crashed_copy(buffer, crashed)
    assert found(run, crashed, "--tag") == [(0, "interrupted", None, 29)]
    with dr.open(crashed) as buffer:
        buffer.end_episode()
        buffer.update_episodes([0], {"interrupted": True})
    assert found(run, crashed) == [(0, "interrupted", None, 29)]


def test_a_nan_that_two_steps_share_is_reported_once(run, path):
    obs = np.arange(11.0)
    obs[[4, 10]] = np.nan
    write(path, [{"obs": obs[:-1], "next_obs": obs[1:]}])
    assert found(run, path) == [(0, "nan", "obs", 4), (0, "nan", "next_obs", 9)]


def test_a_camera_that_is_alive_or_absent_is_not_frozen(run, path):
    rng, episodes = np.random.default_rng(0), [take(seed) for seed in range(3)]
    for steps in episodes:
        wall = steps["obs/cam"][:1] // 2 + 60
        steps["obs/noisy"] = (wall + rng.normal(0, 6, steps["obs/cam"].shape)).astype(np.uint8)
        steps["obs/fading"] = wall + np.arange(60, dtype=np.uint8)[:, None, None, None]
        steps["obs/absent"] = steps["obs/cam"] * 0
        steps["timestamp"] += rng.uniform(-0.03, 0.03, 60)
    episodes[1]["obs/cam"] *= 0
    assert found(run, write(path, episodes, FPS)) == [(1, "frozen", "obs/cam", 0)]


def test_a_game_has_no_problems(run, path):
    """Its screen waits, its rewards are rare, and some of its episodes end at once."""
    rng, episodes = np.random.default_rng(0), []
    for length in (80, 90, 3, 70, 3):
        screens = rng.integers(0, 255, (4, 16, 16), np.uint8)[np.arange(length) // 30]
        is_last = np.arange(length) == length - 1
        actions = rng.integers(0, 4, length)
        episodes.append(
            {"obs": screens, "action": actions, "reward": 1e3 * is_last, "terminated": is_last}
        )
    assert found(run, write(path, episodes)) == []


def test_what_eviction_leaves_is_not_short(run, path):
    assert found(run, write(path, map(take, range(4)), FPS, capacity=185)) == []


def test_an_empty_store_has_no_problems(run, path):
    assert found(run, write(path, [])) == []


def test_a_mask_is_frozen_only_while_it_does_not_change(run, path):
    t = np.arange(40)
    masks = (np.arange(64) > np.where((t >= 20) & (t < 30), 20, t)[:, None, None]).astype(np.uint8)
    steps = {"obs": {"state": np.float32(t)[:, None] * [1, 2], "mask": masks.repeat(64, 1)}}
    with dr.open(path) as buffer:
        buffer.add_episode(steps)
    problems = json.loads(run("check", path, "--json").out)["problems"]
    assert [(each["kind"], each["step"]) for each in problems] == [("frozen", 20)]
