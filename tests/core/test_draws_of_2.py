"""From the same seed and the same calls, every store draws what release 2.0 drew."""

import json
from pathlib import Path

import pytest

from tests.core.draws import CASES, DRAWS

FROZEN = json.loads(Path(__file__).with_name("draws-2.json").read_text())

QUICK = "small-prioritized", "small-epochs", "small-own", "small-pool-sets", "small-max_uses"
QUICK += "large-uniform", "large-prioritized-sets", "paged-prioritized"


def by_draw(stages):
    return {
        (stage, draw): digest
        for stage, line in stages.items()
        for draw, digest in zip(DRAWS, line.split(), strict=True)
    }


@pytest.mark.parametrize(
    "name",
    [name if name in QUICK else pytest.param(name, marks=pytest.mark.slow) for name in CASES],
)
def test_draws_are_those_of_release_2(name, tmp_path):
    assert by_draw(CASES[name](tmp_path)) == by_draw(FROZEN[name])
