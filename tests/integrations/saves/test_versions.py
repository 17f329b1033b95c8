"""A save is a small versioned dict, which holds none of our private names."""

import pickle
import re

import pytest

import diskreplay as dr
from tests.support import need


def sb3(path):
    need("stable_baselines3")
    from diskreplay.integrations.sb3 import DiskReplayBuffer

    box = need("gymnasium").spaces.Box(0, 1, (2,))
    replay = DiskReplayBuffer(10, box, box, path=path)
    return replay, replay.__getstate__(), replay.__setstate__


def torchrl(path):
    need("torchrl")
    from diskreplay.integrations.torchrl import DiskReplayBuffer

    replay = DiskReplayBuffer(path)
    return replay, replay.storage.state_dict(), replay.storage.load_state_dict


def rllib(path):
    need("ray.rllib")
    from diskreplay.integrations.rllib import DiskEpisodeReplayBuffer

    replay = DiskEpisodeReplayBuffer(path=path)
    return replay, replay.get_state(), replay.set_state


@pytest.mark.parametrize("trainer", [sb3, torchrl, rllib])
def test_a_save_from_a_later_release_is_refused(tmp_path, trainer):
    replay, save, load = trainer(tmp_path / "store")
    replay.close()
    assert save["checkpoint"] in dr.open(save["url"], "r").checkpoints
    with pytest.raises(dr.UsageError, match=r"version 2.*upgrade"):
        load(save | {"version": save["version"] + 1})


def test_a_pickled_stable_baselines3_buffer_names_only_its_public_class(tmp_path):
    replay, _, _ = sb3(tmp_path / "store")
    assert re.findall(rb"diskreplay\.[\w.]+", pickle.dumps(replay)) == [
        b"diskreplay.integrations.sb3"
    ]
    replay.close()
