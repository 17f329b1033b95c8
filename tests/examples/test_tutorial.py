"""The tutorial, run block by block on each of its datasets."""

import json
import re
import shlex
import subprocess
import sys

import h5py
import numpy as np
import pytest

import diskreplay as dr
from tests.support import ROOT, cli, dataset, need_installed

SOURCES = {
    "robot_sim.PickNPlace": "lerobot-v2-gr00t",
    "pusht_cchi_v7_replay.zarr": "diffusion-policy-pusht/pusht_cchi_v7_replay.zarr",
}
BLOCK = re.compile(r"^```(sh|python)\n(.*?)^```", re.DOTALL | re.MULTILINE)


def follow(folder, without):
    for kind, text in BLOCK.findall((ROOT / "docs/tutorial.md").read_text()):
        if kind == "python":
            (folder / "step.py").write_text(text)
            command = [sys.executable, "step.py"]
            results = [subprocess.run(command, cwd=folder, capture_output=True, text=True)]
        else:
            lines = [shlex.split(line)[1:] for line in text.splitlines()]
            results = [cli(*words, cwd=folder) for words in lines if not without & set(words)]
        for result in results:
            assert result.returncode == 0, result.stderr


@pytest.mark.slow
@pytest.mark.parametrize("name", SOURCES)
def test_the_tutorial_runs(tmp_path, name):
    need_installed("torchdata")
    (tmp_path / name).symlink_to(dataset(SOURCES[name]))
    follow(tmp_path, without=SOURCES.keys() - {name})
    with dr.open(tmp_path / "demos", "r", checkpoint="raw") as raw:
        *imported, take = raw.episodes
    assert (take.size, take.metadata) == (60, {"operator": "trainee"})
    kept = []
    for part in ("train", "valid"):
        with dr.open(tmp_path / part, "r") as store:
            kept += [episode["action"].tolist() for episode in store.episodes]
            assert store.schema["obs/embedding"].shape == (8,)
            frames = len(store)
    assert sorted(kept) == sorted(e["action"][5:-5].tolist() for e in imported if e.id != 1)
    info = json.loads((tmp_path / "valid-lerobot/meta/info.json").read_text())
    assert info["total_frames"] == frames
    with h5py.File(tmp_path / "rejected.hdf5") as file:
        assert list(file["data"]) == ["demo_0"]
        np.testing.assert_array_equal(file["data/demo_0/actions"], imported[1]["action"])
