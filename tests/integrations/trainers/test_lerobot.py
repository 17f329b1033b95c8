"""The dataset for LeRobot's policies. tools/lerobot_check compares it with LeRobot's own."""

import pickle

import numpy as np
import pytest

import diskreplay as dr
from tests.support import need

torch = need("torch")

from torch.utils.data import DataLoader  # noqa: E402

from diskreplay.integrations.lerobot import LeRobotDataset  # noqa: E402

FRAMES = np.random.default_rng(0).integers(0, 256, (9, 8, 10, 3), np.uint8)
STATES = np.arange(18.0).reshape(9, 2)


@pytest.fixture
def buf(path):
    """Two episodes that arrived interleaved. The action tells the row."""
    with dr.open(path) as buf:
        for stream, rows in (("a", slice(0, 2)), ("b", slice(5, 9)), ("a", slice(2, 5))):
            actions = np.arange(9)[rows]
            steps = {"obs": {"state": STATES[rows], "images": {"top": FRAMES[rows]}}}
            steps |= {"action": actions[:, None], "done": actions == 4}
            buf.extend(steps | {"instruction": [f"go {stream}"] * len(actions)}, stream=stream)
        names = {"observation.state": {"names": ["hip", "knee"]}}
        buf.update_metadata({"fps": 10, "dataset": {"features": names}})
        yield buf


def test_items_have_lerobots_keys_windows_and_padding(buf):
    deltas = {"action": [0, 0.1, 0.2], "observation.images.top": [-0.1, 0]}
    dataset = pickle.loads(pickle.dumps(LeRobotDataset(buf, delta_timestamps=deltas)))
    (batch,) = DataLoader(dataset, batch_size=9)
    assert batch["action"][3:6].tolist() == [[3, 4, 4], [4, 4, 4], [5, 6, 7]]
    assert batch["action_is_pad"][3:6].tolist() == [[0, 0, 1], [0, 1, 1], [0, 0, 0]]
    assert batch["observation.images.top_is_pad"][:, 0].nonzero().ravel().tolist() == [0, 5]
    pictures = torch.tensor(FRAMES[[5, 6]].transpose(0, 3, 1, 2)) / 255
    torch.testing.assert_close(batch["observation.images.top"][6], pictures, rtol=0, atol=0)
    torch.testing.assert_close(batch["observation.state"], torch.tensor(STATES).float())
    assert batch["task"] == ["go a"] * 5 + ["go b"] * 4
    assert batch["episode_index"].tolist() == batch["task_index"].tolist() == [0] * 5 + [1] * 4
    assert batch["next.done"].nonzero().ravel().tolist() == [4]
    assert (dataset[-1]["frame_index"], dataset[-1]["timestamp"]) == (3, np.float32(0.3))


def test_the_metadata_describes_a_view(buf):
    meta = LeRobotDataset(buf.view(where="stream=b")).meta
    state = {"dtype": "float64", "shape": (2,), "names": ["hip", "knee"]}
    assert (meta.features["observation.state"], meta.fps) == (state, 10)
    assert (meta.camera_keys, meta.tasks) == (["observation.images.top"], ["go b"])
    np.testing.assert_allclose(
        meta.stats["observation.state"]["q90"], np.quantile(STATES[5:], 0.9, axis=0)
    )
    means = FRAMES[5:].mean(axis=(0, 1, 2)).reshape(3, 1, 1) / 255
    np.testing.assert_allclose(meta.stats["observation.images.top"]["mean"], means, strict=True)


def test_no_window_crosses_a_lost_step(buf):
    buf.delete(buf.episodes[0].ids[2:3])
    dataset = LeRobotDataset(buf, delta_timestamps={"action": [-0.1, 0.1]})
    assert [dataset[row]["action"].tolist() for row in range(4)] == [[0, 1]] * 2 + [[3, 4]] * 2
    assert dataset.meta.episodes["dataset_to_index"] == [2, 4, 8]


def test_times_between_frames_and_unknown_features_are_refused(buf):
    with pytest.raises(dr.UsageError, match="multiples of 1/10"):
        LeRobotDataset(buf, delta_timestamps={"action": [0.05]})
    with pytest.raises(dr.UsageError, match=r"'obs/state'; there are: .*observation\.state"):
        LeRobotDataset(buf, delta_timestamps={"obs/state": [0]})


def test_annotations_are_numbers_of_its_tasks(tmp_path):
    with dr.open(tmp_path / "annotated") as buffer:
        steps = {"action": [0.0, 1.0], "task": ["lift"] * 2}
        buffer.add_episode(steps | {"annotation": {"validity": ["valid", "lift"]}})
    dataset = LeRobotDataset(tmp_path / "annotated")
    texts = [dataset.meta.tasks[dataset[row]["annotation.validity"]] for row in (0, 1)]
    assert texts == ["valid", "lift"]
