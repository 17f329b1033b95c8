"""The page on keeping a dataset runs as it is written, and prints what it shows."""

import re
import shlex

from tests.support import ROOT

BLOCK = re.compile(r"^```(python|console)\n(.*?)^```", re.DOTALL | re.MULTILINE)


def test_the_commands_print_what_the_page_shows(run, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = {}
    for kind, text in BLOCK.findall((ROOT / "docs/keeping.md").read_text()):
        if kind == "python":
            exec(text, names)
        for entry in text.split("$ diskreplay ")[1:]:
            command, _, shown = entry.partition("\n")
            outcome = run(*shlex.split(command))
            assert outcome.status == 0, outcome.err
            assert outcome.out == shown or not shown
