"""A run with BatchNorm and an average, from before the statistics were averaged. Never edit it."""

import torch
import torch.distributed.checkpoint as dcp
from torch import nn

import hydra_optim
from tests.released.models import pattern
from tests.released.runs import distributed_state

DECAY, STOP, STEPS = 0.8, 4, 7


def start(seed):
    torch.manual_seed(seed)
    model = nn.Sequential(nn.Linear(4, 5, bias=False), nn.BatchNorm1d(5), nn.Linear(5, 3))
    cfg = hydra_optim.compose("optimizer=sgd", f"weight_average.decay={DECAY}", "grad_clip.norm=1")
    return model, hydra_optim.build_optimizer(model, cfg)


def step(model, optimizer, number):
    nn.functional.cross_entropy(model(pattern((6, 4), number)), torch.arange(6) % 3).backward()
    optimizer.step()
    optimizer.zero_grad()


def record_norms():
    model, optimizer = start(seed=0)
    for number in range(STOP):
        step(model, optimizer, number)
    torch.save({"model": model.state_dict(), "optimizer": optimizer.state_dict()}, "torch.pt")
    torch.save(distributed_state(model, optimizer, full_state_dict=True), "full.pt")
    for form, flat in (("sharded", False), ("flattened", True)):
        state = distributed_state(model, optimizer, flatten_optimizer_state_dict=flat)
        dcp.save(state, checkpoint_id=form)
    for number in range(STOP, STEPS):
        step(model, optimizer, number)
    with hydra_optim.eval_weights(optimizer):
        torch.save(model.state_dict(), "evaluated.pt")
