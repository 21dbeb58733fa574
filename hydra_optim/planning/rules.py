"""What a stack of rules does to one parameter: value = base × all multipliers."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from hydra_optim.config.errors import ConfigError
from hydra_optim.config.schema import TIMED_KEYS, Curve, Duration, GradClip, Rule, Schedule
from hydra_optim.planning.planned import Split
from hydra_optim.planning.targets import Target

MAIN = "default"
"""The name of the optimizer that the `optimizer` key describes."""


class Factor(NamedTuple):
    value: float
    rule: str
    """The rule's name, which is empty for a factor of `lr_transfer`."""
    reason: str

    @property
    def source(self) -> str:
        return f"group.{self.rule}" if self.rule else "lr_transfer"


class Hit(NamedTuple):
    """A rule that matched a parameter, with what it found out about it."""

    rule: str
    layers_above: int | None = None
    model_factors: tuple[tuple[str, float], ...] = ()
    passed_on: bool = False
    """Whether the rule's Muon leaves the parameter to the main optimizer."""


@dataclass(frozen=True)
class Product:
    """A learning rate or a weight decay, with its arithmetic."""

    base: float | None
    source: str
    factors: tuple[Factor, ...]

    @property
    def multiplier(self) -> float:
        # Sorted, so that not even the last bit depends on the order of the rules.
        return math.prod(sorted(factor.value for factor in self.factors), start=1.0)

    @property
    def value(self) -> float | None:
        return None if self.base is None else self.base * self.multiplier


@dataclass(frozen=True, eq=False)
class Outcome:
    """The settings that some hits lead to. All parameters with the same hits share one."""

    hits: tuple[Hit, ...]
    winners: dict[str, str]
    """For each setting of which the last rule wins, that rule."""
    frozen: bool
    optimizer: str = MAIN
    lr: Product | None = None
    weight_decay: Product | None = None
    options: dict[str, Any] = field(default_factory=dict)
    schedule: Schedule | None = None
    freeze_until: Duration | None = None
    freeze_from: Duration | None = None
    weight_decay_schedule: Schedule | None = None
    option_schedules: dict[str, Curve] | None = None
    grad_clips: dict[str, GradClip] | None = None
    """Each rule's `grad_clip`, in the config's order."""
    split: Split | None = None
    not_on_muon: str | None = None
    """If the rules give it to a Muon that would not orthogonalise it: what steps it, and why."""
    fan_in_axis: list[int] | None = None
    fan_in_ratio: float = 1.0
    """The ratio of its fan-in to the base model's, if `lr_transfer` has changed the lr for that."""

    @property
    def rules(self) -> list[str]:
        return [hit.rule for hit in self.hits]


def assignments(rule: Rule) -> dict[str, Any]:
    """The settings that `rule` assigns, as opposed to those that it multiplies."""
    names = (
        "lr",
        "weight_decay",
        "freeze",
        *TIMED_KEYS,
        "weight_decay_schedule",
        "independent_decay",
        "split",
        "fan_in_axis",
    )
    values = {name: getattr(rule, name) for name in names}
    for section in ("options", "option_schedules"):
        entries = getattr(rule, section) or {}
        values |= {f"{section}.{name}": value for name, value in entries.items()}
    return {name: value for name, value in values.items() if value is not None}


def stack(
    name: str,
    hits: tuple[Hit, ...],
    came_frozen: bool,
    rules: Mapping[str, Rule],
    targets: Mapping[str, Target],
) -> Outcome:
    """Apply `hits` in order. `name` is a parameter that they hit, for messages."""
    values: dict[str, Any] = {}
    winners: dict[str, str] = {}
    for hit in hits:
        if rules[hit.rule].freeze is False:
            for timed in ("freeze_until", "freeze_from"):
                values.pop(timed, None)
                winners.pop(timed, None)
        assigned = assignments(rules[hit.rule])
        values = {key: value for key, value in values.items() if key not in assigned} | assigned
        winners |= dict.fromkeys(assigned, hit.rule)
    if values.get("freeze", came_frozen):
        return Outcome(hits, winners, frozen=True)

    optimizer = _optimizer_name(name, hits, rules)
    target = targets[optimizer]

    def product(setting: str, fallback: float | None, factors: list[Factor]) -> Product:
        if setting in winners:
            return Product(values[setting], f"group.{winners[setting]}.{setting}", tuple(factors))
        stated = setting in target.arguments
        source = f"{target.key}.{setting}" if stated else f"the default of {target.name}"
        base = target.setting(setting)
        return Product(fallback if base is None else float(base), source, tuple(factors))

    lr = product("lr", None, [f for hit in hits for f in _lr_factors(hit, rules[hit.rule])])
    decay_factors = [
        Factor(factor, hit.rule, "weight_decay_mult")
        for hit in hits
        if (factor := rules[hit.rule].weight_decay_mult) is not None
    ]
    weight_decay = product("weight_decay", 0.0, decay_factors)
    options = {
        key: target.option(key, value, f"group.{winners[f'options.{key}']}.options.{key}")
        for key, value in _section(values, "options").items()
    }
    if values.get("independent_decay") and weight_decay.value:
        per_lr = _independent_of_lr(
            winners["independent_decay"], lr, weight_decay.value, target, options
        )
        weight_decay = product("weight_decay", 0.0, [*decay_factors, per_lr])
    _check_usable(name, lr, weight_decay, target)
    clips = {hit.rule: clip for hit in hits if (clip := rules[hit.rule].grad_clip)}
    return Outcome(
        hits,
        winners,
        frozen=False,
        optimizer=optimizer,
        lr=lr,
        weight_decay=weight_decay,
        # An option that repeats the optimizer's own value must not split a group.
        options={key: value for key, value in options.items() if value != target.setting(key)},
        schedule=values.get("schedule"),
        freeze_until=values.get("freeze_until") or None,
        freeze_from=values.get("freeze_from"),
        weight_decay_schedule=values.get("weight_decay_schedule"),
        option_schedules=_section(values, "option_schedules") or None,
        grad_clips=clips or None,
        fan_in_axis=values.get("fan_in_axis"),
    )


def _section(values: Mapping[str, Any], name: str) -> dict[str, Any]:
    keys = (key for key in values if key.startswith(f"{name}."))
    return {key.removeprefix(f"{name}."): values[key] for key in keys}


def _independent_of_lr(
    rule: str, lr: Product, share: float, target: Target, options: Mapping[str, Any]
) -> Factor:
    """The factor 1 / lr, since a decoupled class takes lr × decay of a weight in each step."""
    key = f"group.{rule}.independent_decay=true"
    if lr.value is None or not target.decouples_decay_with(options):
        raise ConfigError(
            f"{key}: the decay of {target.name} is not decoupled, so a step does not take "
            "lr × decay of each weight. Remove the key, or use a class such as AdamW."
        )
    if share >= 1:
        raise ConfigError(
            f"With {key}, weight_decay={share:g} is the share that a weight loses in one step, so "
            "it must be below 1. Give lr × decay instead, such as 1e-4."
        )
    return Factor(1 / lr.value if lr.value else 0.0, rule, "independent_decay, 1 / lr")


def _optimizer_name(name: str, hits: tuple[Hit, ...], rules: Mapping[str, Rule]) -> str:
    claims = [hit.rule for hit in hits if rules[hit.rule].optimizer is not None]
    if len(claims) > 1:
        raise ConfigError(
            f"group.{claims[0]}.optimizer and group.{claims[1]}.optimizer both claim {name}. "
            "A parameter has one optimizer: add an `exclude` to one of the rules."
        )
    return claims[0] if claims else MAIN


def _lr_factors(hit: Hit, rule: Rule) -> list[Factor]:
    factors = [
        Factor(value, hit.rule, f"{rule.lr_mult_from_model}[{substring!r}]")
        for substring, value in hit.model_factors
    ]
    if rule.lr_mult is not None:
        factors.append(Factor(rule.lr_mult, hit.rule, "lr_mult"))
    if rule.layer_decay is not None and hit.layers_above is not None:
        reason = f"layer_decay {rule.layer_decay:g} ** {hit.layers_above} layers above"
        try:
            value = rule.layer_decay**hit.layers_above
        except OverflowError:
            value = math.inf
        factors.append(Factor(value, hit.rule, reason))
    return factors


def _check_usable(name: str, lr: Product, weight_decay: Product, target: Target) -> None:
    for setting, product in (("lr", lr), ("weight_decay", weight_decay)):
        if not math.isfinite(product.value or 0):
            rules = ", ".join(f"group.{factor.rule}" for factor in product.factors)
            raise ConfigError(f"{rules}: the {setting} of {name} overflows. Use smaller factors.")
    if target.setting("lr") is None and (lr.base is not None or lr.multiplier != 1):
        culprit = lr.source if lr.base is not None else f"group.{lr.factors[0].rule}"
        raise ConfigError(
            f"{culprit} changes the lr of {name}, but with {target.key}.lr=null {target.name} "
            f"chooses its own. Set {target.key}.lr."
        )
    if weight_decay.value and not (target.takes("weight_decay") or target.takes_any_argument):
        raise ConfigError(
            f"{weight_decay.source}={weight_decay.base}: {target.name} has no weight decay. "
            "Remove the key, or choose another optimizer."
        )
