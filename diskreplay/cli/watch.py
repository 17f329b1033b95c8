"""`view` and `render`."""

import os
import sys
import threading
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Any

import typer

from diskreplay.cli import arguments, dialogue, terminal
from diskreplay.errors import UsageError

_USUAL_PORT = 8642


def view(
    stores: arguments.StoresArgument,
    port: Annotated[
        int | None,
        typer.Option(min=0, max=65535, help=f"By default {_USUAL_PORT}, or any if that is taken."),
    ] = None,
    browser: Annotated[bool, typer.Option(help="Open the page, if there is a desktop.")] = True,
    episodes: arguments.EpisodesOption = None,
    where: arguments.WhereOption = None,
    checkpoint: arguments.CheckpointOption = None,
    edit: Annotated[
        bool, typer.Option("--edit", help="Let the page tag, trim and label one store's episodes.")
    ] = False,
) -> None:
    """Browse and play episodes in a local web page.

    It follows the stores as they grow, and waits for one that does not exist yet. Among several
    stores, --episodes chooses those ids in each.
    """
    from diskreplay.viewer import Viewer

    ids = _episode_ids(stores, arguments.selection(episodes, where).episodes, checkpoint)
    port = _usual_port() if port is None else port
    with Viewer(
        stores, port=port, episodes=ids, where=where, checkpoint=checkpoint, edit=edit
    ) as viewer:
        _note_absence(stores)
        print(f"{'Editing' if edit else 'Viewing'} at {viewer.url} (Ctrl+C stops)", flush=True)
        if browser and _has_desktop():
            import webbrowser

            threading.Thread(target=webbrowser.open, args=[viewer.url], daemon=True).start()
        with suppress(KeyboardInterrupt):
            threading.Event().wait()


def render(
    store: arguments.StoreArgument,
    file: Annotated[Path, typer.Argument(metavar="FILE", help="Ends in .gif or .mp4.")],
    episode: Annotated[
        str, typer.Option(help="An id, or first, last, longest, best or worst.")
    ] = "first",
    field: Annotated[
        list[str] | None,
        typer.Option(help="A camera; repeat it for several side by side. By default, all."),
    ] = None,
    fps: Annotated[float, typer.Option(help="Steps a second.")] = 30.0,
    scale: Annotated[
        float | None, typer.Option(help="By default, small pictures grow to 256 pixels or more.")
    ] = None,
    yes: arguments.YesFlag = False,
    as_json: arguments.JsonFlag = False,
    checkpoint: arguments.CheckpointOption = None,
) -> None:
    """Write an episode as a GIF or an MP4."""
    from diskreplay import viewer

    if replaces := file.expanduser().is_file():
        dialogue.confirm(f"This will replace {file}.", yes)
    with dialogue.progress("Rendering") as progress:
        report = viewer.render(
            store,
            file,
            episode=int(episode) if episode.isdecimal() and len(episode) < 100 else episode,
            fields=field,
            fps=fps,
            scale=scale,
            overwrite=replaces,
            progress=progress,
            checkpoint=checkpoint,
        )
    if as_json:
        terminal.print_json(report)
    else:
        terminal.say(
            f"Wrote {file}: episode {report['episode']}, {', '.join(report['fields'])}, "
            f"{report['frames']:,} frames of {report['width']} x {report['height']}, "
            f"{terminal.byte_count(report['bytes'])}"
        )


def _episode_ids(stores: list[str], wanted: Sequence[range], checkpoint: str | None) -> Any:
    import numpy as np

    import diskreplay as dr
    from diskreplay.curation.steps import chosen
    from diskreplay.multi import find_stores

    if not wanted:
        return None
    known = []
    for url in find_stores(stores):
        with dr.open(url, "r", checkpoint=checkpoint) as store:
            known.append(store.episodes.ids())
    return chosen(np.unique(np.concatenate(known)), wanted, "episode")


def _note_absence(stores: list[str]) -> None:
    """The address may be mistyped."""
    from diskreplay.multi import find_stores

    try:
        find_stores(stores)
    except UsageError as error:
        print(terminal.safe_text(f"Waiting for a store: {error}"), file=sys.stderr, flush=True)


def _usual_port() -> int:
    """A steady port keeps bookmarks and tunnels working."""
    import socket

    try:
        with socket.create_server(("127.0.0.1", _USUAL_PORT)):
            return _USUAL_PORT
    except OSError:
        return 0


def _has_desktop() -> bool:
    """Without one, `webbrowser` would start a text browser in this terminal."""
    has_display = any(os.environ.get(name) for name in ("DISPLAY", "WAYLAND_DISPLAY", "BROWSER"))
    return sys.stdout.isatty() and (has_display or sys.platform == "darwin")
