"""A store of format version 1 opens whole and repeats its draws. These tests never change."""

import json
import shutil

import numpy as np
import pytest

import diskreplay as dr
from tests.core import frozen
from tests.support import cli


@pytest.fixture
def store(path):
    shutil.unpack_archive(frozen.ARCHIVE, path)
    return path


@pytest.mark.parametrize(
    ("checkpoint", "times"),
    [(None, [*range(50, 100), *range(102, 200)]), ("early", list(range(120)))],
)
def test_every_value_is_what_was_added(store, checkpoint, times):
    with dr.open(store, "r", checkpoint=checkpoint) as buf:
        assert buf.ids().tolist() == times
        assert buf.priorities(times).tolist() == [1 + t % 4 for t in times]
        batch = buf.get(times)
    assert batch["value"].tolist() == [t / 4 * (t < 120) for t in times]
    for row, t in enumerate(times):
        added = dr.Batch(frozen.step(t))
        assert np.array_equal(batch["edges"][row, : batch.lengths["edges"][row]], added["edges"])
        parts = [f"{side}/{part}" for side in ("obs", "next_obs") for part in ("image", "state")]
        for name in [*parts, "action", "reward", "terminated", "truncated", "note", "depth"]:
            assert np.array_equal(batch[name][row], added[name]), name


def test_it_verifies_and_keeps_its_settings(store):
    assert cli("verify", store).returncode == 0
    with dr.open(store, "r") as buf:
        assert (buf.capacity, buf.sampler) == (150, dr.Prioritized(beta_steps=10))
        assert buf.checkpoints == {"early": {"updates": 3}}


@pytest.mark.parametrize("name", ["newest", "early"])
def test_it_resumes_to_the_known_draws(store, name):
    expected = json.loads(frozen.DRAWS.read_text())[name]
    found = frozen.draws(store, None if name == "newest" else name)
    assert found.keys() == expected.keys()
    for key, values in expected.items():
        assert found[key] == (pytest.approx(values) if "inexact" in key else values), key
