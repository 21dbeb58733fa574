"""What the table remembers of one step must not be believed of another."""

import pytest
import torch

from hydra_optim import kernels, private_api
from hydra_optim.kernels import layouts, table

SGD = {"lr": 0.5, "momentum": 0, "dampening": 0, "weight_decay": 0, "nesterov": False}


@pytest.fixture(params=["with guards", "without guards"])
def guards(request, monkeypatch):
    if request.param == "without guards":
        monkeypatch.setattr(private_api, "optional", lambda path: None)
        monkeypatch.setattr(layouts, "_KNOWN", {})
    monkeypatch.setattr(table, "_CHECKED", {})
    monkeypatch.setattr(table, "_USABLE", {})


@pytest.mark.parametrize("kept", [0, 8, 15])
@pytest.mark.parametrize("view", [slice(None), slice(8, None), slice(1, None, 2)])
@pytest.mark.parametrize("column", [0, 1])
def test_a_view_beyond_its_storage_is_refused(device, guards, column, view, kept):
    columns = [[torch.ones(16, device=device)[view]] for _ in range(2)]
    kernels.sgd_(*columns, [], None, **SGD)
    columns[column][0].untyped_storage().resize_(4 * kept)
    try:
        with pytest.raises(ValueError, match="freed or shrunk"):
            kernels.sgd_(*columns, [], None, **SGD)
    finally:
        columns[column][0].untyped_storage().resize_(4 * 16)  # pytest may print it.


def test_the_same_address_may_come_back_as_another_tensor(device, guards):
    memory, grad = torch.zeros(4, device=device), torch.ones(4, device=device)
    kernels.sgd_([memory], [grad], [], None, **SGD)
    kernels.sgd_([memory[:2]], [grad[:2]], [], None, **SGD)
    assert memory.tolist() == [-1, -1, -0.5, -0.5]
    halves = memory.view(torch.bfloat16).zero_()
    kernels.sgd_([halves[:4]], [grad], [], None, **SGD)
    assert halves.tolist() == [-0.5] * 4 + [0] * 4


def test_the_same_tensors_are_checked_once(use, guards):
    use("c")
    params, grads = ([torch.ones(size) for size in (3, 5)] for _ in range(2))
    for _ in range(5):
        kernels.sgd_(params, grads, [], None, **SGD)
    assert (len(table._CHECKED), len(table._USABLE)) == (1, 2)
    assert params[0].tolist() == [-1.5] * 3


def test_ever_new_addresses_are_forgotten(use, guards, monkeypatch):
    use("c")
    monkeypatch.setattr(table, "_MOST_REMEMBERED", 4)
    param = torch.zeros(1)
    for grad in torch.ones(20, 1):
        kernels.sgd_([param], [grad], [], None, **SGD)
    assert max(len(table._CHECKED), len(table._USABLE)) <= 4
    assert param.item() == -10
