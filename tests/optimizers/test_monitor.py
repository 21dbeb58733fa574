"""The monitor's numbers against copies of the weights, and its training against none at all."""

import copy
import datetime
import functools
import math

import pytest
import timm
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import FullyShardedDataParallel, ShardingStrategy, fully_shard

from hydra_optim import ConfigError, Monitor, OptimWarning, build_optimizer, build_scheduler, replan
from hydra_optim.kernels.tensors import local
from hydra_optim.optimizers.monitor import update_norms
from tests.helpers import (
    SGD,
    Net,
    assert_identical,
    build,
    composed,
    distributed_round_trip,
    loss_at,
    train,
    unit_step,
    weights,
)

HEAD = "+group.head={select:{name:head},lr_mult:1}"
SERIES = {
    "default": ["stem.weight", "hidden.weight"],
    "head": ["head.weight", "head.bias"],
    "no_decay": ["stem.bias", "norm.weight", "norm.bias", "hidden.bias", "head.bias"],
}


@pytest.fixture(autouse=True)
def small_tensors_count_as_large(monkeypatch):
    monkeypatch.setattr(update_norms, "_SMALL", 20)
    monkeypatch.setattr(update_norms, "_CHUNK", 100)


def norm(tensors):
    return torch.cat([t.double().flatten() for t in tensors]).norm().item()


def by_hand(before, grads, after, series=SERIES):
    expected = {}
    for key, names in series.items():
        change = norm(after[name].double() - before[name].double() for name in names)
        expected[f"update_ratio/{key}"] = change / norm(before[name] for name in names)
        expected[f"grad_norm/{key}"] = norm(grads[name] for name in names)
    half = before[names[0]].dtype == torch.bfloat16  # in which a difference is rounded too
    return pytest.approx(expected, rel=2**-8 if half else 2e-4)


def norms_of(monitor):
    return {key: value for key, value in monitor.metrics.items() if not key.startswith("lr/")}


def gradients_at(model, step):
    names, tensors = zip(*model.named_parameters(), strict=True)
    return dict(zip(names, torch.autograd.grad(loss_at(model, step), tensors), strict=True))


@pytest.mark.parametrize("with_closure", [False, True])
@pytest.mark.parametrize(
    ("overrides", "dtype"),
    [
        ((), torch.float32),
        (("optimizer.weight_decay=30", "+optimizer.amsgrad=true"), torch.float32),
        (("optimizer.weight_decay=1000", "optimizer.lr=1e-3"), torch.float64),
        (("optimizer=adam", "optimizer.weight_decay=0.1", "+optimizer.eps=0.01"), torch.float32),
        (("optimizer=momentum", "grad_clip.norm=0.1"), torch.float32),
        (("optimizer=nesterov", "grad_clip.value=0.01"), torch.float32),
        (("lookahead.k=2", "weight_average.decay=0.9", "grad_clip.norm=0.1"), torch.float32),
        (("lookahead.k=2",), torch.float32),
        (("optimizer=fusedlamb",), torch.float32),
        (("+group.head.optimizer={_target_:torch.optim.SGD,lr:0.1}",), torch.float32),
        ((), torch.bfloat16),
        (("weight_rounding=master",), torch.bfloat16),
    ],
)
def test_it_measures_the_step_and_changes_no_bit(overrides, dtype, with_closure):
    model, optimizer = build(HEAD, *overrides, model=Net().to(dtype))
    twin, unwatched = build(HEAD, *overrides, model=Net().to(dtype))
    monitor = Monitor(model, optimizer, every=1)
    for step in range(3):
        before, grads = weights(model), gradients_at(model, step)
        for net, own in (model, optimizer), (twin, unwatched):
            net.zero_grad()
            backward = lambda net=net, step=step: loss_at(net, step).backward()  # noqa: E731
            own.step(closure=backward) if with_closure else (backward(), own.step())
        assert norms_of(monitor) == by_hand(before, grads, weights(model))
        assert monitor.grad_norm == pytest.approx(norm(grads.values()), rel=1e-5)
    assert_identical(model, twin)


def test_lbfgs_is_measured_from_its_first_gradient_to_its_last_weights():
    model = Net()
    optimizer = torch.optim.LBFGS(model.parameters(), max_iter=3)
    monitor, before, grads = Monitor(model, optimizer, 1), weights(model), gradients_at(model, 0)

    def closure():
        model.zero_grad()
        (loss := loss_at(model, 0)).backward()
        return loss

    optimizer.step(closure)
    assert norms_of(monitor) == by_hand(before, grads, weights(model), {"default": list(before)})


def test_a_subclass_that_calls_its_bases_step_takes_one_step():
    class Shrinking(torch.optim.SGD):
        def step(self):
            super().step()
            self.param_groups[0]["params"][0].data *= 0.5

    model = nn.Linear(1, 1, bias=False)
    torch.optim.SGD(model.parameters())  # which gives the base class its hooks too
    optimizer = Shrinking(model.parameters(), lr=0)
    monitor = Monitor(model, optimizer, every=2)
    for _ in range(3):
        unit_step(model, optimizer)
    assert (monitor.step, monitor.metrics["update_ratio/default"]) == (2, 0.5)


def test_it_works_only_when_due_and_copies_no_large_weight(monkeypatch):
    copied, real = [], update_norms.StepNorms.read
    spy = lambda self: copied.append(sum(map(torch.numel, self._copies))) or real(self)  # noqa: E731
    monkeypatch.setattr(update_norms.StepNorms, "read", spy)
    model, optimizer = build("grad_clip.norm=1")
    monitor = Monitor(model, optimizer, every=3)
    train(model, optimizer, range(2))
    assert (monitor.metrics, monitor.step) == ({}, None)
    train(model, optimizer, range(5))
    assert (monitor.step, copied) == (6, [4 + 16 + 16 + 16 + 3] * 2)
    monitor.measure_next()
    train(model, optimizer, [0])
    monitor.remove()
    train(model, optimizer, range(4))
    assert (monitor.step, len(copied)) == (8, 3)


def test_copying_and_saving_the_optimizer_are_no_steps(tmp_path):
    model, optimizer = build()
    monitor = Monitor(model, optimizer, every=1)
    distributed_round_trip(tmp_path, (model, optimizer), build())
    train(*copy.deepcopy((model, optimizer)), [0])
    assert monitor.step is None
    train(model, optimizer, [0])
    assert monitor.step == 1


def test_a_skipped_step_moved_nothing_and_a_frozen_series_has_only_its_lr():
    overrides = (HEAD, "+group.head.freeze_until=5", "grad_clip.norm=1")
    model, optimizer = build(*overrides)
    build_scheduler(optimizer, composed(*overrides), 10)
    monitor = Monitor(model, optimizer, every=1)
    unit_step(model, optimizer)
    assert [key for key in monitor.metrics if key.endswith("head")] == ["lr/head"]
    with pytest.warns(UserWarning, match="skipped"):
        unit_step(model, optimizer, math.inf)
    assert (monitor.metrics["update_ratio/default"], monitor.grad_norm) == (0, math.inf)


@pytest.mark.parametrize("stock", [False, True])
def test_the_loss_scale_is_taken_out(stock):
    model, optimizer = build("group=none")
    optimizer = torch.optim.AdamW(model.parameters(), fused=True) if stock else optimizer
    monitor, scaler = Monitor(model, optimizer, every=1), torch.amp.GradScaler("cpu")
    before, grads = weights(model), gradients_at(model, 0)
    scaler.scale(loss_at(model, 0)).backward()
    scaler.step(optimizer)
    assert norms_of(monitor) == by_hand(before, grads, weights(model), {"default": list(before)})


def test_sparse_and_missing_gradients_in_a_mapping():
    model = {"table": nn.Embedding(9, 4, sparse=True), "idle": nn.Parameter(torch.ones(30))}
    optimizer = build_optimizer(model, {"optimizer": SGD})
    monitor = Monitor(model, optimizer, 1, {name: {"name": name} for name in model})
    size = norm([model["table"].weight])
    model["table"](torch.tensor([1, 1])).sum().backward()
    optimizer.step()
    expected = {"grad_norm/table": 4, "update_ratio/table": 0.4 / size}
    expected |= {"grad_norm/idle": 0, "update_ratio/idle": 0}
    assert norms_of(monitor) == pytest.approx(expected, rel=1e-5)


def lrs(model, optimizer, by):
    monitor = Monitor(model, optimizer, 1, by)
    unit_step(model, optimizer)
    return {key[3:]: value for key, value in monitor.metrics.items() if key.startswith("lr/")}


def test_the_series_of_each_kind():
    model = timm.create_model("vit_tiny_patch16_224", depth=2, embed_dim=6, num_classes=2)
    _, optimizer = build(
        "group=layer_decay", "group.layer_decay.layer_decay=0.5", "optimizer.lr=1", model=model
    )
    by_layer = lrs(model, optimizer, "layer")
    assert by_layer == {f"layer^{n}": 0.5**n for n in range(len(by_layer))} and len(by_layer) > 2
    by_rule = {name.replace("layer", "layer_decay"): lr for name, lr in by_layer.items()}
    assert lrs(model, optimizer, "rule") == by_rule | {"no_decay": 1}
    assert lrs(model, optimizer, "group") == {g["name"]: g["lr"] for g in optimizer.param_groups}


def test_it_follows_replan():
    model, optimizer = build("group=none")
    monitor = Monitor(model, optimizer, every=1)
    train(model, optimizer, [0])
    model.head = nn.Linear(16, 3)
    replan(optimizer, model, composed(HEAD))
    before, grads = weights(model), gradients_at(model, 1)
    train(model, optimizer, [1])
    assert norms_of(monitor) == by_hand(before, grads, weights(model))


def test_two_towers_in_one_group_keep_their_series():
    rules = {name: {"select": {"name": name}, "lr_mult": 0.5} for name in ("stem", "head")}
    model = Net()
    optimizer = build_optimizer(model, {"optimizer": SGD, "group": rules})
    assert len(optimizer.param_groups) == 2
    assert lrs(model, optimizer, "rule") == {"stem": 0.05, "head": 0.05, "default": 0.1}


def test_flat_copies_in_the_weights_places_get_a_warning_and_no_numbers():
    model = Net()
    optimizer = torch.optim.SGD(model.parameters())
    monitor = Monitor(model, optimizer, every=1)
    optimizer.param_groups[0]["params"] = [torch.ones(9, requires_grad=True)]
    with pytest.warns(OptimWarning, match="ZeRO"):
        optimizer.step()
    assert monitor.metrics == {}


def test_mistakes_are_named():
    model, optimizer = build()
    for arguments, message in [
        ((model, optimizer, 0), "every=0"),
        ((model, optimizer, 1, "rules"), "expected rule, group"),
        ((model, optimizer, 1, {"top": {"name": "heads"}}), "by.top.*matches nothing"),
        ((Net(), optimizer), "trains none of this"),
        ((optimizer, model), "expected a torch optimizer"),
    ]:
        with pytest.raises(ConfigError, match=message):
            Monitor(*arguments)


def check_rank(rank, rendezvous):
    torch.set_num_threads(1)
    update_norms._SMALL = 20  # so that the head's uneven shards are read in two ways
    dist.init_process_group("gloo", rendezvous, datetime.timedelta(seconds=60), 2, rank)
    mesh = dist.init_device_mesh("cpu", (2,))
    fsdp1 = functools.partial(
        FullyShardedDataParallel, use_orig_params=True, device_id=torch.device("cpu")
    )
    fsdp2 = functools.partial(fully_shard, mesh=mesh)
    by_name = {key: {"name": names} for key, names in SERIES.items()}
    for wrap, by, overrides in (
        (nn.parallel.DistributedDataParallel, "rule", ()),
        (fsdp2, "rule", ()),
        (fsdp2, by_name, ("grad_clip.norm=0.1", "lookahead.k=2")),
        (fsdp1, "rule", ()),
        (functools.partial(fsdp1, sharding_strategy=ShardingStrategy.NO_SHARD), by_name, ()),
    ):
        whole, model, twin = Net(), wrap(Net()), wrap(Net())
        runs = [build(HEAD, *overrides, model=net) for net in (whole, model, twin)]
        if wrap is fsdp2:
            loss_at(model, 0)  # which leaves the whole weights in the model
        monitor = Monitor(*runs[1], every=2, by=by)
        for step in range(4):
            before, grads = weights(whole), gradients_at(whole, step)
            for run in runs:
                train(*run, [step])
        assert norms_of(monitor) == by_hand(before, grads, weights(whole))
        assert_identical(*([local(w) for w in net.parameters()] for net in (model, twin)))
    dist.destroy_process_group()


@pytest.mark.slow
def test_two_ranks_get_the_whole_models_numbers(tmp_path):
    torch.multiprocessing.spawn(check_rank, (f"file://{tmp_path}/store",), nprocs=2)
