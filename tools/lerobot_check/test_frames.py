"""Imports give the frames that LeRobot's own decoder gives, under each PyAV that we admit."""

import os
import subprocess
import sys

import numpy as np
import pyarrow.parquet as pq
import pytest
from lerobot.datasets.lerobot_dataset import LeRobotDataset
from lerobot.datasets.video_utils import decode_video_frames

import diskreplay as dr
from tests.formats.lerobots import write_v2, write_video
from tests.support import dataset

pytestmark = pytest.mark.timeout(900)
# Folders that each hold a release of PyAV. LeRobot pins its own, so ours runs in another process.
PYAVS = os.environ["DISKREPLAY_PYAVS"].split(os.pathsep)
COLOURS = [(40 + 5 * frame, 90, 170) for frame in range(30)]
IMPORTING = """
import sys
from diskreplay.formats import import_dataset
for source, store in zip(sys.argv[1::2], sys.argv[2::2]):
    import_dataset(source, store, complete_only=True)
"""


@pytest.fixture(scope="module")
def sources(tmp_path_factory):
    root = tmp_path_factory.mktemp("sources")
    found = {"g1": dataset("lerobot-v21-g1"), "gr00t": dataset("lerobot-v2-gr00t")}
    found["depth"] = dataset("layouts") / "lerobot-depth"
    for name, (start, rate, options) in {
        "faster": (0, 30, {}),
        "dropped": (10, 10, {}),
        "bt709": (0, 10, {"matrix": 1}),
        "full": (0, 10, {"is_full": True}),
    }.items():
        found[name] = write_v2(root / name, [{"timestamp": (start + np.arange(8)) / 10}])
        write_video(found[name], COLOURS, rate, **options)
    return found


@pytest.fixture(scope="module", params=PYAVS, ids=os.path.basename)
def stores(request, sources, tmp_path_factory):
    root = tmp_path_factory.mktemp("stores")
    pairs = [path for name, source in sources.items() for path in (source, root / name)]
    env = os.environ | {"PYTHONPATH": request.param}
    subprocess.run([sys.executable, "-c", IMPORTING, *pairs], check=True, env=env)
    return root


@pytest.mark.parametrize("name", ["g1", "gr00t", "faster", "dropped", "bt709", "full"])
def test_colour_frames(sources, stores, name):
    videos = sorted(sources[name].rglob("*.mp4"))
    with dr.open(stores / name, "r") as buffer:
        (camera,) = (field for field in buffer.schema if field.startswith("obs/images/"))
        for video, episode in zip(videos, buffer.episodes, strict=True):
            times = pq.read_table(sources[name] / f"data/chunk-000/{video.stem}.parquet")[
                "timestamp"
            ].to_numpy()
            # GR00T's video has a frame for each row, though its timestamps start a frame late.
            times = times - times[0] * (name == "gr00t")
            theirs = decode_video_frames(video, times[::7].tolist(), 1e-4, "torchcodec")
            theirs = (theirs * 255).round().movedim(1, -1).short().numpy()
            worst = np.abs(theirs - episode[camera][::7]).max()
            print(f"{name} {video.stem}: {len(theirs)} frames differ by at most {worst} of 255")
            assert worst <= 1


def test_depth_frames(sources, stores):
    theirs = LeRobotDataset("lab/depth", root=sources["depth"])
    frames = np.stack([item["observation.images.depth"][0] for item in theirs])
    with dr.open(stores / "depth", "r") as buffer:
        ours = buffer.get(buffer.ids())["obs/images/depth"][..., 0]
    # LeRobot computes in float32, which rounds a level on half a millimetre the other way.
    assert np.abs(ours - frames).max() <= 1 and (ours == frames).mean() > 0.99
