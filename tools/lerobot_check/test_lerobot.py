"""LeRobot itself reads our exports, and trains from our dataset."""

import json

import numpy as np
import pytest
import torch
from lerobot.configs.types import NormalizationMode
from lerobot.datasets.factory import resolve_delta_timestamps
from lerobot.datasets.lerobot_dataset import LeRobotDataset as TheirDataset
from lerobot.datasets.sampler import EpisodeAwareSampler
from lerobot.policies.factory import make_policy, make_policy_config, make_pre_post_processors
from torch.utils.data import DataLoader

import diskreplay as dr
from diskreplay.formats import export_dataset, import_dataset
from diskreplay.integrations.lerobot import LeRobotDataset
from tests.formats.lerobots import write_v2
from tests.support import dataset

CAMERA = "observation.images.ego_view"
DELTAS = {"action": [step / 20 for step in range(8)], CAMERA: [-0.05, 0], "next.done": [0, 0.05]}


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    """The ends of three of GR00T's episodes."""
    path = tmp_path_factory.mktemp("gr00t") / "store"
    import_dataset(dataset("lerobot-v2-gr00t"), path)
    with dr.open(path) as buffer:
        for episode_id in (1, 2, 4):
            buffer.trim(episode_id, -30)
        yield buffer.view(episodes=[1, 2, 4])


@pytest.fixture(scope="module")
def export(store, tmp_path_factory):
    export_dataset(store, path := tmp_path_factory.mktemp("export") / "images", "lerobot")
    return path


def act_config(**options):
    small = {"dim_model": 32, "dim_feedforward": 64, "n_heads": 2, "chunk_size": 8}
    small |= {"n_action_steps": 8, "n_encoder_layers": 1, "n_vae_encoder_layers": 1}
    return make_policy_config(
        "act", device="cpu", pretrained_backbone_weights=None, **small, **options
    )


def assert_same_items(ours, theirs, without=()):
    assert len(ours) == len(theirs)
    for row in range(len(ours)):
        one, other = ours[row], theirs[row]
        assert one.keys() == other.keys()
        for key in one.keys() - set(without):
            if isinstance(other[key], str):
                assert one[key] == other[key]
            else:
                torch.testing.assert_close(one[key], other[key], rtol=0, atol=0, msg=key)


def test_our_items_and_metadata_equal_those_of_lerobots_loader(store, export):
    ours = LeRobotDataset(store, delta_timestamps=DELTAS)
    theirs = TheirDataset("lab/gr00t", root=export, delta_timestamps=DELTAS)
    assert_same_items(ours, theirs)
    assert ours[0]["task"].startswith("pick the") and ours[29]["action_is_pad"][1:].all()
    assert (ours.fps, ours.features) == (theirs.fps, theirs.features)
    for key, found in theirs.meta.stats.items():
        for name, value in found.items():
            np.testing.assert_allclose(ours.meta.stats[key][name], value, atol=1e-9, strict=True)


def test_bridge_loads_with_its_instructions_and_depth(tmp_path):
    import_dataset(dataset("rlds-bridge"), tmp_path / "store")
    with dr.open(tmp_path / "store", "r") as buffer:
        view = buffer.view(episodes=buffer.episodes.find("language_instruction~e")[:1])
        export_dataset(view, tmp_path / "out", "lerobot")
        theirs = TheirDataset("lab/bridge", root=tmp_path / "out")
        assert_same_items(LeRobotDataset(view), theirs)
    assert theirs[0]["task"] == theirs[0]["language_instruction"] != ""


def test_lerobot_decodes_an_export_with_video(store, tmp_path):
    export_dataset(store, tmp_path / "out", "lerobot", video=True)
    ours = LeRobotDataset(store)
    theirs = TheirDataset("lab/gr00t", root=tmp_path / "out", video_backend="pyav")
    assert_same_items(ours, theirs, without=[CAMERA, "timestamp"])
    for row in (0, 29, 30, 89):
        assert (ours[row][CAMERA] - theirs[row][CAMERA]).abs().mean() < 0.02


def test_lerobot_normalises_an_export_by_its_quantiles(store, export):
    modes = dict.fromkeys(["STATE", "ACTION"], NormalizationMode.QUANTILES)
    config = act_config(normalization_mapping=modes | {"VISUAL": NormalizationMode.IDENTITY})
    theirs = TheirDataset("lab/gr00t", root=export)
    make_policy(config, ds_meta=theirs.meta)  # This gives the configuration its features.
    prepare, _ = make_pre_post_processors(config, dataset_stats=theirs.meta.stats)
    (batch,) = DataLoader(theirs, batch_size=len(theirs))
    actions = store.get(store.ids(), fields="action")["action"]
    low, high = np.quantile(actions, [0.01, 0.99], axis=0)
    moves = high - low > 1e-2
    expected = 2 * (actions - low)[:, moves] / (high - low)[moves] - 1
    assert moves.sum() > 5
    np.testing.assert_allclose(prepare(batch)["action"][:, moves], expected, atol=1e-3)


def test_act_learns_from_our_dataset(store):
    torch.manual_seed(0)
    config, meta = act_config(), LeRobotDataset(store).meta
    ours = LeRobotDataset(store, delta_timestamps=resolve_delta_timestamps(config, meta))
    policy = make_policy(config, ds_meta=ours.meta).train()
    prepare, _ = make_pre_post_processors(config, dataset_stats=ours.meta.stats)
    spans = meta.episodes["dataset_from_index"], meta.episodes["dataset_to_index"]
    sampler = EpisodeAwareSampler(*spans, episode_indices_to_use=ours.episodes, shuffle=True)
    optimizer, losses = torch.optim.Adam(policy.parameters(), 1e-3), []
    for _, batch in zip(
        range(8), DataLoader(ours, 2, sampler=sampler, num_workers=1), strict=False
    ):
        loss, _ = policy(prepare(batch))
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    assert CAMERA in config.image_features and np.isfinite(losses).all()
    assert np.mean(losses[-2:]) < np.mean(losses[:2])


def test_lerobot_reads_the_language_records_of_an_export(tmp_path):
    call = {"type": "function", "function": {"name": "say"}}
    event = {"role": "user", "content": "stop", "style": "interjection", "camera": None}
    columns = {"language_events": [[], [event | {"tool_calls": [json.dumps(call)]}]]}
    plan = event | {"style": "plan", "timestamp": 0.0, "tool_calls": None}
    columns["language_persistent"] = [[plan]] * 2
    import_dataset(write_v2(tmp_path / "source", [columns]), tmp_path / "store")
    export_dataset(tmp_path / "store", tmp_path / "out", "lerobot")
    item = TheirDataset("lab/language", root=tmp_path / "out")[1]
    assert item["language_persistent"] == [plan]
    assert item["language_events"] == [event | {"tool_calls": [call]}]
