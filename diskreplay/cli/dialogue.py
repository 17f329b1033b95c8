"""Dealing with the user during a command: asking first, showing progress, and being stopped."""

import signal
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import typer

from diskreplay.cli.terminal import safe_text
from diskreplay.errors import UsageError


@contextmanager
def progress(label: str) -> Iterator[Callable[[int, int | None], None]]:
    """Yields `report(done, total)`. The bar shows on standard error, if that is a terminal."""
    from rich.console import Console
    from rich.markup import escape
    from rich.progress import MofNCompleteColumn, Progress

    columns = *Progress.get_default_columns(), MofNCompleteColumn()
    console = Console(stderr=True)
    with Progress(
        *columns, console=console, transient=True, disable=not sys.stderr.isatty()
    ) as bar:
        task = bar.add_task(escape(safe_text(label)), total=None)
        yield lambda done, total: bar.update(task, completed=done, total=total)


@contextmanager
def stopping_on_terminate() -> Iterator[None]:
    """A scheduler's SIGTERM acts as Ctrl-C does, even in a job started with that one ignored."""
    quiet_until = 0.0

    def stop(*_: object) -> None:
        """Several often come together, and the later ones must not cut the cleaning up short."""
        nonlocal quiet_until
        if (now := time.monotonic()) >= quiet_until:
            quiet_until = now + 1
            signal.raise_signal(signal.SIGINT)

    interrupt = signal.signal(signal.SIGINT, signal.default_int_handler)
    terminate = signal.signal(signal.SIGTERM, stop)
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, interrupt)
        signal.signal(signal.SIGTERM, terminate)


def confirm(plan: str, yes: bool) -> None:
    """Say what is about to be destroyed, and stop unless the user agrees."""
    print(safe_text(plan), file=sys.stderr)
    if not yes and not (sys.stdin.isatty() and typer.confirm("Go on?", err=True)):
        raise UsageError("nothing was changed; pass --yes to go on")
