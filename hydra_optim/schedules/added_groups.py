"""Groups that are added in mid-run: each goes on from its given lr, and moves with the rest."""

from hydra_optim.config.errors import warn
from hydra_optim.optimizers.groups import Group
from hydra_optim.schedules.group_schedules import GroupSchedules

_FIX = (
    "To set its highest lr yourself, add the group with initial_lr, or use a rule's freeze_until."
)


class AddedGroups:
    def __init__(self) -> None:
        self._limits: dict[int, float] = {}
        """By the group's index, the lr above which we warn that the group is rising."""

    def take_in(self, schedules: GroupSchedules) -> None:
        """Give each new group its peak. Before the first step, that is its lr."""
        groups, new = schedules.optimizer.param_groups, schedules.new_groups()
        for index, group in enumerate(new, len(groups) - len(new)):
            if "initial_lr" in group or not schedules.step or not group["lr"]:
                continue
            lr, peak = float(group["lr"]), schedules.peak_that_gives(group)
            group["initial_lr"] = lr if peak is None else peak
            if peak is None:
                warn(
                    f"{_named(group)} was added with lr={lr:g}, but at step {schedules.step} the "
                    f"schedule is at its floor, so the group's lr drops to the floor too. {_FIX}"
                )
            elif peak > lr:
                self._limits[index] = max(lr, *(each or 0 for each in schedules.peaks))

    def watch(self, schedules: GroupSchedules) -> None:
        """Warn of a group that joined while the schedule was low, and has since risen with it."""
        for index, limit in list(self._limits.items()):
            group = schedules.optimizer.param_groups[index]
            if group["lr"] > 1.001 * limit:
                del self._limits[index]
                warn(
                    f"{_named(group)} was added while the schedule was low, and rises with it: its "
                    f"lr is now {float(group['lr']):g}, on the way to {group['initial_lr']:g}. "
                    + _FIX
                )


def _named(group: Group) -> str:
    return f"Group {group['name']!r}" if "name" in group else "A group"
