"""Bookmarks, reloading and the Back button, in Chromium."""

import re
from urllib.parse import urlsplit

import pytest

import diskreplay as dr
from tests.viewer.page import (
    expect,
    expect_address,
    expect_episode,
    expect_ids,
    expect_name,
    expect_step,
    film,
    one_step_episodes,
    write,
)


def test_a_reload_keeps_the_order_the_filter_and_the_page(page, serve, path):
    with dr.open(path) as buf:
        buf.extend(one_step_episodes(range(0, -130, -1)))
    page.goto(serve(path).url)
    expect_episode(page, 129)
    page.get_by_role("button", name="Return").click()
    page.select_option("#ended", "terminated")
    page.fill("#where", "return<=-10")
    page.keyboard.press("Enter")
    for first, row in [(10, "top"), (60, "store:60")]:
        expect_ids(page, range(first, first + 50))
        expect_address(
            page, sort="return", ended="terminated", where="return%3C%3D-10", **{"from": row}
        )
        page.reload()
        expect_ids(page, range(first, first + 50))
        expect(page.locator("#ended")).to_have_value("terminated")
        expect(page.locator("#conditions")).to_have_text("return<=-10")
        expect_episode(page, 129)
        page.get_by_label("Next page").click()


def test_back_returns_to_the_episode_before_at_its_step(page, serve, path):
    page.goto(serve(write(path, film(9), film(9, 100), film(9, 200))).url)
    expect_step(page, 0, first=200)
    for number, step in [(0, 7), (1, 3)]:
        page.click(f'tr[data-id="{number}"]')
        expect_episode(page, number)
        page.fill("#seek", str(step))
        expect_step(page, step, first=100 * number)
    page.evaluate("""() => {  // Back comes the moment that a step shows, before the address has it.
        const back = new MutationObserver(() => (back.disconnect(), history.back()));
        back.observe(document.querySelector("#player"), { attributeFilter: ["data-step"] });
    }""")
    page.keyboard.press("ArrowRight")
    expect_step(page, 7)
    expect(page.locator("tr[aria-current] .id")).to_have_text("0")
    page.go_forward()
    expect_step(page, 4, first=100)


def test_a_reload_during_play_comes_back_to_the_step_being_played(page, serve, path):
    page.goto(serve(write(path, film(3000))).url)
    expect_step(page, 0)
    page.keyboard.press("Space")
    expect(page).to_have_url(re.compile("step_id=([2-9][0-9]|[0-9]{3,})$"))
    expect(page.locator("#play")).to_have_text("Pause")
    page.reload()
    expect_episode(page, 0)
    assert int(page.input_value("#step-number")) >= 20


@pytest.mark.parametrize("pattern", ["", "*/replay"])
def test_a_bookmark_outlasts_a_new_store_and_a_restart(page, serve, tmp_path, pattern):
    inner = pattern.removeprefix("*")
    write(tmp_path / f"walk{inner}", film(5), film(5, 100))
    viewer = serve(tmp_path / pattern)
    page.goto(viewer.url)
    expect_episode(page, 1)
    page.keyboard.press("End")
    expect_address(page, store=f"walk{inner}", episode=1, step_id=9)
    bookmark = urlsplit(page.url).fragment
    viewer.close()
    write(tmp_path / f"crawl{inner}", film(5, 500), film(5, 600))
    page.goto(f"{serve(tmp_path / pattern).url}#{bookmark}")
    expect_step(page, 4, first=100)
    expect_name(page, f"Episode 1 of walk{inner}")
    expect_ids(page, [1, 1, 0, 0])
    page.goto(f"{serve(tmp_path / f'crawl{inner}').url}#{bookmark}")
    expect(page.locator("#player-problem")).to_contain_text(f"no store named 'walk{inner}'")


def test_a_bookmark_keeps_its_step_through_eviction_or_says_that_it_is_gone(page, serve, path):
    with dr.open(path, capacity=30) as buf:
        buf.extend(film(30))
        buf.flush()
        page.goto(serve(path).url + "#episode=0&step=12")
        expect_address(page, step_id=12)
        buf.extend(film(5, first=30))
        buf.flush()
        expect_step(page, 7, first=5)
        page.reload()
        expect_step(page, 7, first=5)
        bookmark = page.url
        page.goto("about:blank")
        buf.extend(film(10, first=35))
    page.goto(bookmark)
    expect(page.locator("#step-note")).to_contain_text("no step with id 12")
    expect_step(page, 0, first=15)


def test_an_address_may_leave_out_the_store_only_if_there_is_one(page, serve, tmp_path):
    for first, name in enumerate(["run-0", "run-7"]):
        write(tmp_path / name, film(5), film(5, first=100 * first))
    page.goto(f"{serve(tmp_path).url}#episode=1&step=2")
    expect(page.locator("body")).to_contain_text("write the episode as STORE:ID")
    page.goto(f"{serve(tmp_path / 'run-7').url}#episode=1&step=2")
    expect_step(page, 2, first=100)
