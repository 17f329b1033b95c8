"""Narrow windows and long names, in Chromium."""

import numpy as np

import diskreplay as dr
from tests.viewer.page import expect, expect_episode, film, write

# The text that is not clipped by any element around it.
LEGIBLE = """cells => cells.map((cell) => [...cell.querySelectorAll("span")].filter((part) =>
    part.scrollWidth <= part.clientWidth &&
    part.getBoundingClientRect().right <= cell.getBoundingClientRect().right + 1
).map((part) => part.textContent).join(""))"""


def test_names_that_differ_only_at_the_end_are_told_apart(page, serve, tmp_path):
    for seed in (1, 2):
        name = f"{'a-very-long-name-' * 6}seed{seed}"
        with dr.open(tmp_path / name) as buf:
            buf.add_episode(film(2), stream=name, metadata={"run": name})
    page.goto(serve(tmp_path).url)
    expect(page.locator("#rows tr")).to_have_count(2)
    for width in (1280, 400):
        page.set_viewport_size({"width": width, "height": 800})
        for column in ("store", "stream", "tags"):
            names = page.locator(f"td.{column}").evaluate_all(LEGIBLE)
            assert [name[-5:] for name in names] == ["seed1", "seed2"]
        assert page.evaluate("document.documentElement.scrollWidth") == width


def test_four_cameras_are_all_in_view_at_1024_pixels(page, serve, path):
    cameras = {f"camera_{number}": np.zeros((1, 240, 320, 3), np.uint8) for number in range(4)}
    page.set_viewport_size({"width": 1024, "height": 768})
    page.goto(serve(write(path, {"obs": cameras, "action": [1]})).url)
    expect_episode(page, 0)
    for number in range(4):
        expect(page.locator("#cameras figure").nth(number)).to_be_in_viewport(ratio=0.99)
    expect(page.locator("#panels .graph")).to_be_in_viewport()


def test_a_click_on_a_chart_brings_the_player_into_a_narrow_window(page, serve, path):
    page.set_viewport_size({"width": 400, "height": 700})
    page.goto(serve(write(path, *(film(2 + number) for number in range(9)))).url)
    expect_episode(page, 8)
    expect(page.locator("#play")).not_to_be_in_viewport()
    page.locator("#length-chart .graph").click(position={"x": 58, "y": 75})
    expect_episode(page, 0)
    expect(page.locator("#play")).to_be_in_viewport()
    expect(page.locator("#cameras canvas").first).to_be_in_viewport(ratio=0.99)
