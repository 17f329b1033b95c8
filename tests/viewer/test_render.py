import json

import numpy as np
import pytest

import diskreplay as dr
from diskreplay.viewer import render
from tests.support import cli, episode, need

av = need("av")
Image, ImageSequence = need("PIL.Image"), need("PIL.ImageSequence")

RANDOM = np.random.default_rng(0)
COLOURS = RANDOM.integers(0, 256, (200, 3), np.uint8)
FRONT = COLOURS[RANDOM.integers(0, 200, (12, 21, 25))]
WRIST = RANDOM.integers(0, 256, (12, 17, 19), np.uint8)


@pytest.fixture
def store(path):
    with dr.open(path) as buf:
        for part, reward in [
            (slice(0, 3), 1),
            (slice(3, 5), 9),
            (slice(5, 10), 1),
            (slice(10, 12), 0),
        ]:
            obs = {"front": FRONT[part], "wrist": WRIST[part], "joints": WRIST[part, 0]}
            buf.add_episode({"obs": obs, "reward": np.full(len(FRONT[part]), reward)})
    return path


def read_gif(file):
    with Image.open(file) as gif:
        frames = [
            (np.array(f.convert("RGB")), f.info["duration"]) for f in ImageSequence.Iterator(gif)
        ]
    return np.stack([frame for frame, _ in frames]), [duration for _, duration in frames]


def test_a_gif_has_the_stored_pixels_and_the_chosen_pace(store, tmp_path, monkeypatch):
    monkeypatch.setattr("diskreplay.viewer.sources.PIECE_STEPS", 2)
    render(store, tmp_path / "a.gif", episode=2, fields="obs/front", fps=10, scale=2)
    frames, durations = read_gif(tmp_path / "a.gif")
    np.testing.assert_array_equal(frames, FRONT[5:10].repeat(2, axis=1).repeat(2, axis=2))
    assert durations == [100] * 5


def test_a_gif_stores_only_changes_and_keeps_a_colour_that_shows_once(path, tmp_path):
    frames = np.tile(FRONT[0], (100, 3, 3, 1))
    frames[np.arange(100), 5, np.arange(100) % 75] = FRONT[0, 0, 0]
    frames[33, 9, 9] = 1, 2, 3
    with dr.open(path) as buf:
        buf.add_episode({"obs": frames})
    assert render(path, tmp_path / "a.gif", scale=1)["bytes"] < frames[..., 0].size / 10
    np.testing.assert_array_equal(read_gif(tmp_path / "a.gif")[0], frames)


def test_a_shrunk_gif_averages_its_pixels(path, tmp_path):
    with dr.open(path) as buf:
        buf.add_episode({"obs": np.tile(np.uint8([[40, 80], [120, 160]]), (2, 10, 10))})
    render(path, tmp_path / "a.gif", scale=0.5)
    np.testing.assert_array_equal(read_gif(tmp_path / "a.gif")[0], np.full((2, 10, 10, 3), 100))


def test_grey_stays_exact_in_a_gif(store, tmp_path):
    render(store, tmp_path / "a.gif", fields=["obs/wrist"], scale=1)
    np.testing.assert_array_equal(
        read_gif(tmp_path / "a.gif")[0], WRIST[:3, ..., None].repeat(3, -1)
    )


def test_an_mp4_has_all_cameras_side_by_side(path, tmp_path):
    shades = np.arange(20, dtype=np.uint8)[:, None, None] * 12
    red = np.zeros((20, 3, 33, 32), np.float32)
    red[:, 0] = 1
    with dr.open(path) as buf:
        buf.add_episode({"left": shades * np.ones((33, 31), np.uint8), "right": red})
    report = render(path, tmp_path / "a.mp4", fps=12.5, scale=1)
    with av.open(report["path"]) as video:
        assert video.streams.video[0].average_rate == 12.5
        frames = np.stack([frame.to_ndarray(format="rgb24") for frame in video.decode(video=0)])
    assert frames.shape == (20, 34, 64, 3)
    np.testing.assert_allclose(frames[:, 16, 12, 1], shades.ravel(), atol=6)
    np.testing.assert_allclose(frames[:, 16, 50], [[255, 0, 0]] * 20, atol=10)


def test_episodes_are_chosen_by_name(store, tmp_path):
    expected = {"first": 0, "best": 1, "longest": 2, "last": 3, "worst": 3}
    for name, number in expected.items():
        assert render(store, tmp_path / f"{name}.gif", episode=name, scale=1)["episode"] == number


@pytest.mark.parametrize(
    ("name", "options", "cause"),
    [
        ("a.avi", {}, ".gif or .mp4"),
        ("no/a.gif", {}, "no folder"),
        ("a.gif", {"episode": 4}, "no episode 4"),
        ("a.gif", {"episode": "nicest"}, "nicest"),
        ("a.gif", {"fields": "obs/joints"}, r"shape \(19,\).*obs/front, obs/wrist"),
        ("a.gif", {"fields": "side"}, "does not exist"),
        ("a.gif", {"fps": 60}, "fps"),
        ("a.mp4", {"fps": float("nan")}, "fps"),
        ("a.mp4", {"scale": 0}, "scale"),
    ],
)
def test_a_bad_request_is_refused_and_writes_nothing(store, tmp_path, name, options, cause):
    with pytest.raises(dr.UsageError, match=cause):
        render(store, tmp_path / name, **options)
    assert list(tmp_path.iterdir()) == [store]


def test_a_store_without_steps_or_pictures_is_refused(path, tmp_path):
    with dr.open(path) as buf:
        with pytest.raises(dr.NotEnoughData):
            render(path, tmp_path / "a.gif")
        buf.add_episode(episode(0, 3))
    with pytest.raises(dr.UsageError, match=r"no field holds pictures \(obs \(2,\)"):
        render(path, tmp_path / "a.gif")


def test_an_old_file_outlives_a_refusal_and_an_interruption(store, tmp_path):
    def interrupt(done, total):
        raise KeyboardInterrupt

    (file := tmp_path / "a.mp4").write_text("old")
    with pytest.raises(dr.UsageError, match="exists"):
        render(store, file)
    with pytest.raises(KeyboardInterrupt):
        render(store, file, overwrite=True, progress=interrupt)
    assert (file.read_text(), set(tmp_path.iterdir())) == ("old", {file, store})


def test_the_command_replaces_a_file_only_when_told_to(store, tmp_path):
    (file := tmp_path / "a.gif").write_text("old")
    command = "render", store, file, "--episode", 1, "--field", "obs/wrist", "--json"
    refused = cli(*command)
    assert (refused.returncode, file.read_text()) == (1, "old") and "--yes" in refused.stderr
    report = json.loads(cli(*command, "--yes").stdout)
    assert (report["episode"], report["frames"]) == (1, 2)
    assert read_gif(file)[0].shape == (2, 17 * 16, 19 * 16, 3)
