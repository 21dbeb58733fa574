"""The container that holds the user's optimizers, and its step."""

import contextlib
import functools
from collections.abc import Iterator
from contextlib import AbstractContextManager
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from hydra_optim.optimizers.clipping import Clipping
from hydra_optim.optimizers.engines import check_for_zero
from hydra_optim.optimizers.flat_shards import require_wrapper
from hydra_optim.optimizers.groups import (
    Closure,
    Group,
    drop_frozen_gradients,
    evaluate,
    gradients,
    own_attributes,
    parameters,
)
from hydra_optim.optimizers.kernel_choice import update
from hydra_optim.optimizers.loop_checks import LoopChecks
from hydra_optim.optimizers.master_weights import MasterWeights
from hydra_optim.optimizers.state import by_name, joint
from hydra_optim.optimizers.state.blanks import is_template_step
from hydra_optim.optimizers.state.format import StateDict
from hydra_optim.optimizers.step_inputs import StepInputs
from hydra_optim.optimizers.weight_copies import Average, SlowWeights, WeightCopies, follow
from hydra_optim.optimizers.zero import Rounds, is_in_pieces
from hydra_optim.selection.model.wrappers import reshard


class Container(Optimizer):
    """Steps, saves and loads its parts as one optimizer.

    It has no groups of its own. Its parts' are looked up on every use, because a load replaces
    them and trainers edit them.
    """

    def __init__(
        self,
        parts: dict[str, Optimizer],
        *,
        checks: LoopChecks | None = None,
        clipping: Clipping | None = None,
        slow: SlowWeights | None = None,
        average: Average | None = None,
        masters: MasterWeights | None = None,
    ) -> None:
        self._parts, self._order = parts, joint.GroupOrder()
        self._checks, self._clipping = checks or LoopChecks(), clipping
        self._slow, self._average, self._masters = slow, average, masters
        self._placed: WeightCopies | None = None
        self._rounds: Rounds | None = None
        self.__setstate__({})  # torch's hooks, without the parameters that its __init__ insists on
        self._mark_groups()

    def step(self, closure: Closure | None = None) -> Any:
        """closure ─► timed freeze ─► norm, skip, clip ─► update ─► Lookahead, average"""
        self._require_training_weights("step()")
        if is_template_step(self):
            return self._make_template()
        parts, slow, masters = self._parts.values(), self._slow, self._masters

        with self._under_engine(), self._checks.around_step(self):
            # Closure. Where nothing comes between, the part gets it: that may be L-BFGS or SAM.
            loss = None
            if self._clipping or len(parts) > 1:
                loss, closure = evaluate(closure), None

            # Timed freeze.
            drop_frozen_gradients(self)

            # Norm, skip, clip.
            inputs = StepInputs()
            if self._clipping:
                inputs = self._clipping.measure(parts, self._checks.model)
            if inputs.skip:
                return loss

            # Update. Our kernels move the copies that are due in the same pass.
            for copies in self._copies:
                copies.before_update(self, inputs)
            with self._on_masters(inputs):
                closure = masters.around(closure, parts) if masters and closure else closure
                for part in parts:
                    if len(parts) == 1 or gradients(part):
                        returned = update(part, closure, inputs)
                        loss = returned if closure else loss

                # Lookahead, then the average, for the copies that are left.
                follow(self, inputs, slow.steps(self) if slow and slow.stochastic else None)
            if slow:
                slow.after_update(self)
            return loss

    def _under_engine(self) -> AbstractContextManager[None]:
        """Nothing, unless the model was sharded after the build or DeepSpeed steps it in pieces."""
        for part in self._parts.values():  # before a kernel is chosen for it
            if attachment := vars(part).get("_attachment"):
                attachment.before_first_step(part)
        return (
            self._rounds.one_call(self, self._copies) if self._rounds else contextlib.nullcontext()
        )

    def _make_template(self) -> None:
        with self._on_masters(StepInputs()):
            for part in self._parts.values():
                part.step()
        for copies in self._copies:
            copies.take_missing(self)
            copies.in_template = True

    def _on_masters(self, inputs: StepInputs | None = None) -> AbstractContextManager[None]:
        """With `inputs` the parts may change the weights; without, only their state."""
        if self._masters is None:
            return contextlib.nullcontext()
        if inputs is None:
            return self._masters.standing_in(self._parts.values())
        return self._masters.updating(self._parts.values(), inputs)

    @contextlib.contextmanager
    def _in_place(self, copies: WeightCopies) -> Iterator[None]:
        """Give the model these copies for a while."""
        if self._placed is copies:
            yield
            return
        if self._placed is not None:
            raise RuntimeError("The average and the slow weights cannot both be in place.")
        require_wrapper(self, self._checks.model())
        reshard(self._checks.model())
        with copies.put_in_place(self):
            self._placed = copies
            try:
                yield
            finally:
                self._placed = None
                reshard(self._checks.model())

    @property
    def optimizers(self) -> dict[str, Optimizer]:
        """The parts by name: `default`, and each rule that has an optimizer of its own."""
        return self._lone.optimizers if isinstance(self._lone, Container) else self._parts

    @functools.cached_property
    def optimizer(self) -> Optimizer:
        """What is stepped once all that goes around it is left out."""
        if self._lone is None and not (self._clipping or self._copies):
            raise AttributeError("optimizer")
        return self._lone or Container(self._parts)

    @property
    def grad_norm(self) -> Tensor | None:
        """The last step's norm before clipping."""
        if self._clipping is None:
            raise AttributeError("grad_norm")
        return self._clipping.norm

    @property
    def skipped_steps(self) -> int:
        """How many steps clipping has skipped since this optimizer was built."""
        own = self._clipping.count_skipped() if self._clipping else 0
        return own + getattr(self._lone, "skipped_steps", 0)

    def __getattr__(self, name: str) -> Any:
        # Private names stay hidden: GradScaler must not take us for the fused optimizer inside.
        if not name.startswith("_") and "_parts" in vars(self):
            found = [getattr(part, name, None) for part in self._parts.values()]
            # Trainers switch schedule-free optimizers by these, which move the weights.
            if name in ("train", "eval") and (any(found) or self._lone is None):
                return functools.partial(self._switch, found)
            if self._lone is not None:
                return getattr(self._lone, name)
            if name == "is_second_order":
                return any(found)
        raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")

    def __getstate__(self) -> dict[str, Any]:
        return own_attributes(self)

    @property
    def param_groups(self) -> list[Group]:
        groups = self._lone.param_groups if self._lone else self._order.groups(self._parts)
        # deepspeed.initialize reads this once it has made its pieces, and calls nothing else.
        if self._rounds is None and is_in_pieces(groups, self):
            check_for_zero(self._parts.values(), self._clipping.config if self._clipping else None)
            self._rounds = Rounds()
        return groups

    @param_groups.setter
    def param_groups(self, groups: list[Group]) -> None:
        if self._rounds:
            self._rounds.shown = groups if len(groups) == 1 < len(self.param_groups) else None
        elif self._lone:
            self._lone.param_groups = groups
        else:
            for (name, index), group in zip(self._order.slots(self._parts), groups, strict=True):
                self._parts[name].param_groups[index] = group

    @property
    def state(self) -> Any:
        if self._lone and not self._copies:
            return self._lone.state
        return joint.JointState(list(self._parts.values()), self._copies)

    @state.setter
    def state(self, state: Any) -> None:
        entries = {parameter: dict(entry) for parameter, entry in state.items()}
        self.state.clear()
        self.state.update(entries)

    @property
    def defaults(self) -> dict[str, Any]:  # type: ignore[override]
        """The keys that all have, so that no scheduler looks for `betas` in an SGD group."""
        first, *others = (part.defaults for part in self._parts.values())
        return {k: v for k, v in first.items() if all(k in o for o in others)} if others else first

    def add_param_group(self, param_group: Group) -> None:
        """The group goes to the first of the parts."""
        given = param_group["params"]
        if not isinstance(given, set):  # torch refuses sets, for their unstable order
            param_group["params"] = [given] if isinstance(given, Tensor) else list(given)
        tensors = {item[1] if isinstance(item, tuple) else item for item in param_group["params"]}
        if not tensors.isdisjoint(parameters(self)):
            raise ValueError("some parameters appear in more than one parameter group")
        next(iter(self._parts.values())).add_param_group(param_group)
        self._mark_groups()

    def state_dict(self) -> StateDict:
        self._require_training_weights("state_dict()")
        for pre_hook in self._optimizer_state_dict_pre_hooks.values():
            pre_hook(self)
        with self._on_masters():
            state_dict = joint.join(self._parts, self._order)
        for copies in self._copies:
            copies.save(self, state_dict)
        for post_hook in self._optimizer_state_dict_post_hooks.values():
            state_dict = post_hook(self, state_dict) or state_dict
        return state_dict

    def load_state_dict(self, state_dict: StateDict) -> None:
        self._require_training_weights("load_state_dict()")
        self._mark_groups()
        by_name.load(self, state_dict, self._load_aligned)
        self._checks.after_load(self)
        for post_hook in self._optimizer_load_state_dict_post_hooks.values():
            post_hook(self)

    def _load_aligned(self, state_dict: StateDict) -> None:
        loaded = [copies.take_out(self, state_dict) for copies in self._copies]
        with self._on_masters():
            for name, share in joint.split(state_dict, self._parts, self._order).items():
                self._parts[name].load_state_dict(by_name.Aligned(share))
        for copies, tensors in zip(self._copies, loaded, strict=True):  # once nothing can fail
            copies.restore(self, tensors)

    @property
    def _lone(self) -> Optimizer | None:
        return next(iter(self._parts.values())) if len(self._parts) == 1 else None

    @property
    def _copies(self) -> list[WeightCopies]:
        return [copies for copies in (self._slow, self._average, self._masters) if copies]

    def _mark_groups(self) -> None:
        for copies in self._copies:
            copies.set_steps(self, copies.steps(self))

    def _require_training_weights(self, action: str) -> None:
        if self._placed is not None:
            raise RuntimeError(f"{action} cannot run inside eval_weights() or slow_weights().")

    def _switch(self, methods: list[Any]) -> None:
        with self._on_masters(StepInputs()):
            for method in filter(None, methods):
                method()
