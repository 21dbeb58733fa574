"""Runs in which timm's Muon gave thin matrices to its own AdamW. Never edit a recorded run."""

from pathlib import Path

import torch
import torch.distributed.checkpoint as dcp
from torch import nn

import hydra_optim
from tests.released.models import backward
from tests.released.runs import distributed_state

STOP, STEPS = 3, 6
RUNS = {
    "joins_a_group": "[wide,thin]",
    "needs_a_group": "[wide,thin,head]",  # as with LoRA, where Muon had all that decays
}


def start(name, *overrides):
    torch.manual_seed(0)
    layers = {"wide": nn.Linear(5, 6), "thin": nn.Linear(6, 2), "head": nn.Linear(4, 4)}
    model = nn.ModuleDict(layers)
    matrices = RUNS[name].replace(",", ".weight,").replace("]", ".weight]")
    cfg = hydra_optim.compose(
        *("group=muon", f"+roles.hidden_matrix.name={matrices}", "optimizer.lr=0.02"),
        *("schedule=cosine", "schedule.warmup=2", *overrides),
    )
    optimizer = hydra_optim.build_optimizer(model, cfg)
    return model, optimizer, hydra_optim.build_scheduler(optimizer, cfg, STEPS)


def train(model, optimizer, scheduler, steps):
    for step in steps:
        backward(model, step)
        optimizer.step()
        optimizer.zero_grad()
        scheduler.step()


def record_thin_matrices():
    for name in RUNS:
        Path(name).mkdir()
        model, optimizer, scheduler = start(name)
        train(model, optimizer, scheduler, range(STOP))
        parts = {"model": model, "optimizer": optimizer, "scheduler": scheduler}
        torch.save({key: part.state_dict() for key, part in parts.items()}, f"{name}/torch.pt")
        torch.save(distributed_state(model, optimizer, full_state_dict=True), f"{name}/full.pt")
        for form, flat in (("sharded", False), ("flattened", True)):
            state = distributed_state(model, optimizer, flatten_optimizer_state_dict=flat)
            dcp.save(state, checkpoint_id=f"{name}/{form}")
        train(model, optimizer, scheduler, range(STOP, STEPS))
        torch.save(model.state_dict(), f"{name}/end.pt")
