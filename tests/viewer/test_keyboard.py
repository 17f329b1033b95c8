"""The keyboard and the touch screen, in Chromium."""

import diskreplay as dr
from tests.viewer.page import (
    expect,
    expect_episode,
    expect_ids,
    expect_step,
    film,
    one_step_episodes,
    write,
)

FOCUSED = "e => e.dataset.ref ?? (e.id || e.ariaLabel || e.textContent)"


def test_a_row_takes_no_key_from_the_browser(page, serve, path):
    page.goto(serve(write(path, film(2), film(3))).url)
    page.click('tr[data-id="0"]')
    expect_episode(page, 0)
    page.evaluate("""() => {
        window.taken = [];
        addEventListener("keydown", (event) => event.defaultPrevented && taken.push(event.key));
    }""")
    for key in ("F5", "Control+c", "Control+f", "Alt+Home", "PageDown", "x", "Tab"):
        expect(page.locator('tr[data-id="0"]')).to_be_focused()
        page.keyboard.press(key)
    assert page.evaluate("taken") == []
    expect(page.get_by_label("Previous page")).to_be_focused()


def test_the_keyboard_alone_leads_from_the_header_to_the_player(page, serve, path):
    def tab_to(*stops):
        for stop in stops:
            page.keyboard.press("Tab")
            assert page.locator(":focus").evaluate(FOCUSED) == stop

    page.goto(serve(write(path, film(9), film(3), film(5))).url)
    expect_episode(page, 2)
    tab_to("show-keys")
    page.keyboard.press("Space")
    expect(page.locator("#keys")).to_be_visible()
    page.keyboard.press("Escape")
    tab_to("ended", "go-to", "where")
    page.keyboard.type("length > 3\n")
    tab_to("Remove the condition length > 3", "Id", "Return", "Length")
    page.keyboard.press("Space")
    expect_ids(page, [0, 2])
    tab_to("Ended", "store:2")
    page.keyboard.press("ArrowUp")
    expect(page.locator('tr[data-id="0"]')).to_be_focused()
    expect_episode(page, 0)
    tab_to("page-back", "page-on", "play")
    page.keyboard.press("Enter")
    expect_step(page, 8)
    tab_to("seek", "step-number")
    page.keyboard.type("4\n")
    expect_step(page, 4)
    tab_to("seek", "step-number", "step-id", "speed", "zoom-out", "zoom-in")
    tab_to("Show obs/front as a plot", "Show obs/wrist as a plot", "Range of obs/wrist")
    tab_to("tracks", "Previous values")


def test_space_plays_after_a_click_on_a_button(page, serve, path):
    page.goto(serve(write(path, film(150))).url)
    expect_step(page, 0)
    page.select_option("#speed", "240")
    page.get_by_role("button", name="Return").click()
    page.keyboard.press("Space")
    expect_step(page, 149)
    expect(page.locator("#play")).to_have_text("Play")
    expect(page.locator("th.return")).to_have_attribute("aria-sort", "descending")


def test_a_swipe_scrolls_the_table_and_a_tap_opens_a_row(page, serve, path):
    with dr.open(path) as buf:
        buf.extend(one_step_episodes(range(50)))
    page.goto(serve(path).url)
    expect_episode(page, 49)
    box, screen = (
        page.locator('tr[data-id="42"]').bounding_box(),
        page.context.new_cdp_session(page),
    )
    for kind, rise in [("touchStart", 0), *(("touchMove", rise) for rise in range(20, 160, 20))]:
        finger = {"x": box["x"] + 50, "y": box["y"] + 9 - rise}
        screen.send("Input.dispatchTouchEvent", {"type": kind, "touchPoints": [finger]})
    expect(page.locator('tr[data-id="49"]')).not_to_be_in_viewport()
    screen.send("Input.dispatchTouchEvent", {"type": "touchCancel", "touchPoints": []})
    expect(page.locator("tr[aria-current] .id")).to_have_text("49")
    page.tap('tr[data-id="30"]')
    expect_episode(page, 30)
