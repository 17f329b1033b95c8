"""Euclidean curiosity against a float64 loop over every pair: its speed, and its error."""

import argparse
import statistics
import time

import numpy as np

import diskreplay as dr
from diskreplay.connectors import EuclideanCuriosity


def workloads(rng, count):
    """`count` observations of each kind, to be split into a memory and a batch."""
    yield "17 float32", rng.normal(size=(count, 17)).astype(np.float32)
    yield "376 float64", rng.normal(size=(count, 376))
    yield "17 float64, 1e6 apart by 1e-6", 1e6 + 1e-6 * rng.normal(size=(count, 17))
    yield "84x84 uint8", rng.integers(0, 256, (count, 84, 84), np.uint8)
    yield "64x64x3 uint8", rng.integers(0, 256, (count, 64, 64, 3), np.uint8)


def loop(batch, memory):
    """Converts each side once, outside the loop, which is the fastest way to write it."""
    batch, memory = (x.reshape(len(x), -1).astype(np.float64) for x in (batch, memory))
    return np.array([min(np.linalg.norm(obs - known) for known in memory) for obs in batch])


def timed(function, *arguments, calls=1):
    start = time.perf_counter()
    for _ in range(calls):
        result = function(*arguments)
    return (time.perf_counter() - start) / calls, result


def compare(memory, batch, rounds):
    curiosity = EuclideanCuriosity(memory=len(memory))
    for obs in memory:
        curiosity.observe(dr.Batch({"obs": obs[None]}))
    rewards = np.zeros(len(batch), np.float32)

    def ours():
        return curiosity(dr.Batch({"obs": batch, "reward": rewards}))["intrinsic_reward"]

    ours()  # Compiles the kernels.
    slow, fast = [], []
    for _ in range(rounds):
        loop_time, expected = timed(loop, batch, memory)
        our_time, found = timed(ours, calls=10)
        np.testing.assert_allclose(found, expected, rtol=1e-12)
        slow.append(loop_time)
        fast.append(our_time)
    return statistics.median(slow), statistics.median(fast), np.abs(found / expected - 1).max()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--batch", type=int, default=256)
    parser.add_argument("--memory", type=int, default=100)
    parser.add_argument("--quick", action="store_true", help="one round in place of nine")
    args = parser.parse_args()
    print(f"Batch {args.batch}, memory {args.memory}, NumPy {np.__version__}.\n")
    print("| Observation | Loop, ms | diskreplay, ms | Times as fast | Largest relative error |")
    print("|---|--:|--:|--:|--:|")
    for name, data in workloads(np.random.default_rng(0), args.memory + args.batch):
        slow, fast, error = compare(*np.split(data, [args.memory]), 1 if args.quick else 9)
        print(f"| {name} | {slow * 1e3:.1f} | {fast * 1e3:.3f} | {slow / fast:.0f} | {error:.0e} |")


if __name__ == "__main__":
    main()
