"""The one object that is attached to a user's optimizer, whose class stays the one they named."""

import copy
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from hydra_optim.config.schema import Selector
from hydra_optim.optimizers.engines import follow_sharding
from hydra_optim.optimizers.groups import (
    Group,
    drop_frozen_gradients,
    frozen_groups,
    own_attributes,
    rewind,
    snapshot,
)
from hydra_optim.optimizers.kernel_choice import FusedInputs
from hydra_optim.optimizers.loop_checks import LoopChecks
from hydra_optim.optimizers.matrices import step_matrices
from hydra_optim.optimizers.one_pass import rounds_stochastically
from hydra_optim.optimizers.rounding import warn_if_cast
from hydra_optim.optimizers.state import by_name
from hydra_optim.optimizers.state.blanks import Blanks, is_template_step
from hydra_optim.optimizers.state.format import StateDict, describe
from hydra_optim.optimizers.zero import is_in_pieces
from hydra_optim.planning.groups import ParameterPlan
from hydra_optim.planning.planned import Planned
from hydra_optim.planning.traits import traits_of


class Attachment:
    """Adds names to groups and state, and what a step needs even with no container around it.

    It works through torch's hooks, and unlike them survives `deepcopy` and `pickle`.
    """

    def __init__(
        self, optimizer: Optimizer, common: Planned, checks: LoopChecks, contained: bool
    ) -> None:
        self.common = common
        """What all its groups share, those added later too."""
        self.checks, self.contained = checks, contained
        self.plans: dict[str, ParameterPlan] = {}
        """Each parameter's own entry in the plan, by name: its group may merge several rules."""
        self.roles: dict[str, Selector] = {}
        self.counts_on_fp32 = False
        """Whether the next step is to check that the weights have not been cast since."""
        self.stacked: frozenset[str] = frozenset()
        """The names of stacked matrices, for a class that updates each matrix by itself."""
        self._follows_sharding = False
        self._taken: dict[Tensor, Tensor] = {}
        self.blanks, self._fused = Blanks(optimizer), FusedInputs()
        self._held: list[tuple[Group, Group]] = []
        self._attach(optimizer)
        for group in optimizer.param_groups:
            describe(group, optimizer, common)

    def _attach(self, optimizer: Optimizer) -> None:
        # Weak, or a discarded optimizer's state would stay in memory until a garbage collection.
        self._optimizer: Callable[[], Any] = weakref.ref(optimizer)
        optimizer.register_step_pre_hook(self._before_step)
        optimizer.register_step_post_hook(self._after_step)
        optimizer.register_state_dict_post_hook(self._finish_state_dict)
        optimizer.register_load_state_dict_post_hook(self._after_load)
        vars(optimizer).update(
            _attachment=self,
            load_state_dict=self._load_state_dict,
            add_param_group=self._add_param_group,
            __reduce_ex__=self._reduce,
        )
        if any(group.get("fused") for group in optimizer.param_groups):
            # GradScaler then unscales, and skips, before step() is called. That keeps a skipped
            # step from making state, and Lightning from refusing to clip.
            vars(optimizer)["_step_supports_amp_scaling"] = False

    def before_first_step(self, optimizer: Optimizer) -> None:
        if not self._follows_sharding:
            follow_sharding(optimizer, zero=is_in_pieces(optimizer.param_groups, optimizer))
            self._follows_sharding = True

    def _before_step(self, optimizer: Optimizer, args: Any, kwargs: Any) -> tuple[Any, Any] | None:
        self.before_first_step(optimizer)
        template = is_template_step(optimizer)
        held = optimizer.param_groups if template else frozen_groups(optimizer)
        if not (template and self._held):  # hooks run twice for a class that calls its base's step
            self._held = [(group, snapshot(group)) for group in held]
        self.blanks.before_step(optimizer, template)
        if not template:
            self.checks.before_step(optimizer, self.contained)
        if self.counts_on_fp32:
            self.counts_on_fp32 = False
            warn_if_cast(optimizer)

        def on_gradients(loss: Any = None) -> Any:
            with torch.no_grad():
                if not template:
                    drop_frozen_gradients(optimizer)
                if "inputs" not in kwargs and not rounds_stochastically(optimizer):
                    self._fused.prepare(optimizer)  # our own kernels see to their inputs
                if traits_of(optimizer).steps_each_matrix:
                    self._taken |= step_matrices(optimizer, self.stacked)
            return loss

        closure = args[1] if len(args) > 1 else kwargs.get("closure")
        if closure is None:
            on_gradients()
            return None
        if len(args) > 1:
            return (args[0], lambda: on_gradients(closure()), *args[2:]), kwargs
        return args, {**kwargs, "closure": lambda: on_gradients(closure())}

    def _after_step(self, optimizer: Optimizer, *_: object) -> None:
        while self._taken:
            weight, gradient = self._taken.popitem()
            weight.grad = gradient
        while self._held:
            rewind(*self._held.pop())
        if not self.contained:
            self.checks.after_step(optimizer)

    def _finish_state_dict(self, optimizer: Optimizer, state_dict: StateDict) -> None:
        by_name.finish_saving(optimizer, state_dict, self.blanks)

    def _load_state_dict(self, state_dict: StateDict) -> None:
        optimizer = self._optimizer()
        by_name.load(
            optimizer, state_dict, lambda aligned: by_name.restore(optimizer, aligned, self.blanks)
        )

    def _after_load(self, optimizer: Optimizer) -> None:
        self.blanks.after_load()
        if not self.contained:
            self.checks.after_load(optimizer)

    def _add_param_group(self, param_group: Group) -> None:
        """torch refuses unnamed parameters beside named ones, so they get their names here."""
        optimizer = self._optimizer()
        label = param_group.setdefault("name", f"added#{len(optimizer.param_groups)}")
        given = param_group["params"]
        if not isinstance(given, set):  # torch refuses sets, for their unstable order
            param_group["params"] = [given] if isinstance(given, Tensor) else list(given)
        known = self.checks.parameter_names()
        names = [known.get(p, f"{label}.{i}") for i, p in enumerate(param_group["params"])]
        param_group.setdefault("param_names", names)
        type(optimizer).add_param_group(optimizer, param_group)
        describe(optimizer.param_groups[-1], optimizer, self.common)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_optimizer": None, "_held": [], "_taken": {}}

    def _reduce(self, protocol: int) -> tuple[Any, ...]:
        optimizer: Optimizer = self._optimizer()
        if type(optimizer).__reduce__ is not object.__reduce__:
            return _rebuild, (*optimizer.__reduce__(), self)
        state = own_attributes(optimizer) | optimizer.__getstate__()
        return _rebuild, (_blank, (type(optimizer),), state, self)


def _blank(cls: type[Optimizer]) -> Optimizer:
    return cls.__new__(cls)


def _rebuild(
    make: Callable[..., Optimizer], args: Any, state: dict[str, Any], attachment: Attachment | None
) -> Optimizer:
    optimizer = make(*args)
    vars(optimizer).update(state)
    optimizer.__setstate__(state)
    if attachment is not None:
        copy.copy(attachment)._attach(optimizer)  # a shallow copy is given the original's
    return optimizer
