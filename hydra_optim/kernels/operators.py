"""torch's private operators on lists of tensors. They only make us faster, so any may be gone."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from hydra_optim import private_api


def _or_one_by_one(path: str, method: Callable[..., Tensor]) -> Callable[..., list[Tensor]]:
    def operator(tensors: Sequence[Tensor], *others: Any, **options: Any) -> Any:
        if together := private_api.optional(path):
            return together(tensors, *others, **options)
        lists = [x if isinstance(x, list | tuple) else [x] * len(tensors) for x in others]
        return [method(*row, **options) for row in zip(tensors, *lists, strict=True)]

    return operator


add_ = _or_one_by_one("torch:_foreach_add_", Tensor.add_)
addcmul_ = _or_one_by_one("torch:_foreach_addcmul_", Tensor.addcmul_)
clamp_max_ = _or_one_by_one("torch:_foreach_clamp_max_", Tensor.clamp_max_)
clamp_min_ = _or_one_by_one("torch:_foreach_clamp_min_", Tensor.clamp_min_)
copy_ = _or_one_by_one("torch:_foreach_copy_", Tensor.copy_)
lerp_ = _or_one_by_one("torch:_foreach_lerp_", Tensor.lerp_)
mul = _or_one_by_one("torch:_foreach_mul", Tensor.mul)
mul_ = _or_one_by_one("torch:_foreach_mul_", Tensor.mul_)
norm = _or_one_by_one("torch:_foreach_norm", torch.linalg.vector_norm)


def fused(name: str) -> Any:
    """torch's fused step for "adam", "adamw" or "sgd", or None if torch no longer has it."""
    paths = {
        "adam": "torch:_fused_adam_",
        "adamw": "torch:_fused_adamw_",
        "sgd": "torch:_fused_sgd_",
    }
    return private_api.optional(paths[name])
