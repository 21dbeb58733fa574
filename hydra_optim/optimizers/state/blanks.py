"""Makes state complete enough for `torch.distributed.checkpoint`, without changing training.

That loader fills only the keys that a fresh optimizer's state dict has, and insists on state for
every trainable parameter. To get the keys it takes a step with zero gradients, which would count as
a real one. So that step's state, and stand-in state for parameters that have had no gradient yet,
is saved but listed as unstarted, and never used.
"""

import copy
from collections import defaultdict
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from hydra_optim.kernels.tensors import local
from hydra_optim.optimizers.groups import parameters


def is_template_step(optimizer: Optimizer) -> bool:
    """Whether this step is the checkpoint code's own: no state, zero gradients, and lr 0."""
    groups = optimizer.param_groups
    if any(isinstance(lr := group.get("lr"), float) and lr for group in groups) or optimizer.state:
        return False
    # A warm-up can start so too, but a training loop has autograd on.
    if torch.is_grad_enabled() and any("initial_lr" in group for group in groups):
        return False
    grads = [parameter.grad for parameter in parameters(optimizer) if parameter.requires_grad]
    return all(group.get("lr") == 0 for group in groups) and all(
        grad is not None and not grad.is_sparse and not local(grad).any() for grad in grads
    )


class Blanks:
    def __init__(self, optimizer: Optimizer) -> None:
        entries = (entry for entry in optimizer.state.values() if isinstance(entry, dict))
        self.initial_keys = {key for entry in entries for key in entry}
        """What the class puts in the state before any step, as Adahessian does."""
        self.wanted = bool(self.initial_keys)
        """Until then the state dict stays empty, as a fresh torch optimizer's is."""
        self.only_template = False

    def before_step(self, optimizer: Optimizer, template: bool) -> None:
        if self.only_template:
            optimizer.state.clear()
        self.wanted, self.only_template = True, template
        for group in optimizer.param_groups if template else ():
            group["weight_decay"] = 0.0  # Adafactor can decay whatever the group's lr

    def after_load(self) -> None:
        self.wanted, self.only_template = True, False

    def has_started(self, optimizer: Optimizer, parameter: Tensor) -> bool:
        keys = optimizer.state.get(parameter, {}).keys()
        # A class that makes all its state up front, as Adagrad does, counts steps from the start.
        made_by_a_step = bool(keys - self.initial_keys) or "step" in keys
        return made_by_a_step and not self.only_template

    def state_for(self, optimizer: Optimizer, unstarted: list[Tensor]) -> dict[Tensor, Any]:
        if not (unstarted and self.wanted):
            return {}
        if self.only_template:
            entries = {parameter: optimizer.state.get(parameter) for parameter in unstarted}
        else:
            entries = _first_state(optimizer, unstarted)
        return {
            parameter: {key: value * 0 if key == "step" else value for key, value in entry.items()}
            for parameter, entry in entries.items()
            if entry
        }


def _first_state(optimizer: Optimizer, wanted: list[Tensor]) -> dict[Tensor, Any]:
    """The state that one step makes for `wanted`. Only a step shows it, so a copy takes one."""
    doubles = {parameter: _double(parameter) for parameter in wanted}
    state: defaultdict[Tensor, Any] = defaultdict(dict)
    state.update({doubles[p]: copy.deepcopy(optimizer.state.get(p, {})) for p in wanted})
    # The memo swaps in the doubles, and keeps all other weights and state from being copied.
    memo: dict[int, Any] = {id(optimizer.state): state, id(vars(optimizer)["_attachment"]): None}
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
    return {parameter: twin.state[double] for parameter, double in doubles.items()}


def _double(parameter: Tensor) -> Tensor:
    double = parameter.detach().clone().requires_grad_()
    vars(double).update(vars(parameter))
    with torch.enable_grad():
        double.grad = double * 0  # with a graph, which second-order optimizers differentiate
    return double
