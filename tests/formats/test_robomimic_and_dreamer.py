"""Files written here by the formats' published layouts."""

import json

import h5py
import numpy as np
import pytest

import diskreplay as dr
from diskreplay.formats import import_dataset
from tests.formats.support import endings, flag, imported, mentions, same, sizes


@pytest.fixture
def demos(tmp_path):
    with h5py.File(tmp_path / "demos.hdf5", "w") as file:
        for number in (10, 2):
            seen, demo = np.arange(6.0) + number, file.create_group(f"data/demo_{number}")
            demo.attrs.update(num_samples=5, model_file="<mujoco/>")
            demo.update({"obs/eef": seen[:-1], "next_obs/eef": seen[1:], "states": -seen[:-1]})
            demo.update(actions=np.eye(5), rewards=np.arange(5.0))
            demo["dones"] = np.array([0, 1, 1, 1, number == 2], np.int64)
        file["data"].attrs.update(total=11, env_args=json.dumps({"env_name": "Lift"}))
        file["mask/valid"] = np.array([b"demo_10"])
    return tmp_path / "demos.hdf5"


def test_a_demonstration_is_one_episode_however_often_it_succeeds(demos, path):
    report, (second, tenth) = imported(demos, path)
    assert (report.format, second.ended, tenth.ended) == ("robomimic", "terminated", "truncated")
    same(tenth["obs/eef"], np.arange(10.0, 15))
    same(tenth["next_obs/eef"], np.arange(11.0, 16))
    same(tenth["action"], np.eye(5))
    assert second["dones"].tolist() == [0, 1, 1, 1, 1]
    assert (second.metadata["masks"], tenth.metadata["masks"]) == ([], ["valid"])
    assert (tenth.metadata["env_id"], tenth.metadata["model_file"]) == ("Lift", "<mujoco/>")
    assert mentions(report, "11 steps", "10")


def test_dones_move_with_their_actions(demos, path):
    _, (second, _) = imported(demos, path, exclude="next_obs", observed="after")
    assert (second["reward"].tolist(), second["dones"].tolist()) == ([1, 2, 3, 4], [1, 1, 1, 1])


def test_a_short_column_names_its_demonstration(demos, path):
    with h5py.File(demos, "r+") as file:
        del file["data/demo_10/states"]
        file["data/demo_10/states"] = np.zeros(4)
    with pytest.raises(dr.UsageError, match="demo_10 has 4 rows of 'states' where 5"):
        import_dataset(demos, path)
    assert import_dataset(demos, path, exclude="states").episodes == 2


@pytest.fixture
def replay(tmp_path):
    """One worker's 12 rows in three chunks, whose names sort out of order, and another's 3."""
    (folder := tmp_path / "replay").mkdir()
    count = np.arange(15)
    rows = {
        "image": np.tile(count[:, None], 2).astype(np.uint8),
        "action": count + 100,
        "reward": count.astype(np.float32),
        "is_first": flag(15, 0, 6, 8, 12),
        "is_last": flag(15, 5, 7, 14),
        "is_terminal": flag(15, 5, 14),
        "stepid": np.zeros((15, 20), np.uint8),
        "dyn/deter": -count,
    }
    chunks = [("z", "b", 0, 4), ("b", "c", 4, 8), ("c", "0" * 22, 8, 12), ("zz", "gone", 12, 15)]
    for name, successor, start, stop in [*chunks, ("c", "0" * 22, 8, 10)]:
        file = folder / f"20240101T000000F000000-{name}-{successor}-{stop - start}.npz"
        np.savez_compressed(file, **{key: values[start:stop] for key, values in rows.items()})
    return folder


def test_chunks_are_chained_and_rewards_move_to_the_action_that_earned_them(replay, path):
    report, episodes = imported(replay, path)
    assert report.format == "dreamer"
    assert endings(episodes) == ["terminated", "truncated", "cut", "terminated"]
    for episode, rows in zip(episodes, [range(5), [6], range(8, 11), [12, 13]], strict=True):
        rows = np.array(rows)
        assert episode["obs/image"][:, 0].tolist() == rows.tolist()
        assert episode["next_obs/image"][:, 0].tolist() == (rows + 1).tolist()
        same(episode["action"], rows + 100)
        same(episode["reward"], (rows + 1).astype(np.float32))
        same(episode["dyn/deter"], -rows)


def test_episodes_are_not_joined_across_a_damaged_chunk(replay, path):
    (chunk,) = replay.glob("*-b-c-4.npz")
    chunk.write_bytes(chunk.read_bytes()[:100])
    with pytest.raises(dr.UsageError, match=r"-b-c-4\.npz is damaged"):
        import_dataset(replay, path)
    _, episodes = imported(replay, path, complete_only=True)
    assert (sizes(episodes), endings(episodes)) == ([3, 3, 2], ["cut", "cut", "terminated"])
