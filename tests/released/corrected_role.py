"""A Muon run of the first release, in which the role `hidden_matrix` still had the first layer.

With that release first on the path, `python tests/released/corrected_role.py FILE` records it.
"""

import copy
import sys

import torch
from torch import nn

import hydra_optim


def start(cfg):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(6, 8), nn.Tanh(), nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 5))
    return model, hydra_optim.build_optimizer(model, cfg)


def train(model, optimizer, steps):
    for step in steps:
        inputs = torch.randn(16, 6, generator=torch.Generator().manual_seed(step))
        (model(inputs) - inputs[:, :5]).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()


if __name__ == "__main__":
    cfg = hydra_optim.compose("group=muon")
    model, optimizer = start(cfg)
    train(model, optimizer, range(3))
    saved = copy.deepcopy({"model": model.state_dict(), "optimizer": optimizer.state_dict()})
    train(model, optimizer, range(3, 6))
    plan = hydra_optim.resolve(model, cfg).to_dict()
    torch.save(saved | {"plan": plan, "final": model.state_dict()}, sys.argv[1])
