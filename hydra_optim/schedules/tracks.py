"""Which timeline moves which value of a group."""

import json
import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from torch import Tensor
from torch.optim import Optimizer

from hydra_optim.config.errors import ConfigError, some, suggest
from hydra_optim.config.parsing import mistake, parse
from hydra_optim.config.schedule_validation import (
    AVERAGES_DECAY,
    PRESETS_MOMENTUM,
    SHARE,
    Limits,
    RunSchedules,
    limits_of,
)
from hydra_optim.config.schema import Curve, Schedule
from hydra_optim.optimizers.groups import AVERAGE_DECAY, Group
from hydra_optim.planning.optimizer_wrappers import innermost
from hydra_optim.planning.planned import Planned, is_number
from hydra_optim.planning.traits import traits_of
from hydra_optim.schedules.curves import with_functions
from hydra_optim.schedules.span import Span
from hydra_optim.schedules.timeline import Timeline, check_fits, with_stages

CONSTANT = Schedule("constant")


class Slot(NamedTuple):
    """A place in a group."""

    key: str
    position: int | None = None
    """The index in `betas`, for a slot that is one of those."""

    @property
    def name(self) -> str:
        return self.key if self.position is None else f"beta{self.position + 1}"

    def read(self, group: Mapping[str, Any]) -> Any:
        return group[self.key] if self.position is None else group[self.key][self.position]

    def write(self, group: Group, value: float) -> None:
        if type(group.get(self.key, 0.0)) is float:
            group[self.key] = value
        elif isinstance(old := self.read(group), Tensor):  # captured graphs read it in place
            old.fill_(value)
        elif self.position is not None:
            others = group[self.key]
            group[self.key] = (*others[: self.position], value, *others[self.position + 1 :])
        else:  # a count, such as Muon's ns_steps, must stay an int
            is_count = type(old) is int and old > 1 and value == int(value)
            group[self.key] = int(value) if is_count else value


LR, WEIGHT_DECAY = Slot("lr"), Slot("weight_decay")


class Setting(NamedTuple):
    """How one slot moves: as a timeline's share of `peak`. An option's curve has a peak of 1."""

    timeline: Timeline
    peak: float | None = 1.0
    multiplier: float = 1.0
    zero: float = 0.0
    """What is written for a value of 0."""
    power: float = 1.0


@dataclass
class Track:
    """What the scheduler knows of one group."""

    settings: dict[Slot, Setting]
    trains: tuple[int, float] | None
    """The span of steps outside its timed freezes, if it has any."""

    @property
    def peak(self) -> float | None:
        return self.settings[LR].peak

    def is_frozen_at(self, step: int) -> bool:
        return self.trains is not None and not self.trains[0] <= step < self.trains[1]


class TrackMaker:
    """Makes each group's track. Equal timelines are made once, and so evaluated once."""

    def __init__(self, optimizer: Optimizer, schedules: RunSchedules, run: Span) -> None:
        self._optimizer, self._schedules, self._run = optimizer, schedules, run
        self._timelines: dict[str, Timeline] = {}

    @property
    def timelines(self) -> list[Timeline]:
        return list(self._timelines.values())

    def of(self, group: Group) -> Track:
        planned = Planned.of(group) or Planned(
            lr=group.get("initial_lr", group["lr"]),
            weight_decay=group.get("initial_weight_decay", group.get("weight_decay")) or 0.0,
        )
        rule, trains = f"group.{group.get('name')}", self._trains(group, planned)
        start, end = trains or (0, math.inf)
        # What a rule gives runs over the steps in which its parameters train.
        own = start, self._run.part(max(1, min(end, self._run.length) - start), start)

        lr, decay = self._schedules.lr, self._schedules.weight_decay
        if planned.schedule:
            key = f"{rule}.schedule"
            line = self._timeline(key, parse(Schedule, planned.schedule, key), SHARE, own)
        else:
            line = self._timeline("schedule", lr if isinstance(lr, Schedule) else CONSTANT, SHARE)
        settings = {LR: _lr_setting(line, planned, group.get("name"))}
        if planned.weight_decay_schedule:
            key = f"{rule}.weight_decay_schedule"
            decay = parse(Schedule, json.loads(planned.weight_decay_schedule), key)
            line = self._timeline(key, decay, SHARE, own)
        elif decay:
            line = self._timeline("weight_decay_schedule", decay, SHARE)
        if decay:
            settings[WEIGHT_DECAY] = Setting(line, planned.weight_decay)
        if curve := self._schedules.average_decay:
            line = self._timeline("weight_average.decay", _as_schedule(curve), AVERAGES_DECAY)
            settings[Slot(AVERAGE_DECAY)] = Setting(line, power=self._schedules.batch_ratio)
        for key, slot, curve, of_rule in self._option_curves(group, planned, rule):
            limits = _limits(slot, group)
            line = self._timeline(key, _as_schedule(curve), limits, own if of_rule else None)
            traits = traits_of(self._part_of(group))
            never_zero = slot.key == "momentum" and traits.needs_momentum_from_start
            settings[slot] = Setting(line, zero=1e-30 if never_zero else 0.0)
        return Track(settings, trains)

    def refuse_unknown_options(self) -> None:
        """Refuse a curve of the whole run for an option that none of its optimizers has."""
        groups = self._optimizer.param_groups
        names = [name for name in self._schedules.options or () if name != PRESETS_MOMENTUM]
        for name in names:
            if not any(self._slot(name, group) for group in groups):
                raise self._lacks(f"option_schedules.{name}", name, groups)
        for group in groups if {"momentum", "beta1"} <= set(names) else ():
            if (slot := self._slot("momentum", group)) and slot == self._slot("beta1", group):
                raise ConfigError(
                    "option_schedules has momentum and beta1, which are one option in "
                    f"{type(self._part_of(group)).__name__}. Remove one."
                )

    def _option_curves(
        self, group: Group, planned: Planned, rule: str
    ) -> Iterator[tuple[str, Slot, Curve, bool]]:
        """A group's option curves, each with whether a rule gave it. Later ones win."""
        for name, curve in (self._schedules.options or {}).items():
            is_presets = name == PRESETS_MOMENTUM
            slot = self._slot("momentum" if is_presets else name, group)
            # The preset moves momentum, and does not turn it on.
            if slot and not (is_presets and not planned.options.get(slot.key, slot.read(group))):
                yield (
                    f"{'schedule' if is_presets else 'option_schedules'}.{name}",
                    slot,
                    curve,
                    False,
                )
        key = f"{rule}.option_schedules"
        curves = json.loads(planned.option_schedules or "{}")
        for name, curve in parse(dict[str, Curve], curves, key).items():
            if not (slot := self._slot(name, group)):
                raise self._lacks(f"{key}.{name}", name, [group])
            yield f"{key}.{name}", slot, curve, True

    def _slot(self, name: str, group: Group) -> Slot | None:
        slots = self._slots(group)
        return slots.get(name) or (slots.get("beta1") if name == "momentum" else None)

    def _slots(self, group: Group) -> dict[str, Slot]:
        """The numbers that the group's class reads from it at each step."""
        part = self._part_of(group)
        fixed = {"lr", "weight_decay", "step", "max_grad_norm", *traits_of(part).whole_options}
        options = part.defaults or group  # a class may leave every option to its groups
        slots = [Slot(key) for key in options if key in group and key not in fixed]
        slots += [Slot("betas", index) for index in range(len(group.get("betas") or ()))]
        return {slot.name: slot for slot in slots if is_number(slot.read(group))}

    def _part_of(self, group: Group) -> Optimizer:
        parts = innermost(self._optimizer)
        return next((p for p in parts if any(g is group for g in p.param_groups)), parts[0])

    def _lacks(self, key: str, name: str, groups: list[Group]) -> ConfigError:
        classes = some(dict.fromkeys(type(self._part_of(group)).__name__ for group in groups))
        known = {name for group in groups for name in self._slots(group)}
        fix = suggest(name, known) if known else "Remove the curve."
        return ConfigError(f"{key}: {classes} has no number {name!r} that a curve can move. {fix}")

    def _timeline(
        self, key: str, schedule: Schedule, limits: Limits, own: tuple[int, Span] | None = None
    ) -> Timeline:
        start, span = own or (0, self._run)
        identity = repr((key.rpartition(".")[2], schedule, limits, start, span))
        if identity not in self._timelines:
            check_fits(schedule, span, key)
            schedule = with_functions(schedule, key, limits, self._schedules.functions or {})
            self._timelines[identity] = Timeline(key, schedule, start, span)
        return self._timelines[identity]

    def _trains(self, group: Group, planned: Planned) -> tuple[int, float] | None:
        name, until, since = group.get("name"), planned.freeze_until, planned.freeze_from
        if until is None and since is None:
            return None
        start, end = (
            math.ceil(self._run.measure(until or 0, f"group.{name}.freeze_until")),
            math.inf,
        )
        if since is not None:
            end = math.ceil(self._run.measure(since, f"group.{name}.freeze_from"))
        if until is not None and start >= end:
            raise ConfigError(
                f"Group {name!r} has freeze_until={until} and freeze_from={since}, so it is frozen "
                f"again by step {start}, and never trains. Use freeze: true, or move one of them."
            )
        return start, end


def _lr_setting(line: Timeline, planned: Planned, name: str | None) -> Setting:
    multiplier = planned.lr_mult
    if multiplier is None and any(part.mult_above_min for part in with_stages(line.schedule)):
        fix = (
            f"the parameters of group {name!r} have different lr multipliers. Give build_optimizer "
            "this schedule too, so that it keeps them apart."
        )
        raise mistake(f"{line.key}.mult_above_min", True, fix)
    if planned.lr is None and line.schedule != CONSTANT:
        fix = "with lr=null the optimizer sets its own. Set an lr, or use schedule=constant."
        raise mistake(f"{line.key}.kind", line.schedule.kind, fix)
    peak = None if planned.lr is None else float(planned.lr)
    return Setting(line, peak, 1.0 if multiplier is None else multiplier)


def _as_schedule(curve: Curve) -> Schedule:
    return Schedule("curve", **vars(curve))


def _limits(slot: Slot, group: Group) -> Limits:
    if slot.key == "alpha" and "centered" in group:  # RMSprop's; in other classes it is a factor
        return {"min": 0, "max": 1}
    return limits_of(slot.name) or ({"min": 0} if slot.read(group) >= 0 else {})
