"""Holds each rule to the parameters that it had in an earlier run."""

import copy
import dataclasses
import glob
import math
import re
import warnings
from collections import defaultdict
from collections.abc import Collection, Mapping
from typing import Any, TypeVar, cast

from omegaconf import DictConfig, open_dict, read_write

from hydra_optim.config.errors import ConfigError, OptimWarning, some
from hydra_optim.config.parsing import plain
from hydra_optim.config.schema import OptimConfig, Rule, stated
from hydra_optim.config.validation import read_config
from hydra_optim.planning.planned import Planned
from hydra_optim.planning.rules import MAIN, Hit, stack
from hydra_optim.planning.targets import read_target

Config = TypeVar("Config")
Pins = dict[str, dict[str, Any] | None]
"""Each rule's new selector, or None if it had no parameters."""

_SEGMENT = re.compile(r"(.+?)(?:\^(\d+))?")


def pin_rules(cfg: Config, saved: Mapping[str, Any]) -> Config:
    """A copy of `cfg` in which each rule selects the parameters that it had when `saved` was made.

    Use it to resume a checkpoint after a new version has changed what a role selects. A plan.json
    lists each rule's parameters exactly. An optimizer's state shows only what trained and how, so a
    rule that freezes then takes everything that the optimizer did not hold.

    Args:
        cfg: The config of that run, as a `DictConfig`, a dict or an `OptimConfig`.
        saved: An optimizer's `state_dict()`, or the content of a plan.json.

    Raises:
        ConfigError: For a mistake in `cfg`, or if `saved` is neither.

    >>> import torch, hydra_optim
    >>> cfg = hydra_optim.compose()
    >>> saved = hydra_optim.build_optimizer(torch.nn.Linear(2, 2), cfg).state_dict()
    >>> pin_rules(cfg, saved).group.no_decay.select
    {'name': ['bias']}
    """
    with warnings.catch_warnings(action="ignore", category=OptimWarning):  # the build gives them
        config = read_config(cfg)
    keys = saved.keys() if isinstance(saved, Mapping) else ()
    if "parameters" in keys and "groups" in keys:
        return with_pins(cfg, pins_from_plan(config.group, saved))
    if "param_groups" in keys and all(map(Planned.of, saved["param_groups"][:1])):
        return with_pins(cfg, _pins_from_state(config, saved["param_groups"]))
    raise ConfigError(
        "saved: expected the state_dict() of an optimizer that build_optimizer gave, or the "
        f"content of a plan.json, but got {some(map(str, keys)) or type(saved).__name__}."
    )


def members_in(plan: Mapping[str, Any]) -> dict[str, list[str]]:
    """Each rule's parameters, in a plan as `to_dict` gives it."""
    members = defaultdict(list)
    for name, entry in plan["parameters"].items():
        for rule in entry["rules"]:
            members[rule].append(name)
    return dict(members)


def pins_from_plan(rules: Mapping[str, Rule], plan: Mapping[str, Any]) -> Pins:
    """Each rule's pin. A required rule that the plan lacks must be new, and is not pinned."""
    members = members_in(plan)
    known = (name for name, rule in rules.items() if name in members or rule.optional)
    return {name: _by_name(members.get(name, ())) for name in known if not rules[name].forbid}


def with_pins(cfg: Config, pins: Pins) -> Config:
    """`cfg` with these pins. Pinned rules are optional, as they may name tied or lost tensors."""
    if isinstance(cfg, DictConfig):
        pinned = copy.deepcopy(cfg)
        with read_write(pinned), open_dict(pinned):
            for name, select in pins.items():
                if select is None:
                    pinned.group[name] = None
                else:
                    rule = pinned.group[name]
                    rule.select, rule.exclude, rule.optional = select, None, True
        return cast(Config, pinned)
    whole = cast(Any, cfg if isinstance(cfg, Mapping) else vars(cfg))
    rules = dict(whole.get("group") or {})
    for name, select in pins.items():
        changes = {"select": select, "exclude": None, "optional": True}
        rules[name] = select and plain(rules[name], f"group.{name}") | changes
    rules = {name: rule for name, rule in rules.items() if rule is not None}
    if isinstance(cfg, Mapping):
        return cast(Config, {**cfg, "group": rules})
    return cast(Config, dataclasses.replace(cast(Any, cfg), group=rules))


def _pins_from_state(config: OptimConfig, groups: list[dict[str, Any]]) -> Pins:
    """Each rule's pin, read from the groups' names, which list the rules that all members share.

    Where those do not explain its settings, other rules have reached some members each. These
    rules keep their own selectors inside such a group.
    """
    members: dict[str, list[str]] = defaultdict(list)
    unexplained: list[str] = []
    for group in groups:
        planned = Planned.of(group) or Planned()
        hits = _hits_in(group["name"], config.group)
        for name in {planned.optimizer, *(hit.rule for hit in hits)}:
            members[name] += group["param_names"]
        if not _explains(hits, planned, config):
            unexplained += group["param_names"]
    trained = _by_name([name for group in groups for name in group["param_names"]])
    pins: Pins = {}
    for name, rule in config.group.items():
        options = [_by_name(members[name])]
        if rule.freeze:
            options.append({"min_ndim": 0, "exclude": trained})
        elif unexplained and rule.optimizer is None:
            own = plain({"any": [rule.select], "exclude": rule.exclude}, f"group.{name}")
            options.append({"name": list(map(glob.escape, unexplained)), **own})
        found = [option for option in options if option]
        if not rule.forbid and (found or rule.optional):
            pins[name] = {"any": found} if len(found) > 1 else next(iter(found), None)
    return pins


def _hits_in(label: str, rules: Collection[str]) -> tuple[Hit, ...]:
    """The rules in a group's name. `no_decay+layer_decay^3#2` has two, and `vision|text` none."""
    segments = () if "|" in label else re.sub(r"#\d+$", "", label).split("+")
    found = filter(None, map(_SEGMENT.fullmatch, segments))
    known = {f"{rule}_rest": rule for rule in rules} | {rule: rule for rule in rules}
    return tuple(Hit(known[m[1]], int(m[2]) if m[2] else None) for m in found if m[1] in known)


def _explains(hits: tuple[Hit, ...], planned: Planned, config: OptimConfig) -> bool:
    nodes = {name: rule.optimizer for name, rule in config.group.items() if rule.optimizer}
    targets = {n: read_target(node, n) for n, node in {MAIN: config.optimizer, **nodes}.items()}
    outcome = stack("a saved parameter", hits, False, config.group, targets)
    if outcome.lr is None or outcome.weight_decay is None:
        return False
    values = (outcome.lr.value, planned.lr), (outcome.weight_decay.value, planned.weight_decay)
    timing = outcome.freeze_until, outcome.freeze_from, stated(outcome.schedule)
    return (
        all(math.isclose(now or 0, then or 0) for now, then in values)
        and timing == (planned.freeze_until, planned.freeze_from, planned.schedule)
        and outcome.optimizer == planned.optimizer
    )


def _by_name(names: Collection[str]) -> dict[str, Any] | None:
    return {"name": list(map(glob.escape, names))} if names else None
