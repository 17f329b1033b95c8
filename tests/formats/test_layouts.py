"""Episodes as files, groups, numbered arrays and ranges, in HDF5 and npz, and what they align."""

import io
import json
import warnings

import h5py
import numpy as np
import pytest
from PIL import Image

import diskreplay as dr
from diskreplay.formats import import_dataset
from tests.formats.support import (
    endings,
    flag,
    flat_columns,
    imported,
    joined,
    mentions,
    same,
    sizes,
    write_aloha,
    write_hdf5,
    write_npz,
)

LENGTHS = {2: 4, 10: 3, 11: 5}


@pytest.fixture(params=["h5", "npz"])
def write(request, tmp_path):
    writer = {"h5": write_hdf5, "npz": write_npz}[request.param]
    return lambda columns, name="source": writer(tmp_path / f"{name}.{request.param}", columns)


def arrays_of(number, final):
    """`start` is as long as the first episode, and so looks like a field there."""
    rows = np.arange(LENGTHS[number] + 1) + 100 * number
    steps = {"actions": -rows[:-1], "rewards": rows[:-1] / 2, "start": np.full(4, number)}
    return steps | {"observations": np.stack([rows, rows], axis=1)[: len(rows) - 1 + final]}


@pytest.mark.parametrize("final", [False, True])
@pytest.mark.parametrize(
    "place", ["file", "folder", "traj_{n}/{k}", "data/task/{n}/{k}", "{k}_{n}", "episode_{n}_{k}"]
)
def test_every_layout_gives_the_same_episodes(write, tmp_path, path, place, final):
    expected = {number: arrays_of(number, final) for number in LENGTHS}
    if in_files := place in ("file", "folder"):
        (source := tmp_path / "folder").mkdir()
        (source / "notes.csv").write_text("a,b\n1,2\n")
        for number, columns in expected.items():
            (source / f"episode_{number}").mkdir()
            write(columns, f"folder/episode_{number}" + "/data" * (place == "folder"))
    else:
        named = {place.format(n=n, k=k): v for n in expected for k, v in expected[n].items()}
        source = write(named | {"version": 3})
    report, episodes = imported(source, path)
    assert sizes(episodes) == [4, 3, 5]
    for episode, (number, columns) in zip(episodes, expected.items(), strict=True):
        same(episode["obs"], columns["observations"][: episode.size])
        same(episode["action"], columns["actions"])
        assert episode.metadata["start"] == [number] * 4 and "start" not in episode
        if final:
            same(episode["next_obs"], columns["observations"][1:])
    assert ("next_obs" in episodes[0]) == final != mentions(report, "--observed after")
    assert in_files or dr.open(path, "r").metadata["dataset"] == {"version": 3}


@pytest.mark.parametrize("listing", [{"episode_ends": [4, 7, 12]}, {"traj_lengths": [4, 3, 5]}])
def test_ranges_may_have_final_observations_and_values_for_each_episode(write, path, listing):
    parts = [arrays_of(number, True) for number in LENGTHS]
    columns = {k: np.concatenate([p[k] for p in parts]) for k in ("observations", "actions")}
    columns |= {"terminal": [True, False, True], "seed": [7, 8, 9]}
    _, episodes = imported(write(columns | listing), path)
    assert endings(episodes) == ["terminated", "truncated", "terminated"]
    assert [episode.metadata["seed"] for episode in episodes] == [7, 8, 9]
    for episode, part in zip(episodes, parts, strict=True):
        same(episode["next_obs"], part["observations"][1:])


def test_a_group_is_one_episode_however_often_it_succeeds(write, path):
    group = arrays_of(2, True) | {"terminated": flag(4, 1, 3), "info/x": np.arange(5)}
    _, (episode,) = imported(write({f"traj_0/{k}": v for k, v in group.items()}), path)
    same(episode["source_terminated"], flag(4, 1, 3))
    assert episode["info/x"].tolist() == [1, 2, 3, 4] and episode.metadata["reset_info"] == {"x": 0}


def test_groups_that_are_splits_hold_many_episodes(write, path):
    named = {f"{split}/{k}": v for split in ("test", "train") for k, v in flat_columns().items()}
    _, episodes = imported(write(named), path)
    assert sizes(episodes) == [4, 3, 3] * 2 and episodes[3].metadata["group"] == "train"


@pytest.mark.parametrize("place", ["run_{n}/{k}", "{k}_{n}"])
def test_unfamiliar_names_are_episodes_if_their_lengths_differ(write, path, place):
    lengths = {(n, k): 3 + n + (k == "x") for n in (0, 1) for k in "xu"}
    source = write({place.format(n=n, k=k): np.arange(rows) for (n, k), rows in lengths.items()})
    with pytest.warns(UserWarning, match="if one of (u, x|x, u) is the action"):
        assert import_dataset(source, path, dry_run=True).steps == 7
    _, episodes = imported(source, path, map={"u": "action", "x": "obs"})
    assert joined(episodes, "next_obs").tolist() == [1, 2, 3, 1, 2, 3, 4]


@pytest.mark.filterwarnings("ignore:the store will have no action")
@pytest.mark.parametrize(
    "names", [["left/action", "right/action", "time"], ["camera/0/rgb", "camera/1/rgb", "x/y"]]
)
def test_groups_that_run_side_by_side_are_one_episode(write, path, names):
    report, episodes = imported(write(dict.fromkeys(names, np.arange(4))), path)
    assert (sizes(episodes), sorted(report.fields)) == ([4], names)


def test_names_are_known_in_any_letter_case(write, path):
    _, (episode,) = imported(write({"Episode_0/Actions": [5], "Episode_0/Obs": [1, 2]}), path)
    assert (episode["obs"][0], episode["action"][0], episode["next_obs"][0]) == (1, 5, 2)


def test_tuple_observations_as_d3rlpy_numbers_them(write, path):
    named = {"observations_0_0": np.arange(3), "observations_0_1": np.eye(3), "terminated_0": True}
    _, (episode,) = imported(write(named | {"actions_0": np.ones(3)}), path)
    same(episode["obs/1"], np.eye(3))
    assert episode.ended == "terminated"


@pytest.mark.parametrize("bgr", [False, True])
def test_aloha_has_a_file_an_episode_and_padded_jpegs(tmp_path, path, bgr):
    jpegs = write_aloha(tmp_path / "task")
    report, episodes = imported(tmp_path / "task", path, bgr=bgr)
    assert [episode.metadata["file"] for episode in episodes] == [
        "episode_2.hdf5",
        "episode_10.hdf5",
    ]
    pixels = np.stack([Image.open(io.BytesIO(content)) for content in jpegs])
    same(joined(episodes, "obs/images/top"), pixels[..., ::-1] if bgr else pixels)
    assert set(report.fields) == {"action", "obs/qpos", "obs/images/top"}
    assert episodes[0].metadata["compress"] and mentions(report, "--bgr") != bgr
    assert import_dataset(tmp_path / "task/episode_2.hdf5", path).episodes == 1


def test_isaac_lab_and_libero_are_robomimic_with_extras(tmp_path, path):
    with h5py.File(source := tmp_path / "demos.hdf5", "w") as file:
        for number, length in enumerate([1, 4]):
            demo = file.create_group(f"data/demo_{number}")
            demo.update({"actions": np.arange(length), "obs/joints": np.arange(length) + 0.5})
            demo["initial_state/robot/pose"] = np.full((1, 2), number)
            demo.attrs.update(success=True, init_state=np.arange(2))
        file["data"].attrs["problem_info"] = json.dumps({"language_instruction": "open it"})
    report, (first, second) = imported(source, path)
    assert report.fields == ["action", "obs/joints"] and mentions(report, "--observed after")
    assert first.metadata["initial_state/robot/pose"] == [[0, 0]]
    assert (second.metadata["task"], second.metadata["success"]) == ("open it", True)
    _, (moved,) = imported(source, tmp_path / "moved", observed="after")
    assert (moved["obs/joints"][0], moved["action"][0], moved["next_obs/joints"][0]) == (
        0.5,
        1,
        1.5,
    )


def reset_first(blank=0.0, **more):
    count = np.arange(4.0)
    return {"action": np.append(blank, count[1:]), "reward": count, **more}


@pytest.mark.parametrize(
    ("columns", "seen", "ended"),
    [
        (reset_first(observation=np.arange(4), discount=[1, 1, 1, 0]), "obs", "terminated"),
        (reset_first(image=np.arange(4), discount=np.ones(4)), "obs/image", "truncated"),
        (reset_first(np.nan, obs=np.arange(4)), "obs", "cut"),
        (
            reset_first(obs=np.arange(4), discount=np.ones(4), step_type=[0, 1, 1, 2]),
            "obs",
            "truncated",
        ),
    ],
)
def test_a_first_row_without_an_action_is_the_reset(write, path, columns, seen, ended):
    report, (episode,) = imported(write(columns), path)
    assert (episode[seen].tolist(), episode[f"next_{seen}"].tolist()) == ([0, 1, 2], [1, 2, 3])
    assert episode["action"].tolist() == episode["reward"].tolist() == [1, 2, 3]
    assert episode.ended == ended and mentions(report, "--observed before")
    assert import_dataset(write(columns), path.with_name("kept"), observed="before").steps == 4


def test_map_renames_columns_and_groups_and_keeps_what_it_displaces(write, path):
    count = np.arange(6)
    columns = {"robot/q": count, "robot/dq": -count, "cmd": count * 2, "actions": count * 3}
    renames = {"robot": "obs", "cmd": "action", "take": "episode_id"}
    _, episodes = imported(write(columns | {"take": count // 3}), path, map=renames)
    assert sizes(episodes) == [3, 3]
    for name, factor in {"obs/q": 1, "obs/dq": -1, "action": 2, "source_actions": 3}.items():
        same(joined(episodes, name), count * factor)


@pytest.mark.parametrize("name", ["obs", "state"])
def test_next_obs_follows_a_renamed_obs(write, path, name):
    columns = {name: np.arange(3), f"next_{name}": np.arange(1, 4), "action": np.ones(3)}
    _, (episode,) = imported(write(columns), path, map={name: "obs/state"})
    same(episode["next_obs/state"], np.arange(1, 4))


@pytest.mark.parametrize(
    ("columns", "words"),
    [
        ({"obs": np.arange(3), "cmd": np.ones(3)}, "no action; if one of cmd .* --map NAME=action"),
        ({"action": np.ones(3), "film": np.ones((9, 9999))}, "most of the data"),
        ({"action": np.ones((2, 9)), "reward": np.ones((2, 9))}, "a row has 9 rewards"),
        ({"action": np.ones(9), "episode_ends": [2]}, "most rows"),
        ({"action": np.ones(4), "step": [0, 2, 1, 3]}, "'step' falls inside an episode"),
    ],
)
def test_a_doubtful_import_warns_before_it_commits(write, path, columns, words):
    with pytest.warns(UserWarning, match=words):
        import_dataset(write(columns), path.with_name("warned"))
    with pytest.raises(UserWarning), warnings.catch_warnings(action="error"):
        import_dataset(write(columns), path)
    assert not path.exists()


def test_a_dry_run_tells_what_the_import_then_gives(write, path):
    noise = np.random.default_rng(0).integers(0, 256, (10, 40, 40, 3), np.uint8)
    source = write(flat_columns() | {"observations": noise})
    plan = import_dataset(source, path, dry_run=True)
    assert not path.exists()
    assert (plan.layout, plan.types["obs"]) == ("an array a field", "uint8[40, 40, 3]")
    done = import_dataset(source, path)
    assert (plan.episodes, plan.steps, plan.notes) == (done.episodes, done.steps, done.notes)
    with dr.open(path, "r") as buffer:
        assert plan.bytes == pytest.approx(buffer.stats()["bytes"], rel=0.05)
        assert import_dataset(source, path, dry_run=True).steps == 10
        with pytest.raises(dr.SchemaError, match="does not fit"):
            import_dataset(write(flat_columns(), "other"), path, dry_run=True)
        buffer.refresh()
        assert len(buffer) == 10
