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
"""The first that is in use answers."""


def sharding_of(groups: Sequence[Group], model: WeakModel) -> Sharding:
    """Read from the tensors at hand, since accelerate and DeepSpeed shard after we have built."""
    engines = (engine(model) for engine in ENGINES)
    return next(engine for engine in engines if engine.is_in_use(groups))


def check_clipping_early(
    groups: Sequence[Group], model: WeakModel, clips: Mapping[str, GradClip]
) -> None:
    """Quick enough for every reading of the groups, which is all that `deepspeed.initialize` does.

    So that fails, and not the first step.
    """
    needs_norm = any(getattr(clip, key) for clip in clips.values() for key in NEEDING_THE_NORM)
    if needs_norm and (zero := Zero(model)).is_in_use(groups[:1]):
        zero.check_clipping(clips)
