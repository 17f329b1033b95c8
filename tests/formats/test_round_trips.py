"""An export imports as the store that it came from, in all that its format can hold."""

import json

import h5py
import numpy as np
import pyarrow.parquet as pq
import pytest
import zarr

import diskreplay as dr
from diskreplay.formats import export_dataset, import_dataset
from tests.formats.support import endings, episodes_of, imported, joined, mentions, same, sizes
from tests.support import episode, fingerprint, need

FORMATS = ["minari", "hdf5", "zarr", "lerobot", "parquet", "npz", "robomimic"]
LEFT_OUT = {
    "minari": {"edges", "wave"},
    "hdf5": {"edges"},
    "zarr": {"edges", "task"},
    "lerobot": {"edges", "wave", "next_obs/image", "next_obs/joints/0", "next_obs/joints/1"},
    "parquet": {"wave"},
    "npz": {"edges"},
    "robomimic": {"edges"},
}
# Names that mean something to one format or another.
AWKWARD = [
    "rewards",
    "episode_id",
    "episode_ends",
    "index",
    "metadata",
    "is_last",
    "a.b",
    "..",
    "image",
]


@pytest.fixture(scope="module")
def varied(tmp_path_factory):
    path, random = tmp_path_factory.mktemp("varied") / "store", np.random.default_rng(0)
    schema = {"edges": dr.Field((None, 2), "int16"), "reward": dr.Field((), "float64")}
    schema["value"] = dr.Field((), "float32", mutable=True)
    with dr.open(path, schema=schema) as buffer:
        for length, ending in ((4, "terminated"), (1, "truncated"), (3, "terminated")):
            flags = episode(0, length, ending)
            steps = {
                "obs": {
                    "image": random.integers(0, 256, (length + 1, 32, 34, 3), np.uint8),
                    "joints": (random.normal(size=(length + 1, 2, 3)), np.arange(length + 1) > 1),
                },
                "action": random.normal(size=(length, 1)).astype(np.float16),
                "reward": random.normal(size=length),
                "terminated": flags["terminated"],
                "truncated": flags["truncated"],
                "info": {"big": np.full(length, 2**63 + 1, np.uint64)},
                "value": np.full(length, np.nan, np.float32),
                "zeros": np.zeros(length, np.int8),
                "wave": np.full(length, 1j, np.complex64),
                "task": ["", "gö\n", "stop", "gö\n"][:length],
                "edges": [np.ones((row, 2), np.int16) for row in range(length)],
                **{name: random.integers(0, 9, length) for name in AWKWARD},
            }
            buffer.add_episode(steps, metadata={"length": length, "note": ["é", None]})
        buffer.update_metadata({"lab": "east", "joints": ["é", {"range": [0, 1.5]}]})
    return path


def assert_same_store(original, copy, left_out=()):
    with dr.open(original, "r") as before, dr.open(copy, "r") as after:
        assert after.schema == {k: v for k, v in before.schema.items() if k not in left_out}
        assert after.metadata == before.metadata
        for ours, theirs in zip(before.episodes, after.episodes, strict=True):
            assert theirs.metadata == ours.metadata
            for name in after.schema:
                same(theirs[name], ours[name])
            np.testing.assert_equal(theirs.lengths, {k: ours.lengths[k] for k in theirs.lengths})


@pytest.mark.parametrize("format", FORMATS)
def test_every_kind_of_field_comes_back_or_is_reported(varied, tmp_path, path, format):
    before = fingerprint(varied)
    report = export_dataset(varied, tmp_path / "out", format)
    assert import_dataset(tmp_path / "out", path).format == format
    assert_same_store(varied, path, LEFT_OUT[format])
    assert all(mentions(report, name.partition("/")[0], "left out") for name in LEFT_OUT[format])
    assert fingerprint(varied) == before
    assert sorted(file.name for file in tmp_path.iterdir()) == ["out", "store"]


@pytest.fixture(scope="module")
def collected(tmp_path_factory):
    need("gymnasium")
    from diskreplay.integrations.gymnasium import collect

    path = tmp_path_factory.mktemp("collected") / "store"
    collect("CartPole-v1", path, 300, envs=3, seed=0)
    return path


@pytest.mark.parametrize("format", FORMATS)
def test_a_collected_store_comes_back(collected, tmp_path, path, format):
    report = export_dataset(collected, tmp_path / "out", format)
    (_, after), before = imported(tmp_path / "out", path), episodes_of(collected)
    assert sizes(after) == sizes(before) and sum(sizes(after)) >= 300
    assert [e.metadata for e in after] == [e.metadata for e in before]
    for name in ["obs", "action", "reward", "terminated"] + ["next_obs"] * (format != "lerobot"):
        same(joined(after, name), joined(before, name))
    unfinished = "truncated" if format in ("minari", "hdf5") else "cut"
    assert endings(after) == [e if e == "terminated" else unfinished for e in endings(before)]
    assert mentions(report, "marked as truncated") == (unfinished == "truncated")


def test_minari_rebuilds_a_collected_stores_spaces(collected, tmp_path):
    export_dataset(collected, tmp_path / "a-v0", "minari")
    theirs = need("minari").MinariDataset(tmp_path / "a-v0/data")
    env = need("gymnasium").make("CartPole-v1")
    assert (theirs.observation_space, theirs.action_space) == (
        env.observation_space,
        env.action_space,
    )
    same(
        np.concatenate([e.observations[1:] for e in theirs]),
        joined(episodes_of(collected), "next_obs"),
    )


@pytest.fixture
def plain(tmp_path):
    with dr.open(tmp_path / "plain") as buffer:
        buffer.add_episode(episode(0, 3))
        buffer.add_episode(episode(3, 2, "truncated"))
    return tmp_path / "plain"


def test_exports_have_the_columns_that_other_programs_expect(plain, tmp_path):
    for format in FORMATS[1:]:
        export_dataset(plain, tmp_path / format, format)
    obs = episode(0, 5)["obs"]
    with h5py.File(tmp_path / "hdf5") as file:
        same(file["observations"][:], obs)
        assert (file["terminals"][:].argmax(), file["timeouts"][:].argmax()) == (2, 4)
    with np.load(tmp_path / "npz", allow_pickle=False) as file:
        same(dict(file)["obs"], obs)
        assert file["episode_ends"].tolist() == [3, 5]
    root = zarr.open_group(tmp_path / "zarr", mode="r", zarr_format=2)
    same(root["data/obs"][:], obs)
    assert root["meta/episode_ends"][:].tolist() == [3, 5]
    table = pq.read_table(tmp_path / "parquet").to_pydict()
    assert (table["obs"], table["episode_id"]) == (obs.tolist(), [0, 0, 0, 1, 1])
    table = pq.read_table(tmp_path / "lerobot/data/chunk-000/file-000.parquet").to_pydict()
    assert (table["observation.state"], table["frame_index"]) == (obs.tolist(), [0, 1, 2, 0, 1])
    stats = json.loads((tmp_path / "lerobot/meta/stats.json").read_text())["observation.state"]
    np.testing.assert_allclose([stats["mean"], stats["std"]], [obs.mean(0), obs.std(0)], rtol=1e-6)


@pytest.mark.parametrize("name", ["a.zarr.zip", "a.zarr", "a.hdf5", "a.npz", "a.parquet"])
def test_many_blocks_join_up(plain, tmp_path, path, monkeypatch, name):
    for module in (
        "exporting.layout._BLOCK_BYTES",
        "rows.BLOCK_BYTES",
        "containers.arrow._BATCH_BYTES",
    ):
        monkeypatch.setattr(f"diskreplay.formats.{module}", 128)
    export_dataset(plain, tmp_path / name, name.split(".")[1])
    import_dataset(tmp_path / name, path)
    assert_same_store(plain, path)


def test_a_view_of_an_open_buffer_exports_its_episodes(plain, tmp_path, path):
    with dr.open(plain, sampler=dr.Prioritized()) as buffer:
        export_dataset(buffer.view(episodes=[1]), tmp_path / "part.npz", "npz", exclude="reward")
        assert mentions(export_dataset(buffer, tmp_path / "all.npz", "npz"), "priorities")
    _, (only,) = imported(tmp_path / "part.npz", path)
    assert only["action"].tolist() == [3, 4] and "reward" not in only


def test_an_export_never_replaces_anything(plain, tmp_path):
    (taken := tmp_path / "taken").write_text("mine")
    with pytest.raises(dr.UsageError, match="already exists"):
        export_dataset(plain, taken, "npz")
    with pytest.raises(dr.UsageError, match="inside the store"):
        export_dataset(plain, plain / "a.npz", "npz")
    assert taken.read_text() == "mine"


@pytest.mark.parametrize("format", FORMATS)
def test_an_interrupted_export_leaves_nothing(plain, tmp_path, format):
    def interrupt(done, total):
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        export_dataset(plain, tmp_path / "new" / "out", format, progress=interrupt)
    assert list(tmp_path.iterdir()) == [plain]


def test_a_field_may_have_the_name_of_robomimics_group_of_actions(tmp_path, path):
    with dr.open(tmp_path / "source") as buffer:
        buffer.add_episode({"obs": [1, 2], "action": {"x": [3, 4]}, "action_dict": [5, 6]})
    export_dataset(tmp_path / "source", tmp_path / "demos.hdf5", "robomimic")
    import_dataset(tmp_path / "demos.hdf5", path)
    with dr.open(path, "r") as buffer:
        steps = buffer.get(buffer.ids())
    assert (steps["action/x"].tolist(), steps["action_dict"].tolist()) == ([3, 4], [5, 6])
