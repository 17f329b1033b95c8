"""Public datasets, compared value by value with what their formats' own libraries read."""

import base64
import io
import json
import pickletools
import struct
from functools import partial

import av
import h5py
import lz4.frame
import numpy as np
import pyarrow.parquet as pq
import pytest
import zarr
from PIL import Image

import diskreplay as dr
from diskreplay.formats import import_dataset
from tests.formats.support import endings, imported, joined, mentions, same, sizes
from tests.support import dataset, need


def test_minari_door_matches_what_minari_reads(path):
    root = dataset("minari-door-human")
    theirs = need("minari").MinariDataset(root / "D4RL/door/human-v2/data")
    report, episodes = imported(root, path)
    assert (report.format, report.episodes, report.steps) == ("minari", 25, 6729)
    seeds = [about["seed"] for about in theirs.storage.get_episode_metadata(range(25))]
    for ours, source, seed in zip(episodes, theirs.iterate_episodes(), seeds, strict=True):
        same(ours["obs"], source.observations[:-1])
        same(ours["next_obs"], source.observations[1:])
        same(ours["action"], source.actions)
        same(ours["reward"], source.rewards.astype(np.float32))
        same(ours["terminated"], source.terminations)
        same(ours["truncated"], source.truncations)
        same(ours["info/success"], source.infos["success"][1:])
        assert (ours.metadata["seed"], ours.metadata["env_id"]) == (seed, "AdroitHandDoor-v1")
        space = need("minari.serialization").deserialize_space(ours.metadata["action_space"])
        assert space == theirs.action_space
    assert mentions(report, "reward", "rounded")


def test_doubled_terminals_do_not_double_the_episodes(path):
    source = dataset("flat-hdf5-cartpole") / "cartpole_v1.1.0.h5"
    report, episodes = imported(source, path)
    assert (report.episodes, report.steps) == (1582, 99_866)
    with h5py.File(source) as file:
        last, terminals = file["episode_terminals"][:] > 0, file["terminals"][:] > 0
        for ours, theirs in {
            "obs": "observations",
            "action": "actions",
            "reward": "rewards",
        }.items():
            same(joined(episodes, ours), file[theirs][:])
    same(np.cumsum(sizes(episodes)), np.flatnonzero(last) + 1)
    same(joined(episodes, "terminated"), last & terminals)
    same(joined(episodes, "truncated"), last & ~terminals)
    same(joined(episodes, "source_terminals"), terminals)
    assert "next_obs" not in episodes[0] and mentions(report, "cleared: 1,448")


def example_class():
    """`tf.train.Example`, built for Google's own protobuf library."""
    file = need("google.protobuf.descriptor_pb2").FileDescriptorProto(name="example.proto")
    messages = {
        "Bytes": [("value", 1, 12, 3)],
        "Floats": [("value", 1, 2, 3)],
        "Ints": [("value", 1, 3, 3)],
        "Feature": [("bytes", 1, "Bytes", 1), ("floats", 2, "Floats", 1), ("ints", 3, "Ints", 1)],
        "Entry": [("key", 1, 9, 1), ("value", 2, "Feature", 1)],
        "Features": [("feature", 1, "Entry", 3)],
        "Example": [("features", 1, "Features", 1)],
    }
    for message, fields in messages.items():
        described = file.message_type.add(name=message)
        for name, number, kind, label in fields:
            typed = {"type": kind} if isinstance(kind, int) else {"type": 11, "type_name": kind}
            described.field.add(name=name, number=number, label=label, **typed)
    return need("google.protobuf.message_factory").GetMessages([file])["Example"]


def test_bridge_matches_what_protobuf_reads(path):
    root, example = dataset("rlds-bridge"), example_class()
    report, episodes = imported(root, path)
    assert sizes(episodes) == [10] * 25 and mentions(report, "'val'", "0 of its 1")
    file = io.BytesIO(next(root.rglob("*.tfrecord-*")).read_bytes())
    for ours in episodes:
        size, _ = struct.unpack("<QI", file.read(12))
        entries = example.FromString(file.read(size + 4)[:-4]).features.feature
        theirs = {entry.key.removeprefix("steps/"): entry.value for entry in entries}
        for name in ("action", "reward", "discount", "language_embedding", "observation/state"):
            values = ours[name.replace("observation", "obs")].ravel()
            same(values, np.array(theirs[name].floats.value, np.float32))
        for camera in range(4):
            encoded = theirs[f"observation/image_{camera}"].bytes.value
            same(
                ours[f"obs/image_{camera}"], np.stack([Image.open(io.BytesIO(e)) for e in encoded])
            )
        texts = [text.decode() for text in theirs["language_instruction"].bytes.value]
        assert list(ours["language_instruction"]) == texts
        assert ours["terminated"].tolist() == list(theirs["is_terminal"].ints.value)
        assert (
            ours.metadata["file_path"]
            == theirs["episode_metadata/file_path"].bytes.value[0].decode()
        )
    assert not file.read()


def rllib_rows(source):
    files = sorted(source.iterdir()) if source.is_dir() else [source]
    if files[0].suffix == ".parquet":
        return [row for file in files for row in pq.read_table(file).to_pylist()]
    rows = []
    for line in map(json.loads, files[0].read_text().splitlines()):
        if line.pop("type", None) is None:
            rows.append(line)
            continue
        for key in ("obs", "new_obs"):
            if isinstance(line[key], str):  # One row of three float32, found without unpickling.
                opcodes = pickletools.genops(lz4.frame.decompress(base64.b64decode(line[key])))
                (raw,) = (value for _, value, _ in opcodes if isinstance(value, bytes | bytearray))
                line[key] = np.frombuffer(raw, "<f4").reshape(1, 3)
        rows += [dict(zip(line, row, strict=True)) for row in zip(*line.values(), strict=True)]
    return rows


@pytest.mark.parametrize(
    ("name", "steps", "ended"),
    [
        ("cartpole/small.json", 102, ["terminated"] * 3),
        ("cartpole/cartpole-v1.jsonl", 102, ["terminated"] * 3),
        ("cartpole/cartpole-v1_large", 42, ["cut"]),
        ("pendulum/small.json", 40, ["cut"]),
        ("pendulum/pendulum-v1_large", 60, ["cut"]),
    ],
)
def test_rllib_matches_its_rows(path, name, steps, ended):
    source = dataset("rllib-offline") / name
    (report, episodes), rows = imported(source, path), rllib_rows(source)
    assert (report.format, report.steps, endings(episodes)) == ("rllib", steps, ended)
    names = {"new_obs": "next_obs", "actions": "action", "rewards": "reward", "dones": "terminated"}
    for key in rows[0].keys() - {"eps_id", "agent_index", "infos"}:
        expected = np.array([row[key] for row in rows], np.float32 if key == "rewards" else None)
        np.testing.assert_array_equal(joined(episodes, names.get(key, key)), expected)
    labels = [e.metadata["eps_id"] for e in episodes for _ in range(e.size)]
    assert labels == [row["eps_id"] for row in rows]


def test_a_folder_of_several_datasets_is_refused_with_a_list(path):
    with pytest.raises(dr.UsageError, match=r"several datasets.*pendulum/small\.json"):
        import_dataset(dataset("rllib-offline"), path)


def test_pusht_with_lost_chunks_is_refused_naming_two_ways_on(path):
    with pytest.raises(dr.UsageError, match=r"'img' lacks chunks.*--exclude img.*--complete-only"):
        import_dataset(dataset("diffusion-policy-pusht"), path)
    assert not list(path.parent.iterdir())


@pytest.mark.parametrize(
    ("options", "count", "keys"),
    [({"exclude": "img"}, 206, []), ({"complete_only": True}, 2, ["img"])],
)
def test_pusht_matches_what_zarr_reads(path, options, count, keys):
    root = dataset("diffusion-policy-pusht")
    _, episodes = imported(root, path, **options)
    theirs = zarr.open_group(root / "pusht_cchi_v7_replay.zarr", mode="r")
    ends = theirs["meta/episode_ends"][:count]
    same(np.cumsum(sizes(episodes)), ends)
    same(joined(episodes, "action"), theirs["data/action"][: ends[-1]])
    assert set(episodes[0]["obs"]) == {"state", "n_contacts", *keys}
    for key in episodes[0]["obs"]:
        same(joined(episodes, f"obs/{key}"), theirs[f"data/{key}"][: ends[-1]])


def test_lerobot_v3_with_a_wrong_count_and_no_video(path):
    root = dataset("lerobot-v3-apple")
    report, episodes = imported(root, path)
    theirs = pq.read_table(root / "data/chunk-000/file-000.parquet").to_pydict()
    assert sizes(episodes) == [299, 300, 300]
    for ours, key in {
        "obs/state": "observation.state",
        "action": "action",
        "timestamp": "timestamp",
    }.items():
        same(joined(episodes, ours), np.array(theirs[key], np.float32))
    assert set(joined(episodes, "task")) == {"place the apple in the plate"}
    assert episodes[2].metadata["fps"] == 30
    assert mentions(report, "14983", "899") and mentions(report, "observation.image", "no video")


@pytest.mark.slow
def test_lerobot_v2_with_wrong_templates_matches_its_tables_and_video(path):
    root = dataset("lerobot-v2-gr00t")
    report = import_dataset(root, path)
    assert (report.episodes, report.steps) == (5, 2096) and mentions(report, "egoview", "no video")
    names = {"obs/state": "observation.state", "action": "action", "terminated": "next.done"}
    names |= {"timestamp": "timestamp"}
    tasks = [json.loads(line) for line in (root / "meta/tasks.jsonl").read_text().splitlines()]
    texts = {row["task_index"]: row["task"] for row in tasks}
    to_rgb = partial(av.video.reformatter.VideoReformatter().reformat, format="rgb24")
    with dr.open(path, "r") as buffer:
        for number, episode in enumerate(buffer.episodes):
            stem = f"episode_{number:06d}"
            theirs = pq.read_table(root / f"data/chunk-000/{stem}.parquet").to_pydict()
            for ours, key in names.items():
                same(episode[ours], np.array(theirs[key]))
            validity = [texts[number] for number in theirs["annotation.human.validity"]]
            assert episode["annotation/human/validity"].tolist() == validity
            same(episode["reward"], np.array(theirs["next.reward"], np.float32))
            assert set(episode["task"]) == {episode.metadata["tasks"][0]}
            with av.open(
                root / f"videos/chunk-000/observation.images.ego_view/{stem}.mp4"
            ) as video:
                pairs = zip(episode["obs/images/ego_view"], video.decode(video=0), strict=True)
                assert all(np.array_equal(a, to_rgb(b).to_ndarray()) for a, b in pairs)


def layout(name):
    return dataset("layouts") / name


def test_drq_actions_and_rewards_move_to_the_observation_before(path):
    report, episodes = imported(layout("drq"), path)
    assert report.steps == 120 and endings(episodes) == ["truncated"] * 12
    for number, episode in enumerate(episodes):
        theirs = np.load(layout(f"drq/20261225T100736_{number}_10.npz"))
        same(episode["obs"], theirs["observation"][:-1])
        same(episode["next_obs"], theirs["observation"][1:])
        same(episode["action"], theirs["action"][1:])
        same(episode["reward"], theirs["reward"][1:, 0])
        assert episode["reward"].sum() == 55
    assert episodes[0]["action"][0].tolist() == [1, 0]


def test_lerobot_depth_is_in_millimetres(path):
    _, episodes = imported(layout("lerobot-depth"), path)
    depth = joined(episodes, "obs/images/depth")
    assert (depth.dtype, depth[0].min(), depth[0].max()) == (np.uint16, 500, 2548)
    with av.open(str(next(layout("lerobot-depth").rglob("*.mp4")))) as video:
        levels = np.stack(
            [
                np.frombuffer(f.planes[0], "<u2").reshape(64, -1)[:, :64]
                for f in video.decode(video=0)
            ]
        )
    metres = 3.51 * (13.5 / 3.51) ** (levels / 4095) - 3.5
    same(depth[..., 0], np.rint(1000 * metres).astype(np.uint16))
    recorded = 500 + np.arange(64 * 64).reshape(64, 64, 1) // 2
    np.testing.assert_allclose(episodes[0]["obs/images/depth"][3], recorded + 3, atol=1)


def test_maniskill_has_final_observations_and_its_json(path):
    report, episodes = imported(layout("maniskill"), path)
    assert (report.steps, endings(episodes)) == (25, ["terminated"] * 2)
    listed = json.loads(layout("maniskill/trajectory.json").read_text())["episodes"]
    with h5py.File(layout("maniskill/trajectory.h5")) as file:
        for ours, theirs, about in zip(episodes, file.values(), listed, strict=True):
            same(ours["obs/agent/qpos"], theirs["obs/agent/qpos"][:-1])
            same(ours["next_obs/agent/qpos"], theirs["obs/agent/qpos"][1:])
            for name, key in {
                "action": "actions",
                "reward": "rewards",
                "success": "success",
            }.items():
                same(ours[name], theirs[key][:])
            cube = "env_states/actors/cube"
            same(np.vstack([ours[cube], ours.metadata["last_row"][cube]]), theirs[cube][:])
            assert about.items() <= ours.metadata.items()


def test_d3rlpy_numbers_its_episodes_arrays(path):
    report, episodes = imported(layout("d3rlpy.h5"), path)
    assert (report.steps, endings(episodes)) == (75, ["terminated", "truncated", "terminated"])
    with h5py.File(layout("d3rlpy.h5")) as file:
        for number, episode in enumerate(episodes):
            same(episode["obs"], file[f"observations_{number}"][:])
            same(episode["action"], file[f"actions_{number}"][:])
            same(episode["reward"], file[f"rewards_{number}"][:, 0])


def test_imitation_is_split_by_its_indices(path):
    report, episodes = imported(layout("imitation_cartpole.npz"), path)
    assert (report.episodes, report.steps) == (57, 26_964) and mentions(report, "'infos'")
    theirs = np.load(layout("imitation_cartpole.npz"))
    seen = np.split(theirs["obs"], theirs["indices"] + np.arange(1, 57))
    for episode, rows in zip(episodes, seen, strict=True):
        same(episode["obs"], rows[:-1])
        same(episode["next_obs"], rows[1:])
    same(joined(episodes, "action"), theirs["acts"])
    same(joined(episodes, "reward"), theirs["rews"].astype(np.float32))
    assert [episode.ended == "terminated" for episode in episodes] == theirs["terminal"].tolist()


def test_an_interrupted_zarr_keeps_its_whole_episodes(path):
    with pytest.raises(dr.UsageError, match=r"'state' has 37 rows[^-]*--complete-only"):
        import_dataset(source := layout("interrupted.zarr"), path)
    report, episodes = imported(source, path, complete_only=True)
    assert (report.episodes, report.steps) == (2, 32)
    for name, key in {"obs/state": "state", "obs/stage": "stage", "action": "action"}.items():
        same(joined(episodes, name), zarr.open_array(source / "data" / key, mode="r")[:32])


def test_maze2d_is_cut_by_its_time_limit_as_the_warning_advises(path):
    with pytest.warns(UserWarning, match="mark a goal.*--episode-length"):
        import_dataset(source := layout("maze2d-umaze-v1.hdf5"), path, dry_run=True)
    _, episodes = imported(source, path, episode_length=300)
    assert (sizes(episodes), endings(episodes)) == (
        [300] * 33 + [100],
        ["truncated"] * 33 + ["cut"],
    )
    names = {"obs": "observations", "action": "actions", "source_terminals": "terminals"}
    with h5py.File(source) as file:
        for name, key in (names | {"reward": "rewards", "info/goal": "infos/goal"}).items():
            same(joined(episodes, name), file[key][:])
