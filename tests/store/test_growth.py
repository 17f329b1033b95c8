"""A call or a command that names a few steps costs only those, however long the store."""

import numpy as np
import pytest
import zarr

import diskreplay as dr
from diskreplay.cli import main
from diskreplay.storage.pages import Directory

pytestmark = pytest.mark.usefixtures("tiny")

STEPS = 2000


@pytest.fixture
def store(path):
    with dr.open(path, schema={"score": dr.Field((), "int64", mutable=True)}) as buffer:
        buffer.extend({"score": np.arange(STEPS), "terminated": np.arange(STEPS) % 4 == 3})
    return path


def scores_by_zarr(path):
    group = zarr.open_group(path, mode="r")
    live = group["_index/live"][:]
    return dict(zip(group["_index/id"][:][live], group["score"][:][live], strict=True))


def derived_files(path):
    return {
        file: file.stat().st_ino for file in [*path.glob("score/c*"), *path.glob("_index/*/c*")]
    }


def test_closing_rewrites_only_the_shard_that_an_update_touched(store):
    before = derived_files(store)
    with dr.open(store) as buffer:
        buffer.add_field("flag", dr.Field((), "bool"))
        buffer.update([700], score=-1)
    rewritten = [file for file, _ in derived_files(store).items() - before.items()]
    assert [file.parent.name for file in rewritten] == ["score"]
    assert scores_by_zarr(store) == {i: i for i in range(STEPS)} | {700: -1}


@pytest.mark.parametrize("score_after_checkpoint", [5, -5])
def test_a_rewind_leaves_plain_zarr_right_and_full_segments_alone(store, score_after_checkpoint):
    with dr.open(store) as buffer:
        buffer.checkpoint("whole")
        buffer.delete([701])
        if score_after_checkpoint != 5:
            buffer.update([5], score=score_after_checkpoint)
    before = derived_files(store)
    with dr.open(store, checkpoint="whole") as buffer:
        buffer.delete([702])  # Its segment has as many steps as before the rewind, but others.
        buffer.update([900], score=-1)
    rewritten = [file for file, _ in derived_files(store).items() - before.items()]
    assert sum(file.parent.name == "id" for file in rewritten) == 1
    assert scores_by_zarr(store) == {i: i for i in range(STEPS) if i != 702} | {900: -1}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("words", "shown"),
    [
        (["show", "--ids", "1234", "--json"], '"score": 1234'),
        (["show", "--episodes", "300", "--json"], '"score": 1203'),
        (["show", "--json"], '"score": 1999'),
        (["tag", "good=true", "--episodes", "300"], "1 episode"),
        (["delete", "--episodes", "300", "--ids", "7", "--yes"], "5 steps"),
    ],
)
def test_commands_read_only_the_pages_that_they_name(store, monkeypatch, capsys, words, shown):
    pages, read = [], Directory.read_into

    def counted(directory, wanted, *destination):
        pages.extend(wanted)
        return read(directory, wanted, *destination)

    monkeypatch.setattr(Directory, "read_into", counted)
    monkeypatch.setattr("sys.argv", ["diskreplay", words[0], str(store), *words[1:]])
    with pytest.raises(SystemExit):
        main()
    assert shown in capsys.readouterr().out
    assert 0 < len(pages) < STEPS // 8 // 2
