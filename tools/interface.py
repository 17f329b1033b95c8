"""The public interface, read from the code: `python -m tools.interface` rewrites the reference.

With `--pins` it prints the lines that tests/interface.txt holds, one for each name, argument and
flag that later releases must keep.
"""

import dataclasses
import importlib
import inspect
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import typer

from diskreplay.cli import _make_app

REFERENCE = Path(__file__).resolve().parent.parent / "docs" / "reference.md"
CORE = ["", ".connectors", ".formats", ".health", ".multi", ".viewer"]
ADAPTERS = ["gymnasium", "torch", "lerobot", "sb3", "torchrl", "ray", "rllib"]
MODULES = [f"diskreplay{name}" for name in CORE]
MODULES += [f"diskreplay.integrations.{name}" for name in ADAPTERS]
# What public calls return, and users never construct.
RETURNED = {"Buffer", "Client", "Episodes", "Many", "Mix", "RemoteBuffer", "Server", "View"}
INTRODUCTION = """# Reference

These names, and the [commands](cli.md), keep working in every later release. All other modules are
private. `help()` describes a name in full. `python -m tools.interface` writes this page.
The [d3rlpy adapter](d3rlpy.md) needs an environment of its own, and is described on its page.
"""


class Entry(NamedTuple):
    """A class, function or member. `parameters` is None for an attribute."""

    name: str
    parameters: list[inspect.Parameter] | None
    summary: str
    target: Any = None

    def call(self) -> str:
        if self.parameters is None:
            return self.name
        return self.name + str(inspect.Signature(self.parameters))


def entries(module_name: str) -> Iterator[Entry]:
    module = importlib.import_module(module_name)
    for name in module.__all__:
        value = getattr(module, name)
        is_error = inspect.isclass(value) and issubclass(value, Exception)
        parameters = None if is_error or name in RETURNED else _parameters(value)
        yield Entry(name, parameters, _summary(value))
        if inspect.isclass(value):
            yield from _members(name, value)


def pins(module_name: str) -> list[str]:
    lines = []
    for entry in entries(module_name):
        lines.append(f"{module_name}:{entry.name}")
        for place, each in enumerate(entry.parameters or []):
            where = "keyword" if each.kind in (each.KEYWORD_ONLY, each.VAR_KEYWORD) else place
            lines.append(f"{module_name}:{entry.name} {where} {each}")
    return lines


def command_pins() -> list[str]:
    commands: Any = typer.main.get_command(_make_app())
    return [
        f"command:{name} {'/'.join(each.opts) if each.opts[0].startswith('-') else place}"
        for name, command in sorted(commands.commands.items())
        for place, each in enumerate(command.params)
    ]


def reference_section(module_name: str) -> str:
    """A member that several classes inherit is described once."""
    lines, described = [f"## {module_name}\n"], {}
    shared: dict[tuple[str, str], list[str]] = {}
    for entry in entries(module_name):
        owner, _, member = entry.name.rpartition(".")
        if owner and not entry.summary:  # It is a method of the protocol that its class follows.
            continue
        if entry.target is not None and entry.target in described:
            shared.setdefault((owner, described[entry.target]), []).append(f"`{member}`")
            continue
        described[entry.target] = owner
        call = entry._replace(name=member).call()
        lines.append(
            f"  - `{call}` {entry.summary}" if owner else f"- **`{call}`** {entry.summary}"
        )
    lines += [""] * bool(shared)
    lines += [f"`{a}` also has `{b}`'s {', '.join(names)}." for (a, b), names in shared.items()]
    return "\n".join(line.rstrip() for line in lines) + "\n"


def _members(name: str, kind: type) -> Iterator[Entry]:
    ours = [base for base in kind.__mro__ if base.__module__.startswith("diskreplay")]
    seen = (
        {field.name for field in dataclasses.fields(kind)}
        if dataclasses.is_dataclass(kind)
        else set()
    )
    seen |= set(getattr(kind, "_fields", ()))
    for base in ours:
        for member, value in vars(base).items():
            is_public = not member.startswith("_") and member not in seen
            if is_public and (isinstance(value, property) or inspect.isroutine(value)):
                parameters = (
                    None if isinstance(value, property) else _parameters(getattr(kind, member))
                )
                yield Entry(f"{name}.{member}", parameters, _summary(value), value)
            seen.add(member)


def _parameters(target: Any) -> list[inspect.Parameter]:
    if inspect.isclass(target) and target.__init__ is not object.__init__:
        target = target.__init__  # Not the `__call__` of another library's metaclass.
    return [
        each.replace(annotation=each.empty)
        for each in inspect.signature(target).parameters.values()
        if each.name != "self" and not each.name.startswith("_")
    ]


def _summary(target: Any) -> str:
    return " ".join((target.__doc__ or "").split("\n\n")[0].split())


if __name__ == "__main__":
    if "--pins" in sys.argv:
        print("\n".join([*(line for name in MODULES for line in pins(name)), *command_pins()]))
    else:
        REFERENCE.write_text("\n".join([INTRODUCTION, *map(reference_section, MODULES)]))
