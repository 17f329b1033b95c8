"""The public names, and the lines that pin them."""

import dataclasses
import importlib
import inspect
import sys
from collections.abc import Iterator
from functools import cache
from importlib.util import find_spec
from types import ModuleType
from typing import Any, NamedTuple
from unittest.mock import MagicMock

import typer

from diskreplay.cli import _make_app

CORE = ["", ".connectors", ".cotraining", ".formats", ".health", ".multi", ".viewer"]
ADAPTERS = ["gymnasium", "torch", "lerobot", "sb3", "torchrl", "ray", "rllib", "d3rlpy"]
MODULES = [f"diskreplay{name}" for name in CORE]
MODULES += [f"diskreplay.integrations.{name}" for name in ADAPTERS]
# What public calls return, and users never construct.
RETURNED = {"Buffer", "Client", "Episodes", "Many", "Mix", "RemoteBuffer", "Server", "View"}


class Entry(NamedTuple):
    """A class, function or member. A property has no `signature`, nor has a returned class."""

    name: str
    target: Any
    signature: inspect.Signature | None


@cache
def entries(module_name: str) -> list[Entry]:
    module, found = _imported(module_name), []
    for name in module.__all__:
        value = getattr(module, name)
        is_error = inspect.isclass(value) and issubclass(value, Exception)
        found.append(
            Entry(name, value, None if is_error or name in RETURNED else _signature(value))
        )
        if inspect.isclass(value):
            found += _members(name, value)
    return found


def pins(module_name: str) -> list[str]:
    lines = []
    for entry in entries(module_name):
        lines.append(f"{module_name}:{entry.name}")
        for place, each in enumerate(
            entry.signature.parameters.values() if entry.signature else []
        ):
            where = "keyword" if each.kind in (each.KEYWORD_ONLY, each.VAR_KEYWORD) else place
            lines.append(
                f"{module_name}:{entry.name} {where} {each.replace(annotation=each.empty)}"
            )
    return lines


def command_pins() -> list[str]:
    commands: Any = typer.main.get_command(_make_app())
    return [
        f"command:{name} {'/'.join(each.opts) if each.opts[0].startswith('-') else place}"
        for name, command in sorted(commands.commands.items())
        for place, each in enumerate(command.params)
    ]


def _imported(module_name: str) -> ModuleType:
    """d3rlpy cannot be installed beside RLlib. Only the adapter's own signatures and docstrings are
    read, so a placeholder does for the library, and neither stays imported."""
    if not module_name.endswith(".d3rlpy") or find_spec("d3rlpy"):
        return importlib.import_module(module_name)
    library = MagicMock()
    library.dataset.ReplayBufferBase = object
    parts = {f"d3rlpy.{name}": getattr(library, name) for name in ("dataset", "constants")}
    sys.modules.update(parts, d3rlpy=library)
    try:
        return importlib.import_module(module_name)
    finally:
        for name in [name for name in sys.modules if "d3rlpy" in name.split(".")]:
            del sys.modules[name]
        vars(sys.modules["diskreplay.integrations"]).pop("d3rlpy", None)


def _members(name: str, kind: type) -> Iterator[Entry]:
    seen = set(getattr(kind, "_fields", ()))
    if dataclasses.is_dataclass(kind):
        seen |= {field.name for field in dataclasses.fields(kind)}
    for base in kind.__mro__:
        for member, value in vars(base).items() if base.__module__.startswith("diskreplay") else ():
            if not member.startswith("_") and member not in seen:
                if isinstance(value, property):
                    yield Entry(f"{name}.{member}", value, None)
                elif inspect.isroutine(value):
                    yield Entry(f"{name}.{member}", value, _signature(getattr(kind, member)))
            seen.add(member)


def _signature(target: Any) -> inspect.Signature:
    is_class = inspect.isclass(target)
    if is_class and target.__init__ is not object.__init__:
        target = target.__init__  # Not the `__call__` of another library's metaclass.
    found = inspect.signature(target)
    kept = [p for name, p in found.parameters.items() if name != "self" and name[0] != "_"]
    return inspect.Signature(
        kept, return_annotation=found.empty if is_class else found.return_annotation
    )
