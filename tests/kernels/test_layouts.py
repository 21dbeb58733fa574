"""What was worked out for one list of tensors must not be believed of another."""

import pytest
import torch

import hydra_optim
from hydra_optim.kernels.layouts import layouts_of

CHANGES = {
    "dtype": lambda tensor: tensor.double(),
    "shape": lambda tensor: tensor[:2].clone(),
    "strides": lambda tensor: tensor.t().contiguous().t(),
    "device": lambda tensor: tensor.to("meta"),
    "layout": lambda tensor: tensor.to_sparse(),
    "sign bit": torch._neg_view,
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_change_in_the_middle_of_a_list_is_seen(change):
    tensors = [torch.ones(3, 4) for _ in range(3)]
    before = layouts_of(tensors)
    assert layouts_of([tensor.clone() for tensor in tensors]) is before
    tensors[1] = CHANGES[change](tensors[1])
    assert not layouts_of(tensors).matches(before)


@pytest.mark.parametrize("change", ["dtype", "strides"])
def test_weights_that_change_between_steps_are_stepped_as_they_now_are(change):
    model = torch.nn.Sequential(*(torch.nn.Linear(4, 3, bias=False) for _ in range(3)))
    cfg = {
        "optimizer": {"_target_": "torch.optim.SGD", "lr": 0.5},
        "weight_average": {"decay": 0.5},
    }
    optimizer = hydra_optim.build_optimizer(model, cfg)
    grad = torch.arange(12.0).view(3, 4)
    expected = [weight.detach() - 1.5 * grad for weight in model.parameters()]
    for step in range(3):
        if step == 2:
            model[1].weight.data = CHANGES[change](model[1].weight.data)
        for weight in model.parameters():
            weight.grad = grad.to(weight.dtype, copy=True)
        optimizer.step()
    torch.testing.assert_close([weight.float() for weight in model.parameters()], expected)
