"""Each group's lr, gradient norm and update-to-weight ratio: they show whether a ratio is right."""

from collections.abc import Callable, Iterable

import torch
from torch.optim import Optimizer

Norm = Callable[[Iterable[torch.Tensor]], float]


class StepProbe:
    """Made just before an optimizer step and read after it. Holds a copy of the weights."""

    def __init__(self, optimizer: Optimizer, loss_scale: float, norm: Norm) -> None:
        self._norm = norm
        self._values = {
            f"lr/{group['name']}": float(group["lr"])
            for group in optimizer.param_groups
            if group["lr"] is not None  # Adafactor can choose its own
        }
        self._groups = [group for group in optimizer.param_groups if not group.get("frozen")]
        self._before = [[p.detach().clone() for p in group["params"]] for group in self._groups]
        self._grad_norms = [
            self._norm(p.grad for p in group["params"] if p.grad is not None) / loss_scale
            for group in self._groups
        ]

    def read(self) -> dict[str, float]:
        values = self._values | {"grad_norm": sum(n**2 for n in self._grad_norms) ** 0.5}
        for group, before, norm in zip(self._groups, self._before, self._grad_norms, strict=True):
            values[f"grad_norm/{group['name']}"] = norm
            update = self._norm(p - old for p, old in zip(group["params"], before, strict=True))
            if weight := self._norm(before):
                values[f"update_ratio/{group['name']}"] = update / weight
        return values
