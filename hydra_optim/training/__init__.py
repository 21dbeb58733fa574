"""The app behind train.py: a trainer that uses the library."""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from hydra_optim.training.trained import load_model

__all__ = ["load_model"]


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from hydra_optim.training import trained  # it imports torch, which `--help` must not

    return getattr(trained, name)
