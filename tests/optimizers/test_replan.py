import pytest
import schedulefree
import torch
from torch import nn

import hydra_optim
from hydra_optim import ConfigError, OptimWarning, replan
from tests.helpers import (
    SGD,
    Net,
    assert_identical,
    build,
    composed,
    leaves_unchanged,
    model_of,
    through_a_file,
    train,
    unit_step,
)
from tests.optimizers.saving import SHAPES, STEPS, Run

pytestmark = pytest.mark.filterwarnings("error::hydra_optim.OptimWarning")

FREEZE_STEM = "+group.still={select:{name:stem},freeze:true}"


@pytest.mark.parametrize("stop", [0, 4])
@pytest.mark.parametrize("shape", SHAPES)
def test_the_same_config_changes_nothing(shape, stop):
    run = Run(shape, 0).train_to(stop)
    replan(
        run.optimizer, run.model, composed(*SHAPES[shape], "schedule=cosine", "schedule.warmup=2")
    )
    assert_identical(run.train_to(STEPS).weights(), Run(shape, 0).train_to(STEPS).weights())


@pytest.mark.parametrize("overrides", [(), ("group=muon", "grad_clip.norm=1", "lookahead.k=5")])
def test_a_replaced_layer_starts_afresh_and_the_others_keep_their_moments(overrides):
    model, optimizer = build(*overrides)
    train(model, optimizer, range(3))
    kept, old_head = through_a_file(optimizer.state[model.stem.weight]), model.head
    model.head = nn.Linear(16, 3)
    start = model.head.weight.detach().clone()
    replan(optimizer, model, composed(*overrides))
    assert_identical(dict(optimizer.state[model.stem.weight]), dict(kept))
    assert old_head.weight not in optimizer.state
    train(model, optimizer, [3])
    assert optimizer.state[model.head.weight]["step"] == 1
    assert optimizer.state[model.stem.weight]["step"] == 4
    assert not torch.equal(model.head.weight, start)

    twin, resumed = build(*overrides)
    twin.load_state_dict(model.state_dict())
    resumed.load_state_dict(through_a_file(optimizer.state_dict()))
    train(model, optimizer, range(4, 7))
    train(twin, resumed, range(4, 7))
    assert_identical(model, twin)


def test_state_follows_a_tensor_that_an_adapter_renames():
    model, optimizer = build()
    train(model, optimizer, range(2))
    model.hidden = nn.Sequential(model.hidden, nn.Linear(16, 16))
    replan(optimizer, model, composed())
    train(model, optimizer, [2])
    assert [optimizer.state[layer.bias]["step"] for layer in model.hidden] == [3, 1]


def test_a_new_lr_takes_effect_at_once_and_the_schedule_goes_on():
    model, path = model_of({"a": [1], "b": [1]}), []
    cfg = {"optimizer": SGD, "schedule": {"kind": "linear"}}
    optimizer = hydra_optim.build_optimizer(model, cfg)
    scheduler = hydra_optim.build_scheduler(optimizer, cfg, 4)
    for step in range(4):
        if step == 2:
            slow = {"slow": {"select": {"name": "b"}, "lr_mult": 0.5}}
            replan(optimizer, model, cfg | {"optimizer": SGD | {"lr": 0.4}, "group": slow})
        unit_step(model, optimizer)
        scheduler.step()
        path.append(model.b.item())
    assert path == pytest.approx([0.9, 0.825, 0.725, 0.675])
    assert model.a.item() == pytest.approx(0.525)


def test_what_a_rule_froze_trains_again_and_what_came_frozen_does_not():
    model = Net()
    model.stem.bias.requires_grad_(False)
    hydra_optim.freeze(model, composed(FREEZE_STEM))
    _, optimizer = build(FREEZE_STEM, model=model)
    replan(optimizer, model, composed(FREEZE_STEM))
    assert not model.stem.weight.requires_grad
    replan(optimizer, model, composed())
    train(model, optimizer, [0])
    assert not torch.equal(model.stem.weight, Net().stem.weight)
    assert_identical(model.stem.bias, Net().stem.bias)


def test_a_container_can_change_its_parts_and_stages():
    model, optimizer = build("grad_clip.norm=1")
    calls = []
    optimizer.optimizer.register_step_post_hook(lambda *_: calls.append("default"))
    train(model, optimizer, range(2))
    with pytest.warns(OptimWarning, match="optimizer of hidden.weight has changed"):
        replan(optimizer, model, composed("group=muon", "lookahead.k=2"))
    train(model, optimizer, [2])
    assert isinstance(optimizer, hydra_optim.Lookahead)
    assert list(optimizer.optimizers) == ["default", "muon"]
    assert (len(calls), optimizer.state[model.head.bias]["step"]) == (3, 3)


def test_master_weights_can_be_switched():
    model, optimizer = build("grad_clip.norm=1", "weight_rounding=nearest", model=Net().bfloat16())
    for rounding, dtype in (("master", torch.float32), ("nearest", torch.bfloat16)) * 2:
        replan(optimizer, model, composed("grad_clip.norm=1", f"weight_rounding={rounding}"))
        train(model, optimizer, [0])
        assert optimizer.state[model.head.bias]["exp_avg"].dtype == dtype
    assert optimizer.state[model.head.bias]["step"] == 4


def test_running_values_in_the_groups_go_on():
    cfg = {"optimizer": {"_target_": schedulefree.AdamWScheduleFree, "lr": 0.01}}
    ends = []
    for regroup in (False, True):
        model = Net()
        optimizer = hydra_optim.build_optimizer(model, cfg)
        optimizer.train()
        train(model, optimizer, range(3))
        if regroup:
            replan(optimizer, model, cfg)
        train(model, optimizer, range(3, 6))
        ends.append(model)
    assert_identical(*ends)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (("optimizer=sgd",), "plain AdamW"),
        (("grad_clip.norm=1",), "plain AdamW"),
        (("+group.typo={select:{name:absent},lr_mult:2}",), "matches nothing"),
        (("schedule=wsd", "schedule.cooldown=50"), "does not fit"),
    ],
)
def test_a_refusal_changes_nothing(overrides, message):
    model, optimizer = build()
    scheduler = hydra_optim.build_scheduler(optimizer, {}, 10)
    train(model, optimizer, range(2), scheduler)
    with leaves_unchanged(model, optimizer), pytest.raises(ConfigError, match=message):
        replan(optimizer, model, composed(*overrides, FREEZE_STEM))
    assert model.stem.weight.requires_grad
    train(model, optimizer, [2], scheduler)


def test_a_torch_scheduler_is_said_to_be_out_of_date():
    model, optimizer = build()
    torch.optim.lr_scheduler.StepLR(optimizer, 5)
    with pytest.warns(OptimWarning, match="Build it again"):
        replan(optimizer, model, composed("optimizer.lr=0.5"))


def test_a_layer_that_ddp_does_not_know_is_refused(mesh):
    model, optimizer = build(model=nn.parallel.DistributedDataParallel(Net()))
    model.module.head = nn.Linear(16, 3)
    with pytest.raises(ConfigError, match=r"head\.weight.*Wrap the model again"):
        replan(optimizer, model, composed())


def test_an_optimizer_from_elsewhere_is_refused():
    with pytest.raises(ConfigError, match="that build_optimizer gave"):
        replan(torch.optim.SGD(Net().parameters()), Net(), composed())


def test_several_models_and_a_loose_parameter_train_under_their_keys():
    models = {"student": model_of({"w": [1]}), "scale": nn.Parameter(torch.ones(()))}
    models["heads"] = {"probe": model_of({"w": [1]})}
    rules = {
        "probe": {"select": {"name": "heads.probe"}, "lr_mult": 2},
        "scale": {"select": {"name": "scale"}, "lr_mult": 3},
    }
    optimizer = hydra_optim.build_optimizer(models, {"optimizer": SGD, "group": rules})
    tensors = [models["student"].w, models["heads"]["probe"].w, models["scale"]]
    sum(tensors).backward()
    optimizer.step()
    assert [tensor.item() for tensor in tensors] == pytest.approx([0.9, 0.8, 0.7])


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (Net().state_dict(), "no parameter"),
        ({"nets": [Net()]}, r"model\['nets'\]: expected"),
        ({0: Net()}, "must be text"),
    ],
)
def test_a_mapping_of_other_things_is_refused(model, message):
    with pytest.raises(ConfigError, match=message):
        hydra_optim.build_optimizer(model, {"optimizer": SGD})


def test_state_follows_a_cast_weight_that_sat_out_a_step():
    model, optimizer = build("optimizer=adamw")
    unit_step(model, optimizer)
    model.zero_grad()
    model.head.double()
    model.hidden.weight.grad = torch.ones_like(model.hidden.weight)
    optimizer.step()
    replan(optimizer, model, composed("optimizer=adamw"))
    assert optimizer.state[model.head.weight]["exp_avg"].dtype == torch.float64
