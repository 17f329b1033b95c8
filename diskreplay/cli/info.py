"""`diskreplay info`."""

from os.path import commonprefix
from typing import Any

from diskreplay.cli import arguments, terminal
from diskreplay.cli.terminal import byte_count, counted, figure, print_table, say, shape_text

_CHECKPOINTS_NAMED = 5


def info(
    stores: arguments.StoresArgument,
    as_json: arguments.JsonFlag = False,
    checkpoint: arguments.CheckpointOption = None,
) -> None:
    """Summarize one store or several.

    Prints the counts, fields, sizes, compression, checkpoints and writer, as of the last commit.
    """
    from diskreplay.base.urls import absolute_url
    from diskreplay.multi import find_stores
    from diskreplay.store import overview

    urls = find_stores(stores)
    if len(stores) == 1 and urls == [absolute_url(stores[0])]:
        report, print_text = overview.describe(urls[0], checkpoint), _print_store
    else:
        report, print_text = overview.describe_all(urls, checkpoint), _print_set
    (terminal.print_json if as_json else print_text)(report)


def _print_store(report: dict[str, Any]) -> None:
    counts = [f"{report[name]:,} {name}" for name in ("added", "evicted", "deleted", "sampled")]
    capacity = "unbounded" if report["capacity"] is None else figure(report["capacity"])
    if "max_bytes" in report:
        size = f"{report['max_bytes']:,} bytes"
        capacity = size if report["capacity"] is None else f"{capacity} or {size}"
    own = f"{report['own_sampler']} (not stored), else " if "own_sampler" in report else ""
    uses = f", at most {counted(report['max_uses'], 'use')}" if report["max_uses"] else ""
    uses += ", acknowledged by checkpoints" if "acknowledge" in report else ""
    terminal.print_pairs(
        {
            "store": report["url"],
            "steps": f"{report['steps']:,} ({', '.join(counts)})",
            "episodes": f"{report['episodes']:,} in {counted(report['streams'], 'stream')}",
            "size": _size(report),
            "capacity": f"{capacity}, {_policy(report['eviction'])}{uses}",
            "sampler": own + _policy(report["sampler"]),
            "checkpoints": _checkpoints(report["checkpoints"]),
            "committed": report["committed_at"],
            "writer": report["writer"] or "none",
        }
    )
    if report["fields"]:
        say()
        headings = "field", "dtype", "shape", "compression", "on disk", "ratio"
        rows = [_field_row(name, about, report) for name, about in report["fields"].items()]
        print_table(headings, rows, right=("on disk", "ratio"))
    if not report["is_sealed"]:
        say()
        say("The newest steps are still in the log, so the fields' sizes leave them out.")


def _print_set(report: dict[str, Any]) -> None:
    urls = [store["url"] for store in report["stores"]]
    shared = commonprefix(urls)  # noqa: RUF071
    root = shared[: shared.rfind("/") + 1]
    terminal.print_pairs(
        {
            "stores": f"{len(urls):,}" + f" under {root}" * bool(root),
            "steps": figure(report["steps"]),
            "episodes": figure(report["episodes"]),
            "size": _size(report),
        }
    )
    say()
    rows = [
        (
            store["url"].removeprefix(root),
            *(figure(store["steps"]), figure(store["episodes"]), byte_count(store["bytes"])),
            store["writer"] or "none",
        )
        for store in report["stores"]
    ]
    numbers = "steps", "episodes", "size"
    print_table(("store", *numbers, "writer"), rows, right=numbers)
    if fields := report["fields"]:
        say()
        terminal.print_fields(fields)
    if others := {name for store in report["stores"] for name in store["fields"]} - set(fields):
        say()
        say(f"Not alike in every store: {', '.join(sorted(others))}")


def _field_row(name: str, about: dict[str, Any], report: dict[str, Any]) -> tuple[str, ...]:
    layout = name, about["dtype"], shape_text(about["shape"])
    if about["stored_with"] or about["mutable"]:
        return *layout, "mutable" if about["mutable"] else f"with {about['stored_with']}", "-", "-"
    codec, raw, stored = about["compression"], about["raw_bytes"], about["bytes"]
    ratio = f"{raw / stored:.1f}x" if codec and raw and stored and report["is_sealed"] else "-"
    return *layout, codec or "none", byte_count(stored), ratio


def _size(report: dict[str, Any]) -> str:
    size, steps = report["bytes"], report["steps"]
    return byte_count(size) + (f", {byte_count(size / steps)} a step" if steps else "")


def _policy(settings: dict[str, Any]) -> str:
    given = [f"{k}={v!r}" for k, v in settings.items() if k != "kind" and v is not None]
    return settings["kind"] + f"({', '.join(given)})" * bool(given)


def _checkpoints(checkpoints: dict[str, Any]) -> str:
    named = [f"{name} ({about['steps']:,} steps)" for name, about in checkpoints.items()]
    more = len(named) - _CHECKPOINTS_NAMED
    return ", ".join(named[-_CHECKPOINTS_NAMED:]) + f" and {more:,} more" * (more > 0) or "none"
