"""GR00T, G1 and Bridge in one mixture, against NumPy on the source files."""

import os
import runpy
import socket
import struct
import subprocess
import sys
import warnings

import numpy as np
import pytest

from diskreplay.cotraining import Mixture, Part
from diskreplay.formats import import_dataset
from tests.support import ROOT, dataset, need

pytestmark = pytest.mark.slow

SOURCES = {"gr00t": "lerobot-v2-gr00t", "g1": "lerobot-v21-g1", "bridge": "rlds-bridge"}
EXAMPLE = ROOT / "docs/examples/cotraining.py"
CHUNK = np.arange(50)
SHIFTS = CHUNK * 2, CHUNK * 3, CHUNK // 2  # From 20, 30 and 5 steps a second to 10.


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    need("av"), need("pyarrow"), need("simplejpeg")
    folder = tmp_path_factory.mktemp("robots")
    for name, source in SOURCES.items():
        with warnings.catch_warnings(action="ignore"):
            import_dataset(dataset(source), folder / name, compression="jpeg", complete_only=True)
    return folder


def lerobot_episodes(name, skip=0):
    for file in sorted(dataset(SOURCES[name]).rglob("episode_*.parquet"))[skip:]:
        table = need("pyarrow.parquet").read_table(file)
        yield tuple(np.array(table[key].to_pylist()) for key in ("observation.state", "action"))


def bridge_episodes():
    """Each list is 10 steps of 7 floats, which follow its key and three short headers."""
    (file,) = dataset(SOURCES["bridge"]).rglob("*.tfrecord-*")
    content, at = file.read_bytes(), 0
    while at < len(content):
        (size,) = struct.unpack_from("<Q", content, at)
        record, at = content[at + 12 : at + 12 + size], at + 16 + size
        keys = b"steps/observation/state", b"steps/action"
        starts = [record.index(key) + len(key) + 9 for key in keys]
        yield tuple(
            np.frombuffer(record, "<f4", 70, s).reshape(10, 7).astype(float) for s in starts
        )


def chunks(episodes, shifts, is_relative):
    """For every step, its state, its absolute and its relative chunk, and which rows are real."""
    parts = []
    for state, action in episodes:
        wanted = np.arange(len(state))[:, None] + shifts
        chunk = action[wanted.clip(0, len(state) - 1)]
        parts.append((state, chunk, chunk - state[:, None] * is_relative, wanted < len(state)))
    return list(map(np.concatenate, zip(*parts, strict=True)))


def normalised(values, real):
    low, high = np.quantile(real, [0.01, 0.99], axis=0)
    return np.divide(2 * values - low - high, high - low, np.zeros_like(values), where=high > low)


def test_values_masks_and_statistics_are_those_of_the_source_files(folder):
    base, relative = "obs/images/base", {"action": "obs/state"}
    renamed = {
        "obs/image_0": base,
        "obs/image_1": "obs/images/wrist",
        "language_instruction": "task",
    }
    parts = [
        Part(folder / "gr00t", share=2, rename={"obs/images/ego_view": base}, relative=relative),
        Part(folder / "g1", rename={"obs/images/cam_high": base}, relative=relative),
        Part(folder / "bridge", fps=5, rename=renamed),
    ]
    fields = ["obs/images", "obs/state", "action", "task"]
    options = {"offsets": {"action": CHUNK}, "fps": 10, "image_size": (224, 224), "seed": 0}
    mixture = Mixture(parts, fields=fields, normalize="quantile", **options)
    batch = mixture.sample(64)
    sources = lerobot_episodes("gr00t"), lerobot_episodes("g1", skip=1), bridge_episodes()
    assert np.bincount(batch["part"]).tolist() == [32, 16, 16]
    for part, episodes in enumerate(sources):
        state, absolute, chunk, real = chunks(episodes, SHIFTS[part], part < 2)
        rows, width = batch["part"] == part, state.shape[1]
        at = batch.ids[rows] % 2**32  # A store's ids count its steps.
        for name, values, pooled in (("obs/state", state, state), ("action", chunk, chunk[real])):
            found = mixture.statistics[part][name]
            expected = [pooled.mean(0), pooled.std(0), *np.quantile(pooled, [0.01, 0.99], axis=0)]
            ours = [found[key] for key in ("mean", "std", "q01", "q99")]
            np.testing.assert_allclose(ours, expected, atol=1e-6)
            assert found["count"] == [len(pooled)] * width
            wanted = normalised(values[at], pooled)
            np.testing.assert_allclose(batch[name][rows][..., :width], wanted, 1e-3, 1e-3)
            assert not batch[name][rows][..., width:].any()
            assert (batch[f"present/{name}"][rows] == (np.arange(44) < width)).all()
        assert np.array_equal(batch.valid["action"][rows], real[at])
        assert (batch["present/obs/images/wrist"][rows] == (part == 2)).all()
        restored = mixture.restore(part, "action", batch["action"][rows], batch["obs/state"][rows])
        np.testing.assert_allclose(restored, absolute[at], atol=1e-5)
    g1 = batch[base][batch["part"] == 1]
    assert not g1[:, :28].any() and not g1[:, 196:].any() and g1[:, 28].any(axis=(1, 2)).all()


def test_the_example_trains_on_two_ranks_and_resumes_on_one(folder, tmp_path):
    torch = need("torch")
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = str(free.getsockname()[1])
    group = {"WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port}
    environ = os.environ | group | {"GLOO_SOCKET_IFNAME": "lo"}
    command = [sys.executable, EXAMPLE, folder, "--save", tmp_path / "resumed", "--steps", "3"]
    ranks = [subprocess.Popen(command, env=environ | {"RANK": rank}) for rank in "01"]
    assert [rank.wait() for rank in ranks] == [0, 0]
    main, early = runpy.run_path(str(EXAMPLE))["main"], torch.load(tmp_path / "resumed")["policy"]
    for name in ("resumed", "unbroken"):
        main(folder, tmp_path / name, 6)
    resumed, unbroken = (torch.load(tmp_path / name)["policy"] for name in ("resumed", "unbroken"))
    torch.testing.assert_close(resumed, unbroken, rtol=0, atol=1e-6)  # Ranks sum in another order.
    assert (resumed["out.bias"] - early["out.bias"]).abs().max() > 1e-4
