"""Choosing apex, using its classes directly, and reading what they saved."""

import functools
import importlib
import inspect
import logging
import sys

import pytest
import torch

import hydra_optim
from hydra_optim import ConfigError
from hydra_optim.optimizers import fused
from hydra_optim.optimizers.fused import availability
from tests.optimizers.fused.helpers import (
    ALGORITHMS,
    APEX_NAMES,
    Backend,
    Run,
    assert_near,
    give_gradients,
    make_groups,
)


def bare(name):
    return getattr(importlib.import_module("apex.optimizers"), APEX_NAMES.get(name, name))


def weight(backend, dtype=torch.float32):
    """Ones, with a gradient of ones."""
    param = torch.nn.Parameter(torch.ones(4, device=backend.device, dtype=dtype))
    param.grad = torch.ones_like(param)
    return param


class TestQuirks:
    """What our subclasses work around. The stand-in must show it just as the real package does."""

    @pytest.mark.parametrize("algorithm", ALGORITHMS)
    def test_our_factories_have_the_same_arguments_and_defaults(self, apex, algorithm):
        theirs = inspect.signature(bare(algorithm)).parameters
        ours = inspect.signature(getattr(fused, f"fused_{algorithm}")).parameters
        assert [*theirs, "backend"] == list(ours)
        for name in theirs.keys() - ({"lr"} if algorithm == "sgd" else set()):
            assert ours[name].default == theirs[name].default

    @pytest.mark.parametrize("algorithm", ALGORITHMS)
    def test_zero_grad_takes_no_argument(self, apex, algorithm):
        with pytest.raises(TypeError):
            bare(algorithm)([weight(apex)], lr=0.1).zero_grad(set_to_none=True)

    @pytest.mark.parametrize("algorithm", ["adam", "lamb", "novograd"])
    def test_the_group_counts_steps_even_without_gradients(self, apex, algorithm):
        optimizer = bare(algorithm)([weight(apex)])
        optimizer.zero_grad()
        optimizer.step()
        assert optimizer.param_groups[0]["step"] == 1

    @pytest.mark.parametrize("algorithm", ["sgd", "lamb", "novograd"])
    def test_an_empty_first_group_crashes(self, apex, algorithm):
        with pytest.raises(IndexError):
            bare(algorithm)([{"params": []}, {"params": [weight(apex)]}], lr=0.1)

    def test_adam_never_steps_a_later_group(self, apex):
        optimizer, later = bare("adam")([weight(apex)]), weight(apex)
        optimizer.add_param_group({"params": [later]})
        optimizer.step()
        assert (later == 1).all()

    def test_sgd_skips_bf16(self, apex):
        param = weight(apex, torch.bfloat16)
        bare("sgd")([param], lr=0.5).step()
        assert (param == 1).all()

    def test_lamb_overwrites_gradients(self, apex):
        param = weight(apex)
        bare("lamb")([param], weight_decay=0.5).step()
        assert (param.grad != 1).all()

    def test_novograd_cannot_load_what_it_saved_before_a_step(self, apex):
        optimizer = bare("novograd")([weight(apex)])
        with pytest.raises(KeyError):
            optimizer.load_state_dict(optimizer.state_dict())


@pytest.mark.parametrize("algorithm", ALGORITHMS)
def test_a_class_of_apex_as_the_target(apex, algorithm):
    model = torch.nn.ParameterList([weight(apex)])
    target = f"apex.optimizers.{APEX_NAMES[algorithm]}"
    optimizer = hydra_optim.build_optimizer(model, {"optimizer": {"_target_": target, "lr": 0.1}})
    assert isinstance(optimizer, bare(algorithm))
    optimizer.step()
    optimizer.zero_grad(set_to_none=True)
    assert (model[0] < 1).all() and model[0].grad is None


def test_adagrad(apex):
    param = weight(apex)
    optimizer = fused.adapt_target(bare("FusedAdagrad"))([param], 0.1)
    optimizer.step()
    optimizer.zero_grad(set_to_none=False)
    assert param.tolist() == pytest.approx([0.9] * 4)


def test_only_apexs_classes_are_adapted(stand_in):
    for other in torch.optim.AdamW, fused.fused_adam, functools.partial(torch.optim.SGD):
        assert fused.adapt_target(other) is other
    optimizer = fused.adapt_target(functools.partial(bare("adam"), lr=0.5))([weight(stand_in)])
    optimizer.zero_grad(set_to_none=True)
    assert optimizer.defaults["lr"] == 0.5
    unknown = type("FusedMixedPrecisionLamb", (), {"__module__": "apex.optimizers.other"})
    with pytest.raises(ConfigError, match="FusedMixedPrecisionLamb is not supported"):
        fused.adapt_target(unknown)


@pytest.mark.parametrize("algorithm", ALGORITHMS)
def test_an_empty_first_group(apex, algorithm):
    param = weight(apex)
    optimizer = fused.adapt_target(bare(algorithm))([{"params": []}, {"params": [param]}], lr=0.1)
    optimizer.step()
    assert (param < 1).all() and not optimizer.param_groups[0]["params"]


def test_hooks_run_once_after_torch_has_patched_apexs_own_step(apex):
    bare("adam")([weight(apex)])
    optimizer, calls = fused.fused_adam([weight(apex)], backend="apex"), []
    optimizer.register_step_pre_hook(lambda *_: calls.append("hook"))
    optimizer.step()
    assert calls == ["hook"]


@pytest.mark.parametrize(
    ("algorithm", "options"),
    [("adam", {"bias_correction": False}), ("sgd", {"wd_after_momentum": True})],
)
def test_what_only_apex_has(apex, algorithm, options):
    run = Run(algorithm, apex, **options)
    run.step(1)
    run.step(2)
    run.check()
    with pytest.raises(ConfigError, match=f"optimizer.{next(iter(options))}=.*only apex"):
        Run(algorithm, Backend("native", "cpu"), **options)


@pytest.mark.parametrize("onto", ["apex", "native"])
@pytest.mark.parametrize("algorithm", ["adam", "lamb", "novograd"])
def test_a_checkpoint_of_apexs_own_class_loads(apex, algorithm, onto):
    params = [torch.nn.Parameter(p.detach().contiguous()) for p in Run(algorithm, apex).params]
    original = bare(algorithm)(make_groups(params), lr=0.05)
    for step in range(3):
        give_gradients(params, step)
        original.step()

    model = torch.nn.ParameterList(param.detach().clone() for param in params)
    node = {"_target_": f"hydra_optim.optimizers.fused.fused_{algorithm}", "backend": onto}
    rules = {
        "decayed": {"select": {"name": ["0", "1", "2", "3"]}, "weight_decay": 0.1},
        "bare": {"select": {"name": ["4", "5", "6"]}, "weight_decay": 0, "lr": 0.02},
    }
    optimizer = hydra_optim.build_optimizer(
        model, {"optimizer": node | {"lr": 0.05}, "group": rules}
    )
    optimizer.load_state_dict(original.state_dict())
    for each, tensors in (original, params), (optimizer, list(model)):
        give_gradients(tensors, 3)
        each.step()
    for param, expected in zip(model, params, strict=True):
        assert optimizer.state[param]["step"] == 4
        assert_near(param, expected, 2e-5)


class TestChoice:
    def test_auto_takes_apex_and_says_so(self, apex, caplog):
        with caplog.at_level(logging.INFO):
            assert isinstance(fused.fused_lamb([weight(apex)]), bare("lamb"))
        assert "FusedLAMB runs on apex" in caplog.text

    @pytest.mark.parametrize("flaw", ["bfloat16", "float64", "contiguous", "no elements"])
    @pytest.mark.parametrize("algorithm", ["sgd", "lamb", "novograd"])
    def test_tensors_that_apex_mishandles(self, apex, algorithm, flaw, caplog):
        values = torch.ones(4, 4, device=apex.device)
        odd = {"contiguous": values.t(), "no elements": values[:0]}
        param = torch.nn.Parameter(odd[flaw] if flaw in odd else values.to(getattr(torch, flaw)))
        factory = getattr(fused, f"fused_{algorithm}")
        with caplog.at_level(logging.INFO):
            assert not isinstance(factory([param], lr=0.1), bare(algorithm))
        assert "runs natively" in caplog.text and flaw in caplog.text
        with pytest.raises(ConfigError, match=flaw):
            factory([param], lr=0.1, backend="apex")
        with pytest.raises(ConfigError, match=flaw):
            fused.adapt_target(bare(algorithm))([param], lr=0.1)

    @pytest.mark.gpu
    def test_apex_is_not_for_a_model_left_on_the_cpu(self, stand_in):
        param = weight(Backend("native", "cpu"))
        assert type(fused.fused_adam([param])) is torch.optim.AdamW
        with pytest.raises(ConfigError, match="on one GPU"):
            fused.fused_adam([param], backend="apex")

    @pytest.mark.parametrize("backend", ["auto", "native"])
    def test_apex_is_not_imported_unless_it_could_be_chosen(self, backend, monkeypatch):
        monkeypatch.setattr(availability, "missing_part", lambda: pytest.fail("looked for apex"))
        monkeypatch.setattr(availability, "has_gpu", lambda: backend == "native")
        optimizer = fused.fused_adam([weight(Backend("native", "cpu"))], backend=backend)
        assert type(optimizer) is torch.optim.AdamW and optimizer.defaults["fused"]

    @pytest.mark.parametrize(
        ("absent", "message"),
        [("apex.optimizers", "apex package"), ("amp_C", "CUDA extension"), (None, "CUDA GPU")],
    )
    def test_the_missing_part_is_named(self, stand_in, absent, message, monkeypatch):
        if absent:
            monkeypatch.setitem(sys.modules, absent, None)
        else:
            monkeypatch.setattr(availability, "has_gpu", lambda: False)
        with pytest.raises(ConfigError, match=f"optimizer.backend='apex'.*{message}") as error:
            fused.fused_adam([weight(stand_in)], backend="apex")
        assert message in availability.explain_missing_apex()
        assert "pip install" not in str(error.value)
        assert type(fused.fused_adam([weight(stand_in)])) is torch.optim.AdamW

    def test_a_class_that_imports_without_its_extension(self, stand_in, monkeypatch):
        def refuse(*_):
            raise RuntimeError("requires cuda extensions")

        monkeypatch.setitem(sys.modules, "amp_C", None)
        monkeypatch.setattr(bare("adam"), "configure", refuse)
        with pytest.raises(ConfigError, match="CUDA extension"):
            fused.adapt_target(bare("adam"))([weight(stand_in)])


@pytest.mark.parametrize(
    ("algorithm", "name", "value"),
    [
        ("adam", "amsgrad", True),
        ("adam", "capturable", True),
        ("adam", "master_weights", True),
        ("adam", "betas", [0.9, 1.0]),
        ("adam", "backend", "cuda"),
        ("lamb", "max_grad_norm", 0),
        ("lamb", "eps", -1),
        ("lamb", "use_nvlamb", "no"),
        ("novograd", "norm_type", 1),
        ("sgd", "momentum", float("nan")),
    ],
)
def test_a_bad_argument_is_named(backend, algorithm, name, value):
    arguments = {"lr": 0.1, "backend": backend.name, name: value}
    with pytest.raises(ConfigError, match=f"optimizer.{name}="):
        getattr(fused, f"fused_{algorithm}")([weight(backend)], **arguments)


@pytest.mark.parametrize("option", [{"max_grad_norm": 5.0}, {"adam_w_mode": False}])
def test_an_option_that_apex_would_ignore_in_a_group_is_refused(backend, option):
    group = {"params": [weight(backend)], "name": "head", **option}
    with pytest.raises(ConfigError, match=r"'head'.*whole optimizer"):
        fused.fused_lamb([group], backend=backend.name)
    with pytest.raises(ConfigError, match=r"'head'.*whole optimizer"):
        fused.fused_lamb([weight(backend)], backend=backend.name).add_param_group(group)
