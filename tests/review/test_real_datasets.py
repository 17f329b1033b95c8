"""`diskreplay check` on public datasets, as they are and with faults put in."""

import numpy as np
import pytest

import diskreplay as dr
from diskreplay.formats import import_dataset
from tests.review.planting import changed, found, frozen, taken, waiting, write
from tests.support import dataset, need

for module in ("h5py", "pyarrow", "av", "PIL"):
    need(module)

pytestmark = pytest.mark.filterwarnings("ignore:the (video|images) of")
EGO = "obs/images/ego_view"


def read(path, count):
    with dr.open(path, "r") as buffer:
        names = [name for name in buffer.schema if name.startswith(("obs", "action", "timestamp"))]
        episodes = (buffer.episodes[each] for each in buffer.episodes.ids()[:count])
        return [{name: episode[name] for name in names} for episode in episodes]


@pytest.fixture(scope="module")
def gr00t(tmp_path_factory):
    import_dataset(dataset("lerobot-v2-gr00t"), path := tmp_path_factory.mktemp("real") / "gr00t")
    return path


def test_a_hand_that_hardly_moves_is_no_frozen_camera(run, gr00t):
    assert found(run, gr00t) == []


@pytest.fixture(scope="module")
def takes(gr00t):
    return [taken(steps, slice(60, 130)) for steps in read(gr00t, 5)]


@pytest.mark.parametrize("codec", ["auto", "jpeg", "h264"])
def test_faults_in_a_robots_takes(run, path, takes, codec):
    episodes = [
        changed(takes[0], "obs/state", (12, 3), np.nan),
        frozen(takes[1], EGO, 29, 50),
        taken(takes[2], np.r_[:40, 42:70]),
        waiting(takes[3], 45, 20),
        changed(takes[4], "action", (33, 5), 100),
    ]
    episodes += [episodes[2], taken(takes[0], slice(20, 28))]
    write(path, episodes, 20, schema={EGO: dr.Field((256, 256, 3), "uint8", compression=codec)})
    assert found(run, path) == [
        (0, "nan", "obs/state", 12),
        (1, "frozen", EGO, 29),
        (2, "gap", "timestamp", 40),
        (3, "idle", "obs/state", 0),
        (4, "outlier", "action", 33),
        (5, "duplicate", None, 0),
        (5, "gap", "timestamp", 40),
        (6, "short", None, 0),
    ]


@pytest.mark.parametrize("codec", [dr.H264(30), dr.H264(40), dr.H264(51, 2), dr.Jpeg(1)], ids=repr)
def test_a_coarse_codec_is_no_frozen_camera(run, path, gr00t, codec):
    """It hides the small movements at this take's end, but not a freeze in a large one."""
    steps = read(gr00t, 2)[1]
    steps[EGO] = steps[EGO][:, ::2, ::2]
    episodes = [taken(steps, slice(200, None)), frozen(taken(steps, slice(130)), EGO, 8, 104)]
    write(path, episodes, 20, compression=codec)
    assert {each[0] for each in found(run, path) if each[1] == "frozen"} == {1}


@pytest.mark.parametrize("options", [{}, {"g": "2", "crf": "30"}])
def test_a_frozen_camera_in_frames_from_an_mp4(run, path, tmp_path, takes, options):
    av, steps = need("av"), frozen(takes[1], EGO, 29, 50)
    with av.open(tmp_path / "take.mp4", "w") as file:
        stream = file.add_stream("libx264", 20, options=options, width=256, height=256)
        for frame in [*map(av.VideoFrame.from_ndarray, steps[EGO]), None]:
            file.mux(stream.encode(frame))
    with av.open(tmp_path / "take.mp4") as file:
        steps[EGO] = np.stack([frame.to_ndarray(format="rgb24") for frame in file.decode()])
    assert found(run, write(path, [steps], 20)) == [(0, "frozen", EGO, 29)]


@pytest.mark.parametrize(
    ("name", "state"), [("minari-door-human", "obs"), ("lerobot-v3-apple", "obs/state")]
)
def test_faults_in_vectors(run, path, tmp_path, name, state):
    import_dataset(dataset(name), tmp_path / "whole", exclude=["obs/image"] * (state != "obs"))
    assert found(run, tmp_path / "whole") == []
    first, second, third = read(tmp_path / "whole", 3)
    fps = 30 if "timestamp" in first else None
    episodes = [first, first, changed(second, state, (50, 1), -200), waiting(third, 70, fps)]
    episodes += [changed(second, "action", 99, np.nan), taken(third, slice(100, 130))]
    assert found(run, write(path, episodes, fps)) == [
        (1, "duplicate", None, 0),
        (2, "outlier", state, 50),
        (3, "idle", state, 0),
        (4, "nan", "action", 99),
        (5, "short", None, 0),
    ]


def test_a_frozen_camera_among_bridges_four(run, path, tmp_path):
    import_dataset(dataset("rlds-bridge"), tmp_path / "whole")
    assert found(run, tmp_path / "whole") == []
    episodes = read(tmp_path / "whole", 4)
    episodes[2] = frozen(episodes[2], "obs/image_1", 3, 10)
    assert found(run, write(path, episodes)) == [(2, "frozen", "obs/image_1", 3)]
