"""Timing contestants in turns, and printing what was found."""

import cProfile
import ctypes
import io
import mmap
import os
import platform
import pstats
import re
import statistics
import time
from collections.abc import Callable, Iterable
from importlib.metadata import version
from itertools import chain
from pathlib import Path
from typing import Any

Work = Callable[[], Any]


def take_turns(
    contestants: dict[str, Work], seconds: float = 0.15, rounds: int = 9, before: Work | None = None
) -> dict[str, float]:
    """Seconds a call: the median over rounds, in each of which everyone runs for `seconds`.

    With `before`, a round is one call, which `before` prepares.
    """
    times: dict[str, list[float]] = {name: [] for name in contestants}
    for _ in range(rounds + 1):
        for name, work in contestants.items():
            if before:
                before()
            calls, start = 0, time.perf_counter()
            while not calls or (not before and time.perf_counter() - start < seconds):
                work()
                calls += 1
            times[name].append((time.perf_counter() - start) / calls)
    return {name: statistics.median(each[1:]) for name, each in times.items()}


def duration(seconds: float) -> str:
    for unit, size in (("s", 1), ("ms", 1e-3), ("µs", 1e-6)):
        if seconds >= size * 0.9995:
            return f"{seconds / size:.3g} {unit}"
    return f"{seconds * 1e9:.0f} ns"


def print_table(headings: list[str], rows: Iterable[list[str]]) -> None:
    for row in chain([headings, ["---"] * len(headings)], rows):
        print(f"| {' | '.join(row)} |", flush=True)
    print(flush=True)


def print_setting(*packages: str) -> None:
    found = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    machine = f"{len(os.sched_getaffinity(0))} cores of {found[1] if found else platform.machine()}"
    versions = ", ".join(f"{name} {version(name)}" for name in ("numpy", *packages))
    print(f"{machine}; Python {platform.python_version()}, {versions}.\n", flush=True)


def profile(work: Work, calls: int = 200) -> str:
    profiler, text = cProfile.Profile(), io.StringIO()
    profiler.runcall(lambda: [work() is None for _ in range(calls)])
    pstats.Stats(profiler, stream=text).strip_dirs().sort_stats("tottime").print_stats(10)
    return text.getvalue().strip()


def heap_bytes() -> int:
    found = re.search(r"RssAnon:\s*(\d+)", Path("/proc/self/status").read_text())
    return int(found[1]) * 1024 if found else 0


def drop_page_cache(folder: Path) -> None:
    """Make the next read of any file under a folder go to the disk. Needs no privilege."""
    madvise = ctypes.CDLL(None).madvise
    for line in Path("/proc/self/maps").read_text().splitlines():
        if str(folder.resolve()) in line and line.split()[1].endswith("s"):
            start, stop = (int(address, 16) for address in line.split()[0].split("-"))
            madvise(ctypes.c_size_t(start), ctypes.c_size_t(stop - start), mmap.MADV_DONTNEED)
    for file in filter(Path.is_file, folder.rglob("*")):
        with file.open("rb") as opened:
            os.fsync(opened.fileno())
            os.posix_fadvise(opened.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
