"""A small set of awkward parameters, trained beside the float64 formulas."""

import contextlib
import inspect
from typing import NamedTuple

import pytest
import torch

from hydra_optim.optimizers import fused
from hydra_optim.optimizers.step_inputs import StepInputs
from tests.optimizers.fused import formulas

NATIVE = [
    "cpu",
    pytest.param("reference", marks=pytest.mark.slow),
    "gpu_code_on_cpu",
    pytest.param("cuda", marks=pytest.mark.gpu),
]
APEX = ["stand_in", pytest.param("real_apex", marks=pytest.mark.gpu)]
APEX_NAMES = {
    "adam": "FusedAdam",
    "sgd": "FusedSGD",
    "lamb": "FusedLAMB",
    "novograd": "FusedNovoGrad",
}
ALGORITHMS = list(APEX_NAMES)
SHAPES = [(7, 5), (6, 4, 3, 3), (130, 131), (5,), (9,), (), (4, 4)]


class Backend(NamedTuple):
    name: str
    device: str


def make_params(device, dtype=torch.float32):
    generator = torch.Generator().manual_seed(0)
    values = [torch.randn(shape, generator=generator) for shape in SHAPES]
    values[1] = values[1].contiguous(memory_format=torch.channels_last)
    values[3].zero_()
    return [torch.nn.Parameter(value.to(device, dtype)) for value in values]


def make_groups(params):
    return [
        {"params": params[:4], "name": "decayed", "weight_decay": 0.1},
        {"params": params[4:], "name": "bare", "weight_decay": 0.0, "lr": 0.02},
    ]


def gradients(step):
    """Contiguous whatever the parameter is, and on even steps too short for LAMB to clip."""
    generator = torch.Generator().manual_seed(100 + step)
    return [torch.randn(s, generator=generator) * (0.7 if step % 2 else 0.005) for s in SHAPES]


def give_gradients(params, step, missing=()):
    for index, (param, grad) in enumerate(zip(params, gradients(step), strict=True)):
        param.grad = None if index in missing else grad.to(param)


class Run:
    """An optimizer, and the same training by the formulas."""

    def __init__(self, algorithm, backend, dtype=torch.float32, **options):
        factory = getattr(fused, f"fused_{algorithm}")
        options = {"lr": 0.05, **({"momentum": 0.9} if algorithm == "sgd" else {}), **options}
        self.params = make_params(backend.device, dtype)
        self.optimizer = factory(make_groups(self.params), backend=backend.name, **options)
        self.formula = getattr(formulas, algorithm)
        self.expected = [param.detach().double().cpu().clone() for param in self.params]
        self.states = [{} for _ in self.params]
        self.counts = [0] * len(self.params)
        defaults = {k: v.default for k, v in inspect.signature(factory).parameters.items()}
        groups = make_groups(self.params)
        self.options = [{**defaults, **options, **g} for g in groups for _ in g["params"]]

    def step(self, step, missing=(), divisor=None):
        give_gradients(self.params, step, missing)
        grads = {
            index: param.grad.double().cpu() / (divisor or 1)
            for index, param in enumerate(self.params)
            if index not in missing
        }
        whole = {"grad_norm": formulas.global_norm(grads.values())}
        for i, grad in grads.items():
            self.counts[i] += 1
            self.expected[i] = self.formula(
                self.expected[i], grad, self.states[i], self.options[i] | whole, self.counts[i]
            )
        scale, zero = torch.tensor([divisor or 1.0, 0], device=self.params[0].device)
        if divisor:
            self.optimizer.step(inputs=StepInputs(grad_scale=scale, found_inf=zero))
        else:
            self.optimizer.step()

    def check(self, tolerance=2e-5):
        for i, param in enumerate(self.params):
            assert_near(param, self.expected[i], tolerance)
            state = self.optimizer.state.get(param, {})
            for key, expected in self.states[i].items():
                assert_near(state[key], expected, 3 * tolerance)
            if self.counts[i] and self.formula is not formulas.sgd:
                assert state["step"] == self.counts[i]


def assert_near(actual, expected, tolerance):
    """Within `tolerance` times the largest element."""
    limit = tolerance * max(expected.abs().max().item(), 1e-3)
    torch.testing.assert_close(actual.double().cpu(), expected.double().cpu(), rtol=0, atol=limit)


@contextlib.contextmanager
def forbid_syncs():
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")
