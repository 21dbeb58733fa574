"""How a tensor lies in memory, and across ranks."""

import functools
import sys
from collections.abc import Hashable
from typing import Any

import torch
from torch import Tensor

from hydra_optim import private_api

PLAIN = frozenset({Tensor, torch.nn.Parameter})
"""The types whose memory a kernel may read directly."""


def is_sharded(tensor: Tensor) -> bool:
    """Whether this is a DTensor, as FSDP2 and tensor parallelism make them."""
    # Importing the module takes a second, and until someone has, there is no DTensor.
    module = sys.modules.get("torch.distributed.tensor")
    is_dtensor = module is not None and isinstance(tensor, module.DTensor)
    return is_dtensor and private_api.check("dtensor_parts")


def local(tensor: Tensor) -> Tensor:
    """This rank's part of a tensor, sharing its memory."""
    part: Tensor = getattr(tensor, "_local_tensor", tensor)
    return part


@torch.no_grad()
def copy_local_(target: Tensor, values: Tensor) -> None:
    """Copy this rank's part, with no communication."""
    local(target).copy_(local(values))


def across_shards(local_norms: Tensor, like: Tensor, norm_type: float) -> Tensor:
    """Turn norms of this rank's shards into norms of the whole tensors, all sharded as `like`."""
    if not is_sharded(like):
        return local_norms
    sharded: Any = like
    for axis, placement in enumerate(sharded.placements):
        if not placement.is_replicate():
            everyones = from_every_rank(local_norms, sharded.device_mesh.get_group(axis))
            local_norms = torch.linalg.vector_norm(everyones, norm_type, dim=0)
    return local_norms


def from_every_rank(values: Tensor, group: Any) -> Tensor:
    """A stack of each rank's values. Gathered, since a reduction by maximum may drop a NaN."""
    # Under CPU offload they are on the host, and a group may have only NCCL.
    backends = torch.distributed.get_backend_config(group).split(",")
    device_types = [backend.partition(":")[0] for backend in backends]
    own = values if values.device.type in device_types else values.to(device_types[0])
    everyone = [torch.empty_like(own) for _ in range(torch.distributed.get_world_size(group))]
    torch.distributed.all_gather(everyone, own, group)
    return torch.stack(everyone).to(values.device)


def shard_offset(tensor: Tensor) -> int:
    """Where this rank's first element stands in the whole tensor, in row-major order."""
    if type(tensor) is torch.nn.Parameter or not is_sharded(tensor):
        return 0
    sharded: Any = tensor
    return _offset(sharded.shape, sharded.device_mesh, sharded.placements)


@functools.cache
def _offset(shape: torch.Size, mesh: Any, placements: Any) -> int:
    from torch.distributed.tensor._utils import compute_local_shape_and_global_offset

    _, corner = compute_local_shape_and_global_offset(shape, mesh, placements)
    return sum(index * shape[axis + 1 :].numel() for axis, index in enumerate(corner))


def kind_of(tensor: Tensor) -> Hashable:
    """Tensors of one kind can share a kernel launch and a collective."""
    if type(tensor) in PLAIN or not is_sharded(tensor):
        return tensor.device, tensor.dtype
    sharded: Any = tensor
    return tensor.device, tensor.dtype, sharded.device_mesh, sharded.placements


def is_dense(tensor: Tensor) -> bool:
    """Whether the elements fill one block of memory, in whatever order."""
    if tensor.layout != torch.strided:
        return False
    if tensor.is_contiguous():
        return True
    filled = 1
    for stride, length in sorted(zip(tensor.stride(), tensor.shape, strict=True)):
        if length > 1 and stride != filled:
            return False
        filled *= length
    return True


def fits_its_storage(tensor: Tensor) -> bool:
    """False if its memory has been freed, as FSDP leaves its views, or shrunk."""
    span = tensor.numel()
    if not span:
        return True
    if not tensor.is_contiguous():
        span = 1 + sum((n - 1) * gap for n, gap in zip(tensor.shape, tensor.stride(), strict=True))
    end = int(tensor.storage_offset()) + span
    return end * tensor.itemsize <= tensor.untyped_storage().nbytes()


def laid_out(tensor: Tensor, like: Tensor) -> Tensor:
    """The tensor or, if need be, a copy whose elements lie in memory in the order of `like`."""
    if local(tensor).stride() == local(like).stride():
        return tensor
    return torch.empty_like(like, dtype=tensor.dtype).copy_(tensor)


def in_memory_order(tensor: Tensor) -> Tensor:
    return tensor.permute(sorted(range(tensor.ndim), key=tensor.stride, reverse=True))
