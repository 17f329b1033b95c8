"""The datasets, trainers' saves and references to public names that release 1.0 pickled."""

import pickle
import pkgutil
import zipfile

import pytest

from tests.core import saves
from tests.core.test_saves import DATASETS, EXPECTED, assert_complete, load, unpacked
from tests.support import need
from tests.test_interface import NEEDS

with zipfile.ZipFile(saves.ARCHIVE) as archive:
    NAMES = pickle.loads(archive.read("names.pickle"))


@pytest.fixture
def old(tmp_path):
    return unpacked(tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize("name", DATASETS)
def test_a_pickled_dataset_gives_what_it_gave(old, name):
    need("torch")
    assert saves.outcome(load(old, name)) == EXPECTED[name]


def test_old_datasets_have_every_attribute_that_new_ones_have(old, tmp_path):
    need("torch")
    assert_complete(old, saves.torch_things(tmp_path))


@pytest.mark.parametrize("module", sorted({name.partition(":")[0] for name in NAMES}))
def test_a_pickled_class_or_function_is_todays(module):
    if ".integrations." in module:
        adapter = module.rpartition(".")[2]
        need(NEEDS.get(adapter, adapter))
    for name, pickled in NAMES.items():
        if name.startswith(f"{module}:"):
            assert pickle.loads(pickled) is pkgutil.resolve_name(name)


def test_a_stable_baselines3_save_draws_as_it_did_and_trains_on(old, monkeypatch):
    monkeypatch.chdir(old)
    model = need("stable_baselines3").DQN.load("model.zip", need("gymnasium").make("CartPole-v1"))
    model.load_replay_buffer("sb3.pickle")
    assert model.replay_buffer.size() == 24
    assert model.replay_buffer.sample(5).observations.tolist() == EXPECTED["sb3"]
    model.learning_starts = 0
    model.learn(4, reset_num_timesteps=False)
    assert model.replay_buffer.size() == 28
    model.replay_buffer.close()
