"""The real `lerobot-train` command trains from links."""

import os
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from lerobot.datasets.lerobot_dataset import LeRobotDataset
from torch.utils.data import DataLoader

import diskreplay as dr
from diskreplay.cotraining import Mixture, Part
from diskreplay.formats import export_dataset, import_dataset
from diskreplay.integrations.lerobot import link, plugin  # noqa: F401
from tests.support import ROOT, dataset

CAMERA, STEPS = "observation.images.ego_view", 3
TINY_ACT = {"type": "act", "device": "cpu", "push_to_hub": "false", "dim_model": 32, "n_heads": 2}
TINY_ACT |= {"pretrained_backbone_weights": "null", "dim_feedforward": 64, "chunk_size": 8}
TINY_ACT |= {"n_action_steps": 8, "n_encoder_layers": 1, "n_vae_encoder_layers": 1}


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    """The ends of GR00T's episodes."""
    import_dataset(dataset("lerobot-v2-gr00t"), path := tmp_path_factory.mktemp("gr00t") / "store")
    with dr.open(path) as buffer:
        for episode_id in buffer.episodes.ids().tolist():
            buffer.trim(episode_id, -12)
    return path


def train(root, *options, workers=0):
    """The loss of each step."""
    command = [Path(sys.executable).with_name("lerobot-train"), f"--dataset.root={root}", *options]
    command += ["--dataset.repo_id=lab/robot", f"--output_dir={root}-run", f"--steps={STEPS}"]
    command += ["--discover_packages_path=diskreplay.integrations.lerobot", "--batch_size=2"]
    command += [f"--num_workers={workers}", "--log_freq=1", "--save_checkpoint=false"]
    command += [f"--policy.{name}={value}" for name, value in TINY_ACT.items()]
    environment = os.environ | {"PYTHONPATH": str(ROOT)}
    done = subprocess.run(command, capture_output=True, text=True, env=environment)
    losses = [float(loss) for loss in re.findall(r" loss:(\S+)", done.stdout + done.stderr)]
    assert done.returncode == 0 and len(losses) == STEPS, done.stderr[-4000:]
    assert np.isfinite(losses).all()
    return losses


def test_a_linked_store_gives_the_batches_and_losses_of_an_export(store, tmp_path):
    link(store, linked := tmp_path / "link")
    export_dataset(store, exported := tmp_path / "export", "lerobot")
    deltas = {"action": [step / 20 for step in range(8)], CAMERA: [-0.05, 0]}
    for episodes in None, [3, 1]:
        options = {"delta_timestamps": deltas, "episodes": episodes}
        ours = LeRobotDataset("lab/robot", root=linked, return_uint8=True, **options)
        theirs = LeRobotDataset("lab/robot", root=exported, **options)
        assert ours.absolute_to_relative_idx == theirs.absolute_to_relative_idx
        for one, other in zip(DataLoader(ours, 7), DataLoader(theirs, 7), strict=True):
            assert one.pop("task") == other.pop("task") and one[CAMERA].dtype == torch.uint8
            torch.testing.assert_close(one | {CAMERA: one[CAMERA] / 255}, other, rtol=0, atol=0)
    assert train(linked) == train(exported)


def test_act_trains_from_a_linked_view_in_a_spawned_worker(store, tmp_path):
    with dr.open(store, "r") as buffer:
        assert link(buffer.view(episodes=[1, 2, 4]), tmp_path / "link").steps == 36
    train(tmp_path / "link", "--dataset.episodes=[0,2]", workers=1)


def test_act_trains_from_a_linked_mixture_of_two_robots(store, tmp_path):
    import_dataset(dataset("rlds-bridge"), tmp_path / "bridge")
    names = {"obs/image_0": "obs/images/base", "obs/image_1": "obs/images/wrist"}
    parts = [
        Part(store, rename={"obs/images/ego_view": "obs/images/base"}),
        Part(tmp_path / "bridge", fps=5, rename=names | {"language_instruction": "task"}),
    ]
    fields = ["obs/images", "obs/state", "action", "task"]
    with Mixture(parts, fields=fields, fps=10, image_size=(64, 64)) as mixture:
        link(mixture, tmp_path / "link")
    linked = LeRobotDataset("lab/robot", root=tmp_path / "link")
    with dr.open(tmp_path / "bridge", "r") as bridge:
        assert (linked.fps, len(linked)) == (10, 5 * 6 + 2 * len(bridge))
        last = bridge.get(bridge.ids()[-1:])["action"][0]
    np.testing.assert_array_equal(linked[len(linked) - 1]["action"], np.pad(last, (0, 44 - 7)))
    assert linked[len(linked) - 1]["present.action"].tolist() == [True] * 7 + [False] * 37
    assert linked[0]["task"].startswith("pick the")
    train(tmp_path / "link")
