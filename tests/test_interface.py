"""The public names, arguments, commands and flags are those in interface.txt and the reference.

A line may be added to interface.txt, with `python -m tools.interface --pins`. None may ever be
removed. `python -m tools.interface` rewrites the reference.
"""

import re
from pathlib import Path

import pytest

import diskreplay as dr
from tests.support import need
from tools.interface import entries, reference

PINNED = (Path(__file__).parent / "interface.txt").read_text().splitlines()
NEEDS = {"sb3": "stable_baselines3", "rllib": "ray.rllib", "lerobot": "torch", "d3rlpy": "numpy"}


def pinned(prefix):
    return {line for line in PINNED if line.startswith(f"{prefix}:")}


@pytest.mark.parametrize("module", entries.MODULES)
def test_a_module_offers_what_is_pinned_and_the_reference_describes_it(module):
    if ".integrations." in module:
        adapter = module.rpartition(".")[2]
        need(NEEDS.get(adapter, adapter))
    assert set(entries.pins(module)) == pinned(module)
    sections = [section for section in reference.SECTIONS if section.module == module]
    assert sections
    for section in sections:
        assert reference.text(section) in reference.path_of(section.page).read_text()
        assert reference.row(section) in reference.INDEX.read_text()


def test_every_name_of_the_package_has_a_place_in_the_reference():
    placed = {name for section in reference.SECTIONS for name in section.names.split()}
    assert placed >= set(dr.__all__)


@pytest.mark.parametrize("name", reference.PAGES)
def test_the_references_links_lead_to_one_heading_each(name):
    page = reference.path_of(name)
    for target, anchor in re.findall(r"\]\(([^)#]*)#([^)]*)\)", page.read_text()):
        text = (page.parent / target if target else page).read_text()
        headings = re.findall(r"^#+ (.*)", text, re.MULTILINE)
        assert list(map(reference.anchor, headings)).count(anchor) == 1, anchor


def test_the_commands_and_flags_are_those_pinned():
    assert set(entries.command_pins()) == pinned("command")
