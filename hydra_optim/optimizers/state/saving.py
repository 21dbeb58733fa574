"""Adds to torch's state dict what a load by name, or a distributed one, needs."""

from torch import Tensor
from torch.optim import Optimizer

from hydra_optim.kernels.rounding import HALF
from hydra_optim.optimizers.attachment import attached_to
from hydra_optim.optimizers.groups import MASTER, Group, StateDict
from hydra_optim.optimizers.members import members_now, with_present_names
from hydra_optim.optimizers.stages.master_weights import MASTER_STEP, master_of
from hydra_optim.optimizers.state.format import saved_generator, write_notes
from hydra_optim.optimizers.state.placeholders import has_started, placeholders


def finish_state_dict(optimizer: Optimizer, state_dict: StateDict) -> None:
    attachment = attached_to(optimizer)
    sharding, state = attachment.loop.sharding(optimizer), state_dict["state"]
    generator = saved_generator(optimizer)
    counts = [group["step"] for group in optimizer.param_groups if "step" in group]
    unstarted: dict[Tensor, int] = {}

    def as_it_is(group: Group) -> Group:
        members = sharding.saved_members(group)
        return group | (members or members_now(group, attachment.names, optimizer.state, sharding))

    groups = with_present_names(list(map(as_it_is, optimizer.param_groups)), sharding)
    for group, saved in zip(groups, state_dict["param_groups"], strict=True):
        saved.update(param_names=group["param_names"], param_shapes=group["param_shapes"])
        names = []
        members = zip(group["params"], saved["params"], saved["param_names"], strict=True)
        for weight, index, name in members:
            if not sharding.holds(weight):  # the engine takes its state from the ranks that do
                state.pop(index, None)
            elif not has_started(optimizer, attachment, weight):
                unstarted[weight] = index
                names.append(name)
        write_notes(saved, names, attachment.rounding_step)
        if counts:
            saved.setdefault("step", counts[0] * 0)
        saved |= generator
    for weight, entry in placeholders(optimizer, attachment, list(unstarted)).items():
        state[unstarted[weight]] = entry
    if attachment.rounding == "master":
        _add_masters(optimizer, state_dict)


def _add_masters(optimizer: Optimizer, state_dict: StateDict) -> None:
    """Save the masters, even before they exist.

    A distributed load fills only keys that it finds.
    """
    state = state_dict["state"]
    for group, saved in zip(optimizer.param_groups, state_dict["param_groups"], strict=True):
        for weight, index in zip(group["params"], saved["params"], strict=True):
            if weight.dtype in HALF:
                master = master_of(weight, optimizer.state.get(weight, {}))
                state[index] = {**state.get(index, {}), MASTER: master}
                saved.setdefault(MASTER_STEP, 0)
