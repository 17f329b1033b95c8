"""The rows of the speed table."""

from typing import NamedTuple

from tools.benchmarks.timing import Work, duration, profile

HEADINGS = ["Work", "diskreplay", "Beside", "Ratio", "Target", "Met"]


class Remark(NamedTuple):
    work: str
    ours: str
    beside: str = ""
    ratio: str = ""
    target: str = ""
    met: bool | None = None
    profile: str = ""

    def cells(self) -> list[str]:
        return [*self[:5], {True: "yes", False: "**no**", None: ""}[self.met]]


class Race(NamedTuple):
    """Our time beside a peer's. `most` is the highest ratio that meets the target."""

    work: str
    times: dict[str, float]
    peer: str
    most: float | None
    call: Work

    def judged(self) -> Remark:
        ours, theirs = self.times["diskreplay"], self.times[self.peer]
        met = None if self.most is None else ours / theirs <= self.most
        cells = duration(ours), f"{self.peer} {duration(theirs)}", f"{ours / theirs:.2g}"
        target = "" if self.most is None else f"{self.most:.2g}"
        return Remark(self.work, *cells, target, met, profile(self.call) if met is False else "")


Result = Race | Remark
