"""Notices training loops that would silently not do what the config says."""

import weakref
from collections.abc import Callable
from typing import Any

from torch import nn
from torch.optim import Optimizer

from hydra_optim.config.errors import ConfigError, some, warn
from hydra_optim.config.schema import TIMED_KEYS, OptimConfig, Schedule
from hydra_optim.optimizers.attachment import Attachment
from hydra_optim.optimizers.placeholders import is_template_step
from hydra_optim.optimizers.saved_state import SCHEDULED_STEP

_BUILD_IT = "Call hydra_optim.build_scheduler(optimizer, cfg, total_steps=...)"


class Watchdog(Attachment):
    _model: "weakref.ref[nn.Module] | None" = None
    _reapply: "weakref.WeakMethod[Callable[[], None]] | None" = None

    def __init__(self, model: nn.Module, config: OptimConfig, planned_groups: int) -> None:
        self._planned_groups = planned_groups
        self._loaded_at: int | None = None
        self._model = weakref.ref(model)
        scheduled = {
            "schedule": config.schedule not in (None, Schedule("constant")),
            "weight_decay_schedule": config.weight_decay_schedule is not None,
        }
        self._unbuilt = [key for key, configured in scheduled.items() if configured]
        self._needs_scheduler = [
            f"group.{name}.{key}"
            for name, rule in config.group.items()
            for key in TIMED_KEYS
            if getattr(rule, key) is not None
        ]
        self._watching = False
        self._warned = False
        self._steps = self._scheduler_steps = 0

    def __getstate__(self) -> dict[str, Any]:
        # A copy has a scheduler only if that was copied with it, and then it will report in.
        return super().__getstate__() | {"_watching": False, "_steps": 0}

    def attach(self, optimizer: Optimizer) -> None:
        super().attach(optimizer)
        optimizer.register_load_state_dict_post_hook(self._after_load)

    def scheduler_built(self, reapply: Callable[[], None]) -> None:
        """`reapply` sets the scheduler's values again, after a load has brought older ones."""
        self._reapply = weakref.WeakMethod(reapply)
        self._unbuilt, self._needs_scheduler = [], []
        self._watching, self._steps = True, 0

    def scheduler_stepped(self) -> None:
        self._watching = True
        self._scheduler_steps += 1

    def before_update(self) -> None:
        if is_template_step(self.optimizer):
            return
        if self._steps == 0:
            self._check_parameters()
            self._check_scheduler_exists()
            self._check_scheduler_was_loaded()
            self._scheduler_steps = 0  # steps before now only fast-forwarded it

    def after_step(self) -> None:
        if is_template_step(self.optimizer):
            return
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

    def _after_load(self, optimizer: Optimizer) -> None:
        self._steps, self._loaded_at = 0, optimizer.param_groups[0].get(SCHEDULED_STEP)
        if self._reapply is not None and (reapply := self._reapply()) is not None:
            reapply()

    def _check_scheduler_was_loaded(self) -> None:
        now, then = self.optimizer.param_groups[0].get(SCHEDULED_STEP), self._loaded_at
        self._loaded_at = None
        if now is not None and then is not None and abs(now - then) > 1:
            warn(
                f"The optimizer was saved at step {then} of its schedule, and the scheduler is at "
                f"step {now}. To resume, load the scheduler's state too."
            )

    def _check_parameters(self) -> None:
        if self._model is None or (model := self._model()) is None:
            return
        current = set(model.parameters())
        stale = [
            name
            for group in self.optimizer.param_groups[: self._planned_groups]
            for name, parameter in zip(group["param_names"], group["params"], strict=True)
            if parameter.grad is None and parameter not in current
        ]
        if stale:
            raise RuntimeError(
                f"The model has replaced {some(stale)} since the optimizer was built, so training "
                "would not reach them. Build the optimizer after fully_shard or any such change, "
                "and before the first forward pass."
            )

    def _check_scheduler_exists(self) -> None:
        planned = [group["planned"] for group in self.optimizer.param_groups if "planned" in group]
        if self._needs_scheduler and any(p[key] is not None for p in planned for key in TIMED_KEYS):
            raise ConfigError(
                f"{some(self._needs_scheduler)} needs a scheduler, and none was built. {_BUILD_IT}."
            )
        if self._unbuilt:
            warn(f"{some(self._unbuilt)} is configured but was never built. {_BUILD_IT}.")
            self._unbuilt = []
