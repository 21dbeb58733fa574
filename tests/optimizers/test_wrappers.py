"""What others put around our optimizer, or around its step. And what saving must not do."""

import functools

import pytest
import pytorch_optimizer
import schedulefree
import torch
from torch.optim.optimizer import register_optimizer_step_pre_hook

import hydra_optim
from hydra_optim import ConfigError, Lookahead, Monitor, OptimWarning, eval_weights
from tests.helpers import SGD, Net, build, model_of, train, unit_step
from tests.integrations.toy import EXPERTS_ON_MUON, Experts

pytestmark = pytest.mark.filterwarnings("error::hydra_optim.OptimWarning")


class UnderAnotherName(torch.optim.Optimizer):
    def __init__(self, inner):
        self.core = inner

    param_groups = property(lambda self: self.core.param_groups)
    defaults = property(lambda self: self.core.defaults)

    def step(self, closure=None):
        return self.core.step(closure)


class InAClosure(torch.optim.Optimizer):
    def __init__(self, inner):
        self.param_groups, self.defaults = inner.param_groups, inner.defaults
        self.step = lambda: inner.step()


@pytest.mark.parametrize("wrap", [UnderAnotherName, InAClosure])
@pytest.mark.parametrize("rules", [{}, {"b": {"select": {"name": "b"}, "optimizer": SGD}}])
def test_we_see_through_a_wrapper_that_we_do_not_know(wrap, rules):
    model = model_of({"a": [1], "b": [1]})
    cfg = {"optimizer": SGD, "group": rules, "weight_average": {"decay": 0.5}}
    cfg["schedule"] = {"kind": "linear"}
    wrapper = wrap(hydra_optim.build_optimizer(model, cfg))
    scheduler, monitor = hydra_optim.build_scheduler(wrapper, cfg, 2), Monitor(model, wrapper, 1)
    for _ in range(2):
        unit_step(model, wrapper)
        scheduler.step()
    with eval_weights(wrapper):  # the weight went 1, 0.9, 0.85
        assert model.b.item() == pytest.approx(0.9)
    assert monitor.step == 2
    hydra_optim.replan(wrapper, model, cfg)


@pytest.mark.parametrize("stage", ["weight_average.decay=0.5", "lookahead.k=2"])
def test_a_wrapper_that_cannot_be_seen_through_is_refused(stage):
    wrapper = InAClosure(build(stage)[1])
    wrapper.param_groups = [dict(group) for group in wrapper.param_groups]
    with pytest.raises(ConfigError, match=r"InAClosure .* cannot be found inside it"):
        eval_weights(wrapper)


def wrap_the_instance(optimizer, after, monkeypatch):
    inner = optimizer.step
    optimizer.step = functools.wraps(inner)(lambda *args: (inner(*args), after())[0])


def wrap_the_class(optimizer, after, monkeypatch):
    inner = type(optimizer).step
    wrapper = functools.wraps(inner)(lambda *args: (inner(*args), after())[0])
    monkeypatch.setattr(type(optimizer), "step", wrapper)


def wrap_under_a_scheduler(optimizer, after, monkeypatch):
    torch.optim.lr_scheduler.StepLR(optimizer, 99)
    wrap_the_instance(optimizer, after, monkeypatch)


def hook(optimizer, after, monkeypatch):
    optimizer.register_step_post_hook(lambda *_: after())


@pytest.mark.parametrize("wrap", [wrap_the_instance, wrap_the_class, wrap_under_a_scheduler, hook])
@pytest.mark.parametrize("inner", ["stock", "ours", "a part"])
def test_what_wraps_a_step_is_called_each_time_and_before_the_sync(inner, wrap, monkeypatch):
    model, seen = model_of({"w": [1]}), []
    if inner == "a part":
        optimizer = hydra_optim.build_optimizer(model, {"optimizer": SGD, "lookahead": {"k": 2}})
    elif inner == "ours":
        optimizer = Lookahead(hydra_optim.build_optimizer(model, {"optimizer": SGD}), k=2)
    else:
        optimizer = Lookahead(torch.optim.SGD(model.parameters(), 0.1, fused=True), k=2)
    wrap(optimizer.optimizer, lambda: seen.append(model.w.item()), monkeypatch)
    for _ in range(4):
        unit_step(model, optimizer)
    assert seen == pytest.approx([0.9, 0.8, 0.8, 0.7])


def test_a_hook_runs_once_also_if_the_class_is_patched(monkeypatch):
    (model, optimizer), calls = build(), []
    wrap_the_class(optimizer, lambda: calls.append("patch"), monkeypatch)
    hook(optimizer, lambda: calls.append("hook"), monkeypatch)
    unit_step(model, optimizer)
    assert calls == ["patch", "hook"]


def test_a_class_gets_its_steps_own_arguments():
    class Scaled(torch.optim.SGD):
        def step(self, times, *, more=0):
            for _ in range(times + more):
                super().step()
            return "done"

    model = model_of({"w": [1]})
    optimizer = hydra_optim.build_optimizer(model, {"optimizer": SGD | {"_target_": Scaled}})
    model.w.grad = torch.ones(1)
    assert optimizer.step(2, more=1) == "done"
    assert model.w.item() == pytest.approx(0.7)


def test_hooks_find_muons_stacked_experts_not_yet_updated():
    model = Experts()
    optimizer, before = hydra_optim.build_optimizer(model, EXPERTS_ON_MUON), model.experts.clone()
    monitor = Monitor(model, optimizer, every=1)
    model().backward()
    optimizer.step()
    moved = (model.experts - before).norm() / before.norm()
    assert monitor.metrics["update_ratio/default"] == pytest.approx(moved.item(), rel=1e-5)
    assert monitor.metrics["grad_norm/default"] == pytest.approx(model.gradient.norm().item())


class Logged(torch.optim.AdamW):
    def step(self, closure=None):
        return super().step(closure)


def with_an_unused_layer(target, dtype=torch.float32, **cfg):
    model = Net().to(dtype)
    model.unused = torch.nn.Linear(2, 2).to(dtype)
    optimizer = hydra_optim.build_optimizer(model, {"optimizer": target, **cfg})
    getattr(optimizer, "train", lambda: None)()
    train(model, optimizer, [0])
    getattr(optimizer, "eval", lambda: None)()
    return model, optimizer


@pytest.mark.parametrize(
    "target", [torch.optim.AdamW, torch.optim.NAdam, Logged, schedulefree.AdamWScheduleFree]
)
def test_saving_fires_no_step_hooks(target):
    _, optimizer = with_an_unused_layer(target)
    optimizer.register_step_pre_hook(lambda *_: pytest.fail("its own hook ran"))
    calls = []
    with register_optimizer_step_pre_hook(lambda *_: calls.append("global")):
        state = optimizer.state_dict()["state"]
        torch.optim.SGD([torch.ones(1)]).step()
    assert calls == ["global"]
    assert len({frozenset(entry) for entry in state.values()}) == 1 and len(state) == 10


def test_saving_reports_an_error_and_still_gives_the_state():
    class Picky(torch.optim.NAdam):
        def step(self, closure=None):
            if len(self.param_groups[0]["params"]) < 3:
                raise ValueError("too few")
            return super().step(closure)

    _, optimizer = with_an_unused_layer(Picky)
    with pytest.warns(OptimWarning, match=r"distributed\.checkpoint.*Picky.*ValueError: too few"):
        assert len(optimizer.state_dict()["state"]) == 8


def test_blank_state_can_be_made_for_a_class_with_entries_of_its_own():
    _, optimizer = with_an_unused_layer(pytorch_optimizer.SPAM)
    assert {8, 9} <= optimizer.state_dict()["state"].keys()


@pytest.mark.parametrize("target", [torch.optim.LBFGS, torch.optim.SparseAdam])
def test_a_class_that_no_distributed_checkpoint_can_step_saves_quietly(target):
    model = model_of({"used": [2], "unused": [2]})
    optimizer = hydra_optim.build_optimizer(model, {"optimizer": target})

    def closure():
        grad = model.used.detach().clone()
        model.used.grad = grad.to_sparse() if target is torch.optim.SparseAdam else grad
        return grad.square().sum()

    optimizer.step(closure)
    assert list(optimizer.state_dict()["state"]) == [0]


def described(value, depth=0):
    """All that our objects hold, down to the identity of each tensor."""
    if isinstance(value, dict):
        return [(described(key, depth), described(item, depth)) for key, item in value.items()]
    if isinstance(value, list | tuple | set):
        return [described(item, depth) for item in value]
    is_ours = "hydra_optim.optimizers" in type(value).__module__ and hasattr(value, "__dict__")
    if (is_ours or isinstance(value, torch.optim.Optimizer)) and depth < 4:
        return described(vars(value), depth + 1)
    return value if isinstance(value, str | int | float) else id(value)


@pytest.mark.parametrize("steps", [0, 2])
def test_no_getter_changes_anything(steps):
    stages = ("lookahead.k=3", "weight_average.decay=0.9", "grad_clip.norm=1")
    model, optimizer = build(
        "group=muon", "weight_rounding=master", *stages, model=Net().bfloat16()
    )
    train(model, optimizer, range(steps))
    optimizer.optimizers["muon"].add_param_group({"params": torch.nn.Parameter(torch.ones(4, 4))})
    before = described(optimizer)
    for name in (
        "param_groups",
        "defaults",
        "optimizer",
        "optimizers",
        "grad_norm",
        "skipped_steps",
    ):
        getattr(optimizer, name)
    dict(optimizer.state)
    optimizer.state_dict()
    assert described(optimizer) == before
