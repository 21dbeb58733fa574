"""After `adopt`, training goes on as the old optimizer's does."""

import copy

import pytest
import pytorch_optimizer
import schedulefree
import timm.optim
import torch
from omegaconf import OmegaConf

from hydra_optim import (
    ConfigError,
    OptimWarning,
    adopt,
    build_optimizer,
    build_scheduler,
    export,
    replan,
)
from tests.helpers import (
    Net,
    assert_identical,
    build,
    composed,
    leaves_unchanged,
    through_a_file,
    train,
)

pytestmark = pytest.mark.filterwarnings("error::hydra_optim.OptimWarning")


def groups(model):
    """Neither the grouping nor the order of the plan."""
    return [
        {"params": [p], **({"weight_decay": 0} if p.ndim < 2 else {})}
        for p in reversed(list(model.parameters()))
    ]


def schedule_free(model):
    optimizer = schedulefree.AdamWScheduleFree(groups(model), 0.01, weight_decay=0.1)
    optimizer.train()
    return optimizer


OLD = {
    "adamw": lambda model: torch.optim.AdamW(groups(model), 0.01, amsgrad=True),
    "sgd": lambda model: torch.optim.SGD(groups(model), 0.1, 0.9, weight_decay=0.01),
    "nadam": lambda model: torch.optim.NAdam(groups(model), 0.01),
    "adagrad": lambda model: torch.optim.Adagrad(groups(model), 0.01),
    "lamb": lambda model: timm.optim.Lamb(groups(model), 0.01),
    "madgrad": lambda model: timm.optim.MADGRAD(groups(model), 0.01),
    "lookahead": lambda model: timm.optim.Lookahead(OLD["adamw"](model), k=3),
    "schedule-free": schedule_free,
    "prodigy": lambda model: pytorch_optimizer.Prodigy(model.parameters(), d0=1e-3),
    "ours": lambda model: build("lookahead.k=3", "weight_average.decay=0.9", model=model)[1],
}


@pytest.mark.parametrize("make", OLD.values(), ids=OLD)
def test_a_stock_checkpoint_goes_on(make):
    model, twin = Net(), Net()
    unbroken = make(model)
    train(model, unbroken, range(4))
    old = make(twin)
    twin.load_state_dict(model.state_dict())
    old.load_state_dict(through_a_file(unbroken.state_dict()))
    before = copy.deepcopy(old.state_dict()["state"])

    optimizer = build_optimizer(twin, OmegaConf.create(export(twin, old)))
    adopt(optimizer, old)
    train(model, unbroken, range(4, 10))
    train(twin, optimizer, range(4, 10))
    torch.testing.assert_close(twin.state_dict(), model.state_dict())
    assert_identical(old.state_dict()["state"], before)


def test_the_plans_settings_win_and_the_schedule_goes_on():
    model, optimizer = build("optimizer.lr=0.5", "schedule=linear")
    scheduler = build_scheduler(optimizer, composed("schedule=linear", "schedule.warmup=0"), 10)
    old = torch.optim.AdamW([{"params": model.parameters(), "lr_scale": 0.1}], betas=(0.1, 0.2))
    old_scheduler = torch.optim.lr_scheduler.StepLR(old, 1)
    train(model, old, range(2), old_scheduler)
    adopt(optimizer, old)
    scheduler.load_state_dict(old_scheduler.state_dict())
    settings = [(g["lr"], g["weight_decay"], g["betas"]) for g in optimizer.param_groups]
    assert settings == [(0.4, 0.05, (0.9, 0.999)), (0.4, 0, (0.9, 0.999))]
    assert "lr_scale" not in optimizer.param_groups[0]


def test_replan_too_keeps_all_of_prodigys_estimate():
    cfg = {"optimizer": {"_target_": "pytorch_optimizer.Prodigy", "lr": 1, "d0": 1e-3}}
    model, twin = Net(), Net()
    train(model, build_optimizer(model, cfg), range(10))
    train(twin, optimizer := build_optimizer(twin, cfg), range(4))
    replan(optimizer, twin, cfg)
    train(twin, optimizer, range(4, 10))
    assert_identical(model, twin)


def test_several_become_one_laid_out_like_the_weights():
    model = Net()
    olds = [torch.optim.AdamW(part.parameters()) for part in model.children()]
    for old in olds:
        train(model, old, range(2))
    model.stem.to(memory_format=torch.channels_last)
    _, optimizer = build("grad_clip.norm=1", model=model)
    adopt(optimizer, olds)
    moment = optimizer.state[model.stem.weight]["exp_avg"]
    assert moment.stride() == model.stem.weight.stride()
    assert_identical(moment, olds[0].state[model.stem.weight]["exp_avg"])
    assert_identical(dict(optimizer.state[model.head.bias]), olds[3].state[model.head.bias])


def test_a_step_count_in_the_group_reaches_each_tensor():
    model, optimizer = build()
    old = torch.optim.AdamW(model.parameters())
    train(model, old, range(3))
    old.param_groups[0]["step"] = 3  # as apex keeps it
    for entry in old.state.values():
        del entry["step"]
    adopt(optimizer, old)
    assert [int(entry["step"]) for entry in optimizer.state.values()] == [3] * 8


@pytest.mark.parametrize("rounding", ["master", "stochastic"])
def test_bf16_state_is_widened_only_for_masters(rounding):
    model, optimizer = build(f"weight_rounding={rounding}", model=Net().bfloat16())
    old = torch.optim.AdamW(model.parameters())
    train(model, old, range(2))
    adopt(optimizer, old)
    dtype = torch.float32 if rounding == "master" else torch.bfloat16
    moments = (each.state[model.head.weight]["exp_avg"] for each in (optimizer, old))
    assert_identical(next(moments), next(moments).to(dtype))
    train(model, optimizer, [2])


def test_what_is_not_taken_over_is_named():
    model, optimizer = build("+group.still={select:{name:stem},freeze:true}")
    model.requires_grad_()
    body = [*model.stem.parameters(), *model.norm.parameters(), *model.hidden.parameters()]
    old = timm.optim.Lookahead(torch.optim.AdamW(body), k=1)
    train(model, old, [0])
    with pytest.warns(OptimWarning) as caught:
        adopt(optimizer, old)
    text = " ".join(str(warning.message) for warning in caught)
    assert "head.bias, head.weight" in text and "state of 2 " in text and "slow weights" in text


def test_another_algorithm_or_model_changes_nothing():
    model, optimizer = build("optimizer=adam", "+optimizer.amsgrad=true")
    train(model, optimizer, [0])
    misloaded = torch.optim.Adam(model.parameters(), amsgrad=True)
    misloaded.state[model.head.bias] = {"step": torch.ones(()), "exp_avg": torch.ones(7)}
    for old, message in [
        (torch.optim.SGD(model.parameters()), "trained by SGD, and Adam cannot"),
        (timm.optim.Lion(model.parameters()), "trained by timm.Lion"),
        (torch.optim.Adam(model.parameters()), "options that need more state"),
        (torch.optim.Adam(Net().parameters()), "another model"),
        (misloaded, "head.bias has shape"),
        (misloaded.state_dict(), "expected an optimizer"),
    ]:
        with leaves_unchanged(model, optimizer), pytest.raises(ConfigError, match=message):
            adopt(optimizer, old)
    with pytest.raises(ConfigError, match="that build_optimizer gave"):
        adopt(misloaded, optimizer)
