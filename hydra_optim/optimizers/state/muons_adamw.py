"""State that timm's Muon made with its own AdamW, for a tensor that is now the main optimizer's."""

from hydra_optim.optimizers.groups import COUNTER_OF, USE_MUON, Group
from hydra_optim.optimizers.state.format import Saved
from hydra_optim.planning.planned import Planned

MOVED = "Moved from Muon's own AdamW to the main optimizer, with their state"
ADVICE = " To leave them where they were, give Muon's rule options: {use_fallback: false}."

_ADAMS = ("Adam", "AdamW")


def leaves_muons_adamw(group: Group, source: Saved) -> bool:
    """Whether timm's Muon has never orthogonalised this tensor, and `group` can go on with it."""
    now, then = (Planned.of(each) or Planned() for each in (group, source.group))
    was_muons = then.algorithm == "timm.Muon" or USE_MUON in source.state
    if not was_muons or "momentum_buffer" in source.state:
        return False
    is_blank = not source.state.keys() - COUNTER_OF.keys()
    is_adam = now.algorithm in _ADAMS and not now.options.get("amsgrad")
    return is_adam or (is_blank and now.algorithm != then.algorithm)
