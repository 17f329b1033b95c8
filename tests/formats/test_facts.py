"""Rates, element names, tasks and times keep their meaning through joins, edits and exports."""

import json
import re

import numpy as np
import pyarrow.parquet as pq
import pytest

import diskreplay as dr
from diskreplay.formats import export_dataset, import_dataset
from tests.formats.support import episodes_of
from tests.support import dataset, need

ANGLES = {"elbow": 1.0, "gripper": 2.0, "wrist": 3.0}


def rig(path, names=("elbow", "gripper"), **metadata):
    """Two episodes of four steps, in which a joint's value tells its name."""
    joints = np.tile(np.float32([ANGLES[name] for name in names]), (4, 1))
    features = {key: {"names": [list(names)]} for key in ("observation.state", "action")}
    with dr.open(path) as buffer:
        buffer.update_metadata({"fps": 30, "dataset": {"features": features}} | metadata)
        for _ in range(2):
            steps = {"obs": {"state": joints}, "action": joints, "task": ["wave"] * 4}
            buffer.add_episode(steps | {"timestamp": 1.7e9 + np.arange(4) / 30})
    return path


def exported(store, dest, **options):
    """The info and the rows of a LeRobot export, with each row's task as text."""
    export_dataset(store, dest, "lerobot", **options)
    rows = pq.read_table(dest / "data/chunk-000/file-000.parquet").to_pydict()
    tasks = pq.read_table(dest / "meta/tasks.parquet")["task"].to_pylist()
    rows["task"] = [tasks[number] for number in rows["task_index"]]
    return json.loads((dest / "meta/info.json").read_text()), rows


def lerobot_dataset(source, **options):
    need("torch")
    from diskreplay.integrations.lerobot import LeRobotDataset

    return LeRobotDataset(source, **options)


@pytest.mark.parametrize("other", [("gripper", "elbow"), ("gripper", "wrist")])
def test_elements_in_another_order_are_refused_with_the_command_that_mends_them(
    run, tmp_path, other
):
    a, b = rig(tmp_path / "a"), rig(tmp_path / "b", other)
    export_dataset(b, tmp_path / "b.out", "lerobot")
    with dr.open(a, "r") as one, dr.open(b, "r") as two:
        for join in (
            lambda: dr.open_many([a, b]),
            lambda: dr.mix([one, two.view(last=4)]),
            lambda: import_dataset(tmp_path / "b.out", a),
            lambda: import_dataset(tmp_path / "b.out", a, dry_run=True),
        ):
            with pytest.raises(dr.SchemaError, match=r"rewrite .* --reorder obs/state="):
                join()
        assert len(dr.mix([one, two], fields="task").sample(2)["task"]) == 2
        one.refresh()
        assert len(one) == 8
    assert run("merge", a, b, tmp_path / "tasks", "--fields", "task").status == 0
    order = re.search(r"obs/state=(\S+)`", run("merge", a, b, tmp_path / "all").err)[1]
    orders = "--reorder", f"obs/state={order}", "--reorder", f"action={order}"
    assert run("rewrite", b, tmp_path / "mended", *orders).status == 0
    assert run("merge", a, tmp_path / "mended", tmp_path / "all").status == 0
    info, rows = exported(tmp_path / "all", tmp_path / "out")
    assert rows["action"][-1] == rows["observation.state"][-1] == [ANGLES[other[1]], 2]
    names = info["features"]["action"]["names"]
    assert names == ([["elbow", "gripper"]] if "elbow" in other else None)


def test_an_order_is_remembered_by_episodes_whose_stores_named_other_elements(run, tmp_path):
    a, b = rig(tmp_path / "a"), rig(tmp_path / "b", ("elbow", "wrist"))
    assert run("merge", a, b, tmp_path / "ab").status == 0
    c = rig(tmp_path / "c", ("wrist", "elbow"))
    assert run("merge", tmp_path / "ab", c, tmp_path / "abc").refused("--reorder")
    with dr.open(tmp_path / "ab", "r") as both:
        info, _ = exported(both.view(episodes=[3]), tmp_path / "out")
    assert info["features"]["action"]["names"] == [["elbow", "wrist"]]


@pytest.mark.parametrize("order", ["action=elbow", "action=elbow,elbow", "task=a", "arm=a"])
def test_a_bad_order_is_refused(run, tmp_path, order):
    outcome = run("rewrite", rig(tmp_path / "a"), tmp_path / "b", "--reorder", order)
    assert outcome.refused(repr(order.split("=")[0])) and not (tmp_path / "b").exists()


def test_names_follow_a_field_and_go_with_it(run, tmp_path):
    store = rig(tmp_path / "a")
    with dr.open(store) as buffer:
        buffer.rename_field("obs/state", "obs/joints")
        buffer.drop_field("action")
        buffer.add_field("action", dr.Field((2,), np.float32))
    features = exported(store, tmp_path / "out")[0]["features"]
    assert features["observation.joints"]["names"] == [["elbow", "gripper"]]
    assert features["action"]["names"] is None
    import_dataset(tmp_path / "out", tmp_path / "b", map={"obs/joints": "obs/arm"})
    features = exported(tmp_path / "b", tmp_path / "again")[0]["features"]
    assert features["observation.arm"]["names"] == [["elbow", "gripper"]]
    import_dataset(tmp_path / "out", tmp_path / "c", exclude="obs/joints")
    assert run("rewrite", store, tmp_path / "d", "--fields", "action").status == 0
    for without in "cd":
        with dr.open(tmp_path / without, "r") as buffer:
            assert "elbow" not in json.dumps(buffer.metadata)


def test_rates_that_differ_go_to_the_episodes_and_must_be_chosen_between(run, tmp_path):
    a = rig(tmp_path / "a", calibration=[1], lab="ours")
    b = rig(tmp_path / "b", fps=10, calibration=[2], lab="ours")
    assert run("merge", a, b, tmp_path / "ab").status == 0
    assert run("merge", tmp_path / "ab", a, tmp_path / "aba").status == 0
    with dr.open(tmp_path / "aba", "r") as merged, dr.open_many([a, b]) as many:
        for source in (merged, many):
            assert source.metadata.keys() == {"dataset", "lab"}
            own = [each.metadata for each in source.episodes][1:3]
            assert own == [{"fps": 30, "calibration": [1]}, {"fps": 10, "calibration": [2]}]
            with pytest.raises(dr.UsageError, match=r"differ in fps \(10, 30\).*fps=30"):
                lerobot_dataset(source)
            slow = lerobot_dataset(source.view(where="fps=10"), delta_timestamps={"index": [0.1]})
            assert slow[0]["index"].tolist() == [1]
    assert run("export", tmp_path / "ab", tmp_path / "o", "--format", "lerobot").refused("--fps")


def test_a_dataset_does_not_dispute_its_own_facts(path):
    for _ in range(2):
        import_dataset(dataset("lerobot-v2-gr00t"), path, exclude="obs/images")
    with dr.open(path, "r") as buffer:
        source = json.loads((dataset("lerobot-v2-gr00t") / "meta/modality.json").read_text())
        assert buffer.metadata["dataset"]["modality"]["file"] == source
        assert not any("dataset" in each for each in buffer.episodes.table()["metadata"])


def test_conditions_follow_a_stores_correction_of_its_episodes(path):
    with dr.open(path) as buf:
        for _ in range(3):
            buf.add_episode({"x": np.arange(2)}, metadata={"fps": 30})
        fast, slow = buf.view(where="fps=30"), buf.view(where="fps=15")
        assert (len(fast), len(slow)) == (6, 0)
        buf.update_metadata({"fps": 15})
        assert (len(fast), len(slow)) == (0, 6)
        assert buf.episodes.find("fps=15").tolist() == [0, 1, 2]
        buf.update_episodes([1], {"fps": 30})
        assert (fast.episodes.ids().tolist(), slow.episodes.ids().tolist()) == ([1], [0, 2])


def test_a_stores_rate_corrects_what_all_its_episodes_say(run, tmp_path):
    wrong, right = rig(tmp_path / "a"), rig(tmp_path / "b", fps=15)
    with dr.open(wrong) as buffer:
        buffer.update_episodes([0, 1], {"fps": 30})
        buffer.update_metadata({"fps": 15})
    assert run("merge", wrong, right, tmp_path / "ab").status == 0
    for store in (wrong, tmp_path / "ab"):
        assert exported(store, store.with_suffix(".out"))[0]["fps"] == 15


@pytest.mark.parametrize("form", ["lerobot", "parquet"])
def test_chosen_episodes_keep_their_own_rate_through_an_export(run, tmp_path, form):
    store, out = rig(tmp_path / "a"), tmp_path / f"out.{form}"
    assert run("tag", store, "fps=10", "--episodes", "1").status == 0
    assert run("export", store, out, "--format", form, "--where", "fps=10").status == 0
    import_dataset(out, tmp_path / "back")
    assert exported(tmp_path / "back", tmp_path / "again")[0]["fps"] == 10


@pytest.mark.parametrize("edit", ["rewrite", "delete", "tag"])
def test_an_episodes_own_rate_holds_when_no_other_is_left(run, tmp_path, edit):
    store = rig(tmp_path / "a")
    assert run("tag", store, "fps=10", "--episodes", "1").status == 0
    arguments = {"rewrite": [tmp_path / "b", "--where", "fps=10"], "tag": ["fps=10"]}
    rest = arguments.get(edit, ["--yes"]) + ["--episodes", "0"] * (edit != "rewrite")
    assert run(edit, store, *rest).status == 0
    result = tmp_path / "b" if edit == "rewrite" else store
    assert exported(result, tmp_path / "out")[0]["fps"] == 10


@pytest.mark.parametrize("texts", [["lift", ""], None])
def test_a_merge_changes_no_steps_task(run, tmp_path, texts):
    for name, key in (("fold", "task"), ("pour", "instruction")):
        with dr.open(tmp_path / name) as buffer:
            buffer.update_metadata({key: name, "fps": 5})
            buffer.add_episode({"action": [0.0, 1.0]} | ({"instruction": texts} if texts else {}))
    assert run("merge", tmp_path / "fold", tmp_path / "pour", tmp_path / "both").status == 0
    expected = ["lift", "fold", "lift", "pour"] if texts else ["fold", "fold", "pour", "pour"]
    assert exported(tmp_path / "both", tmp_path / "out")[1]["task"] == expected


def test_a_tag_corrects_the_task_everywhere(run, tmp_path):
    store, tasks = rig(tmp_path / "a"), ["wave"] * 4 + ["point at it"] * 4
    assert run("tag", store, "task=point at it", "--episodes", "1").status == 0
    assert exported(store, tmp_path / "out")[1]["task"] == tasks
    export_dataset(store, tmp_path / "out.parquet", "parquet")
    assert pq.read_table(tmp_path / "out.parquet")["task"].to_pylist() == tasks
    assert [item["task"] for item in lerobot_dataset(store)] == tasks


def test_times_count_from_each_episodes_start(tmp_path):
    with dr.open(store := rig(tmp_path / "a")) as buffer:
        buffer.trim(0, 2)
    times = pytest.approx(np.array([0, 1, 0, 1, 2, 3]) / 30, abs=1e-6)
    assert exported(store, tmp_path / "out")[1]["timestamp"] == times
    assert [item["timestamp"].item() for item in lerobot_dataset(store)] == times


@pytest.mark.parametrize("shape", [(3, 16, 18), (1, 16, 18), (16, 18, 1), (16, 18)])
def test_every_layout_of_a_camera_is_an_image_at_any_rate(path, tmp_path, shape):
    frames = np.random.default_rng(0).integers(0, 256, (3, *shape), np.uint8)
    with dr.open(path) as buffer:
        buffer.add_episode({"obs": {"eye": frames}, "action": [0.0] * 3}, metadata={"fps": 29.97})
    items = lerobot_dataset(path, delta_timestamps={"observation.eye": [0, 1 / 29.97]})
    expected = np.broadcast_to(frames.reshape(3, -1, 16, 18), (3, 3, 16, 18)) / np.float32(255)
    assert np.array_equal(items[1]["observation.eye"], expected[1:])
    assert items.meta.stats["observation.eye"]["max"].shape == (3, 1, 1)
    info, _ = exported(path, tmp_path / "out")
    assert (info["fps"], info["features"]["observation.eye"]["shape"]) == (29.97, [16, 18, 3])
    import_dataset(tmp_path / "out", tmp_path / "back")
    assert np.array_equal(episodes_of(tmp_path / "back")[0]["obs"]["eye"], frames)


@pytest.mark.parametrize("codec", ["auto", "h264"])
def test_rewrite_derives_next_obs(run, path, tmp_path, codec):
    frames = np.arange(15, dtype=np.uint8).repeat(32 * 32 * 3).reshape(15, 32, 32, 3) * 10
    with dr.open(path, compression={"obs/eye": codec}) as buffer:
        for start, stop, flag in (
            (0, 3, "terminated"),
            (3, 6, "truncated"),
            (6, 7, ""),
            (7, 15, ""),
        ):
            rows = np.arange(start, stop)
            flags = {n: (rows == stop - 1) & (n == flag) for n in ("terminated", "truncated")}
            buffer.add_episode({"obs": {"row": rows, "eye": frames[rows]}, **flags})
        buffer.delete([10])
        stored = dict(
            zip(buffer.ids().tolist(), buffer.get(buffer.ids())["obs"]["eye"], strict=True)
        )
    assert run("rewrite", path, tmp_path / "b", "--derive-next-obs").status == 0
    episodes = episodes_of(tmp_path / "b")
    assert [e["obs"]["row"].tolist() for e in episodes] == [[0, 1, 2], [3, 4], [7, 8, 11, 12, 13]]
    after = [e["next_obs"]["row"].tolist() for e in episodes]
    assert after == [[1, 2, 2], [4, 5], [8, 9, 12, 13, 14]]
    assert [e.ended for e in episodes] == ["terminated", "truncated", "cut"]
    for each, rows in zip(episodes, after, strict=True):
        assert np.array_equal(each["next_obs"]["eye"], [stored[row] for row in rows])
    assert run("rewrite", tmp_path / "b", tmp_path / "c", "--derive-next-obs").refused("already")


def test_labels_reach_exports_and_lerobots_subtask_records(run, tmp_path):
    with dr.open(store := rig(tmp_path / "a")) as buffer:
        buffer.add_field("subtask", dr.Field((), str, mutable=True), fill="")
        buffer.update([0, 1, 2], subtask=["reach", "grasp", "grasp"])
        labels = ["reach", "grasp", "grasp"] + [""] * 5
        info, rows = exported(buffer, tmp_path / "out")
        assert exported(buffer.view(steps="subtask=grasp"), tmp_path / "some")[1]["index"] == [0, 1]
    assert (
        rows["subtask"] == labels and info["features"]["language_persistent"]["dtype"] == "language"
    )
    records = [(r["style"], r["content"], r["timestamp"]) for r in rows["language_persistent"][3]]
    times = np.float32(rows["timestamp"])[[0, 1, 3]].tolist()
    assert records == list(zip(["subtask"] * 3, ["reach", "grasp", ""], times, strict=True))
    assert rows["language_persistent"][4] == []
    for format in ("lerobot", "parquet", "hdf5", "npz"):
        export_dataset(store, tmp_path / f"all.{format}", format)
        import_dataset(tmp_path / f"all.{format}", tmp_path / format)
        assert [text for e in episodes_of(tmp_path / format) for text in e["subtask"]] == labels
    assert run("merge", store, store.with_name("npz"), tmp_path / "both").status == 0
    with dr.open(tmp_path / "both") as merged:
        assert merged.view(steps="subtask=reach").ids().tolist() == [0, 8]
        merged.checkpoint("before")
        merged.update([0], subtask="wait")
    assert "subtask" in run("diff", tmp_path / "both").out
