"""The steps that `step_time.py` compares: ours from presets, and what people use instead."""

import functools
import importlib.util
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from types import ModuleType

import timm.optim
import timm.utils
import torch
from torch import nn
from torch.optim import Optimizer

import hydra_optim

OURS = "hydra_optim"
BASELINE = "torch fused AdamW"
TIMM = "timm"
APEX = "apex"
SYNC_EVERY = 6


@dataclass
class Contender:
    build: Callable[[], Optimizer]
    clips: bool = False
    """Whether `clip_grad_norm_` has to be called before the step."""
    then: Callable[[], Callable[[], None]] | None = None
    """Builds what has to be called after the step."""


@dataclass
class Job:
    overrides: list[str]
    peers: Callable[["Setting"], dict[str, Contender]]
    period: int = 1
    """Steps timed together, so that each timing has one Lookahead sync in it."""
    bf16: bool = False
    """Whether all but the baseline have a bf16 copy of the model."""


@dataclass
class Setting:
    """A model and a config, from which the peers take the same groups as we do."""

    model: nn.Module
    overrides: list[str]
    plan: hydra_optim.Plan = field(init=False)

    def __post_init__(self) -> None:
        self.plan = hydra_optim.resolve(self.model, hydra_optim.compose(*self.overrides))

    def ours(self, *overrides: str) -> Contender:
        cfg = hydra_optim.compose(*self.overrides, *overrides)
        return Contender(lambda: hydra_optim.build_optimizer(self.model, cfg))

    def groups(self, per_tensor: bool = False) -> list[dict]:
        members: dict[tuple, list] = {}
        for name, param in self.model.named_parameters():
            key = (self.plan[name].lr, self.plan[name].weight_decay, per_tensor and name)
            members.setdefault(key, []).append(param)
        return [{"params": p, "lr": lr, "weight_decay": wd} for (lr, wd, _), p in members.items()]

    def by_hand(self, cls: type, clips: bool = False, **options) -> Contender:
        return Contender(lambda: cls(self.groups(), **options), clips)

    def timm(self, name: str, clips: bool = False, **options) -> Contender:
        decay = max(group["weight_decay"] for group in self.groups())
        options |= {"lr": 1e-3, "weight_decay": decay}
        return Contender(lambda: timm.optim.create_optimizer_v2(self.model, name, **options), clips)

    def apex(self, name: str, clips: bool = False, **options) -> dict[str, Contender]:
        """apex's own class, if it can run here."""
        if not (next(self.model.parameters()).is_cuda and importlib.util.find_spec("amp_C")):
            return {}
        cls = getattr(importlib.import_module("apex.optimizers"), name)
        return {APEX: self.by_hand(cls, clips, **options)}


def adamw(setting: Setting) -> dict[str, Contender]:
    return {
        "torch foreach": setting.by_hand(torch.optim.AdamW, foreach=True),
        "torch loop": setting.by_hand(torch.optim.AdamW, foreach=False),
        "one group a tensor": Contender(lambda: torch.optim.AdamW(setting.groups(per_tensor=True))),
        TIMM: setting.timm("adamw"),
        **setting.apex("FusedAdam"),
    }


def layer_decay(setting: Setting) -> dict[str, Contender]:
    return {TIMM: setting.timm("adamw", layer_decay=0.75), **setting.apex("FusedAdam")}


def clipped(setting: Setting) -> dict[str, Contender]:
    return {
        "torch fused, clip_grad_norm_": setting.by_hand(torch.optim.AdamW, clips=True, fused=True),
        TIMM: setting.timm("adamw", clips=True),
        **setting.apex("FusedAdam", clips=True),
    }


def lookahead(setting: Setting) -> dict[str, Contender]:
    fused = setting.by_hand(torch.optim.AdamW, fused=True)
    return {
        TIMM: setting.timm("lookahead_adamw", clips=True),
        **_pytorch_optimizer(
            lambda it: Contender(lambda: it.Lookahead(fused.build(), k=SYNC_EVERY), clips=True)
        ),
    }


def averaged(setting: Setting) -> dict[str, Contender]:
    def average() -> Callable[[], None]:
        return functools.partial(timm.utils.ModelEmaV3(setting.model, 0.999).update, setting.model)

    fused = setting.by_hand(torch.optim.AdamW, clips=True, fused=True)
    return {
        TIMM: replace(setting.timm("adamw", clips=True), then=average),
        "torch fused, ModelEmaV3": replace(fused, then=average),
    }


def bf16(setting: Setting) -> dict[str, Contender]:
    found = {
        TIMM: setting.timm("adamw"),
        "torch fused, losing updates": setting.by_hand(torch.optim.AdamW, fused=True),
    }
    if importlib.util.find_spec("optimi"):
        found["optimi, Kahan"] = setting.by_hand(importlib.import_module("optimi").AdamW, lr=1e-3)
    if importlib.util.find_spec("torchao"):
        cls = importlib.import_module("torchao.optim")._AdamW
        found["torchao, stochastic"] = setting.by_hand(cls, bf16_stochastic_round=True)
    return found


def masters(setting: Setting) -> dict[str, Contender]:
    return {TIMM: setting.timm("adamw")}


def averaged_lion(setting: Setting) -> dict[str, Contender]:
    return {TIMM: replace(setting.timm("lion", clips=True), then=averaged(setting)[TIMM].then)}


def lamb(setting: Setting) -> dict[str, Contender]:
    return {
        TIMM: setting.timm("lamb"),
        **_pytorch_optimizer(lambda it: setting.by_hand(it.Lamb, pre_norm=True)),
        **_with_our_subclass(setting, setting.apex("FusedLAMB")),
    }


def novograd(setting: Setting) -> dict[str, Contender]:
    return {
        TIMM: setting.timm("novograd"),
        **_pytorch_optimizer(lambda it: setting.by_hand(it.NovoGrad)),
        **_with_our_subclass(setting, setting.apex("FusedNovoGrad", betas=(0.95, 0.98))),
    }


def muon(setting: Setting) -> dict[str, Contender]:
    """timm's class on the same matrices, and torch's fused AdamW on the rest."""

    def build(cls: type, name: str, **options) -> Optimizer:
        groups = [group for group in setting.plan.groups if group.optimizer == name]
        tensors = [list(map(setting.model.get_parameter, group.param_names)) for group in groups]
        rates = [{"lr": group.lr, "weight_decay": group.weight_decay} for group in groups]
        return cls([{"params": p, **r} for p, r in zip(tensors, rates, strict=True)], **options)

    matrices = functools.partial(build, timm.optim.Muon, "muon")
    rest = functools.partial(build, torch.optim.AdamW, "default", fused=True)
    return {TIMM: Contender(matrices, then=lambda: rest().step)}


def _pytorch_optimizer(contender: Callable[[ModuleType], Contender]) -> dict[str, Contender]:
    if importlib.util.find_spec("pytorch_optimizer") is None:
        return {}
    return {"pytorch-optimizer": contender(importlib.import_module("pytorch_optimizer"))}


def _with_our_subclass(setting: Setting, apex: dict[str, Contender]) -> dict[str, Contender]:
    return apex and apex | {f"{OURS} on apex": setting.ours("optimizer.backend=apex")}


_LOW_LR = ["optimizer=adamw", "group=vision_lowlr"]
_CLIPPED = [*_LOW_LR, "grad_clip.norm=1"]
_LION = ["optimizer=lion", "group=vision_lowlr", "grad_clip.norm=1"]
_NOVOGRAD = ["optimizer=fusednovograd", "optimizer.backend=native"]
JOBS = {
    "adamw": Job(_LOW_LR, adamw),
    "layer_decay": Job(["optimizer=adamw", "group=layer_decay"], layer_decay),
    "clip": Job(_CLIPPED, clipped),
    "clip_lookahead": Job([*_CLIPPED, f"lookahead.k={SYNC_EVERY}"], lookahead, SYNC_EVERY),
    "clip_average": Job([*_CLIPPED, "weight_average.decay=0.999"], averaged),
    "lion_clip_average": Job([*_LION, "weight_average.decay=0.999"], averaged_lion),
    "fusedlamb": Job(["optimizer=fusedlamb", "optimizer.backend=native"], lamb),
    "fusednovograd": Job(_NOVOGRAD, novograd),
    "muon": Job(["optimizer=adamw", "group=muon"], muon),
    "bf16": Job(_LOW_LR, bf16, bf16=True),
    "bf16_master": Job([*_LOW_LR, "weight_rounding=master"], masters, bf16=True),
}


def contenders(job: Job, model: nn.Module, half: nn.Module) -> dict[str, Contender]:
    baseline = Setting(model, job.overrides).by_hand(torch.optim.AdamW, fused=True)
    setting = Setting(half if job.bf16 else model, job.overrides)
    return {BASELINE: baseline, OURS: setting.ours(), **job.peers(setting)}
