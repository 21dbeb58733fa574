"""What differs between plain tensors, FSDP2, FSDP1 and DeepSpeed's ZeRO, behind one interface."""

from collections.abc import Mapping, Sequence

from hydra_optim.config.schema import GradClip
from hydra_optim.optimizers.groups import Group
from hydra_optim.optimizers.sharding.deepspeed import NEEDING_THE_NORM, Zero
from hydra_optim.optimizers.sharding.fsdp1 import Fsdp1
from hydra_optim.optimizers.sharding.fsdp2 import Fsdp2
from hydra_optim.optimizers.sharding.interface import Sharding
from hydra_optim.optimizers.sharding.owners import Box, Owners, Piece
from hydra_optim.selection.model.models import WeakModel

__all__ = ["ENGINES", "Box", "Owners", "Piece", "Sharding", "check_clipping_early", "sharding_of"]

ENGINES: tuple[type[Sharding], ...] = (Zero, Fsdp1, Fsdp2, Sharding)
"""The engines, in the order in which `sharding_of` asks whether they are in use."""


def sharding_of(groups: Sequence[Group], model: WeakModel) -> Sharding:
    """The engine in use now. accelerate and DeepSpeed shard after the optimizer is built."""
    engines = (engine(model) for engine in ENGINES)
    return next(engine for engine in engines if engine.is_in_use(groups))


def check_clipping_early(
    groups: Sequence[Group], model: WeakModel, clips: Mapping[str, GradClip]
) -> None:
    """Refuse clipping that ZeRO cannot do, in `deepspeed.initialize` and not at the first step.

    That function only reads the groups, so this check runs whenever they are read, and must be
    quick.
    """
    needs_norm = any(getattr(clip, key) for clip in clips.values() for key in NEEDING_THE_NORM)
    if needs_norm and (zero := Zero(model)).is_in_use(groups[:1]):
        zero.check_clipping(clips)
