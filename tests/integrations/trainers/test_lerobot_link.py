"""Links, and the reader that LeRobot is given. tools/lerobot_check runs `lerobot-train` on them."""

import json
import pickle
import subprocess
import sys
from textwrap import dedent
from types import SimpleNamespace

import numpy as np
import pyarrow.parquet as pq
import pytest
from typer.testing import CliRunner

import diskreplay as dr
from diskreplay.cli import _make_app
from diskreplay.cotraining import Mixture, Part
from diskreplay.formats import export_dataset
from diskreplay.integrations.lerobot import link
from tests.s3 import moto_server  # noqa: F401
from tests.support import need

torch = need("torch")

from torch.utils.data import default_collate  # noqa: E402

from diskreplay.integrations.lerobot.reader import LinkReader  # noqa: E402

FRAMES = np.random.default_rng(0).integers(0, 256, (40, 8, 10, 3), np.uint8)
CAMERA = "observation.images.top"


def record(buffer, first, count, **tags):
    """An episode whose actions count from `first`."""
    rows = np.arange(first, first + count)
    steps = {"obs": {"images": {"top": FRAMES[rows]}}, "action": np.c_[rows, -rows].astype("f4")}
    buffer.extend(steps | {"task": [f"go {first}"] * count})
    buffer.end_episode(metadata=tags)


def robot(path, first=0, **options):
    with dr.open(path, **options) as buffer:
        buffer.update_metadata({"fps": 10})
        for number in range(3):
            record(buffer, first + 3 * number, 3, good=number != 1)
    return path


def reader(root, **options):
    return LinkReader(meta=SimpleNamespace(root=root), root=root, token=None, **options)


def everything(root, **options):
    linked = pickle.loads(pickle.dumps(reader(root, return_uint8=True, **options)))
    return default_collate(linked.get_items(range(linked.num_frames)))


def actions(root, **options):
    return everything(root, **options)["action"][:, 0].tolist()


def checkpoints(path):
    with dr.open(path, "r") as buffer:
        return list(buffer.checkpoints)


@pytest.fixture
def store(path):
    return robot(path)


@pytest.fixture
def dest(tmp_path):
    return tmp_path / "link"


def test_a_link_has_the_metadata_of_an_export_and_no_data(store, dest, tmp_path):
    report = link(store, dest)
    export_dataset(store, export := tmp_path / "export", "lerobot")
    ours, theirs = (json.loads((root / "meta/info.json").read_text()) for root in (dest, export))
    assert ours == theirs | {"storage_format": "diskreplay"}
    ours, theirs = (json.loads((root / "meta/stats.json").read_text()) for root in (dest, export))
    assert ours.keys() == theirs.keys()
    for key, found in theirs.items():
        for name, value in found.items():
            np.testing.assert_allclose(ours[key][name], value, atol=1e-9, strict=True)
    for name in "tasks.parquet", "episodes/chunk-000/file-000.parquet":
        ours, theirs = (pq.read_table(root / "meta" / name) for root in (dest, export))
        assert ours == theirs.select(ours.column_names)
    assert (report.episodes, report.steps, [p.name for p in dest.iterdir()]) == (3, 9, ["meta"])


def test_the_reader_gives_windows_and_bytes_for_chosen_episodes(store, dest):
    link(store, dest)
    options = {"episodes": [2, 0], "delta_timestamps": {"action": [0, 0.1]}}
    batch = everything(dest, image_transforms=torch.flipud, **options)
    assert batch["action"][..., 0].tolist() == [[0, 1], [1, 2], [2, 2], [6, 7], [7, 8], [8, 8]]
    assert batch["action_is_pad"][:, 1].tolist() == [False, False, True] * 2
    expected = FRAMES[[0, 1, 2, 6, 7, 8], ..., ::-1].transpose(0, 3, 1, 2)
    np.testing.assert_array_equal(batch[CAMERA], expected, strict=True)
    assert batch["task"] == ["go 0"] * 3 + ["go 6"] * 3
    linked = reader(dest, **options)
    assert (linked.num_episodes, linked.absolute_to_relative_idx[7]) == (2, 4)
    assert linked.get_item(0)[CAMERA].max() <= 1 and linked.get_items([]) == []
    with pytest.raises(dr.UsageError, match="episodes 0 to 2, not 3"):
        reader(dest, episodes=[3])


def test_edits_show_only_after_linking_again_which_frees_the_old_pin(store, dest):
    link(store, dest)
    (dest / "notes.txt").write_text("mine")
    (first,) = checkpoints(store)
    with dr.open(store) as buffer:
        buffer.delete_episodes([0])
        record(buffer, 20, 2)
        buffer.compact()
        assert actions(dest) == list(range(9))
        link(buffer, dest)
    assert actions(dest) == [3, 4, 5, 6, 7, 8, 20, 21]
    (second,) = checkpoints(store)
    assert first != second and sorted(p.name for p in dest.iterdir()) == ["meta", "notes.txt"]


def test_linking_again_mends_a_link_that_was_killed_between_its_renames(store, dest):
    link(store, dest)
    killer = f"""
        import os
        from diskreplay.integrations.lerobot import link
        rename = os.rename
        os.rename = lambda old, new: os._exit(9) if str(new) == "{dest}/meta" else rename(old, new)
        link("{store}", "{dest}")
    """
    assert subprocess.run([sys.executable, "-c", dedent(killer)]).returncode == 9
    assert not (dest / "meta").exists() and len(checkpoints(store)) == 2
    link(store, dest)
    assert (actions(dest), len(checkpoints(store))) == (list(range(9)), 1)
    assert [each.name for each in dest.iterdir()] == ["meta"]


def test_a_tag_corrects_the_task_and_the_instruction_as_in_an_export(path, dest):
    with dr.open(path) as buffer:
        for tags in {}, {"task": "lift the red cube"}:
            buffer.add_episode({"action": [0.0], "instruction": ["lift"]}, metadata=tags)
        link(buffer, dest, fps=10)
    batch = everything(dest)
    assert batch["instruction"] == batch["task"] == ["lift", "lift the red cube"]


def test_a_link_to_another_store_frees_the_first(store, dest, tmp_path):
    link(store, dest)
    link(other := robot(tmp_path / "other", 10), dest)
    assert (checkpoints(store), actions(dest)) == ([], list(range(10, 19)))
    with dr.open(other):
        (note,) = link(store, dest).notes
    assert checkpoints(other)[0] in note and "was not deleted" in note


def test_a_reader_is_caught_up_and_a_set_pins_each_store_that_it_shows(store, dest, tmp_path):
    with dr.open(store, "r") as stale:
        with dr.open(store) as writer:
            record(writer, 9, 1)
        link(stale, dest)
    assert actions(dest) == list(range(10))
    paths = [robot(tmp_path / "set" / name, first) for name, first in (("a", 0), ("b", 20))]
    with dr.open(unshown := tmp_path / "set" / "c") as buffer:
        buffer.update_metadata({"fps": 10})
        record(buffer, 30, 2, good=True)
    with dr.open_many(tmp_path / "set") as many:
        link(many.view(where="good=false"), dest)
    assert actions(dest) == [3, 4, 5, 23, 24, 25]
    assert [len(checkpoints(each)) for each in (store, *paths, unshown)] == [0, 1, 1, 0]


def test_a_store_with_another_writer_is_linked_at_a_checkpoint_of_its_own(store, dest):
    with dr.open(store) as writer:
        with pytest.raises(dr.LockedError, match="link a checkpoint of it"):
            link(store, dest)
        assert not dest.exists()
        writer.checkpoint("noon")
        record(writer, 9, 1)
        for _ in range(2):
            with dr.open(store, "r", checkpoint="noon") as noon:
                link(noon, dest)
        assert (actions(dest), list(writer.checkpoints)) == (list(range(9)), ["noon"])
        writer.checkpoint("noon")
        with pytest.raises(dr.UsageError, match=r"'noon' .* has been replaced"):
            reader(dest)
        writer.delete_checkpoint("noon")
        with pytest.raises(dr.UsageError, match=r"no checkpoint 'noon'.*link again"):
            reader(dest)


def test_a_refusal_leaves_the_old_link_and_no_new_checkpoint(store, dest, tmp_path):
    link(store, dest)
    before = checkpoints(store)
    dr.open(queue := tmp_path / "queue", max_uses=1, acknowledge="checkpoint").close()
    with dr.open(store, "r") as buffer:
        for source, place, options, words in (
            (store, dest, {"exclude": "nothing"}, "nothing"),
            (buffer.view(episodes=[]), dest, {}, "no steps"),
            (store, store / "link", {}, "inside the store"),
            (store, queue, {}, "already exists"),
            (store, "memory://link", {}, "local folder"),
            (dr.mix([buffer], [1]), dest, {}, "shares"),
            (robot(queue), dest, {}, "acknowledge"),
            (3, dest, {}, "not int"),
        ):
            with pytest.raises(dr.UsageError, match=words):
                link(source, place, **options)
    assert (checkpoints(store), actions(dest)) == (before, list(range(9)))


def test_a_link_to_a_bucket_holds_no_secret(dest, moto_server, monkeypatch):  # noqa: F811
    options = moto_server.options
    url = robot(moto_server.new_url(), storage_options=options)
    link(url, dest, storage_options=options)
    written = b"".join(file.read_bytes() for file in dest.rglob("*.*"))
    assert options["endpoint_url"].encode() in written and options["secret"].encode() not in written
    monkeypatch.setattr("diskreplay.integrations.credentials._withheld", {})  # As in a new process.
    credentials = {name: options[name] for name in ("key", "secret")}
    assert actions(dest, storage_options=credentials) == list(range(9))


def test_the_command_links_chosen_episodes(store, dest):
    def export(*options):
        return CliRunner().invoke(
            _make_app(), ["export", str(store), str(dest), "--link", *options]
        )

    done = export("--format", "lerobot", "--where", "good=true", "--episodes", "1-2")
    assert "Linked 1 episode, 3 steps" in done.stdout and actions(dest) == [6, 7, 8]
    assert "it needs --format lerobot" in export("--format", "npz").stderr


@pytest.fixture
def slow(tmp_path):
    """A robot at 4 steps a second, with a wider action, a square camera and a wrist camera."""
    with dr.open(tmp_path / "slow") as buffer:
        pictures = np.full((3, 4, 4, 3), 200, np.uint8)
        steps = {"front": pictures, "obs": {"images": {"wrist": pictures}}}
        steps |= {"action": np.arange(50.0, 59).reshape(3, 3), "instruction": ["lift"] * 3}
        buffer.extend(steps | {"terminated": [False, False, True]})
    return Part(tmp_path / "slow", fps=4, rename={"front": "obs/images/top"})


def test_a_mixture_shows_its_parts_in_turn_at_its_rate_and_sizes(store, slow, dest):
    fields = ["obs", "action", "terminated"]
    with Mixture([Part(store), slow], fields=fields, fps=8, image_size=(8, 10)) as mixture:
        link(mixture, dest)
    batch = everything(dest)
    fast = [0, 1, 2, 3, 4, 5, 6, 7, 8]  # At 0, 1.25 and 2.5 steps, where the earlier one wins.
    expected = [[n, -n, 0] for n in fast] + np.arange(50, 59).reshape(3, 3).repeat(2, 0).tolist()
    assert batch["action"].tolist() == expected
    assert batch["task"][8:] == ["go 6"] + ["lift"] * 6
    assert batch["timestamp"][9:].tolist() == [step / 8 for step in range(6)]
    assert batch["next.done"].nonzero().ravel().tolist() == [14]
    np.testing.assert_array_equal(batch[CAMERA][:9], FRAMES[fast].transpose(0, 3, 1, 2))
    assert batch[CAMERA][9, 0].tolist() == [[0, *[200] * 8, 0]] * 8
    assert batch["observation.images.wrist"].amax((1, 2, 3)).tolist() == [0] * 9 + [200] * 6
    with Mixture([Part(store)], fps=5) as mixture:
        link(mixture, dest)
    assert (actions(dest), checkpoints(slow.source)) == ([0, 2, 3, 5, 6, 8], [])


def test_a_mixture_marks_its_padding_and_leaves_it_out_of_the_statistics(store, dest, tmp_path):
    wide = np.array([[1, 2, -3, 7], [4, 5, 9, 7], [0, 1, 6, 7]], "f4")
    with dr.open(tmp_path / "wide") as buffer:
        buffer.extend(
            {"obs": {"images": {"wrist": FRAMES[:3]}}, "action": wide, "reward": [1, 2, 6]}
        )
    parts = [Part(store), Part(tmp_path / "wide", fps=10)]
    with Mixture(parts, fields=["obs", "action", "reward"], width=5) as mixture:
        link(mixture, dest)
    batch, wrist = everything(dest), "observation.images.wrist"
    assert batch["present.action"].tolist() == [[1, 1, 0, 0, 0]] * 9 + [[1, 1, 1, 1, 0]] * 3
    assert batch[f"present.{wrist}"].tolist() == [False] * 9 + [True] * 3
    assert batch[f"present.{CAMERA}"].tolist() == [True] * 9 + [False] * 3
    stats = json.loads((dest / "meta/stats.json").read_text())
    columns = [[*range(9), 1, 4, 0], [*range(0, -9, -1), 2, 5, 1], [-3, 9, 6]]
    columns += [[0] * 9 + [7] * 3, [0]]  # With no spread, a padded 0 would be scaled to -7e8.
    for name in "mean", "std", "min", "max":
        expected = [getattr(np, name)(column) for column in columns]
        np.testing.assert_allclose(stats["action"][name], expected, atol=1e-9)
    np.testing.assert_allclose(np.ravel(stats[wrist]["mean"]), FRAMES[:3].mean((0, 1, 2)) / 255)
    assert (stats["next.reward"]["mean"], stats["next.reward"]["count"]) == ([3], [3])


@pytest.mark.parametrize(
    ("part", "options", "words"),
    [
        ({"share": 2}, {}, "cannot keep share"),
        ({}, {"offsets": {"action": [0, 1]}, "normalize": "standard"}, "offsets, normalize"),
        ({"relative": {"action": "state"}}, {}, "cannot keep relative"),
        ({}, {}, "part 0: .* no fps"),
    ],
)
def test_a_mixture_is_refused_for_what_a_link_cannot_keep(path, dest, part, options, words):
    with dr.open(path) as buffer:
        buffer.extend({"action": np.ones((2, 2)), "state": np.ones((2, 2))})
        with pytest.raises(dr.UsageError, match=words):
            link(Mixture([Part(buffer, **part)], **options), dest)
