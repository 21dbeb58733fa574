"""Matches rules against a model, and makes the plan."""

import weakref
from collections.abc import Collection, Mapping

from hydra_optim.config.errors import ConfigError, some, warn
from hydra_optim.config.parsing import mistake
from hydra_optim.config.schema import OptimConfig, Rule, Selector
from hydra_optim.config.validation import read_config
from hydra_optim.planning.audit import audit_options, audit_roles, audit_rules, roles_in
from hydra_optim.planning.groups import ParameterPlan, group_parameters
from hydra_optim.planning.memory import Storage
from hydra_optim.planning.muon import Router
from hydra_optim.planning.plan import Plan
from hydra_optim.planning.rules import MAIN, Hit, Outcome, stack
from hydra_optim.planning.table import Findings
from hydra_optim.planning.targets import read_target
from hydra_optim.planning.transfer import transferred
from hydra_optim.selection.examples import Example, Recording, record
from hydra_optim.selection.model.inventory import Inventory
from hydra_optim.selection.model.models import Model
from hydra_optim.selection.selectors import Matcher


def resolve(model: Model, cfg: object, *, example: Example | None = None) -> Plan:
    """The plan for `model`. Changes nothing, and works on the meta device.

    Args:
        model: A module, or a mapping of modules and parameters, whose keys start their names.
        cfg: An app's whole config, as a `DictConfig`, a dict or an `OptimConfig`.
        example: A function without arguments that runs the model once, as training does. Roles and
            depth then come from that run, and not from the source. All that it changes is undone.

    Raises:
        ConfigError: For a mistake in `cfg`, such as a rule that matches nothing, or for an
            example that raises or does not run this model.

    >>> import torch, hydra_optim
    >>> plan = resolve(torch.nn.Linear(2, 2), hydra_optim.compose("optimizer=adamw"))
    >>> plan["weight"].weight_decay, plan["bias"].weight_decay
    (0.05, 0.0)
    """
    return plan_for(model, read_config(cfg), record(model, example))


def plan_for(model: Model, config: OptimConfig, recording: Recording | None = None) -> Plan:
    targets = {MAIN: read_target(config.optimizer, "optimizer")} | {
        name: read_target(rule.optimizer, f"group.{name}.optimizer")
        for name, rule in config.group.items()
        if rule.optimizer is not None
    }
    inventory = Inventory(model)
    hits, warnings, findings = _match_rules(inventory, config, recording)

    outcomes: dict[tuple[tuple[Hit, ...], bool], Outcome] = {}
    parameters, router = [], Router(config.group, targets)
    for info, own_hits in zip(inventory.parameters, hits, strict=True):
        case = (own_hits, not info.tensor.requires_grad)
        if (outcome := outcomes.get(case)) is None:
            outcome = outcomes[case] = stack(info.name, *case, config.group, targets)
        if not (info.tensor.is_floating_point() or info.tensor.is_complex()):
            outcome = Outcome(outcome.hits, {}, frozen=True)  # integers cannot be unfrozen
        outcome = router.route(info, outcome)
        parameters.append(ParameterPlan(info.name, tuple(info.names[1:]), info.shape, outcome))

    _refuse_forbidden(parameters, config)
    parameters = transferred(parameters, inventory, config.lr_transfer, targets)
    groups = group_parameters(parameters, config)
    if not groups:
        _refuse_nothing_to_train(parameters, config)
    warnings += router.check() + audit_roles(config) + audit_options(config)
    for warning in warnings + audit_rules(config.group, outcomes.values()):
        warn(warning)
    used = {group.optimizer for group in groups}
    return Plan(
        parameters,
        groups,
        {name: target for name, target in targets.items() if name in used},
        config,
        weakref.WeakValueDictionary({info.name: info.tensor for info in inventory.parameters}),
        findings,
        Storage.of(inventory),
    )


def _match_rules(
    inventory: Inventory, config: OptimConfig, recording: Recording | None
) -> tuple[list[tuple[Hit, ...]], list[str], Findings]:
    """Each parameter's hits, in rule order; the warnings that matching gave; and what it found."""
    matcher = Matcher(inventory, config.roles, recording)
    hits: list[tuple[Hit, ...]] = [()] * len(inventory.parameters)
    findings = Findings(inventory.names, recording=recording)
    warnings: list[str] = []

    def matching(selector: Selector, key: str, required: bool) -> frozenset[int]:
        match = matcher.match(selector, key)
        for role in roles_in(selector):
            findings.roles[role] = matcher.slots_of_role(role)
        if required:
            if not match.indices:
                raise ConfigError(
                    f"{key}={describe(selector)} matches nothing. {matcher.why_empty(selector)}"
                )
            warnings.extend(match.warnings)
            warnings.extend(f"{key}: {pattern} matches nothing." for pattern in match.dead)
            warnings.extend(
                f"{key} also reaches {some(missed)}, which is tied to a parameter that it names. "
                "If you mean that, confirm it by writing the selector as "
                f"{describe(Selector(any=[selector, Selector(name=list(missed))]))}."
                for missed in match.partial_ties.values()
            )
        return match.indices

    for name, rule in config.group.items():
        key, required = f"group.{name}", not (rule.optional or rule.forbid)
        selected = matching(rule.select, f"{key}.select", required)
        if rule.exclude is not None:
            selected -= matching(rule.exclude, f"{key}.exclude", required)
            if required and not selected:
                raise ConfigError(
                    f"{key}.exclude={describe(rule.exclude)} removes all that {key}.select "
                    "matches. Narrow it, or mark the rule optional."
                )
        depths: Mapping[int, int] = {}
        if rule.layer_decay is not None and selected:
            layers = matcher.layers_above(selected, key, rule.stacks)
            depths, findings.depths[name] = layers.above, layers.by_slot
            warnings += [layers.warning] if layers.warning and required else []
        _append(hits, _hits(name, rule, selected, depths, matcher))
    return hits, list(dict.fromkeys(warnings)), findings


def _append(hits: list[tuple[Hit, ...]], new: Mapping[int, Hit]) -> None:
    """Add each parameter's new hit. Equal hits share one tuple, to spare the garbage collector."""
    longer: dict[tuple[tuple[Hit, ...], Hit], tuple[Hit, ...]] = {}
    for index, hit in new.items():
        case = hits[index], hit
        hits[index] = longer.get(case) or longer.setdefault(case, (*hits[index], hit))


def _hits(
    name: str, rule: Rule, selected: Collection[int], depths: Mapping[int, int], matcher: Matcher
) -> dict[int, Hit]:
    hits = dict.fromkeys(selected, Hit(name))
    at_depth = {depth: Hit(name, depth) for depth in set(depths.values())}
    hits |= {index: at_depth[depth] for index, depth in depths.items()}
    if rule.lr_mult_from_model is not None:
        key = f"group.{name}.lr_mult_from_model"
        factors = matcher.factors_from_model(rule.lr_mult_from_model, key)
        if not rule.optional and not any(indices & hits.keys() for *_, indices in factors):
            fix = (
                "the model gives no factor for these parameters. Check the name, or set optional: "
                "true in the rule."
            )
            raise mistake(key, rule.lr_mult_from_model, fix)
        for substring, factor, indices in factors:
            for index in indices & hits.keys():
                found = (*hits[index].model_factors, (substring, factor))
                hits[index] = hits[index]._replace(model_factors=found)
    return hits


def describe(value: object) -> str:
    """A selector as one would write it in YAML."""
    if isinstance(value, Selector):
        keys = [f"{key}: {describe(item)}" for key, item in vars(value).items() if item is not None]
        return "{" + ", ".join(keys) + "}" if keys else "all"
    if isinstance(value, list):
        return describe(value[0]) if len(value) == 1 else f"[{some(map(describe, value), 5)}]"
    return repr(value)


def _refuse_forbidden(parameters: list[ParameterPlan], config: OptimConfig) -> None:
    for name in (name for name, rule in config.group.items() if rule.forbid):
        if found := [p.name for p in parameters if not p.frozen and name in p.rules]:
            raise ConfigError(
                f"group.{name}.forbid=true, but it matches the trainable {some(found)}. "
                "Freeze them, or change the rule."
            )


def _refuse_nothing_to_train(parameters: list[ParameterPlan], config: OptimConfig) -> None:
    if not parameters:
        raise ConfigError("Nothing to train: the model has no parameters.")
    if freezers := [f"group.{name}.freeze" for name, rule in config.group.items() if rule.freeze]:
        raise ConfigError(
            f"Nothing left to train after {some(freezers)}=true. Add an `exclude` to the rule."
        )
    raise ConfigError(
        "Nothing to train: the model has already frozen every parameter. To train some, add a rule "
        "with freeze: false."
    )
