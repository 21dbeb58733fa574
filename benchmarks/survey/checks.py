"""What the survey's suites share: running a preset, and judging the result."""

import enum
import math
import warnings
import weakref
from functools import cache

from omegaconf import OmegaConf

import hydra_optim

DECAY = 0.75  # of group=layer_decay
LOW = 0.1  # of group=vision_lowlr and group=text_lowlr
EXAMPLES = weakref.WeakKeyDictionary()  # by model, if the survey is run with --example


class Verdict(enum.IntEnum):
    RIGHT = 0
    WARNED = 1
    REFUSED = 2
    WRONG = 3


@cache
def _config(preset):
    cfg = hydra_optim.compose(
        "optimizer=adamw", "optimizer.lr=1", "optimizer.weight_decay=0.1", f"group={preset}"
    )
    return OmegaConf.to_container(cfg, resolve=True)


def planned(model, preset):
    """The plan, from a base lr of 1."""
    return hydra_optim.resolve(model, _config(preset), example=EXAMPLES.get(model))


def settings(model, preset):
    """Each trainable tensor's name and planned settings."""
    plan = planned(model, preset)
    named = model.named_parameters()
    return {tensor: (name, plan[name]) for name, tensor in named if tensor.requires_grad}


def wrong_lrs(entries, expected):
    """Faults among the tensors in `expected`, which maps each to its lr."""
    for tensor, (name, entry) in entries.items():
        if tensor in expected and not math.isclose(entry.lr, expected[tensor], rel_tol=1e-9):
            yield f"{name} has lr {entry.lr:.4g}, not {expected[tensor]:.4g}"


def wrong_members(entries, has, what, *, inside=(), outside=()):
    """Faults among tensors that must, or must not, have some property."""
    for tensors, wanted in ((inside, True), (outside, False)):
        for tensor in tensors:
            if tensor in entries and has(entries[tensor][1]) != wanted:
                yield f"{entries[tensor][0]} is {'not ' if wanted else ''}{what}"


def wrong_decay(model, *, exempt, decayed):
    entries = settings(model, "no_decay")
    return wrong_members(
        entries, lambda entry: entry.weight_decay > 0, "decayed", inside=decayed, outside=exempt
    )


def wrong_muon(model, *, hidden, others):
    entries = settings(model, "muon")
    others = [*others, *(tensor for tensor in entries if tensor.ndim < 2)]
    return wrong_members(
        entries,
        lambda entry: "muon" in entry.rules,  # timm may still give a thin matrix to AdamW
        "on Muon",
        inside=hidden,
        outside=others,
    )


def wrong_tower(model, preset, tower):
    entries = settings(model, preset)
    return wrong_lrs(entries, {tensor: LOW if tensor in tower else 1 for tensor in entries})


def judge(check):
    """Run a check, which gives its faults. A plan is wrong if it has one and gave no warning."""
    try:
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            faults = sorted(set(check()))
    except hydra_optim.ConfigError as error:
        return Verdict.REFUSED, str(error)
    found = f"{'; '.join(faults[:3])} ({len(faults)} in all)" if faults else ""
    if messages := [str(w.message) for w in caught if w.category is hydra_optim.OptimWarning]:
        return Verdict.WARNED, f"{messages[0]} [{found or 'no fault'}]"
    return Verdict.WRONG if faults else Verdict.RIGHT, found
