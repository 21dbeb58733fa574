"""Which frozen parameters the rules froze, and not the model's author."""

from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from hydra_optim.selection.model.inventory import Slot
from hydra_optim.selection.model.models import Collection

# By the owning module, which outlives its tensors when it is sharded: their attributes.
FROZEN_BY_RULES = WeakIdKeyDictionary()


def owner_of(slot: Slot) -> nn.Module | Tensor:
    module = slot.owner.module
    return slot.parameter.tensor if isinstance(module, Collection) else module


def is_frozen_by_rules(slot: Slot) -> bool:
    return slot.attribute in FROZEN_BY_RULES.get(owner_of(slot), ())
