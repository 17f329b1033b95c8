"""The fixture `run`, which calls the command line without starting a process."""

import io
import json
import sys
from typing import NamedTuple

import pytest

from diskreplay.cli import main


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
    """The command line's entry point, in this process, which saves starting one for each call."""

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
