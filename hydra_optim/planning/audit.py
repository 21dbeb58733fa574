"""Finds rules and roles that are valid and still do not do what they say."""

import difflib
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping

from hydra_optim.config.errors import some
from hydra_optim.config.schema import OptimConfig, Rule, Selector
from hydra_optim.planning.rules import Outcome, assignments
from hydra_optim.selection.roles.builtin import BUILT_IN


def audit_rules(rules: Mapping[str, Rule], outcomes: Iterable[Outcome]) -> list[str]:
    """A warning for each such rule."""
    reached = defaultdict(list)
    for outcome in outcomes:
        for name in outcome.rules:
            reached[name].append(outcome)
    warnings = [
        _warning_about(name, rules, reached[name])
        for name, rule in rules.items()
        if reached[name] and not (rule.optional or rule.forbid)
    ]
    return [warning for warning in warnings if warning]


def audit_roles(config: OptimConfig) -> list[str]:
    """A warning for each unused role that looks meant to replace a built-in one."""
    rules = config.group.values()
    selectors = [
        *config.roles.values(),
        *(s for rule in rules for s in (rule.select, rule.exclude)),
    ]
    known = {*BUILT_IN, *(role for selector in selectors for role in roles_in(selector))}
    return [
        f"roles.{role} is used by no rule. Did you mean roles.{near}?"
        for role in config.roles
        if role not in known
        for near in difflib.get_close_matches(role, BUILT_IN, n=1, cutoff=0.75)
    ]


def audit_options(config: OptimConfig) -> list[str]:
    """A warning for each fixed option of a rule that a curve would overwrite."""
    return [
        f"group.{name}.options.{option} has no effect, because option_schedules.{option} sets it. "
        f"Write it as group.{name}.option_schedules.{option}: {{points: [[0, {value}]]}}."
        for name, rule in config.group.items()
        for option, value in (rule.options or {}).items()
        if option in config.option_schedules and option not in (rule.option_schedules or ())
    ]


def roles_in(selector: Selector | None) -> Iterator[str]:
    if selector is not None:
        yield from selector.role or ()
        for inner in (selector.exclude, *(selector.any or ())):
            yield from roles_in(inner)


def _warning_about(name: str, rules: Mapping[str, Rule], outcomes: list[Outcome]) -> str | None:
    rule = rules[name]
    trained = [outcome for outcome in outcomes if not outcome.frozen]
    if rule.freeze:
        if len(trained) < len(outcomes):
            return None
        return _overridden(name, (outcome.winners["freeze"] for outcome in trained))
    if not trained:
        if freezers := [o.winners["freeze"] for o in outcomes if "freeze" in o.winners]:
            return _overridden(name, freezers)
        return (
            f"group.{name} matches only parameters that the model has already frozen, so it has no "
            f"effect. To train them, set group.{name}.freeze=false."
        )
    assigned = assignments(rule)
    lasting = (rule.lr_mult, rule.weight_decay_mult, rule.lr_mult_from_model, rule.layer_decay)
    if all(effect is None for effect in (*lasting, rule.optimizer, rule.grad_clip)):
        winners = [
            outcome.winners.get(setting) or outcome.winners["freeze"]
            for outcome in trained
            for setting in assigned
        ]
        if winners and name not in winners:
            return _overridden(name, winners)
    scalers = [
        [f.rule for f in outcome.lr.factors if f.reason == "lr_mult" and f.value != 1]
        for outcome in trained
        if outcome.lr and outcome.winners.get("lr") == name
    ]
    if rule.lr and scalers and all(scalers):
        return (
            f"group.{name}.lr={rule.lr:g} is not the final lr of any parameter, because "
            f"group.{scalers[0][0]}.lr_mult scales them all. To avoid that, exclude them from "
            f"group.{scalers[0][0]}."
        )
    return None


def _overridden(name: str, by: Iterable[str]) -> str:
    others = some(f"group.{other}" for other in dict.fromkeys(by))
    return f"group.{name} has no effect: it is wholly overridden by {others}."
