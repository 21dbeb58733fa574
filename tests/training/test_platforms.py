"""What macOS, Windows and other accelerators do differently, as far as it can be shown here."""

import multiprocessing
import threading
from types import SimpleNamespace

import pytest
import torch

from hydra_optim.optimizers.update.class_step import can_hand_over, torch_flags
from hydra_optim.training.ranks import Ranks
from hydra_optim.training.tasks.batches import validation_batches
from tests.training.tasks import COLOURS, batch_of, save_image, task_of


@pytest.fixture
def spawn():
    before = multiprocessing.get_start_method(allow_none=True)
    multiprocessing.set_start_method("spawn", force=True)
    yield
    multiprocessing.set_start_method(before, force=True)


@pytest.mark.parametrize("data", [pytest.param("digits", marks=pytest.mark.slow), "captions"])
def test_spawned_workers_get_no_model(spawn, data, tmp_path):
    paths = {}
    if data == "captions":
        for name, colour in COLOURS.items():
            save_image(tmp_path / f"{name}.png", colour)
        table = tmp_path / "table.csv"
        table.write_text("image,caption\n" + "".join(f"{name}.png,{name}\n" for name in COLOURS))
        paths = {"data__path": table, "data__val_path": table, "data__image_size": 32}
    task = task_of("two_tower", data, **paths)
    task.model.lock = threading.Lock()  # cannot be pickled
    settings = SimpleNamespace(seed=0, trainer=SimpleNamespace(batch_size=1000, workers=1))
    [batch] = validation_batches(task, settings, torch.device("cpu"))
    torch.testing.assert_close(batch, batch_of(task, task.val_set), rtol=0, atol=0)


@pytest.mark.parametrize(
    ("found", "world_size", "chosen"),
    [("xpu", None, "xpu:0"), ("mps", None, "mps:0"), ("mps", "2", "cpu"), ("mtia", None, "cpu")],
)
def test_the_automatic_device(monkeypatch, found, world_size, chosen):
    if world_size:
        monkeypatch.setenv("WORLD_SIZE", world_size)
    accelerator = SimpleNamespace(
        is_available=lambda: True,
        current_accelerator=lambda: torch.device(found),
        device_count=lambda: 1,
        set_device_index=lambda index: None,
    )
    monkeypatch.setattr(torch, "accelerator", accelerator)
    assert Ranks.join("auto").device == torch.device(chosen)


@pytest.mark.parametrize("device", ["mps", "xpu"])
def test_adamw_is_fused_there_but_clipping_does_not_rely_on_the_kernel(monkeypatch, device):
    weight = torch.nn.Parameter(torch.ones(2))
    optimizer = torch.optim.AdamW([weight], fused=True)
    assert can_hand_over(optimizer, torch.ones(()))
    monkeypatch.setattr(torch.nn.Parameter, "device", torch.device(device), raising=False)
    monkeypatch.setattr(torch.nn.Parameter, "is_cpu", False, raising=False)
    assert torch_flags(torch.optim.AdamW, {}, [{}], [weight]) == {"fused": True}
    assert torch_flags(torch.optim.SGD, {}, [{}], [weight]) == {}
    assert not can_hand_over(optimizer, torch.ones(()))
