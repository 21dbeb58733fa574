"""A part: an instance of the user's class, with our step, saving, loading and copying."""

import contextlib
import copy
import functools
from collections.abc import Callable
from typing import Any, TypeVar, cast

import torch
from torch.optim import Optimizer

from hydra_optim import private_api
from hydra_optim.kernels import foreach
from hydra_optim.optimizers import step_hooks
from hydra_optim.optimizers.attachment import Attachment, TensorFacts, attached_to, attachment_of
from hydra_optim.optimizers.groups import (
    Closure,
    Group,
    StateDict,
    drop_frozen_gradients,
    followed_by,
    frozen_groups,
    gradients,
    held_still,
    is_template_step,
    list_params,
    names_in,
    own_attributes,
)
from hydra_optim.optimizers.instance_methods import InstanceMethod
from hydra_optim.optimizers.members import names_in_model
from hydra_optim.optimizers.stages import master_weights
from hydra_optim.optimizers.state import loading, saving
from hydra_optim.optimizers.state.format import describe
from hydra_optim.optimizers.step_inputs import StepInputs
from hydra_optim.optimizers.update.backends import skips_on_device
from hydra_optim.optimizers.update.rounding import check_rounding, rounding_of
from hydra_optim.optimizers.update.route import Update
from hydra_optim.planning.optimizer_wrappers import ATTACHMENT, register

Function = TypeVar("Function", bound=Callable[..., Any])


def attach(optimizer: Optimizer, attachment: Attachment) -> None:
    """Make `optimizer` a part. Unlike torch's hooks, all of this survives `deepcopy` and pickle."""
    private_api.check("optimizer_hooks", optimizer)
    vars(optimizer)[ATTACHMENT] = attachment
    InstanceMethod(optimizer, "step", step)
    InstanceMethod(optimizer, "load_state_dict", _load_state_dict)
    InstanceMethod(optimizer, "add_param_group", _add_param_group)
    InstanceMethod(optimizer, "__reduce_ex__", _reduce)
    optimizer.register_state_dict_post_hook(saving.finish_state_dict)
    if any(group.get("fused") for group in optimizer.param_groups):
        # GradScaler then unscales, and skips, before step() is called. That keeps a skipped
        # step from making state, and Lightning from refusing to clip.
        private_api.check("grad_scaler")
        vars(optimizer)["_step_supports_amp_scaling"] = False
    attachment.remember_names(optimizer)
    register(optimizer)


def follow_tensors(optimizer: Optimizer) -> TensorFacts:
    """Take the tensors as they are now. That is quick if they are as they were.

    Raises:
        ConfigError: If the class cannot work on them.
    """
    attachment = attached_to(optimizer)
    before, facts = attachment.facts, attachment.read_tensors(optimizer)
    if facts is not before:
        attachment.facts = None  # until it has passed, so that an error is raised again
        if facts.half_dtypes:
            check_rounding(optimizer, attachment, facts.half_dtypes)
        if attachment.rounding == "master":
            master_weights.drop_needless_masters(optimizer)
            if facts.half_dtypes:
                master_weights.count_steps(optimizer, more=0)
        attachment.facts = facts
    return facts


def check_tensors(optimizer: Optimizer) -> None:
    """Raise now any error that the next step would raise because tensors have changed."""
    attachment, facts = attached_to(optimizer), follow_tensors(optimizer)
    attachment.refuse_resized()
    if attachment.has_begun and facts is not attachment.facts_of_state:
        Update(optimizer, StepInputs()).check()


def _step(optimizer: Optimizer, *args: Any, **kwargs: Any) -> Any:
    attachment = attached_to(optimizer)
    loop = attachment.loop
    inputs, attachment.inputs = attachment.inputs or StepInputs(), None
    is_positional = bool(args) and (args[0] is None or callable(args[0]))
    closure = args[0] if is_positional else kwargs.get("closure")

    def own_step(given: Closure | None) -> Any:
        if is_positional:
            return step_hooks.call_class(optimizer, given, *args[1:], **kwargs)
        named = {"closure": given} if "closure" in kwargs else {}
        return step_hooks.call_class(optimizer, *args, **(kwargs | named))

    def on_gradients() -> None:
        if not template:
            drop_frozen_gradients(optimizer)
        attachment.refuse_resized()

    template = is_template_step(optimizer)
    if attachment.only_template:
        optimizer.state.clear()
    facts = follow_tensors(optimizer)
    with contextlib.ExitStack() as stack:
        if held := optimizer.param_groups if template else frozen_groups(optimizer):
            stack.enter_context(held_still(held))
        if template:
            for group in optimizer.param_groups:
                group["weight_decay"] = 0.0  # Adafactor can decay whatever the group's lr
        elif not attachment.contained:
            stack.enter_context(loop.step(optimizer, facts.sharding))
        elif not loop.is_stepping:
            loop.checks.part_stepped_alone(optimizer)
        attachment.has_begun, attachment.only_template = True, template

        if closure is None:
            on_gradients()
        else:
            closure = followed_by(closure, on_gradients)
        update = Update(optimizer, inputs, own_step)
        if update.rounding == "master":
            master_weights.tie_masters(optimizer)
        loss = update.run(closure)
        attachment.facts_of_state = facts
    if update.rounding == "master" and not template:
        master_weights.count_steps(optimizer, more=1)
    attachment.rounding_step += update.rounding == "stochastic" and not template
    return loss


def never_compiled(function: Function) -> Function:
    """Keep `torch.compile` out: each step must read its tensors' real addresses and layouts."""
    return cast(Function, torch.compiler.disable(function))


step = never_compiled(Optimizer.profile_hook_step(_step))
"""A part's `step`. Like every optimizer's, it has torch's hooks around it."""


def check_steps(optimizer: Optimizer) -> None:
    """Give our checked step to a torch optimizer that a `fused_*` factory has made.

    It uses torch's fused kernel, which needs the checks also if the factory was called by hand.
    """
    InstanceMethod(optimizer, "step", _checked_step)


@never_compiled
@Optimizer.profile_hook_step
def _checked_step(optimizer: Optimizer, closure: Closure | None = None) -> Any:
    own_step = functools.partial(step_hooks.call_class, optimizer)
    return Update(optimizer, StepInputs(), own_step).run(closure)


def step_with(optimizer: Optimizer, closure: Closure | None, inputs: StepInputs) -> Any:
    """Step one of a container's optimizers, always through its public `step`."""
    attachment = attachment_of(optimizer)
    if attachment and takes_inputs(optimizer):
        attachment.inputs = inputs
    elif inputs.grad_scale is not None:
        foreach.scale_(gradients(optimizer), inputs.grad_scale.reciprocal())
    try:
        return optimizer.step() if closure is None else optimizer.step(closure)
    finally:
        if attachment:
            attachment.inputs = None


def takes_inputs(optimizer: Optimizer) -> bool:
    """Whether clipping, Lookahead and the average may happen inside its step.

    They may not if someone has hooked or wrapped the step. Such code must find clipped gradients
    before the step, and must be able to change the weights before the copies follow them.
    """
    return attachment_of(optimizer) is not None and not step_hooks.is_watched(optimizer, step)


def can_skip(optimizer: Optimizer) -> bool:
    """Whether it can skip a step by a flag on the GPU."""
    return takes_inputs(optimizer) and skips_on_device(optimizer, rounding_of(optimizer))


def _load_state_dict(optimizer: Optimizer, state_dict: StateDict) -> None:
    attachment = attached_to(optimizer)
    facts = follow_tensors(optimizer)

    def load_aligned(aligned: StateDict) -> None:
        loading.restore(optimizer, attachment, aligned)
        attachment.has_begun, attachment.only_template = True, False
        attachment.facts, attachment.facts_of_state = None, facts
        if not attachment.contained:
            attachment.loop.loaded(optimizer)

    loading.load(optimizer, state_dict, attachment.loop.sharding(optimizer), load_aligned)


def _add_param_group(optimizer: Optimizer, param_group: Group) -> None:
    """torch refuses unnamed parameters beside named ones, so they get their names here."""
    attachment = attached_to(optimizer)
    label = param_group.setdefault("name", f"added#{len(optimizer.param_groups)}")
    list_params(param_group)
    known = names_in_model(attachment.loop.model)
    names = [known.get(p, f"{label}.{i}") for i, p in enumerate(param_group["params"])]
    param_group.setdefault("param_names", names)
    has_own_lr = "lr" in param_group
    type(optimizer).add_param_group(optimizer, param_group)
    describe(optimizer.param_groups[-1], optimizer, attachment.common)
    attachment.names |= names_in(optimizer.param_groups[-1])
    if master_weights.has_masters(optimizer):
        master_weights.count_steps(optimizer, more=0)
    if scheduler := attachment.loop.link.scheduler:
        if not has_own_lr:  # the optimizer's default is a peak
            param_group.setdefault("initial_lr", param_group.get("lr"))
        scheduler.restore()


def _reduce(optimizer: Optimizer, protocol: int) -> tuple[Any, ...]:
    attachment = attached_to(optimizer)
    if type(optimizer).__reduce__ is not object.__reduce__:
        return rebuild, (*optimizer.__reduce__(), attachment)
    state = own_attributes(optimizer) | optimizer.__getstate__()
    return rebuild, (blank, (type(optimizer),), state, attachment)


def blank(cls: type[Optimizer]) -> Optimizer:
    """An empty instance. Pickles refer to this function and to `rebuild` by name."""
    return cls.__new__(cls)


def rebuild(
    make: Callable[..., Optimizer], args: Any, state: dict[str, Any], attachment: Attachment | None
) -> Optimizer:
    optimizer = make(*args)
    vars(optimizer).update(state)
    with master_weights.set_aside(optimizer.state):
        optimizer.__setstate__(state)
    if attachment is not None:
        attach(optimizer, copy.copy(attachment))  # a shallow copy is given the original's
    return optimizer
