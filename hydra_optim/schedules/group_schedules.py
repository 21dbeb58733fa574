"""The values that a config gives an optimizer's groups, step by step."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

from torch.optim import Optimizer

from hydra_optim.config.schedule_validation import RunSchedules
from hydra_optim.optimizers.attachment import loop_of
from hydra_optim.optimizers.checks.schedule import FEED_PLATEAU
from hydra_optim.optimizers.groups import SCHEDULED_STEP, Group
from hydra_optim.schedules import curves, shapes
from hydra_optim.schedules.span import Span
from hydra_optim.schedules.timeline import Timeline, short_run_warnings, with_stages
from hydra_optim.schedules.tracks import CONSTANT, LR, WEIGHT_DECAY, Slot, Track, TrackMaker

Values = dict[Slot, float]
"""The scheduled values of one group."""

_LONGEST_LR_SEARCH = 500
_PEAK_KEYS = {LR: "initial_lr", WEIGHT_DECAY: "initial_weight_decay"}


class GroupSchedules:
    """A position on the schedules of all groups. Only `apply` changes the optimizer."""

    def __init__(self, optimizer: Optimizer, schedules: RunSchedules, run: Span) -> None:
        self.optimizer, self.run = optimizer, run
        self.step = 0
        self.metrics: list[tuple[int, float]] = []
        self.own_clock = bool(getattr(schedules.lr, "own_clock", False))
        self._maker = TrackMaker(optimizer, schedules, run)
        self._maker.refuse_unknown_options()
        self._tracks: list[Track] = []
        self._keys: dict[str, None] = {}
        self._track_new_groups()
        self.first_added = loop_of(optimizer).planned_groups or len(self._tracks)
        """Groups from this one on were added by hand, and keep their own peaks."""
        self._end, self._end_key = self._find_end()
        self._restart()
        self._expect_metric()

    @property
    def keys(self) -> list[str]:
        """The group keys that it sets."""
        return list(self._keys)

    @property
    def metric_modes(self) -> set[str]:
        """The `mode` of every plateau in play."""
        schedules = (part for line in self._maker.timelines for part in with_stages(line.schedule))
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

    def advance(self, steps: int = 1) -> None:
        self.step += steps

    def observe(self, metric: float) -> None:
        self.metrics.append((self.step, metric))
        for timeline in self._maker.timelines:
            timeline.observe(metric, self.step)

    def values(self) -> list[Values]:
        """Each group's values at this step. The lr of a group in a timed freeze is 0."""
        self._follow_added_groups()
        positions = {line: line.at(self.step) for line in self._maker.timelines}
        found = []
        for track in self._tracks:
            values = {}
            for slot, (line, peak, multiplier, zero, power) in track.settings.items():
                if peak is not None:
                    position, drop = positions[line]
                    values[slot] = shapes.value(position, peak, multiplier, drop) ** power or zero
            if track.trains and LR in values and track.is_frozen_at(self.step):
                values[LR] = 0.0
            found.append(values)
        return found

    def apply(self) -> None:
        """Write this step's values into the groups. If a curve raises, nothing has changed."""
        rows = zip(self.values(), self.optimizer.param_groups, self._tracks, strict=True)
        for values, group, track in rows:
            group[SCHEDULED_STEP] = self.step
            if track.trains is not None:
                group["frozen"] = track.is_frozen_at(self.step)
            for slot, value in values.items():
                if peak_key := _PEAK_KEYS.get(slot):
                    group[peak_key] = track.settings[slot].peak
                if "lr_scale" in group and slot == LR:  # timm's layer decay, if it built this
                    value *= group["lr_scale"]
                slot.write(group, value)

    def new_groups(self) -> list[Group]:
        return self.optimizer.param_groups[len(self._tracks) :]

    def peak_that_gives(self, group: Group) -> float | None:
        """For a new group: the peak with which it goes on from its present lr, if there is one."""
        setting, lr = self._maker.of(group).settings[LR], float(group["lr"])
        position, drop = setting.timeline.at(self.step)
        return shapes.peak_for(position, lr, drop)

    def moving_keys(self) -> list[str]:
        """The group keys whose values change in the course of the run."""
        is_flat = all(track.settings[LR].timeline.schedule == CONSTANT for track in self._tracks)
        keys = [key for key in self.keys if key != "lr" or not is_flat]
        return keys + ["frozen"] * any(track.trains for track in self._tracks)

    def counts_steps(self) -> bool:
        """Whether the step matters, and not only the metrics."""
        schedules = (line.schedule for line in self._maker.timelines)
        moving = any(s.kind not in ("constant", "plateau") or s.warmup for s in schedules)
        return moving or any(track.trains for track in self._tracks)

    def may_rest(self) -> bool:
        """Whether further steps would change nothing, as for a plateau that only takes metrics."""
        return self.step >= self.run.length or (bool(self.metric_modes) and not self.counts_steps())

    def overdue(self, step: int) -> str | None:
        """A warning if a metric or the schedule's end is overdue at the optimizer's `step`."""
        if step >= self._metric_due and not self.metrics:
            return f"The plateau schedule has had no metric in {step} steps. {FEED_PLATEAU}"
        # To stay on a floor for a while may be intended. To stay at an lr near 0 is not.
        if step > self._end and (step > 2 * self._end or self._has_stalled()):
            unit = "calls of scheduler.step()" if self.own_clock else "optimizer steps"
            return (
                f"The run is at step {step}, but its schedule was laid out for {self._end} steps "
                f"by {self._end_key}. Set that to the length of the whole run, counted in {unit}."
            )
        return None

    def lost_by_stopping(self, rested: int) -> list[str]:
        """What the config asks for in vain, now that another scheduler has taken over."""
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
        for line in self._maker.timelines:
            yield from short_run_warnings(line.schedule, line.span, line.key)
            if (floor := line.schedule.min_lr) and floor >= self._highest_peak(line):
                yield f"{line.key}.min_lr={floor:g} is not below any lr, so nothing will decay."
            if line.key == "schedule":
                yield from curves.lr_curve_warnings(line.schedule, line.span, line.key)
        if "lr" in self.moving_keys() and not any(self.peaks):
            yield "Every lr is 0, so nothing will train. optimizer.lr is the peak of the schedule."
        steps = "its" if self.run.endless else self.run.length
        for group, track in zip(self.optimizer.param_groups, self._tracks, strict=True):
            if track.trains and track.trains[0] >= min(track.trains[1], self.run.length):
                yield f"Group {group['name']!r} is frozen for all {steps} steps."

    def _highest_peak(self, line: Timeline) -> float:
        return max(t.peak or 0 for t in self._tracks if t.settings[LR].timeline is line)

    def _track_new_groups(self) -> None:
        for track in map(self._maker.of, self.new_groups()):
            self._tracks.append(track)
            self._keys |= {slot.key: None for slot in track.settings}

    def _follow_added_groups(self) -> None:
        """Read the peaks of added groups from the groups, where a load may have replaced them."""
        groups = self.optimizer.param_groups
        self._track_new_groups()
        added = zip(groups[self.first_added :], self._tracks[self.first_added :], strict=False)
        for group, track in added:
            for slot, key in _PEAK_KEYS.items():
                if slot in track.settings and group.get(key) is not None:
                    track.settings[slot] = track.settings[slot]._replace(peak=float(group[key]))

    def _shaped_keys(self) -> list[str]:
        return [line.key for line in self._maker.timelines if line.schedule != CONSTANT]

    def _find_end(self) -> tuple[float, str]:
        # A rule's schedule that ends at its freeze_from leaves nothing running.
        lines = [t for t in self._maker.timelines if t.start + t.span.length >= self.run.length]
        end, key = min(((line.end(), line.key) for line in lines), default=(math.inf, ""))
        return end, f"{key}.stages" if self.run.endless else "total_steps"

    def _has_stalled(self) -> bool:
        return any(
            track.peak and not group.get("frozen") and group["lr"] < 0.01 * track.peak
            for group, track in zip(self.optimizer.param_groups, self._tracks, strict=False)
        )

    def _waits_for_metrics(self) -> list[tuple[float, float]]:
        return [wait for line in self._maker.timelines for wait in line.waits_for_metrics()]

    def _expect_metric(self) -> None:
        start, wait = min(self._waits_for_metrics(), default=(math.inf, 0))
        # A run that is already past that point has only now been given its plateau.
        self._metric_due = (start if self.step < start + wait else self.step) + wait

    def _restart(self) -> None:
        self.step, self.metrics = 0, []
        for timeline in self._maker.timelines:
            timeline.plateaus.clear()
