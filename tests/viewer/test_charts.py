"""The charts of returns and lengths, in Chromium."""

import numpy as np
import pytest

import diskreplay as dr
from tests.support import episode
from tests.viewer.page import (
    RED,
    expect,
    expect_episode,
    labels_drawn,
    one_step_episodes,
    pixels_of,
    write,
)

BLUE = [47, 111, 237]


def centre(locator):
    box = locator.bounding_box()
    return np.array([box["x"] + box["width"] / 2, box["y"] + box["height"] / 2])


@pytest.mark.parametrize("count", [2600, 20_000])
def test_a_spike_is_named_opened_and_marked_from_a_few_pixels_away(page, serve, path, count):
    rewards = np.random.default_rng(0).random(count)
    rewards[1234], rewards[1236] = 50, -50
    with dr.open(path) as buf:
        buf.extend(one_step_episodes(rewards))
    page.goto(serve(path).url)
    expect(page.locator("#totals")).to_contain_text("mean return")
    expect(page.locator("#return-chart .ring.open")).to_be_visible()
    box = page.locator("#return-chart .graph").bounding_box()
    left, right = box["x"] + 58, box["x"] + box["width"] - 8
    x = left + (right - left) * 1235 / count
    for number, y, miss in [(1234, box["y"] + 8, 4), (1236, box["y"] + box["height"] - 20, -4)]:
        page.mouse.move(x + miss, y + miss)
        note = f"{rewards[number]:.0f} in episode {number}"
        expect(page.locator("#return-chart .note")).to_have_text(note)
        page.mouse.click(x + miss, y + miss)
        expect_episode(page, number)
        np.testing.assert_allclose(centre(page.locator("#return-chart .ring.open")), [x, y], atol=2)


def test_the_mean_leaves_out_cut_episodes_and_the_axis_gives_ids(page, serve, path):
    with dr.open(path, capacity=44) as buf:
        buf.extend(one_step_episodes([100] * 1000))
        for stream in range(1, 5):
            buf.add(reward=0, terminated=False, stream=stream)
            buf.end_episode(stream)
    labels = labels_drawn(page)
    page.goto(serve(path).url)
    expect(page.locator("#totals")).to_contain_text("mean return100")
    note = "40 finished, 4 cut (not in the mean)"
    expect(page.locator("#return-chart .note")).to_have_text(note)
    expect(page.locator("#return-chart .axis")).to_have_text("episode")
    canvas = page.locator("#return-chart canvas")
    assert labels(canvas, "x") == ["960", "970", "980", "990", "1,000"]
    columns, rows = pixels_of(canvas, BLUE)
    assert np.ptp(columns) > 200 and np.ptp(rows) < 7


def test_a_nan_return_is_marked_counted_and_one_click_away(page, serve, path):
    with dr.open(path) as buf:
        buf.extend(one_step_episodes([1, np.nan, 2, 3]))
    page.goto(serve(path).url)
    page.locator("#return-chart").get_by_text("1 NaN or infinite").click()
    expect_episode(page, 1)
    assert pixels_of(page.locator("#return-chart canvas"), RED).size


def test_a_store_without_rewards_says_so(page, serve, path):
    page.goto(serve(write(path, {"obs": episode(0, 3)["obs"]})).url)
    expect(page.locator("#no-returns")).to_be_visible()
    expect(page.locator("#return-chart")).to_be_hidden()
    expect(page.locator("#totals")).to_contain_text("mean length3")
