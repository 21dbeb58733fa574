"""Saves and loads optimizer state by parameter name, whatever the order and the grouping."""

import contextlib
import copy
import itertools
from collections import OrderedDict, defaultdict
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from hydra_optim.config.errors import ConfigError, some, warn
from hydra_optim.optimizers.flat_shards import is_elsewhere
from hydra_optim.optimizers.groups import Group, parameters
from hydra_optim.optimizers.state.apex_checkpoints import ALGORITHMS, to_torch_format
from hydra_optim.optimizers.state.blanks import Blanks
from hydra_optim.optimizers.state.config_changes import (
    carried,
    describe_changes,
    other_lr,
    state_carries,
)
from hydra_optim.optimizers.state.format import (
    COUNTER_OF,
    ROUNDING_STEP,
    Saved,
    StateDict,
    read_notes,
    read_saved,
    write_notes,
)
from hydra_optim.optimizers.state.matching import (
    check_shape,
    match_names,
    match_positions,
    our_names,
)
from hydra_optim.optimizers.zero import named_pieces
from hydra_optim.planning.optimizer_wrappers import layers
from hydra_optim.planning.planned import Planned
from hydra_optim.planning.traits import traits_of

_ADOPT = (
    " It has no names, so it was matched by position. To keep the plan's settings and match by "
    "tensor, load it into the optimizer that saved it, and call hydra_optim.adopt(optimizer, old)."
)


class Aligned(dict[str, Any]):
    """A state dict that is known to fit its optimizer, position by position."""


def finish_saving(optimizer: Optimizer, state_dict: StateDict, blanks: Blanks) -> None:
    """Add to torch's state dict what a load by name, or a distributed one, needs."""
    with named_pieces(optimizer) as renamed:
        pairs = zip(optimizer.param_groups, state_dict["param_groups"], strict=True)
        for group, saved in pairs if renamed else ():
            saved.update(param_names=group["param_names"], param_shapes=group["param_shapes"])
    generator = getattr(optimizer, "generator", None)
    counts = [group["step"] for group in optimizer.param_groups if "step" in group]
    index_of: dict[Tensor, int] = {}
    for group, saved in zip(optimizer.param_groups, state_dict["param_groups"], strict=True):
        unstarted = []
        for member in zip(group["params"], saved["params"], saved["param_names"], strict=False):
            if is_elsewhere(member[0]):  # FSDP1 takes its state from the ranks that hold it
                state_dict["state"].pop(member[1], None)
            elif not blanks.has_started(optimizer, member[0]):
                unstarted.append(member)
        write_notes(saved, [name for *_, name in unstarted], vars(optimizer).get(ROUNDING_STEP, 0))
        index_of |= {parameter: index for parameter, index, _ in unstarted}
        if counts:
            saved.setdefault("step", counts[0] * 0)
        if isinstance(generator, torch.Generator):  # Adahessian's, which it does not save
            random_state = bytes(generator.get_state().tolist()).hex()
            saved["generator"] = f"{generator.device.type}:{random_state}"
    for parameter, entry in blanks.state_for(optimizer, list(index_of)).items():
        state_dict["state"][index_of[parameter]] = entry


def load(
    optimizer: Optimizer, state_dict: StateDict, load_aligned: Callable[[StateDict], None]
) -> None:
    """Rearrange `state_dict` to fit `optimizer`, and load it. A failure changes nothing."""
    # The user's hooks run here instead of in torch, so that they see what was saved.
    hooks = optimizer._optimizer_load_state_dict_pre_hooks
    for hook in hooks.values():
        state_dict = copy.copy(state_dict)
        state_dict = hook(optimizer, state_dict) or state_dict
    changes = ""
    optimizer._optimizer_load_state_dict_pre_hooks = OrderedDict()
    try:
        with named_pieces(optimizer), undone_on_error(optimizer):
            if not isinstance(state_dict, Aligned):
                state_dict, changes = _align(optimizer, state_dict)
            if changes:
                warn(f"The optimizer state comes from another plan. {changes}")
            load_aligned(state_dict)
    finally:
        optimizer._optimizer_load_state_dict_pre_hooks = hooks


def restore(optimizer: Optimizer, aligned: StateDict, blanks: Blanks) -> None:
    """Run the class's own loader, and put right what torch's spoils or leaves out."""
    tensors, entries = list(parameters(optimizer)), aligned["state"]
    if blanks.initial_keys:  # such a class cannot step a parameter that has no state
        for index, parameter in enumerate(tensors):
            entries.setdefault(index, optimizer.state[parameter])
    generators = [group.pop("generator", None) for group in aligned["param_groups"]]
    rounding_step = max(group.pop(ROUNDING_STEP, 0) for group in aligned["param_groups"])
    type(optimizer).load_state_dict(optimizer, aligned)
    if stochastic := ROUNDING_STEP in vars(optimizer):
        vars(optimizer)[ROUNDING_STEP] = rounding_step
    keeps_fp32 = traits_of(optimizer).keeps_fp32_state
    for index, parameter in enumerate(tensors):
        for key, value in entries.get(index, {}).items():
            if _is_spoilt_by_torch(key, value, parameter):
                optimizer.state[parameter][key] = value
            elif keeps_fp32 and isinstance(value, Tensor) and value.ndim:
                optimizer.state[parameter][key] = value.to(parameter.device)
            elif stochastic and _is_moment_of_fp16(key, value, parameter):
                optimizer.state[parameter][key] = value.to(parameter.device, torch.bfloat16)
    device, _, random_state = (generators[0] or "").partition(":")
    if device == tensors[0].device.type:
        generator = torch.Generator(tensors[0].device)
        generator.set_state(torch.tensor(list(bytes.fromhex(random_state)), dtype=torch.uint8))
        vars(optimizer)["generator"] = generator


def _is_moment_of_fp16(key: str, value: Any, parameter: Tensor) -> bool:
    """In the parameter's own dtype, it would underflow."""
    moment = key in ("exp_avg", "exp_avg_sq", "max_exp_avg_sq", "momentum_buffer")
    return moment and parameter.dtype == torch.float16 and isinstance(value, Tensor)


def _is_spoilt_by_torch(key: str, value: Any, parameter: Tensor) -> bool:
    """torch's loader garbles text, and rounds scalars and counters to the parameter's dtype."""
    if isinstance(value, Tensor) and key != "step" and value.dtype != parameter.dtype:
        scalar = value.ndim == 0 and parameter.ndim > 0
        return scalar or (not value.is_floating_point() and value.device == parameter.device)
    return isinstance(value, str)


@contextlib.contextmanager
def undone_on_error(optimizer: Optimizer) -> Iterator[None]:
    # A load replaces the state and the groups rather than editing them, so references suffice.
    before = [(layer, type(layer), dict(vars(layer))) for layer in layers(optimizer)]
    try:
        yield
    except BaseException:
        for layer, cls, attributes in before:
            layer.__class__ = cls
            vars(layer).clear()
            vars(layer).update(attributes)
        raise


def _align(optimizer: Optimizer, state_dict: Any) -> tuple[Aligned, str]:
    if not (isinstance(state_dict, Mapping) and {"state", "param_groups"} <= state_dict.keys()):
        found = some(map(str, state_dict)) if isinstance(state_dict, Mapping) else type(state_dict)
        raise ConfigError(
            f"This is not an optimizer's state dict: expected state and param_groups, got {found}."
        )
    groups = optimizer.param_groups
    if all((Planned.of(group) or Planned()).algorithm in ALGORITHMS for group in groups):
        state_dict = to_torch_format(dict(state_dict))
    saved = list(read_saved(state_dict, our_names(groups, state_dict["param_groups"])))
    by_name = all(entry.name for entry in saved) and all("param_names" in g for g in groups)
    sources = match_names(groups, saved) if by_name else match_positions(groups, saved, state_dict)

    ids = {index for group in state_dict["param_groups"] for index in group["params"]}
    # Some optimizers keep entries of their own beside the parameters'.
    state = {key: copy.deepcopy(v) for key, v in state_dict["state"].items() if key not in ids}
    changes: dict[str, list[str]] = defaultdict(list)
    notes = {id(group): read_notes(group) for group in state_dict["param_groups"]}
    packed, positions = [], itertools.count()
    for group, members in zip(groups, sources, strict=True):
        usable = _usable(group, members, by_name, changes)
        new_ids = [next(positions) for _ in members]
        for index, parameter, source in zip(new_ids, group["params"], usable, strict=True):
            if (
                source
                and not is_elsewhere(parameter)
                and (entry := _fitted(source, parameter, group))
            ):
                state[index] = entry
        merged = carried(group, [source.group for source in usable if source], config_wins=by_name)
        if any(counts := [notes[id(source.group)][ROUNDING_STEP] for source in usable if source]):
            merged[ROUNDING_STEP] = max(counts)
        packed.append({**merged, "params": new_ids})
    for group, saved_group in zip(groups, state_dict["param_groups"], strict=False):
        if not by_name and (change := other_lr(group, saved_group)):
            changes[change].append(repr(group["name"]))
    used = {id(source) for members in sources for source in members}
    if vanished := [str(entry.name) for entry in saved if id(entry) not in used]:
        changes["Vanished"] = vanished
    report = " ".join(f"{what}: {some(names)}." for what, names in changes.items())
    if report and not by_name:
        report += _ADOPT
    return Aligned(state_dict, state=state, param_groups=packed), report


def _usable(
    group: Group, members: list[Saved | None], by_name: bool, changes: dict[str, list[str]]
) -> list[Saved | None]:
    """`members`, less those whose state cannot go on. Adds what it finds to `changes`."""
    names = group.get("param_names") or [f"tensor {index}" for index in range(len(members))]
    usable = list(members)
    for index, (name, parameter) in enumerate(zip(names, group["params"], strict=True)):
        if (source := members[index]) is None:
            changes["Appeared, with no state"].append(name)
            continue
        check_shape(name, parameter, source)
        if state_carries(group, source.group):
            for change in describe_changes(group, source.group) if by_name else ():
                changes[change].append(name)
        elif by_name:
            changes["Changed optimizer, so state starts again"].append(name)
            usable[index] = None
        else:
            raise ConfigError(f"The state of {name} was saved by another kind of optimizer.")
    return usable


def _fitted(source: Saved, parameter: Tensor, group: Group) -> dict[str, Any]:
    """A copy of the saved state, laid out in memory as `parameter` is: fused kernels assume so."""
    entry = {}
    for key, value in source.state.items():
        if key in COUNTER_OF and COUNTER_OF[key] not in group:
            continue
        elementwise = isinstance(value, Tensor) and value.shape == parameter.shape and value.ndim
        if elementwise and not value.is_sparse and type(value) is type(parameter.data):
            entry[key] = torch.empty_like(parameter, dtype=value.dtype).copy_(value.detach())
        elif isinstance(value, Tensor):
            entry[key] = value.detach().to(
                parameter.device if elementwise else value.device, copy=True
            )
        else:
            entry[key] = copy.deepcopy(value)
    return entry
