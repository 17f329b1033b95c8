"""Datasets that Minari writes, and exports that Minari reads."""

import h5py
import numpy as np
import pyarrow.parquet as pq
import pytest

import diskreplay as dr
from diskreplay.formats import export_dataset, import_dataset
from tests.formats.support import endings, episodes_of, imported, mentions, same, sizes
from tests.support import dataset, episode, need

minari, gym = need("minari"), need("gymnasium")
spaces = gym.spaces
OBSERVED = spaces.Dict(
    camera=spaces.Box(0, 255, (32, 32, 3), np.uint8),
    pair=spaces.Tuple([spaces.Discrete(5), spaces.Box(-1, 1, (2, 3))]),
    order=spaces.Text(6),
)
ACTED = spaces.MultiDiscrete([3, 4])


def written_by_minari(folder, data_format="hdf5", jpeg=False, count=12):
    folder.mkdir()
    storage = need("minari.dataset.minari_storage").MinariStorage.new(
        folder / "data", OBSERVED, ACTED, data_format=data_format, jpeg_encoding=jpeg
    )
    OBSERVED.seed(0), ACTED.seed(0)
    for number in range(count):
        length = 2 + number % 3
        seen, last = [OBSERVED.sample() for _ in range(length + 1)], np.arange(length) == length - 1
        observations = {key: [obs[key] for obs in seen] for key in OBSERVED}
        observations["pair"] = tuple(map(np.array, zip(*observations["pair"], strict=True)))
        buffer = minari.data_collector.EpisodeBuffer(
            seed=number,
            observations=observations,
            actions=np.array([ACTED.sample() for _ in range(length)]),
            rewards=list(np.arange(length) + number / 2),
            terminations=list(last & (number % 2 == 0)),
            truncations=list(last & (number % 2 == 1)),
            infos={"grid": np.arange((length + 1) * 4).reshape(-1, 2, 2) + 1},
        )
        storage.update_episodes([buffer])
    return storage


def assert_matches(ours, theirs):
    seen = theirs["observations"]
    parts = {"camera": seen["camera"], "pair/0": seen["pair"][0], "pair/1": seen["pair"][1]}
    for name, rows in parts.items():
        same(ours[f"obs/{name}"], rows[:-1])
        same(ours[f"next_obs/{name}"], rows[1:])
    assert isinstance(ours["obs"]["pair"], tuple)
    assert [*ours["obs/order"], ours["next_obs/order"][-1]] == list(seen["order"])
    same(ours["action"], theirs["actions"])
    same(ours["reward"], theirs["rewards"].astype(np.float32))
    same(ours["info/grid"], theirs["infos"]["grid"][1:])


@pytest.mark.parametrize("jpeg", [False, True])
@pytest.mark.parametrize("data_format", ["hdf5", "arrow", "parquet"])
def test_nested_spaces_import_as_minari_reads_them(tmp_path, path, data_format, jpeg):
    storage = written_by_minari(tmp_path / "a-v0", data_format, jpeg)
    report, episodes = imported(tmp_path / "a-v0", path)
    assert endings(episodes) == ["terminated", "truncated"] * 6
    assert [ours.metadata["seed"] for ours in episodes] == list(range(12))
    for ours, theirs in zip(episodes, storage.get_episodes(range(12)), strict=True):
        assert_matches(ours, theirs)
    assert mentions(report, "JPEG") == jpeg


def test_an_episode_without_its_final_observation_is_refused_by_name(tmp_path, path):
    written_by_minari(source := tmp_path / "a-v0", count=3)
    with h5py.File(source / "data/main_data.hdf5", "r+") as file:
        file["episode_1/observations/camera"].resize(3, axis=0)
    with pytest.raises(dr.UsageError, match=r"episode_1 has 3 rows .* where 4 are due"):
        import_dataset(source, path)
    assert not path.exists()
    report, episodes = imported(source, path, complete_only=True)
    assert sizes(episodes) == [2, 4] and mentions(report, "episode_1")


def test_a_table_without_its_final_row_is_refused_by_name(tmp_path, path):
    written_by_minari(source := tmp_path / "a-v0", "parquet", count=3)
    (file,) = source.glob("data/1/*.parquet")
    pq.write_table(pq.read_table(file)[:-1], file)
    with pytest.raises(dr.UsageError, match="episode 1 has 3 rows where 4 are due"):
        import_dataset(source, path)


def test_an_info_that_only_a_later_episode_has_can_be_excluded(tmp_path, path):
    written_by_minari(source := tmp_path / "a-v0", count=3)
    with h5py.File(source / "data/main_data.hdf5", "r+") as file:
        file["episode_1/infos/rare"] = np.zeros(4)
    with pytest.raises(dr.SchemaError, match=r"episode_1 .*'info/rare'.*--exclude"):
        import_dataset(source, path)
    assert import_dataset(source, path, exclude="info/rare").episodes == 3


def test_minari_loads_the_export_by_name_with_the_original_spaces(tmp_path, path, monkeypatch):
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path / "minari"))
    storage = written_by_minari(tmp_path / "a-v0", count=3)
    import_dataset(tmp_path / "a-v0", path)
    export_dataset(path, tmp_path / "minari/lab/again-v1", "minari")
    again = minari.load_dataset("lab/again-v1")
    assert (again.id, again.total_episodes, again.total_steps) == ("lab/again-v1", 3, 9)
    assert (again.observation_space, again.action_space) == (OBSERVED, ACTED)
    trio = episodes_of(path), again.storage.get_episodes(range(3)), storage.get_episodes(range(3))
    for ours, exported, original in zip(*trio, strict=True):
        assert_matches(ours, exported)
        same(exported["infos"]["grid"], original["infos"]["grid"])
        same(exported["terminations"], original["terminations"])
    assert [about["seed"] for about in again.storage.get_episode_metadata(range(3))] == [0, 1, 2]


def test_the_door_dataset_comes_back_with_its_environment_and_credits(tmp_path, path):
    source = dataset("minari-door-human") / "D4RL/door/human-v2"
    import_dataset(source, path)
    export_dataset(path, tmp_path / "door-v0", "minari")
    theirs, ours = (minari.MinariDataset(at / "data") for at in (source, tmp_path / "door-v0"))
    assert (ours.env_spec, ours.action_space) == (theirs.env_spec, theirs.action_space)
    assert ours.storage.metadata["author"] == theirs.storage.metadata["author"]
    same(ours[24].observations, theirs[24].observations)
    options = [next(iter(d.storage.get_episode_metadata([3])))["options"] for d in (ours, theirs)]
    np.testing.assert_equal(*options)


def test_a_store_without_next_obs_needs_it_derived(tmp_path, path):
    with dr.open(path) as buffer:
        for start, ending in ((0, "terminated"), (10, "truncated")):
            buffer.add_episode(
                {k: v for k, v in episode(start, 3, ending).items() if k != "next_obs"}
            )
    with pytest.raises(dr.UsageError, match="--derive-next-obs"):
        export_dataset(path, tmp_path / "a-v0", "minari")
    report = export_dataset(path, tmp_path / "a-v0", "minari", derive_next_obs=True)
    assert (report.steps, report.dropped_steps, report.repeated_observations) == (5, 1, 1)
    theirs = minari.MinariDataset(tmp_path / "a-v0/data")
    assert [e.observations[:, 0].tolist() for e in theirs] == [[0, 1, 2, 2], [10, 11, 12]]
    assert theirs[1].truncations.tolist() == [False, True]
    assert theirs.observation_space.contains(theirs[0].observations[0])
    assert theirs.storage.metadata["derived_next_obs"]["dropped_steps"] == 1


@pytest.mark.parametrize("has_next_obs", [True, False])
def test_observations_are_never_paired_across_deleted_steps(tmp_path, path, has_next_obs):
    steps = {k: v for k, v in episode(0, 7).items() if has_next_obs or k != "next_obs"}
    with dr.open(path) as buffer:
        buffer.delete(buffer.extend(steps)[3:4])
    export_dataset(path, tmp_path / "a-v0", "minari", derive_next_obs=not has_next_obs)
    seen = [e.observations[:, 0].tolist() for e in minari.MinariDataset(tmp_path / "a-v0/data")]
    assert seen == ([[0, 1, 2, 3], [4, 5, 6, 7]] if has_next_obs else [[0, 1, 2], [4, 5, 6, 6]])
