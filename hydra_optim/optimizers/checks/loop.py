"""Notices training loops that would silently not do what the config says."""

from typing import Any

import torch
from torch.optim import Optimizer

from hydra_optim.config.errors import ConfigError, some, warn
from hydra_optim.config.other_frameworks import ConfigWithOwnClipping, has_shape
from hydra_optim.config.schema import CURVE_KEYS, TIMED_KEYS, Curve, OptimConfig
from hydra_optim.kernels.tensors import local
from hydra_optim.optimizers.checks.jumps import JumpWatch
from hydra_optim.optimizers.checks.parameters import (
    STEPS_BETWEEN_LOOKS,
    ParameterWatch,
    refuse_replaced,
)
from hydra_optim.optimizers.checks.schedule import ScheduleWatch
from hydra_optim.optimizers.groups import gradients
from hydra_optim.optimizers.scheduler_link import SchedulerLink
from hydra_optim.optimizers.sharding import Sharding
from hydra_optim.planning.planned import Planned

_BUILD_IT = "Call hydra_optim.build_scheduler(optimizer, cfg, total_steps=...)"
_AVERAGE = "weight_average.decay"
_STEPS_TO_MEASURE = frozenset((0, 1, 2, 4, 8, 16, 32, 64, 128, 256, 512))


class LoopChecks:
    """Runs the checks before and after each step. It checks nothing until it has read a config."""

    def __init__(self, link: SchedulerLink) -> None:
        self.read(OptimConfig(None), 0)
        self.schedule = ScheduleWatch(link)
        self._started = False
        self._steps = 0

    def read(self, config: OptimConfig, groups: int) -> None:
        """Take up a config, and the number of groups in its plan."""
        self._parameters = ParameterWatch()
        self.planned_groups = groups
        self.jumps = JumpWatch()
        self._unbuilt = _stated(
            schedule=has_shape(config.schedule),
            weight_decay_schedule=config.weight_decay_schedule,
            option_schedules=config.option_schedules,
        )
        self._needs_scheduler = [
            f"group.{name}.{key}"
            for name, rule in config.group.items()
            for key in (*TIMED_KEYS, *CURVE_KEYS)
            if getattr(rule, key) is not None
        ]
        if isinstance(config.weight_average.decay, Curve):
            self._needs_scheduler.append(_AVERAGE)
        self._container_only = _stated(
            grad_clip=config.clips or config.grad_clip.is_on, lookahead=config.lookahead.k
        )
        self._own_clipping = config.clipping if isinstance(config, ConfigWithOwnClipping) else None

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_started": False}

    def scheduler_exists(self) -> None:
        self._unbuilt, self._needs_scheduler = [], []
        self._started = False

    def part_stepped_alone(self, part: Optimizer) -> None:
        if self._container_only:
            keys, self._container_only = " and ".join(self._container_only), []
            warn(
                f"{type(part).__name__} was stepped by itself, so this step had no {keys}. Step "
                "the optimizer that build_optimizer gave, and not one inside it."
            )

    def before_step(self, optimizer: Optimizer) -> None:
        if self._unbuilt or self._needs_scheduler:
            self._check_scheduler_exists(optimizer)
        if self._own_clipping and self._steps in _STEPS_TO_MEASURE:
            self._check_clipped(optimizer, *self._own_clipping)
        jumps, self.jumps = self.jumps, JumpWatch()
        self.schedule.before_step(optimizer, jumps)

    def after_step(self, optimizer: Optimizer, sharding: Sharding) -> None:
        looks = self._steps % STEPS_BETWEEN_LOOKS == 0
        wants_model = sharding.steps_the_model and (looks or not self._started)
        if wants_model and (model := sharding.model()) is not None:
            if not self._started:
                refuse_replaced(model, optimizer.param_groups[: self.planned_groups])
            if looks:
                self._parameters.look(model, optimizer)
        self._started = True
        self._steps += 1
        self.schedule.after_step(optimizer)

    def after_load(self) -> None:
        self._started = False
        self.schedule.loaded()

    def _check_scheduler_exists(self, optimizer: Optimizer) -> None:
        plans = list(filter(None, map(Planned.of, optimizer.param_groups)))
        keys = (*TIMED_KEYS, *CURVE_KEYS)
        reaches_a_group = any(getattr(plan, key) is not None for plan in plans for key in keys)
        if self._needs_scheduler and (reaches_a_group or _AVERAGE in self._needs_scheduler):
            raise ConfigError(
                f"{some(self._needs_scheduler)} needs a scheduler, and none was built. {_BUILD_IT}."
            )
        if self._unbuilt:
            warn(f"{some(self._unbuilt)} is configured but was never built. {_BUILD_IT}.")
        self._unbuilt, self._needs_scheduler = [], []

    def _check_clipped(self, optimizer: Optimizer, key: str, limit: float) -> None:
        # This rank's part is enough to prove the whole too large, and needs no communication.
        parts = [local(g).detach() for g in gradients(optimizer) if not g.is_sparse]
        norm = float(torch.nn.utils.get_total_norm(parts))
        if 1.05 * limit < norm < float("inf"):  # the margin is for bf16's rounding
            self._own_clipping = None
            warn(
                f"hydra_optim does not read {key}={limit:g}, and nothing else has clipped: the "
                f"gradients' norm is {norm:.3g}. Set grad_clip.norm={limit:g}."
            )


def _stated(**settings: object) -> list[str]:
    return [key for key, setting in settings.items() if setting]
