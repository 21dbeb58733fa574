"""What the library raises and warns with."""

import difflib
import warnings
from collections.abc import Iterable

_OTHER_TOOLS_NAMES = {
    "learning_rate": "lr",
    "wd": "weight_decay",
    "epsilon": "eps",
    "lr_scale": "lr_mult",
    "wd_mult": "weight_decay_mult",
    "params": "select",
    "requires_grad": "freeze",
    "trainable": "freeze",
    "rules": "group",
    "not": "exclude",
    "type": "kind",
    "name": "kind",
    **dict.fromkeys(("warmup_steps", "warmup_ratio", "warmup_epochs", "warmup_iters"), "warmup"),
    "eta_min": "min_lr",
    "factor": "gamma",
    "max_epochs": "epochs",
    "num_train_epochs": "epochs",
    "early_stopping": "patience",
}


class ConfigError(ValueError):
    """A mistake in a config or an argument. The message gives the key, value and likely fix.

    >>> import hydra_optim
    >>> hydra_optim.compose("optimizer=adamww")
    Traceback (most recent call last):
    hydra_optim.config.errors.ConfigError: ...Did you mean 'adamw'?...
    """


class OptimWarning(UserWarning):
    """A likely mistake: training can go on, but perhaps not as you intended.

    To turn these warnings into errors:

    >>> warnings.simplefilter("error", OptimWarning)
    """


def warn(message: str) -> None:
    warnings.warn(message, OptimWarning, stacklevel=3)


def suggest(word: object, choices: Iterable[str]) -> str:
    """A sentence that names the nearest choice or, if none is near, lists them."""
    known = sorted(choices)
    by_lower_case, lower = {choice.lower(): choice for choice in known}, str(word).lower()
    meant = _OTHER_TOOLS_NAMES.get(lower, lower)
    if near := difflib.get_close_matches(meant if meant in known else lower, by_lower_case, n=1):
        return f"Did you mean {by_lower_case[near[0]]!r}?"
    return f"Choose from: {', '.join(known)}."


def some(names: Iterable[str], limit: int = 3) -> str:
    """The first few names, and how many more there are."""
    listed = list(names)
    rest = f" and {len(listed) - limit} more" if len(listed) > limit else ""
    return ", ".join(listed[:limit]) + rest


def nearest(word: str, choices: Iterable[str]) -> list[str]:
    """The three choices most like `word`, however unlike it they are."""
    return difflib.get_close_matches(word, list(choices), n=3, cutoff=0)


def first_line(error: BaseException) -> str:
    """Enough of another library's error to quote in ours."""
    return str(error).strip().partition("\n")[0].rstrip(".") or type(error).__name__
