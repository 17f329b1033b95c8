"""Steps that are easy to recognise, and reading what the page shows."""

import re
from urllib.parse import parse_qs, urlsplit

import numpy as np

import diskreplay as dr
from tests.support import need

expect = need("playwright.sync_api").expect
expect.set_options(timeout=30_000)

RED = [179, 38, 30]


def film(length, first=0):
    """Every field tells which step it is."""
    steps = np.arange(first, first + length)
    colour = np.stack([steps % 256, steps // 256, steps * 0 + 70], axis=1).astype(np.uint8)
    return {
        "obs": {
            "front": colour[:, None, None] * np.ones((16, 24, 3), np.uint8),
            "wrist": colour[:, :1, None] * np.ones((40, 40), np.uint8),
            "joints": steps[:, None] + np.arange(10) / 10,
        },
        "action": -steps,
        "reward": steps * 2.0,
        "say": [f"step {step}" for step in steps],
    }


def field(page, name, part):
    return page.locator(f'[data-field="{name}"] {part}')


def expect_step(page, step, first=0):
    expect(page.locator("#player")).to_have_attribute("data-step", str(step))
    at, pixel = first + step, "c => [...c.getContext('2d').getImageData(9, 9, 1, 1).data]"
    assert field(page, "obs/front", "canvas").evaluate(pixel) == [at % 256, at // 256, 70, 255]
    assert field(page, "obs/wrist", "canvas").evaluate(pixel) == [at % 256] * 3 + [255]
    assert field(page, "say", ".stored").text_content() == f"step {at}"
    assert field(page, "reward", ".values").text_content() == str(2 * at)
    assert field(page, "action", ".values").text_content() == str(-at)
    cursors = page.locator("#player .cursor:visible").evaluate_all(
        "all => all.map(c => c.style.left)"
    )
    assert len(cursors) == 3 and len(set(cursors)) == 1


def expect_episode(page, episode_id):
    expect(page.locator("#player")).to_have_attribute("data-episode", str(episode_id))


def expect_name(page, name):
    expect(page.locator("#episode-name")).to_have_text(name)


def expect_ids(page, ids):
    expect(page.locator("td.id")).to_have_text([str(number) for number in ids])


def expect_address(page, **parts):
    for name, value in parts.items():
        expect(page).to_have_url(re.compile(f"[#&]{name}={re.escape(str(value))}(&|$)"))


def address(page):
    return parse_qs(urlsplit(page.url).fragment)


def write(path, *episodes, **options):
    with dr.open(path, **options) as buf:
        for steps in episodes:
            buf.add_episode(steps)
    return path


def one_step_episodes(rewards):
    return {"reward": np.asarray(rewards, float), "terminated": np.ones(len(rewards), bool)}


def pixels_of(canvas, colour):
    """The x and the y of each pixel that is drawn in a colour."""
    search = """(canvas, colour) => {
        const { width, height } = canvas, found = [];
        const { data } = canvas.getContext("2d").getImageData(0, 0, width, height);
        for (let i = 0; i < width * height; i++) {
            const isIt = colour.every((value, c) => Math.abs(data[4 * i + c] - value) < 6);
            if (isIt && data[4 * i + 3] > 150) found.push([i % width, Math.floor(i / width)]);
        }
        return found;
    }"""
    return np.array(canvas.evaluate(search, colour)).reshape(-1, 2).T


def labels_drawn(page):
    """From now on, the page keeps the text on each canvas, for the function that is returned."""
    page.add_init_script("""
        const pen = CanvasRenderingContext2D.prototype, { fillText, scale } = pen;
        pen.scale = function (...all) { this.canvas.texts = []; scale.apply(this, all); };
        pen.fillText = function (...all) {
            this.canvas.texts.push([this.textAlign === "right" ? "y" : "x", all[0]]);
            fillText.apply(this, all);
        };
    """)
    return lambda canvas, axis: [text for on, text in canvas.evaluate("c => c.texts") if on == axis]
