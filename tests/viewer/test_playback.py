import numpy as np
import pytest

import diskreplay as dr
from tests.support import episode
from tests.viewer.client import ask, settled

RGB = np.random.default_rng(0).integers(0, 256, (3, 18, 20, 3), np.uint8)
GREY = RGB[..., :1]
FIRST = RGB.transpose(0, 3, 1, 2)
PICTURES = {
    "grey": (GREY[..., 0], GREY),
    "one channel": (GREY, GREY),
    "rgb": (RGB, RGB),
    "rgba": (np.concatenate([RGB, np.full_like(GREY, 255)], axis=-1), RGB),
    "channels first": (FIRST, RGB),
    "stack of grey": (np.concatenate([~FIRST, FIRST[:, :1]], axis=1), GREY),
    "stack of grey, channels last": (np.concatenate([~RGB, GREY], axis=-1), GREY),
    "stack of rgb in the channels": (np.concatenate([~FIRST, ~FIRST, FIRST], axis=1), RGB),
    "stack of rgb": (np.stack([~RGB, RGB], axis=1), RGB),
    "0 to 1": ((FIRST / 255).astype(np.float16), RGB),
    "-1 to 1": (RGB / 127.5 - 1, RGB),
    "0 to 255": (RGB.astype(np.float32), RGB),
    "depth": (GREY.astype(np.uint16) * 10 + 300, GREY),
    "mask": (GREY > 99, (GREY > 99) * 255),
    "grid codes": (RGB % 6, RGB % 6 * 51),
    "some nan": (np.where(GREY > 99, np.nan, GREY / 255), np.where(GREY > 99, 0, GREY)),
    "all nan": (GREY * np.nan, GREY * 0),
}


def open_episode(serve, path, steps, **options):
    with dr.open(path, **options) as buf:
        buf.add_episode(steps)
    viewer = serve(path)
    found = ask(viewer, "episode", id=0)
    return found, lambda name, **more: ask(viewer, name, key=found["key"], **more)


def test_every_picture_layout_gives_the_same_pixels(serve, path):
    steps = {"cameras": {name: stored for name, (stored, _) in PICTURES.items()}}
    found, fetch = open_episode(serve, path, steps)
    assert len(found["panels"]) == len(PICTURES)
    for panel in found["panels"]:
        pixels = np.frombuffer(fetch("frames", field=panel["name"]), np.uint8)
        pixels = pixels.reshape(-1, panel["height"], panel["width"], panel["depth"])
        expected = PICTURES[panel["name"].removeprefix("cameras/")][1]
        np.testing.assert_array_equal(pixels, expected, panel["name"])


def test_a_huge_camera_is_thinned(serve, path):
    frames = np.random.default_rng(0).integers(0, 256, (1, 33, 2047), np.uint8)
    found, fetch = open_episode(serve, path, {"obs": frames})
    assert (found["panels"][0]["height"], found["panels"][0]["width"]) == (17, 1024)
    assert fetch("frames", field="obs") == frames[:, ::2, ::2].tobytes()


def test_each_kind_of_field_gets_its_panel_and_exact_values(serve, path):
    steps = {
        "say": ["", "é" * 20_003],
        "edges": [np.zeros((0, 2), int), np.array([[1, 2], [3, 4]])],
        "nothing": np.zeros((2, 0)),
        "big": np.array([2**63 - 1, 2**53 + 1]),
        "wave": np.array([3 + 4j, 0]),
        "obs": (np.arange(54.0).reshape(3, 9, 2), np.array([True, False, True])),
        "terminated": [False, True],
    }
    found, fetch = open_episode(serve, path, steps, schema={"edges": dr.Field((None, 2), int)})
    assert {panel["name"]: panel["kind"] for panel in found["panels"]} == {
        **dict.fromkeys(["obs/0", "obs/1", "big", "wave"], "plot"),
        **dict.fromkeys(["say", "edges"], "text"),
    }
    assert fetch("values", field="big") == [[str(2**63 - 1)], [str(2**53 + 1)]]
    assert fetch("values", field="obs/0", line=16) == [["16", "17"], ["34", "35"], ["52", "53"]]
    assert fetch("values", field="obs/1") == [["true"], ["false"], ["true"]]
    assert fetch("series", field="wave", stop=2)["low"] == [[5, 0]]
    assert fetch("texts", field="edges") == ["n = 0: []", "n = 2: [[1, 2], [3, 4]]"]
    assert fetch("texts", field="say") == ["", "é" * 20_000 + "… (3 more characters)"]


@pytest.mark.parametrize("piece", [777, 2**17])
def test_a_long_plot_keeps_every_spike(serve, path, monkeypatch, piece):
    monkeypatch.setattr("diskreplay.viewer.sources.PIECE_STEPS", piece)
    values = np.random.default_rng(0).normal(size=(60_000, 2))
    values[[5, 31_234], 0] = np.nan, np.inf
    _, fetch = open_episode(serve, path, {"obs": values})
    series = fetch("series", field="obs", stop=60_000)
    runs = np.ma.masked_invalid(values).T.reshape(2, 600, 100)
    assert (series["low"], series["high"]) == (runs.min(2).tolist(), runs.max(2).tolist())
    assert fetch("not_finite")["obs"]["count"] == 2
    zoomed = fetch("series", field="obs", start=4, stop=7)
    assert (zoomed["step"], zoomed["low"][0]) == ([4, 5, 6], [values[4, 0], None, values[6, 0]])


def test_eviction_never_shifts_the_steps_of_an_opened_episode(serve, path):
    with dr.open(path, capacity=10) as buf:
        buf.add_episode(episode(0, 10))
        buf.flush()
        viewer = serve(path)
        key = ask(viewer, "episode", id=0)["key"]
        buf.add_episode(episode(50, 3))
    settled(viewer, episodes=2)
    ask(viewer, "values", 410, key=key, field="action")
    assert ask(viewer, "values", key=key, field="action", start=8) == [["8"], ["9"]]
    assert ask(viewer, "episode", id=0)["length"] == 7
    ask(viewer, "episode", 410, id=5)


def test_nan_is_counted_in_every_kind_of_field(serve, path, monkeypatch):
    monkeypatch.setattr("diskreplay.viewer.playback._MAX_SEARCHED_BYTES", 1000)
    steps = {
        "wave": np.array([0, complex(1, np.inf), 0]),
        "points": [np.zeros(0), np.ones(4), np.array([np.nan, 1, np.nan])],
        "depth": np.zeros((3, 16, 16)),
        "clean": np.ones(3),
    }
    _, fetch = open_episode(serve, path, steps, schema={"points": dr.Field((None,), float)})
    assert fetch("not_finite") == {
        "wave": {"count": 1, "marked": [1], "steps": [1], "lines": [0]},
        "points": {"count": 2, "marked": [2], "steps": [2], "lines": [0]},
        "depth": None,
    }


def test_a_flood_of_nan_is_counted_in_full_and_hides_no_lone_one(serve, path):
    values = np.ones((20_000, 3))
    values[:9000], values[17_777, 2] = np.nan, np.nan
    found = open_episode(serve, path, {"obs": values})[1]("not_finite")["obs"]
    assert found["count"] == 27_001 and len(found["marked"]) <= 2000
    assert (found["steps"][-1], found["lines"][-1]) == (17_777, 2)


@pytest.mark.parametrize(
    "names", [["x", "y"], [["x", "y"]], {"motors": ["x", "y"]}, {"y": 1, "x": 0}]
)
def test_joint_names_come_in_any_form_and_from_a_first_episode_too(serve, path, names):
    about = {"dataset": {"features": {"observation.state": {"names": names}, "action": None}}}
    with dr.open(path) as buf:
        buf.add_episode(episode(0, 2), metadata=about)
        buf.add_episode(episode(0, 2))
    key = ask(viewer := serve(path), "episode", id=1)["key"]
    assert ask(viewer, "series", key=key, field="obs", stop=2)["names"] == ["x", "y"]
    assert ask(viewer, "series", key=key, field="action", stop=2)["names"] == [""]
