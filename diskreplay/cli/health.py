"""`diskreplay verify` and `repair`."""

import sys
from contextlib import ExitStack
from dataclasses import asdict
from typing import Any

import typer

from diskreplay.cli import arguments, dialogue, terminal
from diskreplay.cli.arguments import JsonFlag, StoreArgument, StoresArgument, YesFlag
from diskreplay.cli.terminal import byte_count, counted, episodes_text, ranges_text, say
from diskreplay.errors import UsageError


def register(app: typer.Typer) -> None:
    for command in (verify, repair):
        app.command()(command)


def verify(
    stores: StoresArgument, as_json: JsonFlag = False, checkpoint: arguments.CheckpointOption = None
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
            _say(_findings(reports[-1]))
            _say(_costs(reports[-1], "`diskreplay repair` would keep", "would be lost"))
    is_ok = all(report.ok for report in reports)
    if as_json:
        terminal.print_json({"ok": is_ok, "stores": [_as_json(report) for report in reports]})
    if not is_ok:
        raise typer.Exit(1)


def repair(store: StoreArgument, yes: YesFlag = False, as_json: JsonFlag = False) -> None:
    """Repair a damaged store, keeping every intact step.

    It first says what would be lost, and changes nothing until you agree. Steps keep their ids.
    """
    from diskreplay import health

    agreed = False

    def confirm(report: Any) -> bool:
        nonlocal agreed
        bar.close()
        if not (yes or as_json):
            _say([*_findings(report), *_costs(report, "A repair would keep", "would be lost")])
        agreed = yes or (not as_json and sys.stdin.isatty() and typer.confirm("Go on?", err=True))
        return agreed

    with ExitStack() as bar:
        show = bar.enter_context(dialogue.progress(f"Verifying {terminal.shown(store)}"))
        report = health.repair(store, confirm=confirm, progress=_in_megabytes(show))
    if as_json:
        terminal.print_json(_as_json(report) | {"repaired": agreed})
    elif report.ok or yes:
        _say([*_findings(report), *_costs(report, "Repaired. Kept", "lost")])
    elif agreed:
        say("Repaired.")
    if not (report.ok or agreed):
        raise UsageError("nothing was changed; pass --yes to go on")


def _findings(report: Any) -> list[str]:
    if report.ok:
        checked = f"{counted(report.objects, 'object')} ({byte_count(report.bytes)}) checked"
        return [f"{report.store}: OK, {counted(report.steps, 'step')}, {checked}"]
    lines = [f"{report.store}: {counted(len(report.faults), 'fault')}"]
    for fault in report.faults:
        lines.append(f"  {fault.object} {fault.problem}")
        if fault.episodes:
            lines.append(f"    holds {episodes_text(fault.episodes)}")
    return lines


def _costs(report: Any, kept: str, lost: str) -> list[str]:
    if report.ok:
        return []
    lines = [f"{kept} {counted(report.steps, 'step')}; {report.lost.steps:,} {lost}."]
    lines += _loss(report.lost)
    for name, loss in report.checkpoints.items():
        if loss.steps:
            lines.append(f"In checkpoint {name!r}, {counted(loss.steps, 'step')} {lost}.")
            lines += _loss(loss)
    return lines + report.notes


def _loss(loss: Any) -> list[str]:
    lines = [f"  ids {ranges_text(loss.ids)}"] if loss.ids else []
    return lines + ([f"  in {episodes_text(loss.episodes)}"] if loss.episodes else [])


def _say(lines: list[str]) -> None:
    for line in lines:
        say(line)


def _as_json(report: Any) -> dict[str, Any]:
    return {"ok": report.ok, **asdict(report)}


def _in_megabytes(show: Any) -> Any:
    return lambda done, total: show(-(-done // 10**6), -(-total // 10**6))
