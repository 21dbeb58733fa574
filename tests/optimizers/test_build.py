import pytest
import torch
from torch import nn
from torch.distributed.fsdp import fully_shard

import hydra_optim
from hydra_optim import ConfigError, OptimWarning
from tests.helpers import (
    SGD,
    Net,
    assert_identical,
    build,
    loss_at,
    model_of,
    train,
    unit_step,
    weights,
)

FREEZE_STEM = "+group.still={select:{name:stem},freeze:true}"


@pytest.mark.parametrize(
    ("overrides", "fused"),
    [
        ((), True),
        (("optimizer=adam",), True),
        (("optimizer=sgd",), True),
        (("+optimizer.fused=false",), False),
        (("+optimizer.foreach=true",), None),
        (("optimizer=momentum", "+optimizer.dampening=0.5"), None),
    ],
)
def test_fused_is_chosen_when_it_is_safe_and_left_open(overrides, fused):
    assert {group["fused"] for group in build(*overrides)[1].param_groups} == {fused}


@pytest.mark.parametrize(
    "gradient",
    [torch.arange(4.0).view(2, 2).t(), torch.arange(128.0)[::2], torch.ones(1).expand(64)],
)
def test_a_gradient_in_another_layout_is_read_right(gradient):
    model = model_of({"w": gradient.shape})
    optimizer = hydra_optim.build_optimizer(model, {"optimizer": SGD})
    model.w.grad = gradient
    optimizer.step()
    torch.testing.assert_close(model.w.detach(), 1 - 0.1 * gradient)


def test_an_added_parameter_need_not_belong_to_the_model():
    model, optimizer = build()
    optimizer.add_param_group({"params": [nn.Parameter(torch.ones(1))], "name": "loss"})
    train(model, optimizer, [0])
    assert optimizer.param_groups[-1]["param_names"] == ["loss.0"]


def test_norm_gains_do_not_decay():
    class CustomNorm(nn.Module):
        def __init__(self):
            super().__init__()
            self.g = nn.Parameter(torch.ones(2))

    model = model_of({"matrix": [2, 2]})
    model.rms, model.custom = nn.RMSNorm(2), CustomNorm()
    unit_step(*build("optimizer.lr=0.1", "optimizer.weight_decay=0.1", model=model), gradient=0.0)
    assert model.rms.weight.tolist() == model.custom.g.tolist() == [1, 1]
    assert model.matrix[0, 0].item() == pytest.approx(0.99)


@pytest.mark.filterwarnings("ignore::hydra_optim.OptimWarning")
@pytest.mark.parametrize("names", ["embed", "head", ["embed", "head"]])
def test_a_tied_tensor_gets_one_update_and_one_multiplier(names):
    model = model_of({"embed.weight": [2, 2], "head.weight": [2, 2]})
    model.head.weight = model.embed.weight
    rule = {"select": {"name": names}, "lr_mult": 0.5}
    cfg = {"optimizer": {**SGD, "lr": 0.2}, "group": {"tied": rule}}
    unit_step(model, hydra_optim.build_optimizer(model, cfg))
    assert model.head.weight[0, 0].item() == pytest.approx(0.9)


def test_frozen_parameters_get_no_gradient_state_or_group():
    model, optimizer = build(FREEZE_STEM)
    train(model, optimizer, range(3))
    loss_at(model, 3).backward()
    assert_identical(model.stem, Net().stem)
    assert all(p.grad is None and p not in optimizer.state for p in model.stem.parameters())
    assert [len(group["params"]) for group in optimizer.param_groups] == [4, 2]


def test_a_late_mistake_leaves_the_model_unfrozen():
    model = Net()
    with pytest.raises(ConfigError, match="Nesterov"):
        build(FREEZE_STEM, "optimizer=sgd", "optimizer.momentum=0", model=model)
    assert all(p.requires_grad for p in model.parameters())


@pytest.mark.filterwarnings("error::hydra_optim.OptimWarning")
def test_under_ddp_freezing_must_come_first(mesh):
    with pytest.raises(ConfigError, match=r"hydra_optim\.freeze"):
        build(FREEZE_STEM, model=nn.parallel.DistributedDataParallel(Net()))
    model = Net()
    hydra_optim.freeze(model, hydra_optim.compose(FREEZE_STEM))
    train(*build(FREEZE_STEM, model=nn.parallel.DistributedDataParallel(model)), range(2))
    assert_identical(model.stem, Net().stem)


@pytest.mark.parametrize("when", ["before sharding", "after a forward pass"])
def test_an_optimizer_over_replaced_parameters_says_so(mesh, when):
    model = Net()
    if when == "before sharding":
        _, optimizer = build(model=model)
    fully_shard(model, mesh=mesh)
    loss = loss_at(model, 0)
    if when != "before sharding":
        _, optimizer = build(model=model)
    loss.backward()
    with pytest.raises(RuntimeError, match="after fully_shard"):
        optimizer.step()


@pytest.mark.parametrize("name", ["adamw", "sgd", "lamb", "fusedlamb"])
@pytest.mark.parametrize("whole", [True, False])
def test_sharded_tensors_train_as_plain_ones(mesh, name, whole):
    overrides = (f"optimizer={name}", "grad_clip.norm=0.3", "lookahead.k=2")
    twin, reference = build(*overrides)
    train(twin, reference, range(3))
    model = Net()
    fully_shard(model if whole else model.hidden, mesh=mesh)
    if name == "lamb" and not whole:
        with pytest.raises(ConfigError, match="Lamb cannot work on sharded"):
            build(*overrides, model=model)
        return
    train(*build(*overrides, model=model), range(3))
    found = {k: getattr(v, "full_tensor", v.detach)() for k, v in weights(model).items()}
    torch.testing.assert_close(found, weights(twin))


@pytest.mark.parametrize("override", ["optimizer=adamp", "optimizer=adafactor"])
def test_an_optimizer_that_cannot_take_shards_is_refused_by_name(mesh, override):
    with pytest.raises(ConfigError, match=r"(AdamP|Adafactor) cannot work on sharded"):
        build(override, model=fully_shard(Net(), mesh=mesh))


@pytest.mark.slow
def test_8_bit_state_is_refused_on_shards_with_a_class_that_takes_them(mesh):
    pytest.importorskip("bitsandbytes")
    with pytest.raises(ConfigError, match=r"AdamW8bit cannot work on sharded.*torchao"):
        build("optimizer=adamw8bit", model=fully_shard(Net(), mesh=mesh))


def test_a_schedule_that_was_never_built_warns_once():
    model, optimizer = build("schedule=cosine")
    with pytest.warns(OptimWarning, match="never built") as caught:
        train(model, optimizer, range(3))
    assert len(caught) == 1


def test_a_rule_that_needs_a_scheduler_stops_the_first_step():
    model, optimizer = build("+group.late={select:{name:stem},freeze_until:2}")
    with pytest.raises(ConfigError, match=r"group\.late\.freeze_until needs a scheduler"):
        train(model, optimizer, [0])
    assert_identical(model, Net())


@pytest.mark.parametrize("scheduler_steps", [0, 8])
def test_steps_that_drift_apart_warn_once(scheduler_steps):
    model, optimizer = build()
    scheduler = hydra_optim.build_scheduler(optimizer, {}, 100)
    with pytest.warns(OptimWarning, match="once after each optimizer step") as caught:
        for _ in range(8):
            unit_step(model, optimizer)
            for _ in range(scheduler_steps):
                scheduler.step()
    assert len(caught) == 1


@pytest.mark.filterwarnings("error::hydra_optim.OptimWarning")
def test_a_second_build_says_what_the_first_left_frozen():
    model, _ = build(FREEZE_STEM)
    build(FREEZE_STEM, model=model)
    with pytest.warns(hydra_optim.OptimWarning, match=r"earlier config froze stem\..*replan"):
        build(model=model)
    by_hand = Net()
    by_hand.stem.requires_grad_(False)
    build(model=by_hand)
