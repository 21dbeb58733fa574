"""Which back end steps a batch. It is chosen anew at each step, from the tensors at hand."""

import enum
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from hydra_optim import kernels
from hydra_optim.kernels import foreach
from hydra_optim.kernels.layouts import by_kind, sharing_memory
from hydra_optim.kernels.rounding import HALF
from hydra_optim.kernels.tensors import is_sharded
from hydra_optim.optimizers.checks import graphs
from hydra_optim.optimizers.groups import parameters
from hydra_optim.optimizers.step_hooks import is_patched
from hydra_optim.optimizers.update import chained
from hydra_optim.optimizers.update.algorithms import Algorithm, algorithm_of
from hydra_optim.optimizers.update.batches import Batch
from hydra_optim.optimizers.update.class_step import class_takes_scale


class Backend(enum.Enum):
    CLASS = "class"
    """The class's own step."""
    MATRICES = "matrices"
    """The class's own step, on one whole matrix at a time."""
    MUON = "muon"
    """torch's matrix products, on all matrices of one shape together."""
    TORCH = "torch"
    """torch's fused kernel for Adam and SGD. For our LAMB and NovoGrad, a chain of such kernels."""
    C = "c"
    TRITON = "triton"
    REFERENCE = "reference"


def choose_backends(
    batches: list[Batch], algorithm: Algorithm, rounding: str, has_work: bool
) -> list[Backend]:
    """The back end for each batch. docs/architecture.md shows this choice as a table.

    Args:
        rounding: `weight_rounding`, with `auto` resolved.
        has_work: Whether clipping, Lookahead or the average has something for the same pass.
    """
    chosen = [_choose(batch, algorithm, rounding, has_work) for batch in batches]
    if algorithm.over_all_batches and Backend.CLASS in chosen:
        # The class takes one norm over all its tensors, so it needs them all, on one device.
        is_split = len(set(chosen)) > 1 or len({batch.device for batch in batches}) > 1
        return list(map(_ours, batches)) if is_split else chosen
    return chosen


def _choose(batch: Batch, algorithm: Algorithm, rounding: str, has_work: bool) -> Backend:
    if algorithm.by_matrix:
        return _for_muon(batch, algorithm, rounding)
    if batch.dtype in HALF and rounding != "nearest":
        return _ours(batch)
    is_plain_fp32 = batch.dtype == torch.float32 and batch.is_dense
    if algorithm.is_ours:
        chains = is_plain_fp32 and _chains_on(batch.device) and not _may_differ_by_rank(batch)
        return Backend.TORCH if chains else _ours(batch)
    # `fused=false` and `foreach` are the user's choice of the class's own code.
    is_open = all(g.get("fused") is not False and g.get("foreach") is None for g in batch.groups)
    saves_a_pass = has_work and is_plain_fp32 and kernels.has_fast_kernels(batch.device)
    if saves_a_pass and is_open and not batch.has_sparse_grads:
        return _ours(batch)
    if algorithm.on_torch and is_plain_fp32 and _suits_fused_kernel(batch):
        return Backend.TORCH
    return Backend.CLASS


def _may_differ_by_rank(batch: Batch) -> bool:
    """Whether only some ranks may have gaps in their shards, as torch 2.6 leaves in uneven columns.

    LAMB's and NovoGrad's back ends exchange norms in different ways, so all ranks need the same.
    """
    first: Any = batch.weights[0]
    return is_sharded(first) and any(
        weight.shape[place.dim] % first.device_mesh.size(axis)
        for axis, place in enumerate(first.placements)
        if place.is_shard() and place.dim > 0
        for weight in batch.weights
    )


def _for_muon(batch: Batch, algorithm: Algorithm, rounding: str) -> Backend:
    needs_help = batch.is_cut or is_sharded(batch.weights[0])
    by_class = Backend.MATRICES if needs_help else Backend.CLASS
    if algorithm.passes is None or not batch.dtype.is_floating_point:
        return by_class
    if batch.dtype in HALF and rounding != "nearest":
        return Backend.MUON
    if graphs.is_capturing() or is_patched(type(batch.optimizer).step):
        return by_class
    return Backend.CLASS if batch.falls_back and not needs_help else Backend.MUON


def _ours(batch: Batch) -> Backend:
    return Backend(kernels.backend_on(batch.device))


def _suits_fused_kernel(batch: Batch) -> bool:
    """Whether we can call torch's fused kernel directly, with the result that the class gets."""
    for group in batch.groups:
        if not group.get("fused") or group.get("dampening") or isinstance(group["lr"], Tensor):
            return False
    if "grad_scale" in vars(batch.optimizer) or is_patched(type(batch.optimizer).step):
        return False
    if graphs.is_capturing():
        return False  # the class knows which of its options a CUDA graph allows
    # On a CPU it takes one tensor after the other.
    races = batch.device.type != "cpu" and sharing_memory(batch.params)
    has_kernel = batch.device.type in ("cpu", "cuda") and foreach.has_fused_operators()
    return has_kernel and not races and batch.has_alike_grads


def _chains_on(device: torch.device) -> bool:
    has_operators = device.type in ("cpu", "cuda") and foreach.has_fused_operators()
    return has_operators and not kernels.has_fast_kernels(device)


def skips_on_device(optimizer: Optimizer, rounding: str) -> bool:
    """Whether its back ends can skip a step by a flag on the GPU, with no wait for the host.

    This is only a forecast, for speed. A back end that cannot skip waits for the flag.
    """
    algorithm, by_class = algorithm_of(optimizer), class_takes_scale(optimizer)
    if algorithm is None or algorithm.passes is None or algorithm.counts_on_host:
        return by_class
    weights = [kind[0] for kind in by_kind(parameters(optimizer))]
    if algorithm.is_ours:
        return chained.can_skip(optimizer) or not any(_chains_on(w.device) for w in weights)
    return by_class or (rounding != "nearest" and all(w.dtype in HALF for w in weights))
