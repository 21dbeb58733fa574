"""What an old optimizer may do that neither its exported config nor a diff shows."""

import math
from collections.abc import Iterator

from torch.optim import Optimizer

from hydra_optim.config.errors import some
from hydra_optim.planning.diff.settings import is_kept_by_schedulers, is_one_cycle, live_groups
from hydra_optim.planning.optimizer_wrappers import innermost, layers
from hydra_optim.planning.planned import Planned
from hydra_optim.planning.targets import BACKEND_KEYS, signature_of

_KNOWN_PACKAGES = ("hydra_optim", "torch", "timm", "apex", "accelerate", "lightning", "mmengine")


def blind_spots(optimizer: Optimizer) -> Iterator[str]:
    parts = innermost(optimizer)
    for layer in layers(optimizer):
        package = type(layer).__module__.partition(".")[0].removeprefix("pytorch_")
        if package in _KNOWN_PACKAGES:
            continue
        name = type(layer).__name__
        if layer not in parts:
            yield (
                f"The config describes only the optimizer inside {name}, and leaves out what that "
                "wrapper adds."
            )
        elif hidden := _hidden_arguments(layer):
            yield (
                f"{name} does not show what it was given for {some(hidden, 8)}, so the config has "
                "the defaults. If you set any of these, add them to the config."
            )
    for part in parts:
        if any(
            "base_momentum" in g and not is_one_cycle(g, part.defaults) for g in part.param_groups
        ):
            yield (
                "The lrs are the base_lr of a CyclicLR, whose max_lr the optimizer does not show. "
                "Add a `schedule` whose _target_ is that class, with its arguments."
            )
        if all(settings["lr"] == 0 for _, settings in live_groups(part)):
            yield (
                "Every lr is 0, as at the start of a warm-up that the loop sets by hand. Set them "
                "once to their peak values, and export again."
            )
        if keys := _keys_for_the_loop(part):
            yield (
                f"The groups differ in {some(keys, 8)}, which {type(part).__name__} does not read, "
                "so the config leaves that out. If your loop sets lrs or weight decays by it, do "
                "that once with their peak values, and export again."
            )


def _hidden_arguments(part: Optimizer) -> list[str]:
    _, settings = next(live_groups(part))
    return [key for key in signature_of(type(part))[0] if key not in {*settings, *BACKEND_KEYS}]


def _keys_for_the_loop(part: Optimizer) -> list[str]:
    """Numbers in the groups that only the loop can read, such as DINOv2's `lr_multiplier`."""
    live = [(group, settings) for group, settings in live_groups(part) if not Planned.of(group)]
    read = {*(key for _, settings in live for key in settings), *part.defaults, "step"}
    # mmengine's schedulers copy betas[0] to `momentum`.
    numbers = [
        {
            k: v
            for k, v in group.items()
            if isinstance(v, int | float) and f"initial_{k}" not in group
        }
        for group, _ in live
    ]

    def is_applied(key: str, rate: str) -> bool:
        rates = [float(settings[rate] or 0) for _, settings in live]
        base = float(part.defaults.get(rate) or 0)
        stated = [(each[key], r) for each, r in zip(numbers, rates, strict=True) if key in each]
        if base and all(math.isclose(f * base, r) for f, r in stated):
            return True  # the other groups may differ for reasons of their own
        pairs = [(each.get(key, 1), r) for each, r in zip(numbers, rates, strict=True)]
        factor, value = max(pairs)
        return bool(value) and all(math.isclose(f * value, v * factor) for f, v in pairs)

    return [
        key
        for key in dict.fromkeys(key for each in numbers for key in each if key not in read)
        if len({each.get(key) for each in numbers}) > 1 and not is_kept_by_schedulers(key)
        if not (is_applied(key, "lr") or is_applied(key, "weight_decay"))
    ]
