"""Particular ways in which tensors change. `test_changing_runs.py` mixes them at random."""

import copy
import functools

import pytest
import timm.optim
import torch
from torch import nn

import hydra_optim
from hydra_optim import ConfigError, eval_weights, replan
from tests.helpers import (
    ADAMW,
    SGD,
    Net,
    assert_identical,
    build,
    composed,
    leaves_unchanged,
    loss_at,
    model_of,
    optimizer_presets,
    through_a_file,
    train,
    unit_step,
    weights,
)

pytestmark = pytest.mark.filterwarnings("error::hydra_optim.OptimWarning")

BF16 = torch.bfloat16
ALL_STAGES = ("grad_clip.norm=1", "lookahead.k=2", "weight_average.decay=0.5")
CLASSES = optimizer_presets(but=["adahessian"])


@pytest.mark.parametrize("rows", [24, 64])
@pytest.mark.parametrize("stages", [(), ALL_STAGES, ("group=muon",)])
def test_resized_token_embeddings_are_refused_until_replan(stages, rows):
    transformers = pytest.importorskip("transformers")
    sizes = {"n_embd": 8, "n_layer": 1, "n_head": 2, "n_positions": 4}
    model = transformers.GPT2LMHeadModel(transformers.GPT2Config(vocab_size=40, **sizes))
    _, optimizer = build(*stages, model=model)

    def backward():
        model.zero_grad()
        model(tokens := torch.arange(4)[None], labels=tokens).loss.backward()

    backward()
    optimizer.step()
    model.resize_token_embeddings(rows, mean_resizing=False)
    backward()
    for _ in range(2):
        message = rf"transformer\.wte\.weight now has shape \[{rows}, 8\].*\[40, 8\].*replan"
        with leaves_unchanged(model, optimizer), pytest.raises(RuntimeError, match=message):
            optimizer.step()
    replan(optimizer, model, composed(*stages))
    optimizer.step()
    assert optimizer.state[model.transformer.wte.weight]["step"] == 1
    assert optimizer.state[model.transformer.wpe.weight]["step"] == 2


@pytest.mark.parametrize(
    ("old", "shape"), [([200, 130], [130, 200]), ([200, 130], [26000]), ([130, 130], [140, 130])]
)
@pytest.mark.parametrize("name", CLASSES)
def test_every_class_refuses_a_resize_and_starts_again_after_replan(name, old, shape):
    if name == "lars":
        pytest.skip("it has no state")
    model, optimizer = build(f"optimizer={name}", model=model_of({"w": old}))
    unit_step(model, optimizer)
    model.w.data = torch.ones(shape)
    with pytest.raises(RuntimeError, match=r"w now has shape.*replan"):
        unit_step(model, optimizer)
    replan(optimizer, model, composed(f"optimizer={name}"))
    twin, fresh = build(f"optimizer={name}", model=model_of({"w": shape}))
    for group in optimizer.param_groups:
        group.pop("step", None)  # timm's Lamb has one count for a whole group
    unit_step(model, optimizer)
    unit_step(twin, fresh)
    assert_identical(model, twin)


@pytest.mark.parametrize("part", ["gradient", "exp_avg_sq"])
@pytest.mark.parametrize("extra", [{}, {"capturable": False, "amsgrad": True}])
@pytest.mark.parametrize("subclass", [False, True])
def test_a_gradient_or_a_moment_of_another_shape_is_refused(part, extra, subclass):
    cls = type("Mine", (torch.optim.AdamW,), {}) if subclass else torch.optim.AdamW
    model = model_of({"w": [5000]})
    optimizer = hydra_optim.build_optimizer(model, {"optimizer": {"_target_": cls, **extra}})
    unit_step(model, optimizer)
    (model.w.grad if part == "gradient" else optimizer.state[model.w][part]).data = torch.ones(3)
    with pytest.raises(RuntimeError, match=rf"w now has shape \[5000\], but its {part} is"):
        optimizer.step()


def test_a_resized_weight_without_a_gradient_waits():
    model, optimizer = build(model=model_of({"a": [2], "b": [2]}))
    unit_step(model, optimizer)
    model.b.data, model.b.grad = torch.ones(3), None
    optimizer.step()
    assert optimizer.state[model.a]["step"] == 2


@pytest.mark.parametrize("subclass", [False, True])
def test_a_weight_with_gaps_is_stepped_as_by_the_unfused_class(subclass):
    cls = type("Mine", (torch.optim.AdamW,), {}) if subclass else torch.optim.AdamW
    model, twin, big = model_of({"w": [3, 4]}), model_of({"w": [3, 4]}), torch.ones(3, 9)
    optimizer = hydra_optim.build_optimizer(model, {"optimizer": cls})
    reference = torch.optim.AdamW(twin.parameters(), foreach=False)
    model.w.data = big[:, :4]
    for each, stepper in ((model, optimizer), (twin, reference)):
        each.w.grad = torch.arange(12.0).view(3, 4) - 5
        stepper.step()
    assert_identical(model, twin)
    assert big[:, 4:].eq(1).all() and optimizer.param_groups[0]["fused"]


@pytest.mark.parametrize("dtype", [torch.float32, BF16])
@pytest.mark.parametrize(
    "overrides",
    [(), ("optimizer=sgd",), ("optimizer=fusedlamb",), ("weight_rounding=master",), ALL_STAGES],
    ids=" ".join,
)
def test_autograd_notices_a_step_between_forward_and_backward(overrides, dtype):
    model, optimizer = build(*overrides, model=Net().to(dtype))
    loss = loss_at(model, 0)
    unit_step(model, optimizer)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


@pytest.mark.parametrize("closure", [False, True])
@pytest.mark.parametrize("name", ["adamw", "rmsprop"])
def test_requires_grad_may_be_off_at_a_step_and_at_a_save(name, closure):
    overrides = (f"optimizer={name}", "lookahead.k=3", "weight_average.decay=0.5")
    (model, optimizer), (twin, reference) = build(*overrides), build(*overrides)
    train(twin, reference, range(5))

    def backward(step):
        model.requires_grad_().zero_grad()
        loss_at(model, step).backward()
        model.requires_grad_(False)

    for step in range(5):
        if step == 2:
            model.zero_grad()
            saved = through_a_file(optimizer.state_dict())
            _, optimizer = build(*overrides, model=model.requires_grad_())
            model.requires_grad_(False).zero_grad()
            optimizer.load_state_dict(saved)
        if closure:
            optimizer.step(functools.partial(backward, step))
        else:
            backward(step)
            optimizer.step()
    assert_identical(model, twin)
    with eval_weights(optimizer), eval_weights(reference):
        assert_identical(model, twin)


def on_one_memory(dtype=torch.float32):
    model = model_of({"a": [4096], "b": [4096]}).to(dtype)
    model.load_state_dict(dict.fromkeys("ab", torch.ones(4096, dtype=dtype)), assign=True)
    assert model.a is not model.b and model.a.data_ptr() == model.b.data_ptr()
    return model


@pytest.mark.parametrize(
    ("dtype", "rounding"), [(torch.float32, "auto"), (BF16, "auto"), (BF16, "master")]
)
@pytest.mark.parametrize("kernels", ["auto", "torch"])
def test_two_parameters_on_one_memory(dtype, rounding, kernels, monkeypatch):
    monkeypatch.setenv("HYDRA_OPTIM_KERNELS", kernels)
    model = on_one_memory(dtype)
    cfg = {"optimizer": SGD, "lookahead": {"k": 2}, "weight_average": {"decay": 0.5}}
    optimizer = hydra_optim.build_optimizer(model, cfg | {"weight_rounding": rounding})
    # Each step takes both updates, 0.2. The sync goes half-way from 1 to 0.6.
    for weight, average in [(0.8, 0.9), (0.8, 0.85), (0.6, 0.725)]:
        unit_step(model, optimizer)
        with leaves_unchanged(model, optimizer), eval_weights(optimizer):
            assert model.a.float().mean().item() == pytest.approx(average, abs=3e-3)
        assert model.a.float().mean().item() == pytest.approx(weight, abs=3e-3)


def drop_on_the_part(optimizer, weight):
    del optimizer.optimizer.state[weight]


DROPS = {
    "del": lambda optimizer, weight: optimizer.state.__delitem__(weight),
    "assign": lambda optimizer, weight: optimizer.state.__setitem__(weight, {}),
    "clear the entry": lambda optimizer, weight: optimizer.state[weight].clear(),
    "clear all": lambda optimizer, weight: optimizer.state.clear(),
    "replace all": lambda optimizer, weight: setattr(optimizer, "state", {}),
    "on the part": drop_on_the_part,
}


@pytest.mark.parametrize("how", DROPS)
@pytest.mark.parametrize("momentum", [0, 0.9])
def test_the_copies_go_with_a_dropped_entry(how, momentum):
    if how == "on the part" and not momentum:
        pytest.skip("the part has no entry to drop")
    model = model_of({"w": [1]})
    cfg = {"optimizer": SGD | {"momentum": momentum}, "lookahead": {"k": 2}}
    optimizer = hydra_optim.build_optimizer(model, cfg | {"weight_average": {"decay": 0.5}})
    unit_step(model, optimizer)
    nn.init.zeros_(model.w)
    DROPS[how](optimizer, model.w)
    with eval_weights(optimizer):
        assert model.w.item() == 0
    assert optimizer.state_dict()["state"][0]["lookahead_slow"].item() == 0
    unit_step(model, optimizer)
    assert model.w.item() == pytest.approx(-0.05)


def grow(model, optimizer):
    """As Gaussian splatting does."""
    old, entry = model.a, optimizer.state.pop(model.a)
    model.a = nn.Parameter(torch.cat([old.detach(), torch.ones(3)]))
    for key in entry.keys() - {"step"}:
        entry[key] = torch.cat([entry[key], torch.zeros(3)])
    optimizer.param_groups[0]["params"][0], optimizer.state[model.a] = model.a, entry


def append(model, optimizer):
    model.c = nn.Parameter(torch.ones(2))
    optimizer.param_groups[0]["params"].append(model.c)


def remove(model, optimizer):
    optimizer.state.pop(optimizer.param_groups[0]["params"].pop(0))
    del model.a


def reorder(model, optimizer):
    optimizer.param_groups[0]["params"].reverse()


def swap_in_the_model(model, optimizer):
    model.a, model.b = model.b, model.a


def rename_in_the_model(model, optimizer):
    model.c, model.b = model.b, model.a
    del model.a


@pytest.mark.parametrize("steps_after", [0, 1])
@pytest.mark.parametrize("stages", [(), ALL_STAGES])
@pytest.mark.parametrize(
    "edit", [grow, append, remove, reorder, swap_in_the_model, rename_in_the_model]
)
def test_a_checkpoint_after_surgery_loads_into_the_model_as_it_now_is(edit, stages, steps_after):
    def step(model, optimizer):
        for name, weight in model.named_parameters():
            weight.grad = (weight.detach() * ord(name)).sin()
        optimizer.step()

    model, optimizer = build("group=none", *stages, model=model_of({"a": [2], "b": [2]}))
    step(model, optimizer)
    edit(model, optimizer)
    for _ in range(steps_after):
        step(model, optimizer)
    saved = through_a_file(optimizer.state_dict())
    twin, resumed = build("group=none", *stages, model=copy.deepcopy(model))
    resumed.load_state_dict(saved)
    optimizer.load_state_dict(saved)
    for _ in range(2):
        step(model, optimizer)
        step(twin, resumed)
    assert_identical(model, twin)
    assert resumed.state[twin.b]["step"] == 3 + steps_after


@pytest.mark.parametrize("name", CLASSES)
def test_after_replan_the_groups_equal_the_plan(name):
    first = (f"optimizer={name}", "optimizer.lr=5e-3", "optimizer.weight_decay=0.1")
    model, optimizer = build(*first)
    train(model, optimizer, range(2))
    second = [f"optimizer={name}", "optimizer.lr=1e-4", "optimizer.weight_decay=0.2"]
    second += ["++optimizer.eps=0.01"] if isinstance(optimizer.defaults.get("eps"), float) else []
    replan(optimizer, model, composed(*second))

    def settings(each):
        left_out = ("params", "step")
        return [{k: v for k, v in g.items() if k not in left_out} for g in each.param_groups]

    assert settings(optimizer) == settings(build(*second)[1])
    assert [group["weight_decay"] for group in optimizer.param_groups] == [0.2, 0]


def test_replan_keeps_what_a_class_stores_beside_the_parameters():
    cfg = {"optimizer": {"_target_": "pytorch_optimizer.MADGRAD", "lr": 0.01}}
    model, twin = Net(), Net()
    train(model, hydra_optim.build_optimizer(model, cfg), range(6))
    train(twin, optimizer := hydra_optim.build_optimizer(twin, cfg), range(3))
    replan(optimizer, twin, cfg)
    train(twin, optimizer, range(3, 6))
    assert_identical(model, twin)


@pytest.mark.parametrize("dtype", [BF16, torch.float16, torch.float64])
@pytest.mark.parametrize("rounding", ["auto", "master"])
@pytest.mark.parametrize("name", ["adamw", "sgd", "lion", "lamb", "fusedlamb"])
def test_after_a_cast_and_replan_the_state_goes_on(name, rounding, dtype):
    overrides = (f"optimizer={name}", f"weight_rounding={rounding}")
    (model, optimizer), (twin, reference) = build(*overrides), build(*overrides)
    train(twin, reference, range(3))
    train(model, optimizer, range(2))
    replan(optimizer, model.to(dtype), composed(*overrides))
    train(model, optimizer, [2])
    key = "momentum_buffer" if name == "sgd" else "exp_avg"
    found, expected = optimizer.state[model.head.bias][key], reference.state[twin.head.bias][key]
    torch.testing.assert_close(found.float(), expected, rtol=0, atol=0.03 * expected.abs().max())


@pytest.mark.parametrize("dtype", [BF16, torch.float64])
def test_sgd_follows_a_cast_and_adamw_refuses_it_as_torchs_do(dtype):
    model = model_of({"w": [4096]})
    optimizer = hydra_optim.build_optimizer(model, {"optimizer": SGD | {"momentum": 0.5}})
    unit_step(model, optimizer)
    unit_step(model.to(dtype), optimizer)
    assert model.w.double().mean().item() == pytest.approx(0.75, abs=2e-3)

    model, optimizer = build()
    train(model, optimizer, [0])
    with pytest.raises(RuntimeError, match=rf"stem\.weight is now {dtype}.*float32.*replan"):
        train(model.to(dtype), optimizer, [1])


@pytest.mark.parametrize("target", [torch.optim.SGD, timm.optim.Lars])
def test_decay_of_a_sparse_gradient_is_refused_by_name(target):
    model = nn.ModuleDict({"dense": nn.Linear(2, 2), "table": nn.Embedding(3, 2, sparse=True)})
    node = {"_target_": target, "lr": 0.1, "weight_decay": 1e-4}
    optimizer = hydra_optim.build_optimizer(model, {"optimizer": node})
    model["dense"](model["table"](torch.tensor([1]))).sum().backward()
    before = weights(model)
    with pytest.raises(ConfigError, match=r"weight_decay=0\.0001.*table\.weight.*sparse"):
        optimizer.step()
    assert_identical(model, before)


def test_a_gradient_may_become_sparse_in_mid_run():
    ends = []
    for fused in ({}, {"fused": False}):
        model = model_of({"dense": [2], "table": [3, 2]})
        node = SGD | {"momentum": 0.5} | fused
        optimizer = hydra_optim.build_optimizer(model, {"optimizer": node})
        for sparse in (False, True, True, False):
            model.dense.grad, grad = torch.ones(2), torch.eye(3, 2)
            model.table.grad = grad.to_sparse() if sparse else grad
            optimizer.step()
        ends.append(weights(model))
    torch.testing.assert_close(*ends)
    assert ends[0]["table"][0].tolist() == pytest.approx([1 - 0.1 * 6.125, 1])


@pytest.mark.parametrize("dtype", [torch.float32, BF16])
@pytest.mark.parametrize("overrides", [(), ALL_STAGES, ("weight_rounding=master",)], ids=" ".join)
def test_a_compiled_step_equals_the_eager_one(overrides, dtype):
    (model, optimizer), (twin, reference) = (build(*overrides, model=Net().to(dtype)) for _ in "ab")
    train(twin, reference, range(4))
    around = torch.compile(lambda: optimizer.step(), backend="eager")
    itself = torch.compile(optimizer.step, backend="eager")
    if torch.__version__ < "2.7" and overrides:  # it loses the `self` of a container's step
        itself = around
    for step in range(4):
        loss_at(model, step).backward()
        around() if step % 2 else itself()
        model.zero_grad()
    assert_identical(model, twin)


def test_methods_work_on_an_optimizer_that_nobody_holds():
    model, source = build()
    train(model, source, [0])
    hydra_optim.build_optimizer(model, composed()).load_state_dict(source.state_dict())
    hydra_optim.build_optimizer(model, composed()).add_param_group({"params": torch.ones(1)})
    with pytest.raises(ConfigError, match="another model"):
        hydra_optim.build_optimizer(nn.Linear(2, 2), composed()).load_state_dict(
            source.state_dict()
        )

    model = model_of({"w": [1]})
    step = hydra_optim.build_optimizer(model, {"optimizer": SGD | {"momentum": 0.5}}).step
    model.w.grad = torch.ones(1)
    step()
    step()
    assert model.w.item() == pytest.approx(0.75)


def test_fp32_weights_beside_a_bf16_one_stay_on_torchs_kernel():
    model, twin = Net(), Net()
    model.extra = nn.Parameter(torch.ones(3, dtype=BF16))
    for each in (model, twin):
        optimizer = hydra_optim.build_optimizer(each, {"optimizer": ADAMW})
        for gradient in (0.3, -0.7, 0.1):
            unit_step(each, optimizer, gradient)
    assert_identical(model.hidden, twin.hidden)


def test_a_checkpoint_with_the_names_of_the_build_fits_the_same_changes():
    source, destination = (build("group=none", model=model_of({"a": [1], "b": [1]})) for _ in "ab")
    source[0].a.grad, source[0].b.grad = torch.ones(1), torch.full((1,), 2.0)
    source[1].step()
    model, optimizer = destination
    rename_in_the_model(*destination)
    optimizer.load_state_dict(source[1].state_dict())
    moments = [optimizer.state[weight]["exp_avg"].item() for weight in (model.b, model.c)]
    assert moments == pytest.approx([0.1, 0.2])


def test_rows_that_surgery_adds_are_not_pulled_towards_zero():
    model = model_of({"a": [2]})
    cfg = {"optimizer": ADAMW | {"weight_decay": 0}, "lookahead": {"k": 2}}
    optimizer = hydra_optim.build_optimizer(model, cfg)
    unit_step(model, optimizer)
    grow(model, optimizer)
    unit_step(model, optimizer)
    assert model.a.tolist() == pytest.approx([1] * 5, abs=2e-3)


def test_lookahead_leaves_alone_what_is_frozen_by_hand():
    model = model_of({"a": [1], "b": [1]})
    optimizer = hydra_optim.build_optimizer(model, {"optimizer": SGD, "lookahead": {"k": 2}})
    unit_step(model, optimizer)
    model.b.requires_grad_(False).fill_(5).grad = None
    unit_step(model, optimizer)
    assert model.b.item() == 5
    for _ in range(2):
        unit_step(model.requires_grad_(), optimizer)
    assert model.b.item() == pytest.approx(4.9)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_a_state_dict_from_before_eval_weights_can_be_saved_inside(mode):
    model, optimizer = build("weight_average.decay=0.5")
    train(model, optimizer, range(2))
    state_dict = optimizer.state_dict()
    expected = through_a_file(state_dict)
    with leaves_unchanged(model, optimizer), mode(), eval_weights(optimizer):
        assert_identical(through_a_file(state_dict)["state"], expected["state"])
    train(model, optimizer, [2])


def test_an_edit_of_the_list_of_groups_reaches_the_parts():
    model = model_of({"a": [1], "b": [1]})
    cfg = {"optimizer": SGD, "group": {"second": {"select": {"name": "b"}, "optimizer": SGD}}}
    optimizer = hydra_optim.build_optimizer(model, cfg)
    removed = optimizer.param_groups.pop()
    unit_step(model, optimizer)
    optimizer.param_groups.insert(0, removed)
    unit_step(model, optimizer)
    assert [model.a.item(), model.b.item()] == pytest.approx([0.8, 0.9])
    assert [group["name"] for group in optimizer.param_groups] == ["second", "default"]


def test_replan_says_that_it_drops_a_tensor_from_outside_the_model():
    model, optimizer = build()
    optimizer.add_param_group({"params": nn.Parameter(torch.ones(1)), "name": "loss"})
    with pytest.warns(hydra_optim.OptimWarning, match=r"dropped loss\.0.*mapping"):
        replan(optimizer, model, composed())


def test_no_part_moves_if_a_later_one_refuses():
    model = model_of({"a": [1], "b": [1]})
    cfg = {"optimizer": ADAMW, "group": {"second": {"select": {"name": "b"}, "optimizer": ADAMW}}}
    optimizer = hydra_optim.build_optimizer(model, cfg)
    unit_step(model, optimizer)
    model.b.data, model.b.grad = model.b.data.double(), None
    with leaves_unchanged(model, optimizer), pytest.raises(RuntimeError, match="b is now"):
        unit_step(model, optimizer)


def test_a_bf16_model_that_an_engine_casts_to_fp32_is_on_torchs_kernel():
    model, optimizer = build(model=Net().bfloat16())
    twin, reference = build(model=copy.deepcopy(model.float()))
    train(model, optimizer, range(3))
    train(twin, reference, range(3))
    assert_identical(model, twin)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_the_check_before_a_step_does_not_start_the_momentum(dtype):
    """SGD's first buffer is the gradient itself. Only later steps are dampened."""
    model = nn.Linear(2, 2).to(dtype)
    sgd = "{_target_:torch.optim.SGD,lr:0.1,momentum:0.9,dampening:0.5}"
    second = "+group.second.select.name=bias", f"+group.second.optimizer={sgd}"
    optimizer = hydra_optim.build_optimizer(model, composed(*second, "weight_average.decay=0.5"))
    optimizer.load_state_dict(optimizer.state_dict())
    unit_step(model, optimizer, 1.0)
    assert optimizer.state[model.bias]["momentum_buffer"].tolist() == [1, 1]
