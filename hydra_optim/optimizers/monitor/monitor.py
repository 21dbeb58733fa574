"""Measures how fast each part of a model learns, in any training loop."""

import itertools
import math
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from hydra_optim.config.errors import warn
from hydra_optim.config.parsing import mistake
from hydra_optim.optimizers.attachment import built_parts
from hydra_optim.optimizers.groups import is_template_step, parameters
from hydra_optim.optimizers.monitor.series import By, Series, find_series
from hydra_optim.optimizers.monitor.update_norms import StepNorms, will_sync
from hydra_optim.optimizers.sharding import sharding_of
from hydra_optim.optimizers.stages.stages import containers_in
from hydra_optim.planning.optimizer_wrappers import innermost
from hydra_optim.planning.traits import traits_of
from hydra_optim.selection.model.models import Model, WeakModel, as_module
from hydra_optim.selection.model.wrappers import reshard

_OTHER_TENSORS = (
    "the optimizer trains none of this model's tensors. Either it belongs to another model, or it "
    "steps flat copies of the weights, as under DeepSpeed's ZeRO."
)


class Monitor:
    """Measures every `every`-th `optimizer.step()`, and changes nothing of training.

    Under sharding, every rank must have one, and each gets the whole model's numbers.

    Args:
        model: The module, or the mapping of modules, that the optimizer trains.
        optimizer: What `build_optimizer` gave, a trainer's wrapper around it, or a stock one.
        every: With None, only the steps that `measure_next` asks for are measured.
        by: `"rule"` for a series for each rule, `"group"`, `"layer"`, or `{name: selector}`.

    Raises:
        ConfigError: For a bad `every` or `by`, or an optimizer of another model.

    >>> import hydra_optim, torch
    >>> model = torch.nn.Linear(2, 2)
    >>> optimizer = hydra_optim.build_optimizer(model, hydra_optim.compose())
    >>> monitor = Monitor(model, optimizer, every=1)
    >>> model(torch.zeros(2)).sum().backward()
    >>> optimizer.step()
    >>> monitor.metrics["lr/no_decay"], round(monitor.metrics["grad_norm/no_decay"], 3)
    (0.001, 1.414)
    """

    metrics: dict[str, float]
    """`lr/NAME`, `grad_norm/NAME` and `update_ratio/NAME` of the last measured step."""
    step: int | None
    """Which step that was, counting from 1 since the monitor was made."""
    grad_norm: float | None
    """That step's norm of all gradients. Like those of the series, it is before `grad_clip`."""

    def __init__(
        self, model: Model, optimizer: Optimizer, every: int | None = 10, by: By = "rule"
    ) -> None:
        if not isinstance(optimizer, Optimizer):
            raise mistake("optimizer", optimizer, "expected a torch optimizer.")
        if every is not None and (type(every) is not int or every < 1):
            raise mistake("every", every, "expected a whole number of steps, such as 10.")
        self._model, self._by, self._every = as_module(model), by, every
        # Not a trainer's wrapper, which may not step at all while gradients accumulate.
        self._optimizer = next(iter(containers_in(optimizer)), innermost(optimizer)[0])
        self.metrics, self.step, self.grad_norm = {}, None, None
        self._steps, self._asked = 0, False
        self._depth, self._returning = 0, False
        self._lrs: dict[Tensor, float] = {}
        self._norms: StepNorms | None = None
        self._known: list[Any] = []
        self._series: Series = {}
        self._syncs = False
        if not self._follow_plan():
            raise mistake("model", type(model).__name__, _OTHER_TENSORS)
        self._hooks = [
            self._optimizer.register_step_pre_hook(self._before_step),
            self._optimizer.register_step_post_hook(self._after_step),
        ]

    def measure_next(self) -> None:
        """Measure the next step too. Until then, `metrics` is empty."""
        self._asked, self.metrics, self.step, self.grad_norm = True, {}, None, None

    def remove(self) -> None:
        """Stop measuring. The last `metrics` stay."""
        for hook in self._hooks:
            hook.remove()

    def _before_step(self, optimizer: Optimizer, args: Any, kwargs: Any) -> tuple[Any, Any] | None:
        # Hooks run twice for a class that calls its base's step. After a step that raised, the
        # depth is one too many until the next has returned.
        self._depth, self._returning = 1 if self._returning else self._depth + 1, False
        if self._depth > 1:
            return None
        self._norms = None
        if is_template_step(optimizer):
            self._depth += 1  # no step of training, so its end is to pass as an inner one's does
            return None
        self._steps += 1
        if not (self._asked or (self._every and self._steps % self._every == 0)):
            return None
        if not self._follow_plan():
            warn(f"The monitor of {type(self._model).__name__} measures nothing: {_OTHER_TENSORS}")
            self._every, self._asked = None, False
            return None
        self._syncs = will_sync(optimizer)  # a closure may run once Lookahead has counted the step
        closure = args[1] if len(args) > 1 else kwargs.get("closure")
        # Such a class, SAM for one, may move the weights before it calls the closure.
        if closure is None or any(traits_of(part).needs_closure for part in innermost(optimizer)):
            self._begin()
        if closure is None:
            return None
        calls = itertools.count()

        def then_begin() -> Any:
            loss = closure()
            if next(calls) == 0:
                self._norms.read_gradients() if self._norms else self._begin()
            return loss

        if len(args) > 1:
            return (args[0], then_begin, *args[2:]), kwargs
        return args, {**kwargs, "closure": then_begin}

    def _begin(self) -> None:
        groups = self._optimizer.param_groups
        self._lrs = {w: float(g["lr"]) for g in groups if g["lr"] is not None for w in g["params"]}
        weights = (weight for g in groups if not g.get("frozen") for weight in g["params"])
        moving = (weight for weight in weights if weight.requires_grad or weight.grad is not None)
        sharding = sharding_of(groups, WeakModel(self._model))
        self._norms = StepNorms(self._optimizer, moving, self._syncs, sharding)

    def _after_step(self, *_: object) -> None:
        self._depth, self._returning = self._depth - 1, True
        if self._depth or self._norms is None:
            return
        norms, self._norms, self._asked = self._norms.read(), None, False
        self.step, self.metrics = self._steps, {}
        self.grad_norm = math.hypot(*(gradient for _, gradient, _ in norms.values()))
        for name, tensors in self._series.items():
            if lrs := [self._lrs[tensor] for tensor in tensors if tensor in self._lrs]:
                self.metrics[f"lr/{name}"] = max(lrs)
            if rows := [norms[tensor] for tensor in tensors if tensor in norms]:
                weight, gradient, change = (math.hypot(*each) for each in zip(*rows, strict=True))
                self.metrics[f"grad_norm/{name}"] = gradient
                if weight:
                    self.metrics[f"update_ratio/{name}"] = change / weight

    def _follow_plan(self) -> bool:
        """Find the series again after `replan` or sharding. False if the model is not trained."""
        plans = [attachment.plans for attachment in built_parts(self._optimizer).values()]
        now = [*plans, *parameters(self._optimizer)]
        if list(map(id, now)) != list(map(id, self._known)):
            reshard(self._model)
            if set(self._model.parameters()).isdisjoint(parameters(self._optimizer)):
                return False
            self._series, self._known = self._find_series(), now
        return True

    def _find_series(self) -> Series:
        return find_series(self._model, self._optimizer, self._by)


class GroupsAndRules(Monitor):
    """A series for each group and, as `rule:NAME`, for each rule, from one measurement."""

    def _find_series(self) -> Series:
        groups, rules = (find_series(self._model, self._optimizer, by) for by in ("group", "rule"))
        return groups | {f"rule:{name}": tensors for name, tensors in rules.items()}
