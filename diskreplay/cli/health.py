"""`diskreplay verify` and `repair`."""

import sys
from contextlib import ExitStack
from dataclasses import asdict
from typing import Any

import typer

from diskreplay.cli import arguments, dialogue, terminal
from diskreplay.cli.terminal import byte_count, counted, episodes_text, ranges_text, say
from diskreplay.errors import UsageError


def verify(
    stores: arguments.StoresArgument,
    as_json: arguments.JsonFlag = False,
    checkpoint: arguments.CheckpointOption = None,
) -> None:
    """Check a store for damage.

    Checks every checksum, and checks the index against the data. If a file is damaged, it names the
    file and its episodes, and exits with status 1. It changes nothing, and can run beside a writer.
    Every checkpoint is checked, so --checkpoint only adds that this one must exist.
    """
    from diskreplay import health
    from diskreplay.multi import find_stores
    from diskreplay.store.overview import describe

    reports = []
    for url in find_stores(stores):
        with dialogue.progress(f"Verifying {terminal.shown(url)}") as show:
            reports.append(health.verify(url, progress=_in_megabytes(show)))
        if checkpoint is not None and reports[-1].ok:
            describe(url, checkpoint)
        if not as_json:
            _print(reports[-1], "`diskreplay repair` would keep", "would be lost")
    is_ok = all(report.ok for report in reports)
    if as_json:
        terminal.print_json({"ok": is_ok, "stores": [_as_json(report) for report in reports]})
    if not is_ok:
        raise typer.Exit(1)


def repair(
    store: arguments.StoreArgument,
    yes: arguments.YesFlag = False,
    as_json: arguments.JsonFlag = False,
) -> None:
    """Repair a damaged store, keeping every intact step.

    It first says what would be lost, and changes nothing until you agree. Steps keep their ids.
    """
    from diskreplay import health

    agreed = False

    def confirm(report: Any) -> bool:
        nonlocal agreed
        bar.close()
        if not (yes or as_json):
            _print(report, "A repair would keep", "would be lost")
        agreed = yes or (not as_json and sys.stdin.isatty() and typer.confirm("Go on?", err=True))
        return agreed

    with ExitStack() as bar:
        show = bar.enter_context(dialogue.progress(f"Verifying {terminal.shown(store)}"))
        report = health.repair(store, confirm=confirm, progress=_in_megabytes(show))
    if as_json:
        terminal.print_json(_as_json(report) | {"repaired": agreed})
    elif report.ok or yes:
        _print(report, "Repaired. Kept", "lost")
    elif agreed:
        say("Repaired.")
    if not (report.ok or agreed):
        raise UsageError("nothing was changed; pass --yes to go on")


def _print(report: Any, kept: str, lost: str) -> None:
    """The faults, and their cost in the words `kept` and `lost`."""
    if report.ok:
        checked = f"{counted(report.objects, 'object')} ({byte_count(report.bytes)}) checked"
        say(f"{report.store}: OK, {counted(report.steps, 'step')}, {checked}")
        return
    say(f"{report.store}: {counted(len(report.faults), 'fault')}")
    for fault in report.faults:
        say(f"  {fault.object} {fault.problem}")
        if fault.episodes:
            say(f"    holds {episodes_text(fault.episodes)}")
    say(f"{kept} {counted(report.steps, 'step')}; {report.lost.steps:,} {lost}.")
    _print_loss(report.lost)
    for name, loss in report.checkpoints.items():
        if loss.steps:
            say(f"In checkpoint {name!r}, {counted(loss.steps, 'step')} {lost}.")
            _print_loss(loss)
    for note in report.notes:
        say(note)


def _print_loss(loss: Any) -> None:
    if loss.ids:
        say(f"  ids {ranges_text(loss.ids)}")
    if loss.episodes:
        say(f"  in {episodes_text(loss.episodes)}")


def _as_json(report: Any) -> dict[str, Any]:
    return {"ok": report.ok, **asdict(report)}


def _in_megabytes(show: Any) -> Any:
    return lambda done, total: show(-(-done // 10**6), -(-total // 10**6))
