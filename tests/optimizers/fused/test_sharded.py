"""The native paths on two ranks, with uneven and empty shards, against the whole tensors."""

import datetime
import math

import pytest
import torch
import torch.distributed as dist
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor

from hydra_optim.kernels import foreach
from hydra_optim.optimizers import fused
from hydra_optim.optimizers.fused import availability
from hydra_optim.optimizers.update import backends

LAYOUTS = [
    ((5, 3), Shard(0)),
    ((1, 4), Shard(0)),
    ((4, 7), Shard(1)),
    ((6,), Replicate()),
    ((3,), None),
]


def tensors(seed, mesh=None):
    generator = torch.Generator().manual_seed(seed)
    whole = [(torch.randn(shape, generator=generator), place) for shape, place in LAYOUTS]
    return [distribute_tensor(t, mesh, [place]) if mesh and place else t for t, place in whole]


def gathered(parts):
    return [part.full_tensor() if isinstance(part, DTensor) else part for part in parts]


def trained(factory, options, mesh):
    params = [torch.nn.Parameter(tensor) for tensor in tensors(0, mesh)]
    optimizer = factory(params, lr=0.1, weight_decay=0.1, **options)
    for step in range(1, 4):
        optimizer.load_state_dict(optimizer.state_dict())
        for param, grad in zip(params, tensors(step, mesh), strict=True):
            param.grad = grad
        optimizer.step()
    return gathered(params)


def check_rank(rank, rendezvous):
    torch.set_num_threads(1)
    timeout = datetime.timedelta(seconds=60)
    dist.init_process_group("gloo", rendezvous, timeout, world_size=2, rank=rank)
    mesh = dist.init_device_mesh("cpu", (2,))
    sharded = tensors(0, mesh)
    assert foreach.can_fuse(sharded[:2], "adam")
    assert not foreach.can_fuse(sharded[:-1], "sgd") and not foreach.can_fuse(sharded, "adam")
    assert "sharded" in availability.unsuitable("FusedAdam", sharded)

    for on_host in True, False:
        foreach._on_host = lambda tensor, answer=on_host: answer
        backends._chains_on = lambda device, answer=not on_host: answer
        for factory, options in [
            (fused.fused_adam, {}),
            (fused.fused_sgd, {"momentum": 0.9}),
            (fused.fused_lamb, {}),
            (fused.fused_novograd, {}),
            (fused.fused_novograd, {"norm_type": 0, "reg_inside_moment": True}),
        ]:
            torch.testing.assert_close(
                trained(factory, options, mesh), trained(factory, options, None)
            )

        grads, whole = tensors(1, mesh), tensors(1)
        grads.append(
            DTensor.from_local(torch.tensor([3.0, -1.0][rank : rank + 1]), mesh, [Partial()])
        )
        whole.append(torch.tensor([2.0]))
        for order in 1, 2, math.inf:
            norm = foreach.total_norm(grads, order)
            assert type(norm) is torch.Tensor
            assert norm == pytest.approx(torch.cat([t.flatten() for t in whole]).norm(order))
        foreach.scale_(grads, torch.tensor(0.5))
        foreach.clamp_(grads, 0.4)
        torch.testing.assert_close(gathered(grads), [(t / 2).clamp(-0.4, 0.4) for t in whole])

        if rank == 1:
            grads[0].to_local()[0] = math.nan
        assert foreach.total_norm(grads, math.inf).isnan()
    dist.destroy_process_group()


def test_two_ranks(tmp_path):
    torch.multiprocessing.spawn(check_rank, (f"file://{tmp_path}/store",), nprocs=2)
