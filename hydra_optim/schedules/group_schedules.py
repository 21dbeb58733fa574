"""The values that a config gives an optimizer's groups, step by step."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from hydra_optim.config.errors import ConfigError
from hydra_optim.config.parsing import mistake, parse
from hydra_optim.config.schema import Schedule
from hydra_optim.optimizers.checks.schedule import FEED_PLATEAU
from hydra_optim.optimizers.groups import SCHEDULED_STEP
from hydra_optim.planning.planned import Planned
from hydra_optim.schedules import shapes
from hydra_optim.schedules.span import Span
from hydra_optim.schedules.timeline import Timeline, check_fits, parts, short_run_warnings

CONSTANT = Schedule("constant")
_LONGEST_LR_SEARCH = 500


@dataclass
class _Track:
    """What the scheduler knows of one group."""

    peak: float | None
    multiplier: float
    weight_decay: float
    timeline: str
    trains: tuple[int, float] | None
    """The span of steps outside its timed freezes, if it has any."""


class GroupSchedules:
    """A position on the schedules of all groups. Only `apply` changes the optimizer."""

    def __init__(
        self, optimizer: Optimizer, schedule: Schedule, decay_schedule: Schedule | None, run: Span
    ) -> None:
        self.optimizer, self.run = optimizer, run
        self.step = 0
        self.metrics: list[tuple[int, float]] = []
        self._schedule = schedule
        self._timelines: dict[str, Timeline] = {}
        self._decay = None
        if decay_schedule is not None:
            check_fits(decay_schedule, run, "weight_decay_schedule")
            self._decay = Timeline("weight_decay_schedule", decay_schedule, 0, run)
        self._tracks = [self._track(group) for group in optimizer.param_groups]
        self.keys = ["lr", "weight_decay"] if self._decay else ["lr"]
        """Those of the groups' values that it sets."""
        self._end, self._end_key = self._find_end()
        self._restart()
        self._expect_metric()

    @property
    def metric_modes(self) -> set[str]:
        """The `mode` of every plateau in play."""
        schedules = (part for line in self._all_timelines() for part in parts(line.schedule))
        return {schedule.mode or "min" for schedule in schedules if schedule.kind == "plateau"}

    @property
    def peaks(self) -> list[Any]:
        return [track.peak for track in self._tracks]

    def replay(self, steps: int, metrics: Sequence[tuple[int, float]]) -> None:
        """Start again, and come to where a run with these metrics was after `steps`."""
        self._restart()
        for step, metric in metrics:
            self.advance(step - self.step)
            self.observe(metric)
        self.advance(steps - self.step)
        self._expect_metric()

    def moving_keys(self) -> list[str]:
        """Those of the groups' values that change in the course of the run."""
        moves = {
            "lr": any(line.schedule != CONSTANT for line in self._timelines.values()),
            "weight_decay": self._decay is not None,
            "frozen": any(track.trains for track in self._tracks),
        }
        return [key for key in moves if moves[key]]

    def may_rest(self) -> bool:
        """Whether further steps would change nothing, as for a plateau that only takes metrics."""
        schedules = [line.schedule for line in self._all_timelines()]
        moving = any(s.kind not in ("constant", "plateau") or s.warmup for s in schedules)
        timeless = not moving and not any(track.trains for track in self._tracks)
        return self.step >= self.run.length or (timeless and bool(self.metric_modes))

    def overdue(self, step: int) -> str | None:
        """What should have happened before the optimizer had `step` steps behind it."""
        if step >= self._metric_due and not self.metrics:
            return f"The plateau schedule has had no metric in {step} steps. {FEED_PLATEAU}"
        # Staying on a floor for a while may be meant; standing still is not.
        if step > self._end and (step > 2 * self._end or self._has_stalled()):
            return (
                f"The run is at step {step}, but its schedule was laid out for {self._end} steps "
                f"by {self._end_key}. Set that for the whole run, counted in optimizer steps."
            )
        return None

    def lost_by_stopping(self, rested: int) -> list[str]:
        """What of the config will never happen, if another has had the last `rested` steps."""
        pairs = list(zip(self.optimizer.param_groups, self._tracks, strict=False))
        own_start = any(group.get("initial_lr") != track.peak for group, track in pairs)
        if own_start and rested < _LONGEST_LR_SEARCH:  # an lr finder, which only borrows it
            return []
        return ([] if self.step else self._shaped_keys()) + [
            f"the timed freeze of group {group['name']!r}"
            for group, track in pairs
            if any(self.step < step < self.run.length for step in track.trains or ())
        ]

    def warnings(self) -> Iterator[str]:
        """Settings that will not do what they seem to."""
        for line in self._all_timelines():
            yield from short_run_warnings(line.schedule, line.span, line.key)
        for identity, line in self._timelines.items():
            peaks = [track.peak or 0 for track in self._tracks if track.timeline == identity]
            if (floor := line.schedule.min_lr) and floor >= max(peaks):
                yield f"{line.key}.min_lr={floor:g} is not below any lr, so nothing will decay."
        steps = "its" if self.run.endless else self.run.length
        for group, track in zip(self.optimizer.param_groups, self._tracks, strict=True):
            if track.trains and track.trains[0] >= min(track.trains[1], self.run.length):
                yield f"Group {group['name']!r} is frozen for all {steps} steps."

    def _shaped_keys(self) -> list[str]:
        return [line.key for line in self._all_timelines() if line.schedule != CONSTANT]

    def _find_end(self) -> tuple[float, str]:
        # A rule's schedule that ends at its freeze_from leaves nothing running.
        lines = [t for t in self._all_timelines() if t.start + t.span.length >= self.run.length]
        end, key = min(((line.end(), line.key) for line in lines), default=(math.inf, ""))
        return end, f"{key}.stages" if self.run.endless else "total_steps"

    def _has_stalled(self) -> bool:
        return any(
            track.peak and not group.get("frozen") and group["lr"] < 0.01 * track.peak
            for group, track in zip(self.optimizer.param_groups, self._tracks, strict=False)
        )

    def _waits_for_metrics(self) -> list[tuple[float, float]]:
        return [wait for line in self._all_timelines() for wait in line.waits_for_metrics()]

    def _expect_metric(self) -> None:
        start, wait = min(self._waits_for_metrics(), default=(math.inf, 0))
        # A run that is already past that point has only now been given its plateau.
        self._metric_due = (start if self.step < start + wait else self.step) + wait

    def _restart(self) -> None:
        self.step, self.metrics = 0, []
        for timeline in self._all_timelines():
            timeline.plateaus.clear()

    def advance(self, steps: int = 1) -> None:
        self.step += steps

    def observe(self, metric: float) -> None:
        self.metrics.append((self.step, metric))
        for timeline in self._all_timelines():
            timeline.observe(metric, self.step)

    def _all_timelines(self) -> list[Timeline]:
        return [*self._timelines.values(), *([self._decay] if self._decay else [])]

    def apply(self) -> None:
        groups = self.optimizer.param_groups
        self._tracks += [self._track(group) for group in groups[len(self._tracks) :]]
        self._set_lrs(groups)
        for group in groups:
            group[SCHEDULED_STEP] = self.step
        if self._decay is not None:
            moment, drop = self._decay.at(self.step)
            for group, track in zip(groups, self._tracks, strict=True):
                group["initial_weight_decay"] = track.weight_decay
                group["weight_decay"] = shapes.value(moment, track.weight_decay, drop=drop)

    def _set_lrs(self, groups: list[dict[str, Any]]) -> None:
        step = self.step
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
        name, run = group.get("name"), self.run
        until, since = planned.freeze_until, planned.freeze_from
        start = 0 if until is None else math.ceil(run.measure(until, f"group.{name}.freeze_until"))
        end = (
            math.inf
            if since is None
            else math.ceil(run.measure(since, f"group.{name}.freeze_from"))
        )
        if until is not None and start >= end:
            raise ConfigError(
                f"Group {name!r} has freeze_until={until} and freeze_from={since}, so it would "
                f"thaw at step {start} and never train. Use freeze: true, or move one of them."
            )
        if planned.schedule:
            key = f"group.{name}.schedule"
            schedule = parse(Schedule, planned.schedule, key)
            steps = max(1, min(end, run.length) - start)
            timeline = Timeline(key, schedule, start, run.part(steps))
        else:
            key = "schedule"
            timeline = Timeline(key, self._schedule, 0, run)
        check_fits(timeline.schedule, timeline.span, key)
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
