"""Real datasets, imported and exported in their own format, as other programs' readers see both."""

import json
import warnings

import numpy as np
import pytest
import zarr

from diskreplay.formats import export_dataset, import_dataset
from tests.formats.support import episodes_of, mentions
from tests.support import dataset, need


@pytest.fixture
def round_trip(path, tmp_path):
    def run(source, format, name, **options):
        with warnings.catch_warnings(action="ignore"):
            there = import_dataset(source, path, **options)
        return tmp_path / name, there, export_dataset(path, tmp_path / name, format)

    return run


def hdf5_contents(file):
    """Every dataset by its path, and every attribute by its owner's path, @ and its name."""
    h5py, found = need("h5py"), {}

    def visit(name, node):
        found.update({f"{name}@{key}": value for key, value in node.attrs.items()})
        if isinstance(node, h5py.Dataset):
            found[name] = node[()]

    with h5py.File(file) as root:
        root.visititems(visit)
    return found


def assert_same(ours, theirs, name=""):
    np.testing.assert_array_equal(ours, theirs, name, strict=True)


def test_minari(round_trip):
    source = dataset("minari-door-human") / "D4RL/door/human-v2"
    out, there, back = round_trip(source, "minari", "human-v2")
    theirs, ours = (hdf5_contents(each / "data/main_data.hdf5") for each in (source, out))
    assert mentions(there, "'reward' is rounded") and not back.notes
    for name, value in theirs.items():
        if "rewards" in name:
            np.testing.assert_allclose(ours[name], value, rtol=1e-5, err_msg=name)
        else:
            assert_same(ours[name], value, name)
    theirs, ours = (json.loads((each / "data/metadata.json").read_text()) for each in (source, out))
    differing = {key for key in theirs if ours[key] != theirs[key]}
    assert differing == {"dataset_id", "dataset_size", "minari_version"}


def test_isaac_lab_as_robomimic(round_trip, path, tmp_path):
    source = dataset("layouts") / "isaac.hdf5"
    out, _, _ = round_trip(source, "robomimic", "out.hdf5")
    theirs, ours = hdf5_contents(source), hdf5_contents(out)
    assert "data/demo_0@success" in theirs and any("initial_state" in name for name in theirs)
    for name, value in theirs.items():
        assert_same(ours[name], value, name)
    import_dataset(out, tmp_path / "again")
    for before, after in zip(episodes_of(path), episodes_of(tmp_path / "again"), strict=True):
        assert before.metadata == after.metadata and before.keys() == after.keys()


def test_flat_hdf5_of_d3rlpy(round_trip):
    source = dataset("flat-hdf5-cartpole") / "cartpole_v1.1.0.h5"
    out, there, back = round_trip(source, "hdf5", "out.hdf5")
    theirs, ours = hdf5_contents(source), hdf5_contents(out)
    for name in "observations", "actions", "rewards":
        assert_same(ours[name], theirs.pop(name), name)
    assert_same(ours["terminals"] | ours["timeouts"], theirs.pop("episode_terminals") == 1)
    assert_same(ours["source_terminals"], theirs.pop("terminals") == 1)
    assert mentions(there, "source_terminals") and mentions(back, *theirs)


@pytest.mark.parametrize("name", ["maze2d-umaze-v1.hdf5", "per-episode-hdf5"])
def test_flat_hdf5(round_trip, name):
    source = dataset("layouts") / name
    ours = hdf5_contents(round_trip(source, "hdf5", "out.hdf5")[0])
    parts = list(map(hdf5_contents, sorted(source.iterdir()) if source.is_dir() else [source]))
    for key in parts[0]:
        assert_same(ours[key], np.concatenate([part[key] for part in parts]), key)


@pytest.mark.parametrize("name", ["d3rlpy.h5", "d3rlpy1.h5"])
def test_hdf5_with_numbered_arrays(round_trip, name):
    out, _, back = round_trip(source := dataset("layouts") / name, "hdf5", "out.hdf5")
    theirs, ours = hdf5_contents(source), hdf5_contents(out)
    ends = ours["metadata/episode_ends"]
    for number, (start, stop) in enumerate(zip([0, *ends], ends, strict=False)):
        for key in "observations", "actions":
            assert_same(ours[key][start:stop], theirs.pop(f"{key}_{number}"))
        assert_same(ours["rewards"][start:stop, None], theirs.pop(f"rewards_{number}"))
        assert ours["terminals"][stop - 1] == theirs.pop(f"terminated_{number}")
    assert mentions(back, *theirs)


def test_maniskill(round_trip):
    source = dataset("layouts") / "maniskill"
    theirs = hdf5_contents(source / "trajectory.h5")
    ours = hdf5_contents(round_trip(source, "hdf5", "out.hdf5")[0])
    listed = json.loads((source / "trajectory.json").read_text())["episodes"]
    ends, cube = ours["metadata/episode_ends"], "env_states/actors/cube"
    for number, (start, stop) in enumerate(zip([0, *ends], ends, strict=False)):
        about = json.loads(ours["metadata/episode_metadata"][number])
        assert listed[number].items() <= about.items()
        own = {name: rows[start:stop] for name, rows in ours.items()}
        own["terminated"], own["truncated"] = own["terminals"], own["timeouts"]
        final = own["next_observations/agent/qpos"][-1]
        own["obs/agent/qpos"] = np.vstack([own["observations/agent/qpos"], final])
        own[cube] = np.vstack([own[cube], about["last_row"][cube]])
        for name in [name for name in theirs if name.startswith(f"traj_{number}/")]:
            assert_same(own[name.partition("/")[2]], theirs.pop(name), name)
    assert not theirs


@pytest.mark.parametrize("name", ["imitation_cartpole.npz", "imitation_pendulum.npz"])
def test_npz_of_imitation(round_trip, name):
    out, there, _ = round_trip(source := dataset("layouts") / name, "npz", "out.npz")
    with np.load(source) as theirs, np.load(out) as ours:
        ends = ours["episode_ends"]
        assert_same(np.insert(ours["obs"], ends, ours["next_obs"][ends - 1], 0), theirs["obs"])
        assert_same(ours["action"], theirs["acts"])
        assert_same(ends[:-1], theirs["indices"])
        assert_same(ours["terminated"][ends - 1], theirs["terminal"])
        assert_same(ours["reward"], theirs["rews"].astype(np.float32))
        assert np.array_equal(ours["reward"], theirs["rews"]) or mentions(there, "rounded")
    assert mentions(there, "'infos' is left out")


def test_npz_of_drq(round_trip):
    source = dataset("layouts") / "drq"
    with np.load(round_trip(source, "npz", "out.npz")[0]) as file:
        ours = dict(file)
    files, ends = [json.loads(t)["file"] for t in ours["episode_metadata"]], ours["episode_ends"]
    assert sorted(files) == sorted(each.name for each in source.iterdir())
    for name, start, stop in zip(files, [0, *ends], ends, strict=False):
        with np.load(source / name) as theirs:
            assert_same(ours["obs"][start:stop], theirs["observation"][:-1])
            assert_same(ours["next_obs"][start:stop], theirs["observation"][1:])
            assert_same(ours["reward"][start:stop], theirs["reward"][1:, 0])
            for key in "action", "discount":
                assert_same(ours[key][start:stop], theirs[key][1:])


@pytest.mark.parametrize(
    "folder, name, why",
    [
        ("diffusion-policy-pusht", "pusht_cchi_v7_replay.zarr", "incomplete episodes skipped"),
        ("layouts", "interrupted.zarr", "interrupted"),
    ],
)
def test_zarr(round_trip, folder, name, why):
    source = dataset(folder) / name
    out, there, _ = round_trip(source, "zarr", "out.zarr", complete_only=True)
    theirs, ours = (zarr.open_group(each, mode="r") for each in (source, out))
    ends = ours["meta/episode_ends"][:]
    assert_same(ends, theirs["meta/episode_ends"][:2])
    assert mentions(there, why)
    for key, array in theirs["data"].arrays():
        assert_same(ours["data"][key][:], array[: ends[-1]], key)


@pytest.mark.parametrize("name", ["cartpole/cartpole-v1_large", "pendulum/pendulum-v1_large"])
def test_parquet_of_rllib(round_trip, name):
    read = need("pyarrow.parquet").read_table
    out, there, _ = round_trip(source := dataset("rllib-offline") / name, "parquet", "out.parquet")
    theirs, ours = read(source).to_pydict(), read(out).to_pydict()
    rewards = theirs.pop("rewards")
    assert ours["reward"] == np.float32(rewards).tolist()
    assert ours["reward"] == rewards or mentions(there, "rounded")
    renamed = {"actions": "action", "new_obs": "next_obs", "dones": "terminated"}
    renamed |= {key: f"episode_{key}" for key in ("eps_id", "agent_index")}
    for key, values in theirs.items():
        np.testing.assert_array_equal(ours[renamed.get(key, key)], values, key)
