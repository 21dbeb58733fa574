"""FSDP2 and tensor parallelism, whose DTensors know their whole shape and their ranks."""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import Any

import torch.distributed as dist
from torch import Tensor
from torch.optim import Optimizer

from hydra_optim.kernels.tensors import across_shards, is_sharded, local
from hydra_optim.optimizers.groups import Group, tensors_in
from hydra_optim.optimizers.sharding.interface import Sharding, cannot_work, resharded
from hydra_optim.optimizers.sharding.owners import Owners
from hydra_optim.planning.traits import Traits


class Fsdp2(Sharding):
    def is_in_use(self, groups: Sequence[Group]) -> bool:
        if not (dist.is_available() and dist.is_initialized()):
            return False
        one_of_each_type = {type(tensor): tensor for tensor in tensors_in(groups)}
        return any(map(is_sharded, one_of_each_type.values()))

    def obstacle(self, name: str, traits: Traits, tensors: Sequence[Tensor]) -> str | None:
        if traits.needs_whole_tensors and not traits.steps_each_matrix:
            return cannot_work(name, "it needs each tensor whole", "DDP")
        if traits.needs_plain_tensors:
            return cannot_work(name, "its kernels take no DTensor", "torchao.optim.AdamW8bit")
        if traits.needs_one_tensor_kind and not all(map(is_sharded, tensors)):
            return cannot_work(name, "only some of its tensors are sharded", "DDP")
        return None

    def class_flags(self, tensors: Sequence[Tensor]) -> dict[str, Any]:
        # torch's multi-tensor code fails on a mixture of sharded and plain tensors.
        return {} if all(map(is_sharded, tensors)) else {"fused": None, "foreach": False}

    def whole_norms(
        self, norms: Tensor, weights: list[Tensor], groups: Sequence[Group], norm_type: float = 2
    ) -> Tensor:
        return across_shards(norms, weights[0], norm_type)

    def owners(self, weight: Tensor, is_stack: bool) -> Owners:
        return Owners.of(weight, is_stack) if is_sharded(weight) else Owners()

    def gathered(self, tensor: Any, by_matrix: bool) -> Tensor:
        if not _gathers(tensor, by_matrix):
            return local(tensor)
        whole: Tensor = tensor.to(tensor.device_mesh.device_type).full_tensor()  # from CPU offload
        return whole

    def store_gathered(self, whole: Tensor, tensor: Any, by_matrix: bool) -> None:
        if _gathers(tensor, by_matrix):
            everywhere = type(tensor).from_local(whole, tensor.device_mesh)
            whole = local(everywhere.redistribute(placements=tensor.placements))
        local(tensor).copy_(whole)

    def other_weights(
        self, optimizer: Optimizer, change: AbstractContextManager[None]
    ) -> AbstractContextManager[None]:
        return resharded(self.model, change)


def _gathers(tensor: Any, by_matrix: bool) -> bool:
    """Whether to gather it. There is no need if each rank has whole experts of a stack."""
    if not is_sharded(tensor):
        return False
    by_expert = all(place.is_replicate() or place.is_shard(0) for place in tensor.placements)
    return not (by_matrix and by_expert and len(tensor) % tensor.device_mesh.size() == 0)
