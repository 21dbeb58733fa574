"""The plan: what happens to every parameter, and why."""

import dataclasses
import fnmatch
import json
import shutil
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from hydra_optim.config.errors import ConfigError, nearest
from hydra_optim.config.newer_keys import without_newer_defaults
from hydra_optim.config.schema import OptimConfig, stated
from hydra_optim.planning.diff.by_step import Side, step_differences
from hydra_optim.planning.diff.intervals import Timing, read_length, timings
from hydra_optim.planning.diff.replay import Replay, live_replay, planned_replay
from hydra_optim.planning.diff.settings import live_settings, planned_settings, setting_differences
from hydra_optim.planning.diff.whole_run import live_run, planned_run, run_differences
from hydra_optim.planning.explain import explanation
from hydra_optim.planning.groups import GroupPlan, ParameterPlan
from hydra_optim.planning.memory import Memory, Storage, memory_note, memory_of
from hydra_optim.planning.table import WIDTH, Findings, Table, table
from hydra_optim.planning.targets import Target

FORMAT = 1


class Plan(Mapping[str, ParameterPlan]):
    """Maps each parameter's name to its settings. Made by `resolve`; print it for a table.

    An entry has `lr`, `weight_decay`, `optimizer`, `options`, `frozen` and `rules`. So has each of
    `groups`, with `name` and `param_names` in the place of `frozen`.

    Raises:
        KeyError: For a name that the model does not have.

    >>> import torch, hydra_optim
    >>> plan = hydra_optim.resolve(torch.nn.Linear(2, 2), hydra_optim.compose())
    >>> plan["bias"].rules, [group.name for group in plan.groups]
    (['no_decay'], ['default', 'no_decay'])
    """

    _findings: Findings | None = None  # a pickled plan may have none
    _storage: Storage | None = None
    _memory: Memory | None = None

    def __init__(
        self,
        parameters: Sequence[ParameterPlan],
        groups: list[GroupPlan],
        targets: dict[str, Target],
        config: OptimConfig,
        tensors: Mapping[str, Tensor],
        findings: Findings | None = None,
        storage: Storage | None = None,
    ) -> None:
        self.groups = groups
        self._parameters = {parameter.name: parameter for parameter in parameters}
        self._aliases = {alias: p for p in parameters for alias in p.aliases}
        self._targets = targets
        self._config = config
        self._tensors = tensors
        self._findings = findings
        self._storage = storage

    @property
    def memory(self) -> Memory:
        """The bytes of `weights`, `gradients` and `state`, unsharded. An unknown one is None."""
        self._memory = self._memory or memory_of(
            self._parameters, self.groups, self._targets, self._config, self._storage
        )
        return dict(self._memory)

    def __getitem__(self, name: str) -> ParameterPlan:
        return self._parameters.get(name) or self._aliases[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._parameters)

    def __len__(self) -> int:
        return len(self._parameters)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Plan) and self.to_dict() == other.to_dict()

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_tensors": {}}

    def __repr__(self) -> str:
        return self._table().as_text(shutil.get_terminal_size((WIDTH, 0)).columns)

    def _repr_html_(self) -> str:
        return self._table().as_html()

    def _table(self) -> Table:
        findings = self._findings or Findings([])
        shown = table(self._parameters, self.groups, self._targets, self._config, findings)
        return dataclasses.replace(shown, notes=memory_note(self.memory) + shown.notes)

    def explain(self, name: str) -> str:
        """The arithmetic behind a parameter's settings.

        Args:
            name: A parameter's name, a glob or a module path.

        Raises:
            ConfigError: If it matches no parameter.
        """
        found = [self[name]] if name in self else []
        found = found or [
            parameter
            for parameter in self.values()
            if any(
                fnmatch.fnmatchcase(known, name) or fnmatch.fnmatchcase(known, f"{name}.*")
                for known in (parameter.name, *parameter.aliases)
            )
        ]
        if not found:
            raise ConfigError(
                f"explain={name!r} matches no parameter. "
                f"The nearest names: {', '.join(nearest(name, self))}."
            )
        return "\n\n".join(explanation(parameter, self._targets) for parameter in found)

    def diff(
        self,
        other: "Plan | Optimizer | Sequence[Optimizer]",
        scheduler: Any = None,
        total_steps: int | None = None,
        steps_per_epoch: float | None = None,
        scheduler_interval: str | Sequence[str] | None = None,
    ) -> list[str]:
        """A line for each parameter that `other` trains differently; empty when they agree.

        Compares optimizer classes and hyperparameters. It ignores the grouping, the back end, the
        run's clipping and Lookahead, and without `total_steps` the run's lr schedule.

        Args:
            other: A plan, an optimizer, or a list of optimizers.
            scheduler: Its torch, timm or mmengine scheduler, or a list of them. Copies are run.
            total_steps: With this the lr, the weight decay and each numeric option, such as
                momentum, are compared in every step, from the scheduler's own.
            steps_per_epoch: For durations in epochs, and for a scheduler that counts them.
            scheduler_interval: "step" or "epoch", for how often your loop steps the scheduler, or
                a list with one for each. timm's and mmengine's say it themselves.

        Raises:
            ConfigError: For a scheduler of another optimizer, or one that follows a metric.
        """
        known = {name: self[name].name for name in (*self, *self._aliases)}
        mine = planned_settings(self.groups, self._targets)
        if isinstance(other, Plan):
            theirs = planned_settings(other.groups, other._targets)
            their_run = planned_run(other._config, other._tensors.values())
        else:
            theirs = live_settings(other, self._tensors, known)
            their_run = live_run(other)
        by_steps = scheduler is not None or total_steps is not None
        my_run = planned_run(self._config, self._tensors.values())
        of_run = run_differences(my_run, their_run, by_steps)
        if not by_steps:
            return setting_differences(mine, theirs) + of_run

        def their_replay(timing: Timing) -> Replay:
            if isinstance(other, Plan) and scheduler is None:
                return other._replay(timing)
            return live_replay(other, self._tensors, known, timing.schedulers, timing.length)

        length = read_length(total_steps, steps_per_epoch)
        ways = timings(scheduler, scheduler_interval, length, self._config)
        sides = Side(mine, self._replay), Side(theirs, their_replay)
        return step_differences(*sides, ways) + of_run

    def _replay(self, timing: Timing) -> Replay:
        return planned_replay(self.groups, self._targets, self._config, timing.length)

    def to_dict(self) -> dict[str, Any]:
        """The plan as JSON's types."""
        group_of = {name: group.name for group in self.groups for name in group.param_names}
        fields = ("shape", "aliases", "frozen", "optimizer", "lr", "weight_decay", "rules")
        data = {
            "format": FORMAT,
            "optimizers": {
                name: {"_target_": target.path, **target.arguments}
                for name, target in self._targets.items()
            },
            "lookahead": vars(self._config.lookahead),
            "grad_clip": without_newer_defaults(vars(self._config.grad_clip)),
            "groups": [_as_data(group) for group in self.groups],
            "parameters": {
                name: {field: getattr(parameter, field) for field in fields}
                | {"group": group_of.get(name)}
                for name, parameter in self.items()
            },
        }
        if self._config.weight_average.decay is not None:
            data["weight_average"] = without_newer_defaults(
                stated(vars(self._config.average_in_effect))
            )
        if self._config.option_schedules:
            data["option_schedules"] = stated(self._config.option_schedules)
        if self._config.weight_rounding != "auto":
            data["weight_rounding"] = self._config.weight_rounding
        # JSON has no infinity, which `norm_type` can be, and no objects, which arguments can be.
        plain: dict[str, Any] = json.loads(json.dumps(data, default=repr), parse_constant=str)
        return plain


def _as_data(group: GroupPlan) -> dict[str, Any]:
    data: dict[str, Any] = without_newer_defaults(dataclasses.asdict(group))
    return data | {"options": group.options}  # these are the class's, whatever their names
