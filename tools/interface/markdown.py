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

# The reference's introduction explains these types and arguments once, for all its pages.
ALIASES = {
    "Codecs": "str | Jpeg | H264 | Mapping[str, str | Jpeg | H264 | None]",
    "AnySampler": "Uniform | Prioritized | Epochs | Sampler",
    "Locations": "str | PathLike | Iterable[str | PathLike]",
    "Location": "str | PathLike",
    "Names": "Iterable[str] | str",
}
_COMMON_ARGUMENT = re.compile(
    r"^[\w, ]+: (passed to `dr.open`|as for `open`|passed to fsspec, as in `open`"
    r"|fsspec's options for the (store|URLs)|the fields to read. By default all are read)\.\n",
    re.MULTILINE,
)
_ONLY_NAMES_THE_TYPE = re.compile(r"(the|a) (open |running |connected |generator of )?`\w+`(es)?\.")


def signature(entry: Entry) -> str:
    """As the name would be declared, or "" for a class that users do not construct."""
    name, target = entry.name.rpartition(".")[2], entry.target
    if isinstance(target, property):
        return f"{name}: {_short_name(target.fget.__annotations__.get('return', Any))}"
    if inspect.isclass(target) and issubclass(target, Exception):
        return f"class {name}({', '.join(map(type_name, target.__bases__))})"
    if entry.signature is None:
        return ""
    start, returned = "class " * inspect.isclass(target) + name, entry.signature.return_annotation
    end = "" if returned in (inspect.Signature.empty, None) else f" -> {_short_name(returned)}"
    parts = _parameters(list(entry.signature.parameters.values()))
    if len(line := f"{start}({', '.join(parts)}){end}") <= _WIDTH:
        return line
    return "\n".join([f"{start}(", *(f"    {part}," for part in parts), f"){end}"])


def description(entry: Entry) -> list[str]:
    """The docstring's paragraphs, with `Args` and `Attributes` as lists, and labels in bold."""
    text, *labelled = _LABEL.split(inspect.cleandoc(entry.target.__doc__ or ""))
    blocks = text.strip().split("\n\n")
    for label, body in zip(labelled[::2], labelled[1::2], strict=True):
        body, *after = re.split(r"\n\n(?=\S)", body, maxsplit=1)
        blocks += [_labelled(label, body), *map(str.strip, after)]
    return list(filter(None, blocks))


def _labelled(label: str, body: str) -> str:
    heading = f"**{_LABELS.get(label, label)}:**"
    if label in ("Args", "Attributes"):
        items = _COMMON_ARGUMENT.sub("", textwrap.dedent(body).strip() + "\n").strip()
        return items and f"{heading}\n{_ITEM.sub(_bullet, items)}"
    body = inspect.cleandoc(body)
    return "" if _ONLY_NAMES_THE_TYPE.fullmatch(body) else f"{heading} {body}"


def _short_name(annotation: Any) -> str:
    name = type_name(annotation).replace("str | Iterable[str]", ALIASES["Names"])
    for alias, meaning in ALIASES.items():
        name = name.replace(meaning, alias)
    return name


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
        if each.annotation not in (each.empty, Any):
            text += f": {_short_name(each.annotation)}"
        if each.default is not each.empty:
            equals = " = " if ":" in text else "="
            text += f"{equals}{each.default!r}".replace("<factory>", "...")
        parts.append(text)
        if each.kind is each.POSITIONAL_ONLY and each.kind not in kinds[at + 1 :]:
            parts.append("/")
    return parts


def _bullet(item: re.Match[str]) -> str:
    return "- " + ", ".join(f"`{name}`" for name in item[1].split(", ")) + ": "
