"""Gives one optimizer named, self-describing groups, and state that follows the names."""

import copy
import json
import weakref
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from hydra_optim.config.schema import TIMED_KEYS, OptimConfig, stated
from hydra_optim.optimizers.attachment import Attachment
from hydra_optim.optimizers.named_state import load_by_name
from hydra_optim.optimizers.saved_state import FORMAT, UNSTARTED, Group, StateDict
from hydra_optim.planning.diff import algorithm, hyperparameters
from hydra_optim.selection.inventory import Inventory

_UNPLANNED = dict.fromkeys(TIMED_KEYS) | {"lr_mult": 1.0}


class Naming(Attachment):
    """Takes over `load_state_dict` and `add_param_group`, on the instance."""

    _model: "weakref.ref[nn.Module] | None" = None

    def __init__(
        self, optimizer: Optimizer, name: str, model: nn.Module, config: OptimConfig
    ) -> None:
        self._name = name
        self._run = _run_settings(config)
        self._model = weakref.ref(model)
        self._initial_state = bool(optimizer.state)
        self.attach(optimizer)
        for group in optimizer.param_groups:
            self._describe(group)

    def attach(self, optimizer: Optimizer) -> None:
        super().attach(optimizer)
        vars(optimizer).update(
            load_state_dict=self.load_state_dict, add_param_group=self.add_param_group
        )
        optimizer.register_state_dict_post_hook(self._finish_state_dict)

    def load_state_dict(self, state_dict: StateDict) -> None:
        load_by_name(self.optimizer, state_dict, self._load)

    def add_param_group(self, param_group: Group) -> None:
        """torch refuses unnamed parameters beside named ones, so they get their names here."""
        optimizer = self.optimizer
        label = param_group.setdefault("name", f"added#{len(optimizer.param_groups)}")
        given = param_group["params"]
        if not isinstance(given, set):  # torch refuses sets, for their unstable order
            param_group["params"] = [given] if isinstance(given, Tensor) else list(given)
        model = None if self._model is None else self._model()
        known = {} if model is None else {p.tensor: p.name for p in Inventory(model).parameters}
        names = [known.get(p, f"{label}.{i}") for i, p in enumerate(param_group["params"])]
        param_group.setdefault("param_names", names)
        type(optimizer).add_param_group(optimizer, param_group)
        self._describe(optimizer.param_groups[-1])

    def _describe(self, group: Group) -> None:
        """Record what the config said, which a later load compares with its own config."""
        options = hyperparameters(group, self.optimizer)
        planned = {
            "optimizer": self._name,
            "lr": options.pop("lr", None),
            "weight_decay": options.pop("weight_decay", 0.0),
        }
        group["planned"] = (planned | _UNPLANNED | group.get("planned", {})) | {
            "format": FORMAT,
            "run": dict(self._run),
            "algorithm": algorithm(self.optimizer),
            "options": {key: value for key, value in options.items() if _is_plain(value)},
        }
        group["param_shapes"] = [tuple(parameter.shape) for parameter in group["params"]]
        group[UNSTARTED] = []  # filled in state dicts; a flattened load reads only keys seen here

    def _finish_state_dict(self, optimizer: Optimizer, state_dict: StateDict) -> None:
        generator = getattr(optimizer, "generator", None)
        for group in state_dict["param_groups"]:
            # A distributed load writes into what it is given.
            group["planned"] = copy.deepcopy(group["planned"])
            if isinstance(generator, torch.Generator):  # Adahessian's, which it does not save
                random_state = bytes(generator.get_state().tolist()).hex()
                group["generator"] = f"{generator.device.type}:{random_state}"

    def _load(self, state_dict: StateDict) -> None:
        optimizer = self.optimizer
        parameters = [
            parameter for group in optimizer.param_groups for parameter in group["params"]
        ]
        entries = state_dict["state"]
        if self._initial_state:  # such a class cannot step a parameter that has none
            for index, parameter in enumerate(parameters):
                entries.setdefault(index, optimizer.state[parameter])
        generators = [group.pop("generator", None) for group in state_dict["param_groups"]]
        type(optimizer).load_state_dict(optimizer, state_dict)
        keeps_fp32 = algorithm(optimizer) == "timm.Adafactor"  # whatever the parameters' dtype
        for index, parameter in enumerate(parameters):
            for key, value in entries.get(index, {}).items():
                if _is_spoilt_by_torch(key, value, parameter):
                    optimizer.state[parameter][key] = value
                elif keeps_fp32 and isinstance(value, Tensor) and value.ndim:
                    optimizer.state[parameter][key] = value.to(parameter.device)
        device, _, random_state = (generators[0] or "").partition(":")
        if device == parameters[0].device.type:
            generator = torch.Generator(parameters[0].device)
            generator.set_state(torch.tensor(list(bytes.fromhex(random_state)), dtype=torch.uint8))
            vars(optimizer)["generator"] = generator


def _run_settings(config: OptimConfig) -> dict[str, str | None]:
    """As text, because a distributed checkpoint loads only what keeps its structure."""
    keys = ("schedule", "weight_decay_schedule", "lookahead", "grad_clip")
    settings = {key: stated(getattr(config, key)) for key in keys}
    if settings["schedule"] == {"kind": "constant"}:
        settings["schedule"] = None
    return {
        key: json.dumps(value, default=lambda item: type(item).__name__) if value else None
        for key, value in settings.items()
    }


def _is_plain(value: Any) -> bool:
    if isinstance(value, tuple | list):
        return all(map(_is_plain, value))
    return value is None or isinstance(value, int | float | str)


def _is_spoilt_by_torch(key: str, value: Any, parameter: Tensor) -> bool:
    """torch's loader garbles text, and rounds scalars and counters to the parameter's dtype."""
    if isinstance(value, Tensor) and key != "step" and value.dtype != parameter.dtype:
        scalar = value.ndim == 0 and parameter.ndim > 0
        return scalar or (not value.is_floating_point() and value.device == parameter.device)
    return isinstance(value, str)
