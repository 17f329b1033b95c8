"""How the time of each call and command grows when a store has ten times as much of something.

The store changes before every call, so nothing can be served from the last one's results. A call
whose result does not grow may take 2.5 times as long. One that must visit everything may take 13.
"""

import argparse
import statistics
import time
from collections.abc import Iterator
from pathlib import Path

from tools.benchmarks import recordings
from tools.benchmarks.growth_cases import SIZES, Case, opened
from tools.benchmarks.timing import duration, print_setting, print_table


def timed(cases: list[Case], seconds: float) -> list[float]:
    """Each one's median CPU time, which no wait for the disk dilutes. The cases take turns.

    The first rounds only warm up, as kernels and the pages of the index are loaded during them.
    """
    _rounds(cases, 1, 1, 0)
    _rounds(cases, 0, 20, seconds)
    return [statistics.median(own) for own in zip(*_rounds(cases, 3, 30, seconds), strict=True)]


def _rounds(cases: list[Case], least: int, most: int, seconds: float) -> list[list[float]]:
    rounds, end = [], time.perf_counter() + seconds
    while len(rounds) < (most if time.perf_counter() < end else least):
        rounds.append([_cpu_time(case) for case in cases])
    return rounds


def _cpu_time(case: Case) -> float:
    case.before()
    start = time.process_time()
    case.work()
    return time.process_time() - start


def rows_of(name: str, folder: Path, seconds: float, calls: str) -> Iterator[list[str]]:
    build, size = SIZES[name]
    small, large = (build(folder / str(each), each) for each in (size, 10 * size))
    for call in filter(lambda call: calls in call, small):
        one, ten = timed([small[call], large[call]], seconds)
        verdict = "" if ten / one <= small[call].limit else "over"
        numbers = [duration(one), duration(ten), f"{ten / one:.1f}", f"{small[call].limit:g}"]
        yield [f"{size:,} {name}", call, *numbers, verdict]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=SIZES, default=list(SIZES))
    parser.add_argument("--calls", default="", help="time only the calls whose names hold this")
    parser.add_argument("--seconds", type=float, default=0.5, help="for each call")
    options = parser.parse_args()
    for name in options.only:
        with recordings.workspace() as folder, opened:
            rows = rows_of(name, Path(folder), options.seconds, options.calls)
            print_table(["Size", "Call", "Time", "At 10 times", "Ratio", "Limit", ""], rows)
    print_setting()


if __name__ == "__main__":
    main()
