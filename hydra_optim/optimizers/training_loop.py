"""What all optimizers of one build know of the loop that steps them."""

import contextlib
from collections.abc import Iterator
from typing import Any

from torch import nn
from torch.optim import Optimizer

from hydra_optim import private_api
from hydra_optim.config.schema import OptimConfig
from hydra_optim.optimizers.checks import graphs
from hydra_optim.optimizers.checks.loop import LoopChecks
from hydra_optim.optimizers.groups import Group
from hydra_optim.optimizers.scheduler_link import SchedulerLink, Scheduling
from hydra_optim.optimizers.sharding import Sharding, sharding_of
from hydra_optim.selection.model.models import WeakModel


class TrainingLoop:
    """The model, the scheduler and the checks. A container and its parts share one."""

    def __init__(self) -> None:
        private_api.check("tensor_version")
        private_api.check("torch_scheduler")
        self.model = WeakModel()
        self.link = SchedulerLink()
        self.checks = LoopChecks(self.link)
        self.is_stepping = self._begins = False
        self._stepped: set[int] = set()

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"is_stepping": False, "_stepped": set()}

    def take_up(self, model: nn.Module, config: OptimConfig, groups: int) -> None:
        """Take a model and a config, at the build or at `replan`. An error changes nothing."""
        self.link.replanned(config)
        self.model = WeakModel(model)
        self.checks.read(config, groups)
        if self.link.scheduler:
            self.checks.scheduler_exists()

    @property
    def planned_groups(self) -> int:
        """How many groups the plan has; any others were added by hand. 0 if we did not build it."""
        return self.checks.planned_groups

    def scheduler_built(self, scheduler: Scheduling, groups: list[Group]) -> None:
        self.link.scheduler_built(scheduler, groups)
        self.checks.scheduler_exists()
        self.checks.schedule.scheduler_built()

    def scheduler_stepped(self, scheduler: Scheduling) -> None:
        self.link.scheduler_stepped(scheduler)
        self.checks.schedule.scheduler_stepped()

    def sharding(self, optimizer: Optimizer) -> Sharding:
        return sharding_of(optimizer.param_groups, self.model)

    @contextlib.contextmanager
    def step(self, optimizer: Optimizer, sharding: Sharding) -> Iterator[bool]:
        """Run the checks around a `step()`. Gives False for an engine's later calls in one step."""
        if self.is_stepping:  # inside a Lookahead that the user has put around ours
            yield self._begins
            return
        if self.link.scheduler and graphs.is_capturing():
            graphs.refuse_scheduled_values(optimizer, self.link.scheduler)
        self._begins = sharding.begins_step(optimizer, self._stepped)
        if self._begins:
            self.checks.before_step(optimizer)
        self.is_stepping = True
        try:
            yield self._begins
        finally:
            self.is_stepping = False
        if self._begins:
            self.link.optimizer_stepped()
            self.checks.after_step(optimizer, sharding)

    def loaded(self, optimizer: Optimizer) -> None:
        self.checks.after_load()
        self.link.loaded(optimizer.param_groups)
