"""The command line. Each command imports the library itself, so that `--help` starts at once."""

import io
import os
import pkgutil
import sys
import warnings
from typing import Annotated, Any

import typer

from diskreplay import __version__
from diskreplay.cli.terminal import safe_text
from diskreplay.errors import CorruptionError, Error

_INTERRUPTED = 130
# Each command's module and function, as `--help` lists them: in the order of a user's work.
_COMMANDS = (
    "collect:collect",
    "transfer:import_",
    "info:info",
    "episodes:episodes",
    "show:show",
    "stats:stats",
    "watch:view",
    "watch:render",
    "check:check",
    "health:verify",
    "health:repair",
    "curate:tag",
    "curate:trim",
    "curate:fields",
    "rearrange:copy",
    "rearrange:merge",
    "rearrange:split",
    "rearrange:rewrite",
    "edit:delete",
    "edit:compact",
    "edit:checkpoints",
    "diff:diff",
    "transfer:export",
)


def _print_version(is_wanted: bool) -> None:
    if is_wanted:
        print(f"diskreplay {__version__}")
        raise typer.Exit


def _options(
    version: Annotated[
        bool, typer.Option("--version", help="Print the version and exit.", callback=_print_version)
    ] = False,
) -> None:
    pass


def _make_app() -> typer.Typer:
    app = typer.Typer(
        help="Collect, inspect, edit and convert replay buffers that are stored on disk.",
        no_args_is_help=True,
        add_completion=False,
        pretty_exceptions_enable=False,
        rich_markup_mode=None,
    )
    app.callback()(_options)
    for place in _COMMANDS:
        command = pkgutil.resolve_name(f"{__name__}.{place}")
        app.command(command.__name__.removesuffix("_"))(command)
    return app


def _show_warning(message: Warning | str, *origin: Any, **more: Any) -> None:
    print(f"warning: {safe_text(str(message))}", file=sys.stderr)


def main() -> None:
    """Exits with 0 if all is well, 1 on a fault or a refusal, and 2 on wrong usage."""
    if isinstance(sys.stdout, io.TextIOWrapper):  # Stored text may not fit the locale.
        sys.stdout.reconfigure(errors="backslashreplace")
    warnings.showwarning = _show_warning
    warnings.filterwarnings("default", category=UserWarning, module="diskreplay")
    try:
        _make_app()(prog_name="diskreplay")
    except BrokenPipeError:  # As in `diskreplay episodes STORE | head`.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    except KeyboardInterrupt:
        sys.exit(_INTERRUPTED)
    except CorruptionError as error:
        sys.exit(f"error: {safe_text(str(error))}; `diskreplay verify` says what can be saved")
    except (Error, OSError, KeyError, MemoryError) as error:
        message = error.args[0] if type(error) is KeyError else str(error) or "out of memory"
        sys.exit(f"error: {safe_text(str(message))}")
