"""Makes state complete enough for `torch.distributed.checkpoint`, without changing training.

That loader fills only the keys that a fresh optimizer's state dict has, and insists on state for
every trainable parameter. To get the keys it takes a step with zero gradients, which would count as
a real one. So here that step's state, and stand-in state for parameters that have had no gradient
yet, is saved but listed under the group's `unstarted`, and never used.
"""

import copy
import inspect
from collections import defaultdict
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from hydra_optim.optimizers.attachment import Attachment
from hydra_optim.optimizers.saved_state import LOOKAHEAD_STEP, UNSTARTED, Group, StateDict


def is_template_step(optimizer: Optimizer) -> bool:
    """Whether the running `step()` is the checkpoint code's own.

    Zero gradients at lr 0 can be a real first step of a warm-up, so only the caller tells.
    """
    if any(isinstance(lr := g.get("lr"), float) and lr for g in optimizer.param_groups):
        return False
    frame = inspect.currentframe()
    while frame is not None and frame.f_code.co_name != "_init_optim_state":
        frame = frame.f_back
    return frame is not None


def snapshot(group: Group) -> Group:
    """The inner optimizer's entries. Some count steps there, in place, even with no gradients."""
    entries = {key: value for key, value in group.items() if key != LOOKAHEAD_STEP}
    return entries | ({"step": copy.deepcopy(group["step"])} if "step" in group else {})


def rewind(group: Group, before: Group) -> None:
    if "step" in group:
        group["step"] = group["step"] * 0
    group.update(before)


class Placeholders(Attachment):
    def __init__(self, optimizer: Optimizer) -> None:
        entries = (entry for entry in optimizer.state.values() if isinstance(entry, dict))
        self._initial_keys = {key for entry in entries for key in entry}
        """What the class puts in the state before any step, as Adahessian does."""
        self.in_use = bool(self._initial_keys)
        """Until then the state dict stays empty, as a fresh torch optimizer's is."""
        self._all_placeholders = False
        self._groups_before: list[dict[str, Any]] = []
        self.attach(optimizer)

    def attach(self, optimizer: Optimizer) -> None:
        super().attach(optimizer)
        optimizer.register_state_dict_post_hook(self._complete)
        optimizer.register_load_state_dict_post_hook(self._after_load)

    def before_update(self) -> None:
        self.in_use = True
        groups = self.optimizer.param_groups
        if self._all_placeholders:
            self._all_placeholders = False
            self.optimizer.state.clear()
        if is_template_step(self.optimizer):
            self._groups_before = [snapshot(group) for group in groups]
            for group in groups:
                group["weight_decay"] = 0.0  # Adafactor can decay whatever the group's lr

    def after_step(self) -> None:
        if self._groups_before:
            for group, before in zip(self.optimizer.param_groups, self._groups_before, strict=True):
                rewind(group, before)
            self._groups_before = []
            self._all_placeholders = True

    def _after_load(self, _: Optimizer) -> None:
        self.in_use, self._all_placeholders = True, False

    def _has_started(self, parameter: Tensor) -> bool:
        keys = self.optimizer.state.get(parameter, {}).keys()
        # A class that makes all its state up front, as Adagrad does, counts steps from the start.
        made_by_a_step = bool(keys - self._initial_keys) or "step" in keys
        return made_by_a_step and not self._all_placeholders

    def _complete(self, optimizer: Optimizer, state_dict: StateDict) -> StateDict:
        missing: dict[Tensor, int] = {}
        for group, saved in zip(optimizer.param_groups, state_dict["param_groups"], strict=True):
            members = zip(group["params"], saved["params"], group["param_names"], strict=True)
            unstarted = [member for member in members if not self._has_started(member[0])]
            saved[UNSTARTED] = [name for *_, name in unstarted]
            missing |= {parameter: index for parameter, index, _ in unstarted}
        if missing and self.in_use and not self._all_placeholders:
            for parameter, entry in _first_state(optimizer, list(missing)).items():
                state_dict["state"][missing[parameter]] = entry
        counts = [group["step"] for group in optimizer.param_groups if "step" in group]
        for saved in state_dict["param_groups"] if counts else ():
            saved.setdefault("step", counts[0] * 0)
        return state_dict


def _first_state(optimizer: Optimizer, wanted: list[Tensor]) -> dict[Tensor, dict[str, Any]]:
    """The state that one step makes for `wanted`, taken on a copy with zero gradients."""
    doubles = {parameter: _double(parameter) for parameter in wanted}
    state: defaultdict[Tensor, Any] = defaultdict(dict)
    state.update({doubles[p]: copy.deepcopy(optimizer.state.get(p, {})) for p in wanted})
    # The memo swaps in the doubles, and keeps all other weights and state from being copied.
    memo: dict[int, Any] = {id(optimizer.state): state, id(vars(optimizer)["_attachments"]): []}
    for group in optimizer.param_groups:
        memo[id(group["params"])] = [doubles[p] for p in group["params"] if p in doubles]
        memo |= {id(p): doubles.get(p, torch.empty(0)) for p in group["params"]}
    try:
        with torch.random.fork_rng(devices=[]):
            twin = copy.deepcopy(optimizer, memo)
            twin.param_groups = [
                g | {"weight_decay": 0.0} for g in twin.param_groups if g["params"]
            ]
            twin.step()
    except Exception:
        return {}  # it needs a closure or sparse gradients; an ordinary save must still work
    entries = {parameter: twin.state[double] for parameter, double in doubles.items()}
    return {
        parameter: {key: value * 0 if key == "step" else value for key, value in entry.items()}
        for parameter, entry in entries.items()
        if entry
    }


def _double(parameter: Tensor) -> Tensor:
    double = parameter.detach().clone().requires_grad_()
    vars(double).update(vars(parameter))
    with torch.enable_grad():
        double.grad = double * 0  # with a graph, which second-order optimizers differentiate
    return double
