"""A model that every trainer takes, and its training written out without the library."""

import copy
import functools
import math
import os
from dataclasses import dataclass

import torch
from timm.optim import Muon
from torch import nn

import hydra_optim

LR, DECAY, BATCH, STEPS, SAVED_STEP = 0.02, 0.1, 4, 8, 5
CLIP, K, AVERAGE = 0.3, 3, 0.8
EPS = 0.01  # near the gradients' size, or Adam would hide a wrong clip or a wrong mean

compose = functools.cache(hydra_optim.compose)  # which takes longer than a toy's training


class Net(nn.Module):
    """Its sizes are odd, so that shards are uneven and `head.bias` is on one rank alone."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.stem, self.hidden, self.head = nn.Linear(3, 7), nn.Linear(7, 5), nn.Linear(5, 1)
        self.fixed = nn.Linear(7, 7)
        torch.manual_seed(int(os.environ.get("RANK", 0)))  # ranks share no random numbers

    def forward(self, x, labels=None):
        x, labels = x.to(self.stem.weight.dtype), labels.to(self.stem.weight.dtype)
        logits = self.head(self.hidden(self.fixed(self.stem(x).tanh())).tanh())
        return {"loss": (logits - labels).square().mean(), "logits": logits}


@functools.cache
def examples(count=16):
    rows = torch.randn(count, 4, generator=torch.Generator().manual_seed(1))
    return [{"x": row[:3], "labels": 3 * row[3:]} for row in rows]


def batch_of(step, rank=0, ranks=1):
    """This rank's share of the batch of `step`. An epoch has four."""
    start = step % 4 * BATCH + rank * BATCH // ranks
    return torch.utils.data.default_collate(examples()[start : start + BATCH // ranks])


@dataclass(frozen=True)
class Recipe:
    """Rules and a cosine schedule, and what is switched on beside them."""

    clip: bool = False
    lookahead: bool = False
    average: bool = False
    muon: bool = False
    sgd: bool = False

    def cfg(self, *overrides):
        chosen = ["optimizer=momentum"] if self.sgd else [f"+optimizer.eps={EPS}"]
        chosen += [f"optimizer.lr={LR}", f"optimizer.weight_decay={DECAY}"]
        chosen += ["schedule=cosine", "schedule.warmup=0"]
        chosen += ["+group.top={select:{name:'head.*'},lr_mult:3}"]
        chosen += ["+group.still={select:{name:'fixed.*'},freeze:true}"]
        chosen += [f"grad_clip.norm={CLIP}"] * self.clip + [f"lookahead.k={K}"] * self.lookahead
        chosen += [f"weight_average.decay={AVERAGE}"] * self.average
        chosen += ["group=muon", "+roles.hidden_matrix.name=hidden.weight"] * self.muon
        return compose(*chosen, *overrides)


@dataclass
class Trained:
    weights: dict
    evaluated: dict
    lrs: list


def by_hand(recipe, steps=STEPS, total=STEPS):
    model = Net()
    named = {name: p for name, p in model.named_parameters() if not name.startswith("fixed")}
    groups = [
        {
            "params": [p],
            "lr": LR * (3 if "head" in name else 1),
            "weight_decay": DECAY * (p.ndim > 1),
        }
        for name, p in named.items()
        if not (recipe.muon and name == "hidden.weight")
    ]
    parts = [
        torch.optim.SGD(groups, momentum=0.9) if recipe.sgd else torch.optim.AdamW(groups, eps=EPS)
    ]
    if recipe.muon:
        parts.append(Muon([model.hidden.weight], lr=LR, weight_decay=DECAY))
    schedulers = [
        torch.optim.lr_scheduler.LambdaLR(part, lambda t: (1 + math.cos(math.pi * t / total)) / 2)
        for part in parts
    ]
    slow, average, lrs = copy.deepcopy(model.state_dict()), copy.deepcopy(model.state_dict()), []
    for step in range(steps):
        model.zero_grad()
        model(**batch_of(step))["loss"].backward()
        if recipe.clip:
            nn.utils.clip_grad_norm_(named.values(), CLIP)
        lrs.append(parts[0].param_groups[0]["lr"])
        for part in parts + schedulers:
            part.step()
        for name, fast in model.state_dict().items():
            if recipe.lookahead and (step + 1) % K == 0:
                fast.copy_(slow[name].lerp_(fast, 0.5))
            average[name].lerp_(fast, 1 - AVERAGE)
    evaluated = average if recipe.average else slow if recipe.lookahead else model.state_dict()
    return Trained(model.state_dict(), evaluated, lrs)


def in_bf16(cfg, ranks=1):
    """The library in a plain loop, on the mean of the bf16 gradients that so many ranks find."""
    model = Net().bfloat16()
    optimizer = hydra_optim.build_optimizer(model, cfg)
    scheduler = hydra_optim.build_scheduler(optimizer, cfg, STEPS)
    for step in range(STEPS):
        for rank in range(ranks):
            (model(**batch_of(step, rank, ranks))["loss"] / ranks).backward()
        optimizer.step()
        scheduler.step()
        optimizer.zero_grad()
    with hydra_optim.eval_weights(optimizer):
        evaluated = copy.deepcopy(model.state_dict())
    return Trained(model.state_dict(), evaluated, [])


def half_cfg(rounding):
    timed = "+group.late={select:{name:'stem.*'},freeze_until:2}"
    return Recipe(lookahead=True, average=True).cfg(f"weight_rounding={rounding}", timed)


@torch.no_grad()
def loss_of(weights):
    model = Net().to(weights["stem.weight"].dtype)
    model.load_state_dict(weights)
    return model(**torch.utils.data.default_collate(examples()))["loss"].item()


def assert_close(actual, expected, tolerance=1e-5):
    torch.testing.assert_close(dict(actual), dict(expected), rtol=0, atol=tolerance)


class Stream(torch.utils.data.IterableDataset):
    """The same examples for ever, with no length."""

    def __iter__(self):
        while True:
            yield from examples()


class NormedNet(nn.Module):
    """Its norm layers count the batches that they have taken statistics from."""

    def __init__(self):
        super().__init__()
        self.frozen, self.timed, self.free = (nn.BatchNorm1d(3) for _ in range(3))

    def forward(self, x, labels=None):
        return {"loss": (self.free(self.timed(self.frozen(x))) - labels).square().mean()}

    def counts(self):
        return [int(layer.num_batches_tracked) for layer in self.children()]


FROZEN_NORMS = (
    "+group.a={select:{name:'frozen.*'},freeze:true}",
    "+group.b={select:{name:'timed.*'},freeze_until:3}",
)
CLIPPED_SGD = {"optimizer": {"_target_": "torch.optim.SGD", "lr": LR}, "grad_clip": {"norm": CLIP}}
PLATEAU = ("schedule=plateau", "schedule.patience=0", "schedule.gamma=0.5", f"optimizer.lr={LR}")


class Experts(nn.Module):
    """Each expert's gradient is the same at every step, with condition number 10."""

    def __init__(self, count=3):
        super().__init__()
        torch.manual_seed(0)
        self.experts = nn.Parameter(torch.randn(count, 8, 8))
        left, right = torch.linalg.qr(torch.randn(2, count, 8, 8)).Q
        self.gradient = left * torch.linspace(1, 10, 8) @ right

    def forward(self):
        return (self.experts * self.gradient).sum()


EXPERTS_ON_MUON = {"optimizer": {"_target_": "timm.optim.Muon", "lr": LR, "weight_decay": DECAY}}


def experts_by_hand(count, steps=3, **options):
    model = Experts(count)
    matrices = [expert.detach().clone() for expert in model.experts]
    optimizer = Muon(matrices, lr=LR, weight_decay=DECAY, **options)
    for _ in range(steps):
        for matrix, gradient in zip(matrices, model.gradient, strict=True):
            matrix.grad = gradient.clone()
        optimizer.step()
    return torch.stack(matrices)


def head_update_ratios(recipe, steps):
    def head(step):
        weights = by_hand(recipe, step).weights
        return torch.cat([weights["head.weight"].flatten(), weights["head.bias"]])

    return [((head(step) - head(step - 1)).norm() / head(step - 1).norm()).item() for step in steps]
