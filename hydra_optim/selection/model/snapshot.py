"""Puts a model and the random generators back as they were before a run."""

import contextlib
import random
import sys
from collections import OrderedDict, defaultdict, deque
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from hydra_optim.selection.model.inventory import Inventory
from hydra_optim.selection.model.wrappers import reshard

_CONTAINERS = (dict, OrderedDict, defaultdict, list, deque, set)


def held_by(module: nn.Module) -> Iterator[Any]:
    """Its attributes, parameters and buffers, and what its own lists and dicts hold."""
    for value in vars(module).values():
        yield value
        if type(value) in (*_CONTAINERS, tuple):
            yield from value.values() if isinstance(value, dict) else value


class Snapshot(contextlib.ExitStack):
    """A context that undoes a run. It copies a weight only when the run is about to change it."""

    def __init__(self, inventory: Inventory) -> None:
        super().__init__()
        self._kept: set[int] = set()
        self._guarded: dict[int, tuple[object, list[Tensor]]] = {}  # by the storage's id
        modules = list({id(node.module): node.module for node in inventory.nodes}.values())
        held = [value for module in modules for value in held_by(module)]
        self._keep_global_generators({t.device for t in held if isinstance(t, Tensor)})
        for module in modules:
            for container in (vars(module), *vars(module).values()):
                if type(container) in _CONTAINERS:
                    self.callback(_refill, container, container.copy())
        for value in held:
            if isinstance(value, Tensor):
                self._keep_tensor(value)
            else:
                self._keep_generator(value)
        for buffer in (b for module in modules for b in module.buffers(recurse=False)):
            self._before_write(buffer)  # batch norm's operator does not declare that it writes
        self.callback(reshard, inventory.model)

    def guard(self, tensor: Tensor) -> None:
        """Undo what is written to this tensor from now on."""
        if self._is_new(tensor) and (storage := _storage_of(tensor)) is not None:
            self._guarded.setdefault(id(storage), (storage, []))[1].append(_local(tensor).data)

    def before_operator(self, operator: Any, arguments: Any, named: dict[str, Any]) -> None:
        self._keep_generator(named.get("generator"))
        schema = getattr(operator, "_schema", None)
        if schema is not None and schema.is_mutable:
            given = dict(zip((a.name for a in schema.arguments), arguments, strict=False)) | named
            for argument in schema.arguments:
                if argument.alias_info and argument.alias_info.is_write:
                    value = given.get(argument.name)
                    for tensor in value if isinstance(value, list | tuple) else [value]:
                        if isinstance(tensor, Tensor):
                            self._before_write(tensor)

    def _is_new(self, value: object) -> bool:
        if id(value) in self._kept:
            return False
        self._kept.add(id(value))
        self.callback(id, value)  # keeps it alive, so that nothing else takes its id
        return True

    def _before_write(self, tensor: Tensor) -> None:
        _, aliases = self._guarded.pop(id(_storage_of(tensor)), (None, []))
        for alias in aliases:
            if alias.untyped_storage().nbytes():  # FSDP frees its whole weights between uses
                self.callback(_write_back, alias, alias.clone())

    def _keep_tensor(self, tensor: Tensor) -> None:
        if id(tensor) not in self._kept and tensor.is_leaf:
            self.callback(_put_back, tensor, tensor.data, tensor.requires_grad, tensor.grad)
            tensor.grad = None  # so that an optimizer finds nothing to step by, or to clear
        self.guard(tensor)

    def _keep_global_generators(self, devices: set[torch.device]) -> None:
        """Save them, and seed them, so that every rank records the same random branches."""
        self.callback(random.setstate, random.getstate())
        random.seed(0)
        self._keep_generator(torch.default_generator)
        torch.default_generator.manual_seed(0)
        if numpy := sys.modules.get("numpy"):
            self.callback(numpy.random.set_state, numpy.random.get_state(legacy=False))
            numpy.random.seed(0)
        if torch.cuda.is_initialized():
            devices = devices | {torch.device("cuda", torch.cuda.current_device())}
        for device in devices:
            if device.type not in ("cpu", "meta"):
                backend = torch.get_device_module(device)
                self.callback(backend.set_rng_state, backend.get_rng_state(device), device)

    def _keep_generator(self, value: Any) -> None:
        numpy = sys.modules.get("numpy")
        if isinstance(value, torch.Generator) and self._is_new(value):
            self.callback(value.set_state, value.get_state())
        elif type(value) is random.Random:
            self.callback(value.setstate, value.getstate())
        elif numpy and isinstance(value, numpy.random.RandomState):
            self.callback(value.set_state, value.get_state(legacy=False))
        elif numpy and isinstance(value, numpy.random.Generator):
            self.callback(setattr, value.bit_generator, "state", value.bit_generator.state)


def _refill(container: Any, contents: Any) -> None:
    container.clear()
    (container.extend if isinstance(container, list | deque) else container.update)(contents)


def _put_back(tensor: Tensor, data: Tensor, requires_grad: bool, grad: Tensor | None) -> None:
    if _storage_of(tensor) is not _storage_of(data) or tensor.shape != data.shape:
        tensor.data = data
    if tensor.requires_grad != requires_grad:
        tensor.requires_grad_(requires_grad)
    tensor.grad = grad


def _write_back(alias: Tensor, values: Tensor) -> None:
    if alias.untyped_storage().nbytes():
        with torch.inference_mode(alias.is_inference()):
            # An expanded tensor cannot be written to, but its one copy of the values can.
            once = tuple(slice(None if stride else 1) for stride in alias.stride())
            alias[once].copy_(values[once])


def _local(tensor: Tensor) -> Tensor:
    return getattr(tensor, "_local_tensor", tensor)


def _storage_of(tensor: Tensor) -> object:
    return _local(tensor).untyped_storage() if tensor.layout is torch.strided else None
