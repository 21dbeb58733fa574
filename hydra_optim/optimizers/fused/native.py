"""LAMB and NovoGrad with apex's arithmetic, and without apex."""

from typing import Any

from hydra_optim.optimizers.fused.arguments import check_group
from hydra_optim.optimizers.fused.base import FusedOptimizer
from hydra_optim.optimizers.groups import Closure, Group
from hydra_optim.optimizers.step_inputs import StepInputs
from hydra_optim.optimizers.update.route import Update


class _Native(FusedOptimizer):
    def __init__(self, params: Any, settings: dict[str, Any], defaults: dict[str, Any]) -> None:
        self.settings = settings
        super().__init__(params, defaults)

    @property
    def whole_optimizer_settings(self) -> dict[str, Any]:
        return dict(self.settings)

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "settings": self.settings}

    def add_param_group(self, param_group: Group) -> None:
        check_group(param_group, self.settings)
        super().add_param_group(param_group)

    def step(self, closure: Closure | None = None, inputs: StepInputs | None = None) -> Any:
        return Update(self, inputs or StepInputs()).run(closure)


class NativeLamb(_Native):
    """LAMB (You et al. 2020, arXiv:1904.00962), as apex's `FusedLAMB` computes it.

    With all gradients clipped together to `max_grad_norm`:

        update = adam(grad) + weight_decay * param
        param -= lr * |param| / |update| * update

    The ratio of norms is 1 if either is 0, and for a group with no decay unless `use_nvlamb`.
    """


class NativeNovoGrad(_Native):
    """NovoGrad (Ginsburg et al. 2019, arXiv:1905.11286), as apex's `FusedNovoGrad` computes it.

    With `n` a running norm of the tensor's gradient, and it and `m` corrected for bias:

        m = beta1 * m + (1 - beta1) * grad
        param -= lr * (m / (n + eps) + weight_decay * param)

    `reg_inside_moment` is the paper's form: `m` averages `grad / (n + eps) + weight_decay * param`.
    """

    fp32_keys = ("exp_avg_norm",)
