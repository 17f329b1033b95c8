import io
import json
import sys
from typing import NamedTuple

import numpy as np
import pytest

import diskreplay as dr
from diskreplay.cli import main
from tests.support import episode


class Outcome(NamedTuple):
    status: int
    out: str
    err: str

    @property
    def json(self):
        assert self.status == 0, self.err
        return json.loads(self.out, parse_constant=pytest.fail)

    @property
    def lines(self):
        assert self.status == 0, self.err
        return [" ".join(line.split()) for line in self.out.splitlines()]

    def refused(self, cause):
        return self.status == 1 and cause in self.err.splitlines()[-1] and not self.out


class Keyboard(io.StringIO):
    """A terminal at which the user answers with whatever `answer()` returns."""

    def __init__(self, answer):
        super().__init__()
        self.answer = answer

    def isatty(self):
        return True

    def readline(self, size=-1):
        return self.answer() + "\n"


@pytest.fixture
def run(monkeypatch, capsys):
    """The command line's entry point, in this process, which saves a second a call."""

    def run(*arguments, answer=None):
        monkeypatch.setattr(sys, "argv", ["diskreplay", *map(str, arguments)])
        monkeypatch.setattr(sys, "stdin", Keyboard(answer) if answer else io.StringIO())
        monkeypatch.setattr(sys, "path", list(sys.path))
        capsys.readouterr()
        with pytest.raises(SystemExit) as stop:
            main()
        (out, err), code = capsys.readouterr(), stop.value.code
        return (
            Outcome(1, out, err + code) if isinstance(code, str) else Outcome(code or 0, out, err)
        )

    return run


@pytest.fixture
def store(path):
    """Episode k of 13 has k + 1 steps, counting from 100 k. Priorities are the counts, plus 1."""
    with dr.open(path, sampler=dr.Prioritized(), seed=0) as buffer:
        for k in range(13):
            steps = episode(100 * k, k + 1, ("terminated", "truncated", "cut")[k % 3])
            buffer.add_episode(
                steps, stream=("left", 1)[k % 2], metadata={"k": k, "odd": k % 2 > 0}
            )
        counts = buffer.get(buffer.ids())["action"]
        buffer.update_priorities(buffer.ids(), counts + np.float64(1))
    return path
