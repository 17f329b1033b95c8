"""The pages of the reference: which names go where, and the table of contents."""

import re
import textwrap
from functools import cache
from pathlib import Path
from typing import NamedTuple

from tools.interface import markdown
from tools.interface.entries import Entry, entries

INDEX = Path(__file__).resolve().parents[2] / "docs" / "reference.md"
NOTICE = "<!-- Written by `python -m tools.interface`, from annotations and docstrings. -->"
_ALIASES = "\n".join(f"{alias} = {meaning}" for alias, meaning in markdown.ALIASES.items())
INTRODUCTION = f"""# Reference

These pages describe every public name. The names, and the [commands](cli.md), keep working in every
later release. All other modules are private. Names without a module come from
`import diskreplay as dr`.

The following holds everywhere, and is not repeated under each name:

- Any call can raise the [errors](reference/options.md#errors) `UsageError`, `StorageError` and
  `CorruptionError`. In a bucket, it can raise `LockedError` if another writer has taken over.
- `fields` names the fields to read, which by default are all of them. Arguments such as
  `storage_options` and `cache` mean what they do for [`open`](reference/buffer.md#open).
- An argument with no type can have any type, and a call with no return type returns None.
- `ArrayLike` is a NumPy array, a list, a number, or a PyTorch or JAX array on any device. `Step` is
  a mapping, a named tuple or a dataclass of such values and of text, and may be nested. `JSON` is
  whatever `json.dumps` takes, and may hold NumPy values. Signatures also use these short names:

```text
{_ALIASES}
```
"""


class Section(NamedTuple):
    """`names` default to the module's. A class brings the members that no section names."""

    page: str
    title: str
    names: str = ""
    module: str = "diskreplay"


def _buffer(members: str) -> str:
    return " ".join(f"Buffer.{member}" for member in members.split())


def _adapter(page: str, title: str, name: str) -> Section:
    return Section(page, title, module=f"diskreplay.integrations.{name}")


PAGES = {
    "buffer": "The buffer",
    "sampling": "Sampling and reading",
    "options": "Options and errors",
    "many-stores": "Many stores",
    "collecting": "Collecting and actors",
    "connectors": "Connectors",
    "datasets": "Datasets, repair and the viewer",
    "trainers": "Training libraries",
}
SECTIONS = [
    Section("buffer", "Opening and closing", "open Buffer"),
    Section(
        "buffer",
        "Adding steps",
        _buffer("add extend add_batch add_rollout add_episode end_episode discard_episode"),
    ),
    Section("buffer", "Updating steps", _buffer("update annotate update_priorities priorities")),
    Section(
        "buffer",
        "Removing steps",
        _buffer("delete delete_episodes trim expire clear resize compact"),
    ),
    Section(
        "buffer",
        "Fields and metadata",
        _buffer(
            "schema add_field drop_field rename_field metadata update_metadata update_episodes"
        ),
    ),
    Section(
        "buffer",
        "Commits and checkpoints",
        _buffer("flush refresh checkpoint delete_checkpoint checkpoints"),
    ),
    Section(
        "sampling",
        "Sampling",
        _buffer("sample sample_sequences sample_groups sample_episodes batches shift describe"),
    ),
    Section("sampling", "Reading", _buffer("ids get statistics episodes") + " Episodes"),
    Section("sampling", "Views", "Buffer.view View"),
    Section("sampling", "Batches", "Batch Episode"),
    Section("options", "Fields and codecs", "Field Jpeg H264"),
    Section("options", "Eviction", "Fifo Reservoir"),
    Section("options", "Samplers", "Uniform Prioritized Epochs Sampler RateLimit"),
    Section(
        "options",
        "Errors",
        "Error UsageError SchemaError NotEnoughData LockedError CorruptionError StorageError",
    ),
    Section("many-stores", "Sets of stores", "open_many Many"),
    Section("many-stores", "Mixes", "mix Mix"),
    Section("many-stores", "Mixtures of robots", module="diskreplay.cotraining"),
    Section("many-stores", "Finding stores", module="diskreplay.multi"),
    Section("collecting", "Actors on one machine", "Buffer.serve Server connect Client"),
    _adapter("collecting", "Gymnasium", "gymnasium"),
    _adapter("collecting", "Ray", "ray"),
    Section("connectors", "Attaching a connector", "Buffer.use"),
    Section("connectors", "Built-in connectors", module="diskreplay.connectors"),
    Section("datasets", "Importing and exporting", module="diskreplay.formats"),
    Section("datasets", "Verifying and repairing", module="diskreplay.health"),
    Section("datasets", "The viewer", module="diskreplay.viewer"),
    _adapter("trainers", "PyTorch", "torch"),
    _adapter("trainers", "LeRobot", "lerobot"),
    _adapter("trainers", "Stable-Baselines3", "sb3"),
    _adapter("trainers", "TorchRL", "torchrl"),
    _adapter("trainers", "RLlib", "rllib"),
    _adapter("trainers", "d3rlpy", "d3rlpy"),
]


def write() -> None:
    index = [NOTICE, INTRODUCTION.strip()]
    for page, title in PAGES.items():
        sections = [section for section in SECTIONS if section.page == page]
        path_of(page).parent.mkdir(exist_ok=True)
        start = [NOTICE, f"# [Reference](../reference.md): {title}"]
        path_of(page).write_text("\n\n".join([*start, *map(text, sections)]) + "\n")
        index.append(f"## [{title}](reference/{page}.md)")
        index.append("\n".join(map(row, sections)))
    INDEX.write_text("\n\n".join(index) + "\n")


def path_of(page: str) -> Path:
    return INDEX.with_suffix("") / f"{page}.md"


def anchor(heading: str) -> str:
    return re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-")


def row(section: Section) -> str:
    """The section's line in the table of contents."""
    page = f"reference/{section.page}.md"
    names = [f"[`{name}`]({page}#{anchor(_heading(section, name))})" for name in _names(section)]
    return f"- {section.title}: {', '.join(names)}"


def text(section: Section) -> str:
    blocks = [f"## {section.title}"]
    if section.module != "diskreplay":
        blocks.append(f"Import these from `{section.module}`.")
    for name in _names(section):
        first, *members = _with_members(section.module, name)
        blocks += _described("###", _heading(section, name), first, markdown.description(first))
        blocks += _described_members(section, members)
    return "\n\n".join(blocks)


def _described_members(section: Section, members: list[Entry]) -> list[str]:
    """A member that is described elsewhere gets a link, and a simple one gets an item in a list."""
    links, items, blocks = [], [], []
    for member in members:
        home, original = _original(section, member)
        signature, description = markdown.signature(member), markdown.description(member)
        if original.name != member.name:
            description = [d for d in description if d not in markdown.description(original)]
        if original.name != member.name and len(description) <= 1:
            links.append(_link(section, home, original))
        elif "\n" in signature or any(d.startswith("**Arguments") for d in description):
            blocks += _described("####", _heading(section, member.name), member, description)
        else:
            lines = textwrap.indent("\n".join(description), "  ").lstrip()
            items.append(f"- `{signature}`{': ' if lines else ''}{lines}")
    shared = f"It also has {', '.join(links)}."
    return [shared] * bool(links) + ["**Members:**\n" + "\n".join(items)] * bool(items) + blocks


def _original(section: Section, member: Entry) -> tuple[Section, Entry]:
    """The member that this one inherits, wraps or names in its docstring, or else itself."""
    core, name = _homes("diskreplay"), member.name.partition(".")[2]
    wrapped = core.get(getattr(member.target, "__wrapped__", None))
    first = wrapped or _homes(section.module)[member.target]
    if first[1].name == member.name:
        for home, entry in core.values():
            if entry.name.endswith(f".{name}") and f"`{entry.name}`" in str(member.target.__doc__):
                return home, entry
    return first


def _link(section: Section, home: Section, member: Entry) -> str:
    owner, _, name = member.name.partition(".")
    heading = _heading(home, member.name if member.name in _names(home) else owner)
    page = "" if home.page == section.page else f"{home.page}.md"
    return f"[`{name}`]({page}#{anchor(heading)})"


def _described(level: str, heading: str, entry: Entry, description: list[str]) -> list[str]:
    signature = markdown.signature(entry)
    return [
        f"{level} `{heading}`",
        *[f"```python\n{signature}\n```"] * bool(signature),
        *description,
    ]


def _heading(section: Section, name: str) -> str:
    return f"{section.module}.{name}".removeprefix("diskreplay.")


def _names(section: Section) -> list[str]:
    return section.names.split() or [e.name for e in entries(section.module) if "." not in e.name]


def _with_members(module: str, name: str) -> list[Entry]:
    named = {each for section in SECTIONS if section.module == module for each in _names(section)}
    return [
        entry
        for entry in entries(module)
        if entry.name == name or (entry.name.startswith(f"{name}.") and entry.name not in named)
    ]


@cache
def _homes(module: str) -> dict[object, tuple[Section, Entry]]:
    """Where each function or property first comes."""
    homes: dict[object, tuple[Section, Entry]] = {}
    for section in SECTIONS:
        for name in _names(section) if section.module == module else ():
            for entry in _with_members(module, name):
                homes.setdefault(entry.target, (section, entry))
    return homes
