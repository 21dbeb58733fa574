"""FSDP1, under which a rank holds a flat piece of each parameter, or none of it."""

import itertools
import math
from collections.abc import Collection

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.optim import Optimizer

from hydra_optim.config.errors import ConfigError
from hydra_optim.kernels import foreach
from hydra_optim.kernels.tensors import kind_of
from hydra_optim.optimizers.groups import parameters
from hydra_optim.selection.model.wrappers import fsdp1_wrappers


def is_flat(weight: Tensor) -> bool:
    return getattr(weight, "_fsdp_flattened", False)


def is_elsewhere(weight: Tensor) -> bool:
    return is_flat(weight) and weight.numel() == 0


def are_in(parts: Collection[Optimizer]) -> bool:
    return (
        dist.is_available()
        and dist.is_initialized()
        and any(is_flat(weight) for part in parts for weight in parameters(part))
    )


def total_norm(parts: Collection[Optimizer], model: nn.Module | None, norm_type: float) -> Tensor:
    """The norm of the whole model's gradients, the same on every rank."""
    groups = [group for part in parts for group in part.param_groups]
    weights = [weight for group in groups for weight in group["params"]]
    grads = [weight.new_zeros(1) if weight.grad is None else weight.grad for weight in weights]
    norms = torch.cat(
        [
            foreach.norms(list(alike), norm_type).double()
            for _, alike in itertools.groupby(grads, kind_of)
        ]
    )
    own = torch.stack([norms, norms.new_tensor([weight.numel() for weight in weights])])

    # None is all ranks, for a wrapper that is around the model that we were given.
    ranks = next((wrapper.process_group for wrapper in fsdp1_wrappers(model)), None)
    own = own.cuda() if dist.get_backend(ranks) == "nccl" else own  # from CPU offload
    # Gathered, not reduced: a reduction by maximum may drop a NaN.
    everyone = [torch.empty_like(own) for _ in range(dist.get_world_size(ranks))]
    dist.all_gather(everyone, own, ranks)
    norms, held = torch.stack(everyone).to(norms.device).unbind(1)

    # Ignored modules, NO_SHARD and HYBRID_SHARD leave an element on several ranks.
    sizes = [math.prod(shape) for group in groups for shape in group["param_shapes"]]
    replicas = (held.sum(0) / held.new_tensor(sizes)).nan_to_num(1)
    total: Tensor = torch.linalg.vector_norm(norms / replicas ** (1 / norm_type), norm_type)
    return total.float()


def require_wrapper(optimizer: Optimizer, model: nn.Module | None) -> None:
    """For replacing weights: after a forward pass the wrapper keeps a whole copy, and reuses it."""
    if are_in([optimizer]):
        wrapped = {weight for wrapper in fsdp1_wrappers(model) for weight in wrapper.parameters()}
        if any(is_flat(weight) and weight not in wrapped for weight in parameters(optimizer)):
            raise ConfigError(
                "FSDP1 wrapped the model after the optimizer was built, and would go on with the "
                "evaluation weights. Wrap or prepare the model first, and build on the wrapper."
            )
