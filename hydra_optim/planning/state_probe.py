"""Sees how much state a class keeps, by steps on the meta device, where any size is free.

Those steps are few, and see no values. So they are trusted only if they also foretell what the
class keeps after more steps on a few small, real tensors.
"""

import contextlib
import io
import math
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.overrides import TorchFunctionMode

from hydra_optim.planning.targets import Target
from hydra_optim.planning.trial_steps import unnoticed

_META_STEPS, _REAL_STEPS = 2, 25
_SMALL = {(6, 8): 3, (8,): 2}  # how many of each shape
_MOST_QUESTIONS = 10_000  # ends a loop that waits for a value to change
_NEVER_TALK_TO_OTHER_RANKS = ("torch.optim.", "timm.", "bitsandbytes.")


class Sample(NamedTuple):
    settings: dict[str, Any]
    """The settings of its group."""
    shape: tuple[int, ...]
    dtype: torch.dtype
    times: int


def observed_bytes(target: Target, samples: Sequence[Sample]) -> int | None:
    """The bytes of state. None if the class cannot be stepped here, or cannot be foretold."""
    in_a_group = torch.distributed.is_available() and torch.distributed.is_initialized()
    if in_a_group and not target.path.startswith(_NEVER_TALK_TO_OTHER_RANKS):
        return None  # one rank alone may print the plan, and would wait for ever
    samples = _merged(samples)
    has_vectors = any(len(sample.shape) < 2 for sample in samples)
    small = [
        Sample(settings, shape, torch.float32, times)
        for settings in {_kind(sample): sample.settings for sample in samples}.values()
        for shape, times in _SMALL.items()
        if has_vectors or len(shape) > 1
    ]
    try:
        with contextlib.redirect_stdout(io.StringIO()), torch.compiler.set_stance("force_eager"):
            foretold = _on_meta(target, small)
            one_by_one = [each._replace(times=1) for each in small for _ in range(each.times)]
            with unnoticed("cpu"):
                kept = _bytes_after(_REAL_STEPS, target, one_by_one)
            return _on_meta(target, samples) if kept == foretold else None
    except Exception:  # third parties' classes raise all kinds
        return None


def _kind(sample: Sample) -> str:
    """A key for its group's settings, without the lr and the size of the decay."""
    return repr(sample.settings | {"lr": 0, "weight_decay": bool(sample.settings["weight_decay"])})


def _merged(samples: Sequence[Sample]) -> list[Sample]:
    merged: dict[object, Sample] = {}
    for sample in samples:
        key = _kind(sample), sample.shape, sample.dtype
        times = sample.times + (merged[key].times if key in merged else 0)
        merged[key] = sample._replace(times=times)
    return list(merged.values())


def _on_meta(target: Target, samples: Sequence[Sample]) -> int | None:
    with unnoticed("cpu"), torch.device("meta"), _AnyValue():
        return _bytes_after(_META_STEPS, target, samples)


def _bytes_after(steps: int, target: Target, samples: Sequence[Sample]) -> int | None:
    def wave(sample: Sample, phase: int) -> Tensor:
        if torch.get_default_device().type == "meta":
            return torch.empty(sample.shape, dtype=sample.dtype)
        ramp = torch.arange(math.prod(sample.shape), dtype=sample.dtype).view(sample.shape)
        return (ramp * ramp + phase).cos()

    weights = [nn.Parameter(wave(sample, 0)) for sample in samples]
    groups: dict[str, dict[str, Any]] = {}
    for weight, sample in zip(weights, samples, strict=True):
        groups.setdefault(_kind(sample), {"params": [], **sample.settings})["params"].append(weight)
    flags = {"fused": False} if target.arguments.get("fused") else {}
    optimizer = target.build(list(groups.values()), **flags)
    getattr(optimizer, "train", lambda: None)()  # a schedule-free class starts in eval mode
    for step in range(1, steps + 1):
        for weight, sample in zip(weights, samples, strict=True):
            weight.grad = wave(sample, step)
        optimizer.step()
    return _bytes(optimizer, weights, [sample.times for sample in samples])


def _bytes(optimizer: Optimizer, weights: Sequence[Tensor], times: Sequence[int]) -> int | None:
    """The bytes of its state. None if it keeps tensors that we cannot assign to a weight."""
    given = {id(optimizer), *map(id, weights)}
    entries = [list(_tensors(optimizer.state.get(weight), set(given))) for weight in weights]
    counted: dict[int, int] = {}
    for tensors, count in zip(entries, times, strict=True):
        for tensor in tensors:  # one that several weights share, such as a code book, counts once
            counted[id(tensor)] = tensor.nbytes * (1 if id(tensor) in counted else count)
    counters = _tensors(optimizer.state, given | set(counted))  # under keys that are no weights
    counted |= {id(tensor): tensor.nbytes for tensor in counters if tensor.numel() == 1}
    others = _tensors([vars(optimizer), *map(vars, weights)], given | set(counted))
    return None if any(tensor.numel() > 1 for tensor in others) else sum(counted.values())


def _tensors(value: Any, seen: set[int]) -> Iterator[Tensor]:
    if id(value) in seen or isinstance(value, type) or callable(value):
        return
    seen.add(id(value))
    if isinstance(value, Tensor) and not hasattr(value, "__tensor_flatten__"):
        yield value
        return
    if isinstance(value, list | tuple | deque):
        items = list(value)
    else:
        parts = value if isinstance(value, Mapping) else getattr(value, "__dict__", {})
        items = list(parts.values())
    for item in items:
        yield from _tensors(item, seen)


class _AnyValue(TorchFunctionMode):
    """Answers for a tensor on the meta device when its class asks for its value."""

    def __init__(self) -> None:
        super().__init__()
        self._asked = 0

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        name = getattr(func, "__name__", None)
        if name not in ("item", "__float__", "__bool__", "tolist") or not args[0].is_meta:
            return func(*args, **(kwargs or {}))
        self._asked += args[0].numel()
        if self._asked > _MOST_QUESTIONS:
            raise RuntimeError("It asks for too many values.")
        answer = False if name == "__bool__" else 0.5  # classes divide by x, and by 1 - x
        return func(torch.full(args[0].shape, answer, device="cpu"))
