"""Instructions, language and GR00T's files, through a store and out as either version."""

import json
import shutil

import av
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import diskreplay as dr
from diskreplay.formats import export_dataset, import_dataset
from tests.formats.lerobots import frames_of, meta, read_lines, rows_of, tasks_of, write_v2
from tests.formats.support import imported, joined, mentions
from tests.support import dataset

pytestmark = pytest.mark.filterwarnings("ignore:the video of", "ignore:most episodes")
either_version = pytest.mark.parametrize("format", ["lerobot", "lerobot-v2.1"])
SAID = "annotation.human.said"


@either_version
@pytest.mark.parametrize(
    "name", ["lerobot-v2-gr00t", "lerobot-v21-g1", "lerobot-v3-apple", "layouts/lerobot-depth"]
)
def test_the_tables_of_a_real_dataset_come_back(tmp_path, path, name, format):
    source, out = dataset(name), tmp_path / "out"
    has_video = any(source.glob("videos/chunk-*"))
    notes = import_dataset(source, path, exclude=["obs/images"] * has_video).notes
    notes += export_dataset(path, out, format).notes
    theirs, ours = rows_of(source), rows_of(out)
    if name == "lerobot-v2-gr00t":  # Its episodes start at 0.05 s.
        assert any("timestamps are shifted" in note for note in notes)
        starts = np.array(ours["frame_index"]) == 0
        times = np.array(theirs.pop("timestamp"))
        times -= times[starts][np.cumsum(starts) - 1]
        np.testing.assert_allclose(ours["timestamp"], times, atol=1e-4)
        assert tasks_of(out) == tasks_of(source)
    assert {key: ours[key] for key in theirs} == theirs
    before, after = meta(source, "info"), meta(out, "info")
    assert (after["fps"], after["robot_type"]) == (before["fps"], before["robot_type"])
    for key, feature in before["features"].items():
        if feature["dtype"] != "video":
            expected = {part: feature.get(part) for part in ("dtype", "shape", "names")}
            if key == "next.reward":  # A store's rewards are float32, with a note if that rounds.
                expected["dtype"] = "float32"
            assert after["features"][key] == expected
        elif not has_video:
            assert any(key in note for note in notes)


def shortened(name, root, number, rows):
    """The first rows of one episode of a real dataset."""
    shutil.copytree(dataset(name), root, ignore=shutil.ignore_patterns("*.parquet"))
    (root / "data/chunk-000").chmod(0o755)
    file = f"data/chunk-000/episode_{number:06d}.parquet"
    pq.write_table(pq.read_table(dataset(name) / file)[:rows], root / file)
    return root


@either_version
@pytest.mark.parametrize(("name", "first"), [("lerobot-v2-gr00t", 1), ("lerobot-v21-g1", 0)])
def test_real_video_comes_back_within_the_codecs_loss(tmp_path, path, name, first, format):
    source, out = shortened(name, tmp_path / "in", 2, 5), tmp_path / "out"
    import_dataset(source, path)
    assert mentions(export_dataset(path, out, format, video=True), "lossy")
    originals = frames_of(source.rglob("episode_000002.mp4"))
    theirs = np.int16([next(originals) for _ in range(5 + first)][first:])
    assert np.abs(theirs - list(frames_of(out.rglob("*.mp4")))).mean() < 3
    if name == "lerobot-v2-gr00t":
        assert meta(out, "modality") == meta(source, "modality")


def test_a_modality_that_no_longer_fits_is_mended(tmp_path, path):
    source = shortened("lerobot-v2-gr00t", tmp_path / "in", 0, 3)
    import_dataset(source, path, exclude="obs/images")
    with dr.open(path) as buffer:
        about = buffer.metadata["dataset"]
        about["features"]["action"]["names"].reverse()
        buffer.update_metadata({"dataset": about})
    report = export_dataset(path, tmp_path / "out", "lerobot-v2.1")
    whole = {"action": {"start": 0, "end": 44, "original_key": "action"}}
    assert meta(tmp_path / "out", "modality") == meta(source, "modality") | {
        "action": whole,
        "video": {},
    }
    assert mentions(report, "'action'", "no longer fits") and mentions(report, "'video'")


def annotated(root, tasks, order):
    """An episode of two steps for each of `order`, whose task and annotation are that one."""
    return write_v2(root, [{SAID: [n, n], "task_index": [n, n]} for n in order], tasks)


def import_as_numbers(path, tasks, order):
    """Adds what release 2.0 made of such a dataset."""
    about = {"dataset": {"features": {SAID: {}}, "tasks": dict(zip("012", tasks, strict=False))}}
    with dr.open(path) as buffer:
        if not len(buffer):
            buffer.update_metadata(about | {"fps": 10})
            about = {}
        for n in order:
            steps = {"action": [0, 1], "annotation": {"human": {"said": [n, n]}}}
            steps["task"] = [tasks[n]] * 2
            buffer.add_episode(steps, metadata={"tasks": [tasks[n]], "fps": 10} | about)
            about = {}


@either_version
@pytest.mark.parametrize("is_merged", [False, True])
@pytest.mark.parametrize("is_old", [False, True])
def test_annotations_keep_their_texts(run, tmp_path, path, format, is_merged, is_old):
    parts = {"a": (["lift", "drop", "push"], [2, 0]), "b": (["push", "pull", "lift"], [1, 0, 2])}
    for name, (tasks, order) in parts.items():
        store = tmp_path / name if is_merged else path
        if is_old:
            import_as_numbers(store, tasks, order)
        else:
            import_dataset(annotated(tmp_path / f"{name}.in", tasks, order), store)
    if is_merged:
        assert not run("merge", tmp_path / "a", tmp_path / "b", path).status
    with dr.open(path, "r") as buffer:
        ids, texts = buffer.episodes.ids(), [episode["task"][0] for episode in buffer.episodes]
    assert sorted(texts) == ["lift", "lift", "pull", "push", "push"]
    export_dataset(path, tmp_path / "all", format)
    assert rows_of(tmp_path / "all")[SAID][::2] == texts
    _, episodes = imported(tmp_path / "all", tmp_path / "again")
    assert joined(episodes, "annotation/human/said")[::2].tolist() == texts
    with dr.open(path) as buffer:
        buffer.update_episodes(ids[1], {"task": "raise"})
        export_dataset(buffer.view(episodes=ids[[1, 3, 4]]), tmp_path / "some", format)
    some = rows_of(tmp_path / "some")
    assert some[SAID][::2] == some["task_index"][::2] == ["raise", *texts[3:]]


def test_numbers_whose_table_is_lost_are_refused(tmp_path, path):
    import_as_numbers(path, ["lift", "drop"], [1])
    import_as_numbers(path, ["pull", "push"], [0, 1])
    with dr.open(path) as buffer:
        buffer.delete_episodes([1])
    with pytest.raises(dr.UsageError, match=r"lost the table.*--exclude annotation/human/said"):
        export_dataset(path, tmp_path / "out", "lerobot")


def test_an_annotation_that_is_no_task_stays_a_number(tmp_path, path):
    report = import_dataset(write_v2(tmp_path / "in", [{SAID: [0, 0]}, {SAID: [0, 7]}]), path)
    export_dataset(path, tmp_path / "out", "lerobot")
    assert pq.read_table(tmp_path / "out/data")[SAID].to_pylist() == [0, 0, 0, 7]
    assert mentions(report, SAID, "kept as numbers")


def test_language_records_come_back(tmp_path, path):
    event = {
        "role": "user",
        "content": "stöp",
        "style": "vqa",
        "camera": None,
        "tool_calls": ["{}"],
    }
    plan = event | {"style": "plan", "timestamp": 0.5, "tool_calls": None}
    columns = {"language_persistent": [[plan]] * 3, "language_events": [[], [event, event], None]}
    columns["timestamp"] = [0, 0.25, 0.5]
    import_dataset(write_v2(tmp_path / "in", [columns], fps=4, tools=[{"type": "function"}]), path)
    export_dataset(path, out := tmp_path / "out", "lerobot")
    assert {key: rows_of(out)[key] for key in columns} == columns
    assert meta(out, "info")["features"]["language_events"]["dtype"] == "language"
    assert meta(out, "info")["tools"] == [{"type": "function"}]
    _, episodes = imported(out, tmp_path / "again")
    assert json.loads(episodes[0]["language_events"][1]) == [event, event]
    with dr.open(path) as buffer:
        buffer.trim(0, 1)
    export_dataset(path, tmp_path / "trimmed", "lerobot")
    assert rows_of(tmp_path / "trimmed")["language_persistent"][0][0]["timestamp"] == 0.25
    assert mentions(export_dataset(path, tmp_path / "old", "lerobot-v2.1"), "JSON text")


@either_version
@pytest.mark.parametrize("numbers", [None, [0, 0]])
@pytest.mark.parametrize("listed", [{"tasks": ["fold"]}, {"tasks": "fold"}, {"task": "fold"}])
def test_a_task_that_is_only_listed_comes_back(tmp_path, path, format, numbers, listed):
    columns = {"action": [1, 2], "task_index": numbers}
    import_dataset(write_v2(tmp_path / "in", [columns], tasks=(), listed=listed), path)
    export_dataset(path, tmp_path / "out", format)
    assert rows_of(tmp_path / "out")["task_index"] == ["fold"] * 2


def test_what_has_no_place_is_kept_or_named(tmp_path, path):
    splits = {"train": "0:1", "test": "1:2"}
    source = write_v2(tmp_path / "in", [{"action": [1]}] * 2, listed={"by": "Ann"}, splits=splits)
    (source / "meta/subtasks.parquet").touch()
    report, episodes = imported(source, path)
    assert mentions(report, "subtasks.parquet") and mentions(report, "splits", "1:2")
    assert episodes[1].metadata["by"] == "Ann"


@pytest.mark.parametrize("name", ["a.parquet", "chunk-000/scores.parquet"])
@pytest.mark.parametrize("columns", [{"score": [1]}, {"episode_index": [0]}, None])
def test_a_foreign_table_is_named(tmp_path, path, name, columns):
    source = write_v2(tmp_path / "in", [{"action": [1]}] * 2)
    copy = pq.read_table(source / "data/chunk-000/episode_000000.parquet")
    pq.write_table(pa.table(columns) if columns else copy, source / "data" / name)
    with pytest.raises(dr.UsageError, match=name):
        import_dataset(source, path)


@pytest.mark.parametrize(
    ("key", "value"), [("storage_format", "lance"), ("codebase_version", "v1.6")]
)
def test_a_foreign_format_is_named(tmp_path, path, key, value):
    with pytest.raises(dr.UsageError, match=value):
        import_dataset(write_v2(tmp_path / "in", [{"action": [1]}], **{key: value}), path)


@pytest.mark.parametrize(("fps", "shape"), [(29.97, (32, 48, 3)), (30000 / 1001, (33, 47, 3))])
def test_v21_has_the_files_that_openpi_and_gr00t_read(run, tmp_path, path, fps, shape):
    state, out = np.random.default_rng(0).normal(size=(9, 2)), tmp_path / "out"
    frames = np.broadcast_to(np.arange(0, 180, 20, np.uint8)[:, None, None, None], (9, *shape))
    with dr.open(path) as buffer:
        for rows, task in ((slice(0, 4), "up"), (slice(4, 9), "down")):
            steps = {"obs": {"state": state[rows], "images": {"top": frames[rows]}}}
            buffer.add_episode(steps | {"action": -state[rows]}, metadata={"task": task})
    assert not run("export", path, out, "--format", "lerobot-v2.1", "--fps", fps).status
    info = meta(out, "info")
    assert (info["codebase_version"], info["fps"], info["total_videos"]) == ("v2.1", fps, 2)
    assert read_lines(out / "meta/episodes.jsonl")[1] == {
        "episode_index": 1,
        "tasks": ["down"],
        "length": 5,
    }
    place = {"episode_chunk": 0, "episode_index": 1, "video_key": "observation.images.top"}
    table = pq.read_table(out / info["data_path"].format(**place))
    assert table["observation.state"].to_pylist() == state[4:].tolist()
    with av.open(str(out / info["video_path"].format(**place))) as video:
        times = [frame.time for frame in video.decode(video=0)]
    np.testing.assert_allclose([times, table["timestamp"]], [np.arange(5) / fps] * 2, atol=1e-6)
    for name, share in (("q01", 0.01), ("q99", 0.99)):
        np.testing.assert_allclose(
            meta(out, "stats")["action"][name], np.quantile(-state, share, 0)
        )
    stats = read_lines(out / "meta/episodes_stats.jsonl")[1]["stats"]
    np.testing.assert_allclose(stats["observation.state"]["mean"], state[4:].mean(0))
    assert meta(out, "modality") == {
        "state": {"state": {"start": 0, "end": 2, "original_key": "observation.state"}},
        "action": {"action": {"start": 0, "end": 2, "original_key": "action"}},
        "video": {"top": {"original_key": "observation.images.top"}},
        "annotation": {"human.task_description": {"original_key": "task_index"}},
    }
    _, episodes = imported(out, tmp_path / "again")
    np.testing.assert_allclose(joined(episodes, "obs/images/top"), frames, atol=3)
    edited = meta(out, "modality") | {"action": {"arm": {"start": 0, "end": 1}}}
    (out / "meta/modality.json").write_text(json.dumps(edited))
    import_dataset(out, tmp_path / "edited")
    export_dataset(tmp_path / "edited", tmp_path / "last", "lerobot-v2.1", fps=fps)
    assert meta(tmp_path / "last", "modality") == edited
