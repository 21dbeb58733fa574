"""Merges parameters with equal settings into named groups."""

import dataclasses
import json
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from hydra_optim.config.schema import Curve, Duration, GradClip, OptimConfig, Schedule, stated
from hydra_optim.planning.planned import TEXT_KEYS, Split
from hydra_optim.planning.rules import MAIN, Hit, Outcome

_MOST_ALTERNATIVES = 4


@dataclass(frozen=True)
class ParameterPlan:
    """What happens to one parameter. A frozen one has no optimizer, lr or weight decay."""

    name: str
    aliases: tuple[str, ...]
    """The other names of a tied tensor."""
    shape: tuple[int, ...]
    _outcome: Outcome = dataclasses.field(repr=False)

    @property
    def frozen(self) -> bool:
        return self._outcome.frozen

    @property
    def optimizer(self) -> str | None:
        return None if self.frozen else self._outcome.optimizer

    @property
    def lr(self) -> float | None:
        return None if self._outcome.lr is None else self._outcome.lr.value

    @property
    def weight_decay(self) -> float | None:
        return None if self._outcome.weight_decay is None else self._outcome.weight_decay.value

    @property
    def options(self) -> dict[str, Any]:
        return dict(self._outcome.options)

    @property
    def rules(self) -> list[str]:
        return self._outcome.rules


@dataclass(frozen=True)
class GroupPlan:
    """Parameters whose settings and schedules are equal."""

    name: str
    optimizer: str
    lr: float | None
    weight_decay: float
    options: dict[str, Any]
    lr_mult: float | None
    """The product of the lr's multipliers; None if members reach one lr by different ones."""
    schedule: Schedule | None
    freeze_until: Duration | None
    freeze_from: Duration | None
    rules: list[str]
    param_names: list[str]
    weight_decay_schedule: Schedule | None = None
    option_schedules: dict[str, Curve] | None = None
    grad_clips: dict[str, GradClip] | None = None
    """The clipping of each rule that has one, in the config's order."""
    split: Split | None = None

    def as_param_group(self) -> dict[str, Any]:
        """The group as an optimizer takes it, but for the tensors."""
        settings = {key: getattr(self, key) for key in TEXT_KEYS}
        return {
            "name": self.name,
            "param_names": list(self.param_names),
            "lr": self.lr,
            "weight_decay": self.weight_decay,
            **self.options,
            # All that a scheduler needs travels with the group, through any trainer's wrappers.
            "planned": {
                "optimizer": self.optimizer,
                "lr": self.lr,
                "weight_decay": self.weight_decay,
                "lr_mult": self.lr_mult,
                "schedule": stated(self.schedule),
                "freeze_until": self.freeze_until,
                "freeze_from": self.freeze_from,
                **{key: json.dumps(stated(value)) for key, value in settings.items() if value},
            },
        }


def group_parameters(parameters: Iterable[ParameterPlan], config: OptimConfig) -> list[GroupPlan]:
    """The groups: the main optimizer's first, then each rule's; within one, in model order."""
    keys: dict[Outcome, str] = {}
    members: dict[str, list[ParameterPlan]] = {}
    for parameter in parameters:
        if not (outcome := parameter._outcome).frozen:
            if outcome not in keys:
                keys[outcome] = _merge_key(parameter, config)
            members.setdefault(keys[outcome], []).append(parameter)
    rank = {name: index for index, name in enumerate([MAIN, *config.group])}
    groups = []
    taken: Counter[str] = Counter()
    for group in sorted(members.values(), key=lambda group: rank[group[0]._outcome.optimizer]):
        outcomes = list(dict.fromkeys(parameter._outcome for parameter in group))
        first = outcomes[0]
        name = label = _with_fan_in(_label(outcomes, rank), outcomes)
        while taken[name]:
            taken[label] += 1
            name = f"{label}#{taken[label]}"
        taken[name] = 1
        multipliers = {_digits(outcome.lr.multiplier) for outcome in outcomes if outcome.lr}
        rules = {rule for outcome in outcomes for rule in outcome.rules}
        groups.append(
            GroupPlan(
                name=name,
                optimizer=first.optimizer,
                lr=group[0].lr,
                weight_decay=group[0].weight_decay or 0.0,
                options=group[0].options,
                lr_mult=first.lr.multiplier if first.lr and len(multipliers) == 1 else None,
                schedule=first.schedule,
                freeze_until=first.freeze_until,
                freeze_from=first.freeze_from,
                rules=sorted(rules, key=rank.__getitem__),
                param_names=[parameter.name for parameter in group],
                **{key: getattr(first, key) for key in TEXT_KEYS},
            )
        )
    return groups


def _digits(value: float | None) -> str:
    """Equal for values that differ by rounding alone, as 3e-4 and 1e-4 × 3 do."""
    return "" if value is None else f"{value:.12e}"


def _merge_key(parameter: ParameterPlan, config: OptimConfig) -> str:
    outcome = parameter._outcome
    assert outcome.lr is not None
    splits = _reads_multiplier(outcome.schedule or config.schedule)
    return repr(
        (
            outcome.optimizer,
            _digits(parameter.lr),
            _digits(parameter.weight_decay),
            _digits(outcome.lr.multiplier if splits else None),
            sorted(outcome.options.items()),
            outcome.schedule,
            outcome.freeze_until,
            outcome.freeze_from,
            [getattr(outcome, key) for key in TEXT_KEYS],
        )
    )


def _reads_multiplier(schedule: object) -> bool:
    if not isinstance(schedule, Schedule):
        return False
    stages = schedule.stages or ()
    return schedule.mult_above_min or any(_reads_multiplier(stage.schedule) for stage in stages)


def _label(outcomes: Sequence[Outcome], rank: Mapping[str, int]) -> str:
    """The rules that all members share or, with none, the alternatives: `vision|text`."""
    shared = tuple(hit for hit in outcomes[0].hits if all(hit in o.hits for o in outcomes))
    if shared or not all(outcome.hits for outcome in outcomes):
        return "+".join(map(_hit_label, shared)) or MAIN
    plainest: list[list[str]] = []
    for outcome in sorted(outcomes, key=lambda o: (len(o.hits), rank[o.rules[0]])):
        labels = list(map(_hit_label, outcome.hits))
        if not any(set(known) <= set(labels) for known in plainest):
            plainest.append(labels)
    names = ["+".join(labels) for labels in plainest]
    if len(names) > _MOST_ALTERNATIVES:
        names[_MOST_ALTERNATIVES - 1 :] = ["others"]
    return "|".join(names)


def _with_fan_in(label: str, outcomes: Sequence[Outcome]) -> str:
    """`muon+fan_in_x8` has eight times the fan-in of the base model."""
    ratio, *others = {outcome.fan_in_ratio for outcome in outcomes}
    if others or ratio == 1:
        return label
    return f"fan_in_x{ratio:.3g}" if label == MAIN else f"{label}+fan_in_x{ratio:.3g}"


def _hit_label(hit: Hit) -> str:
    rule = f"{hit.rule}_rest" if hit.passed_on else hit.rule
    return rule if hit.layers_above is None else f"{rule}^{hit.layers_above}"
