"""What a GPU's run needs of memory, process groups and CUDA graphs, shown without one."""

import pytest
import torch
import torch.distributed as dist
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict

import hydra_optim
from hydra_optim.kernels.tensors import from_every_rank
from hydra_optim.optimizers.checks import graphs
from hydra_optim.optimizers.monitor import update_norms
from tests.helpers import (
    Net,
    build,
    composed,
    leaves_unchanged,
    loss_at,
    model_of,
    train,
    unit_step,
)

pytestmark = pytest.mark.filterwarnings("error::hydra_optim.OptimWarning")


@pytest.mark.skipif(not torch.backends.cuda.is_built(), reason="needs fake CUDA tensors")
@pytest.mark.skipif(torch.__version__ < "2.7", reason="this torch needs a driver for them")
@pytest.mark.parametrize(
    ("backends", "used"), [("cuda:nccl", "cuda"), ("cpu:gloo,cuda:nccl", "cpu")]
)
def test_norms_from_cpu_offload_travel_on_a_device_that_the_group_has(backends, used, monkeypatch):
    seen = []
    monkeypatch.setattr(dist, "get_backend_config", lambda group: backends)
    monkeypatch.setattr(dist, "get_world_size", lambda group: 2)
    monkeypatch.setattr(dist, "all_gather", lambda all_, own, group: seen.extend([*all_, own]))
    with FakeTensorMode():
        everyones = from_every_rank(torch.ones(3), None)
    assert [tensor.device.type for tensor in seen] == [used] * 3
    assert (everyones.device.type, everyones.shape) == ("cpu", (2, 3))


@pytest.mark.parametrize("stages", [(), ("weight_average.decay=0.9", "group=muon")])
def test_a_distributed_load_makes_no_second_copy_of_the_state(stages):
    (model, optimizer), source = build(*stages), build(*stages)
    train(*source, range(2))
    weights, template = get_state_dict(model, optimizer)
    saved = get_state_dict(*source)[1]
    for name, entry in template["state"].items():  # in place, as the loader fills it
        for key, tensor in entry.items():
            if isinstance(tensor, torch.Tensor):
                tensor.copy_(saved["state"][name][key])
    template["param_groups"] = saved["param_groups"]
    set_state_dict(model, optimizer, model_state_dict=weights, optim_state_dict=template)
    for name, weight in model.named_parameters():
        for key in optimizer.state[weight].keys() - {"step", "use_muon"}:
            assert optimizer.state[weight][key] is template["state"][name][key]


def test_the_monitor_keeps_only_a_sample_of_large_weights_on_a_gpu(monkeypatch):
    monkeypatch.setattr(update_norms, "_ROOMY", ())
    torch.manual_seed(0)
    model, optimizer = build("group=none", model=model_of({"w": [1024, 1024]}).bfloat16())
    monitor, held = hydra_optim.Monitor(model, optimizer, every=1), []
    optimizer.register_step_pre_hook(lambda *_: held.extend(monitor._norms._copies.values()))
    model.w.grad = torch.randn_like(model.w)
    optimizer.step()
    assert held[0].untyped_storage().nbytes() < model.w.nbytes / 50
    moved = (model.w.detach().float() - 1).norm().item() / 1024
    assert monitor.metrics["update_ratio/default"] == pytest.approx(moved, rel=0.03)


@pytest.mark.parametrize(
    ("overrides", "dtype", "fixed"),
    [
        ((), torch.bfloat16, "random bits"),
        (("optimizer=fusedlamb",), torch.float32, "present lr"),
        (("schedule=cosine",), torch.float32, "present lr"),
        (("+group.late={select:{name:stem},freeze_until:5}",), torch.float32, "timed freezes"),
        (("lookahead.k=2",), torch.float32, "between two syncs"),
        (("grad_clip.norm=1",), torch.float32, "skipped steps"),
        (("weight_average.decay=0.9", "weight_average.warmup=true"), torch.float32, "decay"),
    ],
)
def test_a_step_that_a_cuda_graph_would_fix_is_refused(overrides, dtype, fixed, monkeypatch):
    model, optimizer = build(*overrides, model=Net().to(dtype))
    scheduler = hydra_optim.build_scheduler(optimizer, composed(*overrides), 10)
    train(model, optimizer, [0], scheduler)
    loss_at(model, 1).backward()
    monkeypatch.setattr(graphs, "is_capturing", lambda: True)
    with leaves_unchanged(model, optimizer), pytest.raises(RuntimeError, match=f"graph.*{fixed}"):
        optimizer.step()


def test_torchs_own_step_with_a_tensor_lr_can_be_captured(monkeypatch):
    model, cfg = model_of({"w": [1]}), {"optimizer": {"_target_": torch.optim.SGD, "lr": 0.5}}
    optimizer = hydra_optim.build_optimizer(model, cfg)
    optimizer.param_groups[0]["lr"] = torch.tensor(0.5)
    scheduler = hydra_optim.build_scheduler(optimizer, {"schedule": {"kind": "linear"}}, 2)
    monkeypatch.setattr(graphs, "is_capturing", lambda: True)
    for _ in range(2):
        unit_step(model, optimizer)
        scheduler.step()
    assert model.w.item() == 0.25
