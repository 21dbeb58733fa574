"""Every preset equals its class, built by hand."""

import csv
import functools

import hydra
import pytest
import pytorch_optimizer
import schedulefree
import timm.optim
import torch
from omegaconf import OmegaConf
from torch import optim

import hydra_optim
from hydra_optim import ConfigError
from tests.helpers import (
    SGD,
    Net,
    assert_identical,
    build,
    distributed_round_trip,
    loss_at,
    model_of,
    optimizer_presets,
    through_a_file,
    train,
    unit_step,
    weights,
)
from tests.training.helpers import train as run_trainer

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")

NESTEROV = {"momentum": 0.9, "nesterov": True}
BY_HAND = {
    "sgd": (optim.SGD, NESTEROV),
    "nesterov": (optim.SGD, NESTEROV),
    "momentum": (optim.SGD, {"momentum": 0.9}),
    "adam": (optim.Adam, {}),
    "adamw": (optim.AdamW, {}),
    "nadam": (optim.NAdam, {}),
    "adadelta": (optim.Adadelta, {}),
    "radam": (optim.RAdam, {"decoupled_weight_decay": True}),
    "rmsprop": (optim.RMSprop, {"alpha": 0.9, "momentum": 0.9}),
    "rmsproptf": (timm.optim.RMSpropTF, {"alpha": 0.9, "momentum": 0.9}),
    "adamp": (timm.optim.AdamP, {"wd_ratio": 0.01, "nesterov": True}),
    "sgdp": (timm.optim.SGDP, NESTEROV),
    "novograd": (timm.optim.NvNovoGrad, {}),
    "nvnovograd": (timm.optim.NvNovoGrad, {}),
    "adafactor": (timm.optim.Adafactor, {}),
    "adahessian": (timm.optim.Adahessian, {}),
    "lamb": (timm.optim.Lamb, {}),
    "lars": (timm.optim.Lars, {}),
    "lion": (timm.optim.Lion, {}),
    "fusedsgd": (optim.SGD, NESTEROV),
    "fusedmomentum": (optim.SGD, {"momentum": 0.9}),
    "fusedadam": (optim.Adam, {}),
    "fusedadamw": (optim.AdamW, {}),
    "fusedlamb": (timm.optim.Lamb, {}),
    "fusednovograd": (timm.optim.NvNovoGrad, {"betas": (0.95, 0.98), "grad_averaging": True}),
}
# timm's NovoGrad is apex's only with these; the float64 tests of the back ends cover the defaults.
TO_MATCH = {
    "fusednovograd": ("++optimizer.reg_inside_moment=true", "++optimizer.bias_correction=false")
}


def by_hand(cls, model, **arguments):
    groups = [
        {"params": [p for p in model.parameters() if p.ndim > 1]},
        {"params": [p for p in model.parameters() if p.ndim <= 1], "weight_decay": 0.0},
    ]
    return cls(groups, **arguments)


@pytest.mark.parametrize("prefix", ["", "lookahead_"])
@pytest.mark.parametrize("name", optimizer_presets(but=["adamw8bit"]))  # see test_adamw8bit.py
def test_a_preset_equals_its_class_step_for_step(name, prefix):
    cls, arguments = BY_HAND[name]
    settings = ("optimizer.lr=0.01", "optimizer.weight_decay=0.1", *TO_MATCH.get(name, ()))
    model, optimizer = build(f"optimizer={prefix}{name}", *settings, model=Net().double())
    twin = Net().double()
    reference = by_hand(cls, twin, lr=0.01, weight_decay=0.1, **arguments)
    assert prefix or name.startswith("fused") or type(optimizer) is cls
    slow = weights(twin)
    for step in range(1, 8):
        train(model, optimizer, [step])
        train(twin, reference, [step])
        if prefix and step == 6:
            twin.load_state_dict({k: (slow[k] + fast) / 2 for k, fast in weights(twin).items()})
        torch.testing.assert_close(weights(model), weights(twin), rtol=1e-5, atol=1e-7)


@pytest.mark.parametrize("how", ["fp32", "bf16", "distributed"])
@pytest.mark.parametrize("name", optimizer_presets())
def test_a_preset_resumes_bit_for_bit(name, how, tmp_path):
    def fresh(seed):
        dtype = torch.bfloat16 if how == "bf16" else torch.float32
        return build(f"optimizer={name}", model=Net(seed).to(dtype))

    (model, optimizer), (twin, resumed) = fresh(0), fresh(1)
    train(model, optimizer, range(2))
    if how == "distributed":
        distributed_round_trip(tmp_path, (model, optimizer), (twin, resumed))
    else:
        twin.load_state_dict(model.state_dict())
        resumed.load_state_dict(through_a_file(optimizer.state_dict()))
    train(model, optimizer, range(2, 5))
    train(twin, resumed, range(2, 5))
    assert_identical(model, twin)
    assert_identical(optimizer.state_dict()["state"], resumed.state_dict()["state"])


@pytest.mark.parametrize("name", [*optimizer_presets(), "lookahead_adamw"])
def test_a_preset_trains_through_the_app(name, tmp_path):
    result = run_trainer(tmp_path, f"optimizer={name}", "trainer.log_every=1")
    assert (result["status"], result["steps"]) == ("finished", 3)
    with (tmp_path / "metrics.csv").open(encoding="utf-8") as file:
        *_, last = csv.DictReader(file)
    moves = [float(value) for key, value in last.items() if key.startswith("update_ratio/")]
    assert moves and min(moves) > 0


def test_muon_equals_two_hand_built_optimizers_through_a_schedule_and_a_resume():
    cfg = hydra_optim.compose("group=muon", "schedule=linear", "schedule.warmup=0")
    model = Net()
    saved = None
    for steps in (range(3), range(3, 6)):
        optimizer = hydra_optim.build_optimizer(model, cfg)
        scheduler = hydra_optim.build_scheduler(optimizer, cfg, total_steps=6)
        if saved:
            optimizer.load_state_dict(saved[0])
            scheduler.load_state_dict(saved[1])
        train(model, optimizer, steps, scheduler)
        saved = through_a_file((optimizer.state_dict(), scheduler.state_dict()))
    assert list(optimizer.optimizers) == ["default", "muon"]

    twin = Net()
    vectors = [p for p in twin.parameters() if p.ndim == 1]
    edges = {"params": [twin.stem.weight, twin.head.weight], "weight_decay": 0.05}
    pair = [
        optim.AdamW([edges, {"params": vectors}], weight_decay=0),
        timm.optim.Muon([twin.hidden.weight], weight_decay=0.05, adjust_lr_fn="match_rms_adamw"),
    ]
    for step in range(6):
        loss_at(twin, step).backward()
        for each in pair:
            for group in each.param_groups:
                group["lr"] = 1e-3 * (1 - step / 6)
            each.step()
            each.zero_grad()
    torch.testing.assert_close(weights(model), weights(twin))


@pytest.mark.parametrize(
    "cls",
    [
        pytorch_optimizer.AdaBelief,
        pytorch_optimizer.Ranger,
        pytorch_optimizer.StableAdamW,
        schedulefree.AdamWScheduleFree,
        optim.Adagrad,
    ],
)
def test_a_third_party_target_equals_itself_by_hand_and_resumes(cls):
    def ready(optimizer):
        getattr(optimizer, "train", lambda: None)()
        return optimizer

    cfg = hydra_optim.compose()
    cfg.optimizer = {
        "_target_": f"{cls.__module__}.{cls.__name__}",
        "lr": 0.01,
        "weight_decay": 0.1,
    }
    model, twin = Net(), Net()
    first = ready(hydra_optim.build_optimizer(model, cfg))
    train(model, first, range(3))
    second = hydra_optim.build_optimizer(model, cfg)
    second.load_state_dict(through_a_file(first.state_dict()))
    train(model, ready(second), range(3, 8))
    train(twin, ready(by_hand(cls, twin, lr=0.01, weight_decay=0.1)), range(8))
    assert_identical(model, twin)


@pytest.mark.parametrize(
    "node",
    [
        SGD,
        {**SGD, "_partial_": True},
        functools.partial(optim.SGD, lr=0.1),
        {"_target_": optim.SGD, "lr": 0.1},
        {"_target_": "timm.optim.create_optimizer_v2", "opt": "momentum", "lr": 0.1},
    ],
)
def test_any_kind_of_node_updates_the_models_own_tensors(node):
    model = model_of({"w": [1]})
    optimizer = hydra_optim.build_optimizer(model, {"optimizer": node})
    unit_step(model, optimizer)
    assert model.w.item() == pytest.approx(0.9)
    assert isinstance(optimizer, optim.SGD)
    assert all(type(group) is dict for group in optimizer.param_groups)


def test_hydra_can_instantiate_the_builder():
    node = {
        "_target_": "hydra_optim.build_optimizer",
        "_recursive_": False,
        "cfg": {"optimizer": SGD},
    }
    model = model_of({"w": [1]})
    unit_step(model, hydra.utils.instantiate(OmegaConf.create(node), model=model))
    assert model.w.item() == pytest.approx(0.9)


def test_adafactor_can_choose_its_own_lr_but_then_takes_no_ratio_or_schedule():
    own = ("optimizer=adafactor", "optimizer.lr=null")
    (model, optimizer), twin = build(*own), Net()
    train(model, optimizer, range(3), hydra_optim.build_scheduler(optimizer, {}, 3))
    train(twin, by_hand(timm.optim.Adafactor, twin), range(3))
    assert_identical(model, twin)
    with pytest.raises(ConfigError, match="chooses its own"):
        build(*own, "group=head_highlr")
    with pytest.raises(ConfigError, match="sets its own"):
        hydra_optim.build_scheduler(optimizer, {"schedule": {"kind": "cosine"}}, 3)


def test_lbfgs_gets_its_closure_and_is_refused_where_it_cannot():
    model = model_of({"w": [1]})
    cfg = {"optimizer": optim.LBFGS, "lookahead": {"k": 2}}
    optimizer = hydra_optim.build_optimizer(model, cfg)

    def closure():
        optimizer.zero_grad()
        loss = (model.w - 3).square().sum()
        loss.backward()
        return loss

    optimizer.step(closure)
    assert model.w.item() == pytest.approx(3)
    with pytest.raises(ConfigError, match="evaluates the model itself"):
        hydra_optim.build_optimizer(model, {**cfg, "grad_clip": {"norm": 1}})


def test_the_very_class_or_function_given_is_used():
    class Local(optim.SGD):
        pass

    assert type(hydra_optim.build_optimizer(Net(), {"optimizer": Local})) is Local
    factory = functools.wraps(optim.Adam, updated=())(lambda groups, **_: Local(groups))
    assert type(hydra_optim.build_optimizer(Net(), {"optimizer": factory})) is Local


def test_a_target_that_wraps_another_is_clipped_once():
    class Outer(optim.Optimizer):
        def __init__(self, params, lr=0.1):
            self.optimizer = optim.SGD(params, lr)
            super().__init__(self.optimizer.param_groups, self.optimizer.defaults)

        def step(self, closure=None):
            return self.optimizer.step(closure)

    model = model_of({"w": [4]})
    unit_step(
        model, hydra_optim.build_optimizer(model, {"optimizer": Outer, "grad_clip": {"norm": 1}})
    )
    assert model.w.tolist() == pytest.approx([0.95] * 4)


def test_a_wrapper_with_its_own_state_format_works_alone():
    node = {"_target_": "timm.optim.create_optimizer_v2", "opt": "lookahead_momentum", "lr": 0.1}
    model = model_of({"w": [1]})
    with pytest.warns(hydra_optim.OptimWarning, match="by position"):
        unit_step(model, hydra_optim.build_optimizer(model, {"optimizer": node}))
    assert model.w.item() == pytest.approx(0.9)
    with pytest.raises(ConfigError, match="cannot be used with grad_clip"):
        hydra_optim.build_optimizer(model, {"optimizer": node, "grad_clip": {"norm": 1}})


def test_arguments_that_a_class_takes_as_keywords_reach_it():
    low_rank = {"select": {"name": "hidden.weight"}, "options": {"rank": 2}}
    cfg = {
        "optimizer": {"_target_": pytorch_optimizer.GaLore, "scale": 0.5},
        "group": {"low": low_rank},
    }
    groups = hydra_optim.build_optimizer(Net(), cfg).param_groups
    assert [(group["scale"], group.get("rank")) for group in groups] == [(0.5, None), (0.5, 2)]
    with pytest.warns(hydra_optim.OptimWarning, match="turns lr"):
        hydra_optim.build_optimizer(Net(), {"optimizer": pytorch_optimizer.GrokFastAdamW})


@pytest.mark.parametrize("name", [name for name in BY_HAND if name not in ("fusedlamb", *TO_MATCH)])
def test_a_presets_plan_has_no_diff_against_its_class_built_by_hand(name):
    cls, arguments = BY_HAND[name]
    model = Net()
    cfg = hydra_optim.compose(
        f"optimizer={name}", "optimizer.lr=0.01", "optimizer.weight_decay=0.1"
    )
    plan = hydra_optim.resolve(model, cfg)
    assert plan.diff(by_hand(cls, model, lr=0.01, weight_decay=0.1, **arguments)) == []
    found = plan.diff(by_hand(cls, model, lr=0.01, weight_decay=0.2, **arguments))
    matrices = ("stem", "hidden", "head")
    assert found == [f"{layer}.weight: weight_decay 0.1 here, 0.2 there" for layer in matrices]


@pytest.mark.parametrize(
    ("name", "setting", "value", "line"),
    [
        ("fusedlamb", "use_nvlamb", "true", "use_nvlamb False here, True there"),
        ("fusedlamb", "max_grad_norm", "null", "max_grad_norm 1.0 here, None there"),
        ("fusednovograd", "reg_inside_moment", "true", "reg_inside_moment False here, True there"),
    ],
)
def test_a_diff_names_a_setting_of_the_whole_optimizer(name, setting, value, line):
    model, changed = model_of({"w": [1]}), (f"optimizer={name}", f"++optimizer.{setting}={value}")
    plan = hydra_optim.resolve(model, hydra_optim.compose(changed[0]))
    assert plan.diff(hydra_optim.resolve(model, hydra_optim.compose(*changed))) == [f"w: {line}"]
    assert plan.diff(build(*changed, model=model)[1]) == [f"w: {line}"]
