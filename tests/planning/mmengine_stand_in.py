"""Stand-ins for mmengine's wrapper and schedulers, written from what its 0.10.7 was seen to do."""

import torch


class OptimWrapper:
    """It is no `Optimizer`, and shows one group more than the optimizer has."""

    __module__ = "mmengine.optim"

    def __init__(self, optimizer, clip_grad=None):
        self.optimizer, self.defaults = optimizer, optimizer.defaults
        self.clip_grad_kwargs = clip_grad
        self.extra = {"params": torch.zeros(1), **optimizer.defaults}

    @property
    def param_groups(self):
        return [*self.optimizer.param_groups, self.extra]


class Scaling:
    """Multiplies one value by `factor` at each of its calls from `begin` to before `end`."""

    def __init__(self, optimizer, key, factor, by_epoch, begin=1, end=10**9):
        self.optimizer, self.key, self.factor = optimizer, key, factor
        self.by_epoch, self.calls, self._global_step = by_epoch, range(begin, end), 0
        for group in optimizer.param_groups:
            if key == "momentum" and "betas" in group:
                group[key] = group["betas"][0]
            group.setdefault(f"initial_{key}", group[key])

    def step(self):
        self._global_step += 1
        for group in self.optimizer.param_groups if self._global_step in self.calls else ():
            group[self.key] *= self.factor
            if "betas" in group and self.key == "momentum":
                group["betas"] = (group["momentum"], group["betas"][1])
