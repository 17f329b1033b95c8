"""The player, in Chromium."""

import re

import numpy as np
import pytest

import diskreplay as dr
from tests.support import episode, need
from tests.viewer.client import until
from tests.viewer.page import (
    RED,
    expect,
    expect_address,
    expect_episode,
    expect_step,
    field,
    film,
    labels_drawn,
    pixels_of,
    write,
)


def test_a_slow_first_episode_is_said_to_be_opening(page, serve, path):
    with dr.open(path) as buf:
        buf.add_episode(film(3))
    held = []
    page.route(re.compile(r"/episode\?"), lambda route: held.append(route), times=1)
    page.goto(serve(path).url)
    expect(page.locator("#episode-name")).to_have_text("Opening episode 0…")
    while not held:
        page.wait_for_timeout(20)
    held[0].continue_()
    expect_episode(page, 0)


def test_all_panels_share_one_cursor(page, serve, path):
    with dr.open(path) as buf:
        buf.add_episode(film(1001))
    page.goto(serve(path).url)
    expect_step(page, 0)
    moves = {"ArrowRight": 1, "Shift+ArrowRight": 11, "End": 1000, "ArrowLeft": 999, "Home": 0}
    for key, step in moves.items():
        page.keyboard.press(key)
        expect_step(page, step)
    page.fill("#seek", "700")
    expect_step(page, 700)
    cursor = field(page, "reward", ".cursor").bounding_box()
    page.fill("#seek", "100")
    expect_step(page, 100)
    page.mouse.click(cursor["x"], cursor["y"] + 20)
    expect(page.locator("#step-number")).to_have_value(re.compile("^(69[89]|70[012])$"))
    page.fill("#seek", "300")
    for _ in range(5):
        page.keyboard.press("+")
    page.get_by_label("Next values").click()
    expect(field(page, "obs/joints", ".values span")).to_have_text(["300.8", "300.9"])
    page.fill("#seek", "900")
    expect_step(page, 900)
    page.select_option("#speed", "60")
    expect_address(page, episode=0, step_id=900, zoom=32, line="obs/joints:8", speed=60)
    page.reload()
    expect_step(page, 900)
    expect(field(page, "obs/joints", ".values span")).to_have_text(["900.8", "900.9"])
    expect(page.locator("#speed")).to_have_value("60")
    expect(page.locator("#zoom-out")).to_be_enabled()


def test_stored_markup_stays_text(page, serve, tmp_path):
    markup = '<img src=x onerror="document.title=1"><b id=bold>'
    with dr.open(tmp_path / markup) as buf:
        buf.add_episode({markup: [markup], "x": [np.nan]}, stream=markup, metadata={markup: markup})
    page.goto(serve(tmp_path / markup).url)
    expect_episode(page, 0)
    expect(page.locator("#rows tr")).to_have_count(1)
    for place in (
        "#title",
        "td.stream",
        "td.tags",
        "#episode-facts",
        "#tags",
        "#metadata",
        "#panels h3",
        "#panels p",
    ):
        assert markup in page.locator(place).first.text_content()
    assert page.locator("#bold, main img").count() == 0
    expect(field(page, "x", ".warning")).to_have_text("1 NaN or infinite")


def test_extreme_values_and_many_fields_are_drawn(page, serve, path):
    steps = {f"f{number}": [number, 1e-320] for number in range(30)}
    with dr.open(path) as buf:
        buf.add_episode({"wide": [-1.7e308, 1.7e308], "reward": [np.inf, -np.inf], **steps})
    page.goto(serve(path).url)
    expect(field(page, "wide", ".values")).to_have_text("-1.7e+308")
    page.click("#more")
    expect(field(page, "f29", ".values")).to_have_text("29")


def click_warning(page, text):
    page.locator("#not-finite").get_by_role("button", name=text, exact=True).click()


def test_one_nan_among_5000_steps_is_marked_counted_and_one_click_away(page, serve, path):
    values = np.sin(np.arange(5000) / 99)
    values[3210] = np.nan
    page.goto(serve(write(path, {"action": values})).url)
    click_warning(page, "action: 1 NaN or infinite")
    expect(page.locator("#step-number")).to_have_value("3210")
    expect(field(page, "action", ".values")).to_have_text("nan")
    columns, _ = pixels_of(field(page, "action", "canvas"), RED)
    cursor = field(page, "action", ".cursor").evaluate("cursor => cursor.offsetLeft")
    assert len(columns) and np.abs(columns - cursor).max() <= 4


def test_a_nan_in_a_line_or_a_field_that_is_out_of_sight_is_one_click_away(page, serve, path):
    joints, camera, late = np.ones((9, 44)), np.zeros((9, 16, 16)), np.zeros(9)
    joints[3, 40], joints[7, 9], camera[5, :2], late[2] = np.nan, np.inf, np.nan, -np.inf
    others = {f"f{number}": np.zeros(9, int) for number in range(24)}
    page.goto(serve(write(path, {"obs": joints, "depth": camera, **others, "late": late})).url)
    for step, line, value in [(3, 40, "nan"), (7, 9, "inf"), (3, 40, "nan")]:
        click_warning(page, "obs: 2 NaN or infinite")
        expect(page.locator("#step-number")).to_have_value(str(step))
        expect(field(page, "obs", f'[data-line="{line}"]')).to_have_text(value)
    click_warning(page, "depth: 32 NaN or infinite")
    expect(page.locator("#step-number")).to_have_value("5")
    click_warning(page, "late: 1 NaN or infinite")
    expect(field(page, "late", ".values")).to_have_text("-inf")
    expect(field(page, "late", ".values")).to_be_in_viewport()


def test_the_final_observation_is_shown_with_its_nan(page, serve, path):
    steps = episode(0, 5)
    steps["next_obs"][-1, 1] = np.nan
    page.goto(serve(write(path, steps)).url)
    click_warning(page, "obs: 1 NaN or infinite")
    expect_address(page, step_id=4, final=1)
    page.reload()
    expect(field(page, "obs", ".values span")).to_have_text(["5", "nan"])
    expect(field(page, "action", ".values")).not_to_have_text(re.compile("[0-9]"))
    expect(page.locator("#final")).to_be_visible()
    page.keyboard.press("End")
    expect(field(page, "obs", ".values span")).to_have_text(["4", "-4"])
    expect(page.locator("#final")).to_be_hidden()


def test_a_step_has_its_number_and_its_id_and_either_can_be_typed(page, serve, path):
    with dr.open(path) as buf:
        ids = [buf.add_batch({"action": [step, -step]})[1] for step in range(20)]
    page.goto(serve(path).url + "#episode=1")
    expect(page.locator("#step-id")).to_have_value(str(ids[0]))
    page.keyboard.type("s12\n")
    expect(page.locator("#step-id")).to_have_value(str(ids[12]))
    expect(field(page, "action", ".values")).to_have_text("-12")
    page.fill("#step-id", str(ids[7]))
    page.keyboard.press("Enter")
    expect(page.locator("#step-number")).to_have_value("7")
    page.fill("#step-id", str(ids[9] - 1))
    page.keyboard.press("Enter")
    expect(page.locator("#step-note")).to_contain_text(f"no step with id {ids[9] - 1}")


def test_unix_times_and_large_returns_keep_their_digits(page, serve, path):
    times, reward = 1_700_000_000.125 + np.arange(4) * 10, [99_999.7, 0, 0, 0]
    labels = labels_drawn(page)
    page.goto(serve(write(path, {"time": times, "reward": reward})).url)
    expect(field(page, "time", ".values")).to_have_text("1700000000.125")
    expect(page.locator("td.return")).to_have_text("99999.7")
    expect(field(page, "time", ".base")).to_have_text("1700000010 +")
    assert labels(field(page, "time", "canvas"), "y") == ["0", "10", "20"]


def test_a_matrix_switches_between_a_picture_and_a_plot(page, serve, path):
    action, pose = np.arange(1024.0).reshape(2, 16, 32), np.ones((2, 4, 4))
    page.goto(serve(write(path, {"action": action, "pose": pose})).url)
    page.get_by_label("Show action as a plot").press("Enter")
    expect(field(page, "action", '[data-line="0,7"]')).to_have_text("7")
    expect(page.get_by_label("Show action as a picture")).to_be_focused()
    page.get_by_label("Show pose as a picture").click()
    expect_address(page, switch="pose")
    page.reload()
    expect(field(page, "action", '[data-line="0,7"]')).to_have_text("7")
    page.get_by_label("Show action as a picture").click()
    expect(page.locator("#cameras b")).to_have_text(["action", "pose"])


def test_lines_carry_the_names_of_their_joints(page, serve, path):
    names = [f"joint_{letter}" for letter in "abcdefghij"]
    features = {"observation.state": {"names": [names]}, "action": {"names": ["too", "few"]}}
    with dr.open(path) as buf:
        buf.add_episode({"obs": {"state": np.arange(10.0)[None]}, "action": np.ones((1, 3))})
        buf.update_metadata({"dataset": {"features": features}})
    page.goto(serve(path).url)
    expect(field(page, "obs/state", '[data-line="joint_c"]')).to_have_text("2")
    page.get_by_label("Next values").click()
    expect(field(page, "obs/state", '[data-line="joint_j"]')).to_have_text("9")
    expect(field(page, "action", '[data-line="2"]')).to_have_text("1")


@pytest.mark.parametrize("codec", ["h264", "jpeg"])
def test_lossy_cameras_play_the_stored_frames_a_group_at_a_time(page, serve, path, codec):
    need("av"), need("simplejpeg")
    frames = np.arange(24, dtype=np.uint8)[:, None, None, None] * np.full((480, 640, 3), 10, "u1")
    asked = []
    page.on("request", lambda request: "frames" in request.url and asked.append(request.url))
    page.goto(serve(write(path, {"obs": frames}, compression=codec)).url)
    expect_episode(page, 0)
    page.evaluate("""() => {
        const [player, canvas] = ["#player", "#cameras canvas"].map(s => document.querySelector(s));
        const grey = () => canvas.getContext("2d").getImageData(99, 99, 1, 1).data[1];
        window.seen = [];
        new MutationObserver(() => seen.push([Number(player.dataset.step), grey()]))
            .observe(player, { attributeFilter: ["data-step"] });
    }""")
    page.keyboard.press("Space")
    seen = until(lambda: page.evaluate("seen"), lambda seen: seen and seen[-1][0] == 23)
    steps, greys = np.array(seen).T
    np.testing.assert_allclose(greys, steps * 10, atol=3)
    assert np.diff(steps).max() <= 3
    assert len(set(asked)) == 3
