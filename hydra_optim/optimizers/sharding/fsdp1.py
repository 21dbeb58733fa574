"""FSDP1, under which a rank holds a flat piece of each parameter, or none of it."""

import contextlib
import itertools
import math
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager

import torch
import torch.distributed as dist
from torch import Tensor
from torch.optim import Optimizer

from hydra_optim.config.errors import ConfigError
from hydra_optim.config.parsing import mistake
from hydra_optim.config.schema import OptimConfig
from hydra_optim.kernels import foreach
from hydra_optim.kernels.rounding import HALF
from hydra_optim.kernels.tensors import from_every_rank, kind_of
from hydra_optim.optimizers.groups import Group, parameters, tensors_in
from hydra_optim.optimizers.sharding.interface import Sharding, obstacle_to_flat_pieces, resharded
from hydra_optim.planning.traits import Traits
from hydra_optim.selection.model.inventory import Inventory
from hydra_optim.selection.model.wrappers import fsdp1_wrappers


class Fsdp1(Sharding):
    keeps_shapes = False

    def is_in_use(self, groups: Sequence[Group]) -> bool:
        distributed = dist.is_available() and dist.is_initialized()
        return distributed and any(map(_is_flat, tensors_in(groups)))

    def obstacle(self, name: str, traits: Traits, tensors: Sequence[Tensor]) -> str | None:
        return obstacle_to_flat_pieces("FSDP1", name, traits)

    def check_config(self, config: OptimConfig, tensors: Sequence[Tensor]) -> None:
        half = any(_is_flat(weight) and weight.dtype in HALF for weight in tensors)
        if half and config.weight_average.decay is not None and config.weight_rounding != "master":
            fix = (
                "FSDP1 can only save state of one dtype, and the average of half-precision weights "
                "is fp32. Set weight_rounding=master, or use FSDP2."
            )
            raise mistake("weight_average.decay", config.weight_average.decay, fix)

    def holds(self, weight: Tensor) -> bool:
        return weight.numel() > 0 or not _is_flat(weight)

    def gradient_norm(self, groups: Sequence[Group], norm_type: float) -> Tensor:
        """The norm is never None here, since the other ranks wait for this one."""
        weights = tensors_in(groups)
        grads = [weight.new_zeros(1) if weight.grad is None else weight.grad for weight in weights]
        kinds = (list(alike) for _, alike in itertools.groupby(grads, kind_of))
        norms = torch.cat([foreach.norms(alike, norm_type).double() for alike in kinds])
        whole = self.whole_norms(norms[:, None], weights, groups, norm_type)
        total: Tensor = torch.linalg.vector_norm(whole, norm_type)
        return total.float()

    def whole_norms(
        self, norms: Tensor, weights: list[Tensor], groups: Sequence[Group], norm_type: float = 2
    ) -> Tensor:
        held = norms.new_tensor([[weight.numel()] for weight in weights], dtype=torch.float64)
        own = torch.cat([held, norms.double()], 1)
        # None is all ranks, for a wrapper that is around the model that we were given.
        ranks = next((wrapper.process_group for wrapper in fsdp1_wrappers(self.model())), None)
        table = from_every_rank(own, ranks)

        # Ignored modules, NO_SHARD and HYBRID_SHARD leave an element on several ranks.
        sizes = self._whole_sizes(groups)
        wholes = held.new_tensor([[sizes.get(id(weight), weight.numel())] for weight in weights])
        replicas = (table[..., :1].sum(0) / wholes).nan_to_num(1)
        whole: Tensor = torch.linalg.vector_norm(table[..., 1:], norm_type, dim=0)
        return whole / replicas ** (1 / norm_type)

    def _whole_sizes(self, groups: Sequence[Group]) -> dict[int, int]:
        if all("param_shapes" in group for group in groups):
            shapes = [shape for group in groups for shape in group["param_shapes"]]
            return dict(zip(map(id, tensors_in(groups)), map(math.prod, shapes), strict=True))
        model = self.model()
        found = [] if model is None else Inventory(model).parameters
        return {id(parameter.tensor): math.prod(parameter.shape) for parameter in found}

    @contextlib.contextmanager
    def other_weights(
        self, optimizer: Optimizer, change: AbstractContextManager[None]
    ) -> Iterator[None]:
        # After a forward pass the wrapper keeps a whole copy, and only it can drop that.
        model = self.model()
        wrapped = {weight for wrapper in fsdp1_wrappers(model) for weight in wrapper.parameters()}
        if any(_is_flat(weight) and weight not in wrapped for weight in parameters(optimizer)):
            raise ConfigError(
                "FSDP1 wrapped the model after the optimizer was built, so training would go on "
                "with the evaluation weights. Wrap or prepare the model first, and build the "
                "optimizer on the wrapped model."
            )
        with resharded(self.model, change):
            yield


def _is_flat(weight: Tensor) -> bool:
    return getattr(weight, "_fsdp_flattened", False)
