"""The accuracy and the memory of `statistics`, on stores of two sizes."""

import argparse
import time
import tracemalloc
from pathlib import Path

import numpy as np

import diskreplay as dr
from diskreplay.batch import Array
from tools.benchmarks import recordings
from tools.benchmarks.timing import print_setting, print_table

SHARES = {"q01": 0.01, "q10": 0.1, "q50": 0.5, "q90": 0.9, "q99": 0.99}
BLOCK, MOST_ERROR = 100_000, 0.001


def actions(start: int, count: int) -> Array:
    """A block of 14 elements: outliers, heavy tails, drifts, a cycle, and one that is often NaN."""
    rng, at = np.random.default_rng(start), np.arange(start, start + BLOCK)
    columns = [
        np.where(at == count // 3, 65535, rng.normal(0, 0.3, BLOCK)),
        rng.standard_cauchy(BLOCK),
        rng.lognormal(0, 6, BLOCK),
        10 ** (40 * at / count - 20),
        rng.normal(size=BLOCK) - at**2.0,
        (at % 1024) ** 8.0,
        np.where(at % 97, np.nan, rng.standard_cauchy(BLOCK)),
    ]
    return np.stack([*columns, *(-column for column in columns)], 1).astype(np.float32)


def rank_error(found: dict[str, Array], count: int) -> float:
    """The worst over the quantiles and the elements, by counting the values on each side."""
    quantiles = np.array([found[name] for name in SHARES])
    below, up_to, total = np.zeros((3, *quantiles.shape))
    for start in range(0, count, BLOCK):
        values = actions(start, count)[:, None]
        below += (values < quantiles).sum(axis=0)
        up_to += (values <= quantiles).sum(axis=0)
        total += (~np.isnan(values)).sum(axis=0)
    shares = np.array(list(SHARES.values()))[:, None]
    return float(np.maximum(below / total - shares, shares - up_to / total).max())


def measure(path: Path, count: int) -> tuple[float, int, float]:
    """The rank error, the peak of the heap in bytes, and the seconds."""
    with dr.open(path) as buffer:
        for start in range(0, count, BLOCK):
            buffer.extend({"action": actions(start, count)})
    with dr.open(path, "r") as buffer:
        tracemalloc.start()
        buffer.statistics()
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        began = time.perf_counter()
        found = buffer.statistics()["action"]
        seconds = time.perf_counter() - began
    return rank_error(found, count), peak, seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--millions", type=int, default=10, help="of steps in the larger store")
    counts = [10**6, parser.parse_args().millions * 10**6]
    with recordings.workspace() as folder:
        measure(Path(folder) / "warm", BLOCK)  # The first read loads code.
        found = [measure(Path(folder) / str(at), count) for at, count in enumerate(counts)]
    rows = (
        [f"{count:,}", f"{error:.4%}", f"{peak / 1e6:.1f} MB", f"{seconds:.2f} s"]
        for count, (error, peak, seconds) in zip(counts, found, strict=True)
    )
    print_table(["Steps", "Worst error in rank", "Peak heap", "Time"], rows)
    print_setting()
    errors, peaks, _ = zip(*found, strict=True)
    if max(errors) > MOST_ERROR or peaks[1] > 1.05 * peaks[0]:
        raise SystemExit("a quantile is over 0.1% off in rank, or the memory grew by over 5%")


if __name__ == "__main__":
    main()
