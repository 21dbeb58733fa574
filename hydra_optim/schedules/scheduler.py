"""The schedulers that `build_scheduler` returns."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from torch import Tensor
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from hydra_optim.config.errors import ConfigError, warn
from hydra_optim.config.parsing import mistake, parse
from hydra_optim.config.schema import Schedule, in_steps
from hydra_optim.optimizers.loop_checks import checks_of
from hydra_optim.optimizers.state.format import SCHEDULED_STEP
from hydra_optim.planning.planned import Planned
from hydra_optim.schedules import shapes
from hydra_optim.schedules.timeline import Timeline, check_fits, doubts, parts

FORMAT = 1
CONSTANT = Schedule("constant")


@dataclass
class _Track:
    """What the scheduler knows of one group."""

    peak: float | None
    multiplier: float
    weight_decay: float
    timeline: str
    trains: tuple[int, float] | None
    """The span of steps outside its timed freezes, if it has any."""


class Scheduler(LRScheduler):
    """Sets each group's lr, weight decay and `frozen` flag from the number of steps done.

    Its state is that number and the metrics seen, so a load gives the right values whether it
    comes before or after the optimizer's, and under a changed config.
    """

    def __init__(
        self,
        optimizer: Optimizer,
        schedule: Schedule,
        decay_schedule: Schedule | None,
        total_steps: int,
    ) -> None:
        # LRScheduler.__init__ would take peaks from the groups, where a load may have lowered them.
        self.optimizer = optimizer
        self._total_steps = total_steps
        self.last_epoch = 0
        self._step_count = 1  # accelerate counts in this
        self._schedule = schedule
        self._metrics: list[tuple[int, float]] = []
        self._timelines: dict[str, Timeline] = {}
        self._tracks: list[_Track] = []
        self._decay = None
        if decay_schedule is not None:
            check_fits(decay_schedule, total_steps, "weight_decay_schedule")
            self._decay = Timeline("weight_decay_schedule", decay_schedule, 0, total_steps)
        self._tracks = [self._track(group) for group in optimizer.param_groups]
        self._restart()
        self._warn_of_idle_settings()
        self._apply()
        if checks := checks_of(optimizer):
            checks.scheduler_built(self._apply)

    @property
    def metric_modes(self) -> set[str]:
        """The `mode` of every plateau in play."""
        schedules = (part for line in self._all_timelines() for part in parts(line.schedule))
        return {schedule.mode or "min" for schedule in schedules if schedule.kind == "plateau"}

    @property
    def needs_metric(self) -> bool:
        return bool(self.metric_modes)

    @property
    def base_lrs(self) -> list[Any]:  # type: ignore[override]
        return [track.peak for track in self._tracks]

    def step(self, metric: float | Tensor | None = None) -> None:
        """Advance by one step; or, given a metric, tell it to plateau and do not advance."""
        if metric is None:
            self._advance()
            if checks := checks_of(self.optimizer):
                checks.scheduler_stepped()
            if self.last_epoch == self._total_steps + 1 and self.needs_metric and not self._metrics:
                warn("schedule.kind=plateau was given no metric. Call scheduler.step(metric).")
        elif self.needs_metric:
            self._observe(float(metric))
        else:
            raise mistake(
                "scheduler.step(metric)",
                metric,
                "only a plateau schedule takes a metric. Call step() with no argument.",
            )
        self._apply()

    def get_lr(self) -> list[Any]:
        return self.get_last_lr()

    def get_last_lr(self) -> list[Any]:
        lrs = (group["lr"] for group in self.optimizer.param_groups)
        return [lr.clone() if isinstance(lr, Tensor) else lr for lr in lrs]

    def state_dict(self) -> dict[str, Any]:
        return {"format": FORMAT, "last_epoch": self.last_epoch, "metrics": list(self._metrics)}

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        if state_dict.get("format", FORMAT) > FORMAT:
            raise ConfigError(
                f"This scheduler state has format {state_dict['format']}. Upgrade hydra_optim."
            )
        if not isinstance(steps := state_dict.get("last_epoch"), int):
            raise ConfigError("This is not a scheduler's state dict: it has no last_epoch.")
        metrics = [(int(step), float(metric)) for step, metric in state_dict.get("metrics", ())]
        self._restart()
        for step, metric in metrics:
            self._advance(step - self.last_epoch)
            self._observe(metric)
        self._advance(steps - self.last_epoch)
        self._apply()

    def _warn_of_idle_settings(self) -> None:
        for line in self._all_timelines():
            for doubt in doubts(line.schedule, line.length, line.key):
                warn(doubt)
        for identity, line in self._timelines.items():
            peaks = [track.peak or 0 for track in self._tracks if track.timeline == identity]
            if (floor := line.schedule.min_lr) and floor >= max(peaks):
                warn(f"{line.key}.min_lr={floor:g} is not below any lr, so nothing will decay.")
        for group, track in zip(self.optimizer.param_groups, self._tracks, strict=True):
            if track.trains and track.trains[0] >= min(track.trains[1], self._total_steps):
                warn(f"Group {group['name']!r} is frozen for all {self._total_steps} steps.")

    def _restart(self) -> None:
        self.last_epoch, self._metrics = 0, []
        for timeline in self._all_timelines():
            timeline.plateaus.clear()

    def _advance(self, steps: int = 1) -> None:
        self.last_epoch += steps

    def _observe(self, metric: float) -> None:
        self._metrics.append((self.last_epoch, metric))
        for timeline in self._all_timelines():
            timeline.observe(metric, self.last_epoch)

    def _all_timelines(self) -> list[Timeline]:
        return [*self._timelines.values(), *([self._decay] if self._decay else [])]

    def _apply(self) -> None:
        groups = self.optimizer.param_groups
        self._tracks += [self._track(group) for group in groups[len(self._tracks) :]]
        self._set_lrs(groups)
        for group in groups:
            group[SCHEDULED_STEP] = self.last_epoch
        if self._decay is not None:
            moment, drop = self._decay.at(self.last_epoch)
            for group, track in zip(groups, self._tracks, strict=True):
                group["initial_weight_decay"] = track.weight_decay
                group["weight_decay"] = shapes.value(moment, track.weight_decay, drop=drop)

    def _set_lrs(self, groups: list[dict[str, Any]]) -> None:
        step = self.last_epoch
        moments = {key: timeline.at(step) for key, timeline in self._timelines.items()}
        for group, track in zip(groups, self._tracks, strict=True):
            if track.trains is not None:
                group["frozen"] = not track.trains[0] <= step < track.trains[1]
            if track.peak is None:
                continue
            moment, drop = moments[track.timeline]
            frozen = track.trains is not None and group["frozen"]
            lr = 0.0 if frozen else shapes.value(moment, track.peak, track.multiplier, drop)
            set_lr(group, lr, track.peak)

    def _track(self, group: Mapping[str, Any]) -> _Track:
        planned = Planned.of(group) or Planned(
            lr=group.get("initial_lr", group["lr"]),
            weight_decay=group.get("initial_weight_decay", group.get("weight_decay", 0.0)),
        )
        name, total = group.get("name"), self._total_steps
        until, since = planned.freeze_until, planned.freeze_from
        start = 0 if until is None else math.ceil(in_steps(until, total))
        end = math.inf if since is None else math.ceil(in_steps(since, total))
        if until is not None and start >= end:
            raise ConfigError(
                f"Group {name!r} has freeze_until={until} and freeze_from={since}, so it would "
                f"never train in {total} steps. Use freeze: true, or move one of them."
            )
        if planned.schedule:
            key = f"group.{name}.schedule"
            schedule = parse(Schedule, planned.schedule, key)
            timeline = Timeline(key, schedule, start, max(1, int(min(end, total)) - start))
        else:
            key = "schedule"
            timeline = Timeline(key, self._schedule, 0, total)
        check_fits(timeline.schedule, timeline.length, key)
        multiplier = planned.lr_mult
        if multiplier is None and any(part.mult_above_min for part in parts(timeline.schedule)):
            fix = f"group {name!r} mixes multipliers. Give build_optimizer this schedule too."
            raise mistake(f"{key}.mult_above_min", True, fix)
        if planned.lr is None and timeline.schedule != CONSTANT:
            fix = "with lr=null the optimizer sets its own. Set an lr, or use schedule=constant."
            raise mistake(f"{key}.kind", timeline.schedule.kind, fix)
        identity = repr(timeline)
        self._timelines.setdefault(identity, timeline)
        return _Track(
            peak=None if planned.lr is None else float(planned.lr),
            multiplier=1.0 if multiplier is None else multiplier,
            weight_decay=planned.weight_decay,
            timeline=identity,
            trains=None if until is None and since is None else (start, end),
        )


def set_lr(group: dict[str, Any], lr: float, peak: float) -> None:
    group["initial_lr"] = peak
    lr *= group.get("lr_scale", 1)  # timm's layer decay, in an optimizer that it built
    if isinstance(group["lr"], Tensor):  # captured graphs read it in place
        group["lr"].fill_(lr)
    else:
        group["lr"] = lr
