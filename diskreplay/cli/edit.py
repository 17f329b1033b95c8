"""`diskreplay delete`, `compact` and `checkpoints`: they change a store in place."""

import json
from functools import partial
from typing import Annotated, Any

import typer

from diskreplay.cli import arguments, dialogue, terminal
from diskreplay.cli.terminal import counted, say

_METADATA_WIDTH = 60


def delete(
    store: arguments.StoreArgument,
    episodes: arguments.EpisodesOption = None,
    ids: Annotated[
        list[str] | None,
        typer.Option("--ids", "--id", metavar="IDS", help="Delete these steps, as in 3,7,10-19."),
    ] = None,
    everything: Annotated[
        bool,
        typer.Option("--all", help="Delete every step, but keep the settings and checkpoints."),
    ] = False,
    yes: arguments.YesFlag = False,
    where: arguments.WhereOption = None,
) -> None:
    """Delete episodes or steps.

    The remaining steps keep their ids. If an id that you name does not exist, nothing is deleted.
    """
    selection, step_ranges = arguments.selection(episodes, where), arguments.id_ranges("--ids", ids)
    if everything == bool(selection or step_ranges):
        raise typer.BadParameter("say what to delete: --episodes, --where or --ids, or else --all")

    from diskreplay.curation import edits

    confirm = partial(dialogue.confirm, yes=yes)
    count = edits.delete(store, selection, step_ranges, everything, confirm)
    say(f"Deleted {counted(count, 'step')} from {terminal.shown(store)}")


def compact(store: arguments.StoreArgument) -> None:
    """Free the disk space of deleted and evicted steps.

    Compaction changes no step, id or later sample. Steps that a checkpoint needs stay on disk.
    """
    from diskreplay.curation import edits
    from diskreplay.store import overview

    before = overview.describe(store)
    edits.compact(store)
    sizes = [terminal.byte_count(each["bytes"]) for each in (before, overview.describe(store))]
    say(f"Compacted {terminal.shown(store)} from {sizes[0]} to {sizes[1]}")
    if before["checkpoints"]:
        say(f"It still has the steps of {counted(len(before['checkpoints']), 'checkpoint')}.")


def checkpoints(
    store: arguments.StoreArgument,
    create: Annotated[
        str | None,
        typer.Option(metavar="NAME", help="Save the store's current state under this name."),
    ] = None,
    delete: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME", help="Delete this checkpoint. May be repeated."),
    ] = None,
    rewind: Annotated[
        str | None, typer.Option(metavar="NAME", help="Restore the store to this checkpoint.")
    ] = None,
    yes: arguments.YesFlag = False,
    as_json: arguments.JsonFlag = False,
) -> None:
    """List, create, delete or rewind to checkpoints.

    The command always ends by listing the store's checkpoints, oldest first.
    """
    if sum(option is not None for option in (create, delete or None, rewind)) > 1:
        raise typer.BadParameter("choose one of --create, --delete and --rewind")

    from diskreplay.curation import edits

    confirm = partial(dialogue.confirm, yes=yes)
    if create is not None:
        edits.create_checkpoint(store, create, confirm)
    elif delete:
        edits.delete_checkpoints(store, delete, confirm)
    elif rewind is not None:
        edits.rewind(store, rewind, confirm)
    (terminal.print_json if as_json else _print_checkpoints)(edits.list_checkpoints(store))


def _print_checkpoints(entries: list[dict[str, Any]]) -> None:
    rows = [
        (each["name"], f"{each['steps']:,}", each["time"], _metadata(each["metadata"]))
        for each in entries
    ]
    if rows:
        terminal.print_table(("name", "steps", "time", "metadata"), rows, right=("steps",))
    else:
        say("0 checkpoints")


def _metadata(metadata: Any) -> str:
    text = "" if metadata == {} else json.dumps(metadata, ensure_ascii=False)
    return terminal.shortened(text, _METADATA_WIDTH)
