"""A resumed run keeps its plan, also if a role has been corrected since it began."""

import dataclasses
import json
import warnings

from omegaconf import DictConfig
from torch import nn

from hydra_optim.config.errors import ConfigError, OptimWarning
from hydra_optim.config.schema import LrTransfer
from hydra_optim.config.validation import read_config
from hydra_optim.planning.pinning import members_in, pins_from_plan, with_pins
from hydra_optim.planning.resolve import plan_for
from hydra_optim.selection.model.inventory import Inventory
from hydra_optim.training.runs.folder import RunFolder


def as_planned_then(
    cfg: DictConfig, model: nn.Module, source: RunFolder
) -> tuple[DictConfig, list[str]]:
    """The config to train with, and the rules that it pins. An edited selector is not pinned."""
    try:
        then = json.loads((source.path / "plan.json").read_bytes())
    except (OSError, ValueError):  # the load then warns of whatever has moved
        return cfg, []
    with warnings.catch_warnings(action="ignore", category=OptimWarning):  # the build gives them
        config, earlier = read_config(cfg), read_config(source.recorded().config)
        names = [info.name for info in Inventory(model).parameters]
        if config.roles != earlier.roles or names != list(then["parameters"]):
            return cfg, []
        try:
            plan = plan_for(model, dataclasses.replace(config, lr_transfer=LrTransfer()))
            now = members_in(plan.to_dict())
        except ConfigError:  # a corrected role may match nothing
            now = {}
    moved = {
        name: rule
        for name, rule in config.group.items()
        if (old := earlier.group.get(name))
        and (old.select, old.exclude) == (rule.select, rule.exclude)
        if now.get(name) != members_in(then).get(name)
    }
    pins = pins_from_plan(moved, then)
    return (with_pins(cfg, pins) if pins else cfg), list(pins)
