"""The speed table. A row that misses its target is followed by its profile."""

import argparse
import logging
from pathlib import Path

from tools.benchmarks import peers, recordings, speed_images, speed_vectors
from tools.benchmarks.results import HEADINGS, Race
from tools.benchmarks.timing import print_setting, print_table

ATARI_STEPS, VECTOR_STEPS = 100_000, 1_000_000
PARTS = {
    "atari": (speed_images.atari_batches, ATARI_STEPS),
    "sizes": (speed_images.atari_sizes, ATARI_STEPS),
    "delta-sizes": (speed_images.delta_sizes, ATARI_STEPS),
    "streams": (speed_images.many_streams, ATARI_STEPS),
    "start": (speed_vectors.start, VECTOR_STEPS),
    "draws": (speed_vectors.draws, VECTOR_STEPS),
    "sequences": (speed_vectors.sequences, VECTOR_STEPS),
    "goals": (speed_vectors.goals, VECTOR_STEPS),
    "adds": (speed_vectors.single_adds, VECTOR_STEPS),
    "batch-adds": (speed_vectors.batch_adds, VECTOR_STEPS),
    "growth": (speed_vectors.growth, VECTOR_STEPS),
    "training": (speed_vectors.training, VECTOR_STEPS),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=PARTS, default=list(PARTS))
    parser.add_argument("--quick", action="store_true", help="use a twentieth of the steps")
    options = parser.parse_args()
    logging.disable(logging.INFO)
    rows = []
    for measure, count in map(PARTS.get, options.only):
        with recordings.workspace() as folder:
            for result in measure(Path(folder), count // 20 if options.quick else count):
                rows.append(result.judged() if isinstance(result, Race) else result)
    print_table(HEADINGS, [row.cells() for row in rows])
    print_setting(*peers.PACKAGES)
    for row in rows:
        if row.profile:
            print(f"Profile of {row.work}:\n\n```\n{row.profile}\n```\n")


if __name__ == "__main__":
    main()
