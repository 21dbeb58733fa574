"""The container, which holds the user's optimizers and runs the stages around their update."""

import collections
import contextlib
import functools
from contextlib import AbstractContextManager
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from hydra_optim import private_api
from hydra_optim.config.parsing import mistake, parse
from hydra_optim.config.schema import LookaheadConfig
from hydra_optim.optimizers.attachment import attachment_of, built_parts, loop_of
from hydra_optim.optimizers.groups import (
    COUNTER_OF,
    SLOW_WEIGHT,
    Closure,
    Group,
    StateDict,
    drop_frozen_gradients,
    evaluate,
    followed_by,
    gradients,
    is_template_step,
    list_params,
    own_attributes,
    parameters,
)
from hydra_optim.optimizers.part import (
    can_skip,
    check_tensors,
    follow_tensors,
    never_compiled,
    step_with,
    takes_inputs,
)
from hydra_optim.optimizers.sharding import check_clipping_early
from hydra_optim.optimizers.stages.lookahead import SlowWeights
from hydra_optim.optimizers.stages.master_weights import MastersInPlace, has_masters
from hydra_optim.optimizers.stages.stages import Stages
from hydra_optim.optimizers.state import joint, loading
from hydra_optim.optimizers.state.format import add_stages_notes
from hydra_optim.optimizers.training_loop import TrainingLoop
from hydra_optim.optimizers.update.algorithms import algorithm_of
from hydra_optim.planning.optimizer_wrappers import register
from hydra_optim.planning.planned import Planned
from hydra_optim.planning.rules import MAIN


class Container(Optimizer):
    """Steps, saves and loads its parts as one optimizer.

    It has no groups of its own. Its parts' are looked up on every use, because a load replaces
    them and trainers edit them.
    """

    def __init__(self, parts: joint.Parts, stages: Stages, loop: TrainingLoop) -> None:
        self._loop = loop
        self._hold(parts, stages)
        self.__setstate__({})  # torch's hooks, without the parameters that its __init__ insists on

    def _hold(self, parts: joint.Parts, stages: Stages) -> None:
        """Take these parts and stages. This is called at the build, and again by `replan`."""
        self._parts, self._stages = parts, stages
        self._order: list[str] = []
        self._inner = self._lone
        if self._lone is None and stages:
            self._inner = Container(parts, Stages(), self._loop)
        self._note_groups()
        stages.note_state(self)

    @never_compiled
    def step(self, closure: Closure | None = None) -> Any:
        """closure ─► timed freeze ─► norm, skip, clip ─► update ─► Lookahead, average"""
        parts, stages = list(self._parts.values()), self._stages
        stages.require_training_weights("step()")
        if is_template_step(self):
            return self._make_template()

        sharding = self._loop.sharding(self)
        with self._loop.step(self, sharding) as begins_step:
            # Closure. A class that we do not know may need it for itself, as L-BFGS and SAM do.
            loss = None
            if closure and (stages.clipping or len(parts) > 1 or _is_known(parts[0])):
                loss, closure = evaluate(closure), None

            # Timed freeze.
            drop_frozen_gradients(self)
            if len(parts) > 1:
                self._check_every_part()
            if begins_step:
                stages.begin_step(self)

            # Norm, skip, clip.
            inputs = stages.measure(self, sharding, lambda: all(map(can_skip, parts)))
            if inputs.skip:
                return loss

            # Update. Our kernels move the copies that are due in the same pass.
            stages.before_update(self, inputs, sharding)
            if closure:
                closure = followed_by(closure, lambda: stages.before_update(self, inputs, sharding))
            for part in parts:
                if len(parts) == 1 or gradients(part):
                    returned = step_with(part, closure, inputs)
                    loss = returned if closure else loss
                elif attachment := attachment_of(part):
                    attachment.has_begun = True

            # Lookahead, then the average, for the copies that are left.
            stages.after_update(self, inputs, begins_step)
            return loss

    def _check_every_part(self) -> None:
        """Check all parts first, so that none raises after another has changed its weights."""
        self._order = [name for name, _ in joint.places(self._parts, self._order)]
        for part in built_parts(self):
            if part.param_groups:
                check_tensors(part)

    def _make_template(self) -> None:
        for part in self._parts.values():
            part.step()
        for copies in self._stages.copies:
            copies.follow_weights(parameters(self))

    @property
    def optimizers(self) -> joint.Parts:
        """The parts by name: `default`, and each rule that has an optimizer of its own."""
        return self._lone.optimizers if isinstance(self._lone, Container) else self._parts

    @property
    def optimizer(self) -> Optimizer:
        """The inner optimizer, without clipping, Lookahead and the average."""
        if self._inner is None and not has_masters(self):
            raise AttributeError("optimizer")
        return self._inner or self  # each part keeps its own masters

    @property
    def grad_norm(self) -> Tensor | None:
        """The last step's norm before any clipping, that of rules too."""
        if self._stages.clipping is None:
            raise AttributeError("grad_norm")
        return self._stages.clipping.norm

    @property
    def skipped_steps(self) -> int:
        """How many steps `grad_clip` has skipped in this run, also before a resume."""
        own = self._stages.skips.count().total if self._stages.skips else 0
        return own + getattr(self._lone, "skipped_steps", 0)

    def __getattr__(self, name: str) -> Any:
        # Private names stay hidden: GradScaler must not take us for the fused optimizer inside.
        if not name.startswith("_") and "_parts" in vars(self):
            found = [getattr(part, name, None) for part in self._parts.values()]
            # Trainers switch schedule-free optimizers by these, which move the weights.
            if name in ("train", "eval") and (any(found) or self._lone is None):
                return functools.partial(self._switch, name)
            if self._lone is not None:
                return getattr(self._lone, name)
            if name == "is_second_order":
                return any(found)
        raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")

    def __getstate__(self) -> dict[str, Any]:
        return own_attributes(self)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        private_api.check("optimizer_hooks", self)
        register(self)

    @property
    def param_groups(self) -> list[Group]:
        if lone := self._lone:
            groups = lone.param_groups
        else:
            places = joint.places(self._parts, self._order)
            groups = joint.JointGroups(
                (self._parts[name].param_groups[index] for name, index in places),
                functools.partial(setattr, self, "param_groups"),
            )
        if clipping := self._stages.clipping:
            check_clipping_early(groups, self._loop.model, clipping.by_key)
        return groups

    @param_groups.setter
    def param_groups(self, groups: list[Group]) -> None:
        """Give each group to its own part. An engine may set only some groups for one step."""
        if lone := self._lone:
            lone.param_groups = groups
            return
        planned = [(Planned.of(group) or Planned()).optimizer for group in groups]
        self._order = [name if name in self._parts else next(iter(self._parts)) for name in planned]
        for name, part in self._parts.items():
            pairs = zip(groups, self._order, strict=True)
            part.param_groups = [group for group, owner in pairs if owner == name]

    @property
    def state(self) -> Any:
        if self._lone and not self._stages.copies:
            return self._lone.state
        return joint.JointState(list(self._parts.values()), self._stages.copies)

    @state.setter
    def state(self, state: Any) -> None:
        """Replace the state. As in torch, a reference to the old state keeps its contents."""
        entries = dict(state)
        for part in self._parts.values():
            part.state = collections.defaultdict(dict)
        for copies in self._stages.copies:
            copies.tensors = {}
        self.state.update(entries)

    @property
    def defaults(self) -> dict[str, Any]:  # type: ignore[override]
        """The defaults that all parts have, so that no scheduler looks for `betas` in SGD."""
        first, *others = (part.defaults for part in self._parts.values())
        return {k: v for k, v in first.items() if all(k in o for o in others)} if others else first

    def add_param_group(self, param_group: Group) -> None:
        """The group goes to the first of the parts."""
        list_params(param_group)
        tensors = {item[1] if isinstance(item, tuple) else item for item in param_group["params"]}
        if not tensors.isdisjoint(parameters(self)):
            raise ValueError("some parameters appear in more than one parameter group")
        self._note_groups()
        next(iter(self._parts.values())).add_param_group(param_group)
        self._note_groups()

    def state_dict(self) -> StateDict:
        for pre_hook in self._optimizer_state_dict_pre_hooks.values():
            pre_hook(self)
        self._stages.require_training_weights("state_dict()")  # a hook may have put them back
        state_dict, dropped = joint.join(self._parts, self._order), self._stages.dropped(self)
        for copies in self._stages.copies:
            copies.save(self, state_dict, dropped)
        add_stages_notes(state_dict["param_groups"], self._stages.notes(self))
        for post_hook in self._optimizer_state_dict_post_hooks.values():
            state_dict = post_hook(self, state_dict) or state_dict
        return state_dict

    def load_state_dict(self, state_dict: StateDict) -> None:
        self._stages.require_training_weights("load_state_dict()")
        for part in built_parts(self):
            follow_tensors(part)
        self._note_groups()
        loading.load(self, state_dict, self._loop.sharding(self), self._load_aligned)

    def _load_aligned(self, state_dict: StateDict) -> None:
        stages, notes = self._stages, getattr(state_dict, "notes", {})
        loaded = [copies.take_out(self, state_dict) for copies in stages.copies]
        for name, share in joint.split(state_dict, self._parts, self._order).items():
            aligned = loading.Aligned(share)
            aligned.notes = notes  # for a container inside a Lookahead
            self._parts[name].load_state_dict(aligned)
        for copies, tensors in zip(stages.copies, loaded, strict=True):  # once nothing can fail
            copies.restore(self, tensors)
        stages.load_notes(self, notes)
        stages.note_state(self)
        self._loop.loaded(self)

    @property
    def _lone(self) -> Optimizer | None:
        return next(iter(self._parts.values())) if len(self._parts) == 1 else None

    def _note_groups(self) -> None:
        """Record the order of the groups, and give each group the step counts of the stages."""
        self._order = [name for name, _ in joint.places(self._parts, self._order)]
        for copies in self._stages.copies:
            copies.set_steps(self, copies.steps(self))

    def _switch(self, name: str) -> None:
        for part in self._parts.values():
            if method := getattr(part, name, None):
                on_masters = attachment_of(part) and has_masters(part)
                # A trainer asks for each micro-batch, and standing in is a pass over the model.
                moves = on_masters and not _is_in_mode(part, training=name == "train")
                with MastersInPlace(part) if moves else contextlib.nullcontext():
                    method()


def _is_in_mode(part: Optimizer, training: bool) -> bool:
    """Whether a schedule-free class says that it is in this mode, in its groups or on itself."""
    own = getattr(part, "train_mode", None)
    return all(group.get("train_mode", own) == training for group in part.param_groups)


def _is_known(part: Optimizer) -> bool:
    return takes_inputs(part) and algorithm_of(part) is not None


def _setting(name: str) -> Any:
    return property(
        lambda self: getattr(self._stages.slow, name),
        lambda self, new: setattr(self._stages.slow, name, new),
    )


class Lookahead(Container):
    """Every `k` steps of `optimizer`: slow += alpha * (fast - slow), then fast = slow.

    Args:
        optimizer: Any torch optimizer. It stays at hand as `.optimizer`.
        k: Steps between syncs.
        alpha: How far the slow weights move at a sync.
        slow_init: With `"start"` the slow weights begin as the weights before the first step, as
            in Algorithm 1 of Zhang et al. (2019). With `"first_sync"`, at step `k`, as in timm.

    Raises:
        ConfigError: For a setting out of range, or an optimizer that already has Lookahead.

    >>> import torch
    >>> Lookahead(torch.optim.SGD([torch.ones(1)], lr=0.1), k=5).k
    5
    """

    k, alpha, slow_init = _setting("k"), _setting("alpha"), _setting("slow_init")

    def __init__(
        self, optimizer: Optimizer, k: int = 6, alpha: float = 0.5, slow_init: str = "start"
    ) -> None:
        if not isinstance(optimizer, Optimizer):
            raise mistake("optimizer", optimizer, "expected a torch optimizer to wrap.")
        if k is None:
            raise mistake("lookahead.k", k, "expected a whole number of steps, such as 6.")
        if COUNTER_OF[SLOW_WEIGHT] in optimizer.param_groups[0]:
            raise mistake("lookahead.k", k, "this optimizer already has Lookahead. Use only one.")
        settings = {"k": k, "alpha": alpha, "slow_init": slow_init}
        on_masters = any(each.rounding == "master" for each in built_parts(optimizer).values())
        config = parse(LookaheadConfig, settings, "lookahead")
        slow = SlowWeights(config, "master" if on_masters else "auto")
        super().__init__({MAIN: optimizer}, Stages(slow=slow), loop_of(optimizer))

    def slow_weights(self) -> AbstractContextManager[None]:
        """Inside the block the model has its slow weights; after it, training goes on unharmed."""
        assert self._stages.slow is not None
        change = self._stages.in_place(self, self._stages.slow)
        return self._loop.sharding(self).other_weights(self, change)


def contain(
    parts: joint.Parts, stages: Stages, loop: TrainingLoop, container: Container | None = None
) -> Container:
    """A new container of these parts, or the given one with them in place of its own."""
    cls = Lookahead if stages.slow else Container
    if container is None:
        container = cls.__new__(cls)
        Container.__init__(container, parts, stages, loop)
    else:
        container.__class__ = cls
        container._hold(parts, stages)
        register(container)
    return container
