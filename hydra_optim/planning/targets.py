"""An optimizer node, checked against the signature of what its `_target_` names."""

import dataclasses
import difflib
import importlib.util
import inspect
import warnings
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from hydra.errors import InstantiationException
from omegaconf.errors import OmegaConfBaseException
from torch.optim import Optimizer

from hydra_optim.config.errors import ConfigError, OptimWarning, suggest, warn
from hydra_optim.config.hydra_versions import instantiate
from hydra_optim.config.parsing import boolean, mistake, number
from hydra_optim.planning import decay_probe
from hydra_optim.planning.optimizer_wrappers import innermost
from hydra_optim.planning.traits import Traits, traits_of

BACKEND_KEYS = frozenset({"fused", "foreach", "capturable", "differentiable"})
"""Group keys that say how a step is computed, not what it computes."""

# AttributeError comes from classes that want the model in place of its parameters.
_REFUSALS = (TypeError, ValueError, RuntimeError, AttributeError, InstantiationException)
_DECOUPLING_SWITCHES = ("decoupled_weight_decay", "weight_decouple", "adam_w_mode", "adamw_mode")
_NEVER_NEGATIVE = ("lr", "weight_decay", "eps", "momentum")


@dataclass(frozen=True)
class Target:
    """An optimizer class or factory, with its arguments."""

    key: str
    factory: Callable[..., Any]
    arguments: dict[str, Any]
    signature: dict[str, inspect.Parameter]
    takes_any_argument: bool
    reads_groups: bool = False
    """Whether it takes no lr. Then each setting that it does not name goes into the groups."""

    @property
    def name(self) -> str:
        return str(getattr(self.factory, "__name__", type(self.factory).__name__))

    @property
    def path(self) -> str:
        return f"{self.factory.__module__}.{self.name}"

    @property
    def traits(self) -> Traits:
        return traits_of(self.factory)

    @property
    def decouples_decay(self) -> bool:
        """Whether a step takes lr × decay of each weight, whatever its gradient is."""
        return self.decouples_decay_with({})

    def decouples_decay_with(self, options: Mapping[str, Any]) -> bool:
        """The same, for a group with these options."""
        arguments = {k: v for k, v in self.arguments.items() if k not in BACKEND_KEYS}
        lr = {"lr": decay_probe.CONSTRUCTORS_LR}

        def build(group: dict[str, Any]) -> Optimizer:
            # Some classes look only at their constructor's decay.
            decay = {"weight_decay": group["weight_decay"]} if self.takes("weight_decay") else {}
            plain = dataclasses.replace(self, arguments=arguments | lr | decay)
            return _instance(
                plain, {k: v for k, v in options.items() if k not in BACKEND_KEYS} | group
            )

        if (seen := decay_probe.is_decoupled(build, _device_for(self))) is not None:
            return seen
        switches = [options.get(name, self.setting(name)) for name in _DECOUPLING_SWITCHES]
        return next((bool(on) for on in switches if on is not None), self.traits.decouples_decay)

    def takes(self, argument: str) -> bool:
        return argument in self.signature or argument in self.arguments

    def setting(self, argument: str) -> Any:
        """The node's value, else the class's default, else None."""
        parameter = self.signature.get(argument)
        if argument in self.arguments or parameter is None:
            return self.arguments.get(argument)
        return parameter.default if isinstance(parameter.default, int | float | tuple) else None

    def option(self, name: str, value: Any, key: str) -> Any:
        """A rule's per-group option, checked and converted as the node's arguments are."""
        if name in self.traits.group_options:
            return boolean(value, key)
        if name in self.traits.whole_options:
            fix = f"{self.name} ignores this in a group. Give the rule its own `optimizer`."
            raise mistake(key, value, fix)
        if name in ("params", "param_names", "name", "max_grad_norm"):
            raise mistake(key, value, f"{self.name} cannot vary this by group. Remove the option.")
        return self.convert(name, value, key)

    def convert(self, name: str, value: Any, key: str) -> Any:
        if (parameter := self.signature.get(name)) is None:
            # `**kwargs` swallows typos, so a near miss is refused there too.
            typo = difflib.get_close_matches(name, self.signature, cutoff=0.8)
            if typo or not self.takes_any_argument:
                fix = suggest(name, self.signature)
                raise mistake(key, value, f"{self.name} does not take {name!r}. {fix}")
        return _convert(name, value, parameter, key)

    def build(self, groups: list[dict[str, Any]], **overrides: Any) -> Optimizer:
        # The factory and plain values stay out of OmegaConf, which would look a class up again by
        # its name, and turn tuples into lists.
        try:
            arguments = {
                name: instantiate(value, _convert_="all") if _is_node(value) else value
                for name, value in self.arguments.items()
            }
            unnamed = [
                name for name in arguments if self.reads_groups and name not in self.signature
            ]
            shared = {name: arguments.pop(name) for name in unnamed}
            for group in groups:
                group.update(shared | group)
            optimizer = self.factory(groups, **(arguments | overrides))
        except ConfigError:
            raise
        except _REFUSALS as error:
            raise mistake(self.key, self.arguments, f"{self.name} refuses this: {error}") from error
        if not isinstance(optimizer, Optimizer):
            fix = f"gave a {type(optimizer).__name__}, not a torch.optim.Optimizer."
            raise mistake(f"{self.key}._target_", self.path, fix)
        if shared:
            self._share(shared, optimizer.defaults)
        return optimizer

    def _share(self, settings: dict[str, Any], defaults: dict[str, Any]) -> None:
        """Add the settings to the defaults, so that they also reach a group that is added later."""
        for name, value in settings.items():
            if defaults and value and name not in (*defaults, "lr"):
                warn(
                    f"{self.key}.{name} goes into the groups, but is not among the defaults of "
                    f"{self.name}, which may never read it. Remove it, or add it to them."
                )
        defaults.update(settings)


def sample_of(target: Target) -> Optimizer:
    """An instance on a scratch tensor, which shows a factory's class and its real defaults."""
    weight = torch.nn.Parameter(torch.zeros(2, 2, device=_device_for(target)))
    with warnings.catch_warnings(action="ignore", category=OptimWarning):  # the build says them
        return innermost(_instance(target, {"params": [weight]}))[0]


def _instance(target: Target, group: dict[str, Any]) -> Optimizer:
    native = {"backend": "native"} if target.path.startswith("hydra_optim.") else {}
    return target.build([group], **native)


def _device_for(target: Target) -> str:
    return "cuda" if target.path.startswith("apex.") and torch.cuda.is_available() else "cpu"


def read_target(node: Mapping[str, Any], key: str) -> Target:
    factory = locate(node["_target_"], f"{key}._target_", torch.optim, Optimizer)
    signature, takes_any = signature_of(factory)
    in_groups = reads_groups(factory)
    target = Target(key, factory, {}, signature, takes_any or in_groups, in_groups)
    if refusal := target.traits.refusal:
        raise mistake(f"{key}._target_", target.path, refusal)
    for name, value in node.items():
        if name in ("_target_", "_recursive_"):
            continue
        if value is not None:
            target.arguments[name] = target.convert(name, value, f"{key}.{name}")
        elif name not in ("lr", "weight_decay") and _takes_none(signature.get(name)):
            # For these, as for Lamb's max_grad_norm, None is a setting and not the default.
            target.arguments[name] = None
    if target.setting("lr") is None and not target.traits.lr_may_be_null:
        raise ConfigError(f"{key}.lr is not set, and {target.name} has no default. Set it.")
    return target


def locate(name: Any, key: str, namespace: Any, base: type) -> Callable[..., Any]:
    """What a `_target_` names: a factory or a subclass of `base`. `namespace` gives suggestions."""
    found = name
    if isinstance(name, str):
        try:
            found = instantiate({"_target_": name}, _partial_=True).func
        except (InstantiationException, OmegaConfBaseException) as error:
            raise mistake(key, name, _why_not_found(name, error, namespace)) from None
    if not callable(found) or (isinstance(found, type) and not _may_be(found, base)):
        raise mistake(key, name, f"not a kind of {base.__name__}, nor a function that makes one.")
    return found  # type: ignore[no-any-return]


def _may_be(cls: type, base: type) -> bool:
    return issubclass(cls, base) or "__new__" in vars(cls)


def _why_not_found(name: str, error: Exception, namespace: Any) -> str:
    if name.startswith("apex."):
        return (
            "NVIDIA's apex cannot be imported; it is built from github.com/NVIDIA/apex. "
            "The fused* presets work without it."
        )
    if name.startswith("bitsandbytes.") and importlib.util.find_spec("bitsandbytes") is None:
        return "this needs an extra. Run: pip install 'hydra-optim[bitsandbytes]'"
    if "not in the Hydra execution whitelist" in str(error):
        return "not in your app's execution whitelist. Add it there."
    known = {
        f"{namespace.__name__}.{item}".lower(): item for item in dir(namespace) if item[0].isupper()
    }
    guess = f"{namespace.__name__}.{name.rpartition('.')[2]}".lower()
    if near := difflib.get_close_matches(guess, known, n=1, cutoff=0.92):
        return f"cannot be imported. Did you mean '{namespace.__name__}.{known[near[0]]}'?"
    while error.__cause__ is not None and isinstance(error.__cause__, Exception):
        error = error.__cause__
    cause = str(error).splitlines()[0]
    return f"cannot be imported ({cause}). Check the path, and that its package is installed."


def signature_of(factory: Callable[..., Any]) -> tuple[dict[str, inspect.Parameter], bool]:
    """The named arguments after the parameters, following `**kwargs` up to the base classes."""
    layers: list[Any] = [factory]
    if isinstance(factory, type):
        layers = [cls for cls in factory.__mro__ if cls not in Optimizer.__mro__]
    named: dict[str, inspect.Parameter] = {}
    for layer in layers:
        try:
            parameters = list(inspect.signature(layer).parameters.values())
        except (TypeError, ValueError):
            continue
        if "defaults" in (parameter.name for parameter in parameters):
            break  # a base like torch's own, which is never given the subclass's arguments
        for parameter in parameters[1:]:
            if parameter.kind not in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD):
                named.setdefault(parameter.name, parameter)
        if not any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters):
            return named, False
    return named, True


def reads_groups(factory: Callable[..., Any]) -> bool:
    """Whether the lr can reach it only in its groups."""
    signature, takes_any = signature_of(factory)
    return not takes_any and signature.keys().isdisjoint(("lr", "learning_rate", "max_lr"))


def _takes_none(parameter: inspect.Parameter | None) -> bool:
    if parameter is None or parameter.default is None:
        return False
    return any(word in str(parameter.annotation) for word in ("None", "Optional"))


def _is_node(value: Any) -> bool:
    return isinstance(value, dict) and "_target_" in value


def _convert(name: str, value: Any, parameter: inspect.Parameter | None, key: str) -> Any:
    """Give `value` the type of the argument's default: optimizers check little themselves."""
    default = None if parameter is None else parameter.default
    if isinstance(default, bool) or name in BACKEND_KEYS:
        return boolean(value, key)
    if name == "betas" or (
        isinstance(default, tuple) and default and isinstance(default[0], float)
    ):
        size = len(default) if isinstance(default, tuple) else None
        if not isinstance(value, list) or size not in (None, len(value)):
            raise mistake(key, value, f"expected a list like {list(default or (0.9, 0.999))}.")
        checks = {"min": 0, "max": 1} if name == "betas" else {}
        return tuple(None if item is None else number(item, key, checks) for item in value)
    annotation = str(getattr(parameter, "annotation", "")).lower()
    if isinstance(value, list) and (isinstance(default, tuple) or "tuple" in annotation):
        return tuple(value)
    if name in _NEVER_NEGATIVE:
        return number(value, key, {"min": 0, "max": 1} if name == "momentum" else {"min": 0})
    if isinstance(value, list) and any(word in annotation for word in ("list", "sequence")):
        return value
    if isinstance(default, int | float):
        result = number(value, key, {"infinite": True})
        return int(result) if isinstance(default, int) and result.is_integer() else result
    if isinstance(default, str) and isinstance(value, str) and value.isidentifier():
        return value  # a preset's name, where numbers could stand too
    return number(value, key) if isinstance(value, str) and "float" in annotation else value
