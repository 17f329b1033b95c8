"""The `--compression` option, which several commands take."""

from typing import Annotated, Any

import typer

CompressionOption = Annotated[
    list[str] | None,
    typer.Option(
        "--compression",
        metavar="[PATTERN=]CODEC",
        help="Compress every image field, or the fields that match PATTERN, with delta, jpeg, "
        "h264, depth, zstd, blosc or none. With patterns, it may be repeated.",
    ),
]


def chosen_codecs(given: list[str] | None) -> Any:
    """As `open` takes them."""
    from diskreplay.codecs.settings import NAMES

    known = {str(name).lower(): name for name in NAMES}
    rules: dict[str, Any] = {}
    for text in given or ():
        pattern, equals, codec = text.rpartition("=")
        if codec.lower() not in known or (equals and not pattern):
            raise _refusal(
                f"{text!r} is not CODEC or PATTERN=CODEC, with one of {', '.join(known)}"
            )
        rules.setdefault(pattern, known[codec.lower()])
    if "" in rules and len(given or ()) > 1:
        raise _refusal("a codec for every picture stands alone; give each one a PATTERN=")
    return rules.get("", rules or None)


def _refusal(message: str) -> typer.BadParameter:
    return typer.BadParameter(message, param_hint="--compression")
