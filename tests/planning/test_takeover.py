"""`export` and `diff` beside cycling schedulers, several optimizers, and mmengine."""

import pytest
import torch
import yaml
from torch.optim import lr_scheduler

from hydra_optim import ConfigError, OptimWarning, build_optimizer, export, resolve
from tests.helpers import Net, train
from tests.planning.mmengine_stand_in import OptimWrapper, Scaling

pytestmark = pytest.mark.filterwarnings("error::hydra_optim.OptimWarning")


def two_groups(model, cls, **options):
    rest = [p for name, p in model.named_parameters() if not name.startswith("head")]
    return cls([{"params": rest}, {"params": model.head.parameters()}], **options)


@pytest.mark.parametrize("steps", [0, 7])
@pytest.mark.parametrize(
    ("cls", "momentum"),
    [(torch.optim.AdamW, {"betas": [0.95, 0.999]}), (torch.optim.SGD, {"momentum": 0.95})],
)
def test_one_cycle_gives_its_peaks_and_its_first_momentum(cls, momentum, steps):
    model = Net()
    old = two_groups(model, cls, lr=1e-5)
    scheduler = lr_scheduler.OneCycleLR(old, [0.01, 0.05], total_steps=20)
    train(model, old, range(steps), scheduler)
    cfg = yaml.safe_load(text := export(model, old))
    plan = resolve(model, cfg)
    assert (plan["stem.weight"].lr, plan["head.weight"].lr) == pytest.approx((0.01, 0.05))
    assert momentum.items() <= cfg["optimizer"].items()
    assert "falls from 0.95 to 0.85" in text.replace("\n#", "")
    cfg["schedule"] = {"_target_": "torch.optim.lr_scheduler.OneCycleLR", "max_lr": [0.01, 0.05]}
    assert resolve(model, cfg).diff(old, scheduler, 20) == []
    cfg["schedule"]["cycle_momentum"] = False
    lines = resolve(model, cfg).diff(old, scheduler, 20)
    assert len(lines) == 2 and all(" 0.95 here" in line for line in lines)


def test_a_cyclic_lr_does_not_show_its_peak():
    model = Net()
    old = torch.optim.SGD(model.parameters(), 1.0)
    train(model, old, range(3), lr_scheduler.CyclicLR(old, 0.001, 0.01, step_size_up=5))
    with pytest.warns(OptimWarning, match="base_lr of a CyclicLR"):
        node = yaml.safe_load(export(model, old))["optimizer"]
    assert (node["lr"], node["momentum"]) == (0.001, 0.9)


def test_optimizers_keep_their_order_whatever_their_sizes():
    model = Net()
    last = [{"params": [*model.hidden.parameters(), *model.norm.parameters()], "weight_decay": 0}]
    olds = [
        torch.optim.SGD([model.head.bias], 0.1),
        torch.optim.Adam([model.head.weight, *model.stem.parameters()], 0.2),
        torch.optim.AdamW([*last], 0.3),
    ]
    new = build_optimizer(model, yaml.safe_load(export(model, olds)))
    assert [group["lr"] for group in new.param_groups] == [0.1, 0.2, 0.3]


def mmengines(model):
    """It leaves the factors of `custom_keys` in the groups that it has applied them to."""
    groups = [{"params": [p]} for p in model.parameters()]
    for group in groups[:2]:
        group |= {"lr": 0.001, "lr_mult": 0.1, "weight_decay": 0.05, "decay_mult": 0.5}
    groups[2] |= {"weight_decay": 0.0, "lr": 0.02}
    optimizer = torch.optim.AdamW(groups, lr=0.01, weight_decay=0.1)
    return OptimWrapper(optimizer, {"max_norm": 35, "norm_type": 2})


@pytest.mark.parametrize("steps", [0, 10])
@pytest.mark.parametrize("given", [lambda wrapper: wrapper, lambda wrapper: wrapper.optimizer])
def test_mmengines_schedulers_are_stepped_as_each_says(given, steps):
    model = Net()
    wrapper = mmengines(model)
    schedulers = [Scaling(wrapper, "lr", 0.1, True, 3, 4), Scaling(wrapper, "lr", 0.1, False, 7, 8)]
    for step in range(1, steps + 1):
        for scheduler in schedulers[bool(step % 5) :]:
            scheduler.step()
    old = given(wrapper)
    cfg = yaml.safe_load(export(model, old))
    assert cfg.get("grad_clip") == ({"norm": 35, "norm_type": 2} if old is wrapper else None)
    cfg["schedule"] = {"kind": "multistep", "milestones": [7, "3 epochs"]}
    assert resolve(model, cfg).diff(old, schedulers, 20, 5) == []
    cfg["schedule"]["milestones"] = [7, 16]
    assert (
        f"step 15; 1 of {20 - steps} steps" in resolve(model, cfg).diff(old, schedulers, 20, 5)[0]
    )
    with pytest.raises(ConfigError, match="steps_per_epoch"):
        resolve(model, cfg).diff(old, schedulers, 20)


@pytest.mark.parametrize(
    ("key", "line"),
    [
        ("momentum", "beta1 0.9 here, 0.45 there at step 3; 2 of 4 steps differ"),
        ("weight_decay", "weight_decay 0.1 here, 0.05 there at step 3; 2 of 4 steps differ"),
        ("eps", "eps 1e-08 here, 5e-09 there at step 3; 2 of 4 steps differ"),
    ],
)
def test_any_value_that_a_scheduler_moves_is_compared(key, line):
    model = torch.nn.Linear(2, 2, bias=False)
    old = OptimWrapper(torch.optim.AdamW(model.parameters(), weight_decay=0.1))
    scheduler = Scaling(old, key, 0.5, by_epoch=False, begin=3)
    scheduler.step()
    plan = resolve(model, yaml.safe_load(export(model, old)))
    assert plan.diff(old, scheduler, 5) == [f"weight: {line}"]
    for _ in range(3):
        scheduler.step()
    assert plan.diff(old) == []  # the values that it started from
