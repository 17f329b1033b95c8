"""What a curated store's exports say of the dataset, of each episode and of each feature."""

import json

import h5py
import numpy as np
import pyarrow.parquet as pq
import pytest

import diskreplay as dr
from diskreplay.formats import export_dataset, import_dataset
from tests.formats.support import imported, joined, mentions, same
from tests.support import dataset, episode, need

QUANTILES = {"q01": 0.01, "q10": 0.1, "q50": 0.5, "q90": 0.9, "q99": 0.99}


def meta(folder, name):
    return json.loads((folder / "meta" / f"{name}.json").read_text())


def newest_commit(store):
    return max(int(file.name) for file in store.rglob("commits/*"))


def tasks_of(folder):
    """Each frame's, as LeRobot looks it up."""
    texts = pq.read_table(folder / "meta/tasks.parquet")["task"].to_pylist()
    numbers = pq.read_table(folder / "data", columns=["task_index"])["task_index"].to_pylist()
    return [texts[number] for number in numbers]


@pytest.mark.slow
@pytest.mark.parametrize("is_old", [False, True])
def test_every_part_of_a_dataset_has_its_joint_names(run, path, tmp_path, is_old):
    source = dataset("lerobot-v2-gr00t")
    import_dataset(source, path, exclude="obs/images")
    with dr.open(path) as buffer:
        assert "features" in buffer.metadata["dataset"]
        assert "dataset" not in buffer.episodes[0].metadata
        assert (buffer.metadata["fps"], buffer.metadata["robot_type"]) == (20, "GR1ArmsOnly")
        if is_old:  # Release 1.0 gave a store no metadata, and described it in its first episode.
            buffer.update_episodes(0, {"dataset": buffer.metadata["dataset"]})
            buffer.update_metadata(dict.fromkeys(buffer.metadata))
        export_dataset(buffer.view(episodes=[3]), tmp_path / "view.out", "lerobot")
    assert not run("split", path, tmp_path / "a", tmp_path / "b", "--fractions", "60/40").status
    for part in "ab":
        export_dataset(tmp_path / part, tmp_path / f"{part}.out", "lerobot")
    for part in ("a", "b", "view"):
        ours, theirs = meta(tmp_path / f"{part}.out", "info"), meta(source, "info")
        assert ours["features"]["action"] == theirs["features"]["action"]
        assert (ours["fps"], ours["robot_type"]) == (20, "GR1ArmsOnly")


@pytest.fixture
def tagged(tmp_path):
    tags = [
        {"success": True, "score": 1, "by": "left", "masks": ["train"], "odd": 1, "id": 7},
        {"success": False, "score": 2.5, "masks": ["valid", "train"], "odd": {"a": None}},
        {"task": "stack", "fps": 5},
    ]
    with dr.open(tmp_path / "tagged") as buffer:
        for start, length, metadata in zip((0, 3, 5), (3, 2, 1), tags, strict=True):
            buffer.add_episode(episode(start, length), metadata=metadata)
        buffer.update_metadata({"fps": 10, "task": "push", "author": "the lab"})
    return tmp_path / "tagged"


def test_the_stores_metadata_speaks_for_episodes_that_have_none(tagged, tmp_path):
    with pytest.raises(dr.UsageError, match=r"differ in fps \(5, 10\)"):
        export_dataset(tagged, tmp_path / "out", "lerobot")
    export_dataset(tagged, tmp_path / "out", "lerobot", fps=10)
    assert tasks_of(tmp_path / "out") == ["push"] * 5 + ["stack"]
    export_dataset(tagged, tmp_path / "a-v0", "minari")
    assert json.loads((tmp_path / "a-v0/data/metadata.json").read_text())["author"] == "the lab"


def test_an_import_adds_to_a_stores_metadata_in_its_one_commit(tagged, tmp_path, path):
    export_dataset(tagged, tmp_path / "out", "npz")
    with dr.open(path) as buffer:
        buffer.add_episode(episode(0, 2))
        buffer.update_metadata({"fps": 50})
    commits = [newest_commit(path)]
    for _ in range(2):  # The second has nothing to add to the metadata.
        assert mentions(import_dataset(tmp_path / "out", path), "differ in fps")
        commits.append(newest_commit(path))
    assert commits[1] - commits[0] == commits[2] - commits[1] > 0
    with dr.open(path, "r") as buffer:
        assert buffer.metadata == {"task": "push", "author": "the lab"}
        assert [each.metadata["fps"] for each in buffer.episodes] == [50, 10, 10, 5, 10, 10, 5]


def test_collect_describes_the_environment_in_the_stores_metadata(path):
    need("gymnasium")
    from diskreplay.integrations.gymnasium import collect

    collect("CartPole-v1", path, 5, seed=0)
    with dr.open(path, "r") as buffer:
        assert buffer.metadata["env_id"] == "CartPole-v1"
        assert json.loads(buffer.metadata["action_space"])["n"] == 2
        assert buffer.metadata.items() <= buffer.episodes[0].metadata.items()


def test_the_command_exports_the_chosen_episodes(run, tagged, tmp_path, path):
    choice = "--episodes", "1-2", "--where", "masks~train", "--format", "npz"
    assert not run("export", tagged, tmp_path / "out", *choice).status
    assert joined(imported(tmp_path / "out", path)[1], "action").tolist() == [3, 4]
    result = run("export", tagged, tmp_path / "none", "--where", "score>9", "--format", "npz")
    assert "no episode" in result.err and not (tmp_path / "none").exists()
    assert "inside the store" in run("export", tagged, tagged / "out", *choice).err


def test_every_row_of_parquet_has_its_episodes_metadata(tagged, tmp_path):
    export_dataset(tagged, out := tmp_path / "out", "parquet")
    rows = pq.read_table(out).to_pydict()
    assert rows["episode_success"] == [True] * 3 + [False] * 2 + [None]
    assert rows["episode_score"] == [1.0] * 3 + [2.5] * 2 + [None]
    assert rows["episode_by"] == ["left"] * 3 + [None] * 3
    assert rows["episode_masks"][2:] == [["train"], ["valid", "train"], ["valid", "train"], None]
    assert rows["episode_odd"][2:4] == ["1", '{"a": null}']
    assert (rows["episode_id"], rows["episode_id_"][2:4]) == ([0, 0, 0, 1, 1, 2], [7, None])
    chosen = pq.read_table(out, filters=[("episode_score", ">", 2)])
    assert chosen["action"].to_pylist() == [3, 4]


def test_filtered_parquet_gives_no_episode_anothers_metadata(tagged, tmp_path, path):
    export_dataset(tagged, out := tmp_path / "out", "parquet")
    pq.write_table(pq.read_table(out, filters=[("action", ">", 0)]), out)
    report, episodes = imported(out, path)
    assert [episode.metadata.get("score") for episode in episodes] == [None, 2.5, None]
    assert mentions(report, "lost their first row", ": 1")


def test_robomimic_gets_its_own_layout(tagged, tmp_path, path):
    export_dataset(tagged, out := tmp_path / "out.hdf5", "robomimic")
    with h5py.File(out, "r+") as file:
        demo, steps = file["data/demo_1"], episode(3, 2)
        assert (file["data"].attrs["total"], demo.attrs["num_samples"]) == (6, 2)
        assert set(json.loads(file["data"].attrs["env_args"])) == {"env_name", "type", "env_kwargs"}
        same(demo["obs/flat"][:], steps["obs"])
        same(demo["next_obs/flat"][:], steps["next_obs"])
        assert (demo["actions"][:].tolist(), demo["dones"][:].tolist()) == ([[3], [4]], [0, 1])
        assert file["mask/train"][:].tolist() == [b"demo_0", b"demo_1"]
        del file.attrs["diskreplay"]  # As if robomimic had written it.
    _, episodes = imported(out, path)
    assert episodes[1].metadata["masks"] == ["train", "valid"]
    same(joined(episodes, "obs/flat"), episode(0, 6)["obs"])


def test_lerobot_statistics_are_by_element_and_by_channel(path, tmp_path):
    random = np.random.default_rng(0)
    obs = {
        "state": random.normal(size=(30, 4)),
        "tiny": random.integers(0, 256, (30, 4, 6, 3), np.uint8),
        "depth": random.integers(0, 5000, (30, 16, 16), np.uint16),
    }
    with dr.open(path) as buffer:
        for rows in (slice(0, 12), slice(12, 30)):
            seen = {name: values[rows] for name, values in obs.items()}
            buffer.add_episode({"obs": seen, "action": np.arange(30)[rows]})
    export_dataset(path, tmp_path / "out", "lerobot")
    expected = {
        "observation.state": obs["state"],
        "observation.tiny": obs["tiny"].reshape(-1, 3, 1, 1) / 255,
        "observation.depth": obs["depth"].reshape(-1, 1, 1, 1),
        "action": np.arange(30)[:, None],
    }
    for key, values in expected.items():
        found = meta(tmp_path / "out", "stats")[key]
        assert found.pop("count") == [30]
        due = {name: np.quantile(values, share, axis=0) for name, share in QUANTILES.items()}
        due |= {name: getattr(np, name)(values, axis=0) for name in ("min", "max", "mean", "std")}
        assert found.keys() == due.keys()
        for name, value in due.items():
            np.testing.assert_allclose(found[name], value.astype(float), strict=True)
    (_, second) = pq.read_table(tmp_path / "out/meta/episodes").to_pylist()
    assert second["stats/action/q50"] == [20.5]


@pytest.mark.slow
def test_bridge_has_its_instruction_as_the_task(path, tmp_path):
    import_dataset(dataset("rlds-bridge"), path)
    with dr.open(path, "r") as buffer:
        told = [e for e in buffer.episodes if e["language_instruction"][0]][-2:]
        export_dataset(buffer.view(episodes=[e.id for e in told]), tmp_path / "out", "lerobot")
    assert tasks_of(tmp_path / "out") == joined(told, "language_instruction").tolist() != []
    assert (tmp_path / "out/meta/stats.json").stat().st_size < 300_000
