"""What our LAMB and NovoGrad and our subclasses of apex have in common: torch's kind of state."""

from typing import Any, ClassVar

import torch
from torch.optim import Optimizer

from hydra_optim.kernels.rounding import widened
from hydra_optim.optimizers.state.apex_checkpoints import to_torch_format


class FusedOptimizer(Optimizer):
    """Keeps everything that it learns per parameter, so that a checkpoint can follow names."""

    fp32_keys: ClassVar[tuple[str, ...]] = ()
    """State that is fp32 also for a half-precision parameter."""

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Load as torch does, but do not round all state to the parameter's dtype."""
        final: dict[str, Any] = {}

        def restore_precision(_: Optimizer) -> None:
            for saved, group in zip(final["param_groups"], self.param_groups, strict=True):
                for index, param in zip(saved["params"], group["params"], strict=True):
                    state = final["state"].get(index, {})
                    for key in state.keys() & self.fp32_keys:
                        exact = state[key].to(param.device, widened(param.dtype), copy=True)
                        self.state[param][key] = exact
                    if param.dtype == torch.float16:  # see `kernels.moment_dtype`
                        for key in (key for key in state if _is_bf16(state[key])):
                            self.state[param][key] = state[key].to(param.device, copy=True)
                for key, default in self.defaults.items():
                    group.setdefault(key, default)  # Another back end's groups have other keys.

        # Innermost, so that we see what other hooks made of the checkpoint, and they our result.
        with (
            self.register_load_state_dict_pre_hook(lambda _, loaded: final.update(loaded)),
            self.register_load_state_dict_post_hook(restore_precision, prepend=True),
        ):
            # Not `super()`: that may be apex's loader, which expects state in the groups.
            Optimizer.load_state_dict(self, to_torch_format(state_dict))


def _is_bf16(value: object) -> bool:
    return isinstance(value, torch.Tensor) and value.dtype == torch.bfloat16
