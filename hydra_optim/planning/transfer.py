"""`lr_transfer`: carries lrs and decays from a narrow model or a small batch to this run.

The width rule is muP's for the lrs alone (Yang et al. 2022; Everett et al., arXiv:2407.05872). The
decay follows so that lr × decay stays (Kosson et al., arXiv:2510.19093).
"""

import dataclasses
import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from hydra_optim.config.errors import ConfigError, nearest, some
from hydra_optim.config.parsing import mistake
from hydra_optim.config.schema import LrTransfer
from hydra_optim.planning.base_model import KEY, BaseModel
from hydra_optim.planning.groups import ParameterPlan
from hydra_optim.planning.muon import is_stack, update_scale
from hydra_optim.planning.rules import Factor, Outcome, Product
from hydra_optim.planning.targets import Target
from hydra_optim.selection.model.inventory import Inventory, ParameterInfo, Slot
from hydra_optim.selection.roles import fan_in
from hydra_optim.selection.roles.fan_in import FanIn, Shape


class _Width(NamedTuple):
    """What one tensor's growth does to its lr."""

    factor: float = 1.0
    fan_in_ratio: float = 1.0
    reason: str = ""


def transferred(
    parameters: list[ParameterPlan],
    inventory: Inventory,
    config: LrTransfer,
    targets: Mapping[str, Target],
) -> list[ParameterPlan]:
    """The parameters with the factors of `lr_transfer` on top of their rules'."""
    if config.base_batch_size is not None and config.batch_size is None:
        fix = "needs this run's batch size too. Set lr_transfer.batch_size."
        raise mistake("lr_transfer.base_batch_size", config.base_batch_size, fix)
    if config.batch_size is not None and config.base_batch_size is None:
        fix = (
            "needs the batch size that the lrs were tuned at too. Set lr_transfer.base_batch_size."
        )
        raise mistake("lr_transfer.batch_size", config.batch_size, fix)
    if config.base_model is None and config.batch_size is None:
        return parameters

    trained = [parameter for parameter in parameters if not parameter.frozen]
    for name in dict.fromkeys(parameter._outcome.optimizer for parameter in trained):
        _refuse_without_a_rule(targets[name], config)
    widths = {} if config.base_model is None else _widths(trained, inventory, config, targets)
    outcomes: dict[tuple[Outcome, _Width], Outcome] = {}

    def scaled(parameter: ParameterPlan) -> ParameterPlan:
        case = outcome, _ = parameter._outcome, widths.get(parameter.name, _Width())
        if case not in outcomes:
            outcomes[case] = _scaled(*case, config, targets[outcome.optimizer])
        return dataclasses.replace(parameter, _outcome=outcomes[case])

    return [parameter if parameter.frozen else scaled(parameter) for parameter in parameters]


def _refuse_without_a_rule(target: Target, config: LrTransfer) -> None:
    family = target.traits.scales_as
    if family is None or (family == "sgd" and config.base_model is not None):
        what = "the width" if config.base_model is not None else "the batch size"
        raise ConfigError(
            f"lr_transfer: no rule is known for how the lr of {target.name} follows {what}. Use "
            "Muon, or AdamW or a similar optimizer. Or remove lr_transfer, and give the ratios as "
            "lr_mult."
        )


def _scaled(outcome: Outcome, width: _Width, config: LrTransfer, target: Target) -> Outcome:
    assert outcome.lr is not None and outcome.weight_decay is not None
    lr, decay = [], []
    if width.factor != 1:
        lr.append(Factor(width.factor, "", width.reason))
        decay.append(Factor(1 / width.factor, "", "so that lr × decay stays with the width"))
    if (ratio := config.batch_ratio) != 1:
        is_linear = target.traits.scales_as == "sgd"
        factor, how = (ratio, "") if is_linear else (math.sqrt(ratio), "the square root of ")
        lr.append(
            Factor(factor, "", f"{how}batch {config.batch_size:g} / {config.base_batch_size:g}")
        )
        if not is_linear:
            decay.append(Factor(factor, "", "so that lr × decay goes with the batch"))
    return dataclasses.replace(
        outcome,
        lr=_times(outcome.lr, lr),
        weight_decay=_times(outcome.weight_decay, decay if outcome.weight_decay.value else []),
        fan_in_ratio=width.fan_in_ratio,
    )


def _times(product: Product, factors: list[Factor]) -> Product:
    return dataclasses.replace(product, factors=(*product.factors, *factors))


def _widths(
    parameters: list[ParameterPlan],
    inventory: Inventory,
    config: LrTransfer,
    targets: Mapping[str, Target],
) -> dict[str, _Width]:
    base, slots_of = BaseModel(config.base_model), defaultdict(list)
    for slot in inventory.slots:
        slots_of[slot.parameter.name].append(slot)
    widths, lacking, undecided = {}, [], []
    for parameter in parameters:
        slots, outcome = slots_of[parameter.name], parameter._outcome
        name, axes = base.counterpart(slot.name for slot in slots), fan_in.by_class(slots)
        if name is None:
            if axes != fan_in.NONE and (axes or not fan_in.is_surely_none(slots[0])):
                lacking.append(parameter.name)
            continue
        if len(then := base.shapes[name]) != len(parameter.shape):
            raise ConfigError(
                f"{KEY} does not fit: {parameter.name} has the shape {list(parameter.shape)}, and "
                f"the base's {name} has {list(then)}. Give the same architecture at another width."
            )
        if then == parameter.shape:
            continue
        if axes := axes or _by_rule(outcome, slots[0]) or fan_in.by_growth(slots[0], then):
            target = targets[outcome.optimizer]
            widths[parameter.name] = _width(axes, slots[0].parameter, then, outcome, target)
        else:
            undecided.append((parameter, then))
    if lacking:
        raise ConfigError(
            f"{KEY} does not fit: it has no {some(lacking)}. Its nearest names are "
            f"{some(nearest(lacking[0], base.shapes))}. Give the same architecture at another "
            "width, inside the same outer modules and adapters as this model."
        )
    if undecided:
        raise _open_fan_in(undecided)
    return widths


def _by_rule(outcome: Outcome, slot: Slot) -> FanIn | None:
    if (axes := outcome.fan_in_axis) is None:
        return None
    shape = slot.parameter.shape
    if not axes or not all(-len(shape) <= axis < len(shape) for axis in axes):
        fix = f"{slot.name} has the shape {list(shape)}. Give one of its axes, counted from 0."
        raise mistake(f"group.{outcome.winners['fan_in_axis']}.fan_in_axis", axes, fix)
    return FanIn(tuple(sorted({axis % len(shape) for axis in axes})))


def _open_fan_in(undecided: Sequence[tuple[ParameterPlan, Shape]]) -> ConfigError:
    first, then = undecided[0]
    pattern = ".".join("*" if part.isdigit() else part for part in first.name.split("."))
    return ConfigError(
        "lr_transfer: it is not known which axis is the fan-in (the inputs) of "
        f"{some(parameter.name for parameter, _ in undecided)}, and it matters: the first grew "
        f"from {list(then)} to {list(first.shape)}. Add a rule such as "
        f"{{select: {{name: '{pattern}'}}, fan_in_axis: 0}}. The axis is 0 for x @ W and for a "
        "lookup table, and 1 for F.linear(x, W)."
    )


def _width(
    axes: FanIn, info: ParameterInfo, then: Shape, outcome: Outcome, target: Target
) -> _Width:
    now_in, then_in = axes.size(info.shape), axes.size(then)
    if not math.prod(then) * math.prod(info.shape):
        return _Width()
    ratio = now_in / then_in
    if target.traits.scales_as != "muon" or outcome.not_on_muon:
        return _Width(1 / ratio, ratio, f"fan-in {then_in} at the base, {now_in} here")

    def suitable_lr(shape: Shape) -> float:
        """The lr at which the update's spectral norm is sqrt(out / in)."""
        inputs, sides = axes.size(shape), list(map(float, shape))
        if split := outcome.split:  # its slices keep their proportions, so the first will do
            sides[split.axis] *= (split.sizes(info.shape) or (1,))[0] / info.shape[split.axis]
        rows, *columns = sides[is_stack(info) :]
        scale = update_scale(target, outcome.options, rows, math.prod(columns))
        return math.sqrt(rows * math.prod(columns)) / inputs / scale

    factor = round(suitable_lr(info.shape) / suitable_lr(then), 14)
    reason = f"Muon's spectral norm, from {list(then)} at the base to {list(info.shape)} here"
    return _Width(factor, ratio, reason)
