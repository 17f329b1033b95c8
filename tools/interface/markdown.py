"""An entry's signature and docstring, as Markdown."""

import inspect
import re
import textwrap
import types
import typing
from typing import Any

import numpy as np

from tools.interface.entries import Entry

_WIDTH = 96
_UNQUALIFIED = {"builtins", "collections", "diskreplay", "os", "pathlib", "typing"}
_LABELS = {"Args": "Arguments"}
_LABEL = re.compile(r"^(Args|Attributes|Returns|Yields|Raises):", re.MULTILINE)
_ITEM = re.compile(r"^([\w*, ]+): ", re.MULTILINE)


def signature(entry: Entry) -> str:
    """As the name would be declared, or "" for a class that users do not construct."""
    name, target = entry.name.rpartition(".")[2], entry.target
    if isinstance(target, property):
        return f"{name}: {type_name(target.fget.__annotations__.get('return', Any))}"
    if inspect.isclass(target) and issubclass(target, Exception):
        return f"class {name}({', '.join(map(type_name, target.__bases__))})"
    if entry.signature is None:
        return ""
    start, returned = "class " * inspect.isclass(target) + name, entry.signature.return_annotation
    end = "" if returned is inspect.Signature.empty else f" -> {type_name(returned)}"
    parts = _parameters(list(entry.signature.parameters.values()))
    if len(line := f"{start}({', '.join(parts)}){end}") <= _WIDTH:
        return line
    return "\n".join([f"{start}(", *(f"    {part}," for part in parts), f"){end}"])


def description(entry: Entry) -> str:
    """The docstring, with its `Args` and `Attributes` as lists, and its labels in bold."""
    text, *labelled = _LABEL.split(inspect.cleandoc(entry.target.__doc__ or ""))
    blocks = [text.strip()]
    for label, body in zip(labelled[::2], labelled[1::2], strict=True):
        body, *after = re.split(r"\n\n(?=\S)", body, maxsplit=1)
        heading = f"**{_LABELS.get(label, label)}:**"
        if label in ("Args", "Attributes"):
            blocks += [heading, _ITEM.sub(_bullet, textwrap.dedent(body).strip())]
        else:
            blocks.append(f"{heading} {inspect.cleandoc(body)}")
        blocks += map(str.strip, after)
    return "\n\n".join(filter(None, blocks))


def type_name(annotation: Any) -> str:
    """The same on every version of Python. `Annotated[Any, "text"]` is shown as its text."""
    origin, parts = typing.get_origin(annotation), typing.get_args(annotation)
    if isinstance(annotation, list):
        return f"[{', '.join(map(type_name, annotation))}]"
    if origin is typing.Annotated:
        return parts[1]
    if origin in (typing.Union, types.UnionType):
        return " | ".join(sorted(dict.fromkeys(map(type_name, parts)), key="None".__eq__))
    if origin is typing.Literal:
        return " | ".join(map(repr, parts))
    if origin is not None:
        is_bare = not parts or origin in (np.ndarray, np.dtype) or origin.__name__ == "PathLike"
        return type_name(origin) + ("" if is_bare else type_name(list(parts)))
    if not hasattr(annotation, "__name__"):
        return (
            "..." if annotation is ... else str(getattr(annotation, "__forward_arg__", annotation))
        )
    package = annotation.__module__.partition(".")[0]
    prefix = "" if package in _UNQUALIFIED else "np." if package == "numpy" else f"{package}."
    return "None" if annotation is type(None) else prefix + annotation.__name__


def _parameters(parameters: list[inspect.Parameter]) -> list[str]:
    parts, kinds = [], [each.kind for each in parameters]
    for at, each in enumerate(parameters):
        if each.kind is each.KEYWORD_ONLY and not {each.kind, each.VAR_POSITIONAL} & {*kinds[:at]}:
            parts.append("*")
        text = str(each.replace(annotation=each.empty, default=each.empty))
        if each.annotation is not each.empty:
            text += f": {type_name(each.annotation)}"
        if each.default is not each.empty:
            text += f" = {each.default!r}".replace("<factory>", "...")
        parts.append(text)
        if each.kind is each.POSITIONAL_ONLY and each.kind not in kinds[at + 1 :]:
            parts.append("/")
    return parts


def _bullet(item: re.Match[str]) -> str:
    return "- " + ", ".join(f"`{name}`" for name in item[1].split(", ")) + ": "
