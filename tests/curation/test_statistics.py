"""`statistics`, beside NumPy."""

import warnings

import numpy as np
import pytest

import diskreplay as dr
from diskreplay.formats import import_dataset
from tests.support import dataset, need

SHARES = {"q01": 0.01, "q10": 0.1, "q50": 0.5, "q90": 0.9, "q99": 0.99}


def assert_as_numpy(found, values, tolerance):
    values = values.astype(np.float64)
    assert list(found) == ["count", "min", "max", "mean", "std", *SHARES]
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", RuntimeWarning)
        assert np.array_equal(found["count"], (~np.isnan(values)).sum(axis=0))
        for name in "min", "max", "mean", "std":
            expected = getattr(np, f"nan{name}")(values, axis=0)
            np.testing.assert_allclose(found[name], expected, rtol=1e-7, atol=1e-9, strict=True)
        span = np.nan_to_num(found["max"] - found["min"])
        for name, share in SHARES.items():
            expected = np.nanquantile(values, share, axis=0)
            assert np.array_equal(np.isnan(found[name]), np.isnan(expected))
            assert np.all(np.nan_to_num(np.abs(found[name] - expected)) <= tolerance * span + 1e-9)


@pytest.mark.parametrize(("exact_values", "tolerance"), [(2**21, 0), (500, 0.001)])
def test_each_element_matches_numpy(path, monkeypatch, exact_values, tolerance):
    monkeypatch.setattr("diskreplay.statistics.quantiles.EXACT_VALUES", exact_values)
    monkeypatch.setattr("diskreplay.statistics.quantiles.EXACT_ROWS", 50)
    monkeypatch.setattr("diskreplay.reading.source.BLOCK_BYTES", 2**13)
    rng, count = np.random.default_rng(0), 3000
    joints = rng.normal([0, 1e6, -3, 0, 0, 0], [1, 0.1, 0, 1, 1, 1], (count, 6))
    joints[:, 3] *= np.geomspace(1e-9, 1e3, count)  # Its range keeps growing.
    joints[rng.random(count) < 0.2, 4], joints[:, 5] = np.nan, np.nan
    steps = {
        "joints": joints,
        "chunk": rng.random((count, 4, 3), np.float32),
        "gripper": np.arange(count) % 2 == 0,
        "tick": np.arange(count)[::-1],
    }
    with dr.open(path) as buffer:
        buffer.extend(steps | {"task": ["x"] * count})
        found = buffer.statistics()
        assert list(found) == list(steps)
        for name, values in steps.items():
            assert_as_numpy(found[name], values, tolerance)
        assert_as_numpy(buffer.view(last=100).statistics("tick")["tick"], np.arange(100), tolerance)
        with pytest.raises(dr.UsageError, match="'task' is text"):
            buffer.statistics(["task"])


@pytest.mark.parametrize(
    ("shape", "dtype", "axis"),
    [
        ((12, 10, 3), "uint8", 3),
        ((3, 12, 10), "uint8", 1),
        ((12, 10), "uint16", None),
        ((70, 80, 1), "float32", 3),
    ],
)
def test_a_picture_goes_by_channel(path, shape, dtype, axis):
    pictures = (np.random.default_rng(0).random((30, *shape)) ** 2 * 250).astype(dtype)
    with dr.open(path) as buffer:
        buffer.extend({"camera": pictures})
        found = buffer.statistics()["camera"]
    by_channel = pictures[..., None] if axis is None else np.moveaxis(pictures, axis, -1)
    assert_as_numpy(found, by_channel.reshape(-1, by_channel.shape[-1]), 0)


def test_ragged_values_count_without_their_padding_and_infinities_count(path):
    with dr.open(path, schema={"points": dr.Field((None, 2), "float32")}) as buffer:
        buffer.extend(
            {"points": [np.ones((3, 2)), np.zeros((0, 2)), [[5, 9]]], "x": [1, np.inf, 3]}
        )
        found = buffer.statistics()
    assert_as_numpy(found["points"], np.array([[1, 1], [1, 1], [1, 1], [5, 9]]), 0)
    assert [found["x"][key] for key in ("count", "min", "max", "mean", "q50")] == [
        3,
        1,
        np.inf,
        np.inf,
        3,
    ]


@pytest.mark.slow
@pytest.mark.parametrize(
    "name", ["lerobot-v2-gr00t", "minari-door-human", "diffusion-policy-pusht"]
)
def test_real_datasets_match_numpy(path, name, monkeypatch):
    need("pyarrow"), need("h5py"), need("av")
    monkeypatch.setattr("diskreplay.statistics.quantiles.EXACT_VALUES", 10_000)
    cameras = {"lerobot-v2-gr00t": "observation.images.ego_view", "diffusion-policy-pusht": "img"}
    import_dataset(dataset(name), path, exclude=cameras.get(name, ()))
    with dr.open(path, "r") as buffer:
        steps = buffer.get(buffer.ids())
        for field, found in buffer.statistics().items():
            assert_as_numpy(found, steps[field], 0.01)
