import re

import pytest

from tests.support import python

RUN = "import sys; from tools.kill_actors import run; print(run(sys.argv[1], 40, 0))"


@pytest.mark.slow
def test_kills_of_actors_and_the_learner_lose_no_flushed_step_and_double_none(tmp_path):
    learner, actors, stored, flushed = map(int, re.findall(r"\d+", python(RUN, tmp_path)))
    assert learner > 10 and actors > 10 and stored >= flushed > 500
