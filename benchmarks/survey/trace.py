"""The survey's oracle: which weights feed which, recorded from a real forward pass.

It must share no code with hydra_optim's recorder, which it judges. It is told the inputs and the
output, where that recorder has to work them out. tests/selection/test_flow.py holds both against
autograd.
"""

import hashlib
import json
import os
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import torch
from torch import nn
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

CACHE = Path(os.environ.get("XDG_CACHE_HOME", "~/.cache")).expanduser() / "hydra_optim" / "survey"

_MAPS = ("linear", "conv", "matmul", "mm", "einsum", "lstm", "gru", "multi_head")
_LOOKUPS = ("embedding", "embedding_bag", "index_select")
# The meta device has no values. Code that asks for one takes the branch for zero.
_VALUES = {"item": 0, "__int__": 0, "__bool__": False}
_FORM_OF_ARGUMENT = ("to", "type_as", "view_as", "expand_as", "reshape_as")


class _Past(NamedTuple):
    """What went into a tensor. Sets of parameters are bit masks."""

    from_input: bool = False
    weights: int = 0
    gradient: int = 0  # the weights that no detach has cut off
    unused: int = 0  # parameters that have not met the input yet

    def __or__(self, other):
        return _Past(*(mine | theirs for mine, theirs in zip(self, other, strict=True)))


class _Recorder(TorchFunctionMode):
    def __init__(self, model, inputs):
        super().__init__()
        self.names, self.tensors = zip(*model.named_parameters(), strict=True)
        # Each tensor is kept with its past, so that no other takes its id.
        self.past = {id(p): (p, _Past(unused=1 << i)) for i, p in enumerate(self.tensors)}
        self.past |= {id(t): (t, _Past(from_input=True)) for t in _tensors(inputs)}
        self.uses = {}

    def past_of(self, values):
        total = _Past()
        for tensor in _tensors(values):
            for holder in (tensor, tensor._base):
                total |= self.past.get(id(holder), (None, _Past()))[1]
        return total

    def __torch_function__(self, func, types, args=(), kwargs=None):
        name = getattr(func, "__name__", "")
        if name in _VALUES and args[0].is_meta:
            return _VALUES[name]
        result = func(*args, **(kwargs or {}))
        written = _tensors(args[0] if name == "__setitem__" else result)
        if not written or name.startswith("new_") or name.endswith("_like"):
            return result
        past = self.past_of(args[0] if name in _FORM_OF_ARGUMENT else (args, kwargs))
        if name == "detach":
            past = past._replace(gradient=0)
        if past.from_input and past.unused:
            past = self._use(name, past)
        for tensor in written:
            in_place = args and tensor is args[0] and (name.endswith("_") or "__i" in name)
            for holder in (tensor, tensor._base if in_place or name == "__setitem__" else None):
                if holder is not None and not isinstance(holder, nn.Parameter):
                    self.past[id(holder)] = holder, past
        return result

    def _use(self, name, past):
        is_map = any(word in name for word in _MAPS)
        kind = "table" if name in _LOOKUPS else "map" if is_map else None
        used = [index for index in _bits(past.unused) if kind and self._is_weight(index)]
        past = past._replace(unused=0)
        # These calls apply their weights one after another; any other, all at once.
        in_turn = name in ("lstm", "gru") or "multi_head" in name
        for step in [[index] for index in used] if in_turn else [used]:
            for index in step:
                # A head that serves several levels lies after them all.
                _, first = self.uses.get(index, (kind, past))
                self.uses[index] = kind, first._replace(gradient=first.gradient | past.gradient)
            bits = sum(1 << index for index in step)
            past |= _Past(weights=bits, gradient=bits)
        return past

    def _is_weight(self, index):
        """A learned token that goes through a layer is not that layer's weight."""
        shape = self.tensors[index].shape
        return len(shape) > 1 and (shape[:-1].numel() > 1 or "weight" in self.names[index])


def _tensors(values):
    found = []
    for leaf in tree_leaves(values):
        if isinstance(leaf, torch.Tensor):
            found.append(leaf)
        elif isinstance(leaf, dict | list | tuple):  # a subclass that torch does not open
            found += _tensors(list(leaf.values() if isinstance(leaf, dict) else leaf))
    return found


def _bits(mask):
    return [place for place, digit in enumerate(reversed(f"{mask:b}")) if digit == "1"]


@dataclass
class Trace:
    """The weights that a pass used, by name and in the order of their first use."""

    tables: set[str]
    before: dict[str, set[str]]
    """The weights that lie between the input and this one."""
    gradient_before: dict[str, set[str]]
    """The same at any of its uses, less what a `detach` cuts off."""
    output: set[str]
    """The weights that have a gradient."""

    @cached_property
    def first(self):
        """The linear maps that read the input."""
        return {name for name, before in self.before.items() if not before} - self.tables

    @cached_property
    def last(self):
        """The weights that reach the output with no other after them."""
        return self.output.difference(*self.gradient_before.values()) - self.tables


def call(model, inputs):
    return model(**inputs) if isinstance(inputs, dict) else model(*inputs)


def record(model, inputs, run=call):
    """Trace `run(model, inputs)`, in training mode."""
    recorder = _Recorder(model, inputs)
    scripted = torch.jit.ScriptFunction.__call__

    def as_one_call(function, *args, **kwargs):
        """TorchScript runs no Python, so the mode would not see it."""
        return recorder.__torch_function__(partial(scripted, function), (), args, kwargs)

    seen = mock.patch.object(torch.jit.ScriptFunction, "__call__", as_one_call)
    with torch.no_grad(), seen, recorder:
        model.train()
        output = run(model, inputs)
    uses = {
        index: [kind, f"{past.weights:x}", f"{past.gradient:x}"]
        for index, (kind, past) in recorder.uses.items()
    }
    reached = recorder.past_of(output).gradient
    return {"names": recorder.names, "uses": uses, "output": f"{reached:x}"}


def as_trace(recorded):
    names = recorded["names"]

    def named(mask):
        return {names[index] for index in _bits(int(mask, 16))}

    uses = {names[int(index)]: use for index, use in recorded["uses"].items()}
    return Trace(
        {name for name, (kind, _, _) in uses.items() if kind == "table"},
        {name: named(weights) for name, (_, weights, _) in uses.items()},
        {name: named(gradient) for name, (_, _, gradient) in uses.items()},
        named(recorded["output"]),
    )


def cached_trace(label, model, run):
    """What `run()` recorded for a model of these shapes, now or in an earlier survey."""
    shapes = [(name, *tensor.shape) for name, tensor in model.named_parameters()]
    digest = hashlib.sha256(repr((label, shapes)).encode() + Path(__file__).read_bytes())
    path = CACHE / f"{digest.hexdigest()[:32]}.json"
    if not path.exists():
        text = json.dumps(run())
        CACHE.mkdir(parents=True, exist_ok=True)
        path.write_text(text)
    return as_trace(json.loads(path.read_text()))
