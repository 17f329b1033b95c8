"""`diskreplay episodes`."""

import json
from enum import StrEnum
from typing import Annotated, Any

import typer

from diskreplay.cli import arguments, terminal
from diskreplay.cli.terminal import figure, say

Sort = StrEnum("Sort", ["id", "length", "return"])
Ending = StrEnum("Ending", ["terminated", "truncated", "cut", "open"])

_METADATA_WIDTH = 48
_BULKY = ("observation_space", "action_space", "env_spec")


def _bound(meaning: str) -> Any:
    return typer.Option(metavar="N", help=meaning)


def episodes(
    store: arguments.StoreArgument,
    sort: Annotated[
        Sort, typer.Option(help="List the oldest, the longest or the highest return first.")
    ] = Sort.id,
    reverse: Annotated[bool, typer.Option("--reverse", help="Reverse the order.")] = False,
    limit: arguments.LimitOption = None,
    ended: Annotated[
        list[Ending] | None,
        typer.Option(
            metavar="HOW",
            help="List only episodes that are terminated, truncated, cut or open. May be repeated.",
        ),
    ] = None,
    stream: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME", help="List only this stream's episodes. May be repeated."),
    ] = None,
    min_length: Annotated[int | None, _bound("Leave out episodes shorter than N steps.")] = None,
    max_length: Annotated[int | None, _bound("Leave out episodes longer than N steps.")] = None,
    min_return: Annotated[float | None, _bound("Leave out returns below N.")] = None,
    max_return: Annotated[float | None, _bound("Leave out returns above N.")] = None,
    where: arguments.WhereOption = None,
    ids: Annotated[
        bool, typer.Option("--ids", help="Print only the ids, in the form that --episodes takes.")
    ] = False,
    as_json: arguments.JsonFlag = False,
    episodes: arguments.EpisodesOption = None,
    checkpoint: arguments.CheckpointOption = None,
) -> None:
    """List, sort and filter episodes.

    An episode's length and return count only the steps that are still in the store.
    """
    if ids and as_json:
        raise typer.BadParameter("choose it or --json", param_hint="--ids")
    selection = arguments.selection(episodes, where)

    from diskreplay.curation.episodes import Filter, list_episodes
    from diskreplay.store.scan import Scan

    bounds = (min_length, max_length), (min_return, max_return)
    wanted = Filter(ended or (), stream or (), *bounds, selection)
    limit = arguments.most_rows(limit, is_table=not (as_json or ids))
    with Scan(store, checkpoint) as source:
        rows, matching = list_episodes(source, wanted, sort, reverse, limit)
    if as_json:
        terminal.print_json(rows)
    elif ids:
        say(",".join(str(row["id"]) for row in rows))
    else:
        _print_episodes(rows, matching, len(source.episodes))


def _print_episodes(rows: list[dict[str, Any]], matching: int, total: int) -> None:
    if rows:
        cells = [
            (
                *(row["id"], figure(row["length"]), figure(row["return"])),
                *(row["ended"], row["stream"], _metadata(row["metadata"])),
            )
            for row in rows
        ]
        numbers = "id", "length", "return"
        terminal.print_table((*numbers, "ended", "stream", "metadata"), cells, right=numbers)
        say()
    summary = terminal.counted(total, "episode")
    summary += f", of which {matching:,} match{'es' * (matching == 1)}" * (matching < total)
    say(summary + f"; {len(rows):,} shown (--limit 0 shows all)" * (len(rows) < matching))


def _metadata(metadata: Any) -> str:
    """In brief; `--json` has all of it."""
    text = json.dumps(metadata, ensure_ascii=False)
    if isinstance(metadata, dict):
        text = " ".join(f"{key}={value}" for key, value in metadata.items() if key not in _BULKY)
    return terminal.shortened(text, _METADATA_WIDTH)
