"""Subclasses of apex's optimizers that behave as torch's do.

apex counts steps per group, and assumes that a group's parameters always have gradients together.
So we keep the state per parameter, and at each step show apex groups for which that holds.
"""

import functools
import importlib
import inspect
import math
from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from typing import Any, ClassVar

import torch
from torch.optim import Optimizer

from hydra_optim.config.errors import ConfigError
from hydra_optim.kernels import foreach
from hydra_optim.kernels.rounding import widened
from hydra_optim.optimizers.fused import availability
from hydra_optim.optimizers.fused.arguments import (
    WHOLE_OPTIMIZER,
    as_groups,
    check_arguments,
    check_group,
    parameters_of,
)
from hydra_optim.optimizers.fused.base import FusedOptimizer
from hydra_optim.optimizers.groups import Closure, Group, evaluate
from hydra_optim.optimizers.update.batches import Batch, gather


class _Adapter(FusedOptimizer):
    """Our half of a subclass of apex's optimizer. It comes first among the bases."""

    apex_class: Any
    moment_keys: ClassVar[tuple[str, ...]] = ()
    """State shaped like the parameter, which starts at zero."""

    def __init__(self, params: Any, *args: Any, **kwargs: Any) -> None:
        groups = as_groups(params)
        call = inspect.signature(self.apex_class).bind(groups, *args, **kwargs)
        call.apply_defaults()
        self.arguments = dict(list(call.arguments.items())[1:])
        check_arguments(self.arguments)
        try:
            # apex looks up its device on the first group's first parameter.
            filled_first = sorted(groups, key=lambda group: not group["params"])
            self.apex_class.__init__(self, filled_first, *args, **kwargs)
        except (RuntimeError, AssertionError) as error:
            if availability.missing_part() is None:
                raise
            raise ConfigError(f"optimizer: {availability.explain_missing_apex()}") from error
        self.param_groups[:] = groups
        # apex's settings and kernels are attributes, which torch would leave out of a copy.
        self._attributes = ["_attributes", *(n for n in vars(self) if not n.endswith("_hooks"))]

    @property
    def whole_optimizer_settings(self) -> dict[str, Any]:
        return {name: value for name, value in self.arguments.items() if name in WHOLE_OPTIMIZER}

    def __getstate__(self) -> dict[str, Any]:
        return Optimizer.__getstate__(self) | {name: vars(self)[name] for name in self._attributes}

    def add_param_group(self, param_group: Group) -> None:
        check_group(param_group, self.arguments)
        params = parameters_of(as_groups([param_group]))
        known = [param for group in self.param_groups for param in group["params"][:1]]
        if problem := availability.unsuitable(self.apex_class.__name__, known + params):
            raise ConfigError(
                f"optimizer: {problem} Use a fused* preset with optimizer.backend=auto."
            )
        Optimizer.add_param_group(self, param_group)

    def zero_grad(self, set_to_none: bool = True) -> None:
        Optimizer.zero_grad(self, set_to_none)

    def step(self, closure: Closure | None = None) -> Any:
        loss = evaluate(closure)
        with torch.no_grad():
            if batches := gather(self):
                self._update(batches)
        return loss

    def _update(self, batches: list[Batch]) -> None:
        for batch in batches:
            batch.refuse_sparse_grads()
            # apex checks nothing, and the tensors may have changed since it was chosen.
            weights = batch.weights[:1] if batch.is_dense else batch.weights
            if problem := availability.unsuitable(self.apex_class.__name__, weights):
                raise ConfigError(f"optimizer: {problem} Build it with optimizer.backend=native.")
            for key in self.moment_keys:
                batch.moments(
                    key, widened(batch.params[0].dtype) if key in self.fp32_keys else None
                )
        shown = [group for batch in batches for group in self.groups_for(batch)]
        swapped = [
            (param, param.grad, grad)
            for batch in batches
            for param, grad in zip(batch.params, self.grads_for(batch), strict=True)
            if grad is not param.grad
        ]
        real, self.param_groups = self.param_groups, shown
        try:
            for param, _, grad in swapped:
                param.grad = grad
            # Unwrapped, as torch may have wrapped apex's own `step` to run the hooks again.
            inspect.unwrap(self.apex_class.step)(self)
        finally:
            self.param_groups = real
            for param, original, _ in swapped:
                param.grad = original
        for batch in batches:
            torch.autograd.graph.increment_version(batch.weights)

    def grads_for(self, batch: Batch) -> list[torch.Tensor]:
        return batch.grads

    def groups_for(self, batch: Batch) -> Iterator[Group]:
        """Groups of parameters that have taken equally many steps. Counts the coming one."""
        for step, part in self._by_step(batch):
            yield {**batch.group, "params": part.params, "step": step}

    def _by_step(self, batch: Batch) -> Iterator[tuple[int, Batch]]:
        counts = batch.scalars("step", torch.device("cpu"))
        taken = counts.tolist()
        counts += 1
        return ((int(step), part) for step, part in _partition(batch, taken))


class _Adam(_Adapter):
    moment_keys = fp32_keys = ("exp_avg", "exp_avg_sq")

    @property
    def param_groups_master(self) -> list[Group]:
        """apex fills this once and steps only the groups that it lists. We have no masters."""
        return [{"params": [None] * len(group["params"])} for group in self.param_groups]

    @param_groups_master.setter
    def param_groups_master(self, _: object) -> None:
        pass


class _Lamb(_Adapter):
    moment_keys = ("exp_avg", "exp_avg_sq")

    def __init__(self, params: Any, *args: Any, **kwargs: Any) -> None:
        super().__init__(params, *args, **kwargs)
        if self.defaults["max_grad_norm"] is None:
            self.defaults["max_grad_norm"] = math.inf

    def grads_for(self, batch: Batch) -> list[torch.Tensor]:
        return foreach.scaled(batch.grads, 1.0)  # apex overwrites them with the update.


class _NovoGrad(_Adapter):
    moment_keys = ("exp_avg",)
    fp32_keys = ("exp_avg_norm",)

    def groups_for(self, batch: Batch) -> Iterator[Group]:
        group = batch.group
        for step, part in self._by_step(batch):
            norms = part.scalars("exp_avg_norm")
            if step == 0 and not group["init_zero"]:
                norms.copy_(foreach.norms(part.grads, 2 if group["norm_type"] == 2 else math.inf))
            half = part.params[0].dtype == torch.float16
            by_dtype = [norms, norms[:0]] if half else [norms[:0], norms]
            yield {**group, "params": part.params, "step": step, "exp_avg_sq": by_dtype}


class _Sgd(_Adapter):
    def groups_for(self, batch: Batch) -> Iterator[Group]:
        # apex restarts the momentum of a whole group, or of none of it, as its last one needs.
        batch.fit_moments("momentum_buffer", batch.dtype)
        for entry in batch.entries:
            if entry.get("momentum_buffer") is None:
                entry.pop("momentum_buffer", None)
        for _, part in _partition(batch, ["momentum_buffer" in entry for entry in batch.entries]):
            yield {**batch.group, "params": part.params}


class _Adagrad(_Adapter):
    moment_keys = ("sum",)


_ADAPTERS = {
    "FusedAdam": _Adam,
    "FusedSGD": _Sgd,
    "FusedLAMB": _Lamb,
    "FusedNovoGrad": _NovoGrad,
    "FusedAdagrad": _Adagrad,
}


def adapt_target(target: Any) -> Any:
    """For a class of `apex.optimizers`, our subclass of it. Anything else comes back as it is."""
    if isinstance(target, functools.partial) and adapt_target(target.func) is not target.func:
        return functools.partial(adapt_target(target.func), *target.args, **target.keywords)
    if not (isinstance(target, type) and f"{target.__module__}.".startswith("apex.optimizers.")):
        return target
    if target.__name__ not in _ADAPTERS:
        raise ConfigError(
            f"optimizer._target_: apex's {target.__name__} is not supported. "
            f"These are: {', '.join(_ADAPTERS)}."
        )
    return _subclass(target)


def subclass_named(name: str) -> Any:
    return _subclass(getattr(importlib.import_module("apex.optimizers"), name))


@functools.cache
def _subclass(apex_class: type) -> type:
    name = apex_class.__name__
    adapter = _ADAPTERS[name]

    @functools.wraps(apex_class.__init__)  # type: ignore[misc]  # Shows apex's signature.
    def init(self: Any, params: Any, *args: Any, **kwargs: Any) -> None:
        adapter.__init__(self, params, *args, **kwargs)

    members = {"apex_class": apex_class, "__init__": init, "__module__": __name__}
    return type(name, (adapter, apex_class), members)


def __getattr__(name: str) -> Any:
    """Lets pickle find the subclasses by name."""
    if name not in _ADAPTERS:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return subclass_named(name)


def _partition(batch: Batch, labels: Sequence[Hashable]) -> Iterator[tuple[Any, Batch]]:
    if len(set(labels)) == 1:
        yield labels[0], batch
        return
    members = defaultdict(list)
    for index, label in enumerate(labels):
        members[label].append(index)
    for label, indices in members.items():
        yield label, batch.select(indices)
