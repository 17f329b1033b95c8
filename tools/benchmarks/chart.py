"""Draw the README's charts from the tables in docs/performance.md."""

import re

import matplotlib.pyplot as plt

from tools.benchmarks.recordings import ROOT

SPEED_ROWS = {
    "Atari batch, `delta`": "Atari batch, delta codec",
    "Vectors, uniform draw of 256": "Vectors, uniform draw",
    "Vectors, prioritized draw and update": "Vectors, prioritized draw and update",
    "One `add`": "One add",
}
CAMERA_ROWS = {
    "G1, store, `h264`": "Size, 480x640 camera (G1)",
    "GR00T, camera, `h264`": "Size, 256x256 camera (GR00T)",
    "G1, samples a second through `DataLoader`": "Samples a second (G1)",
    "GR00T, samples a second through `DataLoader`": "Samples a second (GR00T)",
}
SPEED_NOTE = (
    "Time per call; shorter is better. Batches of 256. cpprb and Stable-Baselines3 are in RAM."
)
CAMERA_NOTE = (
    "The h264 codec, beside the datasets' own MP4 files, which LeRobot reads with TorchCodec."
)
UNITS = {"s": 1, "ms": 1e-3, "µs": 1e-6, "ns": 1e-9, "MB": 1, "": 1}
OURS, THEIRS = "#0b6e8a", "#b9bec4"


def figures(rows: dict[str, str]) -> dict[str, dict[str, str]]:
    """Each row's figures as printed, by its title and then by contestant."""
    found: dict[str, dict[str, str]] = {}
    for line in (ROOT / "docs" / "performance.md").read_text().splitlines():
        cells = [cell.strip() for cell in line.split("|")[1:4]]
        if cells and cells[0] in rows and (peer := re.fullmatch(r"(\S+) (.*)", cells[2])):
            ours = {"diskreplay": cells[1].partition(", ")[0]}
            found.setdefault(rows[cells[0]], ours)[peer[1]] = peer[2]
    return found


def amount(text: str) -> float:
    number, _, unit = text.partition(" ")
    return float(number.replace(",", "")) * UNITS[unit]


def draw(name: str, works: dict[str, dict[str, str]], note: str) -> None:
    most = max(map(len, works.values()))
    figure, axes = plt.subplots(2, 2, figsize=(9, 1.4 + most / 2), layout="constrained")
    for panel, (work, texts) in zip(axes.flat, works.items(), strict=True):
        values = [amount(text) for text in texts.values()]
        colours = [OURS if each == "diskreplay" else THEIRS for each in texts]
        bars = panel.barh(list(texts), values, color=colours, height=0.7)
        panel.bar_label(bars, list(texts.values()), padding=3, fontsize=9)
        panel.set(xticks=[], xlim=(0, max(values) * 1.22), ylim=(most - 0.5, -0.5))
        panel.set_title(work, loc="left", fontsize=10, fontweight="bold")
        panel.tick_params(length=0, labelsize=9)
        panel.spines[:].set_visible(False)
    figure.supxlabel(note, fontsize=9, color="#555555")
    figure.savefig(ROOT / "docs" / "images" / name, dpi=130, facecolor="white")


if __name__ == "__main__":
    draw("speed.png", figures(SPEED_ROWS), SPEED_NOTE)
    draw("cameras.png", figures(CAMERA_ROWS), CAMERA_NOTE)
