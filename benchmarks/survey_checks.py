"""What the survey's suites share: running a preset, and judging the result."""

import enum
import math
import warnings
from functools import cache

import hydra_optim

DECAY = 0.75  # of group=layer_decay
LOW = 0.1  # of group=vision_lowlr and group=text_lowlr


class Verdict(enum.IntEnum):
    RIGHT = 0
    REFUSED = 1
    WRONG = 2


@cache
def _config(preset):
    return hydra_optim.compose(
        "optimizer=adamw", "optimizer.lr=1", "optimizer.weight_decay=0.1", f"group={preset}"
    )


def settings(model, preset):
    """Each trainable tensor's name and planned settings, from a base lr of 1."""
    plan = hydra_optim.resolve(model, _config(preset))
    named = model.named_parameters()
    return {tensor: (name, plan[name]) for name, tensor in named if tensor.requires_grad}


def wrong_lrs(planned, expected):
    """Faults among the tensors in `expected`, which maps each to its lr."""
    for tensor, (name, entry) in planned.items():
        if tensor in expected and not math.isclose(entry.lr, expected[tensor], rel_tol=1e-9):
            yield f"{name} has lr {entry.lr:.4g}, not {expected[tensor]:.4g}"


def wrong_members(planned, has, what, *, inside=(), outside=()):
    """Faults among tensors that must, or must not, have some property."""
    for tensors, wanted in ((inside, True), (outside, False)):
        for tensor in tensors:
            if tensor in planned and has(planned[tensor][1]) != wanted:
                yield f"{planned[tensor][0]} is {'not ' if wanted else ''}{what}"


def wrong_decay(model, *, exempt, decayed):
    planned = settings(model, "no_decay")
    return wrong_members(
        planned, lambda entry: entry.weight_decay > 0, "decayed", inside=decayed, outside=exempt
    )


def wrong_muon(model, *, hidden, others):
    planned = settings(model, "muon")
    others = [*others, *(tensor for tensor in planned if tensor.ndim < 2)]
    return wrong_members(
        planned,
        lambda entry: entry.optimizer != "default",
        "on Muon",
        inside=hidden,
        outside=others,
    )


def wrong_tower(model, preset, tower):
    planned = settings(model, preset)
    return wrong_lrs(planned, {tensor: LOW if tensor in tower else 1 for tensor in planned})


def judge(check):
    """Run a check, which gives its faults. Stock presets must not warn either."""
    try:
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            faults = list(check())
    except hydra_optim.ConfigError as error:
        return Verdict.REFUSED, str(error)
    faults += [str(w.message) for w in caught if w.category.__module__.startswith("hydra_optim")]
    if faults:
        return Verdict.WRONG, f"{'; '.join(faults[:3])} ({len(faults)} in all)"
    return Verdict.RIGHT, ""
