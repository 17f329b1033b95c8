"""What release 1.0 pickled loads, and does what it did there.

The pickles that need extras are tested in tests/integrations/test_saves.py.
"""

import dataclasses
import json
import pickle
import shutil
import zipfile

import pytest

import diskreplay as dr
from diskreplay.legacy import Unpickled
from tests.core import saves

with zipfile.ZipFile(saves.ARCHIVE) as archive:
    EXPECTED = json.loads(archive.read("expected.json"))
DATASETS = [name for name in EXPECTED if "dataset" in name]
CORE = [name for name in EXPECTED if name not in [*DATASETS, "sb3"]]


@pytest.fixture
def old(tmp_path):
    return unpacked(tmp_path)


def unpacked(tmp_path):
    """A folder with the frozen stores, and with pickles that name them there."""
    shutil.unpack_archive(saves.ARCHIVE, folder := tmp_path / "old")
    for file in folder.glob("*.pickle"):
        file.write_bytes(saves.moved(file.read_bytes(), saves.FOLDER, folder))
    return folder


def load(folder, name):
    return pickle.loads((folder / f"{name}.pickle").read_bytes())


def lacking(old, new, path, seen):
    """The attributes of a new object, at any depth, that its older counterpart does not have."""
    if id(new) in seen:
        return
    seen.add(id(new))
    if isinstance(new, list | tuple) and isinstance(old, list | tuple):
        for at, pair in enumerate(zip(old, new, strict=False)):
            yield from lacking(*pair, f"{path}[{at}]", seen)
    elif type(new).__module__.startswith("diskreplay.") and type(old) is type(new):
        for name, value in vars(new).items():
            if hasattr(old, name):
                yield from lacking(getattr(old, name), value, f"{path}.{name}", seen)
            else:
                yield f"{path}.{name}"


def assert_complete(old, things):
    """An attribute that is added to a pickled class needs a default, for the older pickles."""
    for name, thing in things.items():
        twin = pickle.loads(pickle.dumps(thing))
        assert list(lacking(load(old, name), twin, name, set())) == []


@pytest.mark.parametrize("name", CORE)
def test_a_pickle_does_what_it_did_and_can_be_pickled_again(old, name):
    assert saves.outcome(load(old, name)) == EXPECTED[name]
    assert saves.outcome(pickle.loads(pickle.dumps(load(old, name)))) == EXPECTED[name]


def test_a_view_still_covers_its_own_steps(old):
    view = load(old, "view")
    assert sorted(view.sample(8)["action"]) == [104, 105, *range(120, 126)]


def test_old_objects_have_every_attribute_that_new_ones_have(old, tmp_path):
    things = saves.core_things(tmp_path)
    assert_complete(old, things)
    for name in ("options", "reports"):
        assert load(old, name) == things[name]
    assert list(map(hash, load(old, "options"))) == list(map(hash, things["options"]))


def test_a_dataclass_that_has_grown_gets_its_defaults(old, monkeypatch):
    @dataclasses.dataclass(frozen=True)
    class Grown(Unpickled):
        unit: str
        weight: float = 2.0
        keys: list = dataclasses.field(default_factory=list)

    assert issubclass(dr.Reservoir, Unpickled)
    monkeypatch.setattr("diskreplay.options.Reservoir", Grown)
    assert load(old, "options")[1] == Grown("episode", 2.0, [])
