"""The public names, arguments, commands and flags are those in interface.txt.

A line may be added there, with `python -m tools.interface --pins`. None may ever be removed.
"""

from pathlib import Path

import pytest

from tests.support import need
from tools import interface

PINNED = (Path(__file__).parent / "interface.txt").read_text().splitlines()
NEEDS = {"sb3": "stable_baselines3", "rllib": "ray.rllib", "lerobot": "torch"}


def pinned(prefix):
    return {line for line in PINNED if line.startswith(f"{prefix}:")}


@pytest.mark.parametrize("module", interface.MODULES)
def test_a_module_offers_what_is_pinned_and_the_reference_describes_it(module):
    if ".integrations." in module:
        adapter = module.rpartition(".")[2]
        need(NEEDS.get(adapter, adapter))
    assert set(interface.pins(module)) == pinned(module)
    assert interface.reference_section(module) in interface.REFERENCE.read_text()


def test_the_commands_and_flags_are_those_pinned():
    assert set(interface.command_pins()) == pinned("command")
