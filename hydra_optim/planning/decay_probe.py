"""Sees whether an optimizer's weight decay is decoupled, by a few steps on a scratch tensor."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from hydra_optim.planning.trial_steps import unnoticed

Build = Callable[[dict[str, Any]], Optimizer]
"""Makes the optimizer for one group."""

CONSTRUCTORS_LR = 0.004
"""The lr for the constructor. It is not the group's, to reveal a class that divides by it."""
_LR, _DECAY, _STEPS = 0.002, 0.5, 8
_SIZE, _GRADIENT = 3.0, 0.2  # far from 1, so that a decay that goes with either size shows


def is_decoupled(build: Build, device: str) -> bool | None:
    """Whether the decay takes lr × decay of each weight in a step, and changes nothing else.

    None if the class cannot be stepped here, as one that needs a GPU or a closure cannot.
    """
    try:
        plain, decayed = (_weights(build, decay, device) for decay in (0.0, _DECAY))
    except Exception:  # third parties' classes raise all kinds
        return None
    lost = (plain.diff(dim=0) - decayed.diff(dim=0)) / decayed[:-1]
    # Some RAdams sit out their first steps, and a built-in Lookahead takes back later ones.
    lost = lost[decayed.diff(dim=0).flatten(1).any(dim=1)][:4]
    return len(lost) > 0 and bool(((lost / (_LR * _DECAY) - 1).abs() < 0.05).all())


def _weights(build: Build, decay: float, device: str) -> Tensor:
    """The scratch weight before each step, and after the last."""
    with unnoticed(device):
        ramp = torch.arange(64, dtype=torch.float32).view(8, 8)
        weight = torch.nn.Parameter(_SIZE * (1 + ramp / 128) * ramp.cos().sign())
        optimizer = build({"params": [weight], "lr": _LR, "weight_decay": decay})
        for group in optimizer.param_groups:
            if group.get("momentum") == 0:
                group["momentum"] = 0.9  # a curve may turn it on, and SGD's decay goes through it
        getattr(optimizer, "train", lambda: None)()  # a schedule-free class starts in eval mode
        seen = [weight.detach().clone()]
        for step in range(_STEPS):
            # Of one size, so that no update is clipped. Mostly along the weights, since AdamP
            # decays less if the gradient is at right angles to them.
            weight.grad = _GRADIENT * seen[0].sign() * ((ramp * ramp + step).sin() + 0.7).sign()
            optimizer.step()
            seen.append(weight.detach().clone())
        return torch.stack(seen)
