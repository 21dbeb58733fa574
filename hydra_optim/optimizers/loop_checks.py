"""Notices training loops that would silently not do what the config says."""

import contextlib
import weakref
from collections.abc import Iterator
from typing import Any, Protocol

from torch import Tensor, nn
from torch.optim import Optimizer

from hydra_optim.config.errors import ConfigError, some, warn
from hydra_optim.config.schema import TIMED_KEYS, OptimConfig, Schedule
from hydra_optim.optimizers.state.format import SCHEDULED_STEP
from hydra_optim.planning.optimizer_wrappers import layers
from hydra_optim.planning.planned import Planned
from hydra_optim.selection.inventory import Inventory
from hydra_optim.selection.models import WeakModel

_BUILD_IT = "Call hydra_optim.build_scheduler(optimizer, cfg, total_steps=...)"


class Scheduling(Protocol):
    """What the checks need of our scheduler."""

    def apply(self) -> None: ...
    def follow(self, config: OptimConfig) -> None: ...


class LoopChecks:
    """Shared by a container and its parts. With no arguments, it has nothing to check."""

    def __init__(
        self, model: nn.Module | None = None, config: OptimConfig | None = None, groups: int = 0
    ) -> None:
        self._read(model, config or OptimConfig(None), groups)
        self._scheduler: weakref.ref[Scheduling] | None = None
        self._loaded_at: int | None = None
        self._stepping = self._watching = self._warned = False
        self._steps = self._scheduler_steps = 0

    def _read(self, model: nn.Module | None, config: OptimConfig, groups: int) -> None:
        self.model = WeakModel(model)
        self._planned_groups = groups
        self._unbuilt = _stated(
            schedule=config.schedule not in (None, Schedule("constant")),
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

    def replanned(self, optimizer: Optimizer, model: nn.Module, config: OptimConfig) -> None:
        """Take up new groups and a new config. After a ConfigError, nothing has changed."""
        if scheduler := self._scheduler and self._scheduler():
            scheduler.follow(config)
        self._read(model, config, len(optimizer.param_groups))
        if scheduler:
            self._unbuilt, self._needs_scheduler = [], []

    def __getstate__(self) -> dict[str, Any]:
        # A copy has a scheduler only if that was copied with it, and then it will report in.
        return vars(self) | {"_scheduler": None, "_watching": False, "_steps": 0}

    def parameter_names(self) -> dict[Tensor, str]:
        model = self.model()
        return {} if model is None else {p.tensor: p.name for p in Inventory(model).parameters}

    def scheduler_built(self, scheduler: Scheduling) -> None:
        self._scheduler = weakref.ref(scheduler)
        self._unbuilt, self._needs_scheduler = [], []
        self._watching, self._steps = True, 0

    def scheduler_stepped(self, scheduler: Scheduling) -> None:
        self._scheduler = weakref.ref(scheduler)
        self._watching = True
        self._scheduler_steps += 1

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
        if self._steps == 0:
            self._check_scheduler_was_loaded(optimizer)
            self._scheduler_steps = 0  # steps before now only fast-forwarded it
        self._stepping = True

    def after_step(self, optimizer: Optimizer) -> None:
        if not self._stepping:  # hooks run twice for a class that calls its base's step
            return
        self._stepping = False
        if self._steps == 0:
            self._check_parameters(optimizer)
        lag = self._steps - self._scheduler_steps
        self._steps += 1
        # A scheduler runs ahead by the steps that GradScaler skips: a burst at first, then few.
        if self._watching and not self._warned and (lag > 2 or -lag > 20 + self._steps / 10):
            self._warned = True
            warn(
                f"The optimizer has taken {self._steps} steps and the scheduler "
                f"{self._scheduler_steps}. Call scheduler.step() once after each optimizer step; "
                "in Lightning, give the scheduler 'interval': 'step'."
            )

    def after_load(self, optimizer: Optimizer) -> None:
        self._steps, self._loaded_at = 0, optimizer.param_groups[0].get(SCHEDULED_STEP)
        if scheduler := self._scheduler and self._scheduler():
            scheduler.apply()

    def _check_scheduler_was_loaded(self, optimizer: Optimizer) -> None:
        now, then = optimizer.param_groups[0].get(SCHEDULED_STEP), self._loaded_at
        self._loaded_at = None
        if now is not None and then is not None and abs(now - then) > 1:
            warn(
                f"The optimizer was saved at step {then} of its schedule, and the scheduler is at "
                f"step {now}. To resume, load the scheduler's state too."
            )

    def _check_parameters(self, optimizer: Optimizer) -> None:
        if (model := self.model()) is None:
            return
        current = set(model.parameters())
        stale = [
            name
            for group in optimizer.param_groups[: self._planned_groups]
            for name, parameter in zip(group["param_names"], group["params"], strict=True)
            if parameter.grad is None and parameter not in current
        ]
        if stale:
            raise RuntimeError(
                f"The model has replaced {some(stale)} since the optimizer was built, so training "
                "would not reach them. Build the optimizer after fully_shard or any such change, "
                "and before the first forward pass."
            )

    def _check_scheduler_exists(self, optimizer: Optimizer) -> None:
        plans = filter(None, map(Planned.of, optimizer.param_groups))
        if self._needs_scheduler and any(planned.timed for planned in plans):
            raise ConfigError(
                f"{some(self._needs_scheduler)} needs a scheduler, and none was built. {_BUILD_IT}."
            )
        if self._unbuilt:
            warn(f"{some(self._unbuilt)} is configured but was never built. {_BUILD_IT}.")
            self._unbuilt = []


def checks_of(optimizer: Optimizer) -> LoopChecks | None:
    """Those of the optimizer that we built, under whatever wraps it."""
    attachments = (vars(layer).get("_attachment") for layer in layers(optimizer))
    return next((attachment.checks for attachment in attachments if attachment), None)


def _stated(**settings: object) -> list[str]:
    return [key for key, setting in settings.items() if setting]
