"""Episodes that a crash left open, and the warning about cameras without a codec."""

import shutil
import warnings

import numpy as np
import pytest

import diskreplay as dr
from diskreplay.formats import export_dataset
from diskreplay.storage import commit
from tests.stores import crashed_copy
from tests.support import cli

MARK = {"interrupted": True}


def record(buffer, start, stop, paired=True, stream=0):
    ticks = np.arange(start, stop, dtype=np.float32)
    buffer.extend({"obs": ticks} | ({"next_obs": ticks + 1} if paired else {}), stream=stream)


def crash(path, target, paired=True):
    """A whole take, and one in the middle of which the writer dies."""
    with dr.open(path) as buffer:
        record(buffer, 0, 3, paired)
        buffer.end_episode()
        record(buffer, 10, 12, paired)
        buffer.checkpoint("middle")
        record(buffer, 12, 15, paired)
        buffer.flush()
        crashed_copy(buffer, target)
    return target


def tags(source):
    if isinstance(source, dr.Buffer):
        return list(source.episodes.table()["metadata"])
    with dr.open(source, "r") as buffer:
        return tags(buffer)


def still_open(path, **options):
    with dr.open(path, "r", **options) as buffer:
        return buffer._store().interrupted_episodes()


def test_without_next_obs_it_is_marked_as_the_store_is_opened(path, tmp_path):
    crashed = crash(path, tmp_path / "crashed", paired=False)
    assert still_open(crashed) == [1] and tags(crashed) == [{}, {}]
    with dr.open(crashed) as buffer:
        assert tags(buffer) == tags(crashed) == [{}, MARK]
    assert still_open(crashed) == []


@pytest.mark.parametrize(
    "cut",
    [
        lambda buffer: record(buffer, 50, 52),
        lambda buffer: buffer.add(obs=np.float32(50), next_obs=np.float32(51)),
        lambda buffer: buffer.add_episode({"obs": np.float32([15]), "next_obs": np.float32([16])}),
        lambda buffer: buffer.end_episode(),
        lambda buffer: buffer.trim(1, 0, 2),
        lambda buffer: (buffer.trim(1, 2), buffer.end_episode()),
    ],
)
def test_with_next_obs_it_is_marked_when_cut_even_after_other_writers(path, tmp_path, cut):
    crashed = crash(path, tmp_path / "crashed")
    with dr.open(crashed) as buffer:
        record(buffer, 0, 2, stream="other")
        assert still_open(crashed) == []  # This writer might yet go on with it.
    assert still_open(crashed) == [1]
    with dr.open(crashed) as buffer:
        cut(buffer)
        assert tags(buffer)[:3] == [{}, MARK, {}]
    assert tags(crashed)[:3] == [{}, MARK, {}] and still_open(crashed) == []


def test_one_that_goes_on_is_whole(path, tmp_path):
    with dr.open(crash(path, tmp_path / "crashed")) as buffer:
        record(buffer, 15, 17)
        record(buffer, 50, 52)
        assert tags(buffer) == [{}, {}, {}]


@pytest.mark.parametrize("paired", [False, True])
def test_neither_a_close_nor_a_checkpoint_is_a_crash(path, tmp_path, paired):
    crashed = crash(path, tmp_path / "crashed", paired)
    assert still_open(path) == still_open(crashed, checkpoint="middle") == []
    dr.open(crashed, checkpoint="middle").close()
    for store in path, crashed:
        assert still_open(store) == []
        with dr.open(store) as buffer:
            record(buffer, 50, 52, paired)
        assert tags(store) == [{}, {}, {}]


def test_a_crash_spares_what_an_earlier_writer_left_open(path, tmp_path):
    with dr.open(path) as buffer:
        record(buffer, 0, 2, stream="other")
    assert still_open(crash(path, tmp_path / "crashed")) == [2]


def test_a_crash_of_an_older_release_counts(path, tmp_path, monkeypatch):
    def encode_as_older(header, blobs, encode=commit.encode):
        return encode({k: v for k, v in header.items() if k != "recording_from"}, blobs)

    monkeypatch.setattr(commit, "encode", encode_as_older)
    assert still_open(crash(path, tmp_path / "crashed")) == [1]
    assert still_open(path) == []


def test_an_export_gives_a_note_and_a_merge_marks_it(path, tmp_path):
    crashed = crash(path, tmp_path / "crashed")
    notes = export_dataset(crashed, tmp_path / "a.npz", "npz").notes
    assert any("interrupted" in note and "episode 1" in note for note in notes)
    assert "interrupted" not in str(export_dataset(path, tmp_path / "b.npz", "npz").notes)
    cli("merge", path, crashed, tmp_path / "merged")
    assert tags(tmp_path / "merged") == [{}, {}, {}, MARK]


CAMERAS = {name: np.zeros((480, 640, 3), np.uint8) for name in ("top", "wrist")}


def test_cameras_without_a_codec_get_one_warning_with_the_rate(path, tmp_path):
    with pytest.warns(UserWarning) as caught:
        for _ in range(2):
            with dr.open(path) as buffer:
                buffer.update_metadata({"fps": 15})
                buffer.add(obs=CAMERAS)
                buffer.add(obs=CAMERAS)
        assert "GB an hour" not in cli("rewrite", path, tmp_path / "again").stderr
    (warning,) = caught
    hourly = f"{2 * 480 * 640 * 3 * 15 * 3600 / 1e9:.0f} GB an hour"
    assert hourly in str(warning.message) and "compression='h264'" in str(warning.message)
    assert warning.filename == __file__


@pytest.mark.parametrize("codec, size", [("zstd", (480, 640)), (None, (210, 160))])
def test_a_chosen_codec_or_a_small_screen_gets_none(path, codec, size):
    with warnings.catch_warnings(action="error"), dr.open(path, compression=codec) as buffer:
        buffer.add(obs=np.zeros((*size, 3), np.uint8))
        assert len(buffer) == 1


def test_it_is_found_in_a_store_whose_index_is_paged(path, tmp_path):
    t = np.arange(300_000, dtype=np.float32)
    with dr.open(path) as buffer:
        buffer.add_episode({"obs": t, "next_obs": t + 1})
    with dr.open(path) as buffer:
        buffer.extend({"obs": t[:9], "next_obs": t[1:10]}, stream="arm")
        buffer.add_episode({"obs": t, "next_obs": t + 1})
        buffer.compact()
        shutil.copytree(path, tmp_path / "crashed")
    assert still_open(tmp_path / "crashed") == [1]
