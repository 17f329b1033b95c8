"""What a reviewer must be able to trust, in Chromium, on plain screens and on sharp ones."""

import re
from urllib.parse import urlsplit

import numpy as np
import pytest

import diskreplay as dr
from diskreplay.viewer.returns import Returns
from tests.viewer.client import until
from tests.viewer.page import (
    RED,
    expect,
    expect_address,
    expect_episode,
    expect_ids,
    expect_step,
    field,
    film,
    one_step_episodes,
    pixels_of,
    write,
)

pytestmark = pytest.mark.parametrize("pixel_ratio", [1, 2])

BLUE, ORANGE = [47, 111, 237], [224, 112, 26]


def write_rewards(path, rewards):
    with dr.open(path) as buf:
        buf.extend(one_step_episodes(rewards))
    return path


def expect_open_row(page, number):
    expect(page.locator("tr[aria-current] .id")).to_have_text(str(number))
    expect(page.locator("tr[aria-current] .id")).to_be_in_viewport(ratio=0.9)


def test_recomputed_rewards_give_new_returns(page, serve, path):
    rewards = np.ones(50)
    page.goto(serve(write_rewards(path, rewards)).url + "#episode=21")
    expect(page.locator("td.return")).to_have_text(["1"] * 50)
    rewards[[20, 21, 30]] = 7
    with dr.open(path) as buf:
        buf.add_field("reward", buf.schema["reward"], fill=lambda e: rewards[e.ids], replace=True)
    expect(page.locator("td.return")).to_have_text([f"{each:.0f}" for each in rewards[::-1]])
    expect(field(page, "reward", ".values")).to_have_text("7")


def test_a_click_opens_the_dot_that_the_caption_names(page, serve, path):
    random = np.random.default_rng(0)
    page.goto(serve(write_rewards(path, random.random(2600))).url)
    expect(page.locator("#return-chart .ring.open")).to_be_visible()
    box = page.locator("#return-chart .graph").bounding_box()
    for x, y in random.integers([70, 15], [350, 90], (4, 2)) + 0.9:
        page.mouse.move(box["x"] + x, box["y"] + y)
        named = page.locator("#return-chart .note").text_content().split(" in episode ")[1]
        page.mouse.down(), page.mouse.up()
        expect_episode(page, named)


def test_the_open_row_stays_in_view_through_back_reloads_and_deletions(page, serve, path):
    page.goto(serve(write_rewards(path, range(120))).url)
    expect_episode(page, 119)
    page.keyboard.press("]")
    page.click('tr[data-id="30"]')
    expect_address(page, episode=30, **{"from": "store:69"})
    page.keyboard.type("/110\n")
    expect_open_row(page, 110)
    for come_back in (page.go_back, page.reload):
        come_back()
        expect_open_row(page, 30)
    for deleted, first in [(69, 68), (30, 68)]:
        bookmark = page.url
        with dr.open(path) as buf:
            buf.delete_episodes([deleted])
        expect(page.locator(f'tr[data-id="{deleted}"]')).to_have_count(0)
        if deleted == 30:
            page.keyboard.press("ArrowDown")
            expect_open_row(page, 29)
        page.goto("about:blank"), page.goto(bookmark)
        expect(page.locator("td.id").first).to_have_text(str(first))
        if deleted == 69:
            expect_open_row(page, 30)


@pytest.mark.parametrize("start", ["", "&from=store:50"])
def test_a_bookmark_sorted_by_return_waits_for_the_returns(page, serve, path, monkeypatch, start):
    with monkeypatch.context() as slow:
        slow.setattr(Returns, "catch_up", lambda self: iter(()))
        ranks = np.roll(np.arange(120), 0 if start else 80)
        viewer = serve(write_rewards(path, -ranks))
        page.goto(f"{viewer.url}#store=store&episode=90&sort=return{start}")
        expect(page.locator("td.return").first).to_have_text("…")
    expect_ids(page, range(50, 100) if start else np.argsort(ranks)[:50])
    expect_open_row(page, 90)


def test_down_goes_on_from_the_focused_row_and_keeps_it_in_a_narrow_window(page, serve, path):
    page.set_viewport_size({"width": 400, "height": 700})
    page.goto(serve(write_rewards(path, range(0, -120, -1))).url)
    expect_episode(page, 119)
    page.get_by_role("button", name="Return").press("Enter")
    expect_ids(page, range(50))
    page.get_by_role("button", name="Ended").press("Tab")
    for number in range(1, 10):
        page.keyboard.press("ArrowDown")
        expect_open_row(page, number)


def test_a_joint_that_is_always_nan_hides_no_other(page, serve, path, pixel_ratio):
    joints = np.sin(np.arange(900)[:, None] / 50 + np.arange(12))
    joints[:, 0], joints[400:420, 10], joints[700, 3] = np.nan, np.inf, -np.inf
    page.goto(serve(write(path, {"obs": joints})).url)
    for step, line, value in [(0, 0, "nan"), (400, 10, "inf"), (700, 3, "-inf"), (0, 0, "nan")]:
        page.locator("#not-finite button").click()
        expect(page.locator("#step-number")).to_have_value(str(step))
        expect(field(page, "obs", f'[data-line="{line}"]')).to_have_text(value)
    columns, rows = pixels_of(field(page, "obs", "canvas"), RED)
    assert len(set(columns[rows < 5])) > 600 * pixel_ratio
    assert len(set(columns[rows > 9 * pixel_ratio])) <= 6 * pixel_ratio


def test_depth_and_masks_show_their_scene_in_a_range_that_can_be_changed(page, serve, path):
    def expect_greys(name, greys):
        row = "c => [...c.getContext('2d').getImageData(0, 20, 60, 1).data]"
        until(lambda: field(page, name, "canvas").evaluate(row)[::80], greys.__eq__)

    mask = np.tile(np.arange(60, dtype=np.uint8) // 20, (2, 40, 1))
    depth = mask * np.uint16(1000) + 500
    metres = depth / 1000
    depth[:, :3], metres[:, 0, :5] = 65535, 1e6
    page.goto(serve(write(path, {"depth": depth, "metres": metres, "mask": mask})).url)
    for name in ("depth", "metres", "mask"):
        expect_greys(name, [0, 128, 255])
    box = page.get_by_label("Range of depth")
    expect(box).to_have_value("500 to 2500")
    box.fill("far"), box.press("Enter")
    assert "two different numbers" in box.evaluate("box => box.validationMessage")
    box.fill("0 to 1500"), box.press("Enter")
    expect_greys("depth", [85, 255, 255])
    expect_address(page, range="depth:0+to+1500")
    page.reload()
    expect(box).to_have_value("0 to 1500")
    box.fill(""), box.press("Enter")
    expect(box).to_have_value("500 to 2500")


def test_a_slow_episode_shows_a_sign_of_loading_and_no_old_picture(page, serve, path):
    page.goto(serve(write(path, film(3), film(3, 100))).url)
    expect_step(page, 0, first=100)
    held = []
    page.route("**/frames?*", lambda route: held.append(route))
    page.click('tr[data-id="0"]')
    expect(page.locator("#loading")).to_be_visible()
    expect(page.locator("#stage")).to_have_css("opacity", "0")
    page.unroute_all()
    expect_episode(page, 0)
    expect_step(page, 0)
    expect(page.locator("#loading")).to_be_hidden()
    expect(page.locator("#stage")).to_have_css("opacity", "1")


def test_the_step_box_follows_a_trim_and_refuses_words(page, serve, path):
    page.goto(serve(write(path, film(20))).url + "#episode=0&step=12")
    expect_step(page, 12)
    page.keyboard.press("s")
    with dr.open(path) as buf:
        buf.trim(0, start=5)
    expect(page.locator("#step-number")).to_have_value("7")
    page.keyboard.type("abc\n")
    expect(page.locator("#step-note")).to_contain_text("“abc” is not a step")
    page.fill("#step-number", "99"), page.keyboard.press("Enter")
    expect(page.locator("#step-note")).to_contain_text("no step 99")


def test_four_cameras_and_their_labels_are_all_seen_below_many_tags(page, serve, path):
    cameras = {f"exterior_image_{n}_left": np.zeros((1, 48, 64, 3), np.uint8) for n in range(4)}
    with dr.open(path) as buf:
        tags = {f"tag_{number}": "put the bottle in the drawer" for number in range(8)}
        buf.add_episode({"obs": cameras, "action": [1]}, metadata=tags)
    page.goto(serve(path).url)
    expect_episode(page, 0)
    for width, height in [(1024, 640), (1152, 720), (1280, 720)]:
        page.set_viewport_size({"width": width, "height": height})
        for part in page.locator("#cameras canvas, #cameras figcaption").all()[-2:]:
            expect(part).to_be_in_viewport(ratio=0.99)
        assert page.locator("#cameras canvas").last.bounding_box()["height"] > 50
        expect(page.locator("#panels .graph")).to_be_in_viewport()


def test_a_limit_on_the_episodes_is_shown(page, serve, path):
    write_rewards(path, range(5))
    page.goto(serve(path, where="return>1", episodes=[1, 3]).url)
    expect_ids(page, [3])
    expect(page.locator("#limit")).to_contain_text("only episodes with return>1 and the ids 1, 3")
    page.goto(serve(path, where="length>9").url)
    expect(page.locator("#no-rows")).to_have_text("There is no episode with length>9.")
    expect(page.locator("#episode-name")).to_have_text("No episode matches")


def test_stores_whose_names_differ_in_the_middle_are_told_apart(page, serve, tmp_path):
    for number, rate in enumerate(["lr3", "lr4"]):
        write_rewards(tmp_path / f"{'humanoid-walk-' * 4}{rate}{'-batch256' * 5}", [number] * 3)
    page.goto(serve(tmp_path).url)
    expect(page.locator("td.return")).to_have_text(["0", "1"] * 3)
    for width in (400, 1280):
        page.set_viewport_size({"width": width, "height": 900})
        whole = "all => all.filter(s => s.scrollWidth <= s.clientWidth).map(s => s.textContent)"
        assert page.locator("td.store span").evaluate_all(whole) == ["lr3", "lr4"] * 3
    canvas = page.locator("#return-chart canvas")
    low, high = (until(lambda c=c: pixels_of(canvas, c)[1], len) for c in (BLUE, ORANGE))
    assert high.max() < low.min()


def test_a_bookmark_says_when_it_is_of_another_store_of_the_same_name(page, serve, tmp_path):
    page.goto(serve(write(tmp_path / "monday" / "run", film(3))).url)
    expect(page).to_have_url(re.compile("step_id"))
    page.reload()
    expect_step(page, 0)
    expect(page.locator("#store-note")).to_be_hidden()
    other = serve(write(tmp_path / "friday" / "run", film(3)))
    page.goto(f"{other.url}#{urlsplit(page.url).fragment}")
    expect(page.locator("#store-note")).to_contain_text("another store of the same name")


def test_close_values_differ_and_a_malformed_condition_blanks_the_charts(page, serve, path):
    steps = {"latitude": 37.774929 + np.arange(257) * 1e-6, "reward": np.ones(257)}
    page.goto(serve(write(path, steps)).url)
    for key, text in [("Home", "37.774929"), ("ArrowRight", "37.77493"), ("End", "37.775185")]:
        page.keyboard.press(key)
        expect(field(page, "latitude", ".values")).to_have_text(text)
    page.keyboard.type("fsuccess\n")
    expect(page.locator("#return-chart .note")).to_contain_text("is not a condition")
    expect(page.locator("#return-chart .ring.open")).to_be_hidden()
    page.get_by_label("Remove the condition").click()
    expect(page.locator("#return-chart .note")).to_have_text("1 ended episode")
