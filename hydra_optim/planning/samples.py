"""Instances of a configured optimizer on a scratch tensor, to see what a signature does not say."""

import warnings

import torch
from torch.optim import Optimizer

from hydra_optim.config.errors import OptimWarning
from hydra_optim.planning.optimizer_wrappers import innermost
from hydra_optim.planning.targets import Target


def sample_of(target: Target) -> Optimizer:
    """An instance, since only that shows a factory's class and what a class makes of arguments."""
    device = "cuda" if target.path.startswith("apex.") and torch.cuda.is_available() else "cpu"
    weight = torch.nn.Parameter(torch.zeros(2, 2, device=device))
    native = {"backend": "native"} if target.path.startswith("hydra_optim.") else {}
    with warnings.catch_warnings(action="ignore", category=OptimWarning):  # the build says them
        return innermost(target.build([{"params": [weight]}], **native))[0]
