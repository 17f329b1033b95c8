"""The LeRobot that reads v2.1 finds in our exports what it finds in their sources."""

import os
import subprocess
from pathlib import Path

import numpy as np
import pytest

import diskreplay as dr
from diskreplay.formats import export_dataset, import_dataset
from tests.support import dataset
from tools.lerobot_check.sources import FILMED, loadable

pytestmark = pytest.mark.timeout(900)


def items_of(root):
    script, saved = Path(__file__).with_name("items.py"), root.with_suffix(".npz")
    python = Path(os.environ["DISKREPLAY_LEROBOT21_VENV"]) / "bin/python"
    subprocess.run([python, script, root, saved], check=True, env=os.environ | {"PYTHONPATH": ""})
    return dict(np.load(saved))


@pytest.mark.parametrize("name", FILMED)
def test_an_export_has_the_items_of_its_source(tmp_path, name):
    import_dataset(dataset(name), tmp_path / "store", complete_only=True)
    export_dataset(tmp_path / "store", tmp_path / "export", "lerobot-v2.1")
    source, camera = loadable(name, tmp_path / "source")
    theirs, ours = items_of(source), items_of(tmp_path / "export")
    errors = np.abs(np.int16(ours[camera]) - theirs.pop(camera)).mean(axis=(1, 2, 3))
    print(f"{name}: {len(ours['index'])} rows; pixels differ by {errors.mean():.2f} of 255")
    assert errors.max() < 3
    np.testing.assert_allclose(ours["timestamp"], theirs.pop("timestamp"), atol=1e-4)
    np.testing.assert_array_equal(ours["index"], np.arange(len(theirs.pop("index"))))
    for key, values in theirs.items():
        np.testing.assert_array_equal(ours[key], values, err_msg=key, strict=True)


def test_a_fractional_rate_an_odd_size_and_depth_load(tmp_path):
    shades = np.arange(0, 200, 5, np.uint8)
    images = {"top": np.broadcast_to(shades[:, None, None, None], (40, 33, 47, 3))}
    images["depth"] = np.ones((40, 16, 16, 1), np.uint16)
    with dr.open(tmp_path / "store") as buffer:
        for task in ("up", "down"):
            buffer.add_episode(
                {"obs": {"images": images}, "action": shades}, metadata={"task": task}
            )
    export_dataset(tmp_path / "store", tmp_path / "export", "lerobot-v2.1", fps=29.97)
    items = items_of(tmp_path / "export")
    assert items["task"].tolist() == ["up"] * 3 + ["down"] * 2
    np.testing.assert_allclose(
        items["observation.images.top"][:, 0, 0, 0], items["action"][::16], atol=3
    )
