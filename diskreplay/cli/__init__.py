"""The command line. Each module's `register(app)` adds its commands.

They import the library inside each command, so that `--help` starts at once.
"""

import io
import os
import pkgutil
import sys
import warnings
from importlib import import_module
from typing import Annotated, Any

import typer

from diskreplay import __version__
from diskreplay.cli.terminal import safe_text
from diskreplay.errors import Error

_INTERRUPTED = 130
# As `--help` lists them, in the order of a user's work. Any other command follows these.
_ORDER = (
    *("collect", "import", "info", "episodes", "show", "stats", "view", "render", "check"),
    *("verify", "repair", "tag", "trim", "fields", "copy", "merge", "split", "rewrite"),
    *("delete", "compact", "checkpoints", "diff", "export"),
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
    for found in pkgutil.iter_modules(__path__):
        module = import_module(f"{__name__}.{found.name}")
        if hasattr(module, "register"):
            module.register(app)
    app.registered_commands.sort(key=_place)
    return app


def _place(command: Any) -> int:
    name = command.name or command.callback.__name__
    return _ORDER.index(name) if name in _ORDER else len(_ORDER)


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
    except (Error, OSError, KeyError, MemoryError) as error:
        message = error.args[0] if type(error) is KeyError else str(error) or "out of memory"
        sys.exit(f"error: {safe_text(str(message))}")
