"""What every back end does as torch's optimizers do, where apex's own classes do not."""

import copy
import functools
import io
import pickle

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict

import hydra_optim
from hydra_optim import ConfigError
from tests.optimizers.fused.helpers import (
    ALGORITHMS,
    Backend,
    Run,
    assert_near,
    forbid_syncs,
    give_gradients,
    make_params,
)

compose = functools.cache(hydra_optim.compose)
each_algorithm = pytest.mark.parametrize("algorithm", ALGORITHMS)
PRESETS = ["fusedadam", "fusedadamw", "fusedsgd", "fusedmomentum", "fusedlamb", "fusednovograd"]


def saved(optimizer):
    file = io.BytesIO()
    torch.save(optimizer.state_dict(), file)
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True, map_location="cpu")


def params_of(optimizer):
    return [param for group in optimizer.param_groups for param in group["params"]]


def train(optimizer, params, steps):
    for step in steps:
        give_gradients(params, step, missing=[0] if step == 1 else [])
        # As autograd would lay it out.
        params[1].grad = params[1].grad.contiguous(memory_format=torch.channels_last)
        optimizer.step()


@each_algorithm
def test_zero_grad_takes_torchs_argument(backend, algorithm):
    run = Run(algorithm, backend)
    run.step(1)
    run.optimizer.zero_grad(set_to_none=False)
    assert not any(param.grad.any() for param in run.params)
    run.optimizer.zero_grad(set_to_none=True)
    assert all(param.grad is None for param in run.params)


@each_algorithm
def test_gradients_are_not_overwritten(backend, algorithm):
    run, untouched = Run(algorithm, backend), make_params(backend.device)
    run.step(2)
    give_gradients(untouched, 2)
    for param, other in zip(run.params, untouched, strict=True):
        assert torch.equal(param.grad, other.grad)


@each_algorithm
def test_closure_and_hooks_run_once(backend, algorithm):
    run, calls = Run(algorithm, backend), []
    for hook in "step_pre", "step_post", "load_state_dict_pre", "load_state_dict_post":
        getattr(run.optimizer, f"register_{hook}_hook")(lambda *_, hook=hook: calls.append(hook))

    def closure():
        calls.append("closure")
        loss = run.params[0].square().sum()
        loss.backward()
        return loss

    before = run.params[0].square().sum().item()
    assert run.optimizer.step(closure).item() == before > run.params[0].square().sum().item()
    run.optimizer.load_state_dict(run.optimizer.state_dict())
    assert calls == [
        "step_pre",
        "closure",
        "step_post",
        "load_state_dict_pre",
        "load_state_dict_post",
    ]


@each_algorithm
def test_a_group_added_later_is_stepped(backend, algorithm):
    run = Run(algorithm, backend)
    later = run.optimizer.param_groups.pop()
    run.step(1, missing=[4, 5, 6])
    run.optimizer.add_param_group({key: later[key] for key in ("params", "lr", "weight_decay")})
    extra = torch.nn.Parameter(torch.ones(2, device=backend.device))
    run.optimizer.add_param_group({"params": extra})
    run.step(2)
    run.check()
    run.optimizer.zero_grad()
    extra.grad = torch.ones_like(extra)
    run.optimizer.step()
    assert (extra < 1).all()


@each_algorithm
def test_groups_hold_settings_only(backend, algorithm):
    run = Run(algorithm, backend)
    before = run.optimizer.state_dict()["param_groups"]
    run.step(1)
    assert run.optimizer.state_dict()["param_groups"] == before


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
@pytest.mark.parametrize("built", [False, True])
@each_algorithm
def test_a_copy_trains_on_alone(backend, algorithm, clone, built):
    optimizer = (
        build(f"fused{algorithm}", backend)[1] if built else Run(algorithm, backend).optimizer
    )

    def step(optimizer):
        for param in params_of(optimizer):
            param.grad = param.detach().cos()
        optimizer.step()

    step(optimizer)
    twin = clone(optimizer)
    for each in twin, twin, optimizer, optimizer:
        step(each)
    assert type(twin) is type(optimizer)
    torch.testing.assert_close(params_of(twin), params_of(optimizer), rtol=0, atol=0)


def build(preset, backend, *overrides, dtype=torch.float32):
    model = torch.nn.ParameterList(make_params(backend.device, dtype))
    cfg = compose(
        f"optimizer={preset}", f"optimizer.backend={backend.name}", "optimizer.lr=0.05", *overrides
    )
    return list(model), hydra_optim.build_optimizer(model, cfg)


def resumed(preset, first, second, stop, *overrides, dtype=torch.float32):
    params, optimizer = build(preset, first, dtype=dtype)
    train(optimizer, params, range(stop))
    others, other = build(preset, second, *overrides, dtype=dtype)
    for param, value in zip(others, params, strict=True):
        param.data.copy_(value)
    other.load_state_dict(saved(optimizer))
    train(optimizer, params, range(stop, 5))
    train(other, others, range(stop, 5))
    return params, others


@pytest.mark.parametrize(("stop", "dtype"), [(0, torch.float32), (3, torch.float32), (3, "half")])
@each_algorithm
def test_a_resumed_run_is_the_unbroken_run_bit_for_bit(backend, algorithm, stop, dtype):
    if dtype == "half":  # torch's loader would round the fp32 state of these.
        dtype = torch.bfloat16 if backend.name == "native" or algorithm == "adam" else torch.float16
    unbroken, loaded = resumed(f"fused{algorithm}", backend, backend, stop, dtype=dtype)
    torch.testing.assert_close(loaded, unbroken, rtol=0, atol=0)


@pytest.mark.parametrize("to_apex", [False, True])
@pytest.mark.parametrize("preset", PRESETS)
def test_a_checkpoint_moves_between_back_ends_and_groupings(apex, preset, to_apex):
    ends = [apex, Backend("native", "cpu")][:: -1 if to_apex else 1]
    regroup = "+group.first.select.name=0", "+group.first.lr=0.0500001"
    with pytest.warns(hydra_optim.OptimWarning, match="Changed lr") as warned:
        unbroken, moved = resumed(preset, *ends, 3, *regroup)
    assert len(warned) == 1
    for param, expected in zip(moved, unbroken, strict=True):
        assert_near(param, expected, 2e-5)


@pytest.mark.parametrize("algorithm", ["lamb", "novograd"])
def test_sparse_gradients_are_refused_before_anything_changes(backend, algorithm):
    run = Run(algorithm, backend)
    give_gradients(run.params, 1)
    run.params[6].grad = run.params[6].grad.to_sparse()
    with pytest.raises(ConfigError, match="sparse"):
        run.optimizer.step()
    run.check(tolerance=0)


@pytest.mark.parametrize("preset", ["fusedadamw", "fusedlamb", "fusednovograd"])
def test_clipping_equals_clipping_by_hand(backend, preset):
    params, clipped = build(preset, backend, "grad_clip.norm=2")
    others, plain = build(preset, backend)
    for step in range(4):
        give_gradients(params, step)
        give_gradients(others, step)
        torch.nn.utils.clip_grad_norm_(others, 2)
        clipped.step()
        plain.step()
    for param, expected in zip(params, others, strict=True):
        assert_near(param, expected, 2e-5)


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
@pytest.mark.parametrize("stop", [0, 3])
@each_algorithm
def test_a_distributed_checkpoint_resumes_the_unbroken_run(backend, algorithm, stop, tmp_path):
    def run(steps, save=False, load=False):
        params, optimizer = build(f"fused{algorithm}", backend)
        model = torch.nn.ParameterList(params)
        if load:
            state = dict(zip("mo", get_state_dict(model, optimizer), strict=True))
            dcp.load(state, checkpoint_id=tmp_path)
            set_state_dict(
                model, optimizer, model_state_dict=state["m"], optim_state_dict=state["o"]
            )
        train(optimizer, params, steps)
        if save:
            optimizer.zero_grad()
            state = dict(zip("mo", get_state_dict(model, optimizer), strict=True))
            dcp.save(state, checkpoint_id=tmp_path)
        return params

    run(range(stop), save=True)
    torch.testing.assert_close(run(range(stop, 5), load=True), run(range(5)), rtol=0, atol=0)


@pytest.mark.parametrize("preset", PRESETS)
def test_a_timed_freeze_leaves_weights_and_counts_alone(backend, preset):
    rule = "+group.late.select.name=0", "+group.late.freeze_until=2"
    params, optimizer = build(preset, backend, *rule)
    cfg = compose(f"optimizer={preset}", *rule)
    scheduler, start = hydra_optim.build_scheduler(optimizer, cfg, total_steps=9), params[0].clone()
    for step in range(3):
        assert torch.equal(params[0], start)
        give_gradients(params, step)
        optimizer.step()
        scheduler.step()
    assert not torch.equal(params[0], start)
    if "step" in optimizer.state[params[0]]:
        assert [optimizer.state[param]["step"] for param in params[:2]] == [1, 3]


@pytest.mark.gpu
@pytest.mark.parametrize("preset", PRESETS)
def test_clipping_and_lookahead_never_wait_for_the_gpu(preset):
    params, optimizer = build(
        preset, Backend("native", "cuda"), "grad_clip.norm=1", "lookahead.k=2"
    )
    give_gradients(params, 1)
    with forbid_syncs():
        for _ in range(4):
            optimizer.step()
    assert optimizer.grad_norm.is_cuda
