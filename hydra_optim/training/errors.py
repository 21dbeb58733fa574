"""How a run reports what stopped it."""

from hydra_optim.config.errors import ConfigError

MOST_NAMED = 100
"""How many bad rows or files one message lists. It counts the rest."""


class RunError(RuntimeError):
    """A run cannot go on, for a reason outside its config. The message says all there is."""


def describe(error: BaseException) -> str:
    """Our own errors speak for themselves; any other needs its type."""
    if isinstance(error, ConfigError | RunError):
        return str(error)
    return f"{type(error).__name__}: {error}"
