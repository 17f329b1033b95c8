"""No file that a trainer saves holds a credential, however it was given."""

import base64
import json
import os
import pickle
import re
import zipfile
from copy import deepcopy
from pathlib import Path

import pytest

from tests.integrations.ray.isolation import cluster, isolated
from tests.integrations.saves.freeze import small
from tests.integrations.trainers.snippets import run, run_here, snippet
from tests.s3 import moto_server
from tests.support import need

__all__ = ["moto_server"]

SECRET = "open-sesame"


class Signer:
    key = None


def leaks(place, secret=SECRET):
    """The files that have the secret, also within an archive or as a pickle in base 64."""
    files = [each for each in (Path(place), *Path(place).rglob("*")) if each.is_file()]
    assert files
    return [file for file in files if any(secret.encode() in part for part in contents(file))]


def contents(file):
    parts = [file.read_bytes()]
    if zipfile.is_zipfile(file):
        with zipfile.ZipFile(file) as archive:
            parts += [archive.read(name) for name in archive.namelist()]
    pickles = re.findall(rb'":serialized:": "([^"]*)"', b"".join(parts))
    return [*parts, *map(base64.b64decode, pickles)]


@pytest.fixture(params=["options", "url"])
def access(request, moto_server, monkeypatch):
    """A new store in a bucket, to which the environment gives no credentials."""
    url, options = moto_server.new_url(), {"endpoint_url": moto_server.endpoint}
    monkeypatch.delenv("AWS_ACCESS_KEY_ID")
    monkeypatch.delenv("AWS_SECRET_ACCESS_KEY")
    if request.param == "url":
        return {"path": url.replace("://", f"://testing:{SECRET}@"), "storage_options": options}
    return {"path": url, "storage_options": options | {"key": "testing", "secret": SECRET}}


def dqn(settings):
    algorithm = need("stable_baselines3").DQN
    from diskreplay.integrations.sb3 import DiskReplayBuffer

    buffer = {"replay_buffer_class": DiskReplayBuffer, "replay_buffer_kwargs": settings}
    return algorithm("MlpPolicy", "CartPole-v1", policy_kwargs={"net_arch": []}, **buffer)


def test_stable_baselines3_saves_none_and_resumes_with_those_it_was_given(access, tmp_path):
    given = deepcopy(access)
    model = dqn(given).learn(8)
    model.save(tmp_path / "model")
    model.save(tmp_path / "whole", include=["replay_buffer"])
    model.save_replay_buffer(tmp_path / "replay")
    model.replay_buffer.close()
    model = type(model).load(tmp_path / "model", model.env)
    model.load_replay_buffer(tmp_path / "replay")
    model.learn(4, reset_num_timesteps=False).save(tmp_path / "again")
    assert model.replay_buffer.size() == 12
    model.replay_buffer.close()
    assert not leaks(tmp_path) and given == access


@pytest.mark.slow
@pytest.mark.parametrize("access", ["options"], indirect=True)
def test_another_process_is_told_how_to_give_them(access, tmp_path):
    model = dqn(access).learn(8)
    model.save(tmp_path / "model")
    model.replay_buffer.close()
    code = """
import os
import pytest
from stable_baselines3 import DQN
import diskreplay as dr

with pytest.raises(dr.StorageError, match="Give them through the environment"):
    DQN.load("model").replay_buffer.size()
os.environ.update(AWS_ACCESS_KEY_ID="testing", AWS_SECRET_ACCESS_KEY="testing")
print(DQN.load("model").replay_buffer.size())
"""
    assert run(code, tmp_path) == "8"


def test_every_form_of_secret_is_left_out_and_the_other_options_stay(tmp_path):
    (signer := Signer()).key = SECRET
    plain = {"anon": False, "token": "anon", "config_kwargs": {"signature_version": "s3v4"}}
    secrets = {
        "client_kwargs": {"aws_session_token": SECRET, "region_name": "north"},
        "endpoint_url": f"http://user:{SECRET}@127.0.0.1:9",
        "connection_string": f"AccountKey={SECRET}",
        "credential": {"private": [SECRET]},
        "headers": {"X-Door": SECRET},
        "sas_token": SECRET.encode(),
        "session": signer,
    }
    model = dqn({"path": str(tmp_path / "store"), "storage_options": plain | secrets})
    model.save(tmp_path / "model")
    assert not leaks(tmp_path)
    saved = json.loads(zipfile.ZipFile(tmp_path / "model.zip").read("data"))
    left = {"client_kwargs": {"region_name": "north"}, "endpoint_url": "http://127.0.0.1:9"}
    assert saved["replay_buffer_kwargs"]["storage_options"].items() >= (plain | left).items()


def test_torchrl_saves_none(access, tmp_path):
    need("torchrl")
    settings = f"{access['path']!r}, storage_options={access['storage_options']!r},"
    code = snippet("trainers.md", "DQNTrainer").replace('"cartpole",', settings)
    saving = 'replay.dumps("dump"); torch.save(replay.state_dict(), "state"); replay.close()'
    run_here(code.replace("replay.close()", saving), tmp_path)
    assert {each.name for each in tmp_path.iterdir()} == {"dqn", "dump", "state"}
    assert not leaks(tmp_path)


def test_torchrl_loads_a_save_with_those_it_was_given(access):
    need("torchrl")
    from diskreplay.integrations.torchrl import DiskReplayBuffer

    replay = DiskReplayBuffer(**access)
    replay.store.add(action=1)
    state = replay.state_dict()
    replay.store.add(action=2)
    replay.load_state_dict(state)
    assert replay[:]["action"].tolist() == [1]
    replay.close()


def test_an_rllib_config_holds_none_and_its_buffer_has_them(access):
    need("ray.rllib")
    from ray.rllib.algorithms.dqn import DQNConfig

    from diskreplay.integrations.rllib import DiskEpisodeReplayBuffer, on_disk

    given = deepcopy(access)
    config = on_disk(DQNConfig(), **given)
    moved = on_disk(config, f"{config.replay_buffer_config['path']}-moved")
    settings = [each.replay_buffer_config for each in (config, moved)]
    assert SECRET.encode() not in pickle.dumps(settings) and given == access
    # Credentials in a URL belong to that URL alone.
    for each in settings[: 1 if SECRET in access["path"] else 2]:
        replay = DiskEpisodeReplayBuffer(path=each["path"], storage_options=each["storage_options"])
        state = replay.get_state()
        assert replay.store.url == state["url"] == each["path"]
        replay.close()


@pytest.mark.timeout(900)
@isolated
def test_rllib_checkpoints_hold_none(tmp_path):
    need("ray.rllib")
    from ray.rllib.algorithms.dqn import DQNConfig

    from diskreplay.integrations.rllib import on_disk

    given = {"path": str(tmp_path / "store"), "capacity": 99, "storage_options": {"secret": SECRET}}
    by_type = {"type": "diskreplay.integrations.rllib.DiskEpisodeReplayBuffer", **given}
    configs = on_disk(DQNConfig(), **given), DQNConfig().training(replay_buffer_config=by_type)
    with cluster():
        for number, config in enumerate(configs):
            algorithm = small(config).build_algo()
            result = algorithm.train()
            algorithm.save_to_path(os.path.abspath(tmp_path / str(number)))
            algorithm.local_replay_buffer.close()
            algorithm.stop()
            assert SECRET not in str(result)
    assert not leaks(tmp_path)
    assert configs[1].replay_buffer_config["storage_options"] == {"secret": SECRET}
