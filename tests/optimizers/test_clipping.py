import math
import warnings

import pytest
import torch

import hydra_optim
from hydra_optim import OptimWarning
from tests.helpers import (
    SGD,
    Net,
    assert_identical,
    build,
    loss_at,
    model_of,
    through_a_file,
    train,
    unit_step,
    weights,
)


@pytest.mark.parametrize("fused", [True, False])
def test_clipping_comes_after_unscaling(fused):
    model = model_of({"w": [2]})
    cfg = {"optimizer": {"_target_": torch.optim.AdamW, "fused": fused}, "grad_clip": {"norm": 1}}
    optimizer = hydra_optim.build_optimizer(model, cfg)
    scaler = torch.amp.GradScaler("cpu", init_scale=1024)
    scaler.scale((model.w * torch.tensor([3.0, 4.0])).sum()).backward()
    scaler.step(optimizer)
    assert optimizer.grad_norm.item() == pytest.approx(5)
    assert optimizer.state[model.w]["exp_avg"].tolist() == pytest.approx([0.06, 0.08])


@pytest.mark.parametrize(
    ("clip", "norm", "clipped"),
    [
        ({"norm": 1}, 5, [0.6, -0.8]),
        ({"norm": 10}, 5, [3, -4]),
        ({"norm": 1, "norm_type": "inf"}, 4, [0.75, -1]),
        ({"norm": 3.5, "norm_type": 1}, 7, [1.5, -2]),
        ({"value": 3.5}, 5, [3, -3.5]),
        ({"norm": 1, "value": 0.7}, 5, [0.6, -0.7]),
    ],
)
def test_one_norm_spans_a_fused_and_an_unfused_optimizer(clip, norm, clipped):
    model = model_of({"a": [1], "b": [1]})
    second = {"select": {"name": "b"}, "optimizer": {**SGD, "fused": False}}
    cfg = {"optimizer": SGD, "group": {"second": second}, "grad_clip": clip}
    optimizer = hydra_optim.build_optimizer(model, cfg)
    optimizer.step(lambda: (3 * model.a - 4 * model.b).sum().backward())
    assert optimizer.grad_norm.item() == pytest.approx(norm)
    assert [model.a.item(), model.b.item()] == pytest.approx([1 - 0.1 * g for g in clipped])


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("name", ["adamw", "sgd", "lion", "fusedlamb"])
def test_it_equals_torchs_clipping(name, device):
    model, optimizer = build(f"optimizer={name}", "grad_clip.norm=0.3", model=Net().to(device))
    twin, reference = build(f"optimizer={name}", model=Net().to(device))
    reference.register_step_pre_hook(
        lambda *_: torch.nn.utils.clip_grad_norm_(twin.parameters(), 0.3) and None
    )
    train(model, optimizer, range(4))
    train(twin, reference, range(4))
    torch.testing.assert_close(weights(model), weights(twin), rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("bad", [math.nan, math.inf])
@pytest.mark.parametrize("clip", ["grad_clip.norm=1", "grad_clip.value=1"])
def test_a_non_finite_norm_skips_the_whole_step(clip, bad):
    model, optimizer = build(clip, "lookahead.k=2")
    train(model, optimizer, [0])
    loss_at(model, 1).backward()
    model.head.bias.grad[0] = bad
    before = weights(model), through_a_file(optimizer.state_dict()["state"])
    with pytest.warns(OptimWarning, match="not finite"):
        optimizer.step()
    assert_identical((weights(model), optimizer.state_dict()["state"]), before)
    assert optimizer.param_groups[0]["lookahead_step"] == 1


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["adamw", "sgd", "fusedlamb", "fusednovograd"])
def test_a_gpu_skips_a_step_without_waiting_and_warns_later(name):
    overrides = [f"optimizer={name}", "grad_clip.norm=0.3"]
    overrides += ["optimizer.backend=native"] if name.startswith("fused") else []
    torch.backends.cudnn.deterministic = True
    model, optimizer = build(*overrides, model=Net().cuda())
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", OptimWarning)
        for step in (None, 0, None, 1, 2):
            loss_at(model, step or 0).backward()
            if step is None:
                model.head.bias.grad[0] = math.nan
            torch.cuda.synchronize()
            torch.cuda.set_sync_debug_mode("error" if optimizer.state else "default")
            try:
                optimizer.step()
            finally:
                torch.cuda.set_sync_debug_mode("default")
            optimizer.zero_grad()
    assert sum("not finite" in str(warning.message) for warning in caught) == 2
    assert optimizer.skipped_steps == 2
    twin, reference = build(*overrides, model=Net().cuda())
    train(twin, reference, range(3))
    assert_identical(model, twin)


def test_clipping_by_value_mends_gradients_whose_norm_overflows():
    model = model_of({"w": [4]})
    optimizer = hydra_optim.build_optimizer(model, {"optimizer": SGD, "grad_clip": {"value": 1}})
    unit_step(model, optimizer, gradient=3e38)
    assert model.w.tolist() == pytest.approx([0.9] * 4)


@pytest.mark.parametrize("name", ["adamw", "lion"])
def test_skipped_steps_are_counted(name):
    model, optimizer = build(f"optimizer={name}", "grad_clip.norm=1")
    with pytest.warns(OptimWarning, match="not finite"):
        for gradient in (1.0, math.nan, 1.0, math.nan, 1.0):
            unit_step(model, optimizer, gradient)
    assert optimizer.skipped_steps == 2
    assert build()[1].skipped_steps == 0


@pytest.mark.parametrize("key", ["grad_clip.norm", "lookahead.k"])
def test_a_part_that_is_stepped_alone_says_what_it_misses(key):
    model, optimizer = build(f"{key}=1", "group=muon")
    with pytest.warns(OptimWarning, match=f"Muon was stepped by itself.* {key.split('.')[0]}"):
        unit_step(model, optimizer.optimizers["muon"])


@pytest.mark.filterwarnings("error")
def test_parts_with_nothing_around_them_may_be_stepped_alone():
    (model, optimizer), (twin, whole) = build("group=muon"), build("group=muon")
    for part in optimizer.optimizers.values():
        unit_step(model, part)
    unit_step(twin, whole)
    assert_identical(model, twin)


RULES = {
    "late": {"select": {"name": ["hidden", "head"]}, "grad_clip": {"norm": 0.2}},
    "early": {
        "select": {"name": ["stem", "hidden"]},
        "grad_clip": {"norm": 0.02, "norm_type": math.inf, "value": 0.01},
    },
}


@pytest.mark.parametrize("run", [{}, {"norm": 0.1}, {"norm": math.inf}, {"value": 0.02}], ids=str)
@pytest.mark.parametrize("order", [("late", "early"), ("early", "late")], ids="-".join)
def test_rules_clip_in_their_order_and_before_the_run(order, run):
    """Each rule spans several groups and two optimizers, and the two share a layer."""
    model, twin = Net(), Net()
    apart = {"apart": {"select": {"name": "*.bias"}, "optimizer": SGD | {"fused": False}}}
    rules = apart | {name: RULES[name] for name in order}
    cfg = {"optimizer": SGD, "group": rules, "grad_clip": run}
    optimizer = hydra_optim.build_optimizer(model, cfg)
    monitor = hydra_optim.Monitor(model, optimizer, every=1)
    reference = torch.optim.SGD(twin.parameters(), lr=0.1)
    for step in range(3):
        train(model, optimizer, [step])
        loss_at(twin, step).backward()
        raw = torch.cat([weight.grad.flatten() for weight in twin.parameters()]).norm().item()
        assert [optimizer.grad_norm.item(), monitor.grad_norm] == pytest.approx([raw, raw])
        clips = [(RULES[name]["select"]["name"], RULES[name]["grad_clip"]) for name in order]
        for layers, clip in [*clips, ([""], run)]:
            chosen = [w for layer in layers for w in twin.get_submodule(layer).parameters()]
            norm, norm_type = clip.get("norm", math.inf), clip.get("norm_type", 2)
            torch.nn.utils.clip_grad_norm_(chosen, norm, norm_type)
            torch.nn.utils.clip_grad_value_(chosen, clip.get("value", math.inf))
        reference.step()
        reference.zero_grad()
    torch.testing.assert_close(weights(model), weights(twin), rtol=0, atol=2e-7)


@pytest.mark.parametrize("name", ["a", "b"])
def test_a_rules_clipping_does_not_hide_an_infinite_gradient(name):
    model = model_of({"a": [1], "b": [1]})
    rule = {"select": {"name": "a"}, "grad_clip": {"value": 1}}
    optimizer = hydra_optim.build_optimizer(model, {"optimizer": SGD, "group": {"rule": rule}})
    with pytest.warns(OptimWarning, match="not finite"):
        optimizer.step(lambda: (model.a + model.b + math.inf * getattr(model, name)).backward())
    assert (model.a.item(), model.b.item(), optimizer.skipped_steps) == (1, 1, 1)


def test_a_rule_without_gradients_is_passed_over():
    model = model_of({"a": [1], "b": [1]})
    rule = {"select": {"name": "a"}, "grad_clip": {"norm": 1, "value": 1}}
    optimizer = hydra_optim.build_optimizer(model, {"optimizer": SGD, "group": {"rule": rule}})
    optimizer.step(lambda: (5 * model.b).backward())
    assert (model.a.item(), model.b.item()) == (1, 0.5)
