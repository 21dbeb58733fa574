"""What any torch optimizer does, over every kind that `build_optimizer` returns."""

import copy
import gc
import pickle
import weakref

import pytest
import torch
from torch import nn

import hydra_optim
from hydra_optim import ConfigError
from tests.helpers import (
    Net,
    assert_identical,
    build,
    distributed_round_trip,
    leaves_unchanged,
    loss_at,
    through_a_file,
    train,
    unit_step,
    weights,
)

pytestmark = pytest.mark.filterwarnings(
    "error::hydra_optim.OptimWarning", "ignore:torch.distributed is disabled"
)

CLIPPED = ("grad_clip.norm=0.5",)
LOOKAHEAD = ("lookahead.k=3",)
COMBINED = (
    "+group.second.select.name=hidden",
    "+group.second.optimizer={_target_:torch.optim.SGD,lr:0.1,momentum:0.9}",
)
KINDS = {
    "plain": (),
    "sgd": ("optimizer=sgd",),
    "counts_in_groups": ("optimizer=lamb",),
    "native": ("optimizer=fusednovograd", "optimizer.backend=native"),
    "clipped": CLIPPED,
    "lookahead": LOOKAHEAD,
    "combined": COMBINED,
    "all": CLIPPED + LOOKAHEAD + COMBINED,
}


@pytest.fixture(params=KINDS)
def kind(request):
    return KINDS[request.param]


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    torch.backends.cudnn.deterministic = True
    return request.param


def trained(kind, steps, model=None):
    model, optimizer = build(*kind, model=model)
    train(model, optimizer, range(steps))
    return model, optimizer


def test_it_is_an_optimizer_over_each_parameter_once(kind):
    model, optimizer = build(*kind)
    assert isinstance(optimizer, torch.optim.Optimizer)
    held = [
        pair
        for group in optimizer.param_groups
        for pair in zip(group["param_names"], map(id, group["params"]), strict=True)
    ]
    assert sorted(held) == sorted((name, id(p)) for name, p in model.named_parameters())
    assert "lr" in optimizer.defaults
    assert "Parameter Group 0" in repr(optimizer)


@pytest.mark.parametrize("by_keyword", [False, True])
def test_a_closure_runs_once_before_the_update(kind, by_keyword):
    model, optimizer = build(*kind)
    losses = []
    for step in range(4):

        def closure(step=step):
            optimizer.zero_grad()
            losses.append(loss_at(model, step))
            losses[-1].backward()
            return losses[-1]

        returned = optimizer.step(closure=closure) if by_keyword else optimizer.step(closure)
        assert returned is losses[step]
    assert len(losses) == 4
    assert_identical(model, trained(kind, 4)[0])


def test_zero_grad_takes_set_to_none(kind):
    model, optimizer = build(*kind)
    loss_at(model, 0).backward()
    optimizer.zero_grad(set_to_none=False)
    assert all(not weight.grad.any() for weight in model.parameters())
    optimizer.zero_grad()
    assert all(weight.grad is None for weight in model.parameters())


def test_a_torch_scheduler_reaches_the_update_after_a_load(kind):
    model, optimizer = trained([item for item in kind if item not in LOOKAHEAD], 1)
    scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: float(step == 0))
    optimizer.load_state_dict(optimizer.state_dict())
    train(model, optimizer, [1], scheduler)
    before = weights(model)
    train(model, optimizer, [2], scheduler)
    assert_identical(model, before)


def test_a_torch_scheduler_keeps_the_ratios(kind):
    model, optimizer = build(*kind, "+group.slow={select:{name:stem},lr_mult:0.1}")
    peaks = [group["lr"] for group in optimizer.param_groups]
    train(model, optimizer, range(2), torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 4))
    assert [g["lr"] for g in optimizer.param_groups] == pytest.approx([lr / 2 for lr in peaks])


@pytest.mark.parametrize("overflow_at", [0, 2])
def test_a_step_that_the_scaler_skips_changes_nothing(kind, device, overflow_at):
    model, optimizer = build(*kind, model=Net().to(device))
    scaler = torch.amp.GradScaler(device, init_scale=1024)

    def scaled_step(step, overflow):
        scaler.scale(loss_at(model, step)).backward()
        if overflow:
            model.head.bias.grad[0] = torch.inf
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()

    for step in range(4):
        if step == overflow_at:
            with leaves_unchanged(model, optimizer):
                scaled_step(step, overflow=True)
        scaled_step(step, overflow=False)
    assert_identical(model, trained(kind, 4, Net().to(device))[0])


def test_hooks_run_once(kind):
    model, optimizer = build(*kind)
    calls = []
    torch.optim.lr_scheduler.StepLR(optimizer, 5)
    for event in ("step", "state_dict", "load_state_dict"):
        for when in ("pre", "post"):
            register = getattr(optimizer, f"register_{event}_{when}_hook")
            register(lambda seen, *_, name=f"{when} {event}": calls.append((name, seen)))
    unit_step(model, optimizer)
    optimizer.load_state_dict(optimizer.state_dict())
    events = ("step", "state_dict", "load_state_dict")
    assert calls == [(f"{when} {event}", optimizer) for event in events for when in ("pre", "post")]


def test_state_hooks_can_replace_the_state_dict(kind):
    _, optimizer = trained(kind, 2)
    optimizer.register_state_dict_post_hook(lambda _, state: {"wrapped": state})
    optimizer.register_load_state_dict_pre_hook(lambda _, state: state["wrapped"])
    saved = through_a_file(optimizer.state_dict())
    optimizer.state.clear()
    optimizer.load_state_dict(saved)
    assert_identical(optimizer.state_dict()["wrapped"]["state"], saved["wrapped"]["state"])


def test_an_added_group_comes_last_trains_and_resumes(kind):
    def grown():
        model = Net()
        model.stem.requires_grad_(False)
        model, optimizer = trained(kind, 1, model)
        model.stem.requires_grad_(True)
        optimizer.add_param_group({"params": model.stem.parameters(), "lr": 0.02})
        return model, optimizer

    model, optimizer = grown()
    assert optimizer.param_groups[-1]["param_names"] == ["stem.weight", "stem.bias"]
    assert optimizer.param_groups[-1]["lr"] == 0.02
    with pytest.raises(ValueError, match="more than one"):
        optimizer.add_param_group({"params": [model.hidden.weight]})
    train(model, optimizer, range(1, 4))
    assert not torch.equal(model.stem.weight, Net().stem.weight)

    twin, resumed = grown()
    twin.load_state_dict(model.state_dict())
    resumed.load_state_dict(through_a_file(optimizer.state_dict()))
    train(model, optimizer, range(4, 7))
    train(twin, resumed, range(4, 7))
    assert_identical(model, twin)


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_a_copy_steps_alone_and_still_loads_by_name(kind, clone):
    model, optimizer = trained(kind, 2)
    torch.optim.lr_scheduler.StepLR(optimizer, 100)
    optimizer.register_step_post_hook(lambda *_: pytest.fail("the original's hook ran"))
    twin, copied = clone((model, optimizer))
    with leaves_unchanged(model, optimizer):
        train(twin, copied, range(2, 4))
    saved = through_a_file(copied.state_dict())
    saved["param_groups"].reverse()
    copied.load_state_dict(saved)
    train(twin, copied, range(4, 7))
    assert_identical(twin, trained(kind, 7)[0])


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_run_stopped_at_any_step_goes_on_bit_for_bit(kind, device, dtype):
    unbroken, _ = trained(kind, 7, Net().to(device, dtype))
    assert not torch.equal(unbroken.hidden.weight, Net().to(device, dtype).hidden.weight)
    for stop in range(7):
        model, optimizer = trained(kind, stop, Net().to(device, dtype))
        saved = through_a_file((model.state_dict(), optimizer.state_dict()))
        model, optimizer = build(*kind, model=Net(seed=1).to(device, dtype))
        optimizer.load_state_dict(saved[1])
        model.load_state_dict(saved[0])
        train(model, optimizer, range(stop, 7))
        assert_identical(model, unbroken)


def with_unused_layer(seed=0):
    model = Net(seed)
    model.unused = nn.Linear(2, 2)
    return model


def test_leftover_gradients_cannot_hide_distributed_state(kind, tmp_path):
    model, optimizer = build(*kind)
    loss_at(model, 0).backward()
    with pytest.raises((ConfigError, RuntimeError), match=r"zero_grad|Missing optimizer state"):
        distributed_round_trip(tmp_path, trained(kind, 2), (model, optimizer))


@pytest.mark.parametrize("position", range(3))
def test_a_part_with_no_parameters_is_left_out(position, tmp_path):
    names = ["stem", "hidden"]
    names.insert(position, "absent")
    rules = [
        f"+group.{n}={{select:{{name:{n}}},optimizer:${{optimizer}},optional:true}}" for n in names
    ]
    model, optimizer = build(*rules, model=Net(seed=1))
    assert list(optimizer.optimizers) == ["default", "stem", "hidden"]
    distributed_round_trip(tmp_path, trained(rules, 2), (model, optimizer))
    train(model, optimizer, range(2, 4))
    assert_identical(model, trained(rules, 4)[0])


def test_a_parameter_without_a_gradient_waits_and_then_starts(kind):
    model, optimizer = trained(kind, 4, with_unused_layer())
    optimizer.load_state_dict(through_a_file(optimizer.state_dict()))
    assert_identical(model.unused, with_unused_layer().unused)
    assert not optimizer.state.get(model.unused.weight)
    unit_step(model, optimizer)
    assert (model.unused.bias < with_unused_layer().unused.bias).all()


@pytest.mark.parametrize("target", ["SGD", "SparseAdam"])
@pytest.mark.parametrize("extras", [{}, {"grad_clip": {"norm": 1}, "lookahead": {"k": 1}}])
def test_sparse_gradients(target, extras):
    model = nn.Embedding.from_pretrained(torch.ones(3, 4), freeze=False, sparse=True)
    cfg = {"optimizer": {"_target_": f"torch.optim.{target}", "lr": 0.1}, **extras}
    optimizer = hydra_optim.build_optimizer(model, cfg)
    model(torch.tensor([1, 1])).sum().backward()
    optimizer.step()
    # Row 1 has gradient 2 and norm 4; Adam's first step is lr; Lookahead halves the move.
    move = {"SGD": 0.05 if extras else 0.2, "SparseAdam": 0.1}[target] / (2 if extras else 1)
    assert model.weight[:, 0].tolist() == pytest.approx([1, 1 - move, 1])


def test_a_discarded_optimizer_is_freed_at_once(kind):
    trained(kind, 1)  # torch's first step imports modules, whose frames linger
    gc.disable()
    try:
        model, optimizer = trained(kind, 1)
        moment = weakref.ref(max(optimizer.state[model.head.weight].values(), key=torch.numel))
        del optimizer
        assert moment() is None
    finally:
        gc.enable()


def test_hooks_that_run_twice_count_one_step():
    class Logged(torch.optim.AdamW):
        def step(self, closure=None):
            return super().step(closure)

    build()  # torch now wraps AdamW's own step in the hooks too
    model, cfg = Net(), {"optimizer": Logged, "schedule": {"kind": "linear"}}
    optimizer = hydra_optim.build_optimizer(model, cfg)
    train(model, optimizer, range(8), hydra_optim.build_scheduler(optimizer, cfg, 8))
    assert optimizer.state[model.head.bias]["step"] == 8
