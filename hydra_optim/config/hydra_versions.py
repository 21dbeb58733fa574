"""All that differs between Hydra 1.3 and 1.4.

Hydra 1.4 wants a whitelist of the `_target_`s that a config may name. No such list can be known
here, since users name their own optimizers and models. So an app's list holds if it has one, and
otherwise Hydra's blocklist does.
"""

import importlib
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import hydra
import hydra.utils
from hydra.errors import InstantiationException

from hydra_optim import private_api

HYDRA_1_3 = hydra.__version__.startswith("1.3.")

_PRESET_TARGETS = ("torch.optim.*", "timm.optim.*", "hydra_optim.optimizers.fused.*")


def instantiate(node: Any, **options: Any) -> Any:
    """Hydra's `instantiate`. It allows the presets' classes, whatever an app's whitelist says."""
    if _app_has_whitelist():
        options["_execution_whitelist_"] = _PRESET_TARGETS
    try:
        with _no_call_for_a_whitelist():
            return hydra.utils.instantiate(node, **options)
    except Exception as error:
        if HYDRA_1_3 or isinstance(error, InstantiationException):
            raise
        # As 1.3 does for what the target itself raises.
        raise InstantiationException(f"{type(error).__name__}: {error}") from error


def run_app(job: Callable[[Any], object], config_path: str, config_name: str) -> None:
    """Run `job` under `hydra.main`, for a user who may add any callback or log handler."""
    options: dict[str, Any] = {"version_base": "1.3"} if HYDRA_1_3 else {}
    with _no_call_for_a_whitelist():
        hydra.main(config_path, config_name, **options)(job)()


def _app_has_whitelist() -> bool:
    if HYDRA_1_3:
        return False
    private_api.check("whitelist")
    policy = importlib.import_module("hydra._internal.execution_policy")
    return policy._get_active_execution_whitelist() is not None


@contextmanager
def _no_call_for_a_whitelist() -> Iterator[None]:
    """Hydra's own way to silence this warning would switch off the blocklist too."""
    if HYDRA_1_3:
        yield
        return
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", r"(?s).*with(out an| no)\s+_?execution.whitelist")
        yield
