"""Each count is right for a case small enough to see, and each check can fail."""

import pytest
import torch

from tests.cuda.cases import two_steps
from tests.cuda.models import placed, size, small


def ones(device="cuda:0"):
    return torch.ones(1000, device=device)


def test_operators_and_bytes_leave_out_views_and_the_cpu(gpus):
    first, second = ones("cuda:1"), ones("cuda:1")
    with gpus.counting() as counts:
        first.add_(second.view(10, 100).flatten())
        torch.empty_like(first).copy_(second[:1].expand(1000))
        first.bfloat16()
        assert (ones("cpu") * 2).sum() == 2000
    assert counts.operators == [("add_", 1), ("copy_", 1), ("_to_copy", 1)]
    assert counts.moved == 12_000 + 4_004 + 6_000
    assert not counts.waits


def test_temporaries_are_told_from_what_is_kept(gpus):
    values = ones()
    with gpus.counting() as counts:
        kept = (values * 2 + 1) * 3
    assert (counts.peak, counts.kept) == (8000, kept.nbytes)


WAITS = {
    "item": lambda values: values.sum().item(),
    "bool": lambda values: bool(values.sum()),
    "to the host": lambda values: values.cpu(),
    "from the host": lambda values: values.copy_(ones("cpu")),
    "a new tensor": lambda values: torch.tensor([1.0], device=values.device),
    "device": lambda _: torch.cuda.synchronize(),
    "event": lambda _: torch.cuda.current_stream().record_event().synchronize(),
}


@pytest.mark.parametrize("wait", WAITS)
def test_a_wait_is_counted(gpus, wait):
    with gpus.counting() as counts:
        WAITS[wait](ones())
    assert len(counts.waits) == 1


def test_a_copy_to_the_host_is_nan_until_it_has_arrived(gpus):
    with gpus.counting() as counts:
        copy = (ones().sum() + 1).to("cpu", non_blocking=True)
    assert copy.isnan()
    assert not counts.waits
    torch.cuda.synchronize()
    assert copy == gpus.scalar + 1


def test_operators_refuse_two_gpus(gpus):
    with pytest.raises(RuntimeError, match="device"):
        ones() + ones("cuda:1")
    options = {"weight_decay": 0.0, "momentum": 0.0, "lr": 0.1, "dampening": 0.0}
    options |= dict.fromkeys(("nesterov", "maximize", "is_first_step"), False)
    with pytest.raises(AssertionError, match="got tensors on"):
        torch._fused_sgd_([ones()], [ones()], [], grad_scale=ones("cuda:1").sum(), **options)


def test_a_launch_on_the_wrong_gpu_is_refused(gpus, build, monkeypatch):
    optimizer = build(placed(small(), torch.bfloat16, "cuda:1"), "optimizer=adamw")
    monkeypatch.setattr(torch.cuda, "device_of", lambda _: torch.cuda.device(0))
    with pytest.raises(AssertionError, match="a launch on GPU 0 got memory of"):
        optimizer.step()


def test_a_tensor_that_goes_to_the_reference_shows(gpus, build):
    model = placed(small(), torch.bfloat16)
    weight = model.head.weight
    model.head.weight = torch.nn.Parameter(weight.new_ones(len(weight), 2 * len(weight))[:, ::2])
    model.head.weight.grad = weight.grad
    with pytest.warns(UserWarning, match="Triton cannot take 1 of"):
        _, second = two_steps(gpus, build(model, "optimizer=adamw"))
    assert "triton adam" in second.names
    assert len(second.operators) > 20
    assert second.moved / size(model) > 100
    assert second.peak > weight.nbytes
