"""The table and its filters, in Chromium."""

import re

import numpy as np

import diskreplay as dr
from tests.support import episode
from tests.viewer.page import (
    expect,
    expect_episode,
    expect_ids,
    expect_name,
    film,
    one_step_episodes,
    write,
)


def test_the_table_sorts_and_follows_the_open_episode(page, serve, path):
    rewards = np.random.default_rng(0).permutation(120)
    with dr.open(path) as buf:
        buf.extend({"reward": rewards, "terminated": rewards >= 0})
    ranked = np.argsort(-rewards)
    page.goto(serve(path).url)
    expect(page.locator("#totals")).to_contain_text("mean return59.5")
    page.get_by_role("button", name="Return").press("Enter")
    expect(page.locator("td.id")).to_have_text([str(number) for number in ranked[:50]])
    page.locator("#rows tr").last.click()
    expect_episode(page, ranked[49])
    page.keyboard.press("ArrowDown")
    expect_episode(page, ranked[50])
    expect(page.locator("#range")).to_contain_text(re.compile("51.100 of 120"))
    expect(page.locator("tr[aria-current]")).to_be_focused()
    page.keyboard.type(f"/{ranked[110]}\n")
    expect(page.locator("tr[aria-current] .id")).to_have_text(str(ranked[110]))
    expect(page.locator("tr[aria-current]")).to_be_in_viewport()
    page.keyboard.type("[")
    expect_ids(page, ranked[50:100])
    page.keyboard.press("ArrowDown")
    expect_episode(page, ranked[111])
    page.keyboard.type("/500\n")
    expect(page.locator("#player-problem")).to_contain_text("not in the store")


def test_a_later_page_holds_still_while_the_store_grows(page, serve, path):
    with dr.open(path) as buf:
        buf.extend(one_step_episodes(range(120)))
        buf.flush()
        page.goto(serve(path).url)
        expect_episode(page, 119)
        page.keyboard.press("]")
        expect_ids(page, range(69, 19, -1))
        buf.extend(one_step_episodes(range(7)))
    expect(page.locator("#range")).to_have_text(re.compile("58.107 of 127"))
    expect_ids(page, range(69, 19, -1))
    for first in (119, 126):
        page.keyboard.press("[")
        expect_ids(page, range(first, first - 50, -1))


def test_tags_are_shown_and_conditions_filter_the_table_and_the_charts(page, serve, path):
    with dr.open(path) as buf:
        for number, task in enumerate(["pour", "true", "pour", "pour"]):
            tags = {"success": number != 2, "task": task, "fps": 30}
            buf.add_episode(episode(0, number + 1), metadata=tags)
        buf.flush()
        page.goto(serve(path).url)
        expect(page.locator("#tags .tag")).to_have_text(["success=true", "task=pour"])
        expect(page.locator("td.tags").nth(1)).to_have_text("success=false task=pour")
        page.locator("#tags").get_by_text("task=pour").click()
        expect_ids(page, [3, 2, 0])
        page.keyboard.type("fsuccess=True\nlength>1\n")
        expect_ids(page, [3])
        expect(page.locator("#length-chart .note")).to_have_text("1 ended episode")
        buf.update_episodes([2], {"success": True})
    expect_ids(page, [3, 2])
    page.get_by_label("Remove the condition task=pour").click()
    expect_ids(page, [3, 2, 1])


def test_an_empty_table_says_why(page, serve, path):
    page.goto(serve(write(path, episode(0, 3))).url)
    page.select_option("#ended", "open")
    expect(page.locator("#no-rows")).to_have_text("No episode matches this filter.")
    page.select_option("#ended", "")
    for condition, cause in [("sucess=1", "no episode has the key 'sucess'"), ("a", "is not a")]:
        page.fill("#where", condition)
        page.keyboard.press("Enter")
        expect(page.locator("#no-rows")).to_contain_text(cause)
        page.get_by_label("Remove the condition").click()
        expect_ids(page, [0])
    expect(page.locator("#no-rows")).to_be_hidden()


def test_a_folder_is_searched_by_store_and_id(page, serve, tmp_path):
    for name in ("left", "right"):
        write(tmp_path / name, film(2), film(3))
    page.goto(serve(tmp_path).url)
    expect_name(page, "Episode 1 of left")
    page.keyboard.type("/right:1\n")
    expect_name(page, "Episode 1 of right")
    page.keyboard.type("/0\n")
    expect_name(page, "Episode 0 of right")
    page.keyboard.type("flength=3\n")
    expect(page.locator("td.store")).to_have_text(["left", "right"])
