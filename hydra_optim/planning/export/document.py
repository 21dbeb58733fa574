"""`export`: reads the old optimizer, writes the YAML, and proves it."""

import re
import textwrap
import warnings
from collections.abc import Sequence
from typing import Any

import yaml
from omegaconf import OmegaConf
from torch.optim import Optimizer

from hydra_optim.config.errors import ConfigError, OptimWarning, some, warn
from hydra_optim.planning.diff.settings import is_one_cycle, live_groups, rules_clipping
from hydra_optim.planning.export.blind_spots import blind_spots
from hydra_optim.planning.export.nodes import run_nodes
from hydra_optim.planning.export.rules import Part, write_config
from hydra_optim.planning.optimizer_wrappers import innermost, wrapped_optimizers_in
from hydra_optim.planning.planned import Planned
from hydra_optim.planning.resolve import resolve
from hydra_optim.selection.examples import Example, record, run_once
from hydra_optim.selection.model.inventory import Inventory
from hydra_optim.selection.model.models import Model

_HEADER = """\
# @package _global_
defaults:  # as conf/recipe/NAME.yaml, this file replaces the default optimizer and rules
  - override /optimizer: null
  - override /group: none
  - _self_
"""


def export(
    model: Model, old_optimizer: Optimizer | Sequence[Optimizer], *, example: Example | None = None
) -> str:
    """The config, as YAML, that trains `model` as a hand-built optimizer does.

    The config's plan has an empty diff against that optimizer, and freezes what the optimizer does
    not train. It leaves out the loop's own scheduler and clipping, which are not in the optimizer.
    A warning names anything else that it cannot express, such as a group key that only the loop
    reads.

    Args:
        model: A module, or a mapping of modules and parameters.
        old_optimizer: An optimizer over the model's own parameters, or a list of them.
        example: As for `resolve`. Give it to `build_optimizer` too, with this config.

    Raises:
        ConfigError: If the optimizer is of another model, or no config can say what it does.

    >>> import torch
    >>> model = torch.nn.Linear(2, 2)
    >>> groups = [{"params": [model.weight]}, {"params": [model.bias], "lr": 0.2}]
    >>> OmegaConf.create(export(model, torch.optim.SGD(groups, lr=0.1))).group
    {'bias': {'select': {'role': 'bias'}, 'lr_mult': 2}}
    """
    example = run_once(example)
    recording = record(model, example)
    optimizers, inventory = wrapped_optimizers_in(old_optimizer, "old_optimizer"), Inventory(model)
    parts = _read_parts(inventory, optimizers)
    config = write_config(inventory, parts, recording) | run_nodes(optimizers)
    if given := re.search(r"'function': '<(.*?)>'", repr(config)):
        raise ConfigError(
            f"YAML cannot hold the function that {given[1]} was given. Name it by its dotted path."
        )
    caveats = list(dict.fromkeys(caveat for each in optimizers for caveat in blind_spots(each)))
    notes = [*([] if "schedule" in config else _about_lrs(optimizers)), *caveats]
    notes = [textwrap.indent(textwrap.fill(note, 98), "# ") + "\n" for note in notes]
    sections = (_as_yaml(key, node) for key, node in config.items() if node)
    text = "\n".join([_HEADER, *notes, *sections])
    try:
        with warnings.catch_warnings(action="ignore", category=OptimWarning):
            lines = resolve(model, OmegaConf.create(text), example=example).diff(optimizers)
    except ConfigError as error:
        raise ConfigError(f"No config can describe this optimizer. {error}") from error
    if lines:
        found = f"The nearest config differs from this optimizer. {some(lines, 2)}."
        raise ConfigError(" ".join([found, *caveats]))
    for caveat in caveats:
        warn(caveat)
    return text


def _about_lrs(optimizers: list[Optimizer]) -> list[str]:
    groups = ((group, part) for part in _parts(optimizers) for group in part.param_groups)
    if cycled := next((g for g, part in groups if is_one_cycle(g, part.defaults)), None):
        momentum = (
            f" Its momentum falls from {cycled['max_momentum']:g} to {cycled['base_momentum']:g} "
            "and rises again, which is `option_schedules.momentum`."
            if "base_momentum" in cycled
            else ""
        )
        return [
            f"The lrs are the peaks of the old one-cycle scheduler.{momentum} Start from "
            "schedule=one_cycle, and check it with plan.diff(old, scheduler=..., total_steps=...)."
        ]
    if any("initial_lr" in group for each in optimizers for group in each.param_groups):
        return [
            "The lrs are those that the old scheduler started from. Add its `schedule`, and check "
            "that with plan.diff(old, scheduler=..., total_steps=...)."
        ]
    if any(part.state and not Planned.of(part.param_groups[0]) for part in _parts(optimizers)):
        return [
            (
                "The lrs are the optimizer's present ones. If the old loop changes them, export an "
                "optimizer that has not been stepped yet."
            )
        ]
    return []


def _parts(optimizers: list[Optimizer]) -> list[Optimizer]:
    return [inner for optimizer in optimizers for inner in innermost(optimizer)]


def _read_parts(inventory: Inventory, optimizers: list[Optimizer]) -> list[Part]:
    parts = [Part(inner, {}) for inner in _parts(optimizers)]
    for part in parts:
        for number, (group, settings) in enumerate(live_groups(part.optimizer)):
            for tensor in (tensor for tensor in group["params"] if tensor.requires_grad):
                if (info := inventory.by_tensor_id.get(id(tensor))) is None:
                    raise ConfigError(
                        f"Group {number} of the optimizer has a tensor of shape "
                        f"{list(tensor.shape)} that is not this model's. Pass the model that it "
                        "trains, or several as {'net': net, 'loss': criterion}."
                    )
                if any(info.index in each.members for each in parts):
                    raise ConfigError(
                        f"{info.name} is updated twice in a step, and a config gives a parameter "
                        "one optimizer and one group. Remove one of the two."
                    )
                part.members[info.index] = settings
                part.clips[info.index] = rules_clipping(Planned.of(group))
    if not any(part.members for part in parts):
        raise ConfigError("The optimizer trains nothing: all its parameters are frozen.")
    return [part for part in parts if part.members]


class _Dumper(yaml.SafeDumper):
    """Writes as our presets are written."""

    def ignore_aliases(self, data: Any) -> bool:
        return True

    def represent_data(self, data: Any) -> Any:
        if isinstance(data, str):  # OmegaConf takes more for a number than PyYAML does
            style = None if re.fullmatch(r"[A-Za-z_][\w.]*", data) else "'"
            return self.represent_scalar("tag:yaml.org,2002:str", data, style)
        if isinstance(data, float) and data.is_integer() and abs(data) < 1e6:
            data = int(data)
        return super().represent_data(data)


def _as_yaml(key: str, node: dict[str, Any]) -> str:
    """A line for each setting, down to those of a rule."""

    def lines(mapping: dict[str, Any], levels: int, indent: str) -> list[str]:
        result = []
        for name, value in mapping.items():
            if levels:
                result += [f"{indent}{_inline(name)}:", *lines(value, levels - 1, indent + "  ")]
            else:
                result.append(f"{indent}{name}: {_inline(value, indent)}")
        return result

    return "\n".join(lines({key: node}, 2 if key == "group" else 1, "")) + "\n"


def _inline(value: Any, indent: str = "") -> str:
    try:
        text = yaml.dump(
            [value], Dumper=_Dumper, default_flow_style=True, sort_keys=False, allow_unicode=True
        )
    except yaml.YAMLError:
        raise ConfigError(f"YAML cannot hold the optimizer's setting {value!r}.") from None
    return text.strip()[1:-1].replace("\n", f"\n{indent}")
