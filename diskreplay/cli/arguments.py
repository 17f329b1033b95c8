"""The arguments and options that several commands take, and how their text is read."""

import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Annotated, Any

import typer

from diskreplay.errors import UsageError

if TYPE_CHECKING:
    from diskreplay.curation.selection import Selection


StoreArgument = Annotated[str, typer.Argument(metavar="STORE", help="A store's path or URL.")]
StoresArgument = Annotated[
    list[str],
    typer.Argument(metavar="STORE", help="Stores, folders of stores, or quoted glob patterns."),
]
JsonFlag = Annotated[bool, typer.Option("--json", help="Print the result as JSON.")]
YesFlag = Annotated[bool, typer.Option("--yes", help="Do not ask for confirmation.")]
FieldsOption = Annotated[
    list[str] | None,
    typer.Option("--fields", metavar="NAMES", help="Use only these fields, separated by commas."),
]
CheckpointOption = Annotated[
    str | None,
    typer.Option("--checkpoint", metavar="NAME", help="Read the store as it was at a checkpoint."),
]
EpisodesOption = Annotated[
    list[str] | None,
    typer.Option(
        "--episodes", "--episode", metavar="IDS", help="Choose episodes by id, as in 3,7,10-19."
    ),
]
WhereOption = Annotated[
    list[str] | None,
    typer.Option(
        "--where",
        metavar="CONDITION",
        help="Choose the episodes that meet a condition, such as success=true or "
        "'length>100'. If it is repeated, all must hold.",
    ),
]
CompressionOption = Annotated[
    list[str] | None,
    typer.Option(
        "--compression",
        metavar="[PATTERN=]CODEC",
        help="Compress every image field, or the fields that match PATTERN, with delta, jpeg, "
        "h264, depth, zstd, blosc or none. With patterns, it may be repeated.",
    ),
]
LimitOption = Annotated[
    int | None,
    typer.Option(
        min=0, metavar="N", help="Print at most N rows, or all for 0. By default, a table has 20."
    ),
]

_TABLE_ROWS = 20


@contextmanager
def reading(option: str) -> Iterator[None]:
    """A refusal of an option's value is wrong usage, which has its own exit status."""
    try:
        yield
    except UsageError as error:
        raise typer.BadParameter(str(error), param_hint=option) from None


def most_rows(limit: int | None, is_table: bool) -> int | None:
    """From `--limit`. None is all."""
    return _TABLE_ROWS if limit is None and is_table else limit or None


def items_of(values: Iterable[str] | None) -> list[str]:
    """An option that may be repeated, and whose values may be lists with commas."""
    return [item.strip() for value in values or () for item in value.split(",")]


def id_ranges(option: str, values: Iterable[str] | None) -> list[range]:
    """Ids given as in `3,7,10-19`, where a range includes both ends."""
    ranges = []
    for item in items_of(values):
        match = re.fullmatch(r"([0-9]{1,18})(?:-([0-9]{1,18}))?", item)
        if not match or int(match[2] or match[1]) < int(match[1]):
            raise typer.BadParameter(
                f"{item!r} is neither an id nor a rising range, such as 10-19", param_hint=option
            )
        ranges.append(range(int(match[1]), int(match[2] or match[1]) + 1))
    return ranges


def selection(episodes: Iterable[str] | None, where: Iterable[str] | None) -> "Selection":
    """From `--episodes` and `--where`."""
    from diskreplay.base import conditions

    with reading("--where"):
        chosen = id_ranges("--episodes", episodes), conditions.checked(where or ())

    from diskreplay.curation.selection import Selection

    return Selection(*chosen)


def pairs_of(option: str, values: Iterable[str] | None) -> dict[str, str]:
    """An option that may be repeated, with values of the form NAME=VALUE."""
    pairs: dict[str, str] = {}
    for text in values or ():
        name, equals, value = text.partition("=")
        if not (name and equals) or name in pairs:
            fault = f"{name!r} is named twice" if name in pairs else f"{text!r} is not NAME=VALUE"
            raise typer.BadParameter(fault, param_hint=option)
        pairs[name] = value
    return pairs


def chosen_codecs(given: list[str] | None) -> Any:
    """From `--compression`, as `open` takes them."""
    from diskreplay.codecs.settings import NAMES

    known = {str(name).lower(): name for name in NAMES}
    rules: dict[str, Any] = {}
    for text in given or ():
        pattern, equals, codec = text.rpartition("=")
        if codec.lower() not in known or (equals and not pattern):
            fault = f"{text!r} is not CODEC or PATTERN=CODEC, with one of {', '.join(known)}"
            raise typer.BadParameter(fault, param_hint="--compression")
        rules.setdefault(pattern, known[codec.lower()])
    if "" in rules and len(given or ()) > 1:
        fault = "a codec for every picture stands alone; give each one a PATTERN="
        raise typer.BadParameter(fault, param_hint="--compression")
    return rules.get("", rules or None)
