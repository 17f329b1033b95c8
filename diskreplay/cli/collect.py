"""`diskreplay collect`."""

import os
import sys
from typing import Annotated, Any

import typer

from diskreplay.cli import arguments
from diskreplay.cli.dialogue import progress, stopping_on_terminate
from diskreplay.cli.terminal import counted, say, shown
from diskreplay.errors import explaining_failures


def collect(
    env_id: Annotated[
        str, typer.Argument(metavar="ENV_ID", help="A Gymnasium id, such as CartPole-v1.")
    ],
    store: arguments.StoreArgument,
    steps: Annotated[int, typer.Option(min=1, metavar="N", help="Add this many steps.")],
    envs: Annotated[
        int, typer.Option(min=1, metavar="N", help="Step this many environments in turn.")
    ] = 1,
    seed: Annotated[
        int | None, typer.Option(min=0, metavar="N", help="Seed the run, to make it repeatable.")
    ] = None,
    policy: Annotated[
        str | None,
        typer.Option(
            metavar="MODULE:CALLABLE",
            help="Act with this function from an observation to an action. By default, actions"
            " are random.",
        ),
    ] = None,
    capacity: Annotated[
        int | None,
        typer.Option(min=1, metavar="N", help="Make a new store keep only its newest N steps."),
    ] = None,
    compression: arguments.CompressionOption = None,
    workers: Annotated[
        int | None,
        typer.Option(
            min=1, metavar="N", help="Run N Ray actors, each with its own store under STORE."
        ),
    ] = None,
    address: Annotated[
        str | None, typer.Option(metavar="ADDRESS", help="Run the workers on this Ray cluster.")
    ] = None,
) -> None:
    """Run a Gymnasium environment and store its steps.

    Atari games are stored as single 84x84 grayscale frames. Ctrl-C keeps what was collected, and
    running the command again adds to the store.
    """
    if address is not None and workers is None:
        raise typer.BadParameter("it needs --workers", param_hint="--address")
    sys.path.append(os.getcwd())  # For the user's policy or environment, as `python -m` allows.
    options: dict[str, Any] = {"envs": envs, "seed": seed, "policy": policy, "capacity": capacity}
    options["compression"] = arguments.chosen_codecs(compression)
    done = 0
    with stopping_on_terminate(), explaining_failures("collecting"):
        try:
            with progress(env_id) as show:

                def report(count: int, total: int | None = steps) -> None:
                    nonlocal done
                    show(done := count, total)

                _run(env_id, store, steps, workers, address, progress=report, **options)
        except BaseException:
            if done:
                say(f"Stopped early. Added {counted(done, 'step')} of {env_id} to {shown(store)}")
            raise
    say(f"Added {counted(steps, 'step')} of {env_id} to {shown(store)}")


def _run(
    env_id: str, store: str, steps: int, workers: int | None, address: str | None, **options: Any
) -> None:
    if workers is None:
        from diskreplay.integrations import gymnasium

        gymnasium.collect(env_id, store, steps, **options)
    else:
        from diskreplay.integrations import ray

        ray.collect(env_id, store, steps, workers=workers, address=address, **options)
