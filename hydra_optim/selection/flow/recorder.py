"""Fills the graph from a real run, by following each tensor through torch's functions."""

import contextlib
import inspect
from collections.abc import Callable, Iterator, Mapping
from dataclasses import fields, is_dataclass, replace
from typing import Any

import torch
from torch import Tensor, jit, nn
from torch.distributions import Distribution
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from hydra_optim.selection.flow import operations
from hydra_optim.selection.flow.graph import UPSAMPLING, Graph, Use, mask_of, slots_in
from hydra_optim.selection.flow.values import FROM_INPUT, PERHAPS_INPUT, UNKNOWN, Data, blend
from hydra_optim.selection.model.inventory import Inventory, Node
from hydra_optim.selection.model.patterns import words
from hydra_optim.selection.model.snapshot import Snapshot, held_by
from hydra_optim.selection.model.wrappers import fsdp1_wrappers, is_fsdp2

_INPUT = Data(marks=FROM_INPUT)
_BACKWARD = (Tensor.backward, torch.autograd.backward)
_IN_PLACE = ("__setitem__", "__iadd__", "__isub__", "__imul__", "__itruediv__")


class Recorder:
    """Follows one run of an example.

    A tensor from outside the model is input. One that the model holds or makes is a constant.
    """

    def __init__(self, inventory: Inventory, weights: int, snapshot: Snapshot) -> None:
        self.graph = Graph(inventory, weights, is_recorded=True)
        self.skipped_backward = False
        self._inventory, self._snapshot = inventory, snapshot
        self._modules = {id(node.module) for node in inventory.nodes}
        self._parameters = WeakIdKeyDictionary()
        self._pasts = WeakIdKeyDictionary()
        self._written = WeakIdKeyDictionary()  # by the base: what was written into its views
        self._unfilled = WeakIdKeyDictionary()
        self._latest = self._losses = UNKNOWN
        self._fed_by: dict[int, int] = {}
        self._is_in_function = False
        self._is_in_no_grad = False  # a `with` block; torch's own code may have gradients off too
        for node in reversed(inventory.nodes):
            self._pasts.update((t, UNKNOWN) for t in held_by(node.module) if isinstance(t, Tensor))
            self._name_parameters(node)

    def run(self, example: Callable[[], object]) -> Graph:
        with self._hooks(), _Functions(self), _operators(self):
            result = example()
        graph, output = self.graph, self._past_of(result) | self._losses
        # An example may return nothing, or only a number.
        graph.output = output if output.gradient else self._loose_ends()
        for slot in slots_in(graph.reading_input):
            graph.giving_input |= self._fed_by.get(slot, 0)
        if not any(data.marks & FROM_INPUT for data in graph.before.values()):
            # The model holds its own data, as one that solves an equation on a grid does.
            graph.before = {slot: data | _INPUT for slot, data in graph.before.items()}
        return graph

    def _loose_ends(self) -> Data:
        graph = self.graph
        weights = [slot for slot in graph.before if graph.weights >> slot & 1]
        fed = blend([*(graph.before[slot] for slot in weights), *graph.multiplied.values()])
        ends = mask_of(weights) & ~fed.gradient | mask_of(graph.multiplied)
        return Data(gradient=mask_of(weights), nearest=ends)

    @contextlib.contextmanager
    def _hooks(self) -> Iterator[None]:
        nodes = self._inventory.nodes
        is_sharded = bool(fsdp1_wrappers(self._inventory.model)) or any(
            map(is_fsdp2, self._inventory.classes)
        )
        places = {id(node.module): node for node in reversed(nodes) if node.span}

        def enter(module: nn.Module, _: object) -> None:
            """FSDP has just put whole tensors in place, and a tied one goes by this name now."""
            if node := places.get(id(module)):  # a copy of the module has its hooks too
                for part in reversed(list(node.downwards())) if is_sharded else [node]:
                    self._name_parameters(part)

        with contextlib.ExitStack() as hooks:
            for node in places.values():
                if not isinstance(node.module, jit.ScriptModule):
                    hooks.enter_context(node.module.register_forward_pre_hook(enter))
            yield

    def _name_parameters(self, node: Node) -> None:
        for slot in node.own:
            attribute = self._inventory.names[slot][len(node.prefix) :]
            self._parameters[getattr(node.module, attribute)] = Data(unused=1 << slot)

    def function(self, function: Any, arguments: Any, named: Any) -> Any:
        """Call one of torch's Python functions, and follow it."""
        if self._is_in_function:
            return function(*arguments, **named)
        if function in _BACKWARD:  # it would change gradients, and run the hooks that wait for them
            self._losses |= self._past_of(arguments[0])
            self.skipped_backward = True
            return None
        name = getattr(function, "__name__", "")
        if name == "__get__":
            name = getattr(function.__self__, "__name__", "")
        name = name.partition(".")[0]  # an operator's has its overload too
        self._is_in_function = True
        try:
            operands = tensors_in((arguments, named))
            for tensor in operands:
                if isinstance(tensor, nn.Parameter) and tensor not in self._parameters:
                    self._snapshot.guard(tensor)
            had_gradients = torch.is_grad_enabled()
            if any(tensor.is_meta for tensor in operands):
                result = _call_on_meta(name, function, arguments, named)
            else:
                result = function(*arguments, **named)
            if had_gradients != torch.is_grad_enabled():
                self._is_in_no_grad = had_gradients
            self._follow(name, [*arguments, *_input_first(named)], result)
        finally:
            self._is_in_function = False
        return result

    def operator(self, operator: Any, arguments: Any, named: Any) -> Any:
        """Call an operator. Those of TorchScript and of extensions come by no Python function."""
        was_in_function, self._is_in_function = self._is_in_function, True
        try:
            self._snapshot.before_operator(operator, arguments, named)
        finally:
            self._is_in_function = was_in_function
        return self.function(operator, arguments, named)

    def _follow(self, full_name: str, arguments: list[Any], result: Any) -> None:
        name = full_name.strip("_")
        operands = tensors_in(arguments)
        is_in_place = full_name in _IN_PLACE or (full_name[-1:] == "_" and full_name[-2:] != "__")
        if is_in_place and arguments:
            results = tensors_in(arguments[0])
            for tensor in results:
                self._unfilled.pop(tensor, None)
        else:
            results = [t for t in tensors_in(result) if not any(t is given for given in operands)]
        if not results:
            return
        if not operands or name in operations.MAKE_FROM_FORM:
            past = self._made(name, results[0])
        else:
            pasts = [self._past_of(argument) for argument in arguments]
            if self._is_in_no_grad and not is_in_place:
                pasts = list(map(_cut_off, arguments, pasts))
            past = self._passed_on(name, arguments, pasts, results[0])
            self._latest = past if past.marks & FROM_INPUT else self._latest
        for tensor in map(_inside, results):
            has_gradient = tensor.is_floating_point() or tensor.is_complex()
            self._pasts[tensor] = past if has_gradient else replace(past, gradient=0)
            if is_in_place and (base := tensor._base) is not None:
                self._unfilled.pop(base, None)
                self._written[base] = self._written.get(base, UNKNOWN) | past

    def _made(self, name: str, tensor: Tensor) -> Data:
        if not self._is_in_model():
            return _INPUT
        if name in operations.UNFILLED:
            # If no function fills it, a kernel has that we cannot see, such as one of Triton's.
            self._unfilled[tensor] = self._latest
        may_be_input = name in operations.MAY_MAKE_INPUT and tensor.ndim > 0
        return Data(marks=PERHAPS_INPUT) if may_be_input else UNKNOWN

    def _is_in_model(self) -> bool:
        """Whether one of the model's methods is running, other than the example itself."""
        frame = inspect.currentframe()
        while frame and frame.f_back and frame.f_back.f_code is not Recorder.run.__code__:
            code = frame.f_code
            if code.co_argcount and id(frame.f_locals.get(code.co_varnames[0])) in self._modules:
                return True
            frame = frame.f_back
        return False

    def _passed_on(
        self, name: str, arguments: list[Any], pasts: list[Data], result: Tensor
    ) -> Data:
        is_resizing = name in operations.UPSCALING or words(name) & UPSAMPLING
        if is_resizing and result.shape[2:].numel() > tensors_in(arguments)[0].shape[2:].numel():
            pasts[0] = self.graph.upsampled(pasts[0])
        data, how = blend(pasts), operations.use_by(name)
        if how is Use.LOOKED_UP and result.ndim > 2 and result.shape[-2] > 1:
            is_read = data.marks & FROM_INPUT and not data.layers
            self.graph.sequences |= data.unused if is_read else 0
        split = operations.DATA_ARGUMENTS.get(name)
        if name in operations.KEEP_FIRST:
            data = pasts[0]
        elif name in operations.DETACHING:
            data = replace(data, gradient=0)
        elif split and _is_parameter(blend(pasts[split:])):
            data = self._through_layer(name, blend(pasts[:split]), pasts[split:])
        elif name in operations.INDEXING and _is_parameter(pasts[0]) and arguments[0].ndim != 2:
            data = pasts[0]  # one of several stacked matrices, which is yet to be applied
        elif data.unused and how is not Use.JOINED and how is not Use.OTHER:
            if data.marks or data.layers:
                data = self._use(data.unused, data, how)
            elif how is Use.MULTIPLIED:  # by one another, so none is merely joined later on
                self.graph.used_as[how] |= data.unused
        elif data.unused and data.marks & FROM_INPUT:
            data = self._use(data.unused, data, how)
        if data.unused and result.ndim == 0 and any(t.numel() > 1 for t in tensors_in(arguments)):
            data = replace(data, unused=0)  # a penalty on the weights, or their norm, is no layer
        return data

    def _through_layer(self, name: str, data: Data, own: list[Data]) -> Data:
        if data.unused:  # learned queries, say
            queries = self._use(data.unused, UNKNOWN, Use.JOINED)
            data = replace(data, unused=0) | queries
        # Attention applies its weights in turn. Any other layer is one step.
        for step in own if name == "multi_head_attention_forward" else [blend(own)]:
            data |= replace(step, unused=0, marks=step.marks & ~PERHAPS_INPUT)
            if step.unused:
                data = self._use(step.unused, data, operations.use_by(name))
        return data

    def _use(self, own: int, data: Data, how: Use) -> Data:
        graph = self.graph
        is_drawn = data.marks == PERHAPS_INPUT and not data.layers
        data = replace(
            data, unused=0, marks=FROM_INPUT if is_drawn else data.marks & ~PERHAPS_INPUT
        )
        if how is Use.MULTIPLIED:
            if data.marks == FROM_INPUT and not data.layers & graph.weights:
                graph.reading_input |= graph.with_aliases(own)
            elif not data.layers & own:
                for slot in slots_in(own & graph.weights):
                    self._fed_by[slot] = self._fed_by.get(slot, 0) | data.nearest & data.gradient
        return graph.use(slots_in(own), data, how)

    def _past_of(self, value: object) -> Data:
        return blend([self._past_of_tensor(_inside(tensor)) for tensor in tensors_in(value)])

    def _past_of_tensor(self, tensor: Tensor) -> Data:
        if tensor in self._parameters:
            own: Data = self._parameters[tensor]
            return own
        if isinstance(tensor, nn.Parameter):  # of another model
            return UNKNOWN
        base = tensor if tensor._base is None else tensor._base
        past: Data = self._pasts.get(tensor) or self._pasts.get(base, _INPUT)
        if _is_parameter(past):
            return past
        return blend([past, self._written.get(base), self._unfilled.get(tensor)])


class _Functions(TorchFunctionMode):
    def __init__(self, recorder: Recorder) -> None:
        super().__init__()
        self._recorder = recorder

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return self._recorder.function(func, args, kwargs or {})


def _operators(recorder: Recorder) -> contextlib.AbstractContextManager[Any]:
    from torch.utils._python_dispatch import TorchDispatchMode

    class Operators(TorchDispatchMode):
        supports_higher_order_operators = True

        def __torch_dispatch__(
            self, func: Any, types: Any, args: Any = (), kwargs: Any = None
        ) -> Any:
            return recorder.operator(func, args, kwargs or {})

    return Operators()  # type: ignore[no-untyped-call]


def tensors_in(value: object) -> list[Tensor]:
    if isinstance(value, Tensor):
        return [value]
    if isinstance(value, Mapping):
        value = list(value.values())
    elif isinstance(value, Distribution):
        value = list(vars(value).values())
    elif is_dataclass(value) and not isinstance(value, type):
        value = [getattr(value, field.name, None) for field in fields(value)]
    return (
        [t for item in value for t in tensors_in(item)] if isinstance(value, list | tuple) else []
    )


def _inside(tensor: Tensor) -> Tensor:
    """The tensor without the wrapper that `vmap` and similar transforms put around it."""
    return torch.func.debug_unwrap(tensor) if hasattr(torch.func, "debug_unwrap") else tensor


def _cut_off(argument: object, past: Data) -> Data:
    """The past of an argument to a call under `no_grad`.

    One that had no gradient anyway keeps its past, since a whole example may run under `no_grad`.
    """
    has_gradient = any(tensor.grad_fn for tensor in tensors_in(argument))
    return replace(past, gradient=0) if has_gradient else past


def _is_parameter(data: Data) -> bool:
    """Whether it was made of parameters, and has not met the input."""
    return bool(data.unused) and not data.marks & FROM_INPUT


def _input_first(named: Mapping[str, Any]) -> list[Any]:
    return [named[key] for key in sorted(named, key=lambda key: key != "input")]


def _call_on_meta(name: str, function: Any, arguments: Any, named: Any) -> Any:
    if name.strip("_") in operations.META_VALUES and name not in ("int", "float", "bool"):
        return operations.META_VALUES[name.strip("_")]
    try:
        return function(*arguments, **named)
    except RuntimeError:  # the batch may be on another device
        return function(*_on_meta(arguments), **{k: _on_meta(v) for k, v in named.items()})


def _on_meta(value: Any) -> Any:
    if type(value) in (list, tuple):
        return type(value)(map(_on_meta, value))
    return value.to("meta") if isinstance(value, Tensor) else value
