"""Groups share a pass of our kernels, and each keeps its own settings."""

import copy

import pytest
import timm.optim
import torch

import hydra_optim
from hydra_optim.kernels import choice, steps
from hydra_optim.optimizers.fused import fused_lamb, fused_novograd
from hydra_optim.optimizers.groups import parameters
from hydra_optim.optimizers.step_inputs import StepInputs
from hydra_optim.optimizers.update.route import Update

BETAS = {"betas": (0.5, 0.6), "eps": 0.5}
APEX = BETAS | {"bias_correction": False, "grad_averaging": False}
SETTINGS = [
    (torch.optim.Adam, {}, BETAS | {"maximize": True, "amsgrad": True}),
    (torch.optim.SGD, {"momentum": 0.9}, {"momentum": 0.5, "dampening": 0.3, "nesterov": True}),
    (
        timm.optim.Lamb,
        {"max_grad_norm": None},
        APEX | {"always_adapt": True, "step": torch.tensor(5.0)},
    ),
    (timm.optim.NvNovoGrad, {}, BETAS | {"grad_averaging": True}),
    (fused_lamb, {"max_grad_norm": None}, APEX),
    (fused_novograd, {}, APEX | {"init_zero": True, "norm_type": 0}),
]


@pytest.mark.parametrize(("factory", "arguments", "others"), SETTINGS)
def test_groups_step_together_as_they_do_alone(factory, arguments, others):
    torch.manual_seed(0)
    differences = [{}, {"lr": 0.3}, {"weight_decay": 0.2}, *({k: v} for k, v in others.items())]
    groups = [{"params": [torch.randn(9, requires_grad=True)], **own} for own in differences]
    arguments = {"lr": 0.1, "weight_decay": 0.0, **arguments}
    alone = [factory([group], **arguments) for group in copy.deepcopy(groups)]
    together = factory(groups, **arguments)
    for size in (3, 0.1, 0.01):
        for weight, single in zip(parameters(together), alone, strict=True):
            (twin,) = parameters(single)
            weight.grad = size * torch.randn(9)
            twin.grad = weight.grad.clone()
            single.step()
        Update(together, StepInputs(grad_scale=torch.ones(()))).run(None)  # work for our kernels
    expected = [weight for single in alone for weight in parameters(single)]
    torch.testing.assert_close(list(parameters(together)), expected)


def test_layer_decay_takes_one_pass(monkeypatch):
    model = timm.create_model("test_vit").bfloat16()
    optimizer = hydra_optim.build_optimizer(model, hydra_optim.compose("group=layer_decay"))
    passes = []
    monkeypatch.setattr(steps, "choose", lambda work: passes.append(work) or choice.choose(work))
    for weight in model.parameters():
        weight.grad = torch.ones_like(weight)
    optimizer.step()
    assert len(optimizer.param_groups) > 10
    assert [len(work.params) for work in passes] == [len(list(model.parameters()))]
