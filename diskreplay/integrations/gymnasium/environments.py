"""Making an environment from its id."""

from importlib.util import find_spec
from typing import Any

import gymnasium

from diskreplay.errors import UsageError, import_extra

_ATARI_SUFFIXES = ("NoFrameskip-v0", "NoFrameskip-v4", "Deterministic-v0", "Deterministic-v4")


def make_env(env_id: str) -> Any:
    """Makes the environment that `collect` uses for an id.

    This is `gymnasium.make(env_id)`, with the usual preprocessing for Atari games: single 84x84
    grayscale frames, a frame skip of 4, and up to 30 no-ops at the start. Rewards are not clipped,
    and an episode is a whole game.

    Returns: a Gymnasium environment.

    Raises: `UsageError` if the id is unknown, or needs a package that is not installed.
    """
    if not isinstance(env_id, str):
        raise UsageError(f"an environment's id is text, such as 'CartPole-v1', not {env_id!r}")
    if env_id not in gymnasium.registry and _may_be_atari(env_id):
        ale = import_extra("ale_py", "atari")  # Importing it registers the games.
        ale.ALEInterface.setLoggerMode(ale.LoggerMode.Error)
    try:
        env = gymnasium.make(env_id)
        return _preprocessed(env) if _shows_atari_frames(env) else env
    except (gymnasium.error.Error, ImportError) as error:
        raise UsageError(f"could not make {env_id!r}: {' '.join(str(error).split())}") from error


def _may_be_atari(env_id: str) -> bool:
    is_named_so = env_id.startswith("ALE/") or env_id.endswith(_ATARI_SUFFIXES)
    return is_named_so or find_spec("ale_py") is not None


def _shows_atari_frames(env: Any) -> bool:
    return hasattr(env.unwrapped, "ale") and env.spec.kwargs.get("obs_type") != "ram"


def _preprocessed(env: Any) -> Any:
    if not str(env.spec.entry_point).startswith("ale_py") or env.spec.additional_wrappers:
        return env  # Someone's own registration, already wrapped as they want it.
    import_extra("cv2", "atari")
    env_id, has_no_op = env.spec.id, env.unwrapped.get_action_meanings()[0] == "NOOP"
    env.close()
    # The wrapper skips frames itself, and reads the screen itself, so none is drawn for it.
    env = gymnasium.make(env_id, frameskip=1, obs_type="grayscale")
    return gymnasium.wrappers.AtariPreprocessing(env, noop_max=30 if has_no_op else 0)
