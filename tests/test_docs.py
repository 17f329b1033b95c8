"""The manual's snippets run, and its links lead somewhere."""

import re
import subprocess
import sys

import pytest

from tests.support import ROOT, need_installed

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
# These pages have tests of their own, which run each snippet in a new process.
TESTED_ELSEWHERE = {"tutorial.md", "trainers.md"}
SNIPPET = re.compile(r"(<!-- not run -->\s*)?^```python\n(.*?)^```", re.DOTALL | re.MULTILINE)
EXTRAS = "torch", "torchrl", "ray", "gymnasium", "minari", "jax", "pettingzoo"


def code_of(page):
    return "\n".join(code for skipped, code in SNIPPET.findall(page.read_text()) if not skipped)


@pytest.mark.slow
@pytest.mark.parametrize(
    "page",
    [page for page in PAGES if code_of(page) and page.name not in TESTED_ELSEWHERE],
    ids=lambda page: page.name,
)
def test_a_pages_snippets_run_in_order(page, tmp_path):
    code = code_of(page)
    for extra in EXTRAS:
        if re.search(rf"\b{extra}\b|to_{extra}", code):
            need_installed(extra)
    (tmp_path / "page.py").write_text(code)
    command = [sys.executable, "page.py"]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stderr


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_a_pages_links_lead_to_files_and_headings(page):
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        file = page.parent / target if target else page
        assert file.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", file.read_text(), re.MULTILINE)
            assert anchor in [
                re.sub(r"[^\w\- ]", "", h.lower()).replace(" ", "-") for h in headings
            ]
