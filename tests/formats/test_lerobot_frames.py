"""Which frame of video each row of a LeRobot dataset gets, and in what colours."""

import shutil

import numpy as np
import pyarrow.parquet as pq
import pytest

import diskreplay as dr
from diskreplay.formats import import_dataset
from tests.formats.lerobots import write_v2, write_video
from tests.formats.support import imported, joined, mentions, same
from tests.support import dataset

pytestmark = pytest.mark.filterwarnings("ignore:the video of")


def filmed(root, times, frames, rate, **columns):
    """Rows at 10 Hz. The grey of a frame tells its number."""
    ticks = list(range(frames)) if isinstance(frames, int) else frames
    write_v2(root, [{"action": np.arange(4), "timestamp": times} | columns])
    write_video(root, [(10 * tick, 128, 128) for tick in ticks], rate, ticks, is_full=True)
    return root


@pytest.mark.parametrize(
    ("times", "frames", "rate", "expected", "note"),
    [
        (np.float32([0, 0.1, 0.2, 0.3]), 12, 30, [0, 3, 6, 9], None),
        (None, 12, 30, [0, 3, 6, 9], None),
        ([0, 0.1, 0.2, 0.3], 8, 24, [0, 2, 5, 7], "given the nearest: 3"),
        ([0, 0.1, 0.21, 0.29], 2, 5, [0, 0, 1, 1], "given the nearest"),
        ([1.0, 1.1, 1.2, 1.3], 14, 10, [10, 11, 12, 13], None),
        ([0, 0.1, 0.7, 0.8], 9, 10, [0, 1, 7, 8], None),
        ([0, 0.6, 0.2, 0.8], 9, 10, [0, 6, 2, 8], None),
        ([0.1, 0.2, 0.3, 0.4], 4, 10, [0, 1, 2, 3], None),
        ([0, 0.1, 0.2, 0.3], 4, 30, [0, 1, 2, 3], None),
        (1.7e9 + np.array([0, 0.13, 0.2, 0.36]), 4, 10, [0, 1, 2, 3], None),
        (1.7e9 + np.array([0, 0.13, 0.2, 0.36]), 5, 10, [0, 1, 2, 3], "by number"),
    ],
)
def test_each_row_gets_the_frame_of_its_time(tmp_path, path, times, frames, rate, expected, note):
    report, episodes = imported(filmed(tmp_path / "in", times, frames, rate), path)
    assert np.rint(episodes[0]["obs/images/top"][:, 0, 0, 0] / 10).tolist() == expected
    assert mentions(report, note) if note else not mentions(report, "nearest")


@pytest.mark.parametrize("frames", [3, [0, 1, 3, 4, 5]])
def test_a_row_whose_frame_is_missing_is_refused(tmp_path, path, frames):
    with pytest.raises(dr.UsageError, match="missing, damaged or too short"):
        import_dataset(filmed(tmp_path / "in", [0, 0.1, 0.2, 0.3], frames, 10), path)


@pytest.mark.parametrize("codec", ["libx264", "libvpx-vp9"])
@pytest.mark.parametrize("is_full", [False, True])
@pytest.mark.parametrize(
    ("matrix", "red", "blue"),
    [(1, 0.2126, 0.0722), (2, 0.299, 0.114), (5, 0.299, 0.114), (9, 0.2627, 0.0593)],
)
def test_colours_follow_the_videos_matrix_and_range(
    tmp_path, path, codec, is_full, matrix, red, blue
):
    colours = np.array([(30, 200, 30), (10, 10, 10), (220, 40, 90), (245, 245, 245)])
    luma = colours @ [red, 1 - red - blue, blue]
    chroma = (colours[:, [2, 0]] - luma[:, None]) / [2 - 2 * blue, 2 - 2 * red]
    if not is_full:
        luma, chroma = 16 + luma * 219 / 255, chroma * 224 / 255
    source = write_v2(tmp_path / "in", [{"action": np.arange(4)}])
    coded = np.rint(np.column_stack([luma, chroma + 128]))
    write_video(source, coded, 10, codec=codec, matrix=matrix, is_full=is_full)
    _, episodes = imported(source, path)
    np.testing.assert_allclose(episodes[0]["obs/images/top"][:, 9, 9], colours, atol=3)


def test_open_groups_are_read_from_any_row(tmp_path):
    source = shutil.copytree(dataset("layouts") / "lerobot-depth", tmp_path / "in")
    whole = joined(imported(source, tmp_path / "whole")[1], "obs/images/depth")
    table = pq.read_table(file := source / "data/chunk-000/file-000.parquet")
    file.chmod(0o644)
    for dropped in (1, 2, 3, 5, 9, 11, 14, 19):
        pq.write_table(table[dropped:], file)
        _, episodes = imported(source, tmp_path / f"without {dropped}")
        same(joined(episodes, "obs/images/depth"), whole[dropped:])
