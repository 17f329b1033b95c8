"""LeRobot's video: many episodes a file, and files that are lost or short."""

import json

import av
import numpy as np
import pytest

import diskreplay as dr
from diskreplay.formats import export_dataset, import_dataset
from tests.formats.support import imported, joined, mentions, sizes

LENGTHS = [5, 8, 6]
SHADES = np.arange(19) * 12


@pytest.fixture
def export(tmp_path):
    """Each frame is a flat grey that tells its row."""
    frames = np.broadcast_to(SHADES.astype(np.uint8)[:, None, None, None], (19, 32, 48, 3))
    with dr.open(tmp_path / "source") as buffer:
        for rows in np.split(np.arange(19), np.cumsum(LENGTHS)[:-1]):
            buffer.add_episode({"obs": {"top": frames[rows]}, "action": rows})

    def run():
        report = export_dataset(tmp_path / "source", tmp_path / "out", "lerobot", video=True, fps=7)
        assert mentions(report, "lossy")
        for own in (tmp_path / "out/meta").glob("diskreplay*"):  # As if LeRobot had written it.
            own.unlink()
        return tmp_path / "out"

    return run


def test_each_episode_gets_its_own_frames_of_a_shared_video(export, path):
    source = export()
    with av.open(source / "videos/observation.top/chunk-000/file-000.mp4") as video:
        theirs = np.stack([frame.to_ndarray(format="rgb24") for frame in video.decode(video=0)])
    _, episodes = imported(source, path)
    assert sizes(episodes) == LENGTHS and episodes[1].metadata["fps"] == 7
    np.testing.assert_array_equal(joined(episodes, "obs/top"), theirs)
    np.testing.assert_allclose(theirs.mean(axis=(1, 2, 3)), SHADES, atol=3)


@pytest.mark.parametrize("damage", ["lost", "not video", "short"])
def test_a_bad_video_is_refused_with_two_ways_on(export, tmp_path, path, monkeypatch, damage):
    monkeypatch.setattr("diskreplay.formats.datasets.lerobot.versions._FILE_MEGABYTES", 0)
    source = export()
    first, second, _ = sorted(source.rglob("*.mp4"))
    second.unlink()
    if damage != "lost":
        second.write_bytes(first.read_bytes() if damage == "short" else b"#EXTM3U\nfile-000.mp4")
    ways = r"episode 1 .*--exclude observation\.top.*--complete-only"
    with pytest.raises(dr.UsageError, match=ways):
        import_dataset(source, path)
    _, episodes = imported(source, path, complete_only=True)
    shades = joined(episodes, "obs/top").mean(axis=(1, 2, 3))
    np.testing.assert_allclose(shades, SHADES[joined(episodes, "action")], atol=3)
    assert sizes(episodes) == [5, 6]
    assert import_dataset(source, tmp_path / "blind", exclude="observation.top").steps == 19


def test_lost_data_files_and_wrong_counts_are_reported(export, path, monkeypatch):
    monkeypatch.setattr("diskreplay.formats.datasets.lerobot.versions._FILE_MEGABYTES", 0)
    source = export()
    (source / "data/chunk-000/file-000.parquet").unlink()
    info = json.loads((source / "meta/info.json").read_text())
    (source / "meta/info.json").write_text(json.dumps(info | {"data_path": "/{0.__class__}"}))
    report, episodes = imported(source, path)
    assert sizes(episodes) == [8, 6]
    assert mentions(report, "have no data: 1") and mentions(report, "19 frames", "14")
