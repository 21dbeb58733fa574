"""PyTorch optimizers from Hydra config: rules that stack, and a plan that you can read."""

import importlib
from typing import TYPE_CHECKING, Any

from hydra_optim import old_pickles as _old_pickles
from hydra_optim.config import store as _store
from hydra_optim.config.composition import compose
from hydra_optim.config.errors import ConfigError, OptimWarning
from hydra_optim.config.schema import (
    GradClip,
    LookaheadConfig,
    OptimConfig,
    Rule,
    Schedule,
    Selector,
    Stage,
    WeightAverage,
)

if TYPE_CHECKING:
    from hydra_optim.optimizers.adopt import adopt
    from hydra_optim.optimizers.build import build_optimizer
    from hydra_optim.optimizers.container import Lookahead
    from hydra_optim.optimizers.freezing import freeze
    from hydra_optim.optimizers.monitor import Monitor
    from hydra_optim.optimizers.replan import replan
    from hydra_optim.optimizers.stages.eval_weights import eval_weights
    from hydra_optim.planning.export.document import export
    from hydra_optim.planning.pinning import pin_rules
    from hydra_optim.planning.plan import Plan
    from hydra_optim.planning.resolve import resolve
    from hydra_optim.schedules.build import build_scheduler
    from hydra_optim.tuning.tune import tune

__all__ = [
    "ConfigError",
    "GradClip",
    "Lookahead",
    "LookaheadConfig",
    "Monitor",
    "OptimConfig",
    "OptimWarning",
    "Plan",
    "Rule",
    "Schedule",
    "Selector",
    "Stage",
    "WeightAverage",
    "adopt",
    "build_optimizer",
    "build_scheduler",
    "compose",
    "eval_weights",
    "export",
    "freeze",
    "pin_rules",
    "replan",
    "resolve",
    "tune",
]

# These need torch or numpy, which are slow to import, so they load on first use.
_LAZY = {
    "Lookahead": "optimizers.container",
    "Monitor": "optimizers.monitor",
    "Plan": "planning.plan",
    "adopt": "optimizers.adopt",
    "build_optimizer": "optimizers.build",
    "build_scheduler": "schedules.build",
    "eval_weights": "optimizers.stages.eval_weights",
    "export": "planning.export.document",
    "freeze": "optimizers.freezing",
    "pin_rules": "planning.pinning",
    "replan": "optimizers.replan",
    "resolve": "planning.resolve",
    "tune": "tuning.tune",
}


def __getattr__(name: str) -> Any:
    if name not in _LAZY:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_LAZY[name]}"), name)


def __dir__() -> list[str]:
    return __all__


_store.register()
_old_pickles.install()
