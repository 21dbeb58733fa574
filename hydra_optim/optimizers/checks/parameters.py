"""Notices parameters that the model trains with and the optimizer does not hold."""

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from hydra_optim.config.errors import some, warn
from hydra_optim.kernels.tensors import local
from hydra_optim.optimizers.groups import Group, parameters
from hydra_optim.selection.model.wrappers import bare_name

STEPS_BETWEEN_LOOKS = 48
"""A warning needs two looks at the model, so it comes within 96 steps."""


class ParameterWatch:
    """A parameter is untrained if it gets gradients and stays as it is from one look to the next.

    Being outside our groups proves nothing: a second optimizer or an engine may update it.
    """

    def __init__(self) -> None:
        self._suspects: dict[tuple[str, int], tuple[int, float]] = {}
        self._settled: set[tuple[str, int]] = set()

    def look(self, model: nn.Module, optimizer: Optimizer) -> None:
        held = set(map(id, parameters(optimizer)))
        outside = {
            (name, id(parameter)): parameter
            for name, parameter in model.named_parameters()
            if id(parameter) not in held and parameter.requires_grad
        }
        untrained = []
        for key, parameter in outside.items():
            if key in self._settled or not _has_gradient(parameter):
                continue
            fingerprint = fingerprint_of(parameter)
            if key not in self._suspects:
                self._suspects[key] = fingerprint
            elif self._suspects.pop(key) == fingerprint:
                untrained.append(bare_name(key[0]))
            else:
                self._settled.add(key)
        if untrained:
            self._settled |= outside.keys()
            warn(
                f"Nothing trains {some(untrained)}. They were added, replaced or unfrozen after "
                "the optimizer was built. Call hydra_optim.replan(optimizer, model, cfg) after "
                "such a change, or in Lightning call use_optim again."
            )


def refuse_replaced(model: nn.Module, groups: list[Group]) -> None:
    current = set(model.parameters())
    stale = [
        name
        for group in groups
        for name, parameter in zip(group["param_names"], group["params"], strict=True)
        if parameter.grad is None and parameter not in current
    ]
    if stale:
        raise RuntimeError(
            f"The model has replaced {some(stale)} since the optimizer was built, so training "
            "would not reach them. Build the optimizer after fully_shard or any such change, "
            "and before the first forward pass."
        )


def _has_gradient(parameter: Tensor) -> bool:
    gradient = parameter.grad
    return gradient is not None and (gradient.is_sparse or bool(local(gradient).any()))


def fingerprint_of(parameter: Tensor) -> tuple[int, float]:
    # The version misses updates through `.data`, and the norm misses very small ones.
    return parameter._version, float(torch.linalg.vector_norm(local(parameter.detach()) * 1.0))
