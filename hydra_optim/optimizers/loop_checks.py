"""Notices training loops that would silently not do what the config says."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from hydra_optim.config.errors import ConfigError, some, warn
from hydra_optim.config.other_frameworks import ConfigWithOwnClipping, has_shape
from hydra_optim.config.schema import TIMED_KEYS, OptimConfig
from hydra_optim.kernels.tensors import local
from hydra_optim.optimizers.groups import gradients, parameters
from hydra_optim.optimizers.parameter_watch import (
    STEPS_BETWEEN_LOOKS,
    ParameterWatch,
    refuse_replaced,
)
from hydra_optim.optimizers.schedule_watch import ScheduleWatch
from hydra_optim.planning.optimizer_wrappers import layers
from hydra_optim.planning.planned import Planned
from hydra_optim.selection.model.inventory import Inventory
from hydra_optim.selection.model.models import WeakModel

_BUILD_IT = "Call hydra_optim.build_scheduler(optimizer, cfg, total_steps=...)"
_STEPS_TO_MEASURE = frozenset((0, 1, 2, 4, 8, 16, 32, 64, 128, 256, 512))


class LoopChecks:
    """Shared by a container and its parts. With no arguments, it has nothing to check."""

    def __init__(
        self, model: nn.Module | None = None, config: OptimConfig | None = None, groups: int = 0
    ) -> None:
        self._read(model, config or OptimConfig(None), groups)
        self.schedule = ScheduleWatch()
        self._stepping = self._started = False
        self._first_piece: int | None = None
        self._steps = 0

    def _read(self, model: nn.Module | None, config: OptimConfig, groups: int) -> None:
        self.model = WeakModel(model)
        self._parameters = ParameterWatch()
        self._planned_groups = groups
        self._unbuilt = _stated(
            schedule=has_shape(config.schedule),
            weight_decay_schedule=config.weight_decay_schedule,
        )
        self._needs_scheduler = [
            f"group.{name}.{key}"
            for name, rule in config.group.items()
            for key in TIMED_KEYS
            if getattr(rule, key) is not None
        ]
        self._container_only = _stated(
            grad_clip=config.grad_clip.norm or config.grad_clip.value, lookahead=config.lookahead.k
        )
        self._own_clipping = config.clipping if isinstance(config, ConfigWithOwnClipping) else None

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_started": False}

    def parameter_names(self) -> dict[Tensor, str]:
        model = self.model()
        return {} if model is None else {p.tensor: p.name for p in Inventory(model).parameters}

    def scheduler_built(self) -> None:
        self._unbuilt, self._needs_scheduler = [], []
        self._started = False

    def replanned(self, optimizer: Optimizer, model: nn.Module, config: OptimConfig) -> None:
        """Take up new groups and a new config. After a ConfigError, nothing has changed."""
        if scheduler := self.schedule.scheduler:
            scheduler.follow(config)
        else:
            self.schedule.forget()
        self._read(model, config, len(optimizer.param_groups))
        if scheduler:
            self.scheduler_built()

    @contextlib.contextmanager
    def around_step(self, optimizer: Optimizer) -> Iterator[None]:
        self.before_step(optimizer)
        try:
            yield
            self.after_step(optimizer)
        finally:
            self._stepping = False

    def before_step(self, optimizer: Optimizer, contained: bool = False) -> None:
        if contained:
            if not self._stepping and self._container_only:
                keys, self._container_only = " and ".join(self._container_only), []
                warn(
                    f"{type(optimizer).__name__} was stepped by itself, and so without {keys}. "
                    "Step the optimizer that build_optimizer gave."
                )
            return
        if self._unbuilt or self._needs_scheduler:
            self._check_scheduler_exists(optimizer)
        if self._own_clipping and self._steps in _STEPS_TO_MEASURE:
            self._check_clipped(optimizer, *self._own_clipping)
        self.schedule.before_step(optimizer)
        self._stepping = True

    def after_step(self, optimizer: Optimizer) -> None:
        if not self._stepping:  # hooks run twice for a class that calls its base's step
            return
        self._stepping = False
        if not self._started:
            self._check_first_step(optimizer)
        if self._first_piece is not None:
            if self._first_piece != _piece(optimizer):
                return
        elif self._steps % STEPS_BETWEEN_LOOKS == 0 and (model := self.model()) is not None:
            self._parameters.look(model, optimizer)
        self._steps += 1
        self.schedule.after_step(optimizer)

    def after_load(self, optimizer: Optimizer) -> None:
        self._started = False
        self.schedule.loaded(optimizer)

    def _check_first_step(self, optimizer: Optimizer) -> None:
        groups = optimizer.param_groups[: self._planned_groups]
        # DeepSpeed puts flat tensors in the groups, and calls step() for one of them at a time.
        in_pieces = len(groups) < self._planned_groups or any(
            len(group["params"]) != len(group["param_names"]) for group in groups
        )
        self._first_piece = _piece(optimizer) if in_pieces else None
        if not in_pieces and (model := self.model()) is not None:
            refuse_replaced(model, groups)
        self._started = True

    def _check_scheduler_exists(self, optimizer: Optimizer) -> None:
        plans = filter(None, map(Planned.of, optimizer.param_groups))
        if self._needs_scheduler and any(planned.timed for planned in plans):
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
                f"{key}={limit:g} is not our key, and nothing else has clipped: the gradients' "
                f"norm is {norm:.3g}. Set grad_clip.norm={limit:g}."
            )


def checks_of(optimizer: Optimizer) -> LoopChecks | None:
    """Those of the optimizer that we built, under whatever wraps it."""
    attachments = (vars(layer).get("_attachment") for layer in layers(optimizer))
    return next((attachment.checks for attachment in attachments if attachment), None)


def _piece(optimizer: Optimizer) -> int:
    return id(next(parameters(optimizer), None))


def _stated(**settings: object) -> list[str]:
    return [key for key, setting in settings.items() if setting]
