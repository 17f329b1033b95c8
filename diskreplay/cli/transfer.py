"""`import` and `export`."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict
from enum import StrEnum
from typing import TYPE_CHECKING, Annotated, Any

import typer

from diskreplay.cli import arguments
from diskreplay.cli.dialogue import progress, stopping_on_terminate
from diskreplay.cli.terminal import byte_count, counted, print_json, print_table, say, shown

if TYPE_CHECKING:
    from diskreplay.curation.selection import Selection

_BOTH_WAYS = ("minari", "hdf5", "zarr", "lerobot", "parquet", "npz", "robomimic")
_EXPORTED = (*_BOTH_WAYS, "lerobot-v2.1")
_IMPORTED = (*_BOTH_WAYS, "rlds", "rllib", "dreamer", "csv")

LastRow = StrEnum("LastRow", ["step", "observation"])
Observed = StrEnum("Observed", ["before", "after"])
Exclude = Annotated[
    list[str] | None, typer.Option(metavar="FIELD", help="Leave out this field. May be repeated.")
]
Derive = Annotated[
    bool,
    typer.Option(
        "--derive-next-obs",
        help="Take next_obs from the following step, if there is none. A terminal step repeats "
        "its observation, and the last step of any other episode is dropped.",
    ),
]


def import_(
    source: Annotated[str, typer.Argument(metavar="SOURCE", help="A dataset's path or URL.")],
    store: arguments.StoreArgument,
    format: Annotated[
        str | None,
        typer.Option(
            metavar="F",
            help=f"Read it as one of {', '.join(_IMPORTED)}. By default, it is detected.",
        ),
    ] = None,
    exclude: Exclude = None,
    renames: Annotated[
        list[str] | None,
        typer.Option(
            "--map",
            metavar="SOURCE=FIELD",
            help="Rename a column or a group of the dataset. May be repeated.",
        ),
    ] = None,
    complete_only: Annotated[
        bool,
        typer.Option(
            "--complete-only", help="Skip episodes that lack some data, instead of failing."
        ),
    ] = False,
    derive_next_obs: Derive = False,
    episode_length: Annotated[
        int | None,
        typer.Option(
            min=1,
            metavar="N",
            help="Truncate a flat table's episodes at N steps. Arrays shaped (episodes, N, "
            "...) are read as one episode a row.",
        ),
    ] = None,
    ends_at: Annotated[
        list[str] | None,
        typer.Option(
            metavar="COLUMN",
            help="End a flat table's episodes where this column is true. May be repeated.",
        ),
    ] = None,
    last_row: Annotated[
        LastRow | None,
        typer.Option(
            metavar="step|observation",
            help="Say whether the last row of an RLDS episode is a step or only the final "
            "observation.",
        ),
    ] = None,
    observed: Annotated[
        Observed | None,
        typer.Option(
            metavar="before|after",
            help="Say whether a row's observation was seen before that row's action or after it.",
        ),
    ] = None,
    bgr: Annotated[
        bool,
        typer.Option(
            "--bgr", help="Swap red and blue in the encoded images of HDF5, npz or Parquet."
        ),
    ] = False,
    compression: arguments.CompressionOption = None,
    dry_run: Annotated[
        bool, typer.Option("--dry-run", help="Report what would be imported, and change nothing.")
    ] = False,
    evict: Annotated[
        bool,
        typer.Option(
            "--evict", help="Evict steps if the dataset does not fit the store's capacity."
        ),
    ] = False,
    as_json: arguments.JsonFlag = False,
) -> None:
    """Add a dataset's episodes to a new or existing store.

    If the import fails, no episode is added. It ends with a note for each thing that was left out,
    repaired or assumed. Try an unfamiliar dataset with --dry-run first.
    """
    from diskreplay.formats import import_dataset, registry

    with arguments.reading("--format"):
        format = None if format is None else registry.format_name(format, registry.READERS)
    mapping, codecs = _mapping(renames), arguments.chosen_codecs(compression)
    with stopping_on_terminate(), progress("Importing episodes") as advance:
        report = import_dataset(
            source,
            store,
            format,
            exclude=exclude or (),
            complete_only=complete_only,
            derive_next_obs=derive_next_obs,
            episode_length=episode_length,
            ends_at=ends_at or (),
            last_row=last_row,
            map=mapping,
            observed=observed,
            bgr=bgr,
            compression=codecs,
            dry_run=dry_run,
            evict=evict,
            progress=advance,
        )
    verb = "Would import" if dry_run else "Imported"
    _show(report, verb, f"from {report.format} into {shown(store)}", as_json)


def export(
    store: arguments.StoreArgument,
    dest: Annotated[str, typer.Argument(metavar="DEST", help="The path or URL to create.")],
    format: Annotated[str, typer.Option(metavar="F", help=f"Write one of {', '.join(_EXPORTED)}.")],
    exclude: Exclude = None,
    derive_next_obs: Derive = False,
    fps: Annotated[
        float | None,
        typer.Option(metavar="N", help="Set the frame rate of a LeRobot dataset."),
    ] = None,
    video: Annotated[
        bool,
        typer.Option(
            "--video", help="Give a LeRobot dataset lossy video instead of lossless images."
        ),
    ] = False,
    link: Annotated[
        bool,
        typer.Option(
            "--link",
            help="Write only a small folder through which lerobot-train reads the store itself.",
        ),
    ] = False,
    episodes: arguments.EpisodesOption = None,
    where: arguments.WhereOption = None,
    as_json: arguments.JsonFlag = False,
    checkpoint: arguments.CheckpointOption = None,
) -> None:
    """Write a store's episodes as a dataset in another format.

    It ends with a note for each thing that the format could not hold. If the export fails, nothing
    is left at DEST.
    """
    from diskreplay.formats import export_dataset, registry

    with arguments.reading("--format"):
        format = registry.format_name(format, registry.WRITERS)
    chosen = arguments.selection(episodes, where)
    if link and (format != "lerobot" or video or derive_next_obs):
        problem = "it needs --format lerobot, and takes neither --video nor --derive-next-obs"
        raise typer.BadParameter(problem, param_hint="--link")
    with stopping_on_terminate(), _part_of(store, chosen, checkpoint) as source:
        if link:
            from diskreplay.integrations import lerobot

            report = lerobot.link(source, dest, exclude=exclude or (), fps=fps)
        else:
            with progress("Exporting episodes") as advance:
                report = export_dataset(
                    source,
                    dest,
                    format,
                    exclude=exclude or (),
                    derive_next_obs=derive_next_obs,
                    fps=fps,
                    video=video,
                    progress=advance,
                )
    verb, place = ("Linked", "for lerobot-train at") if link else ("Exported", f"as {format} to")
    _show(report, verb, f"{place} {shown(dest)}", as_json)


@contextmanager
def _part_of(store: str, chosen: "Selection", checkpoint: str | None) -> Iterator[Any]:
    from diskreplay.formats.exporting.exporter import reading
    from diskreplay.store.scan import Scan

    with reading(store, None, checkpoint) as buffer:
        if not chosen:
            yield buffer
            return
        with Scan(store, checkpoint) as scan:
            ids = chosen.required(scan)["id"]
        buffer.refresh()
        yield buffer.view(episodes=ids)


def _mapping(given: list[str] | None) -> dict[str, str]:
    mapping = {}
    for text in given or ():
        source, _, field = text.rpartition("=")
        if not (source and field) or source in mapping:
            problem = "maps a column again" if source in mapping else "is not SOURCE=FIELD"
            raise typer.BadParameter(f"{text!r} {problem}", param_hint="--map")
        mapping[source] = field
    return mapping


def _show(report: Any, verb: str, where: str, as_json: bool) -> None:
    if as_json:
        print_json(asdict(report))
        return
    say(f"{verb} {counted(report.episodes, 'episode')}, {counted(report.steps, 'step')}, {where}")
    if report.bytes is None:
        say(f"fields: {', '.join(report.fields)}")
    else:
        say(f"layout: {report.layout or report.format}")
        say(f"size: about {byte_count(report.bytes)}")
        print_table(["field", "type"], report.types.items())
    if report.dropped_steps or report.repeated_observations:
        say(
            f"next_obs derived; last steps dropped: {report.dropped_steps:,}; "
            f"terminal observations repeated: {report.repeated_observations:,}"
        )
    for note in report.notes:
        say(f"note: {note}")
