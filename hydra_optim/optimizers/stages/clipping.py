"""The norm of all gradients, and what it means for the step: skip it, or scale them."""

import functools
import json
import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor
from torch.optim import Optimizer

from hydra_optim.config.schema import GradClip, OptimConfig
from hydra_optim.kernels import foreach
from hydra_optim.optimizers.groups import Group, gradients_in
from hydra_optim.optimizers.sharding import Sharding
from hydra_optim.optimizers.stages.recent_norms import RecentNorms
from hydra_optim.optimizers.stages.skips import Skips
from hydra_optim.optimizers.step_inputs import StepInputs
from hydra_optim.planning.planned import Planned


class Clipping:
    """Clips gradients and skips steps. A skip is decided first, so clipping hides no bad norm."""

    def __init__(self, config: GradClip, rules: dict[str, GradClip]) -> None:
        self.config, self.rules = config, rules
        self.by_key = {f"group.{name}.grad_clip": clip for name, clip in rules.items()}
        """Each `grad_clip` of the config, in the order in which they act."""
        self.by_key["grad_clip"] = config
        self.norm: Tensor | None = None
        sigmas = config.skip_above_sigma
        self.recent = RecentNorms(sigmas, config.norm_type) if sigmas else None

    @classmethod
    def of(cls, config: OptimConfig) -> "Clipping | None":
        rules = {name: rule.grad_clip for name, rule in config.group.items() if rule.grad_clip}
        return cls(config.grad_clip, rules) if rules or config.grad_clip.is_on else None

    def continue_from(self, old: "Clipping") -> None:
        self.norm = old.norm
        if self.recent and old.recent:
            self.recent.load(old.recent.saved())

    @torch.no_grad()
    def measure(
        self, optimizer: Optimizer, sharding: Sharding, skips: Skips, can_skip: Callable[[], bool]
    ) -> StepInputs:
        """Take the norm, and tell the update whether to skip and what to divide the gradients by.

        `can_skip` says whether the update can be skipped on the device, with no wait for the norm.
        """
        config, groups = self.config, optimizer.param_groups
        sharding.check_clipping(self.by_key)
        if (norm := sharding.gradient_norm(groups, config.norm_type)) is None:
            return StepInputs()
        self.norm = norm

        found_inf = None
        if norm.is_cuda and not config.value and can_skip():
            is_taken = self.recent.admit(norm) if self.recent else norm.isfinite()
            skips.add_from_device(is_taken, norm, config.max_skips)
            found_inf = (~is_taken).float()
        elif not self._is_taken(norm, groups, sharding):
            skips.add(norm.item(), config.max_skips)
            return StepInputs(skip=True)

        for name, clip in self.rules.items():
            _clip_now(_groups_of(name, groups), clip, sharding)
        if self.rules and _limit(config) < math.inf:
            norm = sharding.gradient_norm(groups, config.norm_type)
            assert norm is not None
        divisor = _divisor(norm, config)
        if found_inf is not None:
            return StepInputs(grad_scale=divisor, found_inf=found_inf)
        too_large = divisor.item() > 1
        if not config.value:
            return StepInputs(grad_scale=divisor if too_large else None)
        grads = gradients_in(groups)
        if too_large:
            foreach.scale_(grads, divisor.reciprocal())
        foreach.clamp_(grads, config.value)
        return StepInputs()

    def _is_taken(self, norm: Tensor, groups: Sequence[Group], sharding: Sharding) -> bool:
        if self.recent:
            return bool(self.recent.admit(norm))
        if math.isfinite(norm.item()):
            return True
        # Clipping by value can still mend finite gradients whose norm overflows.
        if not self.config.value or _limit(self.config) < math.inf:
            return False
        largest = sharding.gradient_norm(groups, math.inf)
        return largest is not None and math.isfinite(largest.item())


def _limit(clip: GradClip) -> float:
    return clip.norm or math.inf


def _divisor(norm: Tensor, clip: GradClip) -> Tensor:
    """As in torch's clip_grad_norm_, the 1e-6 included."""
    return ((norm + 1e-6) / _limit(clip)).clamp(min=1).float()


def _clip_now(groups: list[Group], clip: GradClip, sharding: Sharding) -> None:
    """Clip these groups' gradients in place, with no wait for a GPU."""
    if not groups:
        return
    grads = gradients_in(groups)
    # Also on a rank that has none of these gradients, since the others wait for it.
    norm = sharding.gradient_norm(groups, clip.norm_type) if _limit(clip) < math.inf else None
    if grads and norm is not None:
        foreach.scale_(grads, _divisor(norm, clip).reciprocal())
    if grads and clip.value:
        foreach.clamp_(grads, clip.value)


def _groups_of(rule: str, groups: Sequence[Group]) -> list[Group]:
    pairs = ((group, Planned.of(group)) for group in groups)
    return [group for group, planned in pairs if planned and rule in _rules_in(planned.grad_clips)]


@functools.cache
def _rules_in(grad_clips: str | None) -> frozenset[str]:
    return frozenset(json.loads(grad_clips or "{}"))
