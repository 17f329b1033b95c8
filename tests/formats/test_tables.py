"""Flat HDF5, npz, Parquet and zarr: where episodes end, and what becomes of final observations."""

import shutil

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import zarr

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
    write_hdf5,
    write_npz,
)


def write_parquet(path, columns):
    lists = {
        name: pa.array(list(values) if values.ndim < 3 else values.tolist())
        for name, values in columns.items()
    }
    pq.write_table(pa.table(lists), path, row_group_size=3)
    return path


@pytest.fixture(params=["hdf5", "npz", "parquet"])
def write(request, tmp_path):
    writer = {"hdf5": write_hdf5, "npz": write_npz, "parquet": write_parquet}[request.param]
    return lambda columns: writer(tmp_path / f"source.{request.param}", columns)


def test_every_step_is_kept_and_time_outs_stay_apart_from_terminals(write, path):
    columns = flat_columns() | {"infos/qpos": np.arange(10.0)}
    report, episodes = imported(write(columns), path)
    assert sizes(episodes) == [4, 3, 3]
    assert endings(episodes) == ["terminated", "truncated", "truncated"]
    same(joined(episodes, "obs"), columns["observations"])
    same(joined(episodes, "action"), columns["actions"])
    same(joined(episodes, "info/qpos"), columns["infos/qpos"])
    assert "next_obs" not in episodes[0] and mentions(report, "--derive-next-obs")


def test_deriving_next_obs_drops_truncated_last_steps_and_repeats_terminal_ones(write, path):
    source = write(flat_columns(timeouts=(6, 7, 9)))
    report, episodes = imported(source, path, derive_next_obs=True)
    assert (report.dropped_steps, report.repeated_observations) == (3, 1)
    assert joined(episodes, "obs")[:, 0].tolist() == [0, 1, 2, 3, 4, 5, 8]
    assert joined(episodes, "next_obs")[:, 0].tolist() == [1, 2, 3, 3, 5, 6, 9]
    assert endings(episodes) == ["terminated", "truncated", "truncated"]
    marks = [episode.metadata["derived_next_obs"] for episode in episodes]
    assert marks == ["repeated_observation", "dropped_last_step", "dropped_last_step"]
    totals = {"dropped_steps": 3, "repeated_observations": 1}
    assert episodes[-1].metadata["derived_totals"] == totals


def test_given_next_observations_are_exact_and_show_unmarked_resets(write, path):
    columns = flat_columns(timeouts=())
    columns["next_observations"] = columns["observations"] + np.float32([1, -1])
    columns["next_observations"][[3, 6]] = 99
    report, episodes = imported(write(columns), path)
    assert (sizes(episodes), endings(episodes)) == ([4, 3, 3], ["terminated", "cut", "cut"])
    same(joined(episodes, "next_obs"), columns["next_observations"])
    assert mentions(report, "cuts made", ": 1")


def test_rewards_and_flags_may_be_columns_of_one(write, path):
    columns = flat_columns()
    columns |= {key: columns[key][:, None].astype(np.float32) for key in ("rewards", "terminals")}
    _, episodes = imported(write(columns), path)
    same(joined(episodes, "reward"), columns["rewards"][:, 0])
    assert sizes(episodes) == [4, 3, 3]


def test_a_done_that_is_a_time_out_is_not_a_termination(write, path):
    columns = flat_columns(terminals=(3, 6, 9))
    columns["dones"] = columns.pop("terminals")
    assert endings(imported(write(columns), path)[1]) == ["terminated", "truncated", "truncated"]


def test_a_time_limit_counts_from_each_episodes_start(write, path):
    columns = flat_columns(12, terminals=(1, 5))
    del columns["timeouts"]
    _, episodes = imported(write(columns), path, episode_length=4)
    assert sizes(episodes) == [2, 4, 4, 2]
    assert endings(episodes) == ["terminated", "terminated", "truncated", "cut"]


def stacked_columns(final=0, **more):
    """Three episodes of 4 steps, one a row. The action counts the steps."""
    seen = 10 * np.arange(3)[:, None] + np.arange(4 + final)
    columns = {"obs": np.stack([seen, -seen], axis=2), "action": np.arange(12).reshape(3, 4)}
    return columns | {"seed": np.array([7, 8, 9]), **more}


@pytest.mark.parametrize("final", [0, 1])
def test_an_episode_a_row_is_noted_and_the_option_reads_it(write, tmp_path, path, final):
    source = write(columns := stacked_columns(final))
    report = import_dataset(source, path, dry_run=True)
    assert report.steps == 3 and mentions(report, "whole episode, pass --episode-length 4")
    report, episodes = imported(source, path, episode_length=4)
    assert endings(episodes) == ["truncated"] * 3 and not mentions(report, "--episode-length")
    assert [episode.metadata["seed"] for episode in episodes] == [7, 8, 9]
    for episode, seen, actions in zip(episodes, columns["obs"], columns["action"], strict=True):
        same(episode["obs"], seen[:4])
        same(episode["action"], actions)
        if final:
            same(episode["next_obs"], seen[1:])


def test_flags_in_an_episode_a_row_must_be_at_its_end(write, path):
    padded = write(stacked_columns(terminals=flag(12, 5).reshape(3, 4)))
    with pytest.raises(dr.UsageError, match="may be padding"):
        import_dataset(padded, path, episode_length=4)
    source = write(stacked_columns(terminals=flag(12, 7).reshape(3, 4)))
    with pytest.raises(dr.UsageError, match=r"'terminals' has 4 values.*--episode-length 4"):
        import_dataset(source, path)
    _, episodes = imported(source, path, episode_length=4)
    assert endings(episodes) == ["truncated", "terminated", "truncated"]


def test_vectors_of_one_size_are_not_taken_for_episodes(write, path):
    source = write({"obs": np.ones((6, 3)), "action": np.ones((6, 3))})
    report, episodes = imported(source, path, episode_length=3)
    assert sizes(episodes) == [3, 3] and not mentions(report, "whole episode")


def test_hdf5_that_marks_no_ending_asks_for_the_time_limit(tmp_path, path):
    columns = flat_columns(terminals=())
    del columns["timeouts"]
    with pytest.raises(dr.UsageError, match="--episode-length"):
        import_dataset(write_hdf5(tmp_path / "old.hdf5", columns), path)


def test_terminals_that_mark_a_goal_need_a_decision(write, path):
    source = write(flat_columns(terminals=(1, 2, 3, 4), timeouts=(6, 9)))
    with pytest.raises(dr.UsageError, match="--ends-at timeouts"):
        import_dataset(source, path)
    _, episodes = imported(source, path, ends_at="timeouts")
    assert (sizes(episodes), endings(episodes)) == ([7, 3], ["truncated", "truncated"])
    same(joined(episodes, "source_terminals"), flag(10, 1, 2, 3, 4))


@pytest.mark.parametrize(
    "marker",
    [
        {"episode_id": np.repeat([7, 3], 5)},
        {"episode_starts": flag(10, 0, 5)},
        {"is_last": flag(10, 4, 9)},
    ],
)
def test_a_column_made_for_it_marks_the_episodes(write, path, marker):
    _, episodes = imported(write({"obs": np.arange(10), **marker}), path)
    assert [episode["obs"].tolist() for episode in episodes] == [[0, 1, 2, 3, 4], [5, 6, 7, 8, 9]]


def test_interleaved_episodes_are_refused(write, path):
    with pytest.raises(dr.UsageError, match="not together"):
        import_dataset(write({"obs": np.arange(4), "episode_id": np.array([0, 1, 0, 1])}), path)


def test_a_column_of_the_wrong_length_is_named(tmp_path, path):
    source = write_hdf5(tmp_path / "a.h5", flat_columns() | {"rewards": np.zeros(9)})
    with pytest.raises(dr.UsageError, match=r"'rewards' has 9 rows where 10.*--exclude rewards"):
        import_dataset(source, path)
    assert import_dataset(source, path, exclude="rewards").steps == 10


def test_scalars_and_small_extras_become_metadata(tmp_path, path):
    extras = {"metadata/algorithm": "SAC", "metadata/bias": np.arange(10), "version": 2}
    _, episodes = imported(write_hdf5(tmp_path / "a.h5", flat_columns() | extras), path)
    assert dr.open(path, "r").metadata["dataset"] == extras | {"metadata/bias": list(range(10))}
    assert "dataset" not in episodes[0].metadata


def test_the_facts_that_datasets_dispute_go_to_their_episodes(tmp_path, path):
    for version in (1, 2, 1):
        source = write_hdf5(tmp_path / f"{version}.h5", flat_columns() | {"version": version})
        import_dataset(source, path)
    with dr.open(path, "r") as buffer:
        assert buffer.metadata == {}
        versions = [each.metadata["dataset"]["version"] for each in buffer.episodes]
    assert versions == [1, 1, 1, 2, 2, 2, 1, 1, 1]


def test_a_folder_of_npz_episodes_is_read_in_order_with_final_observations(tmp_path, path):
    (folder := tmp_path / "episodes").mkdir()
    for number in (10, 2):
        obs = np.asfortranarray(np.arange(8).reshape(4, 2) + number)
        np.savez(folder / f"episode_{number}.npz", obs=obs, action=np.arange(3), say=["é", "", "b"])
    _, episodes = imported(folder, path)
    assert [episode["obs"][0, 0] for episode in episodes] == [2, 10]
    same(episodes[1]["next_obs"], np.arange(12, 18).reshape(3, 2))
    assert list(episodes[0]["say"]) == ["é", "", "b"]


def test_parquet_episodes_run_on_across_files(tmp_path, path):
    (folder := tmp_path / "parts").mkdir()
    columns = flat_columns()
    for number, rows in enumerate([slice(0, 5), slice(5, 10)]):
        write_parquet(folder / f"{number}.parquet", {k: v[rows] for k, v in columns.items()})
    _, episodes = imported(folder, path)
    assert sizes(episodes) == [4, 3, 3]
    same(joined(episodes, "obs"), columns["observations"])


def write_zarr(path, version=2, ends=(4, 10)):
    root = zarr.open_group(path, mode="w", zarr_format=version)
    images = np.arange(1, 1 + 10 * 4 * 4, dtype=np.uint8).reshape(10, 4, 4)
    root.create_array("data/camera0_rgb", data=images, chunks=(2, 2, 4))
    root.create_array("data/action", data=np.arange(1, 11.0), chunks=(3,))
    root.create_array("meta/episode_ends", data=np.array(ends))
    return images


@pytest.mark.parametrize("version", [2, 3])
@pytest.mark.parametrize("zipped", [None, "alone", "in its folder"])
def test_zarr_reads_the_same_from_a_folder_and_a_zip(tmp_path, path, version, zipped):
    images = write_zarr(source := tmp_path / "a.zarr", version)
    if zipped:
        inside = (source, ".") if zipped == "alone" else (tmp_path, "a.zarr")
        source = shutil.make_archive(str(source), "zip", *inside)
    _, episodes = imported(source, path)
    assert (sizes(episodes), endings(episodes)) == ([4, 6], ["cut", "cut"])
    same(joined(episodes, "obs/camera0_rgb"), images)


def test_a_chunk_that_holds_part_of_a_frame_is_missed(tmp_path, path):
    images = write_zarr(source := tmp_path / "a.zarr")
    (source / "data/camera0_rgb/1.1.0").unlink()
    with pytest.raises(dr.UsageError, match="1 of 2 episodes, the first at row 2"):
        import_dataset(source, path)
    _, episodes = imported(source, path, complete_only=True)
    same(joined(episodes, "obs/camera0_rgb"), images[4:])


@pytest.mark.parametrize("ends", [(6, 4), (4, 11), (-1, 10), (4.0, 10.0)])
def test_impossible_episode_ends_are_refused(tmp_path, path, ends):
    write_zarr(source := tmp_path / "a.zarr", ends=ends)
    with pytest.raises(dr.UsageError, match="episode_ends must"):
        import_dataset(source, path)
