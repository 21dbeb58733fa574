"""What a subclass of the Trainer would have done without us, and what of that is now lost."""

import dataclasses
import inspect
import math
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any

import transformers
from torch import Tensor, nn
from transformers.training_args import OptimizerNames

from hydra_optim.config.errors import first_line, some
from hydra_optim.config.schema import OptimConfig
from hydra_optim.integrations.transformers.arguments import (
    in_config,
    is_chosen,
    own_fields,
    temporarily_set,
)
from hydra_optim.optimizers.freezing import earlier_freezes_lifted
from hydra_optim.planning.optimizer_wrappers import innermost
from hydra_optim.planning.plan import Plan
from hydra_optim.selection.model.inventory import Inventory

_MAKERS = ("create_optimizer", "get_optimizer_cls_and_kwargs", "get_decay_parameter_names")


@dataclasses.dataclass
class OwnOptimizer:
    """The optimizer that the trainer's own methods make, given the config's lr and decay."""

    methods: list[Any]
    given: dict[str, float]
    groups: Mapping[Tensor, Mapping[str, Any]] = dataclasses.field(default_factory=dict)
    classes: frozenset[str] = frozenset()
    failure: str | None = None

    @classmethod
    def of(cls, trainer: Any, make: Callable[[], Any], config: OptimConfig) -> "OwnOptimizer":
        """`make` is the `create_optimizer` that ours hides. What it makes is never stepped."""
        methods = [make, *(getattr(trainer, name) for name in _MAKERS[1:])]
        ours = in_config(config)
        given = {"lr": ours["learning_rate"] or 1.0, "weight_decay": ours["weight_decay"]}
        own = cls(list(filter(is_overridden, methods)), given)
        if not own.methods:
            return own
        try:
            made = _made(
                trainer, make, learning_rate=given["lr"], weight_decay=given["weight_decay"]
            )
            own.groups = {p: group for group in made.param_groups for p in group["params"]}
            own.classes = frozenset(type(part).__name__ for part in innermost(made))
        except Exception as error:  # it may need a package or a device that ours does not
            own.failure = first_line(error)
        return own

    def lost(self, args: Any, plan: Plan) -> Iterator[str]:
        """A warning for each thing that it does otherwise than the plan."""
        if not self.methods:
            return
        settings = settings_read(args, names_in(self.methods))
        cause = _cause(settings, self.methods)
        remove = "remove that argument" if settings else "remove that method"
        if self.failure:
            yield (
                f"{cause} is not used, and hydra_optim could not see what it would train: "
                f"{self.failure}. Only the model's parameters are trained. Fix that error, or "
                f"{remove}."
            )
            return
        trained = {name: plan._tensors[name] for name in plan if not plan[name].frozen}
        if left_out := [name for name, p in trained.items() if p not in self.groups]:
            yield (
                f"{cause} is not used. It would leave {some(left_out)} as they are, and the config "
                f"trains them. Add a rule with freeze: true, or {remove}."
            )
        for key in self.given:
            if differing := self._differing(key, plan):
                name, value = next(iter(differing.items()))
                yield (
                    f"{cause} is not used. It would give {key}={value:g} to {some(differing)}, "
                    f"where the config gives {getattr(plan[name], key)}. Add a rule, such as "
                    f"+group.own={{select:{{name:'{name}'}},{key}:{value:g}}}, or {remove}."
                )
        for key, value in self._options_from(settings, plan).items():
            yield f"{cause} is not used. Set optimizer.{key}={value}, or {remove}."
        others = self.classes - {"AdamW", *(target.name for target in plan._targets.values())}
        if others and (settings or not is_chosen("optimizer", plan._config)):
            yield f"{cause} is not used. It would make {some(others)}. Set optimizer, or {remove}."

    def _options_from(self, settings: Mapping[str, Any], plan: Plan) -> dict[str, Any]:
        """The other options, such as a momentum, that an argument sets and the plan does not."""
        numbers = [value for value in settings.values() if isinstance(value, float)]
        found: dict[str, Any] = {}
        for name, entry in plan.items() if numbers else ():
            for key, value in self.groups.get(plan._tensors[name], {}).items():
                parts = value if isinstance(value, tuple) else (value,)
                is_set = any(isinstance(part, float) and part in numbers for part in parts)
                if is_set and entry.optimizer and key not in self.given:
                    ours = entry.options.get(key, plan._targets[entry.optimizer].setting(key))
                    found |= {} if ours == value else {key: value}
        return found

    def _differing(self, key: str, plan: Plan) -> dict[str, float]:
        """Those that it sets apart from the rest, and the plan does not in the same way."""
        usual = [self.given[key]]
        if key == "weight_decay":  # the Trainer itself gives some parameters none
            chooses = any(method.__name__ == "get_decay_parameter_names" for method in self.methods)
            usual = [] if chooses else [*usual, 0.0]
        found = {}
        for name, entry in plan.items():
            value = self.groups.get(plan._tensors[name], {}).get(key)
            if value is None or entry.frozen:
                continue
            accepted = (*usual, getattr(entry, key) or 0.0)
            if not any(math.isclose(value, each) for each in accepted):
                found[name] = float(value)
        return found


def with_names(
    trainer: Any, make: Callable[[], Any], model: nn.Module, saved: dict[str, Any]
) -> dict[str, Any]:
    """The state that the trainer saved without us has no names, but its groups tell them."""
    groups = saved.get("param_groups", ())
    if not groups or any("param_names" in group for group in groups):
        return saved
    try:
        with earlier_freezes_lifted(model):
            own = [group["params"] for group in _made(trainer, make).param_groups]
        names = {each.tensor: each.name for each in Inventory(model).parameters}
        named = [
            group | {"param_names": [names[p] for p, _ in zip(ps, group["params"], strict=True)]}
            for group, ps in zip(groups, own, strict=True)
        ]
    except Exception:  # then someone else saved it, and it is loaded by position
        return saved
    return saved | {"param_groups": named}


def _made(trainer: Any, make: Callable[[], Any], **arguments: float) -> Any:
    # Some of the optimizers that `optim` names would put hooks on the model.
    plain = temporarily_set(
        trainer.args, optim=OptimizerNames.ADAMW_TORCH, optim_args=None, **arguments
    )
    with plain, temporarily_set(trainer, optimizer=None, lr_scheduler=None):
        return make() or trainer.optimizer


def lost_scheduler(args: Any, make: Callable[..., Any], config: OptimConfig) -> Iterator[str]:
    """`make` is the `create_scheduler` that ours hides."""
    if is_overridden(make):
        settings = settings_read(args, names_in([make]))
        if settings or not is_chosen("schedule", config):
            remove = "argument" if settings else "method"
            yield f"{_cause(settings, [make])} is not used. Set schedule, and remove that {remove}."


def is_overridden(method: Any) -> bool:
    function = getattr(method, "__func__", method)
    return function is not getattr(transformers.Trainer, function.__name__, None)


def names_in(methods: list[Any]) -> set[str]:
    codes = (getattr(inspect.unwrap(method), "__code__", None) for method in methods)
    words = (word for code in codes if code for word in (*code.co_names, *code.co_consts))
    return {word for word in words if isinstance(word, str)}


def settings_read(args: Any, names: Collection[str]) -> dict[str, Any]:
    """The arguments that a subclass adds, that are set, and that are among these names."""
    return {name: value for name, value in own_fields(args).items() if name in names}


def _cause(settings: Mapping[str, Any], methods: list[Any]) -> str:
    if settings:
        return f"{some(f'{k}={v}' for k, v in settings.items())} in the training arguments"
    return ".".join(methods[0].__qualname__.split(".")[-2:])
