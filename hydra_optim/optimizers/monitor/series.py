"""Decides which parameters belong to each series, that is, to each name that a monitor logs."""

import contextlib
from collections.abc import Mapping
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer

from hydra_optim.config.errors import ConfigError
from hydra_optim.config.parsing import mistake, parse, plain
from hydra_optim.config.schema import Selector
from hydra_optim.optimizers.attachment import built_parts
from hydra_optim.optimizers.groups import names_of, parameters
from hydra_optim.planning.groups import ParameterPlan
from hydra_optim.planning.rules import MAIN
from hydra_optim.selection.model.inventory import Inventory
from hydra_optim.selection.selectors import Matcher

By = str | Mapping[str, Any]
Series = dict[str, list[Tensor]]

_KINDS = ("rule", "group", "layer")


def _plans_of(optimizer: Optimizer) -> dict[Tensor, ParameterPlan]:
    """Each tensor's entry in the plan. Tensors that no plan has seen are left out."""
    attachments = built_parts(optimizer).values()
    plans = {name: plan for each in attachments for name, plan in each.plans.items()}
    return {weight: plans[name] for weight, name in names_of(optimizer).items() if name in plans}


def find_series(model: nn.Module, optimizer: Optimizer, by: By) -> Series:
    """The optimizer's tensors under each name. One may be in several series, or in none."""
    if not isinstance(by, Mapping) and by not in _KINDS:
        raise mistake("by", by, "expected rule, group, layer, or a dict of selectors by name.")
    if by == "rule":
        return _by_rule(optimizer)
    if by == "group":
        groups = enumerate(optimizer.param_groups)
        return _gathered([(str(g.get("name", i)), w) for i, g in groups for w in g["params"]])
    inventory = Inventory(model)
    roles = {k: v for each in built_parts(optimizer).values() for k, v in each.roles.items()}
    recording = next((each.recording for each in built_parts(optimizer).values()), None)
    matcher = Matcher(inventory, roles, recording)
    named = _by_selector(matcher, by) if isinstance(by, Mapping) else _by_layer(matcher, inventory)
    trained = set(parameters(optimizer))
    pairs = ((name, inventory.parameters[index].tensor) for name, index in named)
    return _gathered([(name, tensor) for name, tensor in pairs if tensor in trained])


def _gathered(pairs: list[tuple[str, Any]]) -> Series:
    series: Series = {}
    for name, tensor in pairs:
        series.setdefault(name, []).append(tensor)
    return series


def _by_rule(optimizer: Optimizer) -> Series:
    plans, pairs = _plans_of(optimizer), []
    for tensor in parameters(optimizer):
        hits = plans[tensor]._outcome.hits if tensor in plans else ()
        labels = [h.rule if h.layers_above is None else f"{h.rule}^{h.layers_above}" for h in hits]
        pairs += [(label, tensor) for label in labels or [MAIN]]
    return _gathered(pairs)


def _by_selector(matcher: Matcher, selectors: Mapping[str, Any]) -> list[tuple[str, int]]:
    named = []
    for name, node in plain(selectors, "by").items():
        selector = parse(Selector, node, f"by.{name}")
        if not (indices := matcher.match(selector, f"by.{name}").indices):
            raise mistake(f"by.{name}", node, f"matches nothing. {matcher.why_empty(selector)}")
        named += [(str(name), index) for index in sorted(indices)]
    return named


def _by_layer(matcher: Matcher, inventory: Inventory) -> list[tuple[str, int]]:
    """The layers that `layer_decay` counts. Two towers are kept apart."""
    tower_of: dict[int, str] = {}
    with contextlib.suppress(ConfigError):  # it cannot be told where a tower is
        towers = {r: matcher.match(Selector(role=[r]), "by").indices for r in ("vision", "text")}
        if all(towers.values()):
            tower_of = {index: role for role, indices in towers.items() for index in indices}
    depths = matcher.layers_above(range(len(inventory.parameters)), "by").above
    return [(f"{tower_of.get(i, 'layer')}^{depth}", i) for i, depth in sorted(depths.items())]
