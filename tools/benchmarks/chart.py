"""Draw the README's chart from the speed table in docs/performance.md."""

import re

import matplotlib.pyplot as plt

from tools.benchmarks.recordings import ROOT

ROWS = [
    "Atari batch",
    "Atari batch, page cache warm",
    "Vectors, uniform draw",
    "Vectors, prioritized draw and update",
    "One `add`",
]
UNITS = {"s": 1, "ms": 1e-3, "µs": 1e-6, "ns": 1e-9}
OURS, THEIRS = "#0b6e8a", "#b9bec4"


def timings() -> dict[str, dict[str, str]]:
    """Each work's times as printed, by contestant."""
    found: dict[str, dict[str, str]] = {}
    for line in (ROOT / "docs" / "performance.md").read_text().splitlines():
        cells = [cell.strip() for cell in line.split("|")[1:4]]
        if cells and cells[0] in ROWS and (peer := re.fullmatch(r"(\S+) (.*)", cells[2])):
            work = cells[0].removesuffix(", page cache warm").replace("`", "")
            found.setdefault(work, {"diskreplay": cells[1]})[peer[1]] = peer[2]
    return found


def main() -> None:
    works = timings()
    figure, axes = plt.subplots(2, 2, figsize=(9, 3.4), layout="constrained")
    for panel, (work, times) in zip(axes.flat, works.items(), strict=True):
        seconds = [float(text.split()[0]) * UNITS[text.split()[1]] for text in times.values()]
        colours = [OURS if name == "diskreplay" else THEIRS for name in times]
        bars = panel.barh(list(times), seconds, color=colours, height=0.7)
        panel.bar_label(bars, list(times.values()), padding=3, fontsize=9)
        panel.set(xticks=[], xlim=(0, max(seconds) * 1.22), ylim=(3.5, -0.5))
        panel.set_title(work, loc="left", fontsize=10, fontweight="bold")
        panel.tick_params(length=0, labelsize=9)
        panel.spines[:].set_visible(False)
    note = (
        "Time per call; shorter is better. Batches of 256. cpprb and Stable-Baselines3 are in RAM."
    )
    figure.supxlabel(note, fontsize=9, color="#555555")
    figure.savefig(ROOT / "docs" / "images" / "speed.png", dpi=130, facecolor="white")


if __name__ == "__main__":
    main()
