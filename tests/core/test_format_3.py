"""The stores of format version 3 open whole and repeat their draws. These tests never change."""

import json
import shutil

import numpy as np
import pytest

import diskreplay as dr
from diskreplay import health
from tests.core import frozen_3 as frozen
from tests.support import cli, need

need("imagecodecs")

KEPT = [*range(20), *range(30, 46)]
either_mode = pytest.mark.parametrize("mode", ["r", "a"])


@pytest.fixture
def folder(tmp_path):
    shutil.unpack_archive(frozen.ARCHIVE, tmp_path)
    return tmp_path


@pytest.mark.parametrize(("name", "mode"), frozen.CASES)
def test_each_verifies_and_repeats_the_known_draws(folder, name, mode):
    assert health.verify(folder / name).ok
    assert (
        frozen.draws(folder, name, mode) == json.loads(frozen.DRAWS.read_text())[f"{name} {mode}"]
    )


@either_mode
def test_depth_labels_and_rates_are_as_they_were_made(folder, mode):
    with dr.open(folder / "master", mode) as buf:
        steps = buf.get(buf.ids())
        assert steps["t"].tolist() == KEPT
        assert np.array_equal(steps["obs/depth"], frozen.takes(KEPT)["obs"]["depth"])
        assert steps["subtask"].tolist() == [frozen.label_of(t) for t in KEPT]
        assert [each.metadata.get("fps") for each in buf.episodes] == [30, 30, 10, None]
    with dr.open(folder / "master", mode, checkpoint="unlabelled") as buf:
        assert buf.get(buf.ids())["subtask"].tolist() == [""] * 40


def test_an_append_still_skips_what_it_brought_and_the_crashed_take_is_marked(folder):
    frozen.record(folder / "rig", [50], 10)
    assert not cli("merge", folder / "rig", folder / "master", "--append").returncode
    with dr.open(folder / "master", "r") as buf:
        assert buf.get(buf.ids())["t"].tolist() == [*KEPT, *range(50, 60)]
        (interrupted,) = buf.episodes.find("interrupted=true")
        assert buf.episodes[interrupted]["t"][0] == 40


def test_the_queue_gives_again_what_was_not_acknowledged(folder):
    with dr.open(folder / "queue") as buf:
        notes = buf.get(buf.ids())["note"].tolist()
        assert notes == [f"note {t}" for t in range(10, frozen.NOTES - 1)] + ["last"]
        assert buf.sample_groups(1, "group", order="oldest")["t"].tolist() == [[*range(10, 15)]]
