"""Who clips: the config, the trainer, or both."""

import dataclasses
from collections.abc import Iterator
from typing import Any

from hydra_optim.config.errors import some, warn
from hydra_optim.integrations.run import config_of
from hydra_optim.optimizers.sharding.deepspeed import can_clip_for_us


def hand_clipping_to_deepspeed(cfg: object, deepspeed_config: dict[str, Any]) -> object:
    """Only DeepSpeed sees all gradients at once. Returns the config that is left for us."""
    config = config_of(cfg)
    clip = config.grad_clip
    if not clip.limits:
        return cfg
    if not can_clip_for_us(clip) or any(rule.grad_clip for rule in config.group.values()):
        deepspeed_config["gradient_clipping"] = 0.0
        return cfg  # the optimizer will refuse any clipping that it cannot do under ZeRO
    deepspeed_config["gradient_clipping"] = clip.norm
    return dataclasses.replace(config, grad_clip=dataclasses.replace(clip, norm=None))


def takes_over_clipping(cfg: object, setting: str, limit: float | None) -> bool:
    """Whether the run has a limit, and so the trainer must not clip. `limit` is the user's."""
    clip = config_of(cfg).grad_clip
    if clip.limits and limit and limit not in (clip.norm, clip.value):
        warn(f"{setting}={limit:g} is not used, because the config has grad_clip. Remove one.")
    return clip.limits


def clipped_too_soon(cfg: object, setting: str, limit: object, key: str | None) -> Iterator[str]:
    """A warning if the trainer's clipping stays on, and hides large gradients from the config.

    `key` is the one in `grad_clip` that could do the trainer's work, if there is one.
    """
    config = config_of(cfg)
    affected = [f"group.{name}.grad_clip" for name, rule in config.group.items() if rule.grad_clip]
    if config.grad_clip.skip_above_sigma is not None:
        affected.append("grad_clip.skip_above_sigma")
    if affected and isinstance(limit, int | float) and limit > 0 and not config.grad_clip.limits:
        move = f"To clip afterwards, set grad_clip.{key}={limit:g} in the config. " if key else ""
        yield (
            f"{setting}={limit:g} clips all gradients first, so {some(affected)} will see only "
            f"clipped ones. {move}To turn that clipping off, set {setting}=0."
        )


def clipped_too_soon_by_deepspeed(cfg: object, deepspeed_config: dict[str, Any]) -> Iterator[str]:
    limit = deepspeed_config.get("gradient_clipping", 1.0)
    return clipped_too_soon(cfg, "gradient_clipping", limit, None)
