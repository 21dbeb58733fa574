"""Muon on shards: the results of one process, with each matrix orthogonalised on one rank."""

import copy
import warnings

import pytest
import torch
import torch.distributed as dist
from timm.optim import Muon
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

from hydra_optim import OptimWarning, build_optimizer
from hydra_optim.optimizers.update import matrices
from tests.helpers import assert_identical, composed, unit_step, weights
from tests.optimizers.muon_cases import (
    ByHand,
    Products,
    give_gradients,
    gradient,
    iterating_in_fp32,
    mixed_model,
    small_llama,
)
from tests.optimizers.test_muon import HAS_NEWER_TIMM, TORCHS, Subclass, build, states

pytestmark = pytest.mark.slow


def whole(value):
    return value.full_tensor() if isinstance(value, DTensor) else value


def train(model, optimizer, steps):
    for step in steps:
        for name, weight in model.named_parameters():
            weight.grad = None
            if (grad := gradient(name, weight.shape, step)) is not None:
                grad = grad.to(weight.dtype)
                if isinstance(weight, DTensor):
                    everywhere = DTensor.from_local(grad, weight.device_mesh)
                    grad = shards_of(everywhere, weight)
                weight.grad = grad
        optimizer.step()


def shards_of(everywhere, weight):
    if any(hasattr(placement, "split_factor") for placement in weight.placements):
        return distribute_tensor(everywhere.to_local(), weight.device_mesh, weight.placements)
    return everywhere.redistribute(placements=weight.placements)


def contiguous_model():
    model = mixed_model()
    model.conv.to(memory_format=torch.contiguous_format)
    return model


def sharded(model, mesh):
    if mesh.mesh_dim_names == ("dp", "tp"):
        styles = {"square": ColwiseParallel(), "qkv": RowwiseParallel()}
        parallelize_module(model, mesh["tp"], styles)
        mesh = mesh["dp"]
    for name, layer in model.items():
        if name != "conv" or mesh.size() == 4:  # so that there are plain tensors too
            fully_shard(layer, mesh=mesh)
    return model


@iterating_in_fp32()
def check_results(mesh, model, cls, **options):
    by_hand = ByHand(model, cls, **options)
    optimizer = build(sharded(model, mesh), cls, **options)
    with Products() as own:
        train(model, optimizer, range(3))
    with Products() as alone:
        for step in range(3):
            by_hand.step(step)
    found = states(model, optimizer)
    assert found["qkv.weight"]["momentum_buffer"].placements == model.qkv.weight.placements
    found = {n: {key: whole(value) for key, value in entry.items()} for n, entry in found.items()}
    by_hand.check({name: whole(weight) for name, weight in weights(model).items()}, found)
    return own.arithmetic, alone.arithmetic


def check_mesh(mesh):
    own, alone = check_results(mesh, contiguous_model(), Muon)
    if mesh.mesh_dim_names != ("dp", "tp"):
        dist.all_reduce(total := torch.tensor(own))
        assert total == alone
    before, matrices.ROUND = matrices.ROUND, 50
    algo = "adamuon" if HAS_NEWER_TIMM else "muon"
    check_results(mesh, contiguous_model(), Muon, algo=algo, conv_mode="batched", nesterov=True)
    matrices.ROUND = before


def check_rounding(mesh):
    """The random bits go by an element's place in the whole tensor, so replicas stay identical."""
    alone = contiguous_model().bfloat16()
    model = sharded(copy.deepcopy(alone), mesh)
    for each in (alone, model):
        train(each, build(each), range(3))
    assert_identical(
        {name: whole(weight) for name, weight in weights(model).items()}, weights(alone)
    )


def check_rank(rank, count, store):
    warnings.simplefilter("error", OptimWarning)
    dist.init_process_group("gloo", init_method=store, rank=rank, world_size=count)
    line = init_device_mesh("cpu", (count,))
    if count == 4:
        check_mesh(line)
        hsdp = init_device_mesh("cpu", (2, 2), mesh_dim_names=("replicate", "shard"))
        check_mesh(hsdp)
        check_rounding(hsdp)
        check_mesh(init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "tp")))
    else:
        check_results(line, contiguous_model(), Muon)
        check_rounding(line)
        check_results(line, contiguous_model(), Subclass)
        assert share_of_arithmetic(line) <= 1.2 / count
    if TORCHS:  # fewer matrices than ranks, and one with a single row
        torch.manual_seed(0)
        layers = {"qkv": nn.Linear(12, 21, bias=False), "thin": nn.Linear(8, 1, bias=False)}
        check_results(line, nn.ModuleDict(layers), TORCHS)
    dist.destroy_process_group()


@pytest.mark.parametrize("count", [2, 4])
def test_ranks_train_as_one_process_does(tmp_path, count):
    torch.multiprocessing.spawn(check_rank, (count, f"file://{tmp_path}/store"), nprocs=count)


def share_of_arithmetic(mesh):
    model = small_llama()
    give_gradients(model, 0)
    with Products() as alone:
        Muon([weight for weight in model.layers.parameters() if weight.ndim == 2]).step()
    fully_shard(nn.Sequential(model.layers), mesh=mesh)
    optimizer = build_optimizer(model, composed("group=muon"))
    with Products() as own:
        unit_step(model, optimizer)
    return own.arithmetic / alone.arithmetic


def check_fake_ranks(_):
    from torch.testing._internal.distributed.fake_pg import FakeStore

    for shape in [(3,), (8,), (2, 4), (32,)]:
        count, shares = torch.Size(shape).numel(), []
        for rank in range(count):
            dist.init_process_group("fake", store=FakeStore(), rank=rank, world_size=count)
            # DTensor's caches would take an earlier rank's mesh of the same names for this one.
            names = (f"replicate{rank}", f"shard{rank}")[-len(shape) :]
            shares.append(share_of_arithmetic(init_device_mesh("cpu", shape, mesh_dim_names=names)))
            dist.destroy_process_group()
        assert sum(shares) == pytest.approx(1)
        assert max(shares) <= 1.2 / count


def test_no_rank_of_many_has_much_more_than_its_share():
    torch.multiprocessing.spawn(check_fake_ranks, nprocs=1)
